"""Coordinates in which a game is well scaled, for nets to read and for attackers to search."""

from dataclasses import dataclass

import numpy as np

from dnsguard.game import cfs
from dnsguard.game.game import Game

# A feature that reaches this many times its size at the value is read on a log scale.
_HEAVY_TAIL = 8


@dataclass(frozen=True)
class Space:
    """A point is (asinh(x / scale) - centre) / spread. A large scale makes that linear."""

    scale: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    lower: np.ndarray  # The attacker's bounds, as features.
    upper: np.ndarray

    @staticmethod
    def from_game(game: Game) -> "Space":
        rows, value = game.benign.rows, cfs.solve(game).details["value"]
        # Decisions fall where the reward is about the value.
        near = rows[np.argsort(np.abs(game.observed_reward(rows) - value))[:200]]
        reach = np.abs([game.lower, game.upper]).max(axis=0)
        size = np.maximum(np.abs(near).mean(axis=0), 1e-6 * reach)
        is_heavy = reach > _HEAVY_TAIL * size
        scale = np.where(is_heavy, size, 100 * size)
        centre = np.arcsinh(near.mean(axis=0) / scale)
        deviation = np.maximum(rows.std(axis=0), (game.upper - game.lower) / 10)
        return Space(
            scale, centre, np.where(is_heavy, 1, deviation / scale), game.lower, game.upper
        )

    def points(self, features: np.ndarray) -> np.ndarray:
        return (np.arcsinh(features / self.scale) - self.centre) / self.spread

    def actions(self, points: np.ndarray) -> np.ndarray:
        return (self.scale * np.sinh(points * self.spread + self.centre)).clip(
            self.lower, self.upper
        )

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        return self.points(self.lower), self.points(self.upper)

    def uphill(self, points: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Each point's slope, less what leads out of bounds, with its largest part scaled to 1."""
        low, high = self.ends
        is_blocked = ((points >= high) & (slopes > 0)) | ((points <= low) & (slopes < 0))
        slopes = np.where(is_blocked, 0, slopes)
        return slopes / (np.abs(slopes).max(axis=1, keepdims=True) + 1e-300)

    def scatter(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Points at every level and in corners; in many dimensions uniform ones are all alike."""
        low, high = self.ends
        levels, widths = random.uniform(0, 1, (count, 1)), random.uniform(0, 1, (count, 1))
        shares = levels + widths * random.uniform(-1, 1, (count, len(low)))
        return low + (high - low) * shares.clip(0, 1)
