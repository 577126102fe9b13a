"""`dnsguard model`."""

import json
from contextlib import closing
from dataclasses import replace

import typer

from dnsguard.cli.options import AsJson, ConfigFile, StateFolder

app = typer.Typer(no_args_is_help=True, help="Look at the model.", rich_markup_mode=None)


@app.command()
def show(
    state: StateFolder = None, as_json: AsJson = False, config_file: ConfigFile = None
) -> None:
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
    if not model.generation:  # The shipped file knows nothing of this site.
        so_far = learning_state(Timeline(spans, config))
        waiting = learning_state(Timeline([], config)).waiting
        model = replace(
            model, learning=replace(so_far, waiting=waiting, is_starter=True, is_learning=True)
        )
    print(json.dumps(summary(model, health)) if as_json else summary_text(model, health))
