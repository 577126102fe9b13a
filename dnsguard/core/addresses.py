"""Addresses and networks.

An address is 16 bytes, with IPv4 mapped into IPv6. A row holds it as two little-endian words.
"""

import ipaddress
import struct
from collections.abc import Sequence

import numpy as np

from dnsguard.jit import helper

IPV4_MAPPED = 0xFFFF0000  # The second word of an address, below its IPv4 part.
Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def address_from_words(head: int, tail: int) -> bytes:
    return struct.pack("<qq", head, tail)


def address_words(text: str) -> tuple[int, int]:
    address = ipaddress.ip_address(text)
    return struct.unpack("<qq", (bytes(10) + b"\xff\xff" + address.packed)[-16:])


def address_text(address: bytes) -> str:
    parsed = ipaddress.IPv6Address(address)
    return str(parsed.ipv4_mapped or parsed)


NETWORK = np.dtype([("head", "i8"), ("tail", "i8"), ("head_mask", "i8"), ("tail_mask", "i8")])


def network_rows(networks: Sequence[Network]) -> np.ndarray:
    rows = []
    for network in networks:
        head_mask, tail_mask = address_words(str(network.netmask))
        mask = (-1, tail_mask | 0xFFFFFFFF) if network.version == 4 else (head_mask, tail_mask)
        rows.append((*address_words(str(network.network_address)), *mask))
    return np.array(rows, NETWORK)


@helper
def is_within(network: np.void, head: int, tail: int) -> bool:
    differs = head & network["head_mask"] ^ network["head"]
    return not differs | tail & network["tail_mask"] ^ network["tail"]
