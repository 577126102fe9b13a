"""The headers that only wrap another: tags, labels, PPP, and the tunnels of mirrors and overlays.

A layer is an EtherType or one of the numbers below. Each header takes some bytes, so unwrapping
ends with the packet and needs no limit of its own, behind which a query could hide.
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

ANY_IP = IPV4  # The packet's own first byte tells the version.
IN_IP, IN_UDP = 1 << 16, 2 << 16  # To be added to a protocol, and to a port.
OPAQUE = -1
_LONGEST_PEEK = 12  # No header is read further than this, and a query is longer.


@noinline
def decapsulate(data: np.ndarray, at: int, end: int, layer: int) -> tuple[int, int]:
    """The layer inside this one, and where it starts."""
    if at + _LONGEST_PEEK > end:
        return OPAQUE, at
    first, protocol, port = byte(data, at), layer - IN_IP, layer - IN_UDP
    if layer in VLAN_TAGS:
        return big_endian_16(data, at + 2), at + 4
    if layer in MPLS:
        if not byte(data, at + 2) & 1:
            return layer, at + 4
        version = byte(data, at + 4) >> 4  # Labels do not say what they carry (RFC 4385).
        if version == 4 or version == 6:
            return ANY_IP, at + 4
        # Ethernet, after a control word of zeros unless its own header fits without one.
        inner = big_endian_16(data, at + 16) if at + 18 <= end else 0
        is_bare = version != 0 or inner in (IPV4, IPV6) or inner in VLAN_TAGS
        return ETHERNET, at + (4 if is_bare else 8)
    if layer == PPPOE:
        return PPP, at + 6
    if layer == PPP:
        at += 2 * (big_endian_16(data, at) == 0xFF03)
        at += byte(data, at) == 0  # The protocol may be cut to its second byte.
        return ANY_IP if byte(data, at) in (0x21, 0x57) else OPAQUE, at + 1
    if layer == ERSPAN_2:
        return ETHERNET, at + 8
    if layer == ERSPAN_3:
        flags = big_endian_16(data, at + 10)
        return ANY_IP if flags >> 10 & 31 == 2 else ETHERNET, at + 12 + 8 * (flags & 1)
    if 0 <= layer <= 1500:  # An 802.3 length, so LLC follows.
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
        while first & 4 and at < end and byte(data, at - 1):  # Each extension names the next.
            at += 4 * max(byte(data, at), 1)
        return ANY_IP, at
    return OPAQUE, at


@inline
def _unwrap_gre(data: np.ndarray, at: int) -> tuple[int, int]:
    """RFC 2890, and PPTP's form of it in RFC 2637."""
    flags, inner = big_endian_16(data, at), big_endian_16(data, at + 2)
    has_sequence, has_acknowledgement = flags >> 12 & 1, flags & 0x87 == 0x81
    words = 1 + (flags >> 15) + (flags >> 13 & 1) + has_sequence + has_acknowledgement
    is_erspan_1 = inner == ERSPAN_2 and not has_sequence  # It has no header.
    return ETHERNET if is_erspan_1 else inner, at + 4 * words
