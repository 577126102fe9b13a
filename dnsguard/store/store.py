"""Opens a state directory, and gives access to each of its parts."""

import os
import secrets
import sqlite3
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path

import numpy as np

from dnsguard.config import Config
from dnsguard.core.checkpoint import (
    CHANGED_SLOTS,
    REPORTED_KEYS,
    Checkpoint,
    upgraded,
    with_changes,
    without_open_windows,
)
from dnsguard.core.keys import pack_keys
from dnsguard.errors import DamagedStateError, InputError
from dnsguard.model.model import Model
from dnsguard.store import lock
from dnsguard.store.commands import DaemonCommands
from dnsguard.store.database import Access, connect, connect_in_memory, transaction
from dnsguard.store.feedback import AnalystFeedback
from dnsguard.store.files import create_in_state, make_folder_in_state, write_atomically
from dnsguard.store.health import HealthLog
from dnsguard.store.history import History
from dnsguard.store.incidents import Incidents
from dnsguard.store.models import Models
from dnsguard.store.outbox import Outbox

SECRET_BYTES = 32


class Store:
    """An open state directory.

    Only one process at a time may record traffic in a state. Other processes may edit or read the
    state meanwhile.
    """

    def __init__(
        self,
        folder: Path,
        access: Access = "read",
        *,
        checks_integrity: bool = False,
    ) -> None:
        """Open the state. Checking its integrity can take a second or two."""
        self._lock: int | None = None
        path = folder / "state.db"
        try:
            if access == "write":
                self._lock_and_create(folder)
            elif not path.exists():
                raise InputError(
                    f"{folder} holds no dnsguard state. Make one with `dnsguard train` or `run`."
                )
            if len(secret := (folder / "secret").read_bytes()) != SECRET_BYTES:
                raise OSError("its secret is damaged")
            self._attach(folder, secret, connect(path, access, checks_integrity=checks_integrity))
        except (OSError, sqlite3.Error) as error:
            raise DamagedStateError(
                f"Cannot open the state {folder}: {error}. Check its owner, or restore it."
            ) from None

    def _attach(self, folder: Path, secret: bytes, database: sqlite3.Connection) -> None:
        self.folder, self.secret, self._database = folder, secret, database
        self.is_persistent = True
        self.history, self.feedback = History(database), AnalystFeedback(database)
        self.models = Models(database, folder / "models")
        self.incidents, self.health = Incidents(database), HealthLog(database)
        self.outbox, self.commands = Outbox(database), DaemonCommands(database)

    @staticmethod
    def in_memory(folder: Path, secret: bytes) -> "Store":
        """Return a fallback for the state in `folder`, with an empty database held in memory."""
        store = Store.__new__(Store)
        store._attach(folder, secret, connect_in_memory())
        store.is_persistent, store._lock = False, None
        return store

    def _lock_and_create(self, folder: Path) -> None:
        """Take the writer's lock, and create the state's files if the state is new."""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with lock.forgetting(folder):
            descriptor = lock.take(folder)
        if descriptor is None:
            raise InputError(
                f"Another dnsguard is writing to {folder}. Stop it, or give another --state."
            )
        self._lock, path = descriptor, folder / "state.db"
        if not path.exists() or not path.stat().st_size:
            if (folder / "checkpoint.npz").exists() or Models.files_in(folder / "models"):
                raise OSError("state.db is empty or gone")
            if not (folder / "secret").exists():
                secret = secrets.token_bytes(SECRET_BYTES)
                write_atomically(folder / "secret", lambda f: f.write(secret), owned_by_state=True)
            create_in_state(path).close()
        make_folder_in_state(folder / "models")

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def has_writer(self) -> bool:
        """Return whether a process, such as the daemon, has the state open to record traffic."""
        return lock.is_held(self.folder)

    def copy_database(self, path: Path) -> None:
        with closing(sqlite3.connect(path)) as copy:
            self._database.backup(copy)

    def close(self) -> None:
        self._database.close()
        if self._lock is not None:
            os.close(self._lock)

    def data_version(self) -> int:
        """Return a number that changes whenever another process writes to the database."""
        return int(self._database.execute("PRAGMA data_version").fetchone()[0])

    def transaction(self) -> AbstractContextManager[None]:
        return transaction(self._database)

    def has_pseudonyms(self, config: Config) -> bool:
        """Return whether clients are pseudonymised, and as the writer record that they are.

        The first writer decides, because a history that mixed pseudonyms with real addresses would
        be useless. Asking for pseudonyms in a state with real addresses raises InputError.
        """
        query = "SELECT value FROM settings WHERE name = 'pseudonyms'"
        is_on = bool(self._database.execute(query).fetchone())
        if config.pseudonyms and not is_on:
            if self.history.spans() or self.incidents.all():
                raise InputError(
                    f"{self.folder} holds real addresses already. Pseudonyms need a new state."
                )
            if self._lock is not None:
                self._database.execute("INSERT INTO settings VALUES ('pseudonyms', 1)")
        return is_on or config.pseudonyms

    def size(self) -> int:
        """Return the state's size in bytes, not counting the database's free pages."""
        free, page = (
            self._database.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("freelist_count", "page_size")
        )
        total = 0
        for path in self.folder.rglob("*.*"):
            with suppress(FileNotFoundError):  # The retrain worker may have replaced the file.
                total += path.stat().st_size
        return int(total - free * page)

    def edit_notes(self, change: Callable[[str], str]) -> None:
        """Apply `change` to every incident's note, and every exclusion's and decision's reason."""
        self._database.create_function("change", 1, lambda text: text and change(text))
        for table, text in (
            ("incidents", "note"),
            ("exclusions", "reason"),
            ("decisions", "reason"),
        ):
            self._database.execute(f"UPDATE {table} SET {text} = change({text})")

    def purge(self) -> bool:
        """Remove all deleted data from the database file and its write-ahead log.

        Return False if a reader kept the log from being truncated.
        """
        self._database.execute("VACUUM")
        return not self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]

    def model(self) -> Model:
        """Return the active model, with analysts' feedback applied."""
        return self.feedback.applied_to(self.models.load(self.models.active_decision().generation))

    def arrays(self, name: str) -> dict[str, np.ndarray] | None:
        """Return the arrays in the state's file NAME.npz, or None if there is no such file."""
        if not (path := self.folder / f"{name}.npz").exists():
            return None
        try:
            with np.load(path) as file:
                return dict(file)
        except FileNotFoundError:  # The writer has just deleted the file.
            return None
        except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged"
            raise DamagedStateError(f"Cannot read {path}: {cause}.") from None

    def save_arrays(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        path = self.folder / f"{name}.npz"
        write_atomically(
            path, lambda f: np.savez(f, allow_pickle=False, **arrays), owned_by_state=True
        )

    def checkpoint(self) -> Checkpoint | None:
        """Return the last full checkpoint with its later changes merged in, or None."""
        saved = with_changes(self.arrays("checkpoint"), self.arrays("changes"))
        return saved and upgraded(saved)

    def checkpoint_for_replay(self) -> Checkpoint | None:
        """Return the checkpoint for a run that knows nothing of the state's open incidents.

        The keys of those incidents start from zero, or the traffic that is already reported would
        open a second one. The open windows hold the daemon's traffic, and are left out.
        """
        if not (checkpoint := self.checkpoint()):
            return None
        keys = pack_keys([record.key for record in self.incidents.still_open()])
        return without_open_windows(checkpoint) | {REPORTED_KEYS: np.frombuffer(keys, np.uint8)}

    def save_checkpoint(self, arrays: Checkpoint) -> None:
        """Save either a full checkpoint, or the changes since the last full checkpoint."""
        if CHANGED_SLOTS in arrays:
            self.save_arrays("changes", arrays)
        else:
            self.save_arrays("checkpoint", arrays)
            (self.folder / "changes.npz").unlink(missing_ok=True)
