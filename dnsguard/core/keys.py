"""Keys: the domains and clients that traffic is counted under.

A key is a byte for its kind, and then a domain's lower-cased name or a client's address.
"""

import itertools
import struct
from collections.abc import Sequence
from typing import Literal, get_args

from dnsguard.core.addresses import address_text
from dnsguard.core.names import name_text

KeyKind = Literal["domain", "client"]
KEY_KINDS: tuple[KeyKind, ...] = get_args(KeyKind)
DOMAIN, CLIENT = range(2)


def domain_key(name: bytes) -> bytes:
    return b"\0" + name.lower()  # No length byte is a letter, so `lower` changes only labels.


def client_key(address: bytes) -> bytes:
    return b"\1" + address


def pack_keys(keys: Sequence[bytes]) -> bytes:
    """Return keys as a file holds them: their count, then each length, then each key."""
    return struct.pack("<I", len(keys)) + bytes(map(len, keys)) + b"".join(keys)


def unpack_keys(packed: bytes) -> list[bytes]:
    (count,) = struct.unpack_from("<I", packed)
    ends = itertools.accumulate(packed[4 : 4 + count], initial=4 + count)
    return [packed[start:end] for start, end in itertools.pairwise(ends)]


def key_text(key: bytes) -> str:
    return address_text(key[1:]) if key[0] == CLIENT else name_text(key[1:]) or "."
