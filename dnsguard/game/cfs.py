"""CFS, the closed-form based search (section 4): optimal when the action is observed exactly."""

from collections.abc import Callable

import numpy as np

from dnsguard.game.game import Game, Solution
from dnsguard.model.classifier import closed_form


def least_within_budget(
    is_within: Callable[[float], bool], low: float, high: float, tolerance: float = 1e-6
) -> float:
    """Algorithm 1's bisection, on a log scale. It returns the end that keeps the budget."""
    if is_within(low):
        return low
    while high > low * (1 + tolerance):  # In place of the paper's epsilon, which has a scale.
        middle = (low * high) ** 0.5
        low, high = (low, middle) if is_within(middle) else (middle, high)
    return high


def game_value(benign_reward: np.ndarray, phi: float, weights: np.ndarray | None = None) -> float:
    """The least that the attacker can be held to at a false-positive rate of `phi`."""
    high = float(benign_reward.max())  # No benign sample is flagged above this.

    def is_within(value: float) -> bool:
        return bool(np.average(closed_form(benign_reward, value), weights=weights) <= phi)  # Eq. 2b

    return least_within_budget(is_within, high * 1e-18, high)


def solve(game: Game, *, seed: int = 0) -> Solution:
    """It takes each observation for the action, and draws nothing, so needs no seed."""
    value = game_value(game.observed_reward(game.benign.rows), game.phi, game.benign.weights)
    return Solution(lambda rows: closed_form(game.observed_reward(rows), value), {"value": value})
