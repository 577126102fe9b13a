"""Defines the command line. Commands import what they need when they run, for a quick start."""

import click

from dnsguard import __version__
from dnsguard.cli import (
    backup,
    check,
    evaluate,
    forget,
    forward,
    incidents,
    model,
    paper,
    replay,
    run,
    train,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(prog)s %(version)s")
def app() -> None:
    """Catch data leaving through DNS, and state how much can still leak."""


for command in (replay.demo, replay.replay, train.train, replay.queries, replay.windows):
    app.add_command(command)
for command in (
    run.run,
    forward.forward,
    check.check,
    incidents.explain,
    forget.forget,
    backup.backup,
    backup.restore,
):
    app.add_command(command)
app.add_command(incidents.incidents)
app.add_command(evaluate.evaluate)
app.add_command(paper.paper)
app.add_command(model.model)
