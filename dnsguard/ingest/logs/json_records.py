"""Parse JSON records: Zeek, Suricata EVE versions 2 and 3, and journald and Docker wrappers."""

import numpy as np

from dnsguard.core.batch import ANSWER, GARBAGE, QUESTION
from dnsguard.core.times import SECOND
from dnsguard.ingest.logs.json_scanner import decode, next_item, read_object
from dnsguard.ingest.logs.keywords import (
    keyword_number,
    keyword_table,
    numbered,
    set_rcode,
    set_type,
)
from dnsguard.ingest.logs.log_formats import EVE, ZEEK, Workspace
from dnsguard.ingest.logs.record_fields import (
    ANSWERS,
    CLIENT,
    ID,
    NAME,
    PORT,
    RCODE,
    SERVER,
    SERVER_PORT,
    TIME,
    TYPE,
    ZEEK_FIELDS,
    add_zeek_answer,
    fill_row,
    has,
    keep_zeek_nameless,
    span,
    zeek_name,
)
from dnsguard.ingest.logs.text_fields import BARE_HEX_ESCAPES, keep_name, read_number, read_time
from dnsguard.ingest.logs.timestamps import ABSOLUTE, NO_TIMESTAMP, read_timestamp, timestamp_flags
from dnsguard.ingest.reader import CLIENT_QUERY, CLIENT_RESPONSE, is_best_record_kind
from dnsguard.ingest.sink import (
    MAX_EXTRA_QUESTIONS,
    Sink,
    blank_row,
    keep_nameless,
    keep_unread,
    row_for_next_question,
)
from dnsguard.ingest.stats import (
    COUNTED_SEPARATELY,
    MALFORMED,
    NO_NAME,
    OTHER_LINE,
    RESPONSE,
    TOO_LONG,
    USED,
)
from dnsguard.jit import inline, noinline

_MORE_KEYS = "event_type dns type id rrname rrtype queries rdata MESSAGE|log"
_EVENT_TYPE, _DNS, _DIRECTION, _EVE_ID, _RRNAME, _RRTYPE, _QUERIES, _RDATA, MESSAGE = range(
    len(ZEEK_FIELDS), len(ZEEK_FIELDS) + len(_MORE_KEYS.split())
)
_KEYS = keyword_table(
    numbered(0, " ".join(f"{key}|{key.replace('.', '_')}" for key in ZEEK_FIELDS))
    | numbered(len(ZEEK_FIELDS), _MORE_KEYS)
    | {"src_ip": CLIENT, "src_port": PORT, "dest_ip": SERVER, "dest_port": SERVER_PORT}
    | dict.fromkeys(("timestamp", "time", "__REALTIME_TIMESTAMP"), MESSAGE + 1)
)
_OTHER_TIME = MESSAGE + 1
_IS_DNS, _REQUEST, _ANSWER_2, _RESPONSE_3 = range(4)
_VALUES = keyword_table(numbered(0, "dns query|request answer response"))


@inline
def _index_object(data: np.ndarray, at: int, end: int, spans: np.ndarray) -> int:
    """Clear `spans`, index the JSON object at `at`, and return its end offset, or -1."""
    for place in range(2 * _OTHER_TIME + 2):
        spans[place] = 0
    return read_object(data, at, end, _KEYS, spans)


@noinline
def index_record(data: np.ndarray, at: int, end: int, spans: np.ndarray) -> tuple[bool, int, int]:
    """Index a record's fields. Return whether it is valid, and its timestamp's kind and value."""
    if _index_object(data, at, end, spans) < 0:
        return False, NO_TIMESTAMP, -1
    at, end = span(spans, TIME if has(spans, TIME) else _OTHER_TIME)
    kind, time, _ = read_timestamp(data, at, end)
    if kind != NO_TIMESTAMP:
        return True, kind, time
    # An integer is Zeek's milliseconds or the journal's microseconds. With exactly ten digits,
    # however, it is seconds from which some tool has stripped the `.0`.
    whole, unit = read_number(data, at, end), 10**6 if has(spans, TIME) else 10**3
    if whole < 0 or end - at == 10:
        time = read_time(data, at, end)
    elif whole < 2**32 * SECOND // unit:
        time = whole * unit
    return True, ABSOLUTE if time >= 0 else NO_TIMESTAMP, time


@inline
def is_wrapper(spans: np.ndarray) -> bool:
    """Return whether the record only wraps another log line, as journald's and Docker's do."""
    return has(spans, MESSAGE) and not has(spans, CLIENT)


@inline
def _swap(spans: np.ndarray, one: int, other: int) -> None:
    for side in range(2):
        first, second = 2 * one + side, 2 * other + side
        spans[first], spans[second] = spans[second], spans[first]


@noinline
def read_record(data: np.ndarray, kind: int, time: int, work: Workspace, sink: Sink) -> int:
    """Parse the record that `index_record` has indexed into the sink, and return its outcome."""
    spans, direction = work.spans, -1
    if has(spans, _EVENT_TYPE):
        at, end = span(spans, _EVENT_TYPE)
        # Suricata's alerts repeat the `dns` object, and must not be counted again.
        if keyword_number(_VALUES, data, at, end) != _IS_DNS:
            return OTHER_LINE
        work.seen[EVE] = 1
        at, end = span(spans, _DNS)
        is_whole = read_object(data, at, end, _KEYS, spans) >= 0
        at, end = span(spans, _DIRECTION)
        direction = keyword_number(_VALUES, data, at, end)
        if not is_whole or direction < _REQUEST:
            return MALFORMED
        _swap(spans, ID, _EVE_ID)
        if direction == _RESPONSE_3:
            _swap(spans, CLIENT, SERVER)
            _swap(spans, PORT, SERVER_PORT)
    elif has(spans, CLIENT) and (has(spans, NAME) or has(spans, TYPE) or has(spans, ID)):
        work.seen[ZEEK] = 1
    else:
        return OTHER_LINE

    row = blank_row(sink, time)
    row["flags"] = timestamp_flags(kind)
    at, end = zeek_name(spans)
    if direction == _REQUEST:
        at, end = span(spans, _QUERIES if has(spans, _QUERIES) else _RRNAME)
    outcome = fill_row(data, spans, end - at, work.address, sink, row)
    if outcome != USED:
        return outcome
    if direction >= 0:
        return _read_eve(data, direction == _REQUEST, work, sink, row)
    if not end:
        return keep_zeek_nameless(spans, sink, row)
    add_zeek_answer(data, spans, row)
    size = decode(data, at, end, work.name)
    return keep_name(work.name, 0, size, BARE_HEX_ESCAPES, sink, row, QUESTION)


@inline
def _answer_bytes(data: np.ndarray, work: Workspace) -> int:
    """Return the total length of the `rdata` text in an EVE record's answers, up to 65,535."""
    (at, end), total = span(work.spans, ANSWERS), 0
    while 0 < at < end:
        at = _index_object(data, next_item(data, at, end), end, work.inner_spans)
        first, last = span(work.inner_spans, _RDATA)
        total += last - first
    return min(total, 0xFFFF)


@inline
def _read_eve(data: np.ndarray, is_request: bool, work: Workspace, sink: Sink, row: np.void) -> int:
    """Keep a row for each question of a Suricata EVE record, and return the record's outcome."""
    content = (
        QUESTION
        if is_best_record_kind(work.best, CLIENT_QUERY if is_request else CLIENT_RESPONSE)
        else ANSWER
    )
    if not is_request:
        at, end = span(work.spans, RCODE)
        set_rcode(data, at, end, row)
        row["answer_bytes"] = _answer_bytes(data, work)
    (item, stop), outcome = span(work.spans, _QUERIES), NO_NAME if is_request else RESPONSE
    question = work.inner_spans if stop else work.spans  # EVE version 3 has a list of questions.
    for count in range(1 + MAX_EXTRA_QUESTIONS + 1):
        if stop:
            item = _index_object(data, next_item(data, item, stop), stop, question)
        at, end = span(question, _RRNAME)
        if item < 0 or not end:
            break
        if count:
            row = row_for_next_question(sink, row)
        if count > MAX_EXTRA_QUESTIONS:
            return keep_unread(sink, row, stop - at, GARBAGE, TOO_LONG)
        first, last = span(question, _RRTYPE)
        set_type(data, first, last, row)
        size = decode(data, at, end, work.name)
        outcome = keep_name(work.name, 0, size, BARE_HEX_ESCAPES, sink, row, content)
        if not stop or content == ANSWER:
            break
        sink.counts[outcome] += 1
        outcome = COUNTED_SEPARATELY
    return keep_nameless(sink, row, NO_NAME) if outcome == NO_NAME else outcome
