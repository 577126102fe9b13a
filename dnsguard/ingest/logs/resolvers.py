"""Parse the query log messages of BIND, Unbound, dnsmasq and CoreDNS.

Each format's parser starts after the line's prefix and fills in the row. It returns the start and
end of the query name, or the negated outcome and 0 if the line gives no query.
"""

import numpy as np

from dnsguard.core.batch import QUESTION
from dnsguard.core.names import MAX_NAME
from dnsguard.ingest.logs.keywords import keyword_number, keyword_table, set_rcode, set_type
from dnsguard.ingest.logs.line_prefix import KEYWORDS, QUERY_WORD, RESPONSE_WORD
from dnsguard.ingest.logs.log_formats import BIND, COREDNS, DNSMASQ, UNBOUND, Workspace
from dnsguard.ingest.logs.text_fields import (
    BACKSLASH,
    COLON,
    DOT,
    NO_ESCAPES,
    QUOTE,
    SPACE,
    ZONE_ESCAPES,
    find,
    find_either,
    keep_name,
    peek,
    read_address,
    read_number,
)
from dnsguard.ingest.reader import CLIENT_QUERY, CLIENT_RESPONSE, is_best_record_kind
from dnsguard.ingest.sink import Sink, keep_nameless
from dnsguard.ingest.stats import LOST, MALFORMED, NO_NAME, NO_TIME, OTHER_LINE, RESPONSE
from dnsguard.jit import inline, noinline
from dnsguard.jit.primitives import byte, load_part, to_i64

_AT, _HASH, _OPEN, _CLOSE, _UNKNOWN, _TRUNCATED = b"@#[]?&"
_UNREADABLE = 0, -1  # Returned as the name's span if only the line's client can be read.
_FROM = int.from_bytes(b" from ", "little")
_UNPRINTABLE, _ENTRIES_LOST = range(2)
_PHRASES = keyword_table({"<name unprintable>": _UNPRINTABLE, "log entries lost": _ENTRIES_LOST})


@noinline
def _word_after(data: np.ndarray, at: int, end: int, skipped: int) -> tuple[int, int]:
    """Return the span of the word after the space at `at`, first skipping `skipped` words.

    The span is empty if the line has too few words.
    """
    start = at
    for _ in range(skipped + 1):
        start = min(at + 1, end)
        at = find(data, start, end, SPACE)
    return start, at


@noinline
def _set_client(data: np.ndarray, at: int, end: int, scratch: np.ndarray, row: np.void) -> bool:
    """Set the row's client address from text, and return whether the address is valid."""
    is_address, row["client_hi"], row["client_lo"] = read_address(data, at, end, scratch)
    row["server_hi"] = row["server_lo"] = 0  # The server is the resolver that wrote the log.
    return is_address


@inline
def _read_bind(
    data: np.ndarray, at: int, end: int, work: Workspace, row: np.void
) -> tuple[int, int]:
    """Parse a BIND query message, and return the span of the query name.

    Example: `@0x7f 192.0.2.7#40001 (NAME): view lan: query: NAME IN TXT +E(0)K (192.0.2.53)`

    Infoblox logs a response in this format too, with `response: NOERROR` after the type.
    """
    client, stop = _word_after(data, at - 1, end, int(peek(data, at, end) == _AT))
    client_end = find(data, client, stop, _HASH)
    while keyword_number(KEYWORDS, data, at, stop) != QUERY_WORD or byte(data, at - 2) != COLON:
        if stop == end:
            return -OTHER_LINE, 0
        at, stop = _word_after(data, stop, end, 0)
    name, name_end = _word_after(data, stop, end, 0)
    at, stop = _word_after(data, name_end, end, 1)
    if not _set_client(data, client, client_end, work.address, row):
        return -MALFORMED, 0
    if at == stop:
        return _UNREADABLE
    set_type(data, at, stop, row)
    at, stop = _word_after(data, stop, end, 0)
    is_response = keyword_number(KEYWORDS, data, at, stop) == RESPONSE_WORD
    if not is_best_record_kind(work.best, CLIENT_RESPONSE if is_response else CLIENT_QUERY):
        return -RESPONSE, 0
    if is_response:
        at, stop = _word_after(data, stop, end, 0)
        set_rcode(data, at, stop, row)
    return name, name_end


@inline
def _read_unbound(
    data: np.ndarray, at: int, end: int, work: Workspace, row: np.void
) -> tuple[int, int]:
    """Parse an Unbound query or reply message, and return the span of the query name.

    A query is `192.0.2.7 NAME. TXT IN`, and a reply adds `NOERROR 0.004 0 90`.
    """
    at, stop = _word_after(data, at - 1, end, 0)
    if not _set_client(data, at, stop, work.address, row):
        return -OTHER_LINE, 0
    name, name_end = _word_after(data, stop, end, 0)
    at, stop = _word_after(data, name_end, end, 0)
    last = peek(data, name_end - 1, end)
    if stop == end or (last != DOT and last != _TRUNCATED):
        return _UNREADABLE
    set_type(data, at, stop, row)
    at, stop = _word_after(data, stop, end, 1)
    if not is_best_record_kind(work.best, CLIENT_QUERY if at == stop else CLIENT_RESPONSE):
        return -RESPONSE, 0
    set_rcode(data, at, stop, row)
    unknown = to_i64(row["unknown_bytes"])
    # Before 1.23, Unbound writes `&` for the last label of a name of the maximum length.
    if last == _TRUNCATED:
        unknown += max(MAX_NAME - (name_end - name), 0)
    for place in range(name, name_end):  # Unbound writes `?` for any of some 190 byte values.
        unknown += byte(data, place) == _UNKNOWN
    row["unknown_bytes"] = min(unknown, 255)
    return name, name_end


@inline
def _read_dnsmasq(
    data: np.ndarray, at: int, end: int, work: Workspace, row: np.void
) -> tuple[int, int]:
    """Parse a dnsmasq query message, and return the span of the query name.

    The message is `[TXT] NAME from 192.0.2.7`, where the name may hold any text. For type 0,
    dnsmasq omits the type and its brackets.
    """
    has_type, name_end = peek(data, at, end) == _OPEN, end - 6
    type_end = find(data, at, end, _CLOSE) if has_type else at - 1
    while name_end > type_end and load_part(data, name_end, 6) != _FROM:
        name_end -= 1
    client, stop = _word_after(data, name_end + 5, end, 0)
    if name_end <= type_end or not _set_client(data, client, stop, work.address, row):
        return -(MALFORMED if has_type else OTHER_LINE), 0
    if has_type:
        set_type(data, at + 1, type_end, row)
    return min(type_end + 2, name_end), name_end


@inline
def _read_coredns(
    data: np.ndarray, at: int, end: int, work: Workspace, row: np.void
) -> tuple[int, int]:
    """Parse a CoreDNS query message, and return the span of the query name.

    Example: `[2001:db8::7]:40001 - 7 "TXT IN NAME. udp 45 false 512" NOERROR qr,rd,ra 90 0.004s`
    """
    is_ipv6 = byte(data, at) == _OPEN
    client_end = find(data, at, end, _CLOSE if is_ipv6 else COLON)
    if not _set_client(data, at + is_ipv6, client_end, work.address, row):
        return -OTHER_LINE, 0
    at, stop = _word_after(data, find(data, client_end, end, QUOTE), end, 0)
    set_type(data, at, stop, row)
    name, _ = _word_after(data, stop, end, 1)
    name_end = find_either(data, name, end, SPACE, BACKSLASH)
    while peek(data, name_end, end) == BACKSLASH:
        name_end = find_either(data, name_end + 2, end, SPACE, BACKSLASH)
    if name_end == end:
        return _UNREADABLE
    at, stop = _word_after(data, find(data, name_end, end, QUOTE) + 1, end, 0)
    set_rcode(data, at, stop, row)
    at, stop = _word_after(data, stop, end, 1)
    row["answer_bytes"] = min(max(read_number(data, at, stop), 0), 0xFFFF)
    return name, name_end


@noinline
def read_resolver_line(
    data: np.ndarray, at: int, end: int, log_format: int, work: Workspace, sink: Sink, row: np.void
) -> int:
    """Parse a resolver's log message into `row`, keep any query, and return the outcome."""
    if log_format == BIND:
        name, name_end = _read_bind(data, at, end, work, row)
    elif log_format == UNBOUND:
        name, name_end = _read_unbound(data, at, end, work, row)
    elif log_format == COREDNS:
        name, name_end = _read_coredns(data, at, end, work, row)
    else:
        name, name_end = _read_dnsmasq(data, at, end, work, row)
    if name < 0:
        return -name
    work.seen[log_format] = 1
    if row["time"] < 0:
        return NO_TIME
    if name_end < 0:
        return keep_nameless(sink, row, MALFORMED)
    if log_format == DNSMASQ and keyword_number(_PHRASES, data, name, name_end) == _UNPRINTABLE:
        return keep_nameless(sink, row, NO_NAME)
    escapes = ZONE_ESCAPES if log_format in (BIND, COREDNS) else NO_ESCAPES
    return keep_name(data, name, name_end, escapes, sink, row, QUESTION)


@inline
def count_lost_lines(data: np.ndarray, at: int, end: int, sink: Sink) -> None:
    """Count the lines that dnsmasq reports as lost: `overflow: 12 log entries lost`.

    `at` is the offset of the number.
    """
    at, stop = _word_after(data, at - 1, end, 0)
    if keyword_number(_PHRASES, data, stop + 1, end) == _ENTRIES_LOST:
        sink.counts[LOST] += min(max(read_number(data, at, stop), 0), 2**32)
