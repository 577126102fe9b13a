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
from dnsguard.model.thresholds import threshold_of

RECENT_SECONDS = 600
_RECENT_ROWS, _NEAR_THRESHOLD_ROWS = 2**16, 2**17
_SMALL_PIECE, _LOOSE_PIECES = 2**12, 64
_FILTER_SIZE = 2**14
_BUSY = 10_000  # Of a key with a line above this, only new names are kept: repeats are legion.
_NEAR_THRESHOLD, _COLLECTED = 1, 2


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
    thresholds: Floats  # The day's bytes past which a key's queries are kept for a day.
    collected: Bytes  # By the low bits of a key's hash.


class _Selection(NamedTuple):
    stamps: Stamps
    near_threshold: Ints  # A count, then so many rows.
    collected: Ints


@kernel
def _select_rows(
    rows: Queries,
    names: NameRows,
    charges: Charges,
    row_filter: _Filter,
    now: int,
    selection: _Selection,
) -> int:
    near_threshold = collected = 0
    for index in range(len(rows)):
        if rows[index]["content"] != ANSWER:
            now = max(now, rows[index]["time"])
        stamp, name, mark = selection.stamps[index], names[index], 0
        stamp["time"], stamp["name_hash"], stamp["key_length"] = (
            now,
            name["hash"],
            name["key_length"],
        )
        for kind in range(DOMAIN, CLIENT + 1):
            charge = charges[2 * index + kind]
            mark |= row_filter.collected[charge["key_hash"] & _FILTER_SIZE - 1]
            if charge["slot"]:
                threshold = threshold_of(row_filter.thresholds, kind, charge["baseline_row"])
                mark |= (charge["day_bytes"] > threshold) & (
                    (threshold < _BUSY) | (charge["burst"] > 0)
                )
        selection.near_threshold[1 + near_threshold] = selection.collected[1 + collected] = index
        # A key whose evidence is being collected must not crowd out the other keys' rows.
        near_threshold, collected = (
            near_threshold + (mark == _NEAR_THRESHOLD),
            collected + (mark >= _COLLECTED),
        )
    selection.near_threshold[0], selection.collected[0] = near_threshold, collected
    return now


class LookbackBuffer:
    def __init__(self) -> None:
        self._filter = _Filter(np.full(len(KEY_KINDS), np.inf), np.zeros(_FILTER_SIZE, np.uint8))
        self.clear()

    def clear(self) -> None:
        self._now = 0
        self._judged_until: dict[int, int] = {}
        self._recent = _BoundedBuffer(RECENT_SECONDS + 2 * WINDOW_SECONDS, _RECENT_ROWS)
        self._near_threshold = _BoundedBuffer(DAY_SECONDS + RECENT_SECONDS, _NEAR_THRESHOLD_ROWS)

    def set_thresholds(self, thresholds: np.ndarray) -> None:
        self._filter = self._filter._replace(thresholds=thresholds)

    def reset_key(self, key_hash: int) -> None:
        """What a verdict has settled is no evidence for the key's next incident."""
        since = self._now - DAY_SECONDS * SECOND
        self._judged_until = {h: time for h, time in self._judged_until.items() if time > since}
        self._judged_until[key_hash] = self._now

    def set_collected(self, key_hashes: Iterable[int]) -> None:
        self._filter.collected[:] = 0
        self._filter.collected[[key_hash & _FILTER_SIZE - 1 for key_hash in key_hashes]] = (
            _COLLECTED
        )

    def add(self, charged: ChargedBatch) -> tuple[ChargedRows, np.ndarray]:
        """Take a batch that is not empty. Return its rows, and which may be of collected keys."""
        (batch, names, charges), before = charged, self._now
        selection = _Selection(
            np.empty(len(batch), STAMP), *np.empty((2, 1 + len(batch)), np.int64)
        )
        self._now = _select_rows(batch.rows, names.rows, charges, self._filter, before, selection)
        seen = ChargedRows(batch, charges.reshape(-1, len(KEY_KINDS)), selection.stamps)
        near_threshold, collected = (
            rows[1 : 1 + rows[0]] for rows in (selection.near_threshold, selection.collected)
        )
        self._recent.add(seen, before, is_whole=True)
        if len(near_threshold):
            self._near_threshold.add(seen[near_threshold], before, is_whole=False)
        return seen, collected

    def of_key(self, kind: int, key_hash: int, time: int) -> ChargedRows:
        """From a day before `time`, to the end of what has been added."""
        split = max(time - RECENT_SECONDS * SECOND, self._recent.whole_from)
        first = self._judged_until.get(key_hash, -1) + 1
        spans = (
            (self._near_threshold, time - DAY_SECONDS * SECOND, split),
            (self._recent, split, NEVER),
        )
        return ChargedRows.join(
            [
                piece.of_key(kind, key_hash).between(max(start, first), end)
                for buffer, start, end in spans
                for piece in buffer.pieces
                if piece is self._recent.pieces[-1] or key_hash in piece.hashes[kind]
            ]
        )

    def recent(self, time: int) -> list[ChargedRows]:
        """The few minutes before `time`."""
        start = time - RECENT_SECONDS * SECOND
        return [part for piece in self._recent.pieces if len(part := piece.between(start, time))]
