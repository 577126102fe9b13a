"""The batch: queries as an array of rows that point into one array of text.

A name is always in wire form without the root's zero byte: each label follows its length.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.rows import rows_at, text_slices
from dnsguard.jit import Bytes, inline, kernel
from dnsguard.jit.primitives import BLOCK, copy_padded, to_i64

# The values of a row's `content`:
# QUESTION is a client's question.
# UNREAD and GARBAGE are bytes sent to a DNS port that gave no question. Both are charged to the
# client, but only GARBAGE, which is malformed, adds to the client's burst.
# FORWARDED is a resolver's copy of a client's question.
# ANSWER is a response. It is never charged, and its client is the host that asked.
QUESTION, UNREAD, GARBAGE, FORWARDED, ANSWER = range(5)

# A row's flags.
HAS_ID, HAS_RCODE = 1, 2  # The row's `id` or `rcode` is known.
TO_RESOLVER = 4  # The server is known to be one of the site's resolvers.
CLAIMS_RESPONSE = 8  # The bytes went from one DNS port to another, with the response bit set.
SEQUENCED = 16  # TCP sequence numbers show that the row is not a mirrored copy.
LATE = 32  # The row is part of a backlog, and is judged at its own time instead of the current one.

QUERY = np.dtype(
    [
        ("time", "i8"),
        ("client_hi", "i8"),
        ("client_lo", "i8"),
        ("server_hi", "i8"),
        ("server_lo", "i8"),
        # The offset in the batch's text of the name, which the non-question bytes and then the
        # cookie follow.
        ("start", "i8"),
        # The size of the message outside the question (header and EDNS), or 0 if that part is the
        # plainest possible.
        ("non_question_length", "i4"),
        ("unread_bytes", "i4"),  # Bytes that were sent, but not captured or not understood.
        ("port", "u2"),
        ("type", "u2"),
        ("id", "u2"),
        ("rcode", "u2"),
        # The size of the response. For Zeek and EVE logs, it is the size of the answers as text.
        ("answer_bytes", "u2"),
        ("name_length", "u1"),
        ("cookie_bytes", "u1"),
        ("unknown_bytes", "u1"),  # Bytes of the question whose values the log does not show.
        ("content", "u1"),
        ("flags", "u1"),
        ("sensor", "u1"),  # The fleet's sensor that saw the query, or 0 without a fleet.
    ],
    align=True,
)
Queries = Annotated[np.ndarray, QUERY]


@inline
def text_size(row: np.void) -> int:
    """Return the bytes that a row uses in its batch's text."""
    return (
        to_i64(row["name_length"])
        + to_i64(row["non_question_length"])
        + to_i64(row["cookie_bytes"])
    )


@kernel
def _total_text_size(rows: Queries) -> int:
    total = 0
    for index in range(len(rows)):
        total += text_size(rows[index])
    return total


@kernel
def _pack_text(rows: Queries, text: Bytes, packed: Bytes) -> int:
    """Copy the rows' text to `packed` with no gaps, repoint the rows, and return the size used."""
    at = 0
    for index in range(len(rows)):
        row = rows[index]
        size = text_size(row)
        copy_padded(text, row["start"], size, packed, at)
        row["start"] = at
        at += size
    return at


@dataclass(frozen=True)
class Batch:
    """Queries, as rows that point into one text."""

    rows: np.ndarray
    text: np.ndarray
    watermark: int = 0  # A live source will deliver no more queries from before this time.
    positions: Checkpoint | None = None  # Where live sources resume, if stopped after this batch.
    # When a fleet replays files or sends its first backlog, the clock may go back to this time.
    replayed_from: int = 0

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | np.ndarray) -> "Batch":
        """Return the rows chosen by a slice, mask or index array. They share this batch's text."""
        return Batch(np.ascontiguousarray(rows_at(self.rows, which)), self.text)

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        """Return the batches concatenated, with only the text that their rows use."""
        rows = np.empty(sum(map(len, batches)), QUERY)
        text = np.empty(sum(batch.text_bytes() for batch in batches) + BLOCK, np.uint8)
        row = at = 0
        for batch in batches:
            part = rows[row : row + len(batch)]
            part.view(np.uint8)[:] = batch.rows.view(np.uint8)
            used = _pack_text(part, batch.text, text[at:])
            part["start"] += at
            row, at = row + len(batch), at + used
        return Batch(rows, text[:at])

    def text_bytes(self) -> int:
        """Return the number of bytes of text that the rows use."""
        return _total_text_size(self.rows)

    def slices(self, size: int) -> Iterator["Batch"]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def sorted_by_time(self) -> "Batch":
        return self[np.argsort(self.rows["time"], kind="stable")]

    def names(self) -> list[bytes]:
        return text_slices(self.text, self.rows["start"], self.rows["name_length"])

    def is_late(self) -> np.ndarray:
        """Return a mask of the rows that are part of a backlog."""
        return self.rows["flags"] & LATE != 0

    def has_response(self) -> np.ndarray:
        """Return a mask of the rows that are responses, or queries logged with their response."""
        return self.rows["flags"] & HAS_RCODE != 0
