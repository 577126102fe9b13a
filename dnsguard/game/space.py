"""Coordinates in which a game is well scaled, used as net inputs and in the attacker's search.

The reward is what the attacker gains from an action that is not inspected.
"""

from dataclasses import dataclass

import numpy as np

from dnsguard.game import cfs
from dnsguard.game.game import Game

# A feature is put on a log scale if its bound is over this many times its typical size in the
# benign rows whose reward is nearest to the value of the game.
_HEAVY_TAIL = 8


@dataclass(frozen=True)
class Space:
    """A mapping between features x and points (asinh(x / scale) - centre) / spread.

    A large scale makes the mapping linear, and a small scale makes it logarithmic.
    """

    scale: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    lower: np.ndarray  # The attacker's bounds, as features.
    upper: np.ndarray

    @staticmethod
    def from_game(game: Game) -> "Space":
        """Return coordinates centred near the game's decision boundary.

        A heavy-tailed feature gets a roughly logarithmic scale, and any other a roughly linear one.
        """
        rows, value = game.benign.rows, cfs.solve(game).details["value"]
        # The decision boundary lies where the reward is close to the value of the game.
        near = rows[np.argsort(np.abs(game.observed_reward(rows) - value))[:200]]
        largest = np.abs([game.lower, game.upper]).max(axis=0)
        size = np.maximum(np.abs(near).mean(axis=0), 1e-6 * largest)
        is_heavy = largest > _HEAVY_TAIL * size
        scale = np.where(is_heavy, size, 100 * size)
        centre = np.arcsinh(near.mean(axis=0) / scale)
        deviation = np.maximum(rows.std(axis=0), (game.upper - game.lower) / 10)
        return Space(
            scale, centre, np.where(is_heavy, 1, deviation / scale), game.lower, game.upper
        )

    def points(self, features: np.ndarray) -> np.ndarray:
        """Convert rows of features to points."""
        return (np.arcsinh(features / self.scale) - self.centre) / self.spread

    def actions(self, points: np.ndarray) -> np.ndarray:
        """Convert points to rows of features, clipped to the attacker's bounds."""
        return (self.scale * np.sinh(points * self.spread + self.centre)).clip(
            self.lower, self.upper
        )

    @property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The attacker's lower and upper bounds, as points."""
        return self.points(self.lower), self.points(self.upper)

    def uphill(self, points: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Return each point's direction of ascent, scaled so that its largest component is 1.

        Components of the slope that lead out of bounds are set to 0.
        """
        low, high = self.ends
        is_blocked = ((points >= high) & (slopes > 0)) | ((points <= low) & (slopes < 0))
        slopes = np.where(is_blocked, 0, slopes)
        return slopes / (np.abs(slopes).max(axis=1, keepdims=True) + 1e-300)

    def scatter(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Return random points that cover every overall magnitude, and the corners.

        Uniform points would not do: in many dimensions they all have about the same magnitude.
        """
        low, high = self.ends
        levels, widths = random.uniform(0, 1, (count, 1)), random.uniform(0, 1, (count, 1))
        shares = levels + widths * random.uniform(-1, 1, (count, len(low)))
        return low + (high - low) * shares.clip(0, 1)
