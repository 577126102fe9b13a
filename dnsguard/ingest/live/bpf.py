"""Builds the classic BPF filter that keeps DNS packets and any packets that may contain DNS."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any

from dnsguard.ingest.packets.protocols import (
    ENCAPSULATING_PROTOCOLS,
    ENCAPSULATION_PORTS,
    IPV4,
    IPV6,
    MPLS,
    PPPOE,
    TCP,
    UDP,
    VLAN_TAGS,
)

ETHERNET_HARDWARE, LOOPBACK_HARDWARE = 1, 772  # ARPHRD_ETHER, ARPHRD_LOOPBACK.
_OUTGOING = 4

# From linux/filter.h. A is the accumulator; X holds the offset of the current header.
_LOAD_WORD, _LOAD_HALF, _LOAD_HALF_AT_X, _LOAD_BYTE_AT_X, _SET_X = 0x20, 0x28, 0x48, 0x50, 0x01
_AND, _SHIFT_LEFT, _ADD_X, _A_TO_X, _SET = 0x54, 0x64, 0x0C, 0x07, 0x00
_IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x15, 0x45, 0x06
_PROTOCOL, _PACKET_TYPE, _HARDWARE_TYPE = (-0x1000 + offset for offset in (0, 4, 28))
_NETWORK_HEADER = -0x100000

# A line of assembly is either a label or a tuple: the opcode, its constant, and optionally the
# labels to jump to if true and if false. An empty label means the next instruction.
_Line = str | tuple[int, int] | tuple[int, int, str] | tuple[int, int, str, str]


def _if_in(values: Iterable[int], then: str, otherwise: str = "") -> list[_Line]:
    """Return instructions that jump to `then` if A is among `values`, else to `otherwise`."""
    *most, last = values
    return [*((_IF_EQUAL, value, then) for value in most), (_IF_EQUAL, last, then, otherwise)]


def _program(ports: Sequence[int]) -> list[_Line]:
    """Return the filter as assembly lines, with labels for jump targets."""
    is_ip: list[_Line] = [(_IF_EQUAL, IPV4, "ipv4"), (_IF_EQUAL, IPV6, "ipv6")]
    lines: list[_Line] = [
        (_LOAD_WORD, _HARDWARE_TYPE),
        (_IF_EQUAL, ETHERNET_HARDWARE, "tags 0"),
        (_IF_EQUAL, LOOPBACK_HARDWARE, "loopback"),
        (_SET_X, _NETWORK_HEADER),
        (_LOAD_WORD, _PROTOCOL),
        *is_ip,
        (_RETURN, 0),
        # Loopback shows each packet twice, so its outgoing copy is dropped. On other interfaces an
        # outgoing packet appears only once.
        "loopback",
        (_LOAD_WORD, _PACKET_TYPE),
        (_IF_EQUAL, _OUTGOING, "drop"),
    ]
    # The kernel has already stripped the outermost VLAN tag of a received frame.
    for tags in range(3):
        lines += [f"tags {tags}", (_SET_X, 14 + 4 * tags), (_LOAD_HALF, 12 + 4 * tags), *is_ip]
        lines += _if_in((*MPLS, PPPOE), "keep")
        lines += _if_in(VLAN_TAGS, f"tags {tags + 1}" if tags < 2 else "keep", "drop")
    return [
        *lines,
        "ipv6",
        (_LOAD_BYTE_AT_X, 6),
        *_if_in(ENCAPSULATING_PROTOCOLS, "keep"),
        *_if_in((UDP, TCP), "past ipv6", "drop"),
        "ipv4",
        (_LOAD_BYTE_AT_X, 9),
        *_if_in(ENCAPSULATING_PROTOCOLS, "keep"),
        *_if_in((UDP, TCP), "past ipv4", "drop"),
        "past ipv4",
        (_LOAD_HALF_AT_X, 6),
        (_IF_ANY_BIT, 0x1FFF, "keep"),  # Only the first fragment has ports.
        *((_LOAD_BYTE_AT_X, 0), (_AND, 15), (_SHIFT_LEFT, 2)),
        (_IF_EQUAL, 0, "drop", "ports"),
        "past ipv6",
        (_SET, 40),
        "ports",
        *((_ADD_X, 0), (_A_TO_X, 0), (_LOAD_HALF_AT_X, 0)),
        *_if_in(ports, "keep"),
        (_LOAD_HALF_AT_X, 2),
        *_if_in((*ports, *ENCAPSULATION_PORTS), "keep", "drop"),
        "keep",
        (_RETURN, 2**17),
        "drop",
        (_RETURN, 0),
    ]


def dns_filter(ports: Sequence[int]) -> bytes:
    """Return the assembled filter for these DNS ports, as an array of `struct sock_filter`."""
    label_indexes: dict[str, int] = {}
    operations: list[tuple[Any, ...]] = []
    for line in _program(ports):
        if isinstance(line, str):
            label_indexes[line] = len(operations)
        else:
            operations.append((*line, "", "")[:4])
    code = b""
    for index, (operation, constant, *labels) in enumerate(operations):
        jumps = [label_indexes[label] - index - 1 if label else 0 for label in labels]
        code += struct.pack("HBBi", operation, *jumps, constant)
    return code
