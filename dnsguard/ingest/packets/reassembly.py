"""The fixed-size table that reassembles TCP streams and fragmented IP datagrams.

Each slot is a circular buffer for one stream or datagram. Bytes stay in the buffer after they are
parsed, so that a retransmission is recognised by its content, and a segment with different content
is not mistaken for a duplicate.
"""

from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.core.times import NEVER, SECOND
from dnsguard.ingest.sink import copy_endpoints
from dnsguard.jit import Bytes, Ints, inline, noinline
from dnsguard.jit.hashing import avalanche
from dnsguard.jit.primitives import byte, fold, load, store
from dnsguard.jit.set_associative import set_start

MAX_STREAMS, MAX_DATAGRAMS = 1024, 256
WINDOW_BYTES = 2**14
MAX_WAIT = 30 * SECOND  # Linux waits this long for a missing fragment.
# The most reassembled datagrams that can wait to be parsed. Only nested fragmentation makes them
# accumulate.
MAX_REASSEMBLED = 8
JOINED_BYTES = 64 + WINDOW_BYTES

# The state of a buffered byte: not received, received but not yet parsed, or parsed.
EMPTY, HELD, DONE = range(3)
# Indexes into `ReassemblyTable.counters`: the time at which to look for timed-out slots next, and
# the number of reassembled datagrams that wait to be parsed.
NEXT_EXPIRY, REASSEMBLED = range(2)
_ONES = 0x01010101
# The table is set-associative. The slot after all the real ones holds the last lookup's key.
_WAYS, _KEY_SLOT = 8, MAX_STREAMS + MAX_DATAGRAMS

_SLOT = np.dtype(
    [
        (name, "i8")
        for name in (
            *("time", "client_hi", "client_lo", "server_hi", "server_lo", "port"),
            "tag",  # The rest of the key: a stream's ports, or a datagram's id and protocol.
            *("low", "top"),  # The buffer covers the offsets from low up to top.
            "held",  # The number of bytes in the state HELD.
            # TCP only: the sequence number of offset 0, whether a SYN gave that number, the offsets
            # of the last message found, and whether the server is the sender.
            *("origin", "has_origin", "message_start", "message_end", "is_reply"),
            # TCP only: the offset at which the last search for messages ended, the offset at which
            # the next search resumes, and the offset that the data must reach before a search can
            # succeed.
            *("run_end", "resume", "wake"),
            "credit",  # TCP only: how many more bytes may be searched for messages.
            # Datagrams only: the furthest end of any fragment, the total size (0 until the last
            # fragment arrives), whether any fragment is pending, and whether any pending fragment
            # is more than a duplicate.
            *("seen_size", "size", "is_waiting", "has_new_data"),
        )
    ]
)


class ReassemblyTable(NamedTuple):
    slots: Annotated[np.ndarray, _SLOT]  # Streams, then datagrams, then the lookup key.
    content: Bytes  # Every slot's circular buffer, end to end.
    states: Bytes  # EMPTY, HELD or DONE for each byte of `content`.
    joined: Bytes  # A stack of reassembled datagrams that wait to be parsed.
    packet: Bytes  # The reassembled datagram that is being parsed.
    run: Bytes  # Scratch space for a contiguous copy of part of a stream.
    counters: Ints

    @staticmethod
    def empty() -> "ReassemblyTable":
        sizes = (
            *[_KEY_SLOT * WINDOW_BYTES] * 2,
            MAX_REASSEMBLED * JOINED_BYTES,
            JOINED_BYTES,
            WINDOW_BYTES,
        )
        content, states, joined, packet, run = (np.empty(size, np.uint8) for size in sizes)
        slots, counters = np.zeros(_KEY_SLOT + 1, _SLOT), np.array([NEVER, 0])
        return ReassemblyTable(slots, content, states, joined, packet, run, counters)


@noinline
def find_slot(
    slots: np.ndarray, first: int, count: int, row: np.void, tag: int
) -> tuple[int, bool]:
    """Look up the row's addresses and `tag` among `count` slots from `first`.

    Return the matching slot's index and True, or else the index of the slot to evict and False. The
    least recently used slot is evicted, but one with unparsed bytes counts as MAX_WAIT newer.
    """
    key = slots[_KEY_SLOT]
    copy_endpoints(row, key)
    key["time"], key["tag"] = row["time"], tag
    mixed = fold(avalanche(row["client_lo"] ^ tag), row["server_lo"] | 1)
    first += set_start(mixed >> 8, count, _WAYS)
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
        priority = slot["time"] + (MAX_WAIT if slot["held"] else 0)
        if priority < lowest:
            chosen, lowest = index, priority
    return chosen, False


@inline
def take_slot(reassembly: ReassemblyTable, index: int) -> None:
    """Reset a slot, and assign it to the key that `find_slot` last looked up."""
    reassembly.slots[index] = reassembly.slots[_KEY_SLOT]


@inline
def empty_slot(slot: np.void) -> None:
    """Discard a slot's buffered bytes, and keep its key."""
    slot["low"], slot["held"] = slot["top"], 0


@inline
def cell(index: int, offset: int) -> int:
    """Return the index into `content` and `states` of the byte at `offset` in slot `index`."""
    return index * WINDOW_BYTES + (offset & WINDOW_BYTES - 1)


@inline
def byte_state(reassembly: ReassemblyTable, index: int, offset: int) -> int:
    """Return the state of the byte at `offset` in a slot: EMPTY if it is outside the buffer."""
    slot = reassembly.slots[index]
    return (
        byte(reassembly.states, cell(index, offset))
        if slot["low"] <= offset < slot["top"]
        else EMPTY
    )


@noinline
def differs(
    reassembly: ReassemblyTable,
    index: int,
    offset: int,
    data: np.ndarray,
    at: int,
    end: int,
    state_mask: int,
) -> bool:
    """Return whether data[at:end], at `offset`, conflicts with a byte in a `state_mask` state."""
    for step in range(min(end - at, reassembly.slots[index]["top"] - offset)):
        is_different = byte(reassembly.content, cell(index, offset + step)) != byte(data, at + step)
        if is_different and byte_state(reassembly, index, offset + step) & state_mask:
            return True
    return False


@noinline
def _clear(states: np.ndarray, index: int, start: int, stop: int) -> int:
    """Mark a range of a slot's bytes EMPTY, and return how many of them were HELD.

    The range is cleared four bytes at a time, because a gap in a stream may be wide.
    """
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
    offset: int,
    data: np.ndarray,
    at: int,
    end: int,
    keep_mask: int,
) -> tuple[int, int]:
    """Buffer data[at:end] at `offset`, without overwriting bytes whose state is in `keep_mask`.

    Return how many bytes were stored, and how many unparsed bytes were dropped as the circular
    buffer moved forward.
    """
    slot, stop, stored = reassembly.slots[index], offset + end - at, 0
    # From this offset on, the buffer wraps onto bytes that were in use.
    wrap_at = min(slot["low"] + WINDOW_BYTES, stop)
    _clear(reassembly.states, index, slot["top"], wrap_at)
    lost = _clear(reassembly.states, index, max(wrap_at, slot["top"]), stop)
    _clear(reassembly.states, index, offset, slot["low"])
    slot["top"] = max(slot["top"], stop)
    slot["low"] = max(min(slot["low"], offset), slot["top"] - WINDOW_BYTES)
    for step in range(end - at):
        target = cell(index, offset + step)
        if not byte(reassembly.states, target) & keep_mask:
            store(reassembly.content, target, 1, byte(data, at + step))
            store(reassembly.states, target, 1, HELD)
            stored += 1
    slot["held"] += stored - lost
    reassembly.counters[NEXT_EXPIRY] = min(
        reassembly.counters[NEXT_EXPIRY], slot["time"] + MAX_WAIT
    )
    return stored, lost


@inline
def mark_done(reassembly: ReassemblyTable, index: int, start: int, stop: int) -> None:
    """Mark a range of a slot's bytes as parsed. Every byte in the range must be HELD."""
    for offset in range(start, stop):
        store(reassembly.states, cell(index, offset), 1, DONE)
    reassembly.slots[index]["held"] -= stop - start


@noinline
def copy_run(
    reassembly: ReassemblyTable, index: int, start: int, target: np.ndarray, at: int
) -> int:
    """Copy a slot's consecutive HELD bytes from `start` to target[at:], and return how many."""
    size = 0
    while byte_state(reassembly, index, start + size) == HELD:
        store(target, at + size, 1, byte(reassembly.content, cell(index, start + size)))
        size += 1
    return size
