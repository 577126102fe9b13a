"""Rerun the synthetic experiments of Petrova et al. (section 6.1).

The benign data is normally distributed, and the reward is the sum of the features.

EDA is the exploitability descent algorithm, which trains a net against the attacker's best
response. CFS is the closed-form based search, which is optimal when actions are observed exactly.
"""

import functools
import itertools
import logging
import time
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dnsguard.evaluate.paper.result import Result, draw_lines
from dnsguard.game import (
    Classifier,
    Game,
    Solver,
    best_response,
    relative_regret,
    sampled_best_response,
    solve,
)
from dnsguard.game.cfs import least_within_budget
from dnsguard.game.lp import PAPER_STEPS, checked_steps

log = logging.getLogger(__name__)

PHI, BOUNDS = 0.05, (0.0, 10.0)  # The paper gives no bounds for the actions.
Observed = Literal["identity", "additive"]
_OBSERVATIONS: tuple[Observed, ...] = ("identity", "additive")

_PAPER_SECONDS = {
    "lp": {1: 0.1, 2: 5.6, 3: 247.8, 4: 424.3, 5: 1885.7},
    "eda": {1: 3241.0, 2: 3719.0, 3: 4782.0, 4: 5967.0, 5: 5935.0, 10: 12571.0, 20: 50000.0},
}
_PAPER_RATES = {
    ("identity", "lp"): {1: 4.98, 2: 4.95, 3: 5.03, 4: 4.74, 5: 4.95},
    ("identity", "eda"): {1: 4.96, 2: 5.02, 3: 5.11, 4: 4.84, 5: 4.99, 10: 5.06},
    ("additive", "lp"): {1: 5.27, 2: 4.51, 3: 6.69, 4: 4.24, 5: 4.72},
    ("additive", "eda"): {1: 5.19, 2: 4.76, 3: 5.54, 4: 5.06, 5: 4.91, 10: 5.09},
}


def games(n: int, seed: int, observation: Observed = "identity") -> tuple[Game, Game]:
    """Return a training game on 750 n rows and a test game on 250 n rows, with n features."""
    random = np.random.default_rng([n, seed])
    rows = random.normal(random.uniform(1.6, 8.4, n), random.uniform(1, 1.25, n), (1000 * n, n))
    lower, upper = (np.full(n, bound) for bound in BOUNDS)
    game = Game(
        lower, upper, lambda actions: actions.sum(axis=1), rows[: 750 * n], PHI, observation
    )
    return game, game.on(rows[750 * n :])


@dataclass(frozen=True)
class Run:
    """One solver's classifier for one synthetic game, with the time that solving took."""

    test: Game
    classifier: Classifier
    seconds: float
    details: dict[str, Any]

    @staticmethod
    def measure(n: int, solver: Solver, seed: int, observation: Observed = "identity") -> "Run":
        log.info("Solving n = %d with %s, %s observation, seed %d.", n, solver, observation, seed)
        (game, test), start = games(n, seed, observation), time.perf_counter()
        solution = solve(game, solver, seed=seed)
        return Run(test, solution.classifier, time.perf_counter() - start, solution.details)

    @functools.cached_property
    def rate(self) -> float:
        """The false-positive rate on the test rows."""
        return self.test.false_positive_rate(self.classifier)

    def regret(self, evaluator: Any = best_response) -> float:
        """Return the regret in percent, against CFS at an equal false-positive rate on the test."""
        value = solve(self.test.on(self.test.benign, self.rate), "cfs").details["value"]
        return float(100 * (evaluator(self.test, self.classifier).utility / value - 1))


def check_lp_sizes(dims: list[int]) -> None:
    """Raise `GameError` if the LP would be too large for any number of features in `dims`."""
    for n in dims:
        checked_steps(games(n, 0)[0], None)


def regret_row(n: int, solver: Solver, seed: int) -> dict[str, Any]:
    """Solve one game with n features, and return its regret, false positives and time as a row."""
    run = Run.measure(n, solver, seed)
    return {
        "n": n,
        "solver": solver,
        "regret_percent": run.regret(),
        "sampled_regret_percent": run.regret(sampled_best_response),
        "false_positive_rate": run.rate,
        "seconds": run.seconds,
    } | {key: run.details[key] for key in ("has_converged", "iterations") if key in run.details}


@dataclass(frozen=True)
class Plan:
    """The numbers of features, the seeds and the solver for an experiment."""

    dims: list[int]
    seeds: range
    solver: Solver  # The form of EDA to run: "eda" or "printed-eda".

    def runs(self, n: int, kind: str, observation: Observed = "identity") -> list[Run]:
        """Solve one game per seed with `kind`, which is "lp" or "eda".

        As in the paper, the LP has no runs above n = 5.
        """
        if kind == "lp" and n not in PAPER_STEPS:
            return []
        return [
            Run.measure(n, "lp" if kind == "lp" else self.solver, s, observation)
            for s in self.seeds
        ]


def _mean(values: list[float]) -> float | None:
    return float(np.mean(values)) if values else None


def table_1(plan: Plan) -> Result:
    """Measure the seconds that the LP and EDA take to solve a game."""
    rows = []
    for n in plan.dims:
        row: dict[str, Any] = {"n": n, "lp_steps": PAPER_STEPS.get(n)}
        for kind, seconds in _PAPER_SECONDS.items():
            row[kind] = _mean([run.seconds for run in plan.runs(n, kind)])
            row[f"{kind}_paper"] = seconds.get(n)
        rows.append(row)

    def draw(figure: Any) -> None:
        draw_lines(axes := figure.subplots(), rows, "n", list(rows[0])[2:])
        axes.set(yscale="log", ylabel="seconds")

    note = f"The solver is {plan.solver}. The LP's time includes its search for a bandwidth."
    return Result("Table 1: seconds to solve", rows, note, draw)


def table_2(plan: Plan) -> Result:
    """Measure the false-positive rates of the LP and EDA on test data."""
    rows = []
    for observation, n in itertools.product(_OBSERVATIONS, plan.dims):
        row: dict[str, Any] = {"observation": observation, "n": n}
        for kind in ("lp", "eda"):
            row[kind] = _mean([100 * run.rate for run in plan.runs(n, kind, observation)])
            row[f"{kind}_paper"] = _PAPER_RATES[observation, kind].get(n)
        rows.append(row)

    def draw(figure: Any) -> None:
        for axes, observation in zip(
            figure.subplots(1, 2, sharey=True), _OBSERVATIONS, strict=True
        ):
            own = [row for row in rows if row["observation"] == observation]
            draw_lines(axes, own, "n", list(rows[0])[2:])
            axes.set(title=observation, ylabel="percent")

    note = f"The budget is 5%, and the solver is {plan.solver}."
    return Result("Table 2: false positives on test data, in percent", rows, note, draw)


def at_rate(classifier: Classifier, test: Game, rate: float) -> Classifier:
    """Return `classifier` with its odds scaled so that it flags the share `rate` of test rows."""

    def shifted(divisor: float) -> Classifier:
        def chances(rows: np.ndarray) -> np.ndarray:
            chance = classifier(rows)
            return chance / (chance + divisor * (1 - chance))

        return chances

    return shifted(
        least_within_budget(lambda x: test.false_positive_rate(shifted(x)) <= rate, 1e-4, 1e4)
    )


def _against_lp(eda: Run, lp: Run) -> float:
    """Return EDA's regret against the LP (Eq. 16), at the LP's false-positive rate on the test."""
    equal = at_rate(eda.classifier, lp.test, lp.rate)
    ours, theirs = (
        best_response(lp.test, c, covers=500, climbers=16, steps=20) for c in (equal, lp.classifier)
    )
    return relative_regret(ours, theirs)


def figure_2(plan: Plan) -> Result:
    """Measure the regret of the LP and EDA against CFS, and of EDA against the LP."""
    rows = []
    for n in plan.dims:
        lps = plan.runs(n, "lp", "additive")
        pairs = zip(plan.runs(n, "eda", "additive") if lps else [], lps, strict=True)
        rows.append(
            {
                "n": n,
                "lp": _mean([run.regret() for run in plan.runs(n, "lp")]),
                "lp_paper": {5: 15.0}.get(n),
                "eda": _mean([run.regret() for run in plan.runs(n, "eda")]),
                "eda_paper": {20: 6.46}.get(n),
                "additive_eda_against_lp": _mean([_against_lp(*pair) for pair in pairs]),
            }
        )

    def draw(figure: Any) -> None:
        left, right = figure.subplots(1, 2)
        draw_lines(left, rows, "n", list(rows[0])[1:5])
        draw_lines(right, rows, "n", ["additive_eda_against_lp"])
        left.set(title="Identity: against CFS", ylabel="percent")
        right.set_title("Additive: EDA against the LP")

    note = (
        "The first four are against CFS, with the identity observation. In the last, below 0 is "
        "EDA ahead. All are at equal false positives on test data. The paper's text gives two "
        "figures: 6.46 for EDA at n = 20, and over 15 for the LP at n = 5."
    )
    return Result("Figure 2: relative regret, in percent", rows, note, draw)
