"""The `dnsguard forget` command, which erases a client or a name from the state."""

import logging
from pathlib import Path

import click

from dnsguard.cli import options, values
from dnsguard.errors import InputError

log = logging.getLogger(__name__)


@click.command()
@click.argument("key", type=values.Key(keeps_whole_name=True), metavar="NAME|CLIENT")
@options.state
@options.config
def forget(key: bytes, state: Path | None, config_file: Path | None) -> None:
    """Erase a client, or a name and all below it, from the state. It cannot be undone."""
    from dnsguard.cli.states import as_stored, opened
    from dnsguard.core.keys import CLIENT, DOMAIN, key_text
    from dnsguard.core.suffix_rules import is_public_suffix
    from dnsguard.features.pseudonyms import is_pseudonym
    from dnsguard.features.public_suffix import REVERSE_ZONES
    from dnsguard.triage import erase
    from dnsguard.triage.erase_target import EraseTarget

    if key[0] == DOMAIN and (is_public_suffix(key[1:]) or key_text(key).encode() in REVERSE_ZONES):
        raise InputError(f"{key_text(key)} spans many domains. Give one of those, or a name in it.")
    with opened(state, config_file, access="edit") as (store, config):
        # Even with pseudonyms, analysts' notes and reverse-DNS names contain the real address.
        erase.forget(store, EraseTarget(key, as_stored(key, store, config)))
    log.info("%s is forgotten. What outputs and backups hold is yours to remove.", key_text(key))
    if key[0] == CLIENT and is_pseudonym(key[1:]):
        log.warning("A pseudonym does not tell its reverse name. Give the real address for that.")
