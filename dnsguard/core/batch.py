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
from dnsguard.jit.primitives import BLOCK, append_bytes, to_i64

# What a row of a batch holds: a question; bytes for a DNS port that gave none; a resolver's copy
# of a client's question; or a response, which is never charged, and whose client is who asked.
QUESTION, UNREAD, GARBAGE, FORWARDED, ANSWER = range(5)

# A row's flags.
HAS_ID, HAS_RCODE = 1, 2  # The field of that name is known.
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
        ("start", "i8"),  # In the batch's text: the name, the envelope, then the cookie.
        ("non_question_length", "i4"),  # The rest of the message; 0 if it is the plainest possible.
        ("unread_bytes", "i4"),  # Sent, but not captured or not understood.
        ("port", "u2"),
        ("type", "u2"),
        ("id", "u2"),
        ("rcode", "u2"),
        ("answer_bytes", "u2"),  # The response's size; from Zeek and EVE, that of its data as text.
        ("name_length", "u1"),
        ("cookie_bytes", "u1"),
        ("unknown_bytes", "u1"),  # Of the question: the log shows that they were there, no more.
        ("content", "u1"),
        ("flags", "u1"),
        ("sensor", "u1"),  # Which one of a fleet saw it; 0 without a fleet.
    ],
    align=True,
)
Queries = Annotated[np.ndarray, QUERY]


@inline
def text_size(row: np.void) -> int:
    return (
        to_i64(row["name_length"])
        + to_i64(row["non_question_length"])
        + to_i64(row["cookie_bytes"])
    )


@kernel
def _add_text_sizes(rows: Queries) -> int:
    total = 0
    for index in range(len(rows)):
        total += text_size(rows[index])
    return total


@kernel
def _pack_text(rows: Queries, text: Bytes, packed: Bytes) -> int:
    at = 0
    for index in range(len(rows)):
        row = rows[index]
        size = text_size(row)
        append_bytes(text, row["start"], size, packed, at)
        row["start"] = at
        at += size
    return at


@dataclass(frozen=True)
class Batch:
    """Queries, as rows that point into one text."""

    rows: np.ndarray
    text: np.ndarray
    watermark: int = 0  # A live source's promise that nothing earlier is still to come.
    positions: Checkpoint | None = None  # Where live sources resume, if stopped just after this.
    replayed_from: int = 0  # For a fleet's files or its first backlog: time may go back to this.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | np.ndarray) -> "Batch":
        """Some rows, by slice, mask or index, that share this batch's text."""
        return Batch(np.ascontiguousarray(rows_at(self.rows, which)), self.text)

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        """The batches end to end, with only the text that their rows use."""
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
        """How much text the rows use."""
        return _add_text_sizes(self.rows)

    def slices(self, size: int) -> Iterator["Batch"]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def sorted_by_time(self) -> "Batch":
        return self[np.argsort(self.rows["time"], kind="stable")]

    def names(self) -> list[bytes]:
        return text_slices(self.text, self.rows["start"], self.rows["name_length"])

    def is_late(self) -> np.ndarray:
        return self.rows["flags"] & LATE != 0

    def has_response(self) -> np.ndarray:
        """Which rows tell of a response: its own, or a query's that was logged with it."""
        return self.rows["flags"] & HAS_RCODE != 0
