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
    Windows,
    client_key,
    pack_keys,
    unpack_keys,
)

# Every longer window is a sum of these.
PAST_WINDOW = np.dtype([("key", "<i4"), ("seconds", "<u4"), ("features", "<f4", len(FEATURES))])
UNKNOWN = -1  # In place of a client's number.
_CHUNK_ROWS = 2**17


@dataclass(frozen=True)
class Chunk:
    """Windows from within one hour. Each row's key is an index into `keys`."""

    keys: list[bytes]
    windows: np.ndarray
    clients: list[bytes]  # As keys.
    leaders: np.ndarray  # For each window, the client charged most: an index into `clients`.


class _Numbering:
    """Numbers keys as they come, by their hashes, so that only a new one is spelled out."""

    def __init__(self) -> None:
        self.keys: list[bytes] = []
        self._numbers: dict[int, int] = {}

    def of(self, hashes: np.ndarray, keys_at: Callable[[np.ndarray], list[bytes]]) -> np.ndarray:
        distinct, firsts, inverse = np.unique(hashes, True, True)
        known = self._numbers
        numbers = np.array([known.setdefault(h, len(known)) for h in distinct.tolist()], "<i4")
        self.keys += keys_at(firsts[numbers >= len(self.keys)])
        return numbers[inverse]


class Recorder:
    """Gathers closed windows into chunks."""

    def __init__(self, save: Callable[[Chunk], None]) -> None:
        self._save = save
        self._start(-1)

    def _start(self, hour: int) -> None:
        self._hour, self._size = hour, 0
        self._keys, self._clients = _Numbering(), _Numbering()
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, windows: Windows) -> None:
        hours = windows.seconds() // HOUR_SECONDS
        for hour in np.unique(hours):
            if hour != self._hour or self._size >= _CHUNK_ROWS:
                self.flush()
                self._hour = hour
            self._add_within_hour(windows[hours == hour])

    def _add_within_hour(self, windows: Windows) -> None:
        part, rows = np.empty(len(windows), PAST_WINDOW), windows.rows
        part["key"] = self._keys.of(rows["key_hash"], lambda new: windows[new].keys())
        part["seconds"], part["features"] = windows.seconds(), rows["features"]
        leaders = self._clients.of(
            rows["client_tags"][:, 0], lambda new: list(map(client_key, windows[new].clients()))
        )
        self._parts.append((part, leaders))
        self._size += len(part)

    def flush(self) -> None:
        keys, clients, parts = self._keys.keys, self._clients.keys, self._parts
        self._start(-1)
        if parts:
            windows, leaders = map(np.concatenate, zip(*parts, strict=True))
            self._save(Chunk(keys, windows, clients, leaders))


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
        for keys, windows, clients, leaders in self._select(
            "keys, windows, clients, leaders", start, end
        ):
            rows = np.frombuffer(windows, PAST_WINDOW)
            if clients is None:  # Schema 1 kept none.
                clients, leaders = pack_keys([]), np.full(len(rows), UNKNOWN, "<i4")
            yield Chunk(
                unpack_keys(keys), rows, unpack_keys(clients), np.frombuffer(leaders, "<i4")
            )

    def keys_by_hour(self, start: int, end: int) -> Iterator[tuple[int, list[bytes]]]:
        for first, keys in self._select("first, keys", start, end):
            yield first // HOUR_SECONDS, unpack_keys(keys)

    def windows_of(self, key: bytes, start: int, end: int) -> np.ndarray:
        """One key's, in order of time. One that was stored twice comes once."""
        parts = [np.empty(0, PAST_WINDOW)]
        for chunk in self.chunks(start, end):
            if key in chunk.keys:
                parts.append(chunk.windows[chunk.windows["key"] == chunk.keys.index(key)])
        windows = np.concatenate(parts)
        windows = windows[(start <= windows["seconds"]) & (windows["seconds"] < end)]
        return windows[np.unique(windows["seconds"], return_index=True)[1]]

    def forget(self, start: int, end: int) -> None:
        self._database.execute("DELETE FROM history WHERE first >= ? AND first < ?", (start, end))
