"""Writes files that only their owner can read, both in the state directory and elsewhere."""

import errno
import fcntl
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO


def _create(path: Path, *, owned_by_state: bool) -> IO[bytes]:
    """Create a file with mode 0600, replacing any old file, which another user might read.

    With `owned_by_state`, a file that root creates is given to the owner of its folder.
    """
    path.unlink(missing_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    if owned_by_state:
        give_to_folders_owner(descriptor, path)
    return os.fdopen(descriptor, "wb")


def create_in_state(path: Path) -> IO[bytes]:
    """Create and open an empty file that belongs to the state's owner."""
    return _create(path, owned_by_state=True)


def make_folder_in_state(path: Path) -> None:
    """Create a folder that belongs to the state's owner, unless the folder exists."""
    if not path.is_dir():
        path.mkdir(0o700)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            give_to_folders_owner(descriptor, path)
        finally:
            os.close(descriptor)


def give_to_folders_owner(descriptor: int, path: Path) -> None:
    """When run as root, give the open file to the owner of its folder.

    Otherwise the service's user could not write to a file that root had created in the state.
    """
    if os.geteuid() == 0:
        folder = path.parent.stat()
        os.fchown(descriptor, folder.st_uid, folder.st_gid)


def first_inaccessible_path(folder: Path) -> Path | None:
    """Return a path in the state whose owner or mode would stop the daemon, or None.

    The daemon is assumed to run as the folder's owner, so a folder of root's always passes.
    """
    if not folder.is_dir() or not (owner := folder.stat().st_uid):
        return None
    patterns = "secret", "state.db*", "models", "*.npz", "models/*.npz"
    for part in (folder, *(path for pattern in patterns for path in folder.glob(pattern))):
        with suppress(FileNotFoundError):  # A running daemon may delete a file meanwhile.
            status = part.stat()
            needed = stat.S_IRWXU if stat.S_ISDIR(status.st_mode) else stat.S_IRUSR
            needed |= stat.S_IWUSR * part.name.startswith("state.db")
            if status.st_uid != owner or ~status.st_mode & needed:
                return part
    return None


def write_atomically(
    path: Path, write: Callable[[IO[bytes]], object], *, owned_by_state: bool = False
) -> None:
    """Write a file that only its owner can read, and that is never seen half written.

    With `owned_by_state` the file belongs to the state's owner, and otherwise to the current user.
    """
    if path.is_symlink() or (path.exists() and not path.is_file()):  # Such as /dev/stdout.
        raise OSError(errno.EINVAL, "it is no plain file")
    draft = path.with_name(f"{path.name}.draft")
    try:
        with _create(draft, owned_by_state=owned_by_state) as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # A draft that a crash left behind has no lock.
            write(file)
            file.flush()
            os.fsync(file.fileno())
            draft.replace(path)
    except BaseException:
        with suppress(OSError):  # On a full disk, the draft would keep the last free space.
            draft.unlink()
        raise
