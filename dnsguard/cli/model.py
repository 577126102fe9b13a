"""The `dnsguard model` commands, which inspect, choose and restrict the model.

All of them work while the daemon runs. The daemon applies a change within a second.
"""

import json
import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dnsguard.cli import options, values
from dnsguard.errors import InputError

if TYPE_CHECKING:
    from dnsguard.store.models import Action
    from dnsguard.store.store import Store

log = logging.getLogger(__name__)

_generation = click.argument("generation", type=int, required=False)
_reason = click.option("--reason", default="", metavar="TEXT", help="Why, for the record.")
_UNTIL_UNPINNED = "No retrain replaces it until `dnsguard model unpin`."


@click.group()
def model() -> None:
    """Look at the model, choose another, or say what it must not learn."""


@model.command()
@options.state
@options.as_json
@options.config
def show(state: Path | None, as_json: bool, config_file: Path | None) -> None:
    """Show the active model, its budget and its bounds. With no state, show the starter."""
    from dnsguard.cli.states import opened
    from dnsguard.config import load_config
    from dnsguard.render.model_facts import summary
    from dnsguard.render.model_text import summary_text

    if state or load_config(config_file).state_folder:
        with opened(state, config_file) as (store, config):
            facts = summary(store, config)
    else:
        log.info("No --state was given, so this is the starter that ships with dnsguard.")
        facts = summary(None, load_config(config_file))
    print(json.dumps(facts) if as_json else summary_text(facts))


@model.command("list")
@options.state
@options.as_json
@options.config
def list_(state: Path | None, as_json: bool, config_file: Path | None) -> None:
    """List the models that are kept, with each decision about them and its reason."""
    from dnsguard.cli.states import opened
    from dnsguard.render.decisions import decision_facts, print_decisions

    with opened(state, config_file) as (store, _):
        facts = decision_facts(store.models)
    if as_json:
        print("".join(json.dumps(row) + "\n" for row in facts), end="")
    else:
        print_decisions(facts)


def _activate(store: "Store", generation: int, action: "Action", reason: str) -> None:
    """Make a stored model the active one, and record the decision with its reason."""
    chosen = store.models.load(generation)
    store.models.decide(chosen, action, reason or "By command.", int(time.time()))
    if action == "unpinned":
        log.info("Model %d stays active until a retrain promotes another.", generation)
    else:
        log.info("Model %d is active. %s", generation, _UNTIL_UNPINNED)


@model.command()
@_generation
@_reason
@options.state
@options.config
def rollback(
    generation: int | None, reason: str, state: Path | None, config_file: Path | None
) -> None:
    """Go back to the model before this one, or to GENERATION, and pin it."""
    from dnsguard.cli.states import opened

    with opened(state, config_file, access="edit") as (store, _):
        if generation is None and (generation := store.models.previously_active()) is None:
            raise InputError("No older model is kept. `dnsguard model rollback 0` is the starter.")
        _activate(store, generation, "rolled-back", reason)


@model.command()
@_generation
@_reason
@options.state
@options.config
def pin(generation: int | None, reason: str, state: Path | None, config_file: Path | None) -> None:
    """Hold the active model, or GENERATION, against every retrain."""
    from dnsguard.cli.states import opened

    with opened(state, config_file, access="edit") as (store, _):
        chosen = store.models.active_decision().generation if generation is None else generation
        _activate(store, chosen, "pinned", reason)


@model.command()
@_reason
@options.state
@options.config
def unpin(reason: str, state: Path | None, config_file: Path | None) -> None:
    """Let retrains replace the model again."""
    from dnsguard.cli.states import opened

    with opened(state, config_file, access="edit") as (store, _):
        if store.models.is_pinned:
            _activate(store, store.models.active_decision().generation, "unpinned", reason)
        else:
            log.info("No model was pinned.")


@model.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@options.state
@options.config
def export(file: Path, state: Path | None, config_file: Path | None) -> None:
    """Write the active model to FILE. It names the site's domains and clients."""
    from dnsguard.cli.states import opened
    from dnsguard.store.files import write_atomically

    with opened(state, config_file) as (store, _):
        active = store.model()
    try:
        write_atomically(file, active.save)
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from None
    log.info("Model %d is in %s.", active.generation, file)


@model.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@_reason
@options.state
@options.config
def import_(file: Path, reason: str, state: Path | None, config_file: Path | None) -> None:
    """Make an exported model active, and pin it."""
    from dnsguard.cli.states import opened
    from dnsguard.model.model import Model

    imported = Model.load(file)
    # The digest describes the settings and exclusions of the state that exported the model.
    imported = replace(imported, learning=replace(imported.learning, settings_digest=""))
    with opened(state, config_file, access="write") as (store, _):
        reason = reason or f"From {file.name!a}."
        decision = store.models.add(imported, "imported", reason, int(time.time()))
    log.info("It is active as model %d. %s", decision.generation, _UNTIL_UNPINNED)


@model.command()
@click.argument("key", type=values.Key(), metavar="[DOMAIN|CLIENT]", required=False)
@click.option("--since", type=values.Time(), help="By default, from the start.")
@click.option("--until", type=values.Time(), help="By default, for ever.")
@_reason
@options.state
@options.config
def exclude(
    key: bytes | None,
    since: int | None,
    until: int | None,
    reason: str,
    state: Path | None,
    config_file: Path | None,
) -> None:
    """Leave a domain, a client or a span of time out of learning, and learn again.

    It is still watched. Times are ISO 8601, in UTC unless they name a zone.
    """
    from dnsguard.cli.states import as_stored, opened, retrain_after_exclusion
    from dnsguard.render.model_facts import exclusion_text
    from dnsguard.store.feedback import FOREVER

    if key is None and until is None:
        raise InputError("Give a domain or a client, or a span of time that ends: --until TIME.")
    first, last = since or 0, FOREVER if until is None else until
    if first >= last:
        raise InputError("--since must come before --until.")
    with opened(state, config_file, access="edit") as (store, config):
        with store.transaction():
            store.feedback.exclude(key and as_stored(key, store, config), first, last, reason)
            log.info("%s", exclusion_text(store.feedback.exclusions()[-1]))
        retrain_after_exclusion(store, config)


@model.command()
@click.argument("number", type=int)
@options.state
@options.config
def include(number: int, state: Path | None, config_file: Path | None) -> None:
    """Undo the exclusion that `model show` lists under NUMBER, and learn again."""
    from dnsguard.cli.states import opened, retrain_after_exclusion

    with opened(state, config_file, access="edit") as (store, config):
        if not store.feedback.include(number):
            raise InputError(f"There is no exclusion {number}. `dnsguard model show` lists them.")
        retrain_after_exclusion(store, config)
