"""Keep recent queries, so that a new incident's evidence can show what led up to it.

All queries of the last few minutes are kept, in the batches that they came in. The queries of keys
that are near their threshold are kept for a day, as are costly new names under new, unlisted
domains, since a few dozen of those open an incident.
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
from dnsguard.core.tiers import UNLISTED
from dnsguard.core.times import DAY_SECONDS, NEVER, SECOND, WINDOW_SECONDS
from dnsguard.features.meter.charge import Charges
from dnsguard.features.qname import NameRows
from dnsguard.features.windows import ChargedBatch
from dnsguard.jit import Bytes, Floats, Ints, kernel
from dnsguard.model.thresholds import threshold_of

RECENT_SECONDS = 600
_RECENT_ROWS, _NEAR_THRESHOLD_ROWS = 2**16, 2**17
_SMALL_PIECE, _MAX_UNMERGED_PIECES = 2**12, 64
_FILTER_SIZE = 2**14
# If a key's threshold is above this many bytes, only its queries for new names are kept for a day,
# because its repeated queries are too many.
_BUSY_THRESHOLD = 10_000
_COSTLY_NAME_BYTES = 6  # An everyday host name, such as `www`, costs less.
_NEAR_THRESHOLD, _COLLECTED = 1, 2


# The fields that evidence needs for each row, besides the row's charges.
STAMP = np.dtype([("time", "i8"), ("name_hash", "i8"), ("key_length", "i8")])
Stamps = Annotated[np.ndarray, STAMP]


@dataclass(frozen=True)
class ChargedRows:
    """Rows of a batch, with the charges for each."""

    batch: Batch
    charges: np.ndarray  # Indexed by row, and then by kind of key.
    stamps: np.ndarray

    @property
    def times(self) -> np.ndarray:
        """Return the time at which each row was counted. These times never decrease."""
        return self.stamps["time"]

    def judged_times(self) -> np.ndarray:
        """Return the time that decides each row's window, which in a backlog is before arrival."""
        return np.where(self.batch.is_late(), self.batch.rows["time"], self.times)

    def is_redundant_forward(self) -> np.ndarray:
        """Return which rows are forwarded copies that add nothing new to their client's query."""
        return (self.batch.rows["content"] == FORWARDED) & (self.charges["burst"][:, DOMAIN] == 0)

    def __len__(self) -> int:
        return len(self.stamps)

    def __getitem__(self, which: slice | np.ndarray) -> "ChargedRows":
        return ChargedRows(
            self.batch[which], rows_at(self.charges, which), rows_at(self.stamps, which)
        )

    @staticmethod
    def join(parts: Sequence["ChargedRows"]) -> "ChargedRows":
        """Concatenate the parts into a copy that shares no memory with them."""
        return ChargedRows(
            Batch.join([part.batch for part in parts]),
            joined_rows([part.charges for part in parts]),
            joined_rows([part.stamps for part in parts]),
        )

    @cached_property
    def hashes(self) -> np.ndarray:
        """Return the key hashes, indexed by kind of key and then by row."""
        return self.charges["key_hash"].T.copy()

    def of_key(self, kind: int, key_hash: int) -> "ChargedRows":
        """Return the queries that a key was charged for, and the key's responses."""
        rows = np.flatnonzero(self.hashes[kind] == key_hash)
        is_answer = self.batch.rows["content"][rows] == ANSWER
        return self[rows[(self.charges["slot"][rows, kind] != 0) | is_answer]]

    def between(self, start: int, end: int) -> "ChargedRows":
        return self[bisect_left(self.times, start) : bisect_left(self.times, end)]


class _BoundedBuffer:
    """A queue of pieces of batches, which drops the oldest to limit its age and its rows."""

    def __init__(self, seconds: int, most_rows: int) -> None:
        self._most_rows = most_rows
        self._age, self._rows, self._unmerged = seconds * SECOND, 0, 0
        self.pieces: deque[ChargedRows] = deque()
        self.complete_from = 0  # No row at or after this time has been dropped.

    def add(self, piece: ChargedRows, before: int, *, is_whole: bool) -> None:
        """Drop old pieces, append a new one, and merge a long run of small pieces into one.

        Age is measured from `before`, the time just before the new piece, because the window at
        that time may not have been judged yet. `is_whole` says that the piece uses all of its
        batch's text.
        """
        while self.pieces and (
            self.pieces[0].times[-1] < before - self._age
            or self._rows - len(self.pieces[0]) >= self._most_rows
        ):
            dropped = self.pieces.popleft()
            self._rows, self.complete_from = self._rows - len(dropped), int(dropped.times[-1]) + 1
        # A small piece is copied, because it may be a slice that keeps a large buffer alive.
        is_small = len(piece) < _SMALL_PIECE
        self.pieces.append(piece if is_whole and not is_small else ChargedRows.join([piece]))
        self._rows, self._unmerged = (
            self._rows + len(piece),
            min(self._unmerged + 1, len(self.pieces)),
        )
        if self._unmerged == _MAX_UNMERGED_PIECES:
            self.pieces.append(
                ChargedRows.join([self.pieces.pop() for _ in range(self._unmerged)][::-1])
            )
        self._unmerged *= is_small and self._unmerged < _MAX_UNMERGED_PIECES


class _Filter(NamedTuple):
    # A key's queries are kept for a day once its bytes today pass its entry here.
    thresholds: Floats
    # Marks the keys that are collecting evidence, by the low bits of their hashes.
    collected: Bytes


class _Selection(NamedTuple):
    stamps: Stamps
    near_threshold: Ints  # This array and the next hold a count, and then that many row indexes.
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
    """Stamp each row, and list the rows of near-threshold keys and of keys collecting evidence.

    Return `now`, advanced to the time of the latest query.
    """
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
                    (threshold < _BUSY_THRESHOLD) | (charge["burst"] > 0)
                )
        domain = charges[2 * index + DOMAIN]
        if domain["slot"] and domain["baseline_row"] == -1 - UNLISTED:
            mark |= (domain["burst"] > 0) & (domain["bytes"] >= _COSTLY_NAME_BYTES)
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
        self._reset_times: dict[int, int] = {}
        self._recent = _BoundedBuffer(RECENT_SECONDS + 2 * WINDOW_SECONDS, _RECENT_ROWS)
        self._near_threshold = _BoundedBuffer(DAY_SECONDS + RECENT_SECONDS, _NEAR_THRESHOLD_ROWS)

    def set_thresholds(self, thresholds: np.ndarray) -> None:
        self._filter = self._filter._replace(thresholds=thresholds)

    def reset_key(self, key_hash: int) -> None:
        """Keep a key's queries so far out of its next incident, as a verdict has covered them."""
        since = self._now - DAY_SECONDS * SECOND
        self._reset_times = {h: time for h, time in self._reset_times.items() if time > since}
        self._reset_times[key_hash] = self._now

    def set_collected(self, key_hashes: Iterable[int]) -> None:
        """Set the keys that are collecting evidence."""
        self._filter.collected[:] = 0
        self._filter.collected[[key_hash & _FILTER_SIZE - 1 for key_hash in key_hashes]] = (
            _COLLECTED
        )

    def add(self, charged: ChargedBatch) -> tuple[ChargedRows, np.ndarray]:
        """Keep a batch, which must not be empty.

        Return its rows, and the indexes of the rows that may belong to keys collecting evidence.
        """
        (batch, names, charges), before = charged, self._now
        selection = _Selection(
            np.empty(len(batch), STAMP), *np.empty((2, 1 + len(batch)), np.int64)
        )
        self._now = _select_rows(batch.rows, names.rows, charges, self._filter, before, selection)
        charged_rows = ChargedRows(batch, charges.reshape(-1, len(KEY_KINDS)), selection.stamps)
        near_threshold, collected = (
            rows[1 : 1 + rows[0]] for rows in (selection.near_threshold, selection.collected)
        )
        self._recent.add(charged_rows, before, is_whole=True)
        if len(near_threshold):
            self._near_threshold.add(charged_rows[near_threshold], before, is_whole=False)
        return charged_rows, collected

    def of_key(self, kind: int, key_hash: int, time: int) -> ChargedRows:
        """Return a key's kept rows, from a day before `time` to the end of the latest batch."""
        split = max(time - RECENT_SECONDS * SECOND, self._recent.complete_from)
        first = self._reset_times.get(key_hash, -1) + 1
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
        """Return the latest rows of all keys from the `RECENT_SECONDS` before `time`.

        The rows are fewer than the buffer keeps, so they do not depend on the batches' sizes.
        """
        start, room, parts = time - RECENT_SECONDS * SECOND, _RECENT_ROWS * 3 // 4, []
        for piece in reversed(self._recent.pieces):
            if room and len(part := piece.between(start, time)):
                parts.append(part[max(len(part) - room, 0) :])
                room -= len(parts[-1])
        return parts
