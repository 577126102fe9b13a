"""The history: every 20-second window, in chunks."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from dnsguard.records import (
    BYTES,
    FEATURES,
    HOUR_SECONDS,
    WINDOW_SECONDS,
    Windows,
    client_key,
    pack_keys,
    unpack_keys,
)
from dnsguard.store.database import transaction

# Every longer window is a sum of these.
PAST_WINDOW = np.dtype([("key", "<i4"), ("seconds", "<u4"), ("features", "<f4", len(FEATURES))])
UNKNOWN = -1  # In place of a client's number.
MOST_KEYS_AN_HOUR, MOST_WINDOWS_AN_HOUR = 2**18, 2**21
_SMALL_BYTES = 100
_CHUNK_ROWS = 2**17
_CONTENT = "keys, windows, clients, leaders"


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
        self._save, self.skipped = save, 0
        self._hour, self._hours_windows, self._hours_keys = -1, 0, set[int]()
        self._start()

    def _start(self) -> None:
        self._size = 0
        self._keys, self._clients = _Numbering(), _Numbering()
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, windows: Windows) -> None:
        hours = windows.seconds() // HOUR_SECONDS
        for hour in np.unique(hours):
            if hour != self._hour or self._size >= _CHUNK_ROWS:
                self.flush()
            if hour != self._hour:
                self._hour, self._hours_windows, self._hours_keys = hour, 0, set()
            if len(kept := self._within_limits(windows[hours == hour])):
                self._add_within_hour(kept)

    def _within_limits(self, windows: Windows) -> Windows:
        """A flood must not fill the disk, or the retrain's memory. Small strangers go first."""
        rows, keys = windows.rows, self._hours_keys
        fullness = max(len(keys) / MOST_KEYS_AN_HOUR, self._hours_windows / MOST_WINDOWS_AN_HOUR)
        if fullness > 0.5:
            matters = (rows["baseline_row"] >= 0) | (rows["features"][:, BYTES] > _SMALL_BYTES)
            windows = windows[matters & (fullness < 1)]
            self.skipped += len(rows) - len(windows)
        self._hours_windows += len(windows)
        return windows

    def _add_within_hour(self, windows: Windows) -> None:
        part, rows = np.empty(len(windows), PAST_WINDOW), windows.rows

        def spell(new: np.ndarray) -> list[bytes]:
            self._hours_keys.update(rows["key_hash"][new].tolist())
            return windows[new].keys()

        part["key"] = self._keys.of(rows["key_hash"], spell)
        part["seconds"], part["features"] = windows.seconds(), rows["features"]
        leaders = self._clients.of(
            rows["client_tags"][:, 0], lambda new: list(map(client_key, windows[new].clients()))
        )
        self._parts.append((part, leaders))
        self._size += len(part)

    def flush(self) -> None:
        keys, clients, parts = self._keys.keys, self._clients.keys, self._parts
        self._start()
        if parts:
            windows, leaders = map(np.concatenate, zip(*parts, strict=True))
            self._save(Chunk(keys, windows, clients, leaders))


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
