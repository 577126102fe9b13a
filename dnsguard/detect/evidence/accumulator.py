"""Which incident has which page of notes, and how far the rows at hand have been noted."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dnsguard.core.times import NEVER
from dnsguard.detect.evidence.accumulate import Reading
from dnsguard.detect.evidence.buffer import Notes
from dnsguard.detect.evidence.evidence import Dossier
from dnsguard.detect.evidence.lookback import Seen
from dnsguard.jit.hashing import HashKey
from dnsguard.jit.hashmap import Lookup

_LASTING = "key_hash", "kind", "is_listed", "heard_until"


@dataclass
class _Owner:
    dossier: Dossier
    has_grown: bool = False
    earlier: Reading | None = None  # Rows from the trail, to the end of the batch that opened it.


class Notebook:
    def __init__(self, hash_key: HashKey, sensors: Mapping[int, str]) -> None:
        self._key, self._sensors, self._notes = hash_key, sensors, Notes.blank(2)
        self._owners: dict[int, _Owner] = {}
        self._free = [1, 0]
        self._batch: Reading | None = None
        self._listed: Lookup | None = None

    def open(self, key_hash: int, kind: int, dossier: Dossier, heard_until: int = 0) -> int:
        """Return a page, which takes the key's rows from the next batch on."""
        if not self._free:
            count, self._notes = len(self._notes.heads), self._notes.doubled()
            self._free = list(range(2 * count - 1, count - 1, -1))
        page, self._listed = self._free.pop(), None
        self._owners[page] = _Owner(dossier)
        self._start(page, key_hash=key_hash, kind=kind, heard_until=heard_until)
        return page

    def close(self, page: int) -> None:
        del self._owners[page]
        self._notes.heads["is_listed"][page], self._listed = False, None
        self._free.append(page)

    def _start(self, page: int, **told: int) -> None:
        notes = self._notes.page(page)
        notes.clear()
        for field, value in (told | self._owners[page].dossier.wants()).items():
            notes.heads[field] = value

    def add_earlier(self, page: int, seen: Seen, count: int) -> None:
        """For a page just opened. The first `count` rows go into its dossier at once."""
        own = Lookup(self._notes.heads["key_hash"][page : page + 1].copy(), np.array([page]))
        self._read(Reading(seen, np.arange(count), own, is_batch=False), NEVER)
        self._empty(page)
        self._owners[page].earlier = Reading(seen, np.arange(count, len(seen)), own, is_batch=False)

    def turn_to(self, seen: Seen, rows: np.ndarray) -> None:
        """The next batch, and those of its rows that may be of a key with a page."""
        self._read(self._batch, NEVER)
        if self._listed is None:
            pages = np.array([*self._owners], np.int64)
            self._notes.heads["is_listed"][pages] = True
            self._listed = Lookup.of(self._notes.heads["key_hash"][pages], pages)
            for owner in self._owners.values():
                self._read(owner.earlier, NEVER)
                owner.earlier = None
        self._batch = Reading(seen, rows, self._listed, is_batch=True)

    def gather(self, page: int, until: int) -> bool:
        """Bring a dossier up to a time, and say whether it has grown since it was last gathered.

        The time must not be past the window that is being judged: other pages are filled as far.
        """
        owner = self._owners[page]
        self._read(self._batch, until)
        self._read(owner.earlier, until)
        self._empty(page)
        has_grown, owner.has_grown = owner.has_grown, False
        return has_grown

    def hear_all(self) -> None:
        """Once the clock has gone back, a row's time no longer shows that it was heard before."""
        self._notes.heads["heard_until"] = 0

    def _read(self, reading: Reading | None, until: int) -> None:
        while reading and (full := reading.go_on(self._notes, self._key, until)):
            for page in full:
                self._empty(page)

    def _empty(self, page: int) -> None:
        head = self._notes.heads[page]
        if head["rows"]:
            self._owners[page].dossier.add(self._notes.page(page), self._sensors)
            self._owners[page].has_grown = True
            self._start(page, **{field: int(head[field]) for field in _LASTING})
