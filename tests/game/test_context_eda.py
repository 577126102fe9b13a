from dataclasses import replace

import numpy as np
import pytest

from dnsguard.game import ContextGame, Contexts, Signal, solve_with_context
from dnsguard.game.cfs import game_value
from dnsguard.game.context_eda import _WEIGHTS, _gradients, _initial_net, jittered
from dnsguard.model.context_net import flag_probability

SAMPLES, BUDGET = 4000, 40
KINDS = np.eye(2)  # The inputs of a quiet context and of a loud one.


def contexts_of(kinds):
    return Contexts.without_history(KINDS[kinds], kinds)


def traffic(seed):
    """The loud context's amounts are a hundred times the quiet one's."""
    random = np.random.default_rng(seed)
    kinds = random.integers(2, size=SAMPLES)
    return kinds, random.lognormal(0, 1, SAMPLES) * np.where(kinds, 1000, 10)


def signal_for(kinds, amounts, weights=(0.5, 0.5), **options):
    covers = contexts_of(np.arange(2))
    return Signal(amounts, contexts_of(kinds), KINDS, covers, np.array(weights), 1.0, **options)


def solved(*signals):
    game = ContextGame(signals, lambda _: np.full(SAMPLES, 1 / BUDGET), np.zeros(SAMPLES))
    return solve_with_context(game)


def rooms_of(net):
    return net(net.reference_contexts()).sum(axis=1)


def false_positives(net, kinds, amounts):
    amounts = jittered(amounts, 0 * amounts, np.random.default_rng(0).standard_normal(SAMPLES))
    return flag_probability(amounts, *net(contexts_of(kinds)).T).sum()


def test_each_context_gets_the_value_of_its_own_game_and_the_budget_holds_on_new_traffic():
    (net,) = solved(signal_for(*traffic(1)))
    kinds, amounts = traffic(2)
    assert false_positives(net, kinds, amounts) == pytest.approx(BUDGET, rel=0.35)
    # The two games differ only in scale, so with equal weights each gets half of the budget.
    amounts = jittered(amounts, 0 * amounts, np.random.default_rng(0).standard_normal(SAMPLES))
    alone = [game_value(amounts[kinds == kind], BUDGET / SAMPLES) for kind in range(2)]
    assert rooms_of(net) == pytest.approx(alone, rel=0.3)
    assert rooms_of(net)[0] < game_value(amounts, BUDGET / SAMPLES) / 30


def test_a_cover_that_matters_more_gets_more_of_the_budget():
    (even,), (tilted,) = (solved(signal_for(*traffic(1), w)) for w in ((0.5, 0.5), (0.95, 0.05)))
    assert rooms_of(tilted)[0] < 0.9 * rooms_of(even)[0]
    assert rooms_of(tilted)[1] > 1.5 * rooms_of(even)[1]


def test_a_second_signal_that_flags_the_same_samples_costs_almost_nothing():
    (alone,) = solved(signal := signal_for(*traffic(1)))
    for net in solved(signal, signal):
        assert rooms_of(net) == pytest.approx(rooms_of(alone), rel=0.25)


def test_an_attacker_who_needs_one_success_meets_a_sharp_threshold():
    (gradual,), (sharp,) = (solved(signal_for(*traffic(1), certainty_weight=w)) for w in (0, 1))
    certain = [net(net.reference_contexts()) @ [1, 8] for net in (gradual, sharp)]
    assert (certain[1] < certain[0] / 3).all()
    assert (rooms_of(sharp) > rooms_of(gradual)).all()


def test_the_gradients_agree_with_finite_differences(monkeypatch):
    for decay in ("_WEIGHT_DECAY", "_SKIP_DECAY"):
        monkeypatch.setattr(f"dnsguard.game.context_eda.{decay}", 0)
    random, signal = np.random.default_rng(1), signal_for(*traffic(1))
    net = _initial_net(signal, 4, random)
    net = replace(net, **{n: random.normal(0, 0.5, getattr(net, n).shape) for n in _WEIGHTS})
    ones, limits = np.ones(20), np.where(np.arange(20) % 2, 1.5, 1e9)
    inputs, references = random.normal(size=(20, 2)), random.integers(2, size=20)
    contexts = Contexts(inputs, 20 * ones, references, 1e9 * ones, ones, limits)
    by_room, by_share = -random.random(22), random.normal(size=22)

    def loss():
        result = net.forward(contexts)
        return result.rooms @ by_room + result.offset_shares @ by_share

    result = net.forward(contexts)
    assert 0 < np.count_nonzero(result.ceiling_slopes) < 20
    gradients = _gradients(signal, net, result, references, by_room, by_share)
    for name, gradient in zip(_WEIGHTS, gradients, strict=True):
        weights, before = getattr(net, name), loss()
        weights += (step := 1e-7 * random.normal(size=weights.shape))
        assert loss() - before == pytest.approx((gradient * step).sum(), rel=1e-3)
