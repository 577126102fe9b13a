"""The `dnsguard train` command, which learns a model from files."""

import logging
import time
from pathlib import Path

import click

from dnsguard.cli import options

log = logging.getLogger(__name__)


@click.command()
@options.inputs
@options.state
@options.config
def train(names: list[str], state: Path | None, config_file: Path | None) -> None:
    """Learn from files, and activate the best model that the history supports."""
    from dnsguard.cli.reading import log_run_summary, with_progress
    from dnsguard.cli.states import required_state_folder
    from dnsguard.config import load_config
    from dnsguard.core.keys import key_text
    from dnsguard.core.times import SECOND
    from dnsguard.ingest.files.inputs import Inputs
    from dnsguard.outputs.ecs import decision_message
    from dnsguard.render.model_facts import summary
    from dnsguard.render.model_text import summary_text
    from dnsguard.store.store import Store
    from dnsguard.store.timeline import delete_unused_history
    from dnsguard.train.promotion import retrain
    from dnsguard.train.recording import record_history

    config = load_config(config_file)
    folder, inputs = required_state_folder(state, config), Inputs.from_config(names, config)
    with Store(folder, access="write") as store:
        pipeline, incidents = record_history(with_progress(inputs), store, config)
        store.health.add(pipeline.stats().meter_time // SECOND, log_run_summary(inputs, pipeline))
        if incidents:
            log.warning(
                "Incidents opened on %s. Their traffic is not learned until it gets a benign "
                "verdict: see `dnsguard incidents list`.",
                ", ".join(map(key_text, incidents[:5])) + (", and more" if incidents[5:] else ""),
            )
        log.info("Solving the game.")
        decision = retrain(store, config, int(time.time()), is_asked=True)
        if decision.action == "refused":
            log.warning("%s", decision_message(decision))
        delete_unused_history(store, config)
        print(summary_text(summary(store, config)))
