"""Collect evidence for open incidents. This is the interface that the incident tracker calls.

A batch is given to `add_batch` before its windows are judged, so it holds queries that detection
has not reached yet. An event must not show those queries, or the events would depend on how the
input was cut into batches. So rows are counted lazily, and `update` never goes past the window that
is being judged.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dnsguard.core.batch import ANSWER
from dnsguard.core.keys import DOMAIN
from dnsguard.core.times import NEVER, SECOND, WINDOW_SECONDS
from dnsguard.detect.evidence.accumulate import Cursor
from dnsguard.detect.evidence.buffer import EvidenceBuffer
from dnsguard.detect.evidence.evidence import SHOWN_CLIENTS, Evidence
from dnsguard.detect.evidence.lookback import ChargedRows, LookbackBuffer
from dnsguard.detect.evidence.shared_address import why_shared
from dnsguard.features.windows import ChargedBatch
from dnsguard.jit.hashing import HashKey
from dnsguard.jit.hashmap import HashMap

_WINDOW = WINDOW_SECONDS * SECOND
_KEPT_BY_FLUSH = "key_hash", "kind", "is_listed", "counted_from"


class Lookback(NamedTuple):
    """What a key did before its incident opened."""

    rows: ChargedRows  # All the key's kept rows, to the end of the current batch.
    # The key's bytes on that day: before the window that opened the incident, and at its trigger.
    bytes_before: float
    bytes_at_trigger: float


@dataclass
class _Collection:
    """One incident's evidence, and the page of the buffer in which its new rows are added up."""

    evidence: Evidence
    page: int
    has_grown: bool = False
    # The key's rows that follow the trigger in the batch that opened the incident.
    after_trigger: Cursor | None = None


class EvidenceCollector:
    """Collects evidence for some keys, which are known by their hashes."""

    def __init__(self, sensor_names: Mapping[int, str]) -> None:
        self._sensor_names, self._lookback = sensor_names, LookbackBuffer()
        self._buffer, self._free_pages = EvidenceBuffer.blank(2), [1, 0]
        self._collections: dict[int, _Collection] = {}
        # Maps key hashes to pages. It is None from when a key starts or stops collecting until the
        # next batch.
        self._pages: HashMap | None = None
        self._batch: Cursor | None = None
        self._judged_until = 0

    def reconfigure(
        self, hash_key: HashKey, thresholds: np.ndarray, role_of: Callable[[bytes], str | None]
    ) -> None:
        """A key's queries are kept for a day once its bytes pass its entry in `thresholds`."""
        self._hash_key, self._role_of = hash_key, role_of
        self._lookback.set_thresholds(thresholds)

    def add_batch(self, charged: ChargedBatch) -> tuple[ChargedRows, np.ndarray]:
        """Return the batch's rows, and the indexes of those that may be of a collected key."""
        rows, selected = self._lookback.add(charged)
        self._count(self._batch, NEVER)
        if self._pages is None:
            pages = np.array([each.page for each in self._collections.values()], np.int64)
            self._buffer.headers["is_listed"][pages] = True
            self._pages = HashMap.from_pairs(self._buffer.headers["key_hash"][pages], pages)
            for collection in self._collections.values():
                self._count(collection.after_trigger, NEVER)
                collection.after_trigger = None
        self._batch = Cursor(rows, selected, self._pages, is_batch=True)
        return rows, selected

    def advance(self, seconds: int) -> None:
        """Note that detection has reached the window that starts at this time."""
        self._judged_until = seconds * SECOND + _WINDOW

    def start(
        self, kind: int, key_hash: int, evidence: Evidence, time: int, queries: float | None
    ) -> Lookback:
        """Collect for a new incident, and fill its evidence with the rows up to its trigger.

        The trigger is the end of the window that holds `time`. If that window is still open,
        `queries` says how many of its queries came up to the trigger.
        """
        collection = self._open_page(kind, key_hash, evidence, 0)
        rows = self._lookback.of_key(kind, key_hash, time - time % _WINDOW)
        is_in_window = rows.judged_times() // _WINDOW == time // _WINDOW
        own = np.flatnonzero(is_in_window & (rows.batch.rows["content"] != ANSWER))
        if queries is not None:
            is_counted = (kind != DOMAIN) | ~rows[own].is_redundant_forward()
            own = own[np.cumsum(is_counted) - is_counted < queries]
        before, after = np.split(np.arange(len(rows)), [own[-1] + 1 if len(own) else 0])
        page = HashMap(np.array([key_hash]), np.array([collection.page]))
        self._count(Cursor(rows, before, page, is_batch=False), NEVER)
        self._flush(collection)
        collection.after_trigger = Cursor(rows, after, page, is_batch=False)
        if not len(own):
            return Lookback(rows, 0.0, 0.0)
        first, last = rows.charges[own[[0, -1]], kind]
        bytes_before = max(float(first["day_bytes"] - first["bytes"]), 0)
        return Lookback(rows, bytes_before, float(last["day_bytes"]))

    def resume(self, kind: int, key_hash: int, evidence: Evidence) -> None:
        """Collect for a stored incident. Rows that its evidence already covers are skipped."""
        self._open_page(kind, key_hash, evidence, evidence.last_time + 1)

    def stop(self, key_hash: int) -> None:
        page, self._pages = self._collections.pop(key_hash).page, None
        self._buffer.headers["is_listed"][page] = False
        self._free_pages.append(page)
        self._lookback.set_collected(self._collections)

    def update(self, key_hash: int, until: int) -> bool:
        """Count a key's rows from before a time, and say whether its evidence has grown.

        All keys share one cursor, so the time is held to the end of the window being judged.
        """
        return self._update(self._collections[key_hash], min(until, self._judged_until))

    def update_fully(self, key_hash: int) -> bool:
        """Count all of a key's rows so far, and say whether its evidence has grown.

        This is for use between two batches, and for a backlog, whose rows have all arrived.
        """
        return self._update(self._collections[key_hash], NEVER)

    def catch_up(self, until: int) -> None:
        """Count all keys' rows from before a time, but move only full pages into the evidence."""
        for cursor in (self._batch, *(each.after_trigger for each in self._collections.values())):
            self._count(cursor, min(until, self._judged_until))

    def looks_shared(self, client: str, time: int) -> bool:
        """Return whether many hosts seem to use an address, which is in hex, at a time."""
        address = bytes.fromhex(client)
        return bool(why_shared(address, self._role_of(address), self._lookback.recent(time)))

    def describe_clients(self, evidence: Evidence, time: int | None) -> None:
        """Give the main clients their roles, and mark the addresses that many hosts share.

        If a time is given, the traffic of the few minutes before it is used to find shared
        addresses too.
        """
        clients = list(evidence.clients.items())[:SHOWN_CLIENTS]
        recent = self._lookback.recent(time) if clients and time is not None else []
        for name, client in clients:
            address = bytes.fromhex(name)
            client.role = self._role_of(address) or client.role
            found = why_shared(address, client.role, [] if client.shared else recent)
            client.shared = found or client.shared

    def reset_key(self, key_hash: int) -> None:
        """Keep the key's queries so far out of the evidence of its next incident."""
        self._lookback.reset_key(key_hash)

    def forget_recent_queries(self) -> None:
        self._lookback.clear()

    def rewind(self) -> None:
        """Drop the recent queries and stop skipping rows by time, because the clock was set back.

        A row's time then no longer shows whether the row has been counted.
        """
        self._buffer.headers["counted_from"] = 0
        self._lookback.clear()

    def _open_page(
        self, kind: int, key_hash: int, evidence: Evidence, counted_from: int
    ) -> _Collection:
        """Give a key a page, which takes its rows from the next batch on."""
        if not self._free_pages:
            count, self._buffer = len(self._buffer.headers), self._buffer.doubled()
            self._free_pages = list(range(2 * count - 1, count - 1, -1))
        collection = self._collections[key_hash] = _Collection(evidence, self._free_pages.pop())
        self._clear_page(collection, key_hash=key_hash, kind=kind, counted_from=counted_from)
        self._pages = None
        self._lookback.set_collected(self._collections)
        return collection

    def _clear_page(self, collection: _Collection, **header: int) -> None:
        """Empty a page, and set the header fields that are given and that its evidence needs."""
        page = self._buffer.page(collection.page)
        page.clear()
        for field, value in (header | collection.evidence.page_settings()).items():
            page.headers[field] = value

    def _update(self, collection: _Collection, until: int) -> bool:
        self._count(self._batch, until)
        self._count(collection.after_trigger, until)
        self._flush(collection)
        has_grown, collection.has_grown = collection.has_grown, False
        return has_grown

    def _count(self, cursor: Cursor | None, until: int) -> None:
        """Add a cursor's rows from before a time to their pages, and flush each page that fills."""
        while cursor and (full := cursor.advance(self._buffer, self._hash_key, until)):
            for key_hash in self._buffer.headers["key_hash"][full].tolist():
                self._flush(self._collections[key_hash])

    def _flush(self, collection: _Collection) -> None:
        """Move what a page holds into its incident's evidence."""
        header = self._buffer.headers[collection.page]
        if header["rows"]:
            collection.evidence.add(self._buffer.page(collection.page), self._sensor_names)
            collection.has_grown = True
            self._clear_page(collection, **{name: int(header[name]) for name in _KEPT_BY_FLUSH})
