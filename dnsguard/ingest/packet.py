"""A captured frame to a row: the link layer, IP and UDP. Checksums are never verified."""

import numpy as np

from dnsguard.ingest.message import keep_unread, read_message
from dnsguard.ingest.sink import (
    CUT_SHORT,
    DNS_OVER_TCP,
    LATER_FRAGMENT,
    MALFORMED,
    OTHER_TRAFFIC,
    RESPONSE,
    UNKNOWN_LINK_TYPE,
    Sink,
    blank_row,
)
from dnsguard.kernels import helper
from dnsguard.kernels.primitives import big_endian_16, byte, load
from dnsguard.records import IPV4_MAPPED, UNREAD

ETHERNET, BARE_IP = 1, 101
_NULL, _LOOP, _BARE_IPV4, _BARE_IPV6, _COOKED, _COOKED_2 = 0, 108, 228, 229, 113, 276
LINK_TYPES = (_NULL, ETHERNET, BARE_IP, _LOOP, _COOKED, _BARE_IPV4, _BARE_IPV6, _COOKED_2)

IPV4, IPV6 = 0x0800, 0x86DD
VLAN_TAGS = (0x8100, 0x88A8, 0x9100)
TCP, UDP = 6, 17
_FRAGMENT = 44
IPV6_EXTENSIONS = (0, 43, _FRAGMENT, 60)


@helper
def read_frame(data: np.ndarray, at: int, end: int, link: int, time: int, sink: Sink) -> int:
    """Read the frame in data[at:end], and return its outcome."""
    if link == ETHERNET:
        type_at, at = at + 12, at + 14
    elif link == _COOKED:
        type_at, at = at + 14, at + 16
    elif link == _COOKED_2:
        type_at, at = at, at + 20
    elif link in (_NULL, _LOOP):
        type_at, at = -1, at + 4
    elif link in (BARE_IP, _BARE_IPV4, _BARE_IPV6):
        type_at = -1
    else:
        return UNKNOWN_LINK_TYPE
    if at >= end:
        return CUT_SHORT
    if type_at >= 0:
        ether_type = big_endian_16(data, type_at)
        while ether_type != IPV4 and ether_type in VLAN_TAGS and at + 4 < end:
            ether_type, at = big_endian_16(data, at + 2), at + 4
        if ether_type != IPV4 and ether_type != IPV6:
            return OTHER_TRAFFIC
    return _read_ip(data, at, end, time, sink)


@helper
def _read_ip(data: np.ndarray, at: int, end: int, time: int, sink: Sink) -> int:
    version, row = byte(data, at) >> 4, blank_row(sink, time)
    if version != 4 and version != 6:
        return OTHER_TRAFFIC
    if at + (20 if version == 4 else 40) > end:
        return CUT_SHORT
    if version == 4:
        header, size = 4 * (byte(data, at) & 15), big_endian_16(data, at + 2)
        if header < 20:
            return MALFORMED
        stop = at + size if size else end  # Segmentation offload leaves the length at 0.
        protocol, fragment = byte(data, at + 9), big_endian_16(data, at + 6)
        is_later, has_more = fragment & 0x1FFF != 0, fragment & 0x2000 != 0
        row["client_head"] = row["server_head"] = 0
        row["client_tail"] = mapped_ipv4(load(data, at + 12, 4))
        row["server_tail"] = mapped_ipv4(load(data, at + 16, 4))
        at += header
    else:
        stop, protocol = at + 40 + big_endian_16(data, at + 4), byte(data, at + 6)
        row["client_head"], row["client_tail"] = load(data, at + 8, 8), load(data, at + 16, 8)
        row["server_head"], row["server_tail"] = load(data, at + 24, 8), load(data, at + 32, 8)
        at, is_later, has_more = at + 40, False, False
        while protocol in IPV6_EXTENSIONS and at + 8 <= end and not is_later:
            size = 8 + 8 * byte(data, at + 1)
            if protocol == _FRAGMENT:
                fragment = big_endian_16(data, at + 2)
                size, is_later, has_more = 8, fragment >= 8, fragment & 1 != 0
            protocol, at = byte(data, at), at + size
    if protocol != UDP and protocol != TCP:
        return OTHER_TRAFFIC
    if is_later:
        return LATER_FRAGMENT
    end, transport_header = min(end, stop), 8 if protocol == UDP else 20
    if at + transport_header > end:
        return MALFORMED if at + transport_header > stop else CUT_SHORT

    row["port"] = big_endian_16(data, at)
    if not sink.dns_ports[big_endian_16(data, at + 2)]:
        return RESPONSE if sink.dns_ports[row["port"]] else OTHER_TRAFFIC
    if protocol == TCP:
        size = stop - at - 4 * (byte(data, at + 12) >> 4)
        return keep_unread(sink, row, size, UNREAD, DNS_OVER_TCP) if size > 0 else DNS_OVER_TCP
    # Only a first fragment may claim more than its packet holds; and bytes past a shorter UDP
    # length still travel, so they count as trailing the message.
    size = max(stop - at, big_endian_16(data, at + 4) if has_more else 0) - 8
    return read_message(data, at + 8, min(size, 0xFFFF), min(end, at + 8 + 0xFFFF), sink, row)


@helper
def mapped_ipv4(address: int) -> int:
    """The second word of an IPv4 address, from its four bytes as loaded."""
    return ((address ^ 2**31) - 2**31) << 32 | IPV4_MAPPED  # Signed, as words are.
