"""The analyst's commands, `incidents` and `explain`. All of them work while the daemon runs."""

import json
import logging
import sys
import time
from pathlib import Path

import click

from dnsguard.cli import options, values

log = logging.getLogger(__name__)

_VERDICTS = ("benign", "malicious", "exercise")
_DESCRIBED_MEMBERS = 12


@click.group()
def incidents() -> None:
    """List the incidents, read one's evidence, and give verdicts."""


@incidents.command("list")
@click.option("--open", "only_open", is_flag=True, help="Only those that are still open.")
@click.option("--since", type=values.Time(), help="Only those opened since then.")
@options.state
@options.as_json
@options.config
def list_(
    only_open: bool, since: int | None, state: Path | None, as_json: bool, config_file: Path | None
) -> None:
    """List the incidents, oldest first."""
    from dnsguard.cli.states import opened
    from dnsguard.render.incidents import print_records, record_facts

    with opened(state, config_file) as (store, _):
        records = store.incidents.still_open() if only_open else store.incidents.all()
        facts = [
            record_facts(record, store.incidents.children_of(record.id))
            for record in records
            if record.opened >= (since or 0) and not record.parent
        ]
    if as_json:
        sys.stdout.writelines(json.dumps(row) + "\n" for row in facts)
    else:
        print_records(facts)


@incidents.command()
@click.argument("incident_id", metavar="ID")
@options.state
@options.as_json
@options.config
def show(incident_id: str, state: Path | None, as_json: bool, config_file: Path | None) -> None:
    """Show an incident's evidence. The start of its ID is enough."""
    from dnsguard.cli.states import open_flushed_state
    from dnsguard.detect.stored_incidents import load_with_children
    from dnsguard.outputs.ecs import incident_facts, incident_message
    from dnsguard.render.incidents import incident_text, record_facts

    with open_flushed_state(state, config_file) as (store, _):
        incident = load_with_children(store, record := store.incidents.by_id_prefix(incident_id))
        children = list(map(record_facts, store.incidents.children_of(record.id)))
    facts = incident_facts(incident, record, record.closed is None)
    facts = {"message": incident_message(incident, at_trigger=False), **facts}
    if children:
        fields = "id", "domain", "client", "bytes_charged"
        facts["dnsguard"]["children"] = [{f: child[f] for f in fields} for child in children]
    print(json.dumps(facts) if as_json else incident_text(facts))


@incidents.command()
@click.argument("incident_id", metavar="ID")
@click.option("--as", "--verdict", "verdict", type=click.Choice(_VERDICTS), required=True)
@click.option("--note", default="", metavar="TEXT", help="Why, for the record.")
@options.state
@options.config
def close(
    incident_id: str, verdict: str, note: str, state: Path | None, config_file: Path | None
) -> None:
    """Close an incident with a verdict, or change its verdict.

    Benign traffic gets a baseline. An attack or an exercise is left out of learning. The verdict is
    for all the incident's domains.
    """
    from dnsguard.cli.states import opened, retrain_after_exclusion
    from dnsguard.core.formatting import bytes_text
    from dnsguard.core.keys import KEY_KINDS, key_text
    from dnsguard.model.bounds import daily_bounds
    from dnsguard.render.model_facts import exclusion_text
    from dnsguard.triage.daemon_flush import flush_daemon
    from dnsguard.triage.verdicts import give_verdict

    with opened(state, config_file, access="edit") as (store, config):
        flush_daemon(store)
        before = store.incidents.by_id_prefix(incident_id)
        record = give_verdict(store, config, before, verdict, note, int(time.time()))  # type: ignore[arg-type]
        members, model = store.incidents.members(record), store.model()
        exclusions = {exclusion.id: exclusion for exclusion in store.feedback.exclusions()}
        log.info("Incident %s is closed as %s.", members[0].id, verdict)
        for member in members[:_DESCRIBED_MEMBERS]:
            key = member.key
            if member.verdict_baseline:
                (cover,) = daily_bounds(model, KEY_KINDS[key[0]], model.rows_of([key]))
                log.info("%s now has a baseline, and alerts again well above it.", key_text(key))
                if cover < float("inf"):
                    log.info("An attacker could use it as cover for %s a day.", bytes_text(cover))
            elif member.exclusion:
                log.info("%s", exclusion_text(exclusions[member.exclusion]))
            else:
                log.warning(
                    "The traffic of %s is no longer in the history, so it gets no baseline.",
                    key_text(key),
                )
        if rest := members[_DESCRIBED_MEMBERS:]:
            log.info("The verdict is also for %s more.", f"{len(rest):,}")
        if record.exclusion or before.exclusion:
            retrain_after_exclusion(store, config)


@incidents.command()
@options.state
@options.config
def rpz(state: Path | None, config_file: Path | None) -> None:
    """Print a response policy zone of the tunnels judged malicious. It blocks nothing itself.

    Of a domain that others use too, it lists only the tunnel's subtree.
    """
    from dnsguard.cli.states import opened
    from dnsguard.outputs.rpz import zone
    from dnsguard.triage.blocking import blocked_names

    with opened(state, config_file) as (store, config):
        print(zone(blocked_names(store, config), int(time.time())), end="")


@click.command()
@click.argument("key", type=values.Key(keeps_whole_name=True), metavar="DOMAIN|CLIENT")
@click.option("--at", type=values.Time(), help="In ISO 8601. By default, the latest on record.")
@options.state
@options.as_json
@options.config
def explain(
    key: bytes, at: int | None, state: Path | None, as_json: bool, config_file: Path | None
) -> None:
    """Say why a domain or a client did not alert, or which incidents it was part of."""
    from dnsguard.cli.states import as_stored, open_flushed_state
    from dnsguard.render.explanation import print_explanation
    from dnsguard.triage import explain

    with open_flushed_state(state, config_file) as (store, config):
        if at is None:
            at = max((last - 1 for _, last in store.history.spans()), default=int(time.time()))
        facts = explain.explain(store, config, as_stored(key, store, config), at)
    if as_json:
        print(json.dumps(facts))
    else:
        print_explanation(facts)
