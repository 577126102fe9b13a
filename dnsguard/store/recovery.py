"""Opening a state for the daemon, which must detect even if part of it is damaged."""

import logging
import secrets
import time
from contextlib import suppress
from pathlib import Path

from dnsguard.core.checkpoint import Checkpoint, with_changes
from dnsguard.errors import DamageError, InputError
from dnsguard.model.model import STARTER_PATH, Model
from dnsguard.store.models import Models
from dnsguard.store.store import SECRET_BYTES, Store

log = logging.getLogger(__name__)


def open_or_stand_in(folder: Path) -> Store:
    """If it cannot be used, it is left as it is, and a state in memory stands in."""
    try:
        return Store(folder, access="write", is_checked=True)
    except DamageError as error:
        if not (folder.is_dir() and any(path.exists() for path in _parts(folder))):
            raise  # No state was ever there, so the path is wrong.
        log.error("%s Until that is mended, detection goes on, but nothing is stored.", error)
    secret = b""
    with suppress(OSError):
        secret = (folder / "secret").read_bytes()
    is_whole = len(secret) == SECRET_BYTES
    return Store.in_memory(folder, secret if is_whole else secrets.token_bytes(SECRET_BYTES))


def _parts(folder: Path) -> list[Path]:
    return [folder / name for name in ("state.db", "secret", "checkpoint.npz")]


def best_model(store: Store) -> tuple[Model, str | None]:
    """The one in force, or else the newest that can be read, with what is wrong."""
    try:
        if store.is_lasting:
            return store.model(), None
        with Store(store.folder) as original:
            return original.model(), None
    except InputError as error:
        fault = str(error)
    for path in Models.files_in(store.folder / "models")[::-1]:
        with suppress(InputError):
            model = store.guidance.applied_to(Model.load(path))
            break
    else:
        model = store.guidance.applied_to(Model.load(STARTER_PATH))
    log.error("%s Model %d stands in.", fault, model.generation)
    return model, fault


def arrays_or_set_aside(store: Store, name: str) -> dict | None:
    """A damaged file is kept under another name, since the next save would overwrite it."""
    try:
        return store.arrays(name)
    except InputError as error:
        aside = store.folder / f"{name}.damaged-{int(time.time())}"
        if store.is_lasting:
            (store.folder / f"{name}.npz").replace(aside)
        log.error("%s Its counts start again%s.", error, f"; it is now {aside}" * store.is_lasting)
        return None


def best_checkpoint(store: Store) -> Checkpoint | None:
    return with_changes(*(arrays_or_set_aside(store, name) for name in ("checkpoint", "changes")))
