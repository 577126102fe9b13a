from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnsguard.classifier import closed_form
from dnsguard.game import eda
from dnsguard.game.cfs import game_value
from dnsguard.game.game import Game, Sample, best_response, thin, utility


def test_cfs_on_a_game_solved_by_hand():
    assert game_value(np.array([1.0, 4.0]), phi=0.25) == pytest.approx(2, rel=1e-5)
    assert closed_form(np.array([0.0, 1.0, 4.0]), 2).tolist() == [0, 0, 0.5]


@given(st.lists(st.floats(0.01, 1e6), min_size=1, max_size=50), st.floats(0.001, 0.9))
def test_cfs_keeps_the_budget_and_wastes_none(rewards, phi):
    rewards = np.array(rewards)
    value = game_value(rewards, phi)
    assert closed_form(rewards, value).mean() <= phi < closed_form(rewards, 0.999 * value).mean()


def test_thinning_keeps_the_tail_and_the_mass():
    random = np.random.default_rng(0)
    sizes = random.pareto(1, 200_000)
    kept, weights = thin(sizes, np.ones(len(sizes)), 4096, random)
    assert len(kept) <= 4096
    assert weights.sum() == len(sizes)
    assert set(np.argsort(sizes)[-200:]) <= set(kept)
    for line in (1, 19, 500):
        assert weights[sizes[kept] > line].sum() == pytest.approx((sizes > line).sum(), rel=0.02)


def sample(seed, size=20_000):
    return Sample(np.random.default_rng(seed).lognormal(0, 1, (size, 2)), np.ones(size))


GAME = Game(np.zeros(2), np.full(2, 200.0), lambda rows: rows[:, 0] * rows[:, 1], sample(0), 0.05)
VALUE = game_value(GAME.reward(GAME.benign.rows), GAME.phi)


def cfs(rows):
    return closed_form(GAME.reward(rows), VALUE)


def test_utility_and_best_response_by_hand():
    cover = np.array([[0.0, 0.0], [1.0, 0.0]])
    assert utility(GAME, lambda rows: 1.0 * (rows[:, 0] > 2.5), np.array([[2.0, 3.0]]), cover) == [
        3
    ]
    assert best_response(GAME, lambda rows: 1.0 * (rows.sum(1) > 4), np.ones(2)) == pytest.approx(
        4, rel=0.01
    )


@pytest.mark.parametrize("is_monotone", [True, False])
def test_eda_nears_cfs_where_that_is_optimal(is_monotone):
    net = eda.solve(GAME, is_monotone=is_monotone)
    assert net(GAME.benign.rows).mean() == pytest.approx(0.05, rel=1e-3)
    assert net(sample(1).rows).mean() == pytest.approx(0.05, abs=0.005)
    assert 0.99 * VALUE <= best_response(GAME, net, net.scale) <= 1.15 * VALUE


def test_under_cover_a_monotone_eda_beats_cfs():
    game = replace(GAME, cover=GAME.benign)
    net = eda.solve(game, is_monotone=True)
    assert net(game.benign.rows).mean() == pytest.approx(0.05, rel=1e-3)
    assert best_response(game, net, net.scale) < 0.9 * best_response(game, cfs, net.scale)
    rows, more = 5 * sample(2).rows, sample(3).rows
    assert np.all(net(rows + more) >= net(rows))
