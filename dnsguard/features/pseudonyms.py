"""Replaces client addresses with keyed pseudonyms.

A pseudonym is an address in fd6e::/16, so that it fits every field that holds an address.
"""

import hashlib
from dataclasses import replace

import numpy as np

from dnsguard.core.batch import Batch
from dnsguard.core.distinct_addresses import distinct_addresses

_PREFIX = b"\xfd\x6e" + bytes(6)
_CACHE_SIZE = 2**16


def is_pseudonym(address: bytes) -> bool:
    return address.startswith(_PREFIX)


def pseudonym(secret: bytes, address: bytes) -> bytes:
    return _PREFIX + hashlib.blake2b(address, key=secret, person=b"client", digest_size=8).digest()


class Pseudonyms:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._cache: dict[bytes, bytes] = {}  # Pseudonyms by real address. This is never saved.

    def pseudonym_of(self, address: bytes) -> bytes:
        if (found := self._cache.get(address)) is None:
            if len(self._cache) >= _CACHE_SIZE:
                self._cache = {}
            found = self._cache[address] = pseudonym(self._secret, address)
        return found

    def real_address(self, name: bytes) -> bytes:
        """Return the real address behind a recent pseudonym, or `name` itself if it is unknown.

        The real address is needed to look up the client's role.
        """
        return next((real for real, given in list(self._cache.items()) if given == name), name)

    def applied_to(self, batch: Batch) -> Batch:
        """Return a copy of a batch with each client address replaced by its pseudonym."""
        batch = replace(batch, rows=batch[np.arange(len(batch))].rows)
        addresses, places = distinct_addresses(batch, "client")
        words = np.frombuffer(b"".join(map(self.pseudonym_of, addresses)), "<i8").reshape(-1, 2)
        batch.rows["client_hi"], batch.rows["client_lo"] = words[places].T
        return batch
