"""Which allowance a query comes under, and how much of each is left today."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.config.allowances import Allowance
from dnsguard.core.addresses import NETWORK, Network, is_within, network_rows
from dnsguard.core.batch import Batch, Queries
from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.features.qname import NameRows
from dnsguard.jit import Bytes, Ints, inline, kernel
from dnsguard.jit.hashing import NAME_SEED, HashKey, hash_bytes
from dnsguard.jit.hashmap import HashMap, map_get
from dnsguard.jit.primitives import BLOCK, byte, lower_case, to_i64

# The bytes used on the latest day, and on one earlier day for the sake of a backlog.
_USAGE = [("day", "<i8"), ("used", "<f8"), ("earlier_day", "<i8"), ("earlier_used", "<f8")]
USAGE_ROW = np.dtype([("id", "<i8"), ("limit", "<f8"), *_USAGE])
UsageRows = Annotated[np.ndarray, USAGE_ROW]
Matches = Annotated[np.ndarray, np.int16]  # For each query, a row of the uses, or -1.
# `next` is the row of the next allowance with the same suffix, or -1.
_TERMS = np.dtype([(field, "i8") for field in ("first_network", "networks", "ends_at", "next")])
_NAME_LENGTHS = 256


class _Matcher(NamedTuple):
    hash_key: HashKey
    first_rows: HashMap  # From the hash of a suffix to the row of its first allowance.
    has_length: Bytes  # Whether any suffix is this long. Most of a name's need no hash.
    terms: Annotated[np.ndarray, _TERMS]
    networks: Annotated[np.ndarray, NETWORK]
    lowered: Bytes  # Room for one name in lower case.


@inline
def _applies(matcher: _Matcher, terms: np.void, query: np.void) -> bool:
    if query["time"] // SECOND >= terms["ends_at"]:
        return False
    for place in range(terms["first_network"], terms["first_network"] + terms["networks"]):
        if is_within(matcher.networks[place], query["client_hi"], query["client_lo"]):
            return True
    return not terms["networks"]


@inline
def _row_for(matcher: _Matcher, query: np.void, text: np.ndarray, at: int) -> int:
    """Look up each suffix of the lower-cased name at `at`, from the whole name to the root."""
    end = at + to_i64(query["name_length"])
    while at <= end:
        if byte(matcher.has_length, end - at):
            suffix = hash_bytes(matcher.hash_key, NAME_SEED, text, at, end - at)
            row = map_get(matcher.first_rows, suffix)
            while row >= 0:
                if _applies(matcher, matcher.terms[row], query):
                    return row
                row = matcher.terms[row]["next"]
        at += 1 + (byte(text, at) if at < end else 0)
    return -1


@kernel
def _choose(rows: Queries, text: Bytes, names: NameRows, matcher: _Matcher, out: Matches) -> int:
    for index in range(len(rows)):
        query = rows[index]
        if names[index]["capitals"]:
            lower_case(text, query["start"], to_i64(query["name_length"]), matcher.lowered)
            out[index] = _row_for(matcher, query, matcher.lowered, 0)
        else:
            out[index] = _row_for(matcher, query, text, query["start"])
    return 0


@kernel
def _hash_suffixes(text: Bytes, lengths: Ints, key: HashKey, hashes: Ints) -> int:
    start = 0
    for index in range(len(lengths)):
        hashes[index] = hash_bytes(key, NAME_SEED, text, start, lengths[index])
        start += lengths[index]
    return 0


def _matcher(allowances: Sequence[tuple[Allowance, list[Network]]], key: HashKey) -> _Matcher:
    terms, first_rows = np.zeros(len(allowances), _TERMS), dict[bytes, int]()
    for row, (allowance, _) in reversed(list(enumerate(allowances))):
        terms["next"][row] = first_rows.get(name := allowance.name(), -1)
        first_rows[name] = row
    terms["networks"] = [len(networks) for _, networks in allowances]
    terms["first_network"] = np.cumsum(terms["networks"]) - terms["networks"]
    terms["ends_at"] = [allowance.ends_at() for allowance, _ in allowances]
    lengths = np.fromiter(map(len, first_rows), np.int64)
    hashes = np.empty_like(lengths)
    _hash_suffixes(np.frombuffer(b"".join(first_rows), np.uint8), lengths, key, hashes)
    return _Matcher(
        key,
        HashMap.from_pairs(hashes, np.fromiter(first_rows.values(), np.int64)),
        np.isin(np.arange(_NAME_LENGTHS), lengths).view(np.uint8),
        terms,
        network_rows([network for _, own in allowances for network in own]),
        np.empty(_NAME_LENGTHS + BLOCK, np.uint8),
    )


@inline
def consume_allowance(use: np.void, time: int, amount: float) -> bool:
    """Take a query's bytes from its allowance, if they fit."""
    day = time // (DAY_SECONDS * SECOND)
    if day > use["day"]:
        use["earlier_day"], use["earlier_used"] = use["day"], use["used"]
        use["day"], use["used"] = day, 0
    if day < use["day"] and day != use["earlier_day"]:
        use["earlier_day"], use["earlier_used"] = day, 0
    is_latest = day == use["day"]
    if (use["used"] if is_latest else use["earlier_used"]) + amount > use["limit"]:
        return False
    use["used"] += amount * is_latest
    use["earlier_used"] += amount * (not is_latest)
    return True


class Allowances:
    """A query comes under one allowance: the longest suffix that fits, and then the first."""

    def __init__(
        self, allowances: Sequence[tuple[Allowance, list[Network]]], hash_key: HashKey
    ) -> None:
        self.usage = np.zeros(len(allowances), USAGE_ROW)
        if not allowances:
            return
        self._matcher = _matcher(allowances, hash_key)
        self.usage["limit"] = [allowance.daily_bytes() for allowance, _ in allowances]
        for use, (allowance, _) in zip(self.usage, allowances, strict=True):
            digest = hashlib.sha256(repr((allowance.name(), allowance.clients)).encode()).digest()
            use["id"] = int.from_bytes(digest[:7])

    def matches(self, batch: Batch, names: np.ndarray) -> np.ndarray:
        """Empty if there are no allowances."""
        out = np.empty(len(batch) if len(self.usage) else 0, np.int16)
        if len(out):
            _choose(batch.rows, batch.text, names, self._matcher, out)
        return out

    def restore_usage(self, earlier: Iterable[np.void]) -> None:
        """Neither a reload nor a restart fills an allowance up again."""
        for use in earlier:
            is_same = self.usage["id"] == use["id"]
            for field in (use.dtype.names or ())[2:]:
                self.usage[field][is_same] = use[field]
