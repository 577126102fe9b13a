"""Reassembles IP fragments (RFC 791, RFC 8200) into datagrams, which are then parsed as packets.

A datagram that cannot be completed is parsed as a truncated packet: its question is used if the
question is complete, and its sender is charged for the full length that the datagram claims.
"""

import numpy as np

from dnsguard.ingest.packets.protocols import UDP
from dnsguard.ingest.packets.reassembly import (
    DONE,
    EMPTY,
    HELD,
    JOINED_BYTES,
    MAX_DATAGRAMS,
    MAX_REASSEMBLED,
    MAX_STREAMS,
    REASSEMBLED,
    WINDOW_BYTES,
    ReassemblyTable,
    byte_state,
    copy_run,
    differs,
    empty_slot,
    find_slot,
    mark_done,
    put,
    take_slot,
)
from dnsguard.ingest.sink import Sink
from dnsguard.ingest.stats import COUNTED_SEPARATELY, FRAGMENT, LOST, TOO_LONG
from dnsguard.jit import inline, noinline
from dnsguard.jit.primitives import big_endian_16, copy_bytes, load, store

# A reassembled datagram is stored as its time, its size, an IPv6 header (also for IPv4 fragments),
# and its payload.
PACKET_AT = 16
_PAYLOAD_AT = PACKET_AT + 40


@noinline
def buffer_fragment(
    data: np.ndarray,
    at: int,
    end: int,
    stop: int,
    offset: int,
    has_more: bool,
    tag: int,
    row: np.void,
    sink: Sink,
    reassembly: ReassemblyTable,
) -> int:
    """Buffer the fragment data[at:stop], captured as far as `end`, and return its outcome.

    A datagram that the fragment completes is queued for parsing. `tag` is the datagram's id,
    shifted left by 8 bits, with the IP protocol in the low byte.
    """
    index, is_known = find_slot(reassembly.slots, MAX_STREAMS, MAX_DATAGRAMS, row, tag)
    datagram, end = reassembly.slots[index], max(at, min(end, at + WINDOW_BYTES - offset))
    # Evicting an unfinished datagram, as a flood of fragments does, counts as a loss.
    sink.counts[LOST] += not is_known and datagram["has_new_data"] != 0
    if not is_known or differs(reassembly, index, offset, data, at, end, HELD):
        give_up_datagram(reassembly, index, sink)
        take_slot(reassembly, index)
    # A port mirror may repeat a fragment after its datagram was parsed. The duplicate is buffered
    # like any fragment, but is not parsed again unless new data joins it.
    datagram["has_new_data"] |= byte_state(reassembly, index, offset) == EMPTY or differs(
        reassembly, index, offset, data, at, end, DONE
    )
    datagram["time"] = row["time"]
    put(reassembly, index, offset if end > at else 0, data, at, end, HELD)
    datagram["seen_size"] = max(datagram["seen_size"], offset + stop - at)
    if not has_more:
        datagram["size"] = offset + stop - at
    # The first fragment to arrive is counted later, under the outcome of the whole datagram.
    outcome = FRAGMENT if datagram["is_waiting"] else COUNTED_SEPARATELY
    datagram["is_waiting"] = True
    if 0 < min(datagram["size"], WINDOW_BYTES) <= datagram["held"]:
        _queue_for_parsing(reassembly, index, sink)
    return outcome


@inline
def give_up_datagram(reassembly: ReassemblyTable, index: int, sink: Sink) -> None:
    """Stop waiting for a datagram's fragments. Queue it as truncated if it has new data."""
    datagram = reassembly.slots[index]
    if datagram["has_new_data"]:
        _queue_for_parsing(reassembly, index, sink)
    elif datagram["is_waiting"]:
        sink.counts[FRAGMENT] += 1
    datagram["is_waiting"] = datagram["size"] = datagram["seen_size"] = 0
    empty_slot(datagram)


@noinline
def _queue_for_parsing(reassembly: ReassemblyTable, index: int, sink: Sink) -> None:
    """Queue a datagram's bytes up to its first gap for parsing, and discard the rest."""
    datagram, out, at = (
        reassembly.slots[index],
        reassembly.joined,
        reassembly.counters[REASSEMBLED] * JOINED_BYTES,
    )
    is_full = reassembly.counters[REASSEMBLED] == MAX_REASSEMBLED
    size = 0 if is_full else copy_run(reassembly, index, 0, out, at + _PAYLOAD_AT)
    if size:
        claimed, protocol = datagram["seen_size"], datagram["tag"] & 0xFF
        if protocol == UDP and size >= 8:
            claimed = max(claimed, big_endian_16(out, at + _PAYLOAD_AT + 4))
        claimed = min(claimed, 0xFFFF)
        store(out, at, 8, datagram["time"])
        store(out, at + 8, 8, _PAYLOAD_AT + size)
        store(out, at + PACKET_AT, 4, 0x60)
        store(out, at + PACKET_AT + 4, 4, claimed >> 8 | (claimed & 0xFF) << 8 | protocol << 16)
        store(out, at + PACKET_AT + 8, 8, datagram["client_hi"])
        store(out, at + PACKET_AT + 16, 8, datagram["client_lo"])
        store(out, at + PACKET_AT + 24, 8, datagram["server_hi"])
        store(out, at + PACKET_AT + 32, 8, datagram["server_lo"])
        reassembly.counters[REASSEMBLED] += 1
        mark_done(reassembly, index, 0, size)
    else:  # Either the stack is full, or the first fragment is missing.
        # Without its first fragment a datagram has no port, and no host would accept it.
        sink.counts[TOO_LONG if is_full else FRAGMENT] += 1
    if datagram["held"]:
        empty_slot(datagram)
    datagram["is_waiting"] = datagram["has_new_data"] = datagram["size"] = datagram["seen_size"] = 0


@inline
def pop_reassembled(reassembly: ReassemblyTable) -> tuple[int, int]:
    """Pop a reassembled datagram into `reassembly.packet`; return its end offset and its time.

    The IP header starts at PACKET_AT.
    """
    reassembly.counters[REASSEMBLED] -= 1
    at = reassembly.counters[REASSEMBLED] * JOINED_BYTES
    end = load(reassembly.joined, at + 8, 8)
    copy_bytes(reassembly.joined, at, end, reassembly.packet, 0)
    return end, load(reassembly.joined, at, 8)
