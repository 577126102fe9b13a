"""`dnsguard model`."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import click

from dnsguard.cli import options


@click.group()
def model() -> None:
    """Look at the model."""


@model.command()
@options.state
@options.as_json
@options.config
def show(state: Path | None, as_json: bool, config_file: Path | None) -> None:
    """Show the model in force, its budget and its bounds. With no state, show the starter."""
    from dnsguard.config import load_config
    from dnsguard.model import STARTER_PATH, Model
    from dnsguard.outputs.summary import summary, summary_text
    from dnsguard.records import Health
    from dnsguard.retrain.history import Timeline, learning_state
    from dnsguard.store import Store

    config = load_config(config_file)
    model, health, spans = Model.load(STARTER_PATH), Health(), []
    if folder := state or config.state_folder:
        with closing(Store(folder)) as store:
            model, health, spans = store.model(), store.health(), store.spans()
    else:
        click.echo(
            "No --state was given, so this is the starter that ships with dnsguard.", err=True
        )
    if not model.generation:  # The shipped file knows nothing of this site.
        so_far = learning_state(Timeline(spans, config))
        waiting = learning_state(Timeline([], config)).waiting
        model = replace(
            model, learning=replace(so_far, waiting=waiting, is_starter=True, is_learning=True)
        )
    print(json.dumps(summary(model, health)) if as_json else summary_text(model, health))
