"""A one-class SVM on Random Kitchen Sinks, and its poisoning.

Weerasinghe et al., Adversarial Anomaly Detection.
"""

import math
from dataclasses import dataclass

import numpy as np
from sklearn.svm import OneClassSVM

from dnsguard.game.game import GameError


@dataclass(frozen=True)
class KitchenSinks:
    """C = cos(XA + B), with the cosines unscaled."""

    matrix: np.ndarray
    phases: np.ndarray

    @staticmethod
    def draw(dimensions: int, size: int, random: np.random.Generator) -> "KitchenSinks":
        return KitchenSinks(
            random.normal(size=(dimensions, size)), random.uniform(0, 2 * math.pi, size)
        )

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return np.cos(rows @ self.matrix + self.phases)


@dataclass(frozen=True)
class OneClass:
    sinks: KitchenSinks
    weights: np.ndarray  # w and rho of Eq. 1.
    offset: float

    @staticmethod
    def fit(rows: np.ndarray, sinks: KitchenSinks, nu: float) -> "OneClass":
        if not len(rows) or not np.isfinite(rows).all() or not 0 < nu < 1:
            raise GameError("A one-class SVM needs some rows, no NaN, and nu between 0 and 1.")
        machine = OneClassSVM(kernel="linear", nu=nu, tol=1e-5).fit(sinks(rows))
        total = nu * len(rows)  # What scikit-learn's dual coefficients sum to; Eq. 2's sum to 1.
        return OneClass(sinks, machine.coef_[0] / total, float(machine.offset_[0]) / total)

    @property
    def norm(self) -> float:
        return float(np.linalg.norm(self.weights))

    def is_anomaly(self, rows: np.ndarray) -> np.ndarray:
        return self.sinks(rows) @ self.weights < self.offset


def poison(rows: np.ndarray, target: np.ndarray, share: float, severity: float) -> np.ndarray:
    """X + D. The slides leave D open: here the rows nearest the target move towards it."""
    nearest = np.argsort(np.linalg.norm(rows - target, axis=1))[: round(share * len(rows))]
    poisoned = rows.copy()
    poisoned[nearest] += severity * (target - rows[nearest])
    return poisoned


def norm_change_bound(size: int) -> float:
    """Theorem 1. As no w is longer than the root of the size, it cannot fail."""
    return 1.5 * math.sqrt(size)
