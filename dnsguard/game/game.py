"""The generalized classification game (section 3), and the attacker's best response to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Classifier = Callable[[np.ndarray], np.ndarray]  # Rows of observations to probabilities.


@dataclass(frozen=True)
class Sample:
    """Rows, and how much of the distribution each stands for."""

    rows: np.ndarray
    weights: np.ndarray

    def mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))


@dataclass(frozen=True)
class Game:
    lower: np.ndarray  # The attacker's action lies between these.
    upper: np.ndarray
    reward: Callable[[Any], Any]  # Of rows of actions, as numpy arrays or as torch tensors.
    benign: Sample
    phi: float
    cover: Sample | None = None  # The defender sees the action plus one of these rows (Eq. 7).
    certain_from: float = np.inf  # An observation with this reward is inspected in any case.

    def scale(self, value: float) -> np.ndarray:
        """For each feature, its size where the reward is about `value`: where decisions fall."""
        nearest = np.argsort(np.abs(self.reward(self.benign.rows) - value))[:200]
        size = np.abs(self.benign.rows[nearest]).mean(axis=0)
        return np.maximum(size, 1e-6 * (self.upper - self.lower))

    def stratified_cover(self, size: int, random: np.random.Generator) -> np.ndarray:
        """Rows of equal weight, spread evenly over the cover in its order."""
        if self.cover is None:
            return np.zeros((1, len(self.lower)))
        shares = np.cumsum(self.cover.weights) / self.cover.weights.sum()
        places = np.searchsorted(shares, (np.arange(size) + random.random()) / size)
        return self.cover.rows[np.minimum(places, len(shares) - 1)]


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


def utility(
    game: Game, classifier: Classifier, actions: np.ndarray, cover: np.ndarray
) -> np.ndarray:
    """Eq. 1, for each action."""
    observed = (actions[:, None] + cover).reshape(-1, actions.shape[1])
    passes = (1 - classifier(observed)) * (game.reward(observed) < game.certain_from)
    return game.reward(actions) * passes.reshape(len(actions), -1).mean(axis=1)


def best_response(game: Game, classifier: Classifier, scale: np.ndarray, seed: int = 0) -> float:
    """The attacker's best utility: sampled, then climbed from the best samples."""
    random = np.random.default_rng(seed)
    cover = game.stratified_cover(256, random)
    low, high = np.arcsinh(game.lower / scale), np.arcsinh(game.upper / scale)
    points, utilities = np.empty((0, len(low))), np.empty(0)
    trials = random.uniform(low, high, (1024, len(low)))
    for step in np.geomspace(0.2, 0.002, 12):
        found = utility(game, classifier, scale * np.sinh(trials), cover)
        points, utilities = np.concatenate([points, trials]), np.append(utilities, found)
        best = np.argsort(utilities)[-32:]
        points, utilities = points[best], utilities[best]
        moves = step * (high - low) * random.normal(size=(4 * len(points), len(low)))
        trials = np.clip(np.repeat(points, 4, axis=0) + moves, low, high)
    return float(utilities.max())
