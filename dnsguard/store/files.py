"""Writing the state's files."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO


def open_private(path: Path) -> IO[bytes]:
    """For writing."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
    give_to_folders_owner(descriptor, path)
    return os.fdopen(descriptor, "wb")


def give_to_folders_owner(descriptor: int, path: Path) -> None:
    """What root makes among a service's files must stay the service's to write."""
    if os.geteuid() == 0:
        folder = path.parent.stat()
        os.fchown(descriptor, folder.st_uid, folder.st_gid)


def write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Write a file that only its owner can read, and that is never seen half written."""
    if path.is_symlink() or (path.exists() and not path.is_file()):  # Such as /dev/stdout.
        raise OSError(errno.EINVAL, "it is no plain file")
    draft = path.with_name(f"{path.name}.draft")
    try:
        with open_private(draft) as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with suppress(OSError):  # On a full disk it would hold on to the last of the room.
            draft.unlink()
        raise
