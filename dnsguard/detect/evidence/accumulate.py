"""The kernel that adds charged queries to their incidents' pages of the evidence buffer."""

import math
from typing import NamedTuple

import numpy as np

from dnsguard.core.batch import ANSWER, FORWARDED, HAS_RCODE, LATE, QUESTION, Queries
from dnsguard.core.keys import CLIENT, DOMAIN
from dnsguard.core.times import SECOND
from dnsguard.detect.evidence.buffer import (
    CLIENTS,
    COSTLIEST_NAME,
    COUNTERS,
    FIRST_NAME,
    HASH_BITS,
    HASH_SLOTS,
    LATER_NAME,
    LATER_NAMES,
    NAME_BYTES,
    NAMES,
    PARTS,
    RCODES,
    STEPS,
    SUBTREES,
    TABLES,
    TYPES,
    EvidenceBuffer,
)
from dnsguard.detect.evidence.lookback import ChargedRows, Stamps
from dnsguard.features.meter.charge import Charges, is_redundant_forward
from dnsguard.jit import Bytes, Ints, inline, kernel
from dnsguard.jit.hashing import NAME_SEED, HashKey, avalanche, quick_hash
from dnsguard.jit.hashmap import HashMap, map_get
from dnsguard.jit.primitives import byte, copy_padded, lower_case, to_i64
from dnsguard.jit.set_associative import set_start

_NEW_NAMES, _REPEATS, _TYPE, _CASE, _EDNS, _OTHER = range(len(PARTS))
SUBTREE_LEVELS = 3
# Subtrees are summed exactly over an incident's first names, and then over one name in each stride.
EXACT_SUBTREE_NAMES, SUBTREE_SAMPLE_STRIDE = 4096, 31
_WAYS = 8  # The tables are set-associative, with this many counters in each set.


@inline
def _add_to_counter(buffer: EvidenceBuffer, page: int, table: int, item: int, amount: float) -> int:
    """Add an amount to an item's heavy-hitter counter. Return its index, or -1 if it has none.

    If the item's set is full, the amount is taken from the votes of the counter with the fewest,
    and the item gets that counter once the votes fall below 0. So heavy items keep their counters
    and their sums.
    """
    first = (TABLES * page + table) * COUNTERS + set_start(avalanche(item), COUNTERS, _WAYS)
    place, is_own = first, False
    for way in range(first, first + _WAYS):
        counter = buffer.counters[way]
        is_own = not counter["count"] or counter["hash"] == item
        if is_own or counter["votes"] < buffer.counters[place]["votes"]:
            place = way
        if is_own:
            break
    counter = buffer.counters[place]
    if not is_own:
        counter["votes"] -= amount
        if counter["votes"] >= 0:
            return -1
        counter["count"] = counter["total"] = counter["votes"] = 0
    counter["hash"] = item
    counter["count"] += 1
    counter["total"] += amount
    counter["votes"] += amount
    return place


@inline
def _store_name(
    buffer: EvidenceBuffer, page: int, place: int, text: np.ndarray, at: int, size: int
) -> None:
    """Copy a name from `text` to an index of the page's stored names."""
    start = (page * NAMES + place) * NAME_BYTES
    buffer.names[start] = size
    copy_padded(text, at, size, buffer.names, start + 1)


@inline
def _add_parts(header: np.void, query: np.void, domain: np.void, client: np.void) -> None:
    """Split a query's charge among the `PARTS` of a page's header.

    For a domain, the EDNS part is not included in the total, because the clients are charged for
    it.
    """
    parts, is_client = header["parts"], header["kind"] == CLIENT
    edns = client["non_question_bits"] / 8 if client["slot"] else 0.0
    own_case = client["case_bits"] / 8 if client["slot"] and is_client else 0.0
    other = query["unread_bytes"] * is_client
    parts[_EDNS] += edns
    parts[_CASE] += own_case
    parts[_OTHER] += other
    named = client["bytes"] - edns - own_case - other if is_client else domain["bytes"]
    if domain["slot"] and named > 1e-3:
        for_type = min(-math.log2(float(domain["type_probability"])) / 8, named)
        case = min(domain["case_bits"] / 8, named - for_type)
        parts[_TYPE] += for_type
        parts[_CASE] += case
        parts[_NEW_NAMES if domain["burst"] > 0 else _REPEATS] += named - for_type - case


@inline
def _add_query(
    buffer: EvidenceBuffer, page: int, query: np.void, time: int, charge: np.void, client_hash: int
) -> None:
    """Add a query to a page's totals, timeline and table of clients."""
    header, amount = buffer.headers[page], charge["bytes"]
    is_counted = header["kind"] == CLIENT or not is_redundant_forward(query, charge)
    if not header["steps"]:
        header["first_time"], header["first_seen"] = time, charge["first_seconds"]
    header["first_time"] = min(header["first_time"], time)
    header["last_time"] = max(header["last_time"], time)
    header["sensors"][query["sensor"]] = 1
    header["queries"] += is_counted
    header["total"] += amount

    step = buffer.steps[page * STEPS + max(header["steps"] - 1, 0)]
    if (
        not header["steps"]
        or not 0 <= time - step["start"] * SECOND < header["step_seconds"] * SECOND
    ):
        step = buffer.steps[page * STEPS + header["steps"]]
        step["start"] = time // SECOND // header["step_seconds"] * header["step_seconds"]
        header["steps"] += 1
    step["queries"] += is_counted
    step["bytes"] += amount

    place = _add_to_counter(buffer, page, CLIENTS, client_hash, amount) if is_counted else -1
    if place >= 0:
        client = buffer.counters[place]
        if client["count"] == 1 or amount > client["costliest"]:
            client["costliest"], client["time"], client["port"] = (
                amount,
                query["time"],
                query["port"],
            )
            client["client_hi"], client["client_lo"] = (
                query["client_hi"],
                query["client_lo"],
            )


@inline
def _add_name(
    buffer: EvidenceBuffer,
    page: int,
    query: np.void,
    text: np.ndarray,
    name_hash: int,
    amount: float,
) -> None:
    """Add a query's name to a page's example names and to its set of distinct name hashes."""
    header, at, size = buffer.headers[page], query["start"], to_i64(query["name_length"])
    header["named"] += 1
    if header["named"] == 1:
        _store_name(buffer, page, FIRST_NAME, text, at, size)
    if header["named"] == 1 or amount > header["costliest"]:
        header["costliest"] = amount
        _store_name(buffer, page, COSTLIEST_NAME, text, at, size)

    hashes, turns, place = header["later_hashes"], header["later_last_seen"], 0
    for other in range(LATER_NAMES):
        if hashes[other] == name_hash or turns[other] < turns[place]:
            place = other
        if hashes[other] == name_hash:
            break
    hashes[place], turns[place] = name_hash, header["named"]
    _store_name(buffer, page, LATER_NAME + place, text, at, size)

    short_hash, first = name_hash & 2**HASH_BITS - 1, page * HASH_SLOTS
    if short_hash < header["hash_limit"]:
        place = short_hash & HASH_SLOTS - 1
        while buffer.hashes[first + place] and buffer.hashes[first + place] != short_hash + 1:
            place = place + 1 & HASH_SLOTS - 1
        header["hashes"] += not buffer.hashes[first + place]
        buffer.hashes[first + place] = short_hash + 1


@inline
def _add_subtrees(
    buffer: EvidenceBuffer,
    page: int,
    key: HashKey,
    name: np.ndarray,
    size: int,
    below: int,
    amount: float,
) -> None:
    """Add an amount to each subtree that holds the name, to `SUBTREE_LEVELS` below its domain.

    `name` is in lower case, and its first `below` bytes are the labels below the domain. The domain
    itself counts as a subtree only in a client's page.
    """
    labels = at = 0
    while at < below:
        labels, at = labels + 1, at + 1 + byte(name, at)
    at, highest = 0, 0 if buffer.headers[page]["kind"] == CLIENT else 1
    for level in range(labels, highest - 1, -1):
        if level <= SUBTREE_LEVELS:
            subtree = quick_hash(key, NAME_SEED, name, at, size - at)
            place = _add_to_counter(buffer, page, SUBTREES, subtree, amount)
            if place >= 0 and buffer.counters[place]["count"] == 1:
                _store_name(buffer, page, place % COUNTERS, name, at, size - at)
        if level:
            at += 1 + byte(name, at)


class _Rows(NamedTuple):
    queries: Queries
    text: Bytes
    charges: Charges
    stamps: Stamps


@inline
def _add_row(
    buffer: EvidenceBuffer, page: int, key: HashKey, rows: _Rows, index: int, lowered: np.ndarray
) -> None:
    """Add one query or response to a page. `lowered` is scratch space for a name."""
    header, query, stamp = buffer.headers[page], rows.queries[index], rows.stamps[index]
    domain, client = rows.charges[2 * index + DOMAIN], rows.charges[2 * index + CLIENT]
    charge, is_answer = rows.charges[2 * index + header["kind"]], query["content"] == ANSWER
    if stamp["time"] < header["counted_from"] or not (charge["slot"] or is_answer):
        return
    header["rows"] += 1
    # Separate responses count only for a domain, because a client also gets responses to many
    # queries that it is not charged for.
    if query["flags"] & HAS_RCODE and (not is_answer or header["kind"] == DOMAIN):
        _add_to_counter(buffer, page, RCODES, to_i64(query["rcode"]), 1.0)
        header["answer_bytes"] += query["answer_bytes"]
        header["largest_answer"] = max(header["largest_answer"], to_i64(query["answer_bytes"]))
    if is_answer:
        return
    time = query["time"] if query["flags"] & LATE else stamp["time"]
    _add_query(buffer, page, query, time, charge, client["key_hash"])
    _add_parts(header, query, domain, client)
    if query["content"] != QUESTION and not (query["content"] == FORWARDED and domain["burst"]):
        return
    number, size = header["named_before"] + header["named"], to_i64(query["name_length"])
    _add_to_counter(buffer, page, TYPES, to_i64(query["type"]), 1.0)
    _add_name(buffer, page, query, rows.text, stamp["name_hash"], charge["bytes"])
    if number < EXACT_SUBTREE_NAMES or number % SUBTREE_SAMPLE_STRIDE == 0:
        amount = charge["bytes"] * (1 if number < EXACT_SUBTREE_NAMES else SUBTREE_SAMPLE_STRIDE)
        header["sampled_bytes"] += amount
        lower_case(rows.text, query["start"], size, lowered)
        _add_subtrees(buffer, page, key, lowered, size, size - stamp["key_length"], amount)


@kernel
def _add_rows(
    buffer: EvidenceBuffer,
    key: HashKey,
    rows: _Rows,
    chosen: Ints,
    pages: HashMap,
    is_batch: int,
    until: int,
    lowered: Bytes,
    full: Ints,
) -> int:
    """Add the chosen rows from before `until` to their keys' pages. Return how many were read.

    Stop early when a page fills, and write that page's number to `full`, by kind of key.
    """
    for done in range(len(chosen)):
        index = chosen[done]
        if rows.stamps[index]["time"] >= until or max(full[DOMAIN], full[CLIENT]) >= 0:
            return done
        for kind in range(DOMAIN, CLIENT + 1):
            page = map_get(pages, rows.charges[2 * index + kind]["key_hash"])
            if page >= 0 and (buffer.headers[page]["is_listed"] or not is_batch):
                _add_row(buffer, page, key, rows, index, lowered)
                header = buffer.headers[page]
                if header["steps"] == STEPS or header["hashes"] == HASH_SLOTS // 2:
                    full[kind] = page
    return len(chosen)


class Cursor:
    """A position in a list of chosen rows, which are added to their pages in order."""

    def __init__(
        self, charged_rows: ChargedRows, chosen: np.ndarray, pages: HashMap, *, is_batch: bool
    ) -> None:
        """`pages` maps key hashes to page numbers.

        With `is_batch`, the rows are a new batch, and go only to pages whose `is_listed` is set.
        Otherwise the rows are one key's lookback, and go to that key's page.
        """
        self._rows = _Rows(
            charged_rows.batch.rows,
            charged_rows.batch.text,
            charged_rows.charges.reshape(-1),
            charged_rows.stamps,
        )
        self._pages, self._is_batch, self.chosen = pages, is_batch, chosen

    def advance(self, buffer: EvidenceBuffer, key: HashKey, until: int) -> list[int]:
        """Add the rows from before `until` to their pages, stopping early if a page fills.

        Return the full pages, which must be flushed before the next call.
        """
        if not len(self.chosen) or self._rows.stamps["time"][self.chosen[0]] >= until:
            return []
        lowered, full = np.empty(NAME_BYTES, np.uint8), np.full(2, -1)
        arguments = self.chosen, self._pages, self._is_batch, until, lowered, full
        self.chosen = self.chosen[_add_rows(buffer, key, self._rows, *arguments) :]
        return [page for page in full.tolist() if page >= 0]
