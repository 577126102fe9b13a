"""Conversions and matching for IP addresses and networks.

An address is 16 bytes, with IPv4 mapped into IPv6. A row holds an address as two little-endian
64-bit words, `hi` and `lo`.
"""

import ipaddress
import struct
from collections.abc import Sequence

import numpy as np

from dnsguard.jit import inline

IPV4_MAPPED = 0xFFFF0000  # The low 32 bits of the word `lo` in every IPv4-mapped address.
Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def address_from_words(hi: int, lo: int) -> bytes:
    return struct.pack("<qq", hi, lo)


def address_words(text: str) -> tuple[int, int]:
    """Return the words `hi` and `lo` of an address that is given as text."""
    address = ipaddress.ip_address(text)
    return struct.unpack("<qq", (bytes(10) + b"\xff\xff" + address.packed)[-16:])


def address_text(address: bytes) -> str:
    parsed = ipaddress.IPv6Address(address)
    return str(parsed.ipv4_mapped or parsed)


NETWORK = np.dtype([("hi", "i8"), ("lo", "i8"), ("hi_mask", "i8"), ("lo_mask", "i8")])


def network_rows(networks: Sequence[Network]) -> np.ndarray:
    """Return networks as NETWORK rows, which kernels can match addresses against."""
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
