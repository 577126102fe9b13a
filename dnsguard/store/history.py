"""The history: every 20-second window, in chunks."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from dnsguard.records import (
    FEATURES,
    HOUR_SECONDS,
    WINDOW_SECONDS,
    pack_keys,
    unpack_keys,
)
from dnsguard.store.database import transaction

# Every longer window is a sum of these.
PAST_WINDOW = np.dtype([("key", "<i4"), ("seconds", "<u4"), ("features", "<f4", len(FEATURES))])
UNKNOWN = -1  # In place of a client's number.
_CONTENT = "keys, windows, clients, leaders"


@dataclass(frozen=True)
class Chunk:
    """Windows from within one hour. Each row's key is an index into `keys`."""

    keys: list[bytes]
    windows: np.ndarray
    clients: list[bytes]  # As keys.
    leaders: np.ndarray  # For each window, the client charged most: an index into `clients`.


def _chunk(keys: bytes, windows: bytes, clients: bytes | None, leaders: bytes) -> Chunk:
    rows = np.frombuffer(windows, PAST_WINDOW)
    if clients is None:  # Schema 1 kept none.
        return Chunk(unpack_keys(keys), rows, [], np.full(len(rows), UNKNOWN, "<i4"))
    return Chunk(unpack_keys(keys), rows, unpack_keys(clients), np.frombuffer(leaders, "<i4"))


class History:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add(self, chunk: Chunk) -> None:
        seconds = chunk.windows["seconds"]
        self._database.execute(
            "INSERT INTO history VALUES (?, ?, ?, ?, ?, ?)",
            (
                *(int(seconds.min()), int(seconds.max()) + WINDOW_SECONDS),
                *(pack_keys(chunk.keys), chunk.windows.tobytes()),
                *(pack_keys(chunk.clients), chunk.leaders.tobytes()),
            ),
        )

    def spans(self) -> list[tuple[int, int]]:
        """From its first window to the end of its last, for each hour that had traffic."""
        query = "SELECT min(first), max(last) FROM history GROUP BY first / ? ORDER BY 1"
        return self._database.execute(query, (HOUR_SECONDS,)).fetchall()

    def _select(self, columns: str, start: int, end: int) -> Iterator[tuple]:
        query = f"SELECT {columns} FROM history WHERE first >= ? AND first < ? ORDER BY first"
        with closing(self._database.execute(query, (start - start % HOUR_SECONDS, end))) as rows:
            yield from rows

    def chunks(self, start: int, end: int) -> Iterator[Chunk]:
        """Those that may hold windows from between two times."""
        return (_chunk(*row) for row in self._select(_CONTENT, start, end))

    def keys_by_hour(self, start: int, end: int) -> Iterator[tuple[int, list[bytes]]]:
        for first, keys in self._select("first, keys", start, end):
            yield first // HOUR_SECONDS, unpack_keys(keys)

    def windows_of(self, key: bytes, start: int, end: int) -> np.ndarray:
        """One key's, in order of time. One that was stored twice comes once."""
        parts = [np.empty(0, PAST_WINDOW)]
        for packed, *rest in self._select(_CONTENT, start, end):
            if key in packed and key in (chunk := _chunk(packed, *rest)).keys:
                parts.append(chunk.windows[chunk.windows["key"] == chunk.keys.index(key)])
        windows = np.concatenate(parts)
        windows = windows[(start <= windows["seconds"]) & (windows["seconds"] < end)]
        return windows[np.unique(windows["seconds"], return_index=True)[1]]

    def rewrite(self, change: Callable[[Chunk], Chunk | None]) -> None:
        """Put what `change` returns in each chunk's place. None leaves it as it is."""
        for (row,) in self._database.execute("SELECT rowid FROM history").fetchall():
            query = f"SELECT {_CONTENT} FROM history WHERE rowid = ?"
            with transaction(self._database):
                found = self._database.execute(query, (row,)).fetchone()
                if found and (chunk := change(_chunk(*found))):
                    self._database.execute("DELETE FROM history WHERE rowid = ?", (row,))
                    if len(chunk.windows):
                        self.add(chunk)

    def forget(self, start: int, end: int) -> None:
        self._database.execute("DELETE FROM history WHERE first >= ? AND first < ?", (start, end))
