"""Keys outside a batch: that of a name, and the hashes of some."""

import functools
import struct

import numpy as np

from dnsguard.features.names import NameReader, hash_names
from dnsguard.hashing import HashKey, hash_client
from dnsguard.records import CLIENT, QUERY, Batch

_KEYS_AT_ONCE = 2**14  # Joining them takes 150 bytes a key.


@functools.cache
def _reader() -> NameReader:
    """One serves every call, since it builds the table of public suffixes."""
    return NameReader(HashKey.from_secret(b""))


def registered_domain(name: bytes) -> bytes:
    rows = np.zeros(1, QUERY)
    rows["name_length"] = len(name)
    names = _reader().describe(Batch(rows, np.frombuffer(name + bytes(8), np.uint8)))
    return name[len(name) - int(names.rows["key_length"][0]) :]


def hash_keys(hash_key: HashKey, keys: list[bytes]) -> np.ndarray:
    hashes = np.empty(len(keys), np.int64)
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        part = slice(start, start + _KEYS_AT_ONCE)
        names = [b"" if key[0] == CLIENT else key[1:] for key in keys[part]]
        hashes[part] = hash_names(hash_key, names)
    for row, key in enumerate(keys):
        if key[0] == CLIENT:
            hashes[row] = hash_client(hash_key, *struct.unpack("<qq", key[1:]))
    return hashes
