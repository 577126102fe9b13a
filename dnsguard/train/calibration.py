"""Solving the views of one kind of key together, within phi and the incident budget.

The views share one value, since a key has one draw: a shorter view then costs little beyond the
longest. CFS finds the value, EDA refines each view for an attacker under cover, and one last
stretch of all the rules spends the budget exactly.
"""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dnsguard.errors import InputError
from dnsguard.game import Classifier, Game, Sample, best_response, solve
from dnsguard.game.cfs import least_within_budget
from dnsguard.model.classifier import Net, closed_form
from dnsguard.model.model import CERTAIN_MULTIPLE, Rule
from dnsguard.train.false_positives import CalibrationSet, FalsePositiveEstimator, HoldoutRows

_BURST_SHARE = 0.8  # The most of the budget that the burst rule may take before its line rises.
# With fewer flagged keys than this to expect, or fewer rows, there is no tail to learn from.
_MIN_NET_SPENDING, _MIN_NET_ROWS = 0.01, 16
_EDA_STEPS = 500
_LOWEST_VALUE, _HIGHEST_VALUE = 1e-3, 1e30


def calibrate(
    benign: CalibrationSet,
    estimators: Sequence[FalsePositiveEstimator],
    least: float | None,
    cover_ratio: float,
) -> list[Rule]:
    """A rule for each view, within the budget in every spending. `least` is the value's floor."""
    has_floor, least = least is not None, least or _LOWEST_VALUE

    def allows(rules: Sequence[Rule], share: float = 1.0) -> bool:
        return all(estimator.is_within_budget(rules, share) for estimator in estimators)

    def raised_bursts(factor: float) -> list[Rule]:
        lines = [view.certain_burst and view.certain_burst * factor for view in benign.views]
        return [Rule(replace(v, certain_burst=x)) for v, x in zip(benign.views, lines, strict=True)]

    bare = raised_bursts(_least(lambda f: allows(raised_bursts(f), _BURST_SHARE), 1.0))

    def closed_forms(value: float) -> list[Rule]:
        return [replace(rule, value=value, cover_value=cover_ratio * value) for rule in bare]

    value = _least(lambda value: allows(closed_forms(value)), least)
    rules = [
        _with_net(rule, estimators[0].binding_rows(index), benign, has_floor)
        for index, rule in enumerate(closed_forms(value))
    ]
    if any(rule.net for rule in rules):
        shrink = max(0.5, (least / value) ** (1 / len(rules[0].view.reward)))
        factor = _least(lambda f: allows([rule.scaled(f) for rule in rules]), shrink)
        rules = [rule.scaled(factor) for rule in rules]
    return rules


def _least(is_within: Callable[[float], bool], low: float) -> float:
    return least_within_budget(is_within, low, _HIGHEST_VALUE)


def _with_net(rule: Rule, estimator: HoldoutRows, traffic: CalibrationSet, has_floor: bool) -> Rule:
    """The rule with an EDA net that spends what CFS spent, unless CFS alone does better."""
    assert rule.value is not None and rule.cover_value is not None
    view, ceiling = rule.view, CERTAIN_MULTIPLE * rule.cover_value
    factors = [view.features.index(feature) for feature in view.reward]

    def reward(rows: np.ndarray) -> np.ndarray:
        return rows[:, factors].prod(axis=1)

    if has_floor:  # The net decides only for familiar keys, past the value and short of certainty.
        is_open = (view.reward_of(estimator.excess) > rule.value) & (
            estimator.probability(rule) < 1
        )
        estimator = estimator[estimator.has_baseline & is_open]
    benign = Sample(estimator.excess[:, view.columns], estimator.weights)
    chances = estimator.probability(rule)
    if chances @ benign.weights < _MIN_NET_SPENDING or len(benign) < _MIN_NET_ROWS:
        return rule
    if not len(cover := traffic.cover(view)):
        return rule

    lower, upper = np.zeros(len(view.features)), 4 * benign.rows.max(axis=0) + 1
    if has_floor and len(factors) == 1:
        upper[factors] = ceiling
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
