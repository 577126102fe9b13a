"""Reassembles DNS messages from TCP segments (RFC 7766).

Segments may arrive in any order, with or without the handshake. Every byte that a client sends is
either parsed as part of a message or charged to the client as unread.
"""

import numpy as np

from dnsguard.core.batch import ANSWER, SEQUENCED, UNREAD
from dnsguard.core.names import MAX_NAME
from dnsguard.ingest.dns import HEADER_BYTES, read_query, read_response
from dnsguard.ingest.packets.reassembly import (
    DONE,
    HELD,
    MAX_STREAMS,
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
from dnsguard.ingest.sink import ROWS, Sink, blank_row, copy_endpoints, keep_unread
from dnsguard.ingest.stats import (
    COUNTED_SEPARATELY,
    CUT_SHORT,
    DUPLICATE,
    LOST,
    MALFORMED,
    RESPONSE,
    TCP_OVERHEAD,
)
from dnsguard.jit import inline, noinline
from dnsguard.jit.primitives import big_endian_16, big_endian_32, byte

MAX_MESSAGE = WINDOW_BYTES // 2  # The excess of a longer message is charged as unread.
# A stream is abandoned if it is so far out of order that each byte is searched more than SEARCHES
# times on average. Each stored chunk adds _SEARCH_BONUS bytes to that budget.
SEARCHES, _SEARCH_BONUS = 8, 256
_RESPONSE_HEAD = HEADER_BYTES + MAX_NAME + 5  # Only a response's header and question are parsed.
_CHUNK_BYTES = WINDOW_BYTES // 4  # A large segment is buffered in chunks of this size.
_SYN = 2


@noinline
def charge_stream(stream: np.void, size: int, time: int, sink: Sink) -> None:
    """Charge `size` unread bytes to a stream's client, unless the server sent them."""
    if size > 0 and not stream["is_reply"]:
        row = blank_row(sink, time)
        copy_endpoints(stream, row)
        keep_unread(sink, row, size, UNREAD, COUNTED_SEPARATELY)


@noinline
def read_segment(
    data: np.ndarray,
    at: int,
    end: int,
    stop: int,
    is_reply: bool,
    sink: Sink,
    reassembly: ReassemblyTable,
) -> int:
    """Buffer a TCP segment, parse the DNS messages that it completes, and return its outcome.

    The segment is data[at:stop], captured as far as `end`. The sink's next row must already hold
    the segment's addresses and time.
    """
    row = sink.rows[sink.filled[ROWS]]
    if at + 20 > end or byte(data, at + 12) < 0x50:
        outcome = CUT_SHORT if at + 20 > end else MALFORMED
        return RESPONSE if is_reply else keep_unread(sink, row, stop - at - 20, UNREAD, outcome)
    ports, time, is_syn = big_endian_32(data, at), row["time"], byte(data, at + 13) & _SYN != 0
    sequence, at = big_endian_32(data, at + 4) + is_syn, at + 4 * (byte(data, at + 12) >> 4)
    # No IP length field can claim more, and the cap ensures that the sink has room.
    end = max(at, min(end, at + 0xFFFF))
    if stop <= at and not is_syn:
        return TCP_OVERHEAD

    index, is_known = find_slot(reassembly.slots, 0, MAX_STREAMS, row, ports)
    stream = reassembly.slots[index]
    # Evicting a client's unparsed bytes, as a flood of connections does, counts as a loss.
    sink.counts[LOST] += not is_known and stream["held"] > 0 and not stream["is_reply"]
    ahead = (sequence - stream["origin"] - stream["top"] + 2**31) % 2**32 - 2**31
    offset = stream["top"] + ahead
    if (
        not is_known
        or abs(ahead) > WINDOW_BYTES
        or (is_syn and offset != 0)
        # The server may accept either version of conflicting bytes, so both are charged.
        or differs(reassembly, index, offset, data, at, end, HELD | DONE)
    ):
        charge_stream(stream, stream["held"], time, sink)
        take_slot(reassembly, index)
        stream["origin"], stream["is_reply"], offset = sequence, is_reply, 0
    stream["time"] = time
    stream["has_origin"] |= is_syn

    new_bytes = unread = messages = 0
    for first in range(at, end, _CHUNK_BYTES):
        last, start = min(first + _CHUNK_BYTES, end), offset + first - at
        stored, lost = put(reassembly, index, start, data, first, last, HELD | DONE)
        new_bytes, unread = new_bytes + stored, unread + lost
        if stored:
            is_cut = last == end and end < stop
            messages += _read_runs(reassembly, index, start, start + last - first, is_cut, sink)
    unread += max(offset + stop - at - max(offset + end - at, stream["message_end"]), 0)
    charge_stream(stream, unread, time, sink)
    if stream["credit"] < 0:
        give_up_stream(stream, time, sink)
    if messages:
        return COUNTED_SEPARATELY
    if end < stop:
        return RESPONSE if is_reply else CUT_SHORT
    return DUPLICATE if end > at and not new_bytes and not is_reply else TCP_OVERHEAD


@inline
def _looks_like_a_message(run: np.ndarray, at: int, is_reply: int) -> bool:
    """Return whether a length prefix and a plausible DNS header start at `at`."""
    if byte(run, at + 4) & 0xF8 != 0x80 * is_reply or big_endian_16(run, at) < HEADER_BYTES + 5:
        return False
    questions, answers = big_endian_16(run, at + 6), big_endian_16(run, at + 8)
    authorities, additionals = big_endian_16(run, at + 10), big_endian_16(run, at + 12)
    if is_reply:
        return questions == 1 and max(answers, authorities, additionals) < 256
    is_plain_query = answers == 0 and byte(run, at + 5) & 0x4F == 0
    return is_plain_query and 1 <= questions <= 8 and authorities <= 1 and additionals <= 2


@inline
def _read_runs(
    reassembly: ReassemblyTable, index: int, start: int, stop: int, is_cut: bool, sink: Sink
) -> int:
    """Parse the DNS messages in the runs of HELD bytes that touch start:stop; return how many.

    An incomplete message waits for more data, unless the capture truncated the segment (`is_cut`).
    """
    stream, run, messages = reassembly.slots[index], reassembly.run, 0
    stream["credit"] += SEARCHES * (stop - start) + _SEARCH_BONUS
    if start != stream["run_end"]:
        while byte_state(reassembly, index, start - 1) == HELD:
            start -= 1
    elif stop == stream["top"] and stop < stream["wake"] and not is_cut:
        stream["run_end"] = stop
        return 0
    else:
        start = max(stream["resume"], stream["low"])
    while start < stop:
        size, at, end = copy_run(reassembly, index, start, run, 0), 0, 0
        while at < size:
            offset = start + at
            if stream["message_start"] <= offset < stream["message_end"]:
                at = min(stream["message_end"] - start, size)
                mark_done(reassembly, index, offset, start + at)
                continue
            if at + 2 + HEADER_BYTES > size:
                break
            length = big_endian_16(run, at)
            is_boundary = byte_state(reassembly, index, offset - 1) == DONE or (
                offset == 0 and stream["has_origin"] != 0
            )
            if length < HEADER_BYTES or not (
                is_boundary or _looks_like_a_message(run, at, stream["is_reply"])
            ):
                at += 1
                continue
            end = at + 2 + min(length, _RESPONSE_HEAD if stream["is_reply"] else MAX_MESSAGE)
            if end > size and not is_cut:
                break
            row, end = blank_row(sink, stream["time"]), min(end, size)
            copy_endpoints(stream, row)
            row["flags"] = SEQUENCED
            if stream["is_reply"]:
                outcome = read_response(run, at + 2, length, end, sink, row, ANSWER)
            else:
                outcome = read_query(run, at + 2, length, end, sink, row)
            sink.counts[outcome] += 1
            stream["message_start"], stream["message_end"] = offset, offset + 2 + length
            messages += 1
        stream["run_end"], stream["resume"], stream["wake"] = start + size, start + at, start + end
        stream["credit"] -= size
        start += size + 1
    return messages


@inline
def give_up_stream(stream: np.void, time: int, sink: Sink) -> None:
    """Charge a stream's unparsed bytes to its client as unread, and discard them."""
    charge_stream(stream, stream["held"], time, sink)
    empty_slot(stream)
    stream["wake"], stream["credit"] = stream["top"], 0
