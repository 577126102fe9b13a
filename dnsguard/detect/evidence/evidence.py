"""The evidence of one incident: a summary of its queries that has a bounded size.

Names and addresses are in hex, so that the evidence can be stored as plain JSON.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dnsguard.core.addresses import address_from_words
from dnsguard.core.stored_names import fields_from
from dnsguard.core.times import NEVER, SECOND, WINDOW_SECONDS
from dnsguard.detect.evidence import buffer
from dnsguard.detect.evidence.buffer import HASH_BITS, LATER_NAMES, PARTS, EvidenceBuffer

SHOWN_CLIENTS = 5  # An event lists this many of the clients.
# Past this many distinct names, their number is estimated from the smallest hashes.
EXACT_NAMES = 4096
_KEPT, _KEPT_SUBTREES, _TIMELINE_STEPS = 128, 32, 48
# The timeline's step lengths in seconds. Each divides the next, and after the last they double.
_STEP_SECONDS = (WINDOW_SECONDS, 60, 300, 900, 1800, 3600)


@dataclass
class ClientEvidence:
    bytes: float = 0.0
    queries: int = 0
    # The bytes, source port and time of the client's costliest query, which is the one to look up
    # in a NAT's log.
    costliest: float = -1.0
    port: int = 0
    time: int = 0
    shared: str | None = None  # Why the address seems to stand for many hosts.
    role: str | None = None


@dataclass
class Evidence:
    first_time: int = 0
    last_time: int = 0
    first_seen: int = 0  # The epoch second at which the key itself was first seen.
    queries: int = 0
    total: float = 0.0
    parts: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    clients: dict[str, ClientEvidence] = field(default_factory=dict)
    subtrees: dict[str, float] = field(default_factory=dict)
    # The number of queries that had a name.
    named_queries: int = 0
    # The bytes that the queries sampled for `subtrees` represent.
    sampled_bytes: float = 0.0
    hashes: list[int] = field(default_factory=list)
    types: dict[str, float] = field(default_factory=dict)
    step_seconds: int = WINDOW_SECONDS
    # Each step of the timeline is its start, its queries and its bytes.
    timeline: list[list[float]] = field(default_factory=list)
    first_name: str | None = None
    costliest_name: str | None = None
    costliest: float = -1.0
    later_names: list[str] = field(default_factory=list)
    rcodes: dict[str, float] = field(default_factory=dict)
    answer_bytes: int = 0
    largest_answer: int = 0
    sensors: list[str] = field(default_factory=list)

    @staticmethod
    def from_json(saved: dict[str, Any]) -> "Evidence":
        clients = {
            address: ClientEvidence(**client) for address, client in saved["clients"].items()
        }
        return replace(Evidence(**fields_from(saved)), clients=clients)

    def copy(self) -> "Evidence":
        """Return a snapshot. Only the clients are copied, as nothing else is changed in place."""
        return replace(self, clients={name: replace(c) for name, c in self.clients.items()})

    def page_settings(self) -> dict[str, int]:
        """Return the header fields that a blank page of the buffer needs for this evidence."""
        limit = self.hashes[-1] if self.is_estimated else 2**HASH_BITS
        return {
            "named_before": self.named_queries,
            "hash_limit": limit,
            "step_seconds": self.step_seconds,
        }

    def add(self, page: EvidenceBuffer, sensors: Mapping[int, str]) -> None:
        """Merge in a page of the buffer. `sensors` maps sensor numbers to names."""
        header = page.headers[0]
        if header["steps"]:
            self.first_time = min(int(header["first_time"]), self.first_time or NEVER)
            self.last_time = max(int(header["last_time"]), self.last_time)
            first_seen = self.first_seen or int(header["first_seen"])
            self.first_seen = min(first_seen, self.first_time // SECOND)
            self.queries += int(header["queries"])
            self.total += float(header["total"])
            self.parts = _sum(self.parts, zip(PARTS, header["parts"].tolist(), strict=True))
            self._add_clients(page.table(buffer.CLIENTS)[1])
            self._add_timeline(page.steps[: header["steps"]].tolist())
            if sensors:
                numbers = np.flatnonzero(header["sensors"]).tolist()
                self.sensors = sorted({*self.sensors, *(sensors[n] for n in numbers)})
        if header["named"]:
            self.types = _largest(_sum(self.types, _codes(page, buffer.TYPES)))
            self._add_names(page)
            self._add_subtrees(page)
        self.rcodes = _largest(_sum(self.rcodes, _codes(page, buffer.RCODES)))
        self.answer_bytes += int(header["answer_bytes"])
        self.largest_answer = max(self.largest_answer, int(header["largest_answer"]))

    def _add_clients(self, counters: np.ndarray) -> None:
        fields = ["count", "total", "costliest", "time", "port", "client_hi", "client_lo"]
        for count, total, costliest, time, port, *words in counters[fields].tolist():
            client = self.clients.setdefault(address_from_words(*words).hex(), ClientEvidence())
            client.bytes, client.queries = client.bytes + total, client.queries + count
            if costliest > client.costliest:
                client.costliest, client.port, client.time = costliest, port, time
        self.clients = dict(sorted(self.clients.items(), key=lambda c: (-c[1].bytes, c[0]))[:_KEPT])

    def _add_timeline(self, steps: list[list[float]]) -> None:
        """Merge steps into the timeline, and lengthen its steps until it fits its limit."""
        rows = np.array([*self.timeline, *steps], float)
        while np.ptp(rows[:, 0] // self.step_seconds) >= _TIMELINE_STEPS:
            self.step_seconds = next(
                (step for step in _STEP_SECONDS if step > self.step_seconds), 2 * self.step_seconds
            )
        starts, places = np.unique(
            rows[:, 0] // self.step_seconds * self.step_seconds, return_inverse=True
        )
        sums = (np.bincount(places, rows[:, column]) for column in (1, 2))
        self.timeline = np.column_stack([starts, *sums]).tolist()

    def _add_names(self, page: EvidenceBuffer) -> None:
        """Merge in a page's sample names (first, costliest, latest) and its names' hashes."""
        header = page.headers[0]
        self.named_queries += int(header["named"])
        if self.first_name is None:
            self.first_name = page.name(buffer.FIRST_NAME).hex()
        if header["costliest"] > self.costliest:
            self.costliest = float(header["costliest"])
            self.costliest_name = page.name(buffer.COSTLIEST_NAME).hex()
        turns = sorted(
            (turn, n) for n, turn in enumerate(header["later_last_seen"].tolist()) if turn
        )
        latest = [page.name(buffer.LATER_NAME + n) for _, n in turns]
        latest_lowered = {name.lower() for name in latest}
        earlier = [
            name for name in self.later_names if bytes.fromhex(name).lower() not in latest_lowered
        ]
        self.later_names = [*earlier, *(name.hex() for name in latest)][-LATER_NAMES:]
        if header["hashes"]:
            known = np.array(self.hashes, np.int64)
            hashes = np.sort(np.append(known, page.hashes[page.hashes > 0] - 1))
            self.hashes = hashes[np.diff(hashes, prepend=-1) > 0][:EXACT_NAMES].tolist()

    def _add_subtrees(self, page: EvidenceBuffer) -> None:
        places, counters = page.table(buffer.SUBTREES)
        heaviest = sorted(zip(counters["total"].tolist(), places, strict=True), reverse=True)
        totals = ((page.name(place).hex(), total) for total, place in heaviest[:_KEPT_SUBTREES])
        self.subtrees = _largest(_sum(self.subtrees, totals), _KEPT_SUBTREES)
        self.sampled_bytes += float(page.headers[0]["sampled_bytes"])

    @property
    def is_estimated(self) -> bool:
        """Return whether `distinct_names` is an estimate instead of an exact count."""
        return len(self.hashes) >= EXACT_NAMES

    @property
    def distinct_names(self) -> int:
        if not self.is_estimated:
            return len(self.hashes)
        return min((EXACT_NAMES - 1) * 2**HASH_BITS // self.hashes[-1], self.queries)

    def dominant_subtree(self) -> tuple[bytes, float] | None:
        """Return the deepest subtree that has over half of the bytes, and its share of them.

        Failing that, return the largest subtree if it has at least a tenth, and otherwise None.
        """
        shares = {
            name: amount / self.sampled_bytes for name, amount in self.subtrees.items() if amount
        }
        over_half = [name for name in shares if shares[name] > 0.5]
        name = max(over_half, key=len, default=None) or next(iter(shares), None)
        return (bytes.fromhex(name), shares[name]) if name and shares[name] >= 0.1 else None


def _codes(page: EvidenceBuffer, table: int) -> Iterable[tuple[str, float]]:
    """Return each query type or response code in one of a page's tables, with its count."""
    return ((str(code), count) for code, count in page.table(table)[1][["hash", "count"]].tolist())


def _sum(totals: dict[str, float], amounts: Iterable[tuple[str, float]]) -> dict[str, float]:
    return totals | {name: totals.get(name, 0) + amount for name, amount in amounts}


def _largest(amounts: dict[str, float], most: int = _KEPT) -> dict[str, float]:
    return dict(sorted(amounts.items(), key=lambda pair: (-round(pair[1], 6), pair[0]))[:most])
