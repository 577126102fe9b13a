"""A size-limited queue on disk for the messages that the NATS server has not acknowledged."""

import io
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dnsguard.core.checkpoint import Checkpoint
from dnsguard.errors import InputError
from dnsguard.store import lock

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = FAST;
PRAGMA wal_autocheckpoint = 32;
PRAGMA journal_size_limit = 131072;
CREATE TABLE IF NOT EXISTS messages (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT, records INTEGER, content BLOB
);
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value);
"""


class SpooledMessage(NamedTuple):
    id: str | None  # The Nats-Msg-Id, by which the server recognises a duplicate.
    records: int  # How many records count as lost if this message is dropped.
    content: bytes


class Spool:
    """A forwarder's queue of messages, in SQLite.

    Messages and the positions in tailed logs are saved in one transaction, so that no log line is
    sent twice after a crash.
    """

    def __init__(self, folder: Path, max_bytes: float) -> None:
        self.folder, self._max_bytes, self._mutex = folder, max_bytes, threading.Lock()
        path = folder / "spool.db"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if (descriptor := lock.take(folder)) is None:
                raise InputError(
                    f"Another dnsguard uses {folder}. Give another --sensor or --spool."
                )
            path.touch(mode=0o600)
            self._lock, self._database = descriptor, sqlite3.connect(path, check_same_thread=False)
            self._database.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"Cannot spool to {folder}: {error}. Give another --spool.") from None

    def close(self) -> None:
        with self._mutex:
            self._database.close()
        os.close(self._lock)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._mutex, self._database:
                yield self._database
        except sqlite3.Error as error:
            raise OSError(f"Cannot use the spool {self.folder}: {error}.") from None

    def _saved_value(self, name: str) -> bytes | int | None:
        with self._transaction() as database:
            row = database.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return row and row[0]

    def positions(self) -> Checkpoint:
        """Return the sources' positions that were saved with the latest messages."""
        saved = self._saved_value("positions")
        return dict(np.load(io.BytesIO(saved))) if isinstance(saved, bytes) else {}

    def dropped(self) -> int:
        """Return the number of dropped records that no message has reported yet."""
        return int(self._saved_value("dropped") or 0)

    def is_full(self) -> bool:
        with self._transaction() as database:
            return self._is_full(database)

    def _is_full(self, database: sqlite3.Connection) -> bool:
        query = """SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        return bool(database.execute(query).fetchone()[0] > self._max_bytes)

    def add(self, messages: Iterable[SpooledMessage]) -> None:
        """Append messages, without enforcing the size limit."""
        with self._transaction() as database:
            database.executemany("INSERT INTO messages VALUES (NULL, ?, ?, ?)", messages)

    def add_live(self, messages: list[SpooledMessage], positions: Checkpoint) -> int:
        """Append messages and save the positions; drop the oldest messages while the spool is full.

        Return the number of records dropped. That number replaces `dropped()`, so `messages` must
        already report the previous value as lost.
        """
        saved, dropped = io.BytesIO(), 0
        np.savez(saved, allow_pickle=False, **positions)
        with self._transaction() as database:
            database.executemany("INSERT INTO messages VALUES (NULL, ?, ?, ?)", messages)
            while self._is_full(database) and (oldest := self._oldest(database)):
                database.execute("DELETE FROM messages WHERE number = ?", oldest[:1])
                dropped += oldest[1].records
            facts = ("positions", saved.getvalue()), ("dropped", dropped)
            database.executemany("REPLACE INTO facts VALUES (?, ?)", facts)
        return dropped

    def oldest(self) -> tuple[int, SpooledMessage] | None:
        """Return the oldest message's number and the message, or None if the spool is empty."""
        with self._transaction() as database:
            return self._oldest(database)

    @staticmethod
    def _oldest(database: sqlite3.Connection) -> tuple[int, SpooledMessage] | None:
        row = database.execute("SELECT * FROM messages ORDER BY number LIMIT 1").fetchone()
        return row and (row[0], SpooledMessage(*row[1:]))

    def replace_oldest(self, number: int, messages: list[SpooledMessage]) -> None:
        """Put `messages` in place of the oldest one, `number`, unless it was dropped already."""
        with self._transaction() as database:
            if database.execute("DELETE FROM messages WHERE number = ?", (number,)).rowcount:
                rows = [(n, *one) for n, one in enumerate(messages, number - len(messages) + 1)]
                database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)

    def remove(self, number: int) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM messages WHERE number = ?", (number,))
