"""Notes on the queries of open incidents: a page of fixed size for each.

A page is emptied into its incident's dossier when it is full, or when an event or a save needs it.
"""

from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.jit import Bytes, Ints

PARTS = ("new_names", "repeats", "type", "case", "edns", "other")
HASH_BITS = 40  # Of a name's hash, which must stay exact as a number in JSON.
LATER_NAMES = 5

CLIENTS, SUBTREES, TYPES, RCODES, TABLES = range(5)
COUNTERS = 128  # In each table.
_COUNTER = np.dtype(
    [
        ("hash", "i8"),
        ("count", "i8"),  # 0 in an empty one.
        ("total", "f8"),
        ("votes", "f8"),  # The total, less what it has taken to keep newcomers out.
        # A client's costliest query.
        ("costliest", "f8"),
        ("time", "i8"),
        ("client_hi", "i8"),
        ("client_lo", "i8"),
        ("port", "i8"),
    ]
)
_STEP = np.dtype([("start", "i8"), ("queries", "i8"), ("bytes", "f8")])
STEPS, HASH_PLACES = 256, 2**13
# A page's names are its subtrees', then these. Each follows a byte with its length.
FIRST_NAME, COSTLIEST_NAME, LATER_NAME = range(COUNTERS, COUNTERS + 3)
NAMES, NAME_BYTES = LATER_NAME + LATER_NAMES, 320

HEADER = np.dtype(
    [
        # What the kernel is told.
        ("key_hash", "i8"),
        ("kind", "i8"),
        ("is_listed", "i8"),  # Whether it takes rows from each batch as that comes.
        ("counted_from", "i8"),  # Earlier rows are in the dossier from before a restart.
        ("named_before", "i8"),
        ("hash_limit", "i8"),  # No greater hash of a name is wanted.
        ("step_seconds", "i8"),
        # What it notes.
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
        ("later_turns", "i8", LATER_NAMES),  # How many had been named by then; 0 if unused.
        ("sensors", "u1", 256),
    ]
)


class EvidenceBuffer(NamedTuple):
    """Each array holds the pages end to end."""

    headers: Annotated[np.ndarray, HEADER]
    counters: Annotated[np.ndarray, _COUNTER]
    steps: Annotated[np.ndarray, _STEP]
    hashes: Ints  # A set, by open addressing, of each plus 1.
    names: Bytes

    @staticmethod
    def blank(pages: int) -> "EvidenceBuffer":
        sizes = 1, TABLES * COUNTERS, STEPS, HASH_PLACES, NAMES * NAME_BYTES
        kinds = HEADER, _COUNTER, _STEP, np.int64, np.uint8
        return EvidenceBuffer(
            *(np.zeros(pages * n, kind) for n, kind in zip(sizes, kinds, strict=True))
        )

    def page(self, number: int) -> "EvidenceBuffer":
        return EvidenceBuffer(*(array.reshape(len(self.headers), -1)[number] for array in self))

    def doubled(self) -> "EvidenceBuffer":
        larger = EvidenceBuffer.blank(2 * len(self.headers))
        for old, new in zip(self, larger, strict=True):
            new.view(np.uint8)[: old.nbytes] = old.view(np.uint8)
        return larger

    def clear(self) -> None:
        for array in self:
            array.view(np.uint8)[:] = 0

    def table(self, which: int) -> tuple[list[int], np.ndarray]:
        """Of one page: the places in use, and their counters."""
        counters = self.counters[which * COUNTERS : (which + 1) * COUNTERS]
        places = np.flatnonzero(counters["count"])
        return places.tolist(), counters[places]

    def name(self, place: int) -> bytes:
        at = place * NAME_BYTES + 1
        return self.names[at : at + int(self.names[at - 1])].tobytes()
