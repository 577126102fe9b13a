"""The evidence of one incident, added up from its queries in a bounded space.

Names and addresses are in hex, so that it is plain JSON.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dnsguard.detect.trail import Seen
from dnsguard.features.names import Names
from dnsguard.records import (
    ANSWER,
    CLIENT,
    DOMAIN,
    QUESTION,
    SECOND,
    WINDOW_SECONDS,
    address_from_words,
    labels_of,
    wire_name,
)

PARTS = ("new_names", "repeats", "type", "case", "edns", "other")
EXACT_NAMES = 4096  # Past this, distinct names are estimated from the least of their hashes.
_KEPT, _TIMELINE_STEPS, _LATER_NAMES, _SUBTREE_LEVELS = 128, 48, 5, 3
_UNSAMPLED, _STRIDE = 4096, 31  # Subtrees are summed over the first names, then over a sample.
_STEPS = (WINDOW_SECONDS, 60, 300, 900, 1800, 3600)  # Each divides the next; then they double.


@dataclass
class Client:
    bytes: float = 0.0
    queries: int = 0
    # Of its costliest query, which is the one to look up in a NAT's log.
    costliest: float = -1.0
    port: int = 0
    time: int = 0
    shared: str | None = None  # Why the address seems to stand for many hosts.
    role: str | None = None


@dataclass
class Dossier:
    first_time: int = 0
    last_time: int = 0
    first_seen: int = 0  # In seconds: when the key itself was.
    queries: int = 0
    total: float = 0.0
    parts: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    clients: dict[str, Client] = field(default_factory=dict)
    subtrees: dict[str, float] = field(default_factory=dict)
    named: int = 0  # Queries with a name, and the bytes that those sampled for subtrees stand for.
    sampled_bytes: float = 0.0
    hashes: list[int] = field(default_factory=list)
    types: dict[str, float] = field(default_factory=dict)
    step: int = WINDOW_SECONDS
    timeline: list[list[float]] = field(default_factory=list)  # Start, queries and bytes.
    first_name: str | None = None
    costliest_name: str | None = None
    costliest: float = -1.0
    later_names: list[str] = field(default_factory=list)
    rcodes: dict[str, float] = field(default_factory=dict)
    answer_bytes: int = 0
    largest_answer: int = 0
    sensors: list[str] = field(default_factory=list)

    @staticmethod
    def of(saved: dict[str, Any]) -> "Dossier":
        clients = {address: Client(**client) for address, client in saved["clients"].items()}
        return replace(Dossier(**saved), clients=clients)

    def add(
        self, seen: Seen, kind: int, describe: Callable[..., Names], sensors: Mapping[int, str]
    ) -> None:
        is_answer = seen.batch.rows["content"] == ANSWER
        if len(queries := seen.only(~is_answer)):
            amounts = queries.charges["bytes"][:, kind]
            if not self.queries:
                self.first_time = int(queries.times[0])
                self.first_seen = int(queries.charges["first_seconds"][0, kind])
            self.last_time, self.queries = int(queries.times[-1]), self.queries + len(queries)
            self.total += float(amounts.sum())
            for part, amount in zip(PARTS, _split(queries, kind), strict=True):
                self.parts[part] += float(amount.sum())
            self._add_clients(queries, amounts)
            if sensors:
                numbers = np.unique(queries.batch.rows["sensor"]).tolist()
                self.sensors = sorted({*self.sensors, *(sensors[n] for n in numbers)})
            self._add_timeline(queries.times // SECOND, amounts)
            is_named = queries.batch.rows["content"] == QUESTION
            if len(named := queries.only(is_named)):
                _count(self.types, named.batch.rows["type"])
                self._add_names(named, amounts[is_named])
                self._add_subtrees(named, amounts[is_named], kind, describe)
        # A client gets answers to much that it is not charged for.
        answers = seen.batch[seen.batch.answered() & (~is_answer | (kind == DOMAIN))].rows
        _count(self.rcodes, answers["rcode"])
        self.answer_bytes += int(answers["answer_bytes"].sum())
        self.largest_answer = int(answers["answer_bytes"].max(initial=self.largest_answer))

    def _add_clients(self, seen: Seen, amounts: np.ndarray) -> None:
        for row, total, count in _heaviest(seen.hashes[CLIENT], amounts):
            query = seen.batch.rows[row]
            address = address_from_words(query["client_head"], query["client_tail"])
            client = self.clients.setdefault(address.hex(), Client())
            client.bytes, client.queries = client.bytes + total, client.queries + count
            if amounts[row] > client.costliest:
                client.costliest = float(amounts[row])
                client.port, client.time = int(query["port"]), int(query["time"])
        self.clients = dict(sorted(self.clients.items(), key=lambda c: (-c[1].bytes, c[0]))[:_KEPT])

    def _add_timeline(self, seconds: np.ndarray, amounts: np.ndarray) -> None:
        rows = np.column_stack([seconds, np.ones(len(seconds)), amounts])
        rows = np.vstack([*self.timeline, rows])
        while np.ptp(rows[:, 0] // self.step) >= _TIMELINE_STEPS:
            self.step = next((step for step in _STEPS if step > self.step), 2 * self.step)
        starts, places = np.unique(rows[:, 0] // self.step * self.step, return_inverse=True)
        sums = (np.bincount(places, rows[:, column]) for column in (1, 2))
        self.timeline = np.column_stack([starts, *sums]).tolist()

    def _add_names(self, seen: Seen, amounts: np.ndarray) -> None:
        def name_at(row: int) -> str:
            return seen.batch[row : row + 1].names()[0].hex()

        if self.first_name is None:
            self.first_name = name_at(0)
        if amounts.max() > self.costliest:
            self.costliest, self.costliest_name = amounts.max(), name_at(int(amounts.argmax()))
        for tail in (seen.name_hashes[-8 * _LATER_NAMES :], seen.name_hashes):
            if len(backs := np.unique(tail[::-1], return_index=True)[1]) >= _LATER_NAMES:
                break
        latest = [name_at(len(seen) - 1 - back) for back in np.sort(backs)[:_LATER_NAMES][::-1]]
        spelled = {bytes.fromhex(name).lower() for name in latest}
        earlier = [name for name in self.later_names if bytes.fromhex(name).lower() not in spelled]
        self.later_names = [*earlier, *latest][-_LATER_NAMES:]
        hashes = seen.name_hashes & 2**40 - 1
        if len(self.hashes) == EXACT_NAMES:
            hashes = hashes[hashes < self.hashes[-1]]
        if len(hashes):
            hashes = np.sort(np.append(np.array(self.hashes, np.int64), hashes))
            self.hashes = hashes[np.diff(hashes, prepend=-1) > 0][:EXACT_NAMES].tolist()

    def _add_subtrees(
        self, seen: Seen, amounts: np.ndarray, kind: int, describe: Callable[..., Names]
    ) -> None:
        numbers, self.named = self.named + np.arange(len(seen)), self.named + len(seen)
        weights = np.where(numbers < _UNSAMPLED, 1, _STRIDE * (numbers % _STRIDE == 0))
        batch, amounts = seen.batch[weights > 0], (weights * amounts)[weights > 0]
        facts, paths = describe(batch)
        self.sampled_bytes += float(amounts.sum())
        for level in range(kind == DOMAIN, _SUBTREE_LEVELS + 1):
            rows = np.flatnonzero(facts["depth"] >= level)
            groups = paths[facts["first_path"][rows] + level - 1] if level else facts["key_hash"]
            heaviest = _heaviest(groups, amounts[rows], _KEPT // 8)
            rows = rows[[row for row, _, _ in heaviest]]
            for name, depth, (_, total, _) in zip(
                batch[rows].names(), facts["depth"][rows].tolist(), heaviest, strict=True
            ):
                subtree = wire_name(labels_of(name.lower())[depth - level :]).hex()
                self.subtrees[subtree] = self.subtrees.get(subtree, 0) + total
        self.subtrees = _largest(self.subtrees)

    @property
    def distinct_names(self) -> int:
        is_exact = len(self.hashes) < EXACT_NAMES
        estimate = len(self.hashes) if is_exact else (EXACT_NAMES - 1) * 2**40 // self.hashes[-1]
        return min(estimate, self.queries)

    def dominant_subtree(self) -> tuple[bytes, float] | None:
        """The deepest with over half of the bytes and its share; failing that, any with a tenth."""
        shares = {
            name: amount / self.sampled_bytes for name, amount in self.subtrees.items() if amount
        }
        over_half = [name for name in shares if shares[name] > 0.5]
        name = max(over_half, key=len, default=None) or next(iter(shares), None)
        return (bytes.fromhex(name), shares[name]) if name and shares[name] >= 0.1 else None


def _split(seen: Seen, kind: int) -> tuple[np.ndarray, ...]:
    """Each query's bytes, by PARTS. A domain's EDNS is beside its total: its clients pay that."""
    domain, client = seen.charges[:, DOMAIN], seen.charges[:, CLIENT]
    rows, has_client = seen.batch.rows, client["slot"] != 0
    edns = has_client * client["aside"].astype(float) / 8
    own_case = has_client * client["case_bits"].astype(float) / 8 * (kind == CLIENT)
    other = rows["unread_bytes"] * (kind == CLIENT)
    named = domain["bytes"] if kind == DOMAIN else client["bytes"] - edns - own_case - other
    named = np.where((domain["slot"] != 0) & (named > 1e-3), named, 0)
    with np.errstate(all="ignore"):  # Rows with no question hold no chance.
        for_type = np.where(named > 0, np.minimum(-np.log2(domain["aside"]) / 8, named), 0)
        case = np.where(named > 0, np.minimum(domain["case_bits"] / 8, named - for_type), 0)
    spelling = named - for_type - case
    is_new = domain["burst"] > 0
    return spelling * is_new, spelling * ~is_new, for_type, case + own_case, edns, other


def _heaviest(
    groups: np.ndarray, amounts: np.ndarray, most: int = _KEPT
) -> list[tuple[int, float, int]]:
    """For the groups with the largest sums: the row of the first largest amount, sum and count."""
    order = np.argsort(groups, kind="stable")
    ordered, sizes = groups[order], amounts[order]
    firsts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))[: len(order)]
    if not len(firsts):
        return []
    ends, sums = np.append(firsts[1:], len(order)), np.add.reduceat(sizes, firsts)
    top = np.argsort(-sums, kind="stable")[:most]
    spans = zip(firsts[top].tolist(), ends[top].tolist(), sums[top].tolist(), strict=True)
    return [(int(order[a + sizes[a:b].argmax()]), total, b - a) for a, b, total in spans]


def _count(counts: dict[str, float], values: np.ndarray) -> None:
    for value, count in zip(*np.unique(values, return_counts=True), strict=True):
        counts[str(value)] = counts.get(str(value), 0) + int(count)
    kept = _largest(counts)
    counts.clear()
    counts.update(kept)


def _largest(amounts: dict[str, float]) -> dict[str, float]:
    return dict(sorted(amounts.items(), key=lambda pair: (-round(pair[1], 6), pair[0]))[:_KEPT])
