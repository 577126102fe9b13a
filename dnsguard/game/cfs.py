"""CFS, the closed-form based search (section 4): optimal when the action is observed exactly."""

from collections.abc import Callable

import numpy as np

from dnsguard.game.game import Game, Solution
from dnsguard.model.classifier import closed_form


def least_within_budget(
    is_within: Callable[[float], bool], low: float, high: float, tolerance: float = 1e-6
) -> float:
    """Return about the least value from `low` to `high` for which `is_within` is true.

    This is Algorithm 1's bisection, on a log scale. The result is the end of the last interval that
    is within the budget, or `high` if no value is.
    """
    if is_within(low):
        return low
    # The tolerance is relative, because the paper's absolute epsilon depends on the reward's units.
    while high > low * (1 + tolerance):
        middle = (low * high) ** 0.5
        low, high = (low, middle) if is_within(middle) else (middle, high)
    return high


def game_value(benign_reward: np.ndarray, phi: float, weights: np.ndarray | None = None) -> float:
    """Return the least utility that the attacker can be held to at a false-positive rate `phi`."""
    high = float(benign_reward.max())  # At this value no benign row is flagged.

    def is_within(value: float) -> bool:
        return bool(np.average(closed_form(benign_reward, value), weights=weights) <= phi)  # Eq. 2b

    return least_within_budget(is_within, high * 1e-18, high)


def solve(game: Game, *, seed: int = 0) -> Solution:
    """Return the closed-form classifier, which treats each observation as the action itself.

    The search is deterministic, so `seed` is unused.
    """
    value = game_value(game.observed_reward(game.benign.rows), game.phi, game.benign.weights)
    return Solution(lambda rows: closed_form(game.observed_reward(rows), value), {"value": value})
