"""A one-class SVM on Random Kitchen Sinks features, and a poisoning attack on that SVM.

Equations and theorems are those of Weerasinghe et al., Adversarial Anomaly Detection.
"""

import math
from dataclasses import dataclass

import numpy as np
from sklearn.svm import OneClassSVM

from dnsguard.game.game import GameError


@dataclass(frozen=True)
class KitchenSinks:
    """Random Fourier features, C = cos(XA + B), with the cosines unscaled."""

    matrix: np.ndarray
    phases: np.ndarray

    @staticmethod
    def draw(dimensions: int, size: int, random: np.random.Generator) -> "KitchenSinks":
        """Return a random projection from `dimensions` inputs to `size` features."""
        return KitchenSinks(
            random.normal(size=(dimensions, size)), random.uniform(0, 2 * math.pi, size)
        )

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return np.cos(rows @ self.matrix + self.phases)


@dataclass(frozen=True)
class OneClass:
    """A linear one-class SVM on random features."""

    sinks: KitchenSinks
    weights: np.ndarray  # w in Eq. 1.
    offset: float  # rho in Eq. 1.

    @staticmethod
    def fit(rows: np.ndarray, sinks: KitchenSinks, nu: float) -> "OneClass":
        if not len(rows) or not np.isfinite(rows).all() or not 0 < nu < 1:
            raise GameError("A one-class SVM needs some rows, no NaN, and nu between 0 and 1.")
        machine = OneClassSVM(kernel="linear", nu=nu, tol=1e-5).fit(sinks(rows))
        # scikit-learn's dual coefficients sum to this total, whereas those of Eq. 2 sum to 1.
        total = nu * len(rows)
        return OneClass(sinks, machine.coef_[0] / total, float(machine.offset_[0]) / total)

    @property
    def norm(self) -> float:
        return float(np.linalg.norm(self.weights))

    def margins(self, rows: np.ndarray) -> np.ndarray:
        """Return how far inside the boundary each row lies. An anomaly's margin is negative."""
        return self.sinks(rows) @ self.weights - self.offset

    def is_anomaly(self, rows: np.ndarray) -> np.ndarray:
        return self.margins(rows) < 0


def poison(rows: np.ndarray, target: np.ndarray, share: float, severity: float) -> np.ndarray:
    """Return the poisoned training set X + D.

    The authors' slides leave D open. Here the `share` of rows nearest to `target` move towards it,
    by the fraction `severity` of the distance.
    """
    nearest = np.argsort(np.linalg.norm(rows - target, axis=1))[: round(share * len(rows))]
    poisoned = rows.copy()
    poisoned[nearest] += severity * (target - rows[nearest])
    return poisoned


def norm_change_bound(size: int) -> float:
    """Return Theorem 1's bound on how far poisoning can change the norm of w.

    The bound holds trivially, because no w is longer than the square root of `size`.
    """
    return 1.5 * math.sqrt(size)
