"""The fixed table in which TCP streams and fragmented datagrams wait for their missing pieces.

A slot is a circular window on one stream. Bytes stay in it after they are read, so that a
retransmission is known by its content, and one that differs is not mistaken for a copy.
"""

from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.core.times import NEVER, SECOND
from dnsguard.ingest.sink import copy_endpoints
from dnsguard.jit import Bytes, Ints, inline, noinline
from dnsguard.jit.hashing import avalanche
from dnsguard.jit.primitives import byte, fold, load, store
from dnsguard.jit.set_associative import first_way

MAX_STREAMS, MAX_DATAGRAMS = 1024, 256
WINDOW_BYTES = 2**14
MAX_WAIT = 30 * SECOND  # As long as Linux waits for a fragment.
MAX_JOINED = 8  # Datagrams that are joined and not yet read. Only nested ones pile up.
JOINED_BYTES = 64 + WINDOW_BYTES

EMPTY, HELD, DONE = range(3)  # A byte's state.
NEXT_EXPIRY, JOINED = range(2)
_ONES = 0x01010101
_WAYS, _WANTED = 8, MAX_STREAMS + MAX_DATAGRAMS

_SLOT = np.dtype(
    [
        (name, "i8")
        for name in (
            *("time", "client_hi", "client_lo", "server_hi", "server_lo", "port"),
            "tag",  # With the addresses, what tells it from others.
            *("low", "top"),  # The window holds these places, and those between.
            "held",  # How many of its bytes are HELD.
            *("origin", "has_origin", "message_start", "message_end", "is_reply"),  # Of a stream.
            # Where its last search ended, goes on, and can succeed.
            *("run_end", "resume", "wake"),
            "credit",  # How many more bytes may be searched.
            *("seen_size", "size", "is_waiting", "has_news"),  # Of a datagram.
        )
    ]
)


class ReassemblyTable(NamedTuple):
    slots: Annotated[np.ndarray, _SLOT]  # Streams, datagrams, and last the one being looked for.
    content: Bytes
    states: Bytes
    joined: Bytes  # A stack of datagrams.
    packet: Bytes  # The one of them that is being read.
    run: Bytes  # A stretch of a stream, in one piece.
    marks: Ints

    @staticmethod
    def empty() -> "ReassemblyTable":
        sizes = *[_WANTED * WINDOW_BYTES] * 2, MAX_JOINED * JOINED_BYTES, JOINED_BYTES, WINDOW_BYTES
        content, states, joined, packet, run = (np.empty(size, np.uint8) for size in sizes)
        slots, marks = np.zeros(_WANTED + 1, _SLOT), np.array([NEVER, 0])
        return ReassemblyTable(slots, content, states, joined, packet, run, marks)


@noinline
def find_slot(
    slots: np.ndarray, first: int, count: int, row: np.void, tag: int
) -> tuple[int, bool]:
    """The slot of these addresses and this tag, or else the one to give way; and which it is."""
    wanted = slots[_WANTED]
    copy_endpoints(row, wanted)
    wanted["time"], wanted["tag"] = row["time"], tag
    mixed = fold(avalanche(row["client_lo"] ^ tag), row["server_lo"] | 1)
    first += first_way(mixed >> 8, count, _WAYS)
    chosen, lowest = first, NEVER
    for index in range(first, first + _WAYS):
        slot = slots[index]
        if not (
            slot["tag"] ^ tag
            | slot["client_hi"] ^ row["client_hi"]
            | slot["client_lo"] ^ row["client_lo"]
            | slot["server_hi"] ^ row["server_hi"]
            | slot["server_lo"] ^ row["server_lo"]
        ):
            return index, True
        worth = slot["time"] + (MAX_WAIT if slot["held"] else 0)
        if worth < lowest:
            chosen, lowest = index, worth
    return chosen, False


@inline
def take_slot(reassembly: ReassemblyTable, index: int) -> None:
    """Give a slot, blank, to what `find_slot` last looked for."""
    reassembly.slots[index] = reassembly.slots[_WANTED]


@inline
def empty_slot(slot: np.void) -> None:
    slot["low"], slot["held"] = slot["top"], 0


@inline
def cell(index: int, place: int) -> int:
    return index * WINDOW_BYTES + (place & WINDOW_BYTES - 1)


@inline
def byte_state(reassembly: ReassemblyTable, index: int, place: int) -> int:
    slot = reassembly.slots[index]
    return (
        byte(reassembly.states, cell(index, place)) if slot["low"] <= place < slot["top"] else EMPTY
    )


@noinline
def differs(
    reassembly: ReassemblyTable,
    index: int,
    place: int,
    data: np.ndarray,
    at: int,
    end: int,
    kind: int,
) -> bool:
    """Whether data[at:end], put at `place`, would change a byte whose state is in `kind`."""
    for step in range(min(end - at, reassembly.slots[index]["top"] - place)):
        is_other = byte(reassembly.content, cell(index, place + step)) != byte(data, at + step)
        if is_other and byte_state(reassembly, index, place + step) & kind:
            return True
    return False


@noinline
def _clear(states: np.ndarray, index: int, start: int, stop: int) -> int:
    """Make a range EMPTY, and return how much of it was HELD. By words, as a gap may be wide."""
    held = 0
    while start < stop:
        at = cell(index, start)
        if start & 3 or start + 4 > stop:
            held, start = held + (byte(states, at) & HELD), start + 1
            store(states, at, 1, EMPTY)
        else:
            held, start = held + ((load(states, at, 4) & _ONES) * _ONES >> 24 & 7), start + 4
            store(states, at, 4, EMPTY)
    return held


@noinline
def put(
    reassembly: ReassemblyTable,
    index: int,
    place: int,
    data: np.ndarray,
    at: int,
    end: int,
    kept: int,
) -> tuple[int, int]:
    """Hold data[at:end] at `place`, but leave alone each byte whose state is in `kept`.

    Return how many bytes were taken, and how many held ones the window left behind.
    """
    slot, stop, taken = reassembly.slots[index], place + end - at, 0
    lapped = min(slot["low"] + WINDOW_BYTES, stop)  # From here on, the cells were in use.
    _clear(reassembly.states, index, slot["top"], lapped)
    lost = _clear(reassembly.states, index, max(lapped, slot["top"]), stop)
    _clear(reassembly.states, index, place, slot["low"])
    slot["top"] = max(slot["top"], stop)
    slot["low"] = max(min(slot["low"], place), slot["top"] - WINDOW_BYTES)
    for step in range(end - at):
        target = cell(index, place + step)
        if not byte(reassembly.states, target) & kept:
            store(reassembly.content, target, 1, byte(data, at + step))
            store(reassembly.states, target, 1, HELD)
            taken += 1
    slot["held"] += taken - lost
    reassembly.marks[NEXT_EXPIRY] = min(reassembly.marks[NEXT_EXPIRY], slot["time"] + MAX_WAIT)
    return taken, lost


@inline
def mark_done(reassembly: ReassemblyTable, index: int, start: int, stop: int) -> None:
    """For bytes that are all HELD."""
    for place in range(start, stop):
        store(reassembly.states, cell(index, place), 1, DONE)
    reassembly.slots[index]["held"] -= stop - start


@noinline
def copy_run(
    reassembly: ReassemblyTable, index: int, start: int, target: np.ndarray, at: int
) -> int:
    """Copy the held bytes from `start` up to the first gap, and return how many."""
    size = 0
    while byte_state(reassembly, index, start + size) == HELD:
        store(target, at + size, 1, byte(reassembly.content, cell(index, start + size)))
        size += 1
    return size
