"""Weighted samples of a distribution, and smaller ones that stand for them."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Sample:
    """Rows, and how much of the distribution each stands for."""

    rows: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> "Sample":
        return Sample(self.rows[which], self.weights[which])

    def mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))

    def stratified(self, size: int, random: np.random.Generator) -> np.ndarray:
        """Rows of equal weight, spread evenly over this sample in its order."""
        shares = np.cumsum(self.weights) / self.weights.sum()
        places = np.searchsorted(shares, (np.arange(size) + random.random()) / size)
        return self.rows[np.minimum(places, len(shares) - 1)]


def thin(
    sizes: np.ndarray, weights: np.ndarray, most: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Which rows to keep, in order of size, and their weights: the tail whole, the bulk sampled.

    Stride and weight double as size falls, so every level is about as well resolved.
    """
    order = np.argsort(sizes)[::-1]
    if len(order) <= most:
        return order[::-1], weights[order[::-1]]
    level_size = most // (1 + int(np.ceil(np.log2(len(order) / most) + 4)))
    edges, stride = [np.arange(min(level_size, len(order)))], 1
    while edges[-1][-1] + stride < len(order):
        start, stride = edges[-1][-1] + stride, 2 * stride
        edges.append(np.arange(start, min(start + stride * level_size, len(order)), stride))
    starts = np.concatenate(edges)
    # One row stands for each run, drawn in proportion to its weight.
    masses, before = np.add.reduceat(weights[order], starts), np.cumsum(weights[order])
    picks = np.searchsorted(before, np.cumsum(masses) - masses * random.random(len(starts)))
    return order[np.minimum(picks, len(order) - 1)][::-1], masses[::-1]
