"""Solving the views of one kind of key together, within phi and the incident budget.

The views share one value, since a key has one draw: a shorter view then costs little beyond the
longest. CFS finds the value, EDA refines each view for an attacker under cover, and one last
stretch of all the rules spends the budget exactly.
"""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dnsguard.classifier import Net, closed_form
from dnsguard.config import Config
from dnsguard.errors import InputError
from dnsguard.game import Classifier, Game, Sample, best_response, solve
from dnsguard.game.cfs import least_within_budget
from dnsguard.model import CERTAIN_MULTIPLE, Rule, View
from dnsguard.records import BURST
from dnsguard.retrain.baselines import HeldOut

# A few keys decide the value, and tomorrow's will differ in size: so each also counts at half
# and at twice its excess. This plays the part of the paper's kernel density estimate.
_SMOOTHING = ((0.5, 0.25), (1.0, 0.5), (2.0, 0.25))
_BURST_SHARE = 0.8  # The most of the budget that the burst rule may take before its line rises.
_LEAST_NET_SPENDING = 0.01  # In flagged keys. With less there is no tail to learn from.
_EDA_STEPS = 500
_HIGHEST_VALUE = 1e30


@dataclass(frozen=True)
class Benign:
    """Held-out traffic for the views of one kind of key."""

    views: Sequence[View]
    peaks: Sequence[HeldOut]  # By view, with the same key and block in the same row of each.
    windows: Sequence[HeldOut]  # By view.
    days: float


class _Budget:
    def __init__(self, benign: Benign, config: Config, per_day: float | None, least: float) -> None:
        self._phi, self._per_day, self._days = config.phi, per_day, benign.days
        self._is_per_key = config.draw == "day"
        self._window_counts = [windows.weights.sum() for windows in benign.windows]
        peaks, windows = list(benign.peaks), list(benign.windows)
        if config.baseline_multiple:  # Only rows that can pass the least value matter.
            is_large = np.any(list(map(_may_pass, benign.views, peaks, [least] * len(peaks))), 0)
            peaks = [_smoothed(rows[is_large]) for rows in peaks]
            windows = [
                w[_may_pass(v, w, least)] for v, w in zip(benign.views, windows, strict=True)
            ]
        self.peaks, self.windows = peaks, windows

    def incidents_per_day(self, rules: Sequence[Rule]) -> float:
        if not self._is_per_key:
            return float(sum(self._flagged_windows(rules))) / self._days
        largest = np.max(list(map(HeldOut.probability, self.peaks, rules)), axis=0)
        return float(largest @ self.peaks[0].weights) / self._days

    def _flagged_windows(self, rules: Sequence[Rule]) -> list[float]:
        return [
            w.probability(rule) @ w.weights for w, rule in zip(self.windows, rules, strict=True)
        ]

    def allows(self, rules: Sequence[Rule], share: float = 1.0) -> bool:
        if self._per_day is not None and self.incidents_per_day(rules) > share * self._per_day:
            return False
        flagged = np.array(self._flagged_windows(rules))
        return bool(np.all(flagged <= share * self._phi * np.array(self._window_counts)))

    def binding_rows(self, view: int) -> HeldOut:
        is_by_keys = self._per_day is not None and self._is_per_key
        return (self.peaks if is_by_keys else self.windows)[view]


def _may_pass(view: View, rows: HeldOut, least: float) -> np.ndarray:
    excess = max(factor for factor, _ in _SMOOTHING) * rows.excess
    return (view.reward_of(excess) > least) | (excess[:, BURST] >= (view.certain_burst or np.inf))


def _smoothed(rows: HeldOut) -> HeldOut:
    return HeldOut.join(
        [
            replace(
                rows, features=rows.allowances + factor * rows.excess, weights=share * rows.weights
            )
            for factor, share in _SMOOTHING
        ]
    )


def calibrate(
    benign: Benign, config: Config, per_day: float | None, least: float, cover_ratio: float
) -> tuple[list[Rule], float]:
    """A rule for each view, and the false incidents a day to expect of them."""
    has_floor = config.baseline_multiple is not None
    least = least if has_floor else 1e-3
    budget = _Budget(benign, config, per_day, least)

    def raised_bursts(factor: float) -> list[Rule]:
        lines = [view.certain_burst and view.certain_burst * factor for view in benign.views]
        return [Rule(replace(v, certain_burst=x)) for v, x in zip(benign.views, lines, strict=True)]

    bare = raised_bursts(_least(lambda f: budget.allows(raised_bursts(f), _BURST_SHARE), 1.0))

    def closed_forms(value: float) -> list[Rule]:
        return [replace(rule, value=value, cover_value=cover_ratio * value) for rule in bare]

    value = _least(lambda value: budget.allows(closed_forms(value)), least)
    rules = [
        _with_net(rule, budget.binding_rows(index), benign.windows[index], has_floor)
        for index, rule in enumerate(closed_forms(value))
    ]
    if any(rule.net for rule in rules):
        shrink = max(0.5, (least / value) ** (1 / len(rules[0].view.reward)))
        factor = _least(lambda f: budget.allows([rule.stretched(f) for rule in rules]), shrink)
        rules = [rule.stretched(factor) for rule in rules]
    return rules, budget.incidents_per_day(rules)


def _least(is_within: Callable[[float], bool], low: float) -> float:
    return least_within_budget(is_within, low, _HIGHEST_VALUE)


def _with_net(rule: Rule, spending: HeldOut, windows: HeldOut, has_floor: bool) -> Rule:
    """The rule with an EDA net that spends what CFS spent, unless CFS alone does better."""
    assert rule.value is not None and rule.cover_value is not None
    view, ceiling = rule.view, CERTAIN_MULTIPLE * rule.cover_value
    factors = [view.features.index(feature) for feature in view.reward]

    def reward(rows: np.ndarray) -> np.ndarray:
        return rows[:, factors].prod(axis=1)

    if has_floor:  # The net decides only for familiar keys, past the value and short of certainty.
        is_open = (view.reward_of(spending.excess) > rule.value) & (spending.probability(rule) < 1)
        spending = spending[spending.is_familiar & is_open]
        windows = windows[windows.is_familiar]
    benign = Sample(spending.excess[:, view.columns], spending.weights)
    chances = spending.probability(rule)
    if chances @ benign.weights < _LEAST_NET_SPENDING or not len(windows.weights):
        return rule

    lower, upper = np.zeros(len(view.features)), 4 * benign.rows.max(axis=0) + 1
    if has_floor and len(factors) == 1:
        upper[factors] = ceiling
    cover = Sample(windows.features[:, view.columns], windows.weights)
    phi = min(benign.mean(chances), 0.999)
    certain_from = ceiling if has_floor else np.inf
    game = Game(
        lower, upper, reward, benign, phi, "additive", cover=cover, certain_from=certain_from
    )

    def left_by(classifier: Classifier) -> float:
        return best_response(game, classifier, 500, covers=128, climbers=12, steps=12).utility

    if not importlib.util.find_spec("torch"):
        raise InputError("Solving the game needs torch. Run scripts/setup, or pip install torch.")
    net = solve(game, "eda", is_monotone=has_floor, steps=_EDA_STEPS).classifier
    assert isinstance(net, Net)
    gain = 1 - left_by(net) / left_by(lambda x: closed_form(reward(x), rule.cover_value or 0))
    if not has_floor:
        return Rule(view, net=net, net_gain=gain)
    return replace(rule, net=net if gain > 0 else None, net_gain=gain)
