"""The lock on a state, which its one writer of traffic holds for as long as it lives."""

import fcntl
import os
import time
from pathlib import Path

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


def is_held(folder: Path) -> bool:
    if not os.access(folder, os.R_OK):
        return False
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return not _try(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)
