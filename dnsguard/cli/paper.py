"""The `dnsguard paper` commands, which rerun the experiments of the two papers.

EDA is the exploitability descent algorithm, CFS the closed-form based search, and LP the linear
program.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dnsguard.cli import options
from dnsguard.errors import InputError

if TYPE_CHECKING:
    from dnsguard.config import Config
    from dnsguard.evaluate.paper.result import Result
    from dnsguard.game import Game, Solver

_Decorator = Callable[[Any], Any]


def _numbers(flag: str, default: str, most: int, about: str) -> _Decorator:
    """Return an option that takes a comma-separated list of integers from 1 to `most`."""

    def parse(_: click.Context, __: click.Parameter, text: str) -> list[int]:
        words = text.replace(",", " ").split()
        if not words or not all(word.isdecimal() and 1 <= int(word) <= most for word in words):
            raise InputError(
                f"{flag} takes numbers from 1 to {most}, such as {default}, not {text!r}."
            )
        return list(map(int, words))

    return click.option(
        flag, default=default, show_default=True, metavar="N,...", callback=parse, help=about
    )


def _dims(default: str) -> _Decorator:
    return _numbers("--dims", default, 50, "The numbers of features.")


def _runs(default: int) -> _Decorator:
    about = "Each has the next seed."
    return click.option(
        "--runs", type=click.IntRange(1), default=default, show_default=True, help=about
    )


def _solver(*others: str) -> _Decorator:
    choice = click.Choice(["eda", "printed-eda", *others])
    return click.option(
        "--solver", type=choice, default="eda", help="By default eda, the fast one."
    )


_seed = click.option("--seed", type=click.IntRange(0), default=1, show_default=True)


@click.group()
def paper() -> None:
    """Rerun the experiments of both papers."""


@paper.command()
@_dims("1,2,3,4,5,10,20")
@_solver("lp", "cfs")
@_runs(1)
@_seed
@options.as_json
@options.config
def regret(
    dims: list[int], solver: "Solver", runs: int, seed: int, as_json: bool, config_file: Path | None
) -> None:
    """A solver's regret against CFS, with the identity observation."""
    from dnsguard.config import load_config
    from dnsguard.evaluate.paper.result import print_rows
    from dnsguard.evaluate.paper.synthetic import check_lp_sizes, regret_row

    load_config(config_file)
    check_lp_sizes(dims if solver == "lp" else [])
    rows = (regret_row(n, solver, run) for n in dims for run in range(seed, seed + runs))
    if as_json:
        for row in rows:
            print(json.dumps(row), flush=True)
    else:
        print_rows(list(rows))


def _experiment(*own_options: _Decorator) -> Callable[[Callable[..., "Result"]], click.Command]:
    """Return a decorator that makes a function into a `paper` subcommand.

    The subcommand prints the function's result and saves its plot. Input files reach the function
    as the arguments `game` and `test`.
    """

    def make(run: Callable[..., "Result"]) -> click.Command:
        """Register `run` as a `paper` subcommand, with its own options and the shared ones."""

        def command(plot: Path, as_json: bool, config_file: Path | None, **given: Any) -> None:
            """Run the experiment, print its result and save its plot."""
            from dnsguard.config import load_config

            options.check_plotting(plot, "pyod")
            config = load_config(config_file)
            if names := given.pop("names", None):
                given["game"], given["test"] = _games_from_traffic(names, config, given["seed"])
            result = run(**given)
            if as_json:
                print("\n".join(map(json.dumps, result.rows)))
            else:
                result.print()
            result.save_plot(plot)
            click.echo(f"The plot is in {plot}.", err=True)

        shared = _seed, options.plot(f"{run.__name__}.png"), options.as_json, options.config
        for option in reversed((*own_options, *shared)):
            command = option(command)
        return paper.command(run.__name__, help=run.__doc__)(command)

    return make


def _games_from_traffic(names: list[str], config: "Config", seed: int) -> tuple["Game", "Game"]:
    """Return a training game and a test game, built from the traffic in the input files."""
    from dnsguard.cli.reading import with_progress
    from dnsguard.evaluate.paper import case_study
    from dnsguard.ingest.files.inputs import Inputs

    inputs = Inputs.from_config(names, config)
    games = case_study.games(with_progress(inputs), config, seed)
    click.echo(f"{inputs.stats}.", err=True)
    return games


@_experiment(_dims("1,2,3,4,5,10"), _solver(), _runs(1))
def table1(dims: list[int], solver: "Solver", runs: int, seed: int) -> "Result":
    """The time that the LP and EDA take."""
    from dnsguard.evaluate.paper.synthetic import Plan, table_1

    return table_1(Plan(dims, range(seed, seed + runs), solver))


@_experiment(_dims("1,2,3,4,5,10"), _solver(), _runs(1))
def table2(dims: list[int], solver: "Solver", runs: int, seed: int) -> "Result":
    """The false-positive rates of the LP and EDA on test data."""
    from dnsguard.evaluate.paper.synthetic import Plan, table_2

    return table_2(Plan(dims, range(seed, seed + runs), solver))


@_experiment(options.inputs, _solver())
def table3(game: "Game", test: "Game", solver: "Solver", seed: int) -> "Result":
    """EDA beside four classical detectors, on your traffic."""
    from dnsguard.evaluate.paper.case_study import table_3

    return table_3(game, test, solver, seed)


@_experiment(options.inputs, _solver())
def figure1(game: "Game", test: "Game", solver: "Solver", seed: int) -> "Result":
    """How much the sampled best response varies, on your traffic."""
    from dnsguard.evaluate.paper.case_study import figure_1

    return figure_1(game, test, solver, seed)


@_experiment(_dims("1,2,3,4,5,10,20"), _solver(), _runs(1))
def figure2(dims: list[int], solver: "Solver", runs: int, seed: int) -> "Result":
    """The regret of the LP and of EDA."""
    from dnsguard.evaluate.paper.synthetic import Plan, figure_2

    return figure_2(Plan(dims, range(seed, seed + runs), solver))


@_experiment(
    options.inputs,
    click.option(
        "--iterations", type=click.IntRange(1), default=3000, show_default=True, help="At most."
    ),
)
def figure3(game: "Game", test: "Game", iterations: int, seed: int) -> "Result":
    """The printed EDA as it learns, on your traffic."""
    from dnsguard.evaluate.paper.case_study import figure_3

    return figure_3(game, iterations, seed)


@_experiment(_numbers("--sizes", "2,5,10,20,50,100,500", 5000, "The values of r."), _runs(10))
def poisoning(sizes: list[int], runs: int, seed: int) -> "Result":
    """The second paper: poisoning a one-class SVM."""
    from dnsguard.evaluate.paper.poisoning import poisoning

    return poisoning(sizes, range(seed, seed + runs))
