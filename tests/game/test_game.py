import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnsguard.game import Game, GameError, best_response, sampled_best_response, solve
from dnsguard.game.ocsvm import KitchenSinks, OneClass, poison
from dnsguard.game.pareto import Candidate, Frontier, mix
from dnsguard.game.responses import utilities
from tests.helpers.support import ROOT

GOOD = {
    "lower": [0, 0],
    "upper": [4, 4],
    "reward": lambda x: x.prod(axis=1),
    "benign": [[0, 0], [1, 0]],
    "phi": 0.1,
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"benign": [[1, np.nan]]}, "NaN or an infinity in the benign"),
        ({"benign": []}, "no rows"),
        ({"benign": [[1, 2, 3]]}, "2 features"),
        ({"benign": [[1, 2], [3]]}, "rows of one length"),
        ({"upper": [4, np.inf]}, "infinity in the bounds"),
        ({"upper": [4, 0]}, "below its upper"),
        ({"upper": [4]}, "one number for each"),
        ({"reward": lambda x: x[:, 0] - 1e-9}, "none may be negative"),
        ({"reward": lambda x: x[:, 0] * np.nan}, "NaN or an infinity in the rewards"),
        ({"reward": lambda x: x.sum()}, "one number for each row"),
        ({"phi": -0.1}, "phi"),
        ({"phi": 5}, "phi"),
        ({"phi": np.nan}, "phi"),
        ({"observation": "noisy"}, "'noisy'"),
        ({"observation": lambda a, b: a[:, 0]}, "one row of features"),
    ],
)
def test_a_bad_game_is_refused_as_it_is_made(change, message):
    with pytest.raises(GameError, match=message):
        Game(**GOOD | change)


@pytest.mark.parametrize(
    ("solver", "options", "message"),
    [
        ("lp", {"steps": 10**6}, "fewer steps"),
        ("lp", {"steps": 0}, "at least 1"),
        ("simplex", {}, "no solver"),
    ],
)
def test_a_bad_request_is_refused(solver, options, message):
    with pytest.raises(GameError, match=message):
        solve(Game(**GOOD), solver, **options)


def test_utility_by_hand():
    game = Game(**GOOD, observation="additive")
    found = utilities(
        game, lambda rows: 1.0 * (rows[:, 0] > 2.5), np.array([[2.0, 3.0]]), game.cover.rows
    )
    assert found.tolist() == [3]


def test_climbing_finds_what_sampling_misses():
    def classifier(rows):
        return np.clip(
            0.9 - 0.4 * (rows[:, :10].mean(axis=1) - rows[:, 10:].mean(axis=1)) / 10, 0, 1
        )

    game = Game([0] * 20, [10] * 20, lambda x: x.sum(axis=1), np.full((1, 20), 5), 0.05)
    # With the first ten at 10 and the others summing to s, he gets (100 + s)(0.5 - 0.004 s).
    assert best_response(game, classifier).utility == pytest.approx(112.5 * 0.45, rel=0.001)
    assert sampled_best_response(game, classifier).utility < 35


TABLES = st.lists(st.floats(0, 1), min_size=9, max_size=9).map(np.array)


@given(TABLES, TABLES, st.floats(0, 1), st.sampled_from(["identity", "additive"]))
def test_proposition_5_1(first, second, share, observation):
    """On whole numbers, so that each best response is exact."""
    game = Game(0, 4, lambda x: x[:, 0], [0, 1, 1, 4], 0.1, observation)

    def measured(classifier):
        best = utilities(game, classifier, np.arange(5.0)[:, None], game.cover.rows).max()
        return Candidate(classifier, game.false_positive_rate(classifier), best)

    parts = (
        measured(lambda rows, table=table: table[rows[:, 0].astype(int)])
        for table in (first, second)
    )
    promised = mix(*parts, share)
    found = measured(promised.classifier)
    assert found.false_positive_rate == pytest.approx(promised.false_positive_rate)
    assert found.utility <= promised.utility + 1e-12


def test_the_frontier_and_its_best_mix_by_hand():
    frontier = Frontier()
    for rate, utility in [(0.04, 9), (0.0, 10), (0.2, 4), (0.1, 4)]:
        frontier.add(Candidate(None, rate, utility))
    assert [c.false_positive_rate for c in frontier.candidates] == [0.04, 0.0, 0.1]
    assert [frontier.is_undominated(0.1, utility) for utility in (4, 3)] == [False, True]
    assert frontier.best_within(0.05).utility == pytest.approx(7)


def test_kitchen_sinks_approximate_the_gaussian_kernel():
    first, second = KitchenSinks.draw(2, 50_000, np.random.default_rng(0))(
        np.array([[0, 0], [0.6, 0.8]])
    )
    assert 2 * np.mean(first * second) == pytest.approx(np.exp(-0.5), abs=0.01)


def test_the_one_class_svm_and_its_poisoning():
    random = np.random.default_rng(0)
    rows, target = random.normal(0, 0.2, (1000, 3)), np.ones(3)
    sinks = KitchenSinks.draw(3, 50, random)
    clean, poisoned = (OneClass.fit(x, sinks, 0.05) for x in (rows, poison(rows, target, 0.2, 1.0)))
    assert clean.is_anomaly(rows).mean() == pytest.approx(0.05, abs=0.01)
    assert clean.is_anomaly(0.8 * target[None]) and not poisoned.is_anomaly(0.8 * target[None])
    assert poisoned.norm < clean.norm
    # With every row the same, w is that row's features.
    assert OneClass.fit(0 * rows, sinks, 0.05).weights == pytest.approx(
        np.cos(sinks.phases), abs=1e-6
    )


def test_the_example_in_the_manual():
    code, _ = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "game.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert names["by_eda"].utility < 0.9 * names["by_cfs"].utility
