"""Calibrate the rules for one kind of key together, within phi and the incident budget.

The views share one value, since a key has one draw: a shorter view then adds few false incidents to
those of the longest. The closed-form based search (CFS) finds the value, exploitability descent
(EDA) refines each view against an attacker who hides in benign traffic, and a final scaling of all
the rules spends the budget exactly.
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

# The burst threshold is raised if the burst rule alone would take more than this share of the
# budget.
_BURST_SHARE = 0.8
# A net is trained only with at least this many expected false positives and this many rows. With
# fewer, there is no tail to learn from.
_MIN_NET_FALSE_POSITIVES, _MIN_NET_ROWS = 0.01, 16
_EDA_STEPS = 500
_LOWEST_VALUE, _HIGHEST_VALUE = 1e-3, 1e30


def calibrate(
    benign: CalibrationSet,
    estimators: Sequence[FalsePositiveEstimator],
    least: float | None,
    cover_ratio: float,
) -> list[Rule]:
    """Return a rule for each view, such that every estimator finds the rules within budget.

    `least` is the lowest value allowed. With None there is no floor, and a net, if one is trained,
    decides alone as in the paper.
    """
    has_floor, least = least is not None, least or _LOWEST_VALUE

    def allows(rules: Sequence[Rule], share: float = 1.0) -> bool:
        return all(estimator.is_within_budget(rules, share) for estimator in estimators)

    def raised_bursts(factor: float) -> list[Rule]:
        thresholds = [view.certain_burst and view.certain_burst * factor for view in benign.views]
        return [
            Rule(replace(v, certain_burst=x)) for v, x in zip(benign.views, thresholds, strict=True)
        ]

    burst_only = raised_bursts(_least(lambda f: allows(raised_bursts(f), _BURST_SHARE), 1.0))

    def closed_forms(value: float) -> list[Rule]:
        return [replace(rule, value=value, cover_value=cover_ratio * value) for rule in burst_only]

    value = _least(lambda value: allows(closed_forms(value)), least)
    rules = [
        _with_net(rule, estimators[0].budgeted_rows(index), benign, has_floor)
        for index, rule in enumerate(closed_forms(value))
    ]
    if any(rule.net for rule in rules):
        shrink = max(0.5, (least / value) ** (1 / len(rules[0].view.reward)))
        factor = _least(lambda f: allows([rule.scaled(f) for rule in rules]), shrink)
        rules = [rule.scaled(factor) for rule in rules]
    return rules


def _least(is_within: Callable[[float], bool], low: float) -> float:
    """Return the smallest number, from `low` up, at which `is_within` holds."""
    return least_within_budget(is_within, low, _HIGHEST_VALUE)


def _with_net(rule: Rule, holdout: HoldoutRows, traffic: CalibrationSet, has_floor: bool) -> Rule:
    """Return the rule with an EDA net, trained at the false-positive rate of the CFS rule.

    No net is added if there is too little traffic to learn from. With `has_floor`, the net is
    dropped unless it leaves the attacker less than CFS does. Without, the net replaces the value.
    """
    assert rule.value is not None and rule.cover_value is not None
    view, ceiling = rule.view, CERTAIN_MULTIPLE * rule.cover_value
    factors = [view.features.index(feature) for feature in view.reward]

    def reward(rows: np.ndarray) -> np.ndarray:
        return rows[:, factors].prod(axis=1)

    # The net decides only for keys with a baseline, above the value and below a probability of 1.
    if has_floor:
        is_undecided = (view.reward_of(holdout.excess) > rule.value) & (
            holdout.probability(rule) < 1
        )
        holdout = holdout[holdout.has_baseline & is_undecided]
    benign = Sample(holdout.excess[:, view.columns], holdout.weights)
    chances = holdout.probability(rule)
    if chances @ benign.weights < _MIN_NET_FALSE_POSITIVES or len(benign) < _MIN_NET_ROWS:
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

    def attacker_utility(classifier: Classifier) -> float:
        return best_response(game, classifier, 500, covers=128, climbers=12, steps=12).utility

    if not importlib.util.find_spec("torch"):
        raise InputError("Solving the game needs torch. Run scripts/setup, or pip install torch.")
    net = solve(game, "eda", is_monotone=has_floor, steps=_EDA_STEPS).classifier
    assert isinstance(net, Net)
    gain = 1 - attacker_utility(net) / attacker_utility(
        lambda x: closed_form(reward(x), rule.cover_value or 0)
    )
    if not has_floor:
        return Rule(view, net=net, net_gain=gain)
    return replace(rule, net=net if gain > 0 else None, net_gain=gain)
