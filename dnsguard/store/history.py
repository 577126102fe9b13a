"""Stores the traffic history that training reads: every 20-second window, in chunks."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from dnsguard.core.keys import DOMAIN, pack_keys, unpack_keys
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS, WINDOW_SECONDS
from dnsguard.core.windows import BURST, BYTES, FEATURES, NEW_BYTES, QUERIES
from dnsguard.store.database import transaction

# Only 20-second windows are stored, and longer windows are summed from them. `seconds` is a
# multiple of 20, except in a row that adds late traffic to its window.
STORED_WINDOW = np.dtype([("key", "<i4"), ("seconds", "<u4"), ("features", "<f4", len(FEATURES))])
_SCHEMA_2_WINDOW = np.dtype([("key", "<i4"), ("seconds", "<u4"), ("features", "<f4", NEW_BYTES)])
UNKNOWN_CLIENT = -1  # The value in `top_clients` when the client is not known.
# Chunks from before schema 3 all count as charged by one meter.
_METER_STARTED = (
    "coalesce(meter_started, (SELECT value FROM settings WHERE name = 'first_meter_started'))"
)
_CONTENT = f"keys, windows, clients, top_clients, {_METER_STARTED}, has_new_bytes"

Span = tuple[int, int]  # In seconds: from the start of one window to the end of another.


def span_of(seconds: np.ndarray) -> Span:
    """Return the span from the start of the earliest window to the end of the latest."""
    first, last = (int(end) // WINDOW_SECONDS for end in (seconds.min(), seconds.max()))
    return first * WINDOW_SECONDS, (last + 1) * WINDOW_SECONDS


def covering_span(span: Span, other: Span | None) -> Span:
    return (min(span[0], other[0]), max(span[1], other[1])) if other else span


@dataclass(frozen=True)
class Chunk:
    """A batch of windows from within one hour. Each row's key is an index into `keys`."""

    keys: list[bytes]
    windows: np.ndarray
    clients: list[bytes]  # Each client is in the form of a key.
    top_clients: np.ndarray  # For each window, the client charged most: an index into `clients`.
    # When the meter that charged these windows saw its first query. None means that the meter is
    # the one that charged the latest hour on record up to this chunk.
    meter_started: int | None = None
    lost: Span | None = None  # The time span of the windows that were dropped from this chunk.

    def span(self) -> Span:
        """Return the time span of all the chunk's windows, whether kept or lost."""
        if self.lost and not len(self.windows):
            return self.lost
        return covering_span(span_of(self.windows["seconds"]), self.lost)


def _with_estimated_new_bytes(saved: np.ndarray, keys: list[bytes]) -> np.ndarray:
    """Return the windows of a chunk from before schema 3, which stored no `new_bytes`.

    A domain gets the larger of its burst and all that its new names may have cost in the chunk.
    """
    windows, features = np.zeros(len(saved), STORED_WINDOW), saved["features"]
    windows["key"], windows["seconds"] = saved["key"], saved["seconds"]
    windows["features"][:, :NEW_BYTES] = features
    totals = np.bincount(saved["key"], np.minimum(features[:, BYTES], features[:, BURST]))
    is_domain = np.array([key[0] == DOMAIN for key in keys], bool)[saved["key"]]
    estimates = np.maximum(totals[saved["key"]], features[:, BURST])
    windows["features"][:, NEW_BYTES] = estimates * (is_domain & (features[:, BURST] > 0))
    return windows


def _decode_chunk(
    keys: bytes,
    windows: bytes,
    clients: bytes | None,
    top_clients: bytes,
    started: int,
    has_new_bytes: bool,
) -> Chunk:
    """Decode a row of the `history` table."""
    rows = np.frombuffer(windows, STORED_WINDOW if has_new_bytes else _SCHEMA_2_WINDOW)
    if not has_new_bytes:
        rows = _with_estimated_new_bytes(rows, unpack_keys(keys))
    if clients is None:  # Schema 1 stored no clients.
        return Chunk(
            unpack_keys(keys), rows, [], np.full(len(rows), UNKNOWN_CLIENT, "<i4"), started
        )
    client_indexes = np.frombuffer(top_clients, "<i4")
    return Chunk(unpack_keys(keys), rows, unpack_keys(clients), client_indexes, started)


class History:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add(self, chunk: Chunk) -> None:
        """Store a chunk's windows as one row, and record the span of any that were lost."""
        if chunk.lost:
            self.add_loss(chunk.lost)
        if len(chunk.windows):
            first, last = span_of(chunk.windows["seconds"])
            self._database.execute(
                "INSERT INTO history VALUES (?, ?, ?, ?, ?, ?, ?, 1)",
                (
                    *(first, last, pack_keys(chunk.keys), chunk.windows.tobytes()),
                    *(pack_keys(chunk.clients), chunk.top_clients.tobytes()),
                    chunk.meter_started or self._meter_start_before(last) or first,
                ),
            )

    def _meter_start_before(self, seconds: int) -> int | None:
        """Return the earliest meter start of the last hour with traffic before `seconds`."""
        query = (
            f"SELECT min({_METER_STARTED}) FROM history WHERE first < ?1 AND "
            "first >= (SELECT max(first) FROM history WHERE first < ?1) / ?2 * ?2"
        )
        return self._database.execute(query, (seconds, HOUR_SECONDS)).fetchone()[0]

    def add_after_learning(self, chunk: Chunk) -> int:
        """Add the chunk, less any windows from before the end of a finished learning period.

        Return the number of windows that were left out.
        """
        is_after = chunk.windows["seconds"] >= self.learned_until()
        if not is_after.all():
            chunk = replace(
                chunk, windows=chunk.windows[is_after], top_clients=chunk.top_clients[is_after]
            )
        self.add(chunk)
        return len(is_after) - len(chunk.windows)

    def learned_until(self) -> int:
        """Return the end of the finished learning period, or 0 if there is none.

        An end that is over a day in the future came from a wrong clock, and is ignored.
        """
        query = "SELECT max(value) FROM settings WHERE name = 'learned_until' AND value < ?"
        return self._database.execute(query, (time.time() + DAY_SECONDS,)).fetchone()[0] or 0

    def finish_learning(self, seconds: int) -> None:
        """Record that the learning period ended at `seconds`, unless a later end is on record."""
        if seconds > self.learned_until():
            self._database.execute("REPLACE INTO settings VALUES ('learned_until', ?)", (seconds,))

    def add_loss(self, lost: Span) -> None:
        """Record that windows were lost during a span, which must lie within one hour.

        Any part of the span before the end of a finished learning period is ignored.
        """
        if (first := max(lost[0], self.learned_until())) < lost[1]:
            self._database.execute(
                "INSERT INTO losses VALUES (?1, ?2, ?3) ON CONFLICT (hour) DO UPDATE SET "
                "first = min(first, ?2), last = max(last, ?3)",
                (first // HOUR_SECONDS, first, lost[1]),
            )

    def losses(self) -> dict[int, Span]:
        """Return, by hour, the span from the first lost window to the last."""
        rows = self._database.execute("SELECT hour, first, last FROM losses")
        return {hour: (first, last) for hour, first, last in rows}

    def spans(self) -> list[Span]:
        """Return, for each hour with traffic, the span from its first window to its last."""
        query = "SELECT min(first), max(last) FROM history GROUP BY first / ? ORDER BY 1"
        return self._database.execute(query, (HOUR_SECONDS,)).fetchall()

    def meter_starts(self) -> dict[int, int]:
        """Return, by hour, the earliest start of a meter that charged the hour's traffic."""
        query = f"SELECT first / ?, min({_METER_STARTED}) FROM history GROUP BY 1"
        return dict(self._database.execute(query, (HOUR_SECONDS,)))

    def _select(self, columns: str, start: int, end: int) -> Iterator[tuple]:
        query = f"SELECT {columns} FROM history WHERE first >= ? AND first < ? ORDER BY first"
        with closing(self._database.execute(query, (start - start % HOUR_SECONDS, end))) as rows:
            yield from rows

    def chunks(self, start: int, end: int) -> Iterator[Chunk]:
        """Return the chunks that may hold windows between two times, oldest first."""
        return (_decode_chunk(*row) for row in self._select(_CONTENT, start, end))

    def keys_by_hour(self, start: int, end: int) -> Iterator[tuple[int, list[bytes]]]:
        """Yield each chunk's hour number and keys. An hour may have several chunks."""
        for first, keys in self._select("first, keys", start, end):
            yield first // HOUR_SECONDS, unpack_keys(keys)

    def windows_of(self, key: bytes, start: int, end: int) -> np.ndarray:
        """Return one key's windows between two times, in time order.

        Of a window that was stored twice, the copy with more queries is returned, or on a tie the
        copy from the meter that started first.
        """
        parts = [(0, np.empty(0, STORED_WINDOW))]
        for packed, *rest in self._select(_CONTENT, start, end):
            if key in packed and key in (chunk := _decode_chunk(packed, *rest)).keys:
                key_windows = chunk.windows[chunk.windows["key"] == chunk.keys.index(key)]
                parts.append((chunk.meter_started or 0, key_windows))
        windows = np.concatenate(
            [key_windows for _, key_windows in sorted(parts, key=lambda part: part[0])]
        )
        windows = windows[(start <= windows["seconds"]) & (windows["seconds"] < end)]
        windows = windows[np.argsort(-windows["features"][:, QUERIES], kind="stable")]
        return windows[np.unique(windows["seconds"], return_index=True)[1]]

    def rewrite(self, change: Callable[[Chunk], Chunk | None]) -> None:
        """Replace each chunk with the result of `change`, unless that result is None."""
        for (row,) in self._database.execute("SELECT rowid FROM history").fetchall():
            query = f"SELECT {_CONTENT} FROM history WHERE rowid = ?"
            with transaction(self._database):
                found = self._database.execute(query, (row,)).fetchone()
                if found and (chunk := change(_decode_chunk(*found))):
                    self._database.execute("DELETE FROM history WHERE rowid = ?", (row,))
                    self.add(chunk)

    def delete_between(self, start: int, end: int) -> None:
        for table in ("history", "losses"):
            query = f"DELETE FROM {table} WHERE first >= ? AND first < ?"
            self._database.execute(query, (start, end))
