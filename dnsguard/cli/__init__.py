"""The command line. Each command imports what it needs when it runs, so that all start quickly."""

from typing import Annotated

import typer

from dnsguard import __version__
from dnsguard.cli import files, model, run

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"dnsguard {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Catch data leaving through DNS, and state how much can still leak."""


for command in (files.demo, run.run, files.replay, files.train, files.queries, files.windows):
    app.command()(command)
app.add_typer(model.app, name="model")
