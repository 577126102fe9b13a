"""Recent queries, kept so that an incident can tell what led up to it.

All of the last few minutes are kept, as the batches that they came in. For a day, so are those of
keys that are on their way to the line.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.core.batch import ANSWER, FORWARDED, Batch, Queries
from dnsguard.core.keys import CLIENT, DOMAIN, KEY_KINDS
from dnsguard.core.rows import joined_rows, rows_at
from dnsguard.core.times import DAY_SECONDS, NEVER, SECOND, WINDOW_SECONDS
from dnsguard.features.meter.charge import Charges
from dnsguard.features.qname import NameRows
from dnsguard.features.windows import ChargedBatch
from dnsguard.jit import Bytes, Floats, Ints, kernel
from dnsguard.jit.primitives import pick

RECENT_SECONDS = 600
_RECENT_ROWS, _WARM_ROWS = 2**16, 2**17
_SMALL_PIECE, _LOOSE_PIECES = 2**12, 64
_FILTER_SIZE = 2**14
_BUSY = 10_000  # Of a key with a line above this, only new names are kept: repeats are legion.
_WARM, _FOLLOWED = 1, 2


# What evidence needs of a row beside its charges.
STAMP = np.dtype([("time", "i8"), ("name_hash", "i8"), ("key_length", "i8")])
Stamps = Annotated[np.ndarray, STAMP]


@dataclass(frozen=True)
class ChargedRows:
    """Rows of a batch, with what they were charged."""

    batch: Batch
    charges: np.ndarray  # A row for each, by kind of key.
    stamps: np.ndarray

    @property
    def times(self) -> np.ndarray:
        """When each was counted, which never goes back."""
        return self.stamps["time"]

    def judged_times(self) -> np.ndarray:
        """The time of each row's window, which for a backlog is earlier than its arrival."""
        return np.where(self.batch.is_late(), self.batch.rows["time"], self.times)

    def is_redundant_forward(self) -> np.ndarray:
        """Which rows are forwarded copies that add nothing new to their client's query."""
        return (self.batch.rows["content"] == FORWARDED) & (self.charges["burst"][:, DOMAIN] == 0)

    def __len__(self) -> int:
        return len(self.stamps)

    def __getitem__(self, which: slice | np.ndarray) -> "ChargedRows":
        return ChargedRows(
            self.batch[which], rows_at(self.charges, which), rows_at(self.stamps, which)
        )

    @staticmethod
    def join(parts: Sequence["ChargedRows"]) -> "ChargedRows":
        """It shares no memory with the parts."""
        return ChargedRows(
            Batch.join([part.batch for part in parts]),
            joined_rows([part.charges for part in parts]),
            joined_rows([part.stamps for part in parts]),
        )

    @cached_property
    def hashes(self) -> np.ndarray:
        return self.charges["key_hash"].T.copy()

    def of_key(self, kind: int, key_hash: int) -> "ChargedRows":
        """The rows that the key was charged for, and its responses."""
        rows = np.flatnonzero(self.hashes[kind] == key_hash)
        is_answer = self.batch.rows["content"][rows] == ANSWER
        return self[rows[(self.charges["slot"][rows, kind] != 0) | is_answer]]

    def between(self, start: int, end: int) -> "ChargedRows":
        return self[bisect_left(self.times, start) : bisect_left(self.times, end)]


class _BoundedBuffer:
    """It drops its oldest pieces to stay within a number of rows."""

    def __init__(self, seconds: int, most_rows: int) -> None:
        self._most_rows = most_rows
        self._age, self._rows, self._loose = seconds * SECOND, 0, 0
        self.pieces: deque[ChargedRows] = deque()
        self.whole_from = 0  # No row since this time was dropped for lack of room.

    def add(self, piece: ChargedRows, before: int, *, is_whole: bool) -> None:
        """`before` is the time before the piece, whose window may be still to judge.

        A piece is whole if it uses all of its batch's text.
        """
        while self.pieces and (
            self.pieces[0].times[-1] < before - self._age or self._rows > self._most_rows
        ):
            dropped = self.pieces.popleft()
            self._rows, self.whole_from = self._rows - len(dropped), int(dropped.times[-1]) + 1
        is_small = len(piece) < _SMALL_PIECE  # It may be a corner of a large buffer.
        self.pieces.append(piece if is_whole and not is_small else ChargedRows.join([piece]))
        self._rows, self._loose = self._rows + len(piece), min(self._loose + 1, len(self.pieces))
        if self._loose == _LOOSE_PIECES:
            self.pieces.append(
                ChargedRows.join([self.pieces.pop() for _ in range(self._loose)][::-1])
            )
        self._loose *= is_small and self._loose < _LOOSE_PIECES


class _Filter(NamedTuple):
    lines: Floats  # A day's bytes that make a key warm: by kind with no baseline, then by row.
    followed: Bytes  # By the low bits of a key's hash.


class _Selection(NamedTuple):
    stamps: Stamps
    warm: Ints  # A count, then so many rows.
    followed: Ints


@kernel
def _select_rows(
    rows: Queries, names: NameRows, charges: Charges, sieve: _Filter, now: int, sifted: _Selection
) -> int:
    warm = followed = 0
    for index in range(len(rows)):
        if rows[index]["content"] != ANSWER:
            now = max(now, rows[index]["time"])
        stamp, name, mark = sifted.stamps[index], names[index], 0
        stamp["time"], stamp["name_hash"], stamp["key_length"] = (
            now,
            name["hash"],
            name["key_length"],
        )
        for kind in range(DOMAIN, CLIENT + 1):
            charge = charges[2 * index + kind]
            mark |= sieve.followed[charge["key_hash"] & _FILTER_SIZE - 1]
            if charge["slot"]:
                row = charge["baseline_row"]
                line = sieve.lines[pick(row >= 0, len(KEY_KINDS) + row, kind)]
                mark |= (charge["day_bytes"] > line) & ((line < _BUSY) | (charge["burst"] > 0))
        sifted.warm[1 + warm] = sifted.followed[1 + followed] = index
        # A followed key has its evidence already, and must not crowd out the others'.
        warm, followed = warm + (mark == _WARM), followed + (mark >= _FOLLOWED)
    sifted.warm[0], sifted.followed[0] = warm, followed
    return now


class LookbackBuffer:
    def __init__(self) -> None:
        self._sieve = _Filter(np.full(len(KEY_KINDS), np.inf), np.zeros(_FILTER_SIZE, np.uint8))
        self.clear()

    def clear(self) -> None:
        self._now = 0
        self._judged_until: dict[int, int] = {}
        self._recent = _BoundedBuffer(RECENT_SECONDS + 2 * WINDOW_SECONDS, _RECENT_ROWS)
        self._warm = _BoundedBuffer(DAY_SECONDS + RECENT_SECONDS, _WARM_ROWS)

    def set_thresholds(self, lines: np.ndarray) -> None:
        self._sieve = self._sieve._replace(lines=lines)

    def reset_key(self, key_hash: int) -> None:
        """What a verdict has settled is no evidence for the key's next incident."""
        since = self._now - DAY_SECONDS * SECOND
        self._judged_until = {h: time for h, time in self._judged_until.items() if time > since}
        self._judged_until[key_hash] = self._now

    def follow(self, key_hashes: Iterable[int]) -> None:
        self._sieve.followed[:] = 0
        self._sieve.followed[[key_hash & _FILTER_SIZE - 1 for key_hash in key_hashes]] = _FOLLOWED

    def add(self, charged: ChargedBatch) -> tuple[ChargedRows, np.ndarray]:
        """Return all its rows, of which it needs one, and those that may be of followed keys."""
        (batch, names, charges), before = charged, self._now
        sifted = _Selection(np.empty(len(batch), STAMP), *np.empty((2, 1 + len(batch)), np.int64))
        self._now = _select_rows(batch.rows, names.rows, charges, self._sieve, before, sifted)
        seen = ChargedRows(batch, charges.reshape(-1, len(KEY_KINDS)), sifted.stamps)
        warm, followed = (rows[1 : 1 + rows[0]] for rows in (sifted.warm, sifted.followed))
        self._recent.add(seen, before, is_whole=True)
        if len(warm):
            self._warm.add(seen[warm], before, is_whole=False)
        return seen, followed

    def of_key(self, kind: int, key_hash: int, time: int) -> ChargedRows:
        """From a day before `time`, to the end of what has been added."""
        split = max(time - RECENT_SECONDS * SECOND, self._recent.whole_from)
        first = self._judged_until.get(key_hash, -1) + 1
        spans = (self._warm, time - DAY_SECONDS * SECOND, split), (self._recent, split, NEVER)
        return ChargedRows.join(
            [
                piece.of_key(kind, key_hash).between(max(start, first), end)
                for shelf, start, end in spans
                for piece in shelf.pieces
                if piece is self._recent.pieces[-1] or key_hash in piece.hashes[kind]
            ]
        )

    def recent(self, time: int) -> list[ChargedRows]:
        """The few minutes before `time`."""
        start = time - RECENT_SECONDS * SECOND
        return [part for piece in self._recent.pieces if len(part := piece.between(start, time))]
