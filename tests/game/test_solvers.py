import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnsguard.evaluate.paper.synthetic import at_rate
from dnsguard.game import Game, Sample, best_response, printed_eda, relative_regret, solve
from dnsguard.game.cfs import game_value
from dnsguard.game.sample import thin
from dnsguard.model.classifier import closed_form


def total(actions):
    return actions.sum(axis=1)


def test_cfs_on_a_game_solved_by_hand():
    solution = solve(Game(0, 10, total, [1, 4], phi=0.25), "cfs")
    assert solution.details["value"] == pytest.approx(2, rel=1e-5)
    assert solution([[0], [1], [4]]) == pytest.approx([0, 0, 0.5], abs=1e-5)


@given(st.lists(st.floats(0.01, 1e6), min_size=1, max_size=50), st.floats(0.001, 0.9))
def test_cfs_keeps_the_budget_and_wastes_none(rewards, phi):
    rewards = np.array(rewards)
    value = game_value(rewards, phi)
    assert closed_form(rewards, value).mean() <= phi < closed_form(rewards, 0.999 * value).mean()


# Uniform on [0, 1] at V = 1/2: the integral of 1 - V / x from V to 1 is (1 - ln 2) / 2.
UNIFORM = Game(0, 1, total, (np.arange(3000) + 0.5) / 3000, phi=(1 - np.log(2)) / 2)


@pytest.mark.parametrize(
    ("solver", "options", "slack"),
    [
        ("cfs", {}, 0.001),
        ("lp", {"bandwidth": 0.003}, 0.005),
        ("lp", {}, 0.03),
        ("eda", {"steps": 800}, 0.01),
        ("printed-eda", {"most_iterations": 1500}, 0.04),
    ],
)
def test_every_solver_finds_a_value_known_by_hand(solver, options, slack):
    solution = solve(UNIFORM, solver, **options)
    assert best_response(UNIFORM, solution).utility == pytest.approx(0.5, rel=slack)
    assert UNIFORM.false_positive_rate(solution) == pytest.approx(UNIFORM.phi, rel=3 * slack)


@pytest.mark.parametrize(
    ("solver", "options"), [("lp", {"bandwidth": 1e-6, "steps": 300}), ("eda", {"steps": 800})]
)
def test_an_additive_game_solved_by_hand(solver, options):
    """Benign rows are 0 or 10, so an action a up to 1 is seen as a or as 10 + a.

    With phi = 0.4, flag all but the two benign points, and those as far as the budget goes. Only
    the tiniest actions hide there, so a solver that takes what it sees for the action loses.
    """
    game = Game(0, 1, total, [0.0, 10.0], 0.4, "additive")
    assert best_response(game, solve(game, "cfs")).utility == pytest.approx(0.2, rel=0.01)
    assert best_response(game, solve(game, solver, **options)).utility < 0.05


def test_the_lp_guards_an_action_whose_limit_is_on_an_edge_of_its_grid():
    game = Game(0, 1, total, [0.0, 10.0], 0.4, "additive")
    assert solve(game, "lp", bandwidth=1e-6, steps=300)(np.array([[1.0]])) > 0.9


@pytest.mark.parametrize("solver", ["cfs", "lp", "eda", "printed-eda"])
def test_the_ends_of_phi(solver):
    rates = [
        game.false_positive_rate(solve(game, solver))
        for game in (UNIFORM.on(UNIFORM.benign, phi) for phi in (0, 1))
    ]
    assert rates == pytest.approx([0, 1], abs=0.01)


def normal(n, seed, size=20_000):
    return np.random.default_rng(seed).normal(5, 1, (size, n))


@pytest.mark.parametrize(
    "observation", ["additive", pytest.param(np.maximum, marks=pytest.mark.slow)]
)
def test_under_cover_eda_matches_a_fine_lp_and_beats_cfs(observation):
    game = Game(0, 10, total, normal(1, 0), 0.05, observation)
    test = game.on(normal(1, 1))
    lp = solve(game, "lp", steps=200, bandwidth=0.05)
    rate = test.false_positive_rate(lp)
    eda, cfs = (
        at_rate(c, test, rate) for c in (solve(game, "eda", steps=1500), solve(game, "cfs"))
    )
    by_eda, by_lp, by_cfs = (best_response(test, c, covers=2000, steps=10) for c in (eda, lp, cfs))
    assert abs(relative_regret(by_eda, by_lp)) < 3
    assert relative_regret(by_eda, by_cfs) < (-10 if observation == "additive" else 1)


def test_eda_with_an_uneven_reward_in_plain_numpy():
    def reward(actions):
        return np.sqrt(actions @ np.array([5.0, 1.0, 0.0, 0.2]))

    game = Game([0] * 4, [10] * 4, reward, normal(4, 0), 0.05)
    value = solve(game, "cfs").details["value"]
    assert best_response(game, solve(game, steps=1200)).utility == pytest.approx(value, rel=0.01)


@pytest.mark.parametrize("is_monotone", [True, False])
def test_eda_on_heavy_tails(is_monotone):
    rows, more, test = np.random.default_rng(0).lognormal(0, 1, (3, 20_000, 2))
    game = Game([0, 0], [200, 200], lambda x: x[:, 0] * x[:, 1], rows, 0.05)
    net, value = (
        solve(game, is_monotone=is_monotone, steps=1200),
        solve(game, "cfs").details["value"],
    )
    assert game.false_positive_rate(net) == pytest.approx(0.05, rel=1e-3)
    assert net(test).mean() == pytest.approx(0.05, abs=0.005)
    assert 0.99 * value <= best_response(game, net).utility <= 1.1 * value
    assert not is_monotone or np.all(net(5 * rows + more) >= net(5 * rows))


def test_the_printed_eda_stops_by_its_rule(monkeypatch):
    monkeypatch.setattr(printed_eda, "PATIENCE", 8)
    details = solve(UNIFORM, "printed-eda").details
    assert details["has_converged"]
    assert details["trace"][0, 0] == 1


def test_the_printed_eda_keeps_phi_even_if_it_is_cut_off():
    solution = solve(UNIFORM, "printed-eda", most_iterations=2)
    assert not solution.details["has_converged"]
    assert UNIFORM.false_positive_rate(solution) == pytest.approx(UNIFORM.phi, rel=1e-4)


def test_the_printed_eda_restarts_when_it_is_stuck(monkeypatch):
    monkeypatch.setattr(printed_eda, "_NET_RATE", 1e4)
    monkeypatch.setattr(printed_eda, "STUCK_ITERATIONS", 5)
    with pytest.raises(ValueError, match="stuck 10 times"):
        solve(UNIFORM, "printed-eda")


def test_thinning_keeps_the_tail_and_the_mass():
    random = np.random.default_rng(0)
    sizes = random.pareto(1, 200_000)
    kept, weights = thin(sizes, np.ones(len(sizes)), 4096, random)
    assert len(kept) <= 4096
    assert weights.sum() == len(sizes)
    assert set(np.argsort(sizes)[-200:]) <= set(kept)
    for line in (1, 19, 500):
        assert weights[sizes[kept] > line].sum() == pytest.approx((sizes > line).sum(), rel=0.02)


def test_weights_count_as_repeated_rows():
    weighted = Game(0, 10, total, Sample(np.array([[1.0], [4.0]]), np.array([1.0, 3.0])), 0.25)
    repeated = Game(0, 10, total, [1, 4, 4, 4], 0.25)
    assert solve(weighted, "cfs").details == pytest.approx(solve(repeated, "cfs").details)
