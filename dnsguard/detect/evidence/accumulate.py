"""The kernel that fills pages of notes from charged queries."""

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
    HASH_PLACES,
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
from dnsguard.jit.primitives import append_bytes, byte, lower_case, to_i64
from dnsguard.jit.set_associative import first_way

_NEW_NAMES, _REPEATS, _TYPE, _CASE, _EDNS, _OTHER = range(len(PARTS))
SUBTREE_LEVELS = 3
EXACT_SUBTREE_NAMES, SUBTREE_SAMPLE_STRIDE = (
    4096,
    31,
)  # Subtrees are summed over the first names, then over a sample.
_WAYS = 8  # Counters in each set of a table.


@inline
def _count(buffer: EvidenceBuffer, page: int, table: int, subject: int, amount: float) -> int:
    """Add to the subject's counter, and return its place, or -1 if it has none.

    In a full set a newcomer wears down the smallest, so the heavy keep their places and sums.
    """
    first = (TABLES * page + table) * COUNTERS + first_way(avalanche(subject), COUNTERS, _WAYS)
    place, is_own = first, False
    for way in range(first, first + _WAYS):
        counter = buffer.counters[way]
        is_own = not counter["count"] or counter["hash"] == subject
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
    counter["hash"] = subject
    counter["count"] += 1
    counter["total"] += amount
    counter["votes"] += amount
    return place


@inline
def _keep_name(
    buffer: EvidenceBuffer, page: int, place: int, text: np.ndarray, at: int, size: int
) -> None:
    start = (page * NAMES + place) * NAME_BYTES
    buffer.names[start] = size
    append_bytes(text, at, size, buffer.names, start + 1)


@inline
def _note_parts(header: np.void, query: np.void, domain: np.void, client: np.void) -> None:
    """A domain's EDNS is beside its total: its clients pay that."""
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
def _note_query(
    buffer: EvidenceBuffer, page: int, query: np.void, time: int, charge: np.void, client_hash: int
) -> None:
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

    place = _count(buffer, page, CLIENTS, client_hash, amount) if is_counted else -1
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
def _note_name(
    buffer: EvidenceBuffer,
    page: int,
    query: np.void,
    text: np.ndarray,
    name_hash: int,
    amount: float,
) -> None:
    header, at, size = buffer.headers[page], query["start"], to_i64(query["name_length"])
    header["named"] += 1
    if header["named"] == 1:
        _keep_name(buffer, page, FIRST_NAME, text, at, size)
    if header["named"] == 1 or amount > header["costliest"]:
        header["costliest"] = amount
        _keep_name(buffer, page, COSTLIEST_NAME, text, at, size)

    hashes, turns, place = header["later_hashes"], header["later_turns"], 0
    for other in range(LATER_NAMES):
        if hashes[other] == name_hash or turns[other] < turns[place]:
            place = other
        if hashes[other] == name_hash:
            break
    hashes[place], turns[place] = name_hash, header["named"]
    _keep_name(buffer, page, LATER_NAME + place, text, at, size)

    short, first = name_hash & 2**HASH_BITS - 1, page * HASH_PLACES
    if short < header["hash_limit"]:
        place = short & HASH_PLACES - 1
        while buffer.hashes[first + place] and buffer.hashes[first + place] != short + 1:
            place = place + 1 & HASH_PLACES - 1
        header["hashes"] += not buffer.hashes[first + place]
        buffer.hashes[first + place] = short + 1


@inline
def _note_subtrees(
    buffer: EvidenceBuffer,
    page: int,
    key: HashKey,
    name: np.ndarray,
    size: int,
    below: int,
    amount: float,
) -> None:
    """`below` of the lower-cased name's bytes lie below its domain."""
    labels = at = 0
    while at < below:
        labels, at = labels + 1, at + 1 + byte(name, at)
    at, highest = 0, 0 if buffer.headers[page]["kind"] == CLIENT else 1
    for level in range(labels, highest - 1, -1):
        if level <= SUBTREE_LEVELS:
            subtree = quick_hash(key, NAME_SEED, name, at, size - at)
            place = _count(buffer, page, SUBTREES, subtree, amount)
            if place >= 0 and buffer.counters[place]["count"] == 1:
                _keep_name(buffer, page, place % COUNTERS, name, at, size - at)
        if level:
            at += 1 + byte(name, at)


class _Rows(NamedTuple):
    queries: Queries
    text: Bytes
    charges: Charges
    stamps: Stamps


@inline
def _note(
    buffer: EvidenceBuffer, page: int, key: HashKey, rows: _Rows, index: int, lowered: np.ndarray
) -> None:
    header, query, stamp = buffer.headers[page], rows.queries[index], rows.stamps[index]
    domain, client = rows.charges[2 * index + DOMAIN], rows.charges[2 * index + CLIENT]
    charge, is_answer = rows.charges[2 * index + header["kind"]], query["content"] == ANSWER
    if stamp["time"] < header["counted_from"] or not (charge["slot"] or is_answer):
        return
    header["rows"] += 1
    # A client gets answers to much that it is not charged for.
    if query["flags"] & HAS_RCODE and (not is_answer or header["kind"] == DOMAIN):
        _count(buffer, page, RCODES, to_i64(query["rcode"]), 1.0)
        header["answer_bytes"] += query["answer_bytes"]
        header["largest_answer"] = max(header["largest_answer"], to_i64(query["answer_bytes"]))
    if is_answer:
        return
    time = query["time"] if query["flags"] & LATE else stamp["time"]
    _note_query(buffer, page, query, time, charge, client["key_hash"])
    _note_parts(header, query, domain, client)
    if query["content"] != QUESTION and not (query["content"] == FORWARDED and domain["burst"]):
        return
    number, size = header["named_before"] + header["named"], to_i64(query["name_length"])
    _count(buffer, page, TYPES, to_i64(query["type"]), 1.0)
    _note_name(buffer, page, query, rows.text, stamp["name_hash"], charge["bytes"])
    if number < EXACT_SUBTREE_NAMES or number % SUBTREE_SAMPLE_STRIDE == 0:
        amount = charge["bytes"] * (1 if number < EXACT_SUBTREE_NAMES else SUBTREE_SAMPLE_STRIDE)
        header["sampled_bytes"] += amount
        lower_case(rows.text, query["start"], size, lowered)
        _note_subtrees(buffer, page, key, lowered, size, size - stamp["key_length"], amount)


@kernel
def _take(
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
    """Note chosen rows from before `until`, and return how many. It stops at a page in `full`."""
    for done in range(len(chosen)):
        index = chosen[done]
        if rows.stamps[index]["time"] >= until or max(full[DOMAIN], full[CLIENT]) >= 0:
            return done
        for kind in range(DOMAIN, CLIENT + 1):
            page = map_get(pages, rows.charges[2 * index + kind]["key_hash"])
            if page >= 0 and (buffer.headers[page]["is_listed"] or not is_batch):
                _note(buffer, page, key, rows, index, lowered)
                header = buffer.headers[page]
                if header["steps"] == STEPS or header["hashes"] == HASH_PLACES // 2:
                    full[kind] = page
    return len(chosen)


class Cursor:
    """A place in some rows, which are noted in order."""

    def __init__(
        self, charged_rows: ChargedRows, chosen: np.ndarray, pages: HashMap, *, is_batch: bool
    ) -> None:
        """A batch is for the pages that were listed when it came. Other rows are for one page."""
        self._rows = _Rows(
            charged_rows.batch.rows,
            charged_rows.batch.text,
            charged_rows.charges.reshape(-1),
            charged_rows.stamps,
        )
        self._pages, self._is_batch, self.chosen = pages, is_batch, chosen

    def advance(self, buffer: EvidenceBuffer, key: HashKey, until: int) -> list[int]:
        """As far as a time, or to some pages that must be emptied first, which it returns."""
        if not len(self.chosen) or self._rows.stamps["time"][self.chosen[0]] >= until:
            return []
        lowered, full = np.empty(NAME_BYTES, np.uint8), np.full(2, -1)
        arguments = self.chosen, self._pages, self._is_batch, until, lowered, full
        self.chosen = self.chosen[_take(buffer, key, self._rows, *arguments) :]
        return [page for page in full.tolist() if page >= 0]
