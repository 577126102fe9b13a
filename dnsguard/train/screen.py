"""Screen out anomalous windows with a one-class SVM, so that they do not feed a baseline.

A baseline gives the attacker cover: traffic of that size under its key is not flagged.
"""

from collections.abc import Sequence

import numpy as np

from dnsguard.core.windows import BYTES
from dnsguard.train.anomaly import margins
from dnsguard.train.dataset import FeatureRows

_NU, _MIN_ROWS = 0.01, 200


def screened(peaks: Sequence[FeatureRows], secret: bytes, least_bytes: float) -> list[FeatureRows]:
    """Return the peaks without the anomalous rows, or all of them if too few are large to fit.

    A row of up to `least_bytes` always passes, because it gives the attacker no cover.
    """
    features = np.concatenate([rows.features for rows in peaks])
    large = np.flatnonzero(features[:, BYTES] > least_bytes)
    if len(large) < _MIN_ROWS:
        return list(peaks)
    passes = np.ones(len(features), bool)
    passes[large] = margins(features[large], secret, _NU) >= 0
    parts = np.split(passes, np.cumsum([len(rows.keys) for rows in peaks]))
    return [rows[part] for rows, part in zip(peaks, parts, strict=False)]
