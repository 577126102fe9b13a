"""Addresses and networks.

An address is 16 bytes, with IPv4 mapped into IPv6. A row holds it as two little-endian words.
"""

import ipaddress
import struct
from collections.abc import Sequence

import numpy as np

from dnsguard.jit import inline

IPV4_MAPPED = 0xFFFF0000  # The second word of an address, below its IPv4 part.
Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def address_from_words(hi: int, lo: int) -> bytes:
    return struct.pack("<qq", hi, lo)


def address_words(text: str) -> tuple[int, int]:
    address = ipaddress.ip_address(text)
    return struct.unpack("<qq", (bytes(10) + b"\xff\xff" + address.packed)[-16:])


def address_text(address: bytes) -> str:
    parsed = ipaddress.IPv6Address(address)
    return str(parsed.ipv4_mapped or parsed)


NETWORK = np.dtype([("hi", "i8"), ("lo", "i8"), ("hi_mask", "i8"), ("lo_mask", "i8")])


def network_rows(networks: Sequence[Network]) -> np.ndarray:
    rows = []
    for network in networks:
        hi_mask, lo_mask = address_words(str(network.netmask))
        mask = (-1, lo_mask | 0xFFFFFFFF) if network.version == 4 else (hi_mask, lo_mask)
        rows.append((*address_words(str(network.network_address)), *mask))
    return np.array(rows, NETWORK)


@inline
def is_within(network: np.void, hi: int, lo: int) -> bool:
    differs = hi & network["hi_mask"] ^ network["hi"]
    return not differs | lo & network["lo_mask"] ^ network["lo"]
