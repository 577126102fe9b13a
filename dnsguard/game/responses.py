"""The attacker's utility (Eq. 1), best response and regret (Eq. 16) against a classifier.

The reward is what the attacker gains from an action that is not inspected. Cover is the benign
traffic that the defender sees mixed with the attacker's action.
"""

from dataclasses import dataclass

import numpy as np

from dnsguard.game.game import Classifier, Game
from dnsguard.game.space import Space

_ROWS_AT_ONCE = 2**15
_RANDOM_MOVES, _SLOPE_MOVES = 6, np.array([0.1, 0.3, 1, 3])


@dataclass(frozen=True)
class Response:
    """An attacker's action. Its utility is its reward times the chance of not being inspected."""

    utility: float
    reward: float
    action: np.ndarray


def utilities(
    game: Game, classifier: Classifier, actions: np.ndarray, cover: np.ndarray
) -> np.ndarray:
    """Return each action's utility (Eq. 1), with the expectation over the rows of `cover`."""
    passing, step = np.empty(len(actions)), max(_ROWS_AT_ONCE // len(cover), 1)
    for start in range(0, len(actions), step):
        observed = game.observe(actions[start : start + step], cover)
        passes = 1 - classifier(observed)
        if game.certain_from < np.inf:
            passes *= game.observed_reward(observed) < game.certain_from
        passing[start : start + step] = passes.reshape(-1, len(cover)).mean(axis=1)
    return game.reward(actions) * passing


def uniform_actions(game: Game, count: int, random: np.random.Generator) -> np.ndarray:
    return random.uniform(game.lower, game.upper, (count, game.dimensions))


def _best(game: Game, actions: np.ndarray, found: np.ndarray) -> Response:
    action = actions[found.argmax()]
    return Response(float(found.max()), float(game.reward(action[None])[0]), action)


def sampled_best_response(
    game: Game,
    classifier: Classifier,
    samples: int | None = None,
    *,
    covers: int = 256,
    seed: int = 0,
) -> Response:
    """Return the best of uniformly random actions, as the paper's evaluator does (section 6).

    By default 2,000 actions are tried for each feature.
    """
    random = np.random.default_rng(seed)
    cover = game.draw_cover(covers, random)
    actions = uniform_actions(game, samples or 2000 * game.dimensions, random)
    return _best(game, actions, utilities(game, classifier, actions, cover))


def best_response(
    game: Game,
    classifier: Classifier,
    samples: int | None = None,
    *,
    covers: int = 256,
    climbers: int = 64,
    steps: int = 40,
    seed: int = 0,
) -> Response:
    """Return the attacker's best action, by a stronger search than `sampled_best_response`.

    The search tries uniform actions and as many more at every scale, then hill-climbs from the
    best. It needs no gradient from the classifier, so it treats every classifier alike.
    """
    random, space = np.random.default_rng(seed), Space.from_game(game)
    cover, count = game.draw_cover(covers, random), samples or 2000 * game.dimensions
    low, high = space.ends

    def utilities_at(points: np.ndarray) -> np.ndarray:
        actions = space.actions(points.reshape(-1, game.dimensions))
        return utilities(game, classifier, actions, cover).reshape(points.shape[:-1])

    points = np.vstack(
        [space.points(uniform_actions(game, count, random)), space.scatter(count, random)]
    )
    found = utilities_at(points)
    # Half of the starting points are the best found. The other half rank lower, in case a
    # worse start leads to a higher local maximum.
    order = np.argsort(-found)
    chosen = np.unique(
        np.append(
            order[: climbers // 2], order[np.geomspace(1, count, climbers // 2).astype(int) - 1]
        )
    )
    points, found, rows = points[chosen], found[chosen], np.arange(len(chosen))
    for size in np.geomspace(0.2, 0.001, steps):
        stride = size * (high - low)
        nudges = np.diag(1e-4 * (high - low))
        rises = utilities_at(points[:, None] + nudges) - utilities_at(points[:, None] - nudges)
        slopes = space.uphill(points, rises)
        shape = len(points), _RANDOM_MOVES, game.dimensions
        jumps = random.normal(size=shape) * (random.random(shape) < random.uniform(0.1, 1.5))
        moves = np.concatenate([jumps, slopes[:, None] * _SLOPE_MOVES[:, None]], axis=1)
        trials = np.clip(points[:, None] + stride * moves, low, high)
        tried = utilities_at(trials)
        best = tried.argmax(axis=1)
        is_better = tried[rows, best] > found
        points[is_better], found[is_better] = (
            trials[rows, best][is_better],
            tried[rows, best][is_better],
        )
    return _best(game, space.actions(points), found)


def relative_regret(response: Response, base: Response) -> float:
    """Return by how many percent the utility of `response` exceeds that of `base` (Eq. 16).

    Below 0, the classifier that `response` attacks is the better one.
    """
    return 100 * (response.utility - base.utility) / base.utility
