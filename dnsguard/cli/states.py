"""Opens the state directory for a command, and holds the steps on it that commands share."""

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


def required_state_folder(state: Path | None, config: Config) -> Path:
    """Return the state directory from --state or else the configuration, or raise InputError."""
    if (folder := state or config.state_folder) is None:
        raise InputError("This needs a state. Give --state DIR.")
    return folder


@contextmanager
def opened(
    state: Path | None, config_file: Path | None, access: Access = "read"
) -> Iterator[tuple[Store, Config]]:
    """Open the state, and yield its store and the configuration.

    "write" access creates the state if there is none. An existing state is opened with "edit"
    access instead, which works while the daemon runs.
    """
    config = load_config(config_file)
    folder = required_state_folder(state, config)
    exists = (folder / "state.db").exists()
    with Store(folder, "edit" if access == "write" and exists else access) as store:
        yield store, config


def as_stored(key: bytes, store: Store, config: Config) -> bytes:
    """Return a key as the state stores it: a client's key is pseudonymised if pseudonyms are on."""
    from dnsguard.core.keys import CLIENT, client_key
    from dnsguard.features.pseudonyms import is_pseudonym, pseudonym

    is_real = key[0] == CLIENT and not is_pseudonym(key[1:])
    return (
        client_key(pseudonym(store.secret, key[1:]))
        if is_real and store.has_pseudonyms(config)
        else key
    )


def retrain_after_exclusion(store: Store, config: Config) -> None:
    """Retrain after the exclusions have changed, or leave that to the daemon if one is running."""
    from dnsguard.outputs.ecs import decision_message

    if store.has_writer():
        log.info("The running dnsguard now learns the model again.")
        return
    from dnsguard.train.promotion import retrain

    log.info("Learning the model again.")
    log.info("%s", decision_message(retrain(store, config, int(time.time()))))


@contextmanager
def open_flushed_state(
    state: Path | None, config_file: Path | None
) -> Iterator[tuple[Store, Config]]:
    """Open the state for reading, after any running daemon has flushed its windows and evidence."""
    from dnsguard.triage.daemon_flush import flush_daemon

    with opened(state, config_file) as (store, config):
        is_live = store.has_writer()
    with opened(state, config_file, "edit" if is_live else "read") as (store, config):
        flush_daemon(store)
        yield store, config
