"""Writing files that only their owner can read: the state's own, and copies of it elsewhere."""

import errno
import fcntl
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO


def _create(path: Path, *, is_of_state: bool) -> IO[bytes]:
    """Always a new file, since one that is already there may be another user's to read."""
    path.unlink(missing_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    if is_of_state:
        give_to_folders_owner(descriptor, path)
    return os.fdopen(descriptor, "wb")


def create_in_state(path: Path) -> IO[bytes]:
    """An empty file that belongs to the state's owner."""
    return _create(path, is_of_state=True)


def make_folder_in_state(path: Path) -> None:
    """A folder that belongs to the state's owner. One that exists is left as it is."""
    if not path.is_dir():
        path.mkdir(0o700)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            give_to_folders_owner(descriptor, path)
        finally:
            os.close(descriptor)


def give_to_folders_owner(descriptor: int, path: Path) -> None:
    """What root makes among a service's files must stay the service's to write."""
    if os.geteuid() == 0:
        folder = path.parent.stat()
        os.fchown(descriptor, folder.st_uid, folder.st_gid)


def unusable_part(folder: Path) -> Path | None:
    """A part of a state that the folder's owner cannot open as the daemon must, if there is one."""
    if not folder.is_dir() or not (owner := folder.stat().st_uid):
        return None
    patterns = "secret", "state.db*", "models", "*.npz", "models/*.npz"
    for part in (folder, *(path for pattern in patterns for path in folder.glob(pattern))):
        with suppress(FileNotFoundError):  # A running daemon deletes some.
            facts = part.stat()
            needed = stat.S_IRWXU if stat.S_ISDIR(facts.st_mode) else stat.S_IRUSR
            needed |= stat.S_IWUSR * part.name.startswith("state.db")
            if facts.st_uid != owner or ~facts.st_mode & needed:
                return part
    return None


def write_atomically(
    path: Path, write: Callable[[IO[bytes]], object], *, is_of_state: bool = False
) -> None:
    """Write a file that only its owner can read, and that is never seen half written.

    A file of the state belongs to the state's owner. Any other belongs to whoever writes it.
    """
    if path.is_symlink() or (path.exists() and not path.is_file()):  # Such as /dev/stdout.
        raise OSError(errno.EINVAL, "it is no plain file")
    draft = path.with_name(f"{path.name}.draft")
    try:
        with _create(draft, is_of_state=is_of_state) as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # This tells it from a draft that a crash left.
            write(file)
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
    except BaseException:
        with suppress(OSError):  # On a full disk it would hold on to the last of the room.
            draft.unlink()
        raise
