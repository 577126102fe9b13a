"""The arrays in which a kernel adds up the queries of open incidents.

Each incident has one page, which is a fixed-size slice of every array. A page is flushed into the
incident's `Evidence` when the page is full, or when an event or a save needs the evidence.
"""

from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.jit import Bytes, Ints

PARTS = ("new_names", "repeats", "type", "case", "edns", "other")
HASH_BITS = 40  # A name's hash is cut to this many bits, to stay exact as a number in JSON.
# Evidence keeps this many of the most recent distinct names as examples.
LATER_NAMES = 5

# Each page has four heavy-hitter tables. `TABLES` is their number.
CLIENTS, SUBTREES, TYPES, RCODES, TABLES = range(5)
COUNTERS = 128  # The number of counters in each table.
_COUNTER = np.dtype(
    [
        ("hash", "i8"),
        ("count", "i8"),  # This is 0 in an unused counter.
        ("total", "f8"),
        # The total, less the amounts of the items that were refused this counter. Below 0, the
        # counter is given to the new item.
        ("votes", "f8"),
        # In the table of clients, these fields describe the client's costliest query.
        ("costliest", "f8"),
        ("time", "i8"),
        ("client_hi", "i8"),
        ("client_lo", "i8"),
        ("port", "i8"),
    ]
)
# One interval of an incident's timeline.
_STEP = np.dtype([("start", "i8"), ("queries", "i8"), ("bytes", "f8")])
STEPS, HASH_SLOTS = 256, 2**13
# A page stores one name for each subtree counter, and then the example names at these indexes. Each
# name is stored after a byte that holds its length.
FIRST_NAME, COSTLIEST_NAME, LATER_NAME = range(COUNTERS, COUNTERS + 3)
NAMES, NAME_BYTES = LATER_NAME + LATER_NAMES, 320

HEADER = np.dtype(
    [
        # The collector sets these fields for the kernel.
        ("key_hash", "i8"),
        ("kind", "i8"),
        ("is_listed", "i8"),  # Whether the page takes its key's rows from each new batch.
        # Rows before this time were added to the evidence before a restart.
        ("counted_from", "i8"),
        ("named_before", "i8"),
        ("hash_limit", "i8"),  # Only name hashes below this limit are recorded.
        ("step_seconds", "i8"),
        # The kernel accumulates these fields.
        ("rows", "i8"),
        ("queries", "i8"),
        ("named", "i8"),
        ("hashes", "i8"),
        ("steps", "i8"),
        ("first_time", "i8"),
        ("last_time", "i8"),
        ("first_seen", "i8"),
        ("answer_bytes", "i8"),
        ("largest_answer", "i8"),
        ("total", "f8"),
        ("sampled_bytes", "f8"),
        ("costliest", "f8"),
        ("parts", "f8", len(PARTS)),
        ("later_hashes", "i8", LATER_NAMES),
        # The value of `named` when each later name was last seen, or 0 for an unused entry.
        ("later_last_seen", "i8", LATER_NAMES),
        ("sensors", "u1", 256),
    ]
)


class EvidenceBuffer(NamedTuple):
    """The pages of all incidents, laid end to end in each array."""

    headers: Annotated[np.ndarray, HEADER]
    counters: Annotated[np.ndarray, _COUNTER]
    steps: Annotated[np.ndarray, _STEP]
    hashes: Ints  # An open-addressing set of name hashes. Each is stored plus 1, so 0 means empty.
    names: Bytes

    @staticmethod
    def blank(pages: int) -> "EvidenceBuffer":
        sizes = 1, TABLES * COUNTERS, STEPS, HASH_SLOTS, NAMES * NAME_BYTES
        kinds = HEADER, _COUNTER, _STEP, np.int64, np.uint8
        return EvidenceBuffer(
            *(np.zeros(pages * n, kind) for n, kind in zip(sizes, kinds, strict=True))
        )

    def page(self, number: int) -> "EvidenceBuffer":
        """Return a one-page buffer that shares this buffer's memory."""
        return EvidenceBuffer(*(array.reshape(len(self.headers), -1)[number] for array in self))

    def doubled(self) -> "EvidenceBuffer":
        """Return a copy with twice as many pages."""
        larger = EvidenceBuffer.blank(2 * len(self.headers))
        for old, new in zip(self, larger, strict=True):
            new.view(np.uint8)[: old.nbytes] = old.view(np.uint8)
        return larger

    def clear(self) -> None:
        for array in self:
            array.view(np.uint8)[:] = 0

    def table(self, which: int) -> tuple[list[int], np.ndarray]:
        """Return the indexes and the counters in use in one table of a one-page buffer."""
        counters = self.counters[which * COUNTERS : (which + 1) * COUNTERS]
        places = np.flatnonzero(counters["count"])
        return places.tolist(), counters[places]

    def name(self, place: int) -> bytes:
        """Return the DNS name that is stored at an index of a one-page buffer."""
        at = place * NAME_BYTES + 1
        return self.names[at : at + int(self.names[at - 1])].tobytes()
