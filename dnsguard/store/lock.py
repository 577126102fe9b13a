"""File locks (flock) that coordinate the processes that use one state directory.

Each lock is taken on a file or folder that is never replaced. The one process that records traffic
holds the lock on the state folder for as long as that process runs.
"""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

log = logging.getLogger(__name__)

_TRIES = 10  # `take` retries, because `is_held` itself holds the lock for an instant.


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def take(folder: Path) -> int | None:
    """Lock the folder exclusively, and return a descriptor whose closing releases the lock.

    Return None if another process holds the lock.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    for _ in range(_TRIES):
        if _try_lock(descriptor, fcntl.LOCK_EX):
            return descriptor
        time.sleep(0.02)
    os.close(descriptor)
    return None


def is_held(path: Path) -> bool:
    """Return whether any process holds an exclusive lock on the path."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return False
    try:
        return not _try_lock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


@contextmanager
def _exclusive_lock(path: Path, other: str) -> Iterator[None]:
    """Hold an exclusive lock on the path, waiting if need be. `other` names the likely holder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if not _try_lock(descriptor, fcntl.LOCK_EX):
            log.info("Waiting for %s to finish.", other)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def learning(folder: Path) -> AbstractContextManager[None]:
    """Return the lock to hold from reading the history until the resulting models are written."""
    return _exclusive_lock(folder / "models", "a retrain or `forget`")


def forgetting(folder: Path) -> AbstractContextManager[None]:
    """Return the lock that `forget` holds while it runs.

    A writer takes this lock briefly as it starts, so that no writer starts in the middle of a
    `forget`.
    """
    secret = folder / "secret"
    return _exclusive_lock(secret, "`forget`") if secret.exists() else nullcontext()
