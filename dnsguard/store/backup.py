"""Backs up a state directory to one zip file, and restores a state from such a file."""

import os
import shutil
import sqlite3
import tempfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO

from dnsguard.errors import InputError
from dnsguard.store.files import create_in_state, make_folder_in_state, write_atomically
from dnsguard.store.store import Store

_FILES = ("secret", "checkpoint.npz", "changes.npz", "absences.npz")


def back_up(store: Store, path: Path) -> None:
    """Write the state to a zip file, even while the daemon runs.

    The database is copied as a snapshot, and every other file is only ever replaced atomically.
    """

    def write(file: IO[bytes]) -> None:
        """Write a zip of the state's files, its models and a consistent copy of its database."""
        with (
            tempfile.TemporaryDirectory(dir=_folder_if_private(path.parent)) as folder,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        ):
            store.copy_database(copy := Path(folder, "state.db"))
            models = store.models.files_in(store.folder / "models")
            for part in (*(store.folder / name for name in _FILES), *models):
                with suppress(FileNotFoundError), part.open("rb") as source:
                    name = part.relative_to(store.folder).as_posix()
                    with archive.open(name, "w", force_zip64=True) as target:
                        shutil.copyfileobj(source, target)
            archive.write(copy, "state.db")

    try:
        write_atomically(path, write)
    except (OSError, sqlite3.Error) as error:
        raise InputError(f"Cannot write {path}: {error}.") from None


def _folder_if_private(folder: Path) -> Path | None:
    """Return the folder if only the current user can write to it, and otherwise None.

    Another user with write access could swap the database's temporary copy.
    """
    status = folder.stat()
    return folder if status.st_uid == os.geteuid() and not status.st_mode & 0o022 else None


def restore(path: Path, folder: Path) -> None:
    """Unpack a backup into an empty or absent folder.

    If the database, the active model or the checkpoint fails to load, the folder is left empty.
    """
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Move it away first: nothing is overwritten.")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    try:
        _unpack(path, folder)
        with Store(folder, checks_integrity=True) as store:
            store.model(), store.checkpoint()
    except BaseException:
        shutil.rmtree(folder / "models", ignore_errors=True)
        for part in folder.iterdir():
            part.unlink()
        raise


def _unpack(path: Path, folder: Path) -> None:
    """Extract a backup into a state directory, with the database last.

    Raise InputError if the backup is damaged, holds other files, or does not fit on the disk.
    """
    make_folder_in_state(folder / "models")
    try:
        with zipfile.ZipFile(path) as archive:
            names = sorted(archive.namelist(), key=lambda name: name == "state.db")
            if not {"state.db", "secret"} <= set(names) or not all(map(_is_state_file, names)):
                raise zipfile.BadZipFile("it holds other files than a state's")
            if (
                sum(entry.file_size for entry in archive.infolist())
                > shutil.disk_usage(folder).free
            ):
                raise InputError(f"{folder} has too little room for {path}.")
            for name in names:
                with archive.open(name) as source, create_in_state(folder / name) as target:
                    shutil.copyfileobj(source, target)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is no whole backup of dnsguard's: {error}.") from None


def _is_state_file(name: str) -> bool:
    """Return whether a zip entry has the name of one of a state's files."""
    number = name.removeprefix("models/").removesuffix(".npz")
    return name in (*_FILES, "state.db") or (number.isdigit() and name == f"models/{number}.npz")
