"""Opens a state for the daemon, with fallbacks so that detection runs even if parts are damaged."""

import logging
import secrets
import time
from contextlib import suppress
from pathlib import Path

from dnsguard.core.checkpoint import Checkpoint, with_changes
from dnsguard.errors import DamagedStateError, InputError
from dnsguard.model.model import STARTER_PATH, Model
from dnsguard.store.models import Models
from dnsguard.store.store import SECRET_BYTES, Store

log = logging.getLogger(__name__)


def open_with_fallback(folder: Path) -> Store:
    """Open the state for writing. If it is damaged, leave it as is and return an in-memory one."""
    try:
        return Store(folder, access="write", checks_integrity=True)
    except DamagedStateError as error:
        if not (folder.is_dir() and any(path.exists() for path in _main_files(folder))):
            raise  # No state was ever there, so the path is wrong.
        log.error("%s Until that is repaired, detection goes on, but nothing is stored.", error)
    secret = b""
    with suppress(OSError):
        secret = (folder / "secret").read_bytes()
    is_intact = len(secret) == SECRET_BYTES
    return Store.in_memory(folder, secret if is_intact else secrets.token_bytes(SECRET_BYTES))


def _main_files(folder: Path) -> list[Path]:
    return [folder / name for name in ("state.db", "secret", "checkpoint.npz")]


def newest_readable_model(store: Store) -> tuple[Model, str | None]:
    """Return the active model and None, or a fallback model and the error message.

    The fallback is the newest model file that can be read, or else the starter model.
    """
    try:
        if store.is_persistent:
            return store.model(), None
        with Store(store.folder) as original:
            return original.model(), None
    except InputError as error:
        fault = str(error)
    for path in Models.files_in(store.folder / "models")[::-1]:
        with suppress(InputError):
            model = store.feedback.applied_to(Model.load(path))
            break
    else:
        model = store.feedback.applied_to(Model.load(STARTER_PATH))
    log.error("%s Model %d is used instead.", fault, model.generation)
    return model, fault


def arrays_or_quarantine(store: Store, name: str) -> dict | None:
    """Return the arrays of the state's file NAME.npz, or None if it is absent or unreadable.

    A persistent store's unreadable file is renamed, since the next save would overwrite it.
    """
    try:
        return store.arrays(name)
    except InputError as error:
        quarantined = store.folder / f"{name}.damaged-{int(time.time())}"
        if store.is_persistent:
            (store.folder / f"{name}.npz").replace(quarantined)
        log.error(
            "%s Its counts start again%s.",
            error,
            f"; it is now {quarantined}" * store.is_persistent,
        )
        return None


def readable_checkpoint(store: Store) -> Checkpoint | None:
    """Return the checkpoint with its later changes merged in, quarantining a damaged file."""
    return with_changes(*(arrays_or_quarantine(store, name) for name in ("checkpoint", "changes")))
