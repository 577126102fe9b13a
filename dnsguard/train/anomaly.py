"""Score how anomalous rows are among themselves, with a one-class SVM on Random Kitchen Sinks.

The SVM's random projection is derived from the site's secret, so the attacker cannot aim at its
boundary.
"""

import hashlib

import numpy as np

_SINKS, _FITTED_ROWS = 128, 4096
_SPREAD = 3  # The kernel's width, in standard deviations.
_ROWS_AT_ONCE = 2**14


def margins(features: np.ndarray, secret: bytes, nu: float) -> np.ndarray:
    """Return each row's margin, which is negative for about the most anomalous share `nu`.

    The features must not be negative. They are compared on a logarithmic scale.
    """
    from dnsguard.game.ocsvm import KitchenSinks, OneClass  # scikit-learn is slow to import.

    points = np.log1p(features.astype(float))
    points = (points - points.mean(axis=0)) / (_SPREAD * points.std(axis=0) + 1e-9)
    seed = hashlib.blake2b(key=secret, person=b"screen").digest()
    random = np.random.default_rng(int.from_bytes(seed))
    sinks = KitchenSinks.draw(points.shape[1], _SINKS, random)
    svm = OneClass.fit(random.permutation(points)[:_FITTED_ROWS], sinks, nu)
    parts = np.array_split(points, len(points) // _ROWS_AT_ONCE + 1)
    return np.concatenate([svm.margins(part) for part in parts])
