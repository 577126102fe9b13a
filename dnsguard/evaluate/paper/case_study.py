"""Rerun the DNS case study of Petrova et al. (section 6.2), on three features of windows.

EDA is the exploitability descent algorithm, which trains a net against the attacker's best
response.
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dnsguard.config import Config
from dnsguard.core.batch import Batch
from dnsguard.core.keys import DOMAIN
from dnsguard.core.windows import ENTROPY, LENGTH, SPECIAL, Windows
from dnsguard.errors import InputError
from dnsguard.evaluate.paper.result import Result
from dnsguard.evaluate.paper.synthetic import PHI
from dnsguard.game import Classifier, Game, Solver, best_response, solve
from dnsguard.game.responses import uniform_actions, utilities
from dnsguard.model.model import Model
from dnsguard.pipeline import Pipeline

log = logging.getLogger(__name__)

MAX_WINDOWS, MIN_WINDOWS = 40_000, 400
_ACTION_QUANTILE = 0.999  # The paper has no action bounds. These allow any best response.
_PAPER_TABLE = {"EDA": 58.75, "PCA": 85.83, "IF": 86.74, "KNN": 87.38, "CBLOF": 131.0}
_SCALINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"linear": np.asarray, "log": np.log1p}


def games(batches: Iterable[Batch], config: Config, seed: int) -> tuple[Game, Game]:
    """Return a training game and a test game, on a 3:1 split of a sample of domain windows."""
    random, kept = np.random.default_rng(seed), [np.empty((0, 4))]

    def keep(closed: Windows) -> None:
        rows = closed.rows["features"][closed.rows["kind"] == DOMAIN][:, [LENGTH, ENTROPY, SPECIAL]]
        ranked = np.vstack([kept.pop(), np.column_stack([random.random(len(rows)), rows])])
        kept.append(ranked[np.argsort(ranked[:, 0], kind="stable")[:MAX_WINDOWS]])

    list(Pipeline(config, Model(()), b"", keep, keeps_all_totals=False).run(batches))
    if len(rows := kept[0][:, 1:]) < MIN_WINDOWS:
        raise InputError(f"The input has {len(rows)} windows. Give at least {MIN_WINDOWS}.")
    upper, cut = np.quantile(rows, _ACTION_QUANTILE, axis=0) + 1, 3 * len(rows) // 4
    game = Game(np.zeros(3), upper, lambda x: x[:, 0] * x[:, 1], rows[:cut], PHI, "additive")
    return game, game.on(rows[cut:])


def _classical(name: str, scaling: str, game: Game, seed: int) -> Classifier:
    """Return the classical anomaly detector `name` as a classifier that gives 0 or 1.

    The detector is fitted on two thirds of the benign rows, and its threshold is set on the rest.
    """
    from pyod.models import cblof, iforest, knn, pca

    detector = {
        "PCA": lambda: pca.PCA(random_state=seed),
        "IF": lambda: iforest.IForest(random_state=seed),
        "KNN": lambda: knn.KNN(method="largest"),
        "CBLOF": lambda: cblof.CBLOF(random_state=seed),
    }[name]()
    training, validation = game.split(np.random.default_rng(seed))
    scale = _SCALINGS[scaling]
    mean, deviation = scale(training.benign.rows).mean(0), scale(training.benign.rows).std(0) + 1e-9
    detector.fit((scale(training.benign.rows) - mean) / deviation)

    def score(rows: np.ndarray) -> np.ndarray:
        return detector.decision_function((scale(rows) - mean) / deviation)

    threshold = np.quantile(score(validation.benign.rows), 1 - game.phi)
    return lambda rows: 1.0 * (score(rows) > threshold)


def _attack_row(
    name: str, scaling: str | None, classifier: Classifier, test: Game
) -> dict[str, Any]:
    """Return a table row with a classifier's false positives and its best attacker's utility."""
    response = best_response(test, classifier, 3000, covers=64, climbers=16, steps=20)
    # The action is scored again on every test row, in case it overfits the few rows of cover.
    (utility,) = utilities(test, classifier, response.action[None], test.benign.rows)
    return {
        "detector": name,
        "scaling": scaling,
        "false_positive_percent": 100 * test.false_positive_rate(classifier),
        "utility": float(utility),
        "reward": response.reward,
    }


def table_3(game: Game, test: Game, solver: Solver, seed: int) -> Result:
    """Compare the attacker's best utility against EDA and against four classical detectors."""
    rows = [_attack_row("EDA", None, solve(game, solver, seed=seed), test)]
    for name in list(_PAPER_TABLE)[1:]:
        log.info("Attacking %s.", name)
        tried = []
        for scaling in _SCALINGS:
            try:
                tried.append(
                    _attack_row(name, scaling, _classical(name, scaling, game, seed), test)
                )
            except ValueError as error:  # CBLOF refuses data with no small clusters.
                log.warning("%s cannot be fitted on a %s scale: %s", name, scaling, error)
        rows += sorted(tried, key=lambda row: row["utility"])[:1]
    for row in rows:
        row["times_eda"] = row["utility"] / rows[0]["utility"]
        row["times_eda_paper"] = _PAPER_TABLE[row["detector"]] / _PAPER_TABLE["EDA"]
    rows.sort(key=lambda row: row["utility"])

    def draw(figure: Any) -> None:
        """Plot the attacker's utility as a multiple of that against EDA, beside the paper's."""
        axes, places = figure.subplots(), np.arange(len(rows))
        for shift, column, label in (
            (-0.2, "times_eda", "here"),
            (0.2, "times_eda_paper", "paper"),
        ):
            axes.bar_label(
                axes.bar(places + shift, [row[column] for row in rows], 0.4, label=label),
                fmt="%.2f",
            )
        axes.set(xticks=places, xticklabels=[row["detector"] for row in rows], ylabel="times EDA's")
        axes.legend()

    note = (
        "The paper gives no units, so only the ratios compare. Each classical detector has the "
        "better of a linear and a log scaling of the features."
    )
    return Result("Table 3: the attacker's best utility", rows, note, draw)


def figure_1(game: Game, test: Game, solver: Solver, seed: int) -> Result:
    """Measure how much the sampled estimate of the attacker's best utility varies."""
    random, classifier = np.random.default_rng(seed), solve(game, solver, seed=seed)
    actions, cover = uniform_actions(test, 1_000_000, random), test.draw_cover(32, random)
    pool = np.sort(utilities(test, classifier, actions, cover))
    # The maximum of n uniform quantiles is distributed as U ** (1 / n), so one draw does for n.
    estimates = pool[(len(pool) * random.random(10_000) ** (1 / 30_000)).astype(int)]
    rows = [
        {"source": source, "lowest": low, "highest": high, "spread_percent": 100 * (1 - low / high)}
        for source, low, high in (
            ("here", estimates.min(), estimates.max()),
            ("paper", 58.37, 58.75),
        )
    ]

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        axes.hist(estimates, 40)
        axes.set(xlabel="the attacker's estimated best utility", ylabel="estimates")

    note = "Each of 10,000 estimates is the best of 30,000 actions, drawn from a pool of a million."
    return Result("Figure 1: how much the sampled best response varies", rows, note, draw)


def figure_3(game: Game, iterations: int, seed: int) -> Result:
    """Trace the printed EDA's multiplier, false-positive rate and best response in training."""
    solution = solve(game, "printed-eda", seed=seed, most_iterations=iterations)
    trace, final = solution.details["trace"], solution.details["value"]
    marks = sorted({1, *(mark for mark in (50, 250, 1000, 3000) if mark < len(trace)), len(trace)})
    rows = [
        {
            "iteration": mark,
            "multiplier": multiplier,
            "false_positive_percent": 100 * rate,
            "utility": utility,
            "times_final": utility / final,
            "times_final_paper": {250: "near 1"}.get(mark),
        }
        for mark in marks
        for multiplier, rate, utility in [trace[mark - 1]]
    ]

    def draw(figure: Any) -> None:
        titles = "multiplier", "false-positive rate", "best response"
        for axes, values, title in zip(figure.subplots(1, 3), trace.T, titles, strict=True):
            axes.plot(values, lw=0.5)
            axes.set(
                title=title, xlabel="iteration", yscale="log" if title == titles[2] else "linear"
            )

    ending = "met its stopping rule" if solution.details["has_converged"] else "was cut off"
    note = f"It {ending} at iteration {len(trace):,}. The final mix leaves at most {final:,.0f}."
    return Result("Figure 3: the printed EDA as it learns", rows, note, draw)
