"""The locks on a state. Each is taken on a file or folder that is never replaced.

Its one writer of traffic holds the lock of the folder for as long as it lives.
"""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

log = logging.getLogger(__name__)

_TRIES = 10  # A command that asks whether it is held holds it for an instant.


def _try(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def take(folder: Path) -> int | None:
    """A descriptor to close at the end, or None if another has it."""
    descriptor = os.open(folder, os.O_RDONLY)
    for _ in range(_TRIES):
        if _try(descriptor, fcntl.LOCK_EX):
            return descriptor
        time.sleep(0.02)
    os.close(descriptor)
    return None


def is_held(path: Path) -> bool:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return False
    try:
        return not _try(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


@contextmanager
def _in_turn(path: Path, other: str) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if not _try(descriptor, fcntl.LOCK_EX):
            log.info("Waiting for %s to finish.", other)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def learning(folder: Path) -> AbstractContextManager[None]:
    """Held from reading the history until the models that follow from it are written."""
    return _in_turn(folder / "models", "a retrain or `forget`")


def forgetting(folder: Path) -> AbstractContextManager[None]:
    """Held by `forget`, and for a moment by a writer as it starts, which must not overtake it."""
    secret = folder / "secret"
    return _in_turn(secret, "`forget`") if secret.exists() else nullcontext()
