"""Keys outside a batch: that of a name, and the hashes of some."""

import struct

import numpy as np

from dnsguard.features.names import NameReader, hash_names
from dnsguard.hashing import HashKey, hash_client
from dnsguard.records import CLIENT, QUERY, Batch


def registered_domain(name: bytes) -> bytes:
    rows = np.zeros(1, QUERY)
    rows["name_length"] = len(name)
    batch = Batch(rows, np.frombuffer(name + bytes(8), np.uint8))
    facts = NameReader(HashKey.from_secret(b"")).describe(batch).rows
    return name[len(name) - int(facts["key_length"][0]) :]


def hash_keys(hash_key: HashKey, keys: list[bytes]) -> np.ndarray:
    hashes = hash_names(hash_key, [b"" if key[0] == CLIENT else key[1:] for key in keys])
    for row, key in enumerate(keys):
        if key[0] == CLIENT:
            hashes[row] = hash_client(hash_key, *struct.unpack("<qq", key[1:]))
    return hashes
