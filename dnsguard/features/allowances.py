"""Matches queries to the configured allowances, and tracks each allowance's daily usage."""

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

# Usage is kept for the latest day, and for one earlier day so that a backlog can be counted.
_USAGE = [("day", "<i8"), ("used", "<f8"), ("earlier_day", "<i8"), ("earlier_used", "<f8")]
USAGE_ROW = np.dtype([("id", "<i8"), ("limit", "<f8"), *_USAGE])
UsageRows = Annotated[np.ndarray, USAGE_ROW]
Matches = Annotated[np.ndarray, np.int16]  # For each query, a row of the usage table, or -1.
# `next` is the row of the next allowance with the same suffix, or -1.
_CONDITIONS = np.dtype(
    [(field, "i8") for field in ("first_network", "networks", "ends_at", "next")]
)
_NAME_LENGTHS = 256


class _Matcher(NamedTuple):
    hash_key: HashKey
    first_rows: HashMap  # Maps the hash of a suffix to the row of its first allowance.
    has_length: Bytes  # By length, whether any suffix is that long. This saves most hashing.
    conditions: Annotated[np.ndarray, _CONDITIONS]
    networks: Annotated[np.ndarray, NETWORK]
    lowered: Bytes  # Room for one name in lower case.


@inline
def _applies(matcher: _Matcher, conditions: np.void, query: np.void) -> bool:
    """Return whether an allowance is unexpired at a query's time and covers the query's client."""
    if query["time"] // SECOND >= conditions["ends_at"]:
        return False
    for place in range(
        conditions["first_network"], conditions["first_network"] + conditions["networks"]
    ):
        if is_within(matcher.networks[place], query["client_hi"], query["client_lo"]):
            return True
    return not conditions["networks"]


@inline
def _row_for(matcher: _Matcher, query: np.void, text: np.ndarray, at: int) -> int:
    """Return the row of the allowance that applies to a query, or -1.

    The lower-cased name starts at `text[at]`. Its suffixes are tried from longest to shortest.
    """
    end = at + to_i64(query["name_length"])
    while at <= end:
        if byte(matcher.has_length, end - at):
            suffix = hash_bytes(matcher.hash_key, NAME_SEED, text, at, end - at)
            row = map_get(matcher.first_rows, suffix)
            while row >= 0:
                if _applies(matcher, matcher.conditions[row], query):
                    return row
                row = matcher.conditions[row]["next"]
        at += 1 + (byte(text, at) if at < end else 0)
    return -1


@kernel
def _match_queries(
    rows: Queries, text: Bytes, names: NameRows, matcher: _Matcher, out: Matches
) -> int:
    """Write the row of each query's allowance to `out`, or -1 if no allowance applies."""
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
    """Build the kernel's tables for allowances, each of which comes with its clients' networks.

    Allowances for the same name are chained in the order given.
    """
    conditions, first_rows = np.zeros(len(allowances), _CONDITIONS), dict[bytes, int]()
    for row, (allowance, _) in reversed(list(enumerate(allowances))):
        conditions["next"][row] = first_rows.get(name := allowance.name(), -1)
        first_rows[name] = row
    conditions["networks"] = [len(networks) for _, networks in allowances]
    conditions["first_network"] = np.cumsum(conditions["networks"]) - conditions["networks"]
    conditions["ends_at"] = [allowance.ends_at() for allowance, _ in allowances]
    lengths = np.fromiter(map(len, first_rows), np.int64)
    hashes = np.empty_like(lengths)
    _hash_suffixes(np.frombuffer(b"".join(first_rows), np.uint8), lengths, key, hashes)
    return _Matcher(
        key,
        HashMap.from_pairs(hashes, np.fromiter(first_rows.values(), np.int64)),
        np.isin(np.arange(_NAME_LENGTHS), lengths).view(np.uint8),
        conditions,
        network_rows([network for _, own in allowances for network in own]),
        np.empty(_NAME_LENGTHS + BLOCK, np.uint8),
    )


@inline
def consume_allowance(usage_row: np.void, time: int, amount: float) -> bool:
    """Return whether `amount` bytes fit in an allowance on the day of `time`; if so, use them."""
    day = time // (DAY_SECONDS * SECOND)
    if day > usage_row["day"]:
        usage_row["earlier_day"], usage_row["earlier_used"] = usage_row["day"], usage_row["used"]
        usage_row["day"], usage_row["used"] = day, 0
    if day < usage_row["day"] and day != usage_row["earlier_day"]:
        usage_row["earlier_day"], usage_row["earlier_used"] = day, 0
    is_latest = day == usage_row["day"]
    if (usage_row["used"] if is_latest else usage_row["earlier_used"]) + amount > usage_row[
        "limit"
    ]:
        return False
    usage_row["used"] += amount * is_latest
    usage_row["earlier_used"] += amount * (not is_latest)
    return True


class Allowances:
    """The configured allowances and their usage.

    A query comes under at most one allowance: of those that apply, the one with the longest suffix,
    with ties going to the first configured.
    """

    def __init__(
        self, allowances: Sequence[tuple[Allowance, list[Network]]], hash_key: HashKey
    ) -> None:
        self.usage = np.zeros(len(allowances), USAGE_ROW)
        if not allowances:
            return
        self._matcher = _matcher(allowances, hash_key)
        self.usage["limit"] = [allowance.daily_bytes() for allowance, _ in allowances]
        for usage_row, (allowance, _) in zip(self.usage, allowances, strict=True):
            digest = hashlib.sha256(repr((allowance.name(), allowance.clients)).encode()).digest()
            usage_row["id"] = int.from_bytes(digest[:7])

    def matches(self, batch: Batch, names: np.ndarray) -> np.ndarray:
        """Return each query's allowance row or -1, or an empty array if none is configured."""
        out = np.empty(len(batch) if len(self.usage) else 0, np.int16)
        if len(out):
            _match_queries(batch.rows, batch.text, names, self._matcher, out)
        return out

    def restore_usage(self, earlier: Iterable[np.void]) -> None:
        """Carry earlier usage over, so that neither a reload nor a restart refills an allowance."""
        for usage_row in earlier:
            is_same = self.usage["id"] == usage_row["id"]
            for field in (usage_row.dtype.names or ())[2:]:
                self.usage[field][is_same] = usage_row[field]
