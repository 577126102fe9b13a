"""Screen out anomalous windows with a one-class SVM, so that they do not feed a baseline.

The SVM's random projection is derived from the site's secret, so the attacker cannot aim at its
boundary.
"""

import hashlib
import importlib.util
from collections.abc import Sequence

import numpy as np

from dnsguard.core.windows import BYTES
from dnsguard.errors import InputError
from dnsguard.train.dataset import FeatureRows

_NU = 0.01
_SINKS, _FITTED_ROWS, _MIN_ROWS = 128, 4096, 200
_SPREAD = 3  # The kernel's width, in standard deviations.


def screened(peaks: Sequence[FeatureRows], secret: bytes, least_bytes: float) -> list[FeatureRows]:
    """Return the peaks without the anomalous rows, or all of them if too few are large to fit.

    A row of up to `least_bytes` always passes, because it gives the attacker no cover.
    """
    if not importlib.util.find_spec("sklearn"):
        raise InputError("defences.screen needs scikit-learn. Install it, or turn that off.")
    from dnsguard.game.ocsvm import KitchenSinks, OneClass

    features = np.concatenate([rows.features for rows in peaks])
    large = np.flatnonzero(features[:, BYTES] > least_bytes)
    if len(large) < _MIN_ROWS:
        return list(peaks)
    points = np.log1p(features[large].astype(float))
    points = (points - points.mean(axis=0)) / (_SPREAD * points.std(axis=0) + 1e-9)
    seed = hashlib.blake2b(key=secret, person=b"screen").digest()
    random = np.random.default_rng(int.from_bytes(seed))
    sinks = KitchenSinks.draw(points.shape[1], _SINKS, random)
    svm = OneClass.fit(random.permutation(points)[:_FITTED_ROWS], sinks, _NU)
    passes = np.ones(len(features), bool)
    passes[large] = ~svm.is_anomaly(points)
    parts = np.split(passes, np.cumsum([len(rows.keys) for rows in peaks]))
    return [rows[part] for rows, part in zip(peaks, parts, strict=False)]
