"""Weighted samples of a distribution, and ways to subsample them."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Sample:
    """Rows, each with a weight that says how much of the distribution the row represents."""

    rows: np.ndarray
    weights: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> "Sample":
        return Sample(self.rows[which], self.weights[which])

    def mean(self, values: np.ndarray) -> float:
        """Return the weighted mean of `values`, which has one value for each row."""
        return float(np.average(values, weights=self.weights))

    def stratified(self, size: int, random: np.random.Generator) -> np.ndarray:
        """Return `size` rows that represent equal weights, evenly spaced in the sample's order."""
        shares = np.cumsum(self.weights) / self.weights.sum()
        places = np.searchsorted(shares, (np.arange(size) + random.random()) / size)
        return self.rows[np.minimum(places, len(shares) - 1)]


def thin(
    sizes: np.ndarray, weights: np.ndarray, most: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Subsample to about `most` rows. Return their indexes, by ascending size, and new weights.

    The largest rows are all kept. Below those the sampling stride, and so the weight, doubles from
    one level to the next, so that every tail probability is estimated about equally well.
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
    # One row, drawn in proportion to its weight, represents each run of consecutive rows.
    masses, before = np.add.reduceat(weights[order], starts), np.cumsum(weights[order])
    picks = np.searchsorted(before, np.cumsum(masses) - masses * random.random(len(starts)))
    return order[np.minimum(picks, len(order) - 1)][::-1], masses[::-1]
