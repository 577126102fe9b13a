"""Opening the state that a command names."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dnsguard.config import Config, load_config
from dnsguard.errors import InputError
from dnsguard.store.database import Access
from dnsguard.store.store import Store

log = logging.getLogger(__name__)


def named_folder(state: Path | None, config: Config) -> Path:
    if (folder := state or config.state_folder) is None:
        raise InputError("This needs a state. Give --state DIR.")
    return folder


@contextmanager
def opened(
    state: Path | None, config_file: Path | None, access: Access = "read"
) -> Iterator[tuple[Store, Config]]:
    """With "write", it makes the state if there is none, and otherwise only edits it."""
    config = load_config(config_file)
    folder = named_folder(state, config)
    is_there = (folder / "state.db").exists()
    with Store(folder, "edit" if access == "write" and is_there else access) as store:
        yield store, config


def as_stored(key: bytes, store: Store, config: Config) -> bytes:
    """A client's key, under its pseudonym if the state uses those."""
    from dnsguard.core.keys import CLIENT, client_key
    from dnsguard.features.pseudonyms import is_pseudonym, pseudonym

    is_real = key[0] == CLIENT and not is_pseudonym(key[1:])
    return (
        client_key(pseudonym(store.secret, key[1:]))
        if is_real and store.has_pseudonyms(config)
        else key
    )


def relearn(store: Store, config: Config) -> None:
    """After a change of what is excluded."""
    from dnsguard.outputs.ecs import decision_message

    if store.has_writer():
        log.info("The running dnsguard now learns the model again.")
        return
    from dnsguard.train.promotion import retrain

    log.info("Learning the model again.")
    log.info("%s", decision_message(retrain(store, config, int(time.time()))))


@contextmanager
def up_to_date(state: Path | None, config_file: Path | None) -> Iterator[tuple[Store, Config]]:
    """For reading, once a running daemon has stored what it holds."""
    from dnsguard.triage.incident_io import flush_daemon

    with opened(state, config_file) as (store, config):
        is_live = store.has_writer()
    with opened(state, config_file, "edit" if is_live else "read") as (store, config):
        flush_daemon(store)
        yield store, config
