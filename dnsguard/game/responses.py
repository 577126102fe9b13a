"""What an attacker can get against a classifier: Eq. 1, its maximum, and Eq. 16."""

from dataclasses import dataclass

import numpy as np

from dnsguard.game.game import Classifier, Game
from dnsguard.game.space import Space

_ROWS_AT_ONCE = 2**15
_RANDOM_MOVES, _SLOPE_MOVES = 6, np.array([0.1, 0.3, 1, 3])


@dataclass(frozen=True)
class Response:
    utility: float
    reward: float
    action: np.ndarray


def utilities(
    game: Game, classifier: Classifier, actions: np.ndarray, cover: np.ndarray
) -> np.ndarray:
    """Eq. 1 for each action, with the expectation taken over the rows of `cover`."""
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
    """The paper's evaluator (section 6): the best of 2,000 n uniform actions."""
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
    """A stronger one: those samples and as many at every scale, then a climb from the best.

    It needs no gradient, so treats every classifier alike.
    """
    random, space = np.random.default_rng(seed), Space.from_game(game)
    cover, count = game.draw_cover(covers, random), samples or 2000 * game.dimensions
    low, high = space.ends

    def gains(points: np.ndarray) -> np.ndarray:
        actions = space.actions(points.reshape(-1, game.dimensions))
        return utilities(game, classifier, actions, cover).reshape(points.shape[:-1])

    points = np.vstack(
        [space.points(uniform_actions(game, count, random)), space.scatter(count, random)]
    )
    found = gains(points)
    # Half are the best, and half are further down the order, in case a higher hill starts lower.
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
        rises = gains(points[:, None] + nudges) - gains(points[:, None] - nudges)
        slopes = space.uphill(points, rises)
        shape = len(points), _RANDOM_MOVES, game.dimensions
        jumps = random.normal(size=shape) * (random.random(shape) < random.uniform(0.1, 1.5))
        moves = np.concatenate([jumps, slopes[:, None] * _SLOPE_MOVES[:, None]], axis=1)
        trials = np.clip(points[:, None] + stride * moves, low, high)
        tried = gains(trials)
        best = tried.argmax(axis=1)
        is_better = tried[rows, best] > found
        points[is_better], found[is_better] = (
            trials[rows, best][is_better],
            tried[rows, best][is_better],
        )
    return _best(game, space.actions(points), found)


def relative_regret(response: Response, base: Response) -> float:
    """Eq. 16, in percent. Below 0, the first classifier is the better."""
    return 100 * (response.utility - base.utility) / base.utility
