"""Which incident has which page of notes, and how far the rows at hand have been noted."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dnsguard.core.times import NEVER
from dnsguard.detect.evidence.accumulate import Cursor
from dnsguard.detect.evidence.buffer import EvidenceBuffer
from dnsguard.detect.evidence.evidence import Evidence
from dnsguard.detect.evidence.lookback import ChargedRows
from dnsguard.jit.hashing import HashKey
from dnsguard.jit.hashmap import HashMap

_LASTING = "key_hash", "kind", "is_listed", "counted_from"


@dataclass
class _Owner:
    evidence: Evidence
    has_grown: bool = False
    earlier: Cursor | None = None  # Rows from the trail, to the end of the batch that opened it.


class EvidenceAccumulator:
    def __init__(self, hash_key: HashKey, sensors: Mapping[int, str]) -> None:
        self._key, self._sensors, self._buffer = hash_key, sensors, EvidenceBuffer.blank(2)
        self._owners: dict[int, _Owner] = {}
        self._free = [1, 0]
        self._batch: Cursor | None = None
        self._listed: HashMap | None = None

    def open(self, key_hash: int, kind: int, evidence: Evidence, counted_from: int = 0) -> int:
        """Return a page, which takes the key's rows from the next batch on."""
        if not self._free:
            count, self._buffer = len(self._buffer.headers), self._buffer.doubled()
            self._free = list(range(2 * count - 1, count - 1, -1))
        page, self._listed = self._free.pop(), None
        self._owners[page] = _Owner(evidence)
        self._start(page, key_hash=key_hash, kind=kind, counted_from=counted_from)
        return page

    def close(self, page: int) -> None:
        del self._owners[page]
        self._buffer.headers["is_listed"][page], self._listed = False, None
        self._free.append(page)

    def _start(self, page: int, **told: int) -> None:
        buffer = self._buffer.page(page)
        buffer.clear()
        for field, value in (told | self._owners[page].evidence.wants()).items():
            buffer.headers[field] = value

    def add_earlier(self, page: int, seen: ChargedRows, count: int) -> None:
        """For a page just opened. The first `count` rows go into its dossier at once."""
        own = HashMap(self._buffer.headers["key_hash"][page : page + 1].copy(), np.array([page]))
        self._read(Cursor(seen, np.arange(count), own, is_batch=False), NEVER)
        self._flush(page)
        self._owners[page].earlier = Cursor(seen, np.arange(count, len(seen)), own, is_batch=False)

    def next_batch(self, seen: ChargedRows, rows: np.ndarray) -> None:
        """The next batch, and those of its rows that may be of a key with a page."""
        self._read(self._batch, NEVER)
        if self._listed is None:
            pages = np.array([*self._owners], np.int64)
            self._buffer.headers["is_listed"][pages] = True
            self._listed = HashMap.from_pairs(self._buffer.headers["key_hash"][pages], pages)
            for owner in self._owners.values():
                self._read(owner.earlier, NEVER)
                owner.earlier = None
        self._batch = Cursor(seen, rows, self._listed, is_batch=True)

    def flush_until(self, page: int, until: int) -> bool:
        """Bring a dossier up to a time, and say whether it has grown since it was last gathered.

        The time must not be past the window that is being judged: other pages are filled as far.
        """
        owner = self._owners[page]
        self._read(self._batch, until)
        self._read(owner.earlier, until)
        self._flush(page)
        has_grown, owner.has_grown = owner.has_grown, False
        return has_grown

    def count_all_rows(self) -> None:
        """Once the clock has gone back, a row's time no longer shows that it was heard before."""
        self._buffer.headers["counted_from"] = 0

    def _read(self, reading: Cursor | None, until: int) -> None:
        while reading and (full := reading.advance(self._buffer, self._key, until)):
            for page in full:
                self._flush(page)

    def _flush(self, page: int) -> None:
        header = self._buffer.headers[page]
        if header["rows"]:
            self._owners[page].evidence.add(self._buffer.page(page), self._sensors)
            self._owners[page].has_grown = True
            self._start(page, **{field: int(header[field]) for field in _LASTING})
