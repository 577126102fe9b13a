"""Baselines, and benign traffic as baselines that never saw it would have met it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dnsguard.model import Rule, View
from dnsguard.records import FEATURES
from dnsguard.retrain.history import Block, Rows


def largest_windows(blocks: Sequence[Block], view: View, key_count: int) -> np.ndarray:
    """Each key's largest value of each feature; zeros if it was never seen."""
    largest = np.zeros((key_count, len(FEATURES)), np.float32)
    for block in blocks:
        peaks = block.peaks[view.name]
        largest[peaks.keys] = np.maximum(largest[peaks.keys], peaks.features)
    return largest


@dataclass(frozen=True)
class HeldOut:
    features: np.ndarray
    allowances: np.ndarray
    is_familiar: np.ndarray
    weights: np.ndarray

    @staticmethod
    def of(rows: Rows, baselines: np.ndarray, multiple: float) -> "HeldOut":
        own = baselines[rows.keys].astype(np.float64)
        return HeldOut(rows.features, multiple * own, own.any(axis=1), rows.weights)

    @staticmethod
    def join(parts: Sequence["HeldOut"]) -> "HeldOut":
        return HeldOut(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))

    def __getitem__(self, which: np.ndarray) -> "HeldOut":
        return HeldOut(*(column[which] for column in vars(self).values()))

    @property
    def excess(self) -> np.ndarray:
        return np.maximum(self.features - self.allowances, 0)

    def probability(self, rule: Rule) -> np.ndarray:
        return rule.probability(self.features, self.allowances, self.is_familiar)
