"""Strips encapsulation headers: VLAN tags, MPLS, PPP, and mirror and overlay protocols.

A layer is identified by an EtherType or by one of the constants below. Every level of nesting
consumes bytes, so decapsulation ends with the packet. There is no depth limit, because the attacker
could hide a query below one.
"""

import numpy as np

from dnsguard.ingest.packets.protocols import (
    AUTHENTICATION,
    ERSPAN_2,
    ERSPAN_3,
    ETHERNET,
    GENEVE,
    GRE,
    GTP_U,
    IP_IN_IP,
    IPV4,
    IPV6,
    IPV6_OPTIONS,
    MPLS,
    PPP,
    PPPOE,
    VLAN_TAGS,
    VXLAN,
)
from dnsguard.jit import inline, noinline
from dnsguard.jit.primitives import big_endian_16, byte

ANY_IP = IPV4  # The version is read from the IP header itself.
# A layer is IN_IP plus an IP protocol number, or IN_UDP plus a UDP port.
IN_IP, IN_UDP = 1 << 16, 2 << 16
OPAQUE = -1  # The layer cannot be decoded.
# This many bytes of a header are read without a bounds check. Any DNS query is longer.
_MIN_BYTES = 12


@noinline
def decapsulate(data: np.ndarray, at: int, end: int, layer: int) -> tuple[int, int]:
    """Skip the header of `layer` at `at`; return the inner layer (or OPAQUE) and its offset."""
    if at + _MIN_BYTES > end:
        return OPAQUE, at
    first, protocol, port = byte(data, at), layer - IN_IP, layer - IN_UDP
    if layer in VLAN_TAGS:
        return big_endian_16(data, at + 2), at + 4
    if layer in MPLS:
        if not byte(data, at + 2) & 1:
            return layer, at + 4
        # MPLS labels do not name their payload's protocol (RFC 4385).
        version = byte(data, at + 4) >> 4
        if version == 4 or version == 6:
            return ANY_IP, at + 4
        # The payload is Ethernet. A leading zero nibble means a control word, unless a known
        # EtherType lies where it would be without a control word.
        inner = big_endian_16(data, at + 16) if at + 18 <= end else 0
        has_no_control_word = version != 0 or inner in (IPV4, IPV6) or inner in VLAN_TAGS
        return ETHERNET, at + (4 if has_no_control_word else 8)
    if layer == PPPOE:
        return PPP, at + 6
    if layer == PPP:
        at += 2 * (big_endian_16(data, at) == 0xFF03)
        at += byte(data, at) == 0  # The protocol field may be compressed to its second byte.
        return ANY_IP if byte(data, at) in (0x21, 0x57) else OPAQUE, at + 1
    if layer == ERSPAN_2:
        return ETHERNET, at + 8
    if layer == ERSPAN_3:
        flags = big_endian_16(data, at + 10)
        return ANY_IP if flags >> 10 & 31 == 2 else ETHERNET, at + 12 + 8 * (flags & 1)
    if 0 <= layer <= 1500:  # The value is an 802.3 length, so an LLC header follows.
        return big_endian_16(data, at + 6) if first == 0xAA else OPAQUE, at + 8
    if protocol in IP_IN_IP:
        return ANY_IP, at
    if protocol in IPV6_OPTIONS:
        return IN_IP + first, at + 8 + 8 * byte(data, at + 1)
    if protocol == AUTHENTICATION:
        return IN_IP + first, at + 8 + 4 * byte(data, at + 1)
    if protocol == GRE:
        return _unwrap_gre(data, at)
    if port in VXLAN:
        return ETHERNET, at + 8
    if port == GENEVE:
        return big_endian_16(data, at + 2), at + 8 + 4 * (first & 63)
    if port == GTP_U and first >> 4 == 3 and byte(data, at + 1) == 0xFF:
        at += 12 if first & 7 else 8
        # The last byte of each GTP-U header gives the type of the next extension, or 0.
        while first & 4 and at < end and byte(data, at - 1):
            at += 4 * max(byte(data, at), 1)
        return ANY_IP, at
    return OPAQUE, at


@inline
def _unwrap_gre(data: np.ndarray, at: int) -> tuple[int, int]:
    """Return the layer inside a GRE header (RFC 2890; RFC 2637 for PPTP), and its offset."""
    flags, inner = big_endian_16(data, at), big_endian_16(data, at + 2)
    has_sequence, has_acknowledgement = flags >> 12 & 1, flags & 0x87 == 0x81
    words = 1 + (flags >> 15) + (flags >> 13 & 1) + has_sequence + has_acknowledgement
    is_erspan_1 = inner == ERSPAN_2 and not has_sequence  # ERSPAN type I has no header.
    return ETHERNET if is_erspan_1 else inner, at + 4 * words
