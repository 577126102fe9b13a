"""The state directory: the secret, a SQLite database, the models and the checkpoint."""

import fcntl
import os
import secrets
import sqlite3
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from dnsguard.errors import InputError
from dnsguard.model import STARTER_PATH, Model
from dnsguard.records import (
    FEATURES,
    HOUR_SECONDS,
    SECOND,
    WINDOW_SECONDS,
    Alert,
    Checkpoint,
    Health,
    Windows,
    pack_keys,
    unpack_keys,
)

SCHEMA_VERSION = 1
SECRET_BYTES = 32
KEPT_MODELS = 10
_CHUNK_ROWS = 2**17
_SCHEMA = f"""
BEGIN;
CREATE TABLE history (first INTEGER NOT NULL, last INTEGER NOT NULL, keys BLOB, windows BLOB);
CREATE INDEX history_by_time ON history (first, last);
CREATE TABLE incidents (
    id TEXT PRIMARY KEY, key BLOB NOT NULL, opened INTEGER NOT NULL, last_alert INTEGER NOT NULL
);
CREATE INDEX incidents_by_time ON incidents (last_alert);
CREATE TABLE health (
    hour INTEGER PRIMARY KEY,
    lost_packets INTEGER NOT NULL,
    largest_evicted_bytes REAL NOT NULL,
    case_randomisers INTEGER NOT NULL
);
CREATE TABLE models (generation INTEGER PRIMARY KEY, promoted INTEGER NOT NULL);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""

# A 20-second window in the history. Every longer window is a sum of these.
PAST_WINDOW = np.dtype([("key", "<i4"), ("seconds", "<u4"), ("features", "<f4", len(FEATURES))])


@dataclass(frozen=True)
class Chunk:
    """Windows from within one hour. Each row's key is an index into `keys`."""

    keys: list[bytes]
    windows: np.ndarray


class Recorder:
    """Gathers closed windows into chunks."""

    def __init__(self, save: Callable[[Chunk], None]) -> None:
        self._save = save
        self._start(-1)

    def _start(self, hour: int) -> None:
        self._hour, self._size = hour, 0
        self._keys: list[bytes] = []
        self._numbers: dict[int, int] = {}  # By hash.
        self._parts: list[np.ndarray] = []

    def add(self, windows: Windows) -> None:
        hours = windows.seconds() // HOUR_SECONDS
        for hour in np.unique(hours):
            if hour != self._hour or self._size >= _CHUNK_ROWS:
                self.flush()
                self._hour = hour
            self._add_within_hour(windows[hours == hour])

    def _add_within_hour(self, windows: Windows) -> None:
        hashes, firsts, inverse = np.unique(windows.rows["key_hash"], True, True)
        numbers = np.array(
            [self._numbers.setdefault(h, len(self._numbers)) for h in hashes.tolist()]
        )
        self._keys += windows[firsts[numbers >= len(self._keys)]].keys()
        part = np.empty(len(windows), PAST_WINDOW)
        part["key"], part["seconds"] = numbers[inverse], windows.seconds()
        part["features"] = windows.rows["features"]
        self._parts.append(part)
        self._size += len(part)

    def flush(self) -> None:
        keys, parts = self._keys, self._parts
        self._start(-1)
        if parts:
            self._save(Chunk(keys, np.concatenate(parts)))


class Store:
    """One writer at a time, and any number of readers, who change nothing."""

    def __init__(self, folder: Path, *, writable: bool = False) -> None:
        self.folder = folder
        self.checkpoint_path, self.candidate_path = (
            folder / "checkpoint.npz",
            folder / "candidate.npz",
        )
        self._lock: int | None = None
        try:
            if writable:
                self._claim()
            elif not (folder / "state.db").exists():
                raise InputError(
                    f"{folder} holds no dnsguard state. Make one with `dnsguard train` or `run`."
                )
            self._database = self._connect(writable)
            self.secret = (folder / "secret").read_bytes()
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"Cannot open the state {folder}: {error}. Check its owner, or --state."
            ) from None
        if len(self.secret) != SECRET_BYTES:
            raise InputError(f"{folder / 'secret'} is damaged. Restore it, or give a new --state.")

    def _claim(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another dnsguard is writing to {self.folder}. Stop it, or give another --state."
            ) from None
        (self.folder / "models").mkdir(mode=0o700, exist_ok=True)
        if not (self.folder / "state.db").exists():
            write_whole(
                self.folder / "secret", lambda f: f.write(secrets.token_bytes(SECRET_BYTES))
            )
            (self.folder / "state.db").touch(mode=0o600)

    def _connect(self, writable: bool) -> sqlite3.Connection:
        path = self.folder.resolve() / "state.db"
        # With no log file the database is at rest, and a plain reader would create one.
        is_at_rest = not path.with_name("state.db-wal").exists()
        mode = "mode=rw" if writable else "immutable=1" if is_at_rest else "mode=ro"
        database = sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)
        (found,) = database.execute("PRAGMA user_version").fetchone()
        if found > SCHEMA_VERSION:
            raise InputError(
                f"{self.folder} was written by a newer dnsguard (schema {found}; this one reads up "
                f"to {SCHEMA_VERSION}). Upgrade dnsguard, or give --state an empty directory."
            )
        if writable:
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = NORMAL")
            if not found:
                database.executescript(_SCHEMA)
        database.execute("SELECT count(*) FROM models")
        return database

    def close(self) -> None:
        self._database.close()
        if self._lock is not None:
            os.close(self._lock)

    def add_history(self, chunk: Chunk) -> None:
        seconds = chunk.windows["seconds"]
        span = int(seconds.min()), int(seconds.max()) + WINDOW_SECONDS
        with self._database:
            self._database.execute(
                "INSERT INTO history VALUES (?, ?, ?, ?)",
                (*span, pack_keys(chunk.keys), chunk.windows.tobytes()),
            )

    def spans(self) -> list[tuple[int, int]]:
        """From its first window to the end of its last, for each hour that had traffic."""
        query = "SELECT min(first), max(last) FROM history GROUP BY first / ? ORDER BY 1"
        return self._database.execute(query, (HOUR_SECONDS,)).fetchall()

    def chunks(self, start: int, end: int) -> Iterator[Chunk]:
        """The history between two whole hours."""
        query = "SELECT keys, windows FROM history WHERE first >= ? AND first < ? ORDER BY first"
        with closing(self._database.execute(query, (start, end))) as rows:
            for keys, windows in rows:
                yield Chunk(unpack_keys(keys), np.frombuffer(windows, PAST_WINDOW))

    def forget_history(self, start: int, end: int) -> None:
        with self._database:
            self._database.execute(
                "DELETE FROM history WHERE first >= ? AND first < ?", (start, end)
            )

    def add_alerts(self, alerts: list[Alert]) -> None:
        with self._database:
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
        with self._database:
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

    def _latest(self) -> tuple[int, int]:
        query = "SELECT generation, promoted FROM models ORDER BY generation DESC LIMIT 1"
        return self._database.execute(query).fetchone() or (0, 0)

    def _model_path(self, generation: int) -> Path:
        return self.folder / "models" / f"{generation:06}.npz" if generation else STARTER_PATH

    def model(self) -> Model:
        """The model in force."""
        return Model.load(self._model_path(self._latest()[0]))

    def promoted_at(self) -> int:
        return self._latest()[1]

    def promote(self, model: Model, now_seconds: int) -> Model:
        model = replace(model, generation=self._latest()[0] + 1)
        write_whole(self._model_path(model.generation), model.save)
        with self._database:
            self._database.execute(
                "INSERT INTO models VALUES (?, ?)", (model.generation, now_seconds)
            )
        if model.generation > KEPT_MODELS:
            self._model_path(model.generation - KEPT_MODELS).unlink(missing_ok=True)
        return model

    def checkpoint(self) -> Checkpoint | None:
        if not self.checkpoint_path.exists():
            return None
        try:
            with np.load(self.checkpoint_path) as file:
                return dict(file)
        except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(
                f"Cannot read {self.checkpoint_path}: {error}. Move it away to restart the totals."
            ) from None

    def save_checkpoint(self, arrays: Checkpoint) -> None:
        write_whole(self.checkpoint_path, lambda file: np.savez(file, allow_pickle=False, **arrays))


def open_private(path: Path) -> IO[bytes]:
    """For writing. It belongs to its folder's owner, so that root can train a service's state."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
    if os.geteuid() == 0:
        folder = path.parent.stat()
        os.fchown(descriptor, folder.st_uid, folder.st_gid)
    return os.fdopen(descriptor, "wb")


def write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Write a file that only its owner can read, and that is never seen half written."""
    draft = path.with_name(f"{path.name}.draft")
    with open_private(draft) as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
