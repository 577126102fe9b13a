"""The state directory: the secret, a SQLite database, the models and the checkpoint."""

import fcntl
import os
import secrets
import sqlite3
import zipfile
from dataclasses import astuple
from pathlib import Path

import numpy as np

from dnsguard.errors import InputError
from dnsguard.model import Model
from dnsguard.records import HOUR_SECONDS, SECOND, Alert, Checkpoint, Health
from dnsguard.store.database import connect, transaction
from dnsguard.store.files import write_whole
from dnsguard.store.guidance import Guidance
from dnsguard.store.history import History, Recorder
from dnsguard.store.models import Models

__all__ = ["SECRET_BYTES", "Recorder", "Store", "write_whole"]

SECRET_BYTES = 32


class Store:
    """One process at a time feeds it traffic. Others may edit it meanwhile, or only read."""

    def __init__(self, folder: Path, *, writable: bool = False, editable: bool = False) -> None:
        self.folder = folder
        self._lock: int | None = None
        try:
            if writable:
                self._claim()
            elif not (folder / "state.db").exists():
                raise InputError(
                    f"{folder} holds no dnsguard state. Make one with `dnsguard train` or `run`."
                )
            self._database = connect(
                folder / "state.db",
                may_write=writable or editable,
                may_upgrade=writable or (editable and not self.has_writer()),
            )
            self.secret = (folder / "secret").read_bytes()
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"Cannot open the state {folder}: {error}. Check its owner, or --state."
            ) from None
        if len(self.secret) != SECRET_BYTES:
            raise InputError(f"{folder / 'secret'} is damaged. Restore it, or give a new --state.")
        self.history, self.guidance = History(self._database), Guidance(self._database)
        self.models = Models(self._database, folder / "models")
        self.add_history = self.history.add

    def _claim(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = os.open(self.folder, os.O_RDONLY)
        if not _take(self._lock):
            raise InputError(
                f"Another dnsguard is writing to {self.folder}. Stop it, or give another --state."
            )
        (self.folder / "models").mkdir(mode=0o700, exist_ok=True)
        if not (self.folder / "state.db").exists():
            write_whole(
                self.folder / "secret", lambda f: f.write(secrets.token_bytes(SECRET_BYTES))
            )
            (self.folder / "state.db").touch(mode=0o600)

    def has_writer(self) -> bool:
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            return not _take(descriptor)
        finally:
            os.close(descriptor)

    def close(self) -> None:
        self._database.close()
        if self._lock is not None:
            os.close(self._lock)

    def edits(self) -> int:
        """A number that changes whenever another process has written to the database."""
        return int(self._database.execute("PRAGMA data_version").fetchone()[0])

    def add_alerts(self, alerts: list[Alert]) -> None:
        with transaction(self._database):
            self._database.executemany(
                "INSERT INTO incidents VALUES (?1, ?2, ?3, ?3) "
                "ON CONFLICT (id) DO UPDATE SET last_alert = ?3",
                [(alert.incident_id, alert.key, alert.time // SECOND) for alert in alerts],
            )

    def incidents_since(self, seconds: int) -> dict[bytes, tuple[str, int]]:
        """By key: the incident's id, and the time of its last alert."""
        query = (
            "SELECT key, id, last_alert FROM incidents WHERE last_alert >= ? ORDER BY last_alert"
        )
        return {key: (id_, last) for key, id_, last in self._database.execute(query, (seconds,))}

    def add_health(self, seconds: int, health: Health) -> None:
        with transaction(self._database):
            self._database.execute(
                "INSERT INTO health VALUES (?1, ?2, ?3, ?4) ON CONFLICT (hour) DO UPDATE SET "
                "lost_packets = lost_packets + ?2, "
                "largest_evicted_bytes = max(largest_evicted_bytes, ?3), case_randomisers = ?4",
                (seconds // HOUR_SECONDS, *astuple(health)),
            )

    def health(self) -> Health:
        """Over the last 24 hours on record."""
        lost, evicted, randomisers = self._database.execute(
            "SELECT total(lost_packets), max(largest_evicted_bytes), max(case_randomisers) "
            "FROM health WHERE hour > (SELECT max(hour) FROM health) - 24"
        ).fetchone()
        return Health(int(lost), evicted or 0.0, randomisers or 0)

    def model(self) -> Model:
        """The model in force."""
        return self.guidance.applied_to(self.models.load(self.models.standing().generation))

    def arrays(self, name: str) -> dict[str, np.ndarray] | None:
        if not (path := self.folder / f"{name}.npz").exists():
            return None
        try:
            with np.load(path) as file:
                return dict(file)
        except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(
                f"Cannot read {path}: {error}. Move it away to start its counts again."
            ) from None

    def save_arrays(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        write_whole(
            self.folder / f"{name}.npz", lambda f: np.savez(f, allow_pickle=False, **arrays)
        )

    def checkpoint(self) -> Checkpoint | None:
        return self.arrays("checkpoint")

    def save_checkpoint(self, arrays: Checkpoint) -> None:
        self.save_arrays("checkpoint", arrays)


def _take(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
