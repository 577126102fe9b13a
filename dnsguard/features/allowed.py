"""Which allowance a query comes under, and how much of each is left today."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.config.allowances import Allowance
from dnsguard.features.domains import registered_domain
from dnsguard.features.names import LOWER, NameRows, hash_names
from dnsguard.features.networks import NETWORK, is_within, network_rows
from dnsguard.hashing import HashKey
from dnsguard.kernels import Bytes, helper, kernel
from dnsguard.kernels.primitives import byte, wide
from dnsguard.records import DAY_SECONDS, SECOND, Batch, Network, Queries

USE = np.dtype([("id", "<i8"), ("limit", "<f8"), ("day", "<i8"), ("used", "<f8")])
Uses = Annotated[np.ndarray, USE]
Choices = Annotated[np.ndarray, np.int16]  # For each query, a row of the uses, or -1.
_MATCH = np.dtype(
    [
        (field, "i8")
        for field in ("key_hash", "start", "end", "first_network", "networks", "ends_at")
    ]
)


class _Matcher(NamedTuple):
    rows: Annotated[np.ndarray, _MATCH]  # A key hash of 0 is for a suffix that spans many keys.
    suffixes: Bytes
    networks: Annotated[np.ndarray, NETWORK]


@helper
def _matches(matcher: _Matcher, row: np.void, query: np.void, text: np.ndarray) -> bool:
    at, end = query["start"], query["start"] + wide(query["name_length"])
    while end - at > row["end"] - row["start"]:
        at += 1 + byte(text, at)
    if end - at != row["end"] - row["start"] or query["time"] // SECOND >= row["ends_at"]:
        return False
    for step in range(end - at):
        if byte(LOWER, byte(text, at + step)) != byte(matcher.suffixes, row["start"] + step):
            return False
    for place in range(row["first_network"], row["first_network"] + row["networks"]):
        if is_within(matcher.networks[place], query["client_head"], query["client_tail"]):
            return True
    return not row["networks"]


@kernel
def _choose(rows: Queries, text: Bytes, names: NameRows, matcher: _Matcher, out: Choices) -> int:
    for index in range(len(rows)):
        out[index] = -1
        for number in range(len(matcher.rows)):
            row = matcher.rows[number]
            may_match = not row["key_hash"] or row["key_hash"] == names[index]["key_hash"]
            if may_match and _matches(matcher, row, rows[index], text):
                out[index] = number
                break
    return 0


@helper
def is_allowed(use: np.void, now: int, amount: float) -> bool:
    """Take a query's bytes from its allowance, if they fit."""
    if use["day"] != now // (DAY_SECONDS * SECOND):
        use["day"], use["used"] = now // (DAY_SECONDS * SECOND), 0
    if use["used"] + amount > use["limit"]:
        return False
    use["used"] += amount
    return True


class Allowed:
    """A query comes under one allowance: the longest suffix that fits, and then the first."""

    def __init__(
        self, allowances: Sequence[tuple[Allowance, list[Network]]], hash_key: HashKey
    ) -> None:
        allowances = sorted(allowances, key=lambda pair: -len(pair[0].name()))
        names = [allowance.name() for allowance, _ in allowances]
        self.uses, rows = np.zeros(len(names), USE), np.zeros(len(names), _MATCH)
        if not allowances:
            return
        keys = list(map(registered_domain, names))
        is_one_key = [
            registered_domain(b"\1a" + n) == key for n, key in zip(names, keys, strict=True)
        ]
        rows["key_hash"] = hash_names(hash_key, keys) * is_one_key
        rows["end"] = np.cumsum(lengths := list(map(len, names)))
        rows["networks"] = [len(networks) for _, networks in allowances]
        rows["start"] = rows["end"] - lengths
        rows["first_network"] = np.cumsum(rows["networks"]) - rows["networks"]
        rows["ends_at"] = [allowance.ends_at() for allowance, _ in allowances]
        networks = network_rows([network for _, own in allowances for network in own])
        self._matcher = _Matcher(rows, np.frombuffer(b"".join(names), np.uint8), networks)
        self.uses["limit"] = [allowance.daily_bytes() for allowance, _ in allowances]
        for use, name, (allowance, _) in zip(self.uses, names, allowances, strict=True):
            digest = hashlib.sha256(repr((name, allowance.clients)).encode()).digest()
            use["id"] = int.from_bytes(digest[:7])

    def choices(self, batch: Batch, names: np.ndarray) -> np.ndarray:
        """Empty if there are no allowances."""
        out = np.empty(len(batch) if len(self.uses) else 0, np.int16)
        if len(out):
            _choose(batch.rows, batch.text, names, self._matcher, out)
        return out

    def carry_on(self, earlier: Iterable[np.void]) -> None:
        """Neither a reload nor a restart fills an allowance up again."""
        for use in earlier:
            is_same = self.uses["id"] == use["id"]
            self.uses["day"][is_same], self.uses["used"][is_same] = use["day"], use["used"]
