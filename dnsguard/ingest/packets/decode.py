"""Decodes captured frames into query rows: the link layer, IP and UDP.

Checksums are never verified.
"""

from typing import Annotated

import numpy as np

from dnsguard.core.batch import ANSWER, CLAIMS_RESPONSE, GARBAGE
from dnsguard.core.times import NEVER, SECOND
from dnsguard.ingest.dns import is_response, read_query, read_response
from dnsguard.ingest.packets.encapsulation import ANY_IP, IN_IP, IN_UDP, OPAQUE, decapsulate
from dnsguard.ingest.packets.ip_fragments import (
    PACKET_AT,
    buffer_fragment,
    give_up_datagram,
    pop_reassembled,
)
from dnsguard.ingest.packets.protocols import (
    BARE_IP_LINK,
    BARE_IP_LINKS,
    COOKED_2_LINK,
    COOKED_LINK,
    ENCAPSULATING_PROTOCOLS,
    ETHERNET,
    ETHERNET_LINK,
    IPV4,
    IPV6,
    IPV6_FRAGMENT,
    LOOP_LINK,
    NULL_LINK,
    PPP,
    PPP_LINK,
    TCP,
    UDP,
    mapped_ipv4,
)
from dnsguard.ingest.packets.reassembly import (
    MAX_STREAMS,
    MAX_WAIT,
    NEXT_EXPIRY,
    REASSEMBLED,
    ReassemblyTable,
)
from dnsguard.ingest.packets.tcp import give_up_stream, read_segment
from dnsguard.ingest.sink import (
    Sink,
    begin_record,
    blank_row,
    copy_endpoints,
    keep_unread,
    swap_endpoints,
)
from dnsguard.ingest.stats import CUT_SHORT, MALFORMED, OTHER_TRAFFIC, RESPONSE, UNKNOWN_LINK_TYPE
from dnsguard.jit import Bytes, inline, kernel, noinline
from dnsguard.jit.primitives import big_endian_16, big_endian_32, byte, load, to_i64

# A frame's time, its bounds in the buffer, its link type, and the offset of the next record. For a
# record that cannot be read, `link` is the negated outcome, such as -MALFORMED.
FRAME = np.dtype([("time", "i8"), ("start", "i4"), ("end", "i4"), ("link", "i4"), ("next", "i4")])
Frames = Annotated[np.ndarray, FRAME]


@kernel
def read_frames(
    data: Bytes, frames: Frames, now: int, expiry_time: int, sink: Sink, reassembly: ReassemblyTable
) -> int:
    """Decode frames until they run out or the sink is full, and return how many were decoded.

    After the last frame, abandon the streams and datagrams that have timed out by `expiry_time`. An
    abandoned stream's bytes are charged at time `now`.
    """
    done = 0
    while begin_record(sink):
        if reassembly.counters[REASSEMBLED]:
            end, time = pop_reassembled(reassembly)
            source, start, link = reassembly.packet, PACKET_AT, BARE_IP_LINK
        elif (
            done < len(frames)
            and _expiry_clock_at(frames, done) <= reassembly.counters[NEXT_EXPIRY]
        ):
            frame, source, done = frames[done], data, done + 1
            start, end, link, time = (
                to_i64(frame["start"]),
                to_i64(frame["end"]),
                to_i64(frame["link"]),
                to_i64(frame["time"]),
            )
        else:
            is_last = done == len(frames)
            if is_last and expiry_time <= reassembly.counters[NEXT_EXPIRY]:
                break
            time = now if is_last else _expiry_clock_at(frames, done)
            _expire(time, expiry_time if is_last else time, sink, reassembly)
            continue
        outcome = _read_frame(source, start, end, link, time, sink, reassembly)
        sink.counts[outcome] += 1
    return done


@inline
def _expiry_clock_at(frames: np.ndarray, index: int) -> int:
    """Return the earlier of a frame's time and the next frame's time.

    A single timestamp from the future must not time out everything that awaits reassembly.
    """
    return int(min(frames[index]["time"], frames[min(index + 1, len(frames) - 1)]["time"]))


@noinline
def _expire(now: int, expiry_time: int, sink: Sink, reassembly: ReassemblyTable) -> None:
    """Abandon the streams and datagrams that were idle for over MAX_WAIT at `expiry_time`."""
    next_expiry = NEVER
    for index in range(len(reassembly.slots) - 1):
        slot = reassembly.slots[index]
        if not slot["held"] and not slot["is_waiting"]:
            continue
        if slot["time"] + MAX_WAIT >= expiry_time:
            next_expiry = min(next_expiry, max(slot["time"] + MAX_WAIT, now + SECOND, expiry_time))
        elif index < MAX_STREAMS:
            give_up_stream(slot, max(now, slot["time"]), sink)
        else:
            give_up_datagram(reassembly, index, sink)
            # The other slots expire after this datagram has been parsed.
            if reassembly.counters[REASSEMBLED]:
                return
    reassembly.counters[NEXT_EXPIRY] = next_expiry


@inline
def _read_frame(
    data: np.ndarray,
    at: int,
    end: int,
    link: int,
    time: int,
    sink: Sink,
    reassembly: ReassemblyTable,
) -> int:
    """Decode the frame in data[at:end] into the sink, and return its outcome."""
    if link == ETHERNET_LINK:
        layer = ETHERNET
    elif link in BARE_IP_LINKS:
        layer = ANY_IP
    elif link in (COOKED_LINK, COOKED_2_LINK):
        type_at, at = (at + 14, at + 16) if link == COOKED_LINK else (at, at + 20)
        layer = big_endian_16(data, type_at) if at < end else OPAQUE
    elif link in (NULL_LINK, LOOP_LINK):
        layer, at = ANY_IP, at + 4
    elif link == PPP_LINK:
        layer = PPP
    else:
        return UNKNOWN_LINK_TYPE if link >= 0 else -link

    # The packet on the wire ended at `stop`; the captured part ends at `end`.
    row, stop = blank_row(sink, time), end
    while at < end:
        if layer == ETHERNET:
            if at + 14 >= end:
                return CUT_SHORT
            layer, at = big_endian_16(data, at + 12), at + 14
        # `fragment` has IPv4's layout: the More Fragments flag, then the offset in 8-byte units.
        fragment = tag = 0
        if layer in (IPV4, IPV6):
            version = byte(data, at) >> 4
            if version != 4 and version != 6:
                return OTHER_TRAFFIC
            if at + (20 if version == 4 else 40) > end:
                return CUT_SHORT
            if version == 4:
                header, size = 4 * (byte(data, at) & 15), big_endian_16(data, at + 2)
                if header < 20:
                    return MALFORMED
                fragment, tag = big_endian_16(data, at + 6) & 0x3FFF, load(data, at + 4, 2)
                row["client_hi"] = row["server_hi"] = 0
                row["client_lo"] = mapped_ipv4(load(data, at + 12, 4))
                row["server_lo"] = mapped_ipv4(load(data, at + 16, 4))
                layer, stop = IN_IP + byte(data, at + 9), at + size
            else:
                header, size = 40, big_endian_16(data, at + 4)
                row["client_hi"], row["client_lo"] = _address(data, at + 8)
                row["server_hi"], row["server_lo"] = _address(data, at + 24)
                layer, stop = IN_IP + byte(data, at + 6), at + 40 + size
            stop = stop if size else end  # Segmentation offload leaves the length at 0.
            at, end = at + header, min(end, stop)
        elif layer == IN_IP + IPV6_FRAGMENT and at + 8 <= end:
            word, tag = big_endian_16(data, at + 2), big_endian_32(data, at + 4)
            layer, fragment, at = IN_IP + byte(data, at), word >> 3 | (word & 1) << 13, at + 8
        elif layer != IN_IP + UDP and layer != IN_IP + TCP:
            layer, at = decapsulate(data, at, end, layer)
            if layer == OPAQUE:
                return OTHER_TRAFFIC
            continue

        protocol = layer - IN_IP
        is_transport = protocol in (UDP, TCP)
        if fragment and at < stop and (is_transport or protocol in ENCAPSULATING_PROTOCOLS):
            offset, has_more, tag = 8 * (fragment & 0x1FFF), fragment > 0x1FFF, tag << 8 | protocol
            return buffer_fragment(
                data, at, end, stop, offset, has_more, tag, row, sink, reassembly
            )
        if not is_transport:
            continue
        header = 8 if protocol == UDP else 20
        if at + header > stop:
            return MALFORMED
        if at + 4 > end:
            return CUT_SHORT
        source, target = big_endian_16(data, at), big_endian_16(data, at + 2)
        is_reply = sink.dns_ports[source] != 0 and (
            not sink.dns_ports[target] or (protocol == UDP and is_response(data, at + 8, end))
        )
        if is_reply and sink.dns_ports[target]:
            row = _keep_claimed_response(sink, row, source, min(stop - at - 8, 0xFFFF))
        row["port"] = target if is_reply else source
        if is_reply:
            swap_endpoints(row)
        elif not sink.dns_ports[target]:
            if protocol == TCP:
                return OTHER_TRAFFIC
            layer, at = decapsulate(data, at + 8, end, IN_UDP + target)
            if layer == OPAQUE:
                return OTHER_TRAFFIC
            continue
        if protocol == TCP:
            return read_segment(data, at, end, stop, is_reply, sink, reassembly)
        # The UDP length is ignored: bytes beyond it still cross the network, so they count as
        # trailing bytes of the message.
        at, size, end = at + 8, min(stop - at - 8, 0xFFFF), min(end, at + 8 + 0xFFFF)
        if is_reply:
            return read_response(data, at, size, end, sink, row, ANSWER)
        return read_query(data, at, size, end, sink, row)
    return CUT_SHORT if end < stop or layer < IN_IP else OTHER_TRAFFIC


@noinline
def _keep_claimed_response(sink: Sink, row: np.void, port: int, size: int) -> np.void:
    """Keep a row that charges the sender, and return a new row for reading the response.

    Between two DNS ports only the response bit marks a response, and any sender can set it.
    """
    row["port"], row["flags"] = port, CLAIMS_RESPONSE
    keep_unread(sink, row, size, GARBAGE, RESPONSE)
    response = blank_row(sink, row["time"])
    copy_endpoints(row, response)
    return response


@inline
def _address(data: np.ndarray, at: int) -> tuple[int, int]:
    """Return the IPv6 address at `at` as two 64-bit words."""
    return load(data, at, 8), load(data, at + 8, 8)
