"""Clients under keyed pseudonyms, which are addresses in fd6e::/16 so that they fit every field."""

import hashlib
from dataclasses import replace

import numpy as np

from dnsguard.core.batch import Batch
from dnsguard.core.distinct_addresses import distinct_addresses

_PREFIX = b"\xfd\x6e" + bytes(6)
_REMEMBERED = 2**16


def is_pseudonym(address: bytes) -> bool:
    return address.startswith(_PREFIX)


def pseudonym(secret: bytes, address: bytes) -> bytes:
    return _PREFIX + hashlib.blake2b(address, key=secret, person=b"client", digest_size=8).digest()


class Pseudonyms:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._given: dict[bytes, bytes] = {}  # In memory only, by the real address.

    def pseudonym_of(self, address: bytes) -> bytes:
        if (found := self._given.get(address)) is None:
            if len(self._given) >= _REMEMBERED:
                self._given = {}
            found = self._given[address] = pseudonym(self._secret, address)
        return found

    def real_address(self, name: bytes) -> bytes:
        """Of a recent client, for its role."""
        return next((real for real, given in list(self._given.items()) if given == name), name)

    def applied_to(self, batch: Batch) -> Batch:
        batch = replace(batch, rows=batch[np.arange(len(batch))].rows)
        addresses, places = distinct_addresses(batch, "client")
        words = np.frombuffer(b"".join(map(self.pseudonym_of, addresses)), "<i8").reshape(-1, 2)
        batch.rows["client_hi"], batch.rows["client_lo"] = words[places].T
        return batch
