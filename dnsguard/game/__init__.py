"""The classification game, its solvers and its evaluators. No code here is specific to DNS.

Sections, equations and algorithms are those of Petrova et al., Discovering Imperfectly Observable
Adversarial Actions using Anomaly Detection.
"""

import importlib
from typing import Any, Literal

from dnsguard.game.context_eda import ContextGame, Signal, solve_with_context
from dnsguard.game.game import Classifier, Game, GameError, Solution
from dnsguard.game.responses import Response, best_response, relative_regret, sampled_best_response
from dnsguard.game.sample import Sample
from dnsguard.model.context_net import ContextNet, Contexts

__all__ = [
    "Classifier",
    "ContextGame",
    "ContextNet",
    "Contexts",
    "Game",
    "GameError",
    "Response",
    "Sample",
    "Signal",
    "Solution",
    "Solver",
    "best_response",
    "relative_regret",
    "sampled_best_response",
    "solve",
    "solve_with_context",
]

Solver = Literal["cfs", "lp", "eda", "printed-eda"]
_MODULES = {"cfs": "cfs", "lp": "lp", "eda": "eda", "printed-eda": "printed_eda"}


def solve(game: Game, solver: Solver = "eda", *, seed: int = 0, **options: Any) -> Solution:
    """Return a classifier for `game`, solved for the false-positive budget `game.phi`.

    The `solve` function in each solver's module lists the options of that solver.
    """
    if solver not in _MODULES:
        raise GameError(f"There is no solver {solver!r}. Give one of: {', '.join(_MODULES)}.")
    # Only the chosen solver is imported, because torch and scipy take seconds to import.
    module = importlib.import_module(f"{__name__}.{_MODULES[solver]}")
    return module.solve(game, seed=seed, **options)
