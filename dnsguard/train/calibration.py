"""Calibrate the rules for one kind of key together, within phi and the incident budget.

A key has one draw, so its views are solved as one game: a shorter view adds few false incidents to
those of the longest. A final scaling of all the rules spends the budget exactly.

A key's room is the most bytes that an attacker can expect to move through it undetected in one
window of a view. A cover is a domain or client that the attacker sends data through. EDA is the
exploitability descent algorithm, which trains a net against the attacker's best response. CFS is
the closed-form based search, which is optimal when actions are observed exactly.
"""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dnsguard.config import Config
from dnsguard.errors import InputError
from dnsguard.game import (
    Classifier,
    ContextGame,
    Game,
    Sample,
    Signal,
    best_response,
    solve,
    solve_with_context,
)
from dnsguard.game.cfs import least_within_budget
from dnsguard.model.classifier import Net, closed_form
from dnsguard.model.context_net import Contexts
from dnsguard.model.model import Model, Rule
from dnsguard.model.views import View
from dnsguard.train.contexts import cover_ratio, min_room, new_key_inputs, prior_from
from dnsguard.train.covers import view_weight
from dnsguard.train.false_positives import FalsePositiveEstimator
from dnsguard.train.holdout import CalibrationSet, HoldoutRows

# The burst threshold is raised if the burst rule alone would take more than this share of the
# budget.
_BURST_SHARE = 0.8
# The paper's net is trained only with at least this many expected false positives and this many
# rows. With fewer, there is no tail to learn from.
_MIN_NET_FALSE_POSITIVES, _MIN_NET_ROWS = 0.01, 16
_EDA_STEPS = 500
_LOWEST_VALUE, _HIGHEST_VALUE = 1e-3, 1e30
_LOWEST_SCALE, _SCALE_TOLERANCE = 0.5, 1e-3

Covers = Callable[[View], tuple[Contexts, np.ndarray]]


def has_context(views: Sequence[View], config: Config) -> bool:
    """Return whether some views are solved with context, which needs a daily budget and bytes."""
    is_daily = config.incidents_per_day is not None and config.draw == "day"
    is_in_bytes = all(view.reward_column is not None for view in views)
    return bool(config.baseline_multiple) and is_daily and is_in_bytes


class Calibration:
    """Finds rules whose false positives are within budget according to every given estimator."""

    def __init__(
        self, benign: CalibrationSet, estimators: Sequence[FalsePositiveEstimator], config: Config
    ) -> None:
        self._benign, self._estimators, self._config = benign, estimators, config

    def _allows(self, rules: Sequence[Rule], share: float = 1.0) -> bool:
        return all(estimator.is_within_budget(rules, share) for estimator in self._estimators)

    def burst_rules(self) -> list[Rule]:
        """Return rules that flag only bursts, at thresholds that leave some of the budget."""

        def raised(factor: float) -> list[Rule]:
            return [
                Rule(
                    replace(view, certain_burst=view.certain_burst and view.certain_burst * factor)
                )
                for view in self._benign.views
            ]

        def allows(factor: float) -> bool:
            return self._allows(raised(factor), _BURST_SHARE)

        return raised(least_within_budget(allows, 1.0, _HIGHEST_VALUE))

    def with_context(
        self, covers: Covers, starter: Model | None = None, seed: int = 0, hidden_units: int = 16
    ) -> list[Rule]:
        """Return rules whose rooms come from nets that EDA has trained, starting from `starter`."""
        estimator, burst_rules = self._estimators[-1], self.burst_rules()
        views, peaks = self._benign.views, self._benign.peaks
        signals = []
        for view, rows in zip(views, peaks, strict=True):
            contexts, weights = covers(view)
            amounts = view.reward_of(rows.features)
            signals.append(
                Signal(
                    # What a verdict allows is no false incident, whatever the net does.
                    np.where(amounts > rows.verdict_limits, amounts, 0),
                    rows.contexts,
                    new_key_inputs(view),
                    contexts,
                    weights * view_weight(view, views),
                    min_room(view),
                    certainty_weight=float(view.is_of_new_names),
                    prior=prior_from(starter, view) if starter else 0.0,
                )
            )
        bursts = np.max(list(map(HoldoutRows.probability, peaks, burst_rules)), axis=0)
        game = ContextGame(signals, estimator.budget_shares, bursts)
        nets = solve_with_context(game, seed=seed, hidden_units=hidden_units)

        def at_scale(scale: float) -> list[Rule]:
            return [
                rule.with_net(replace(net, scale=scale), cover_ratio(rule.view, self._config))
                for rule, net in zip(burst_rules, nets, strict=True)
            ]

        def allows(scale: float) -> bool:
            return self._allows(at_scale(scale))

        return at_scale(least_within_budget(allows, _LOWEST_SCALE, 1e12, _SCALE_TOLERANCE))

    def by_formula(self) -> list[Rule]:
        """Return rules that share one value, which the closed-form based search (CFS) finds."""
        burst_rules, config = self.burst_rules(), self._config

        def at_value(value: float) -> list[Rule]:
            return [
                replace(rule, value=own, cover_value=cover_ratio(rule.view, config) * own)
                for rule in burst_rules
                for own in [max(value, min_room(rule.view)) if config.baseline_multiple else value]
            ]

        def allows(value: float) -> bool:
            return self._allows(at_value(value))

        return at_value(least_within_budget(allows, _LOWEST_VALUE, _HIGHEST_VALUE))

    def as_in_paper(self, cover: Callable[[View], Sample]) -> list[Rule]:
        """Return rules that are unconstrained nets, for a model with no baselines."""
        rules = [
            _with_paper_net(rule, self._estimators[0].budgeted_rows(index), cover(rule.view))
            for index, rule in enumerate(self.by_formula())
        ]
        if not any(rule.net for rule in rules):
            return rules

        def allows(factor: float) -> bool:
            return self._allows([rule.scaled(factor) for rule in rules])

        factor = least_within_budget(allows, _LOWEST_SCALE, _HIGHEST_VALUE)
        return [rule.scaled(factor) for rule in rules]


def _with_paper_net(rule: Rule, holdout: HoldoutRows, cover: Sample) -> Rule:
    """Return a rule that is the paper's net, trained at the false-positive rate of a CFS rule.

    The CFS rule is returned if there is too little traffic to learn from.
    """
    view = rule.view
    factors = [view.features.index(feature) for feature in view.reward]

    def reward(rows: np.ndarray) -> np.ndarray:
        return rows[:, factors].prod(axis=1)

    benign = Sample(holdout.features[:, view.columns], holdout.weights)
    chances = holdout.probability(rule)
    if chances @ benign.weights < _MIN_NET_FALSE_POSITIVES or len(benign) < _MIN_NET_ROWS:
        return rule
    lower, upper = np.zeros(len(view.features)), 4 * benign.rows.max(axis=0) + 1
    phi = min(benign.mean(chances), 0.999)
    game = Game(lower, upper, reward, benign, phi, "additive", cover=cover)

    def attacker_utility(classifier: Classifier) -> float:
        return best_response(game, classifier, 500, covers=128, climbers=12, steps=12).utility

    if not importlib.util.find_spec("torch"):
        raise InputError("Solving the game needs torch. Run scripts/setup, or pip install torch.")
    net = solve(game, "eda", is_monotone=False, steps=_EDA_STEPS).classifier
    assert isinstance(net, Net)
    by_cfs = attacker_utility(lambda rows: closed_form(reward(rows), rule.value or 0))
    return Rule(view, net=net, net_gain=1 - attacker_utility(net) / by_cfs)
