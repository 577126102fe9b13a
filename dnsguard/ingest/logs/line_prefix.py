"""Skip the prefix that syslog, journald or a container adds to a line, and find the message.

The attacker controls part of many lines, such as the query name. A message is therefore recognised
only by how it starts. After the program's tag, the search ends at the first word that cannot be
part of a prefix.
"""

import codecs

import numpy as np

from dnsguard.core.times import SECOND
from dnsguard.ingest.logs.json_scanner import OPEN_OBJECT
from dnsguard.ingest.logs.keywords import keyword_number, keyword_table, numbered
from dnsguard.ingest.logs.log_formats import BIND, COREDNS, DNSMASQ, UNBOUND
from dnsguard.ingest.logs.text_fields import COLON, DOT, SPACE, find, is_digit, peek, read_time
from dnsguard.ingest.logs.timestamps import ABSOLUTE, NO_TIMESTAMP, read_timestamp
from dnsguard.jit import inline, noinline
from dnsguard.jit.primitives import byte, load_part

MAX_PREFIX_WORDS = 8  # The most words before the program's tag, not counting times or numbers.
# What `find_message` returns in place of a resolver's log format.
NO_MESSAGE, JSON, LOST_LINES = -1, -2, -3

CLIENT_WORD, QUERY_WORD, _INFO, _REPLY, _COREDNS_INFO, _OVERFLOW = range(6)
RESPONSE_WORD, _BARE_QUERY, _FILLER = range(6, 9)
KEYWORDS = keyword_table(
    numbered(0, "client query: info: reply: [INFO] overflow: response: query")
    # A transport or a severity may stand between a program's tag and its message.
    | numbered(_FILLER, "UDP|TCP|debug|info|notice|warning|warn|error|err|critical|crit")
    | numbered(_FILLER, "DEBUG|INFO|NOTICE|WARNING|WARN|ERROR|CRITICAL")
)
_DNSMASQ_QUERY, _BOM = (int.from_bytes(text, "little") for text in (b"query[", codecs.BOM_UTF8))
_LESS, _GREATER, _OPEN, _CLOSE, _AT, _HASH, _ONE = b"<>[]@#1"
_RFC_5424_WORDS = 5  # The header is the time, host, program, process id and message id.


@inline
def _epoch(data: np.ndarray, at: int, end: int) -> int:
    """Return an epoch timestamp in nanoseconds, or -1 for any other word or plain number.

    Unbound writes `[1767225600]`, and journalctl writes `1767225600.250000`.
    """
    if byte(data, at) == _OPEN and byte(data, end - 1) == _CLOSE:
        return read_time(data, at + 1, end - 1) if end - at >= 11 else -1
    return read_time(data, at, end) if peek(data, at + 10, end) == DOT else -1


@inline
def _skip_structured_data(data: np.ndarray, at: int, end: int) -> int:
    """Return the offset after the STRUCTURED-DATA part of an RFC 5424 syslog header."""
    while peek(data, at, end) == _OPEN:
        at = find(data, at, end, _CLOSE) + 1
    return find(data, at, end, SPACE)


@noinline
def find_message(
    data: np.ndarray, at: int, end: int, kind: int, time: int
) -> tuple[int, int, int, int]:
    """Return the message's log format and offset, and the best timestamp's kind and value.

    The given `kind` and `time` are the best timestamp so far. A timestamp in the prefix replaces
    the best if it is of a more complete kind, or of the same kind while the best has no fraction.
    """
    words_left, previous, header_words = MAX_PREFIX_WORDS, -1, -1
    if peek(data, at, end) == _LESS:
        at = find(data, at, end, _GREATER) + 1
        if peek(data, at, end) == _ONE and peek(data, at + 1, end) == SPACE:
            at, header_words = at + 2, _RFC_5424_WORDS
    while at < end:
        first = byte(data, at)
        if first <= SPACE:
            at += 1
            continue
        if load_part(data, at, min(end - at, 3)) == _BOM:
            at += 3
            continue
        if first == OPEN_OBJECT:
            return JSON, at, kind, time
        if header_words == 0:
            at, words_left, header_words = _skip_structured_data(data, at, end), 0, -1
            continue
        header_words -= 1

        new_kind, new_time, stop = read_timestamp(data, at + (first == _OPEN), end)
        stop = find(data, stop, end, SPACE)
        if new_kind == NO_TIMESTAMP:
            new_time = _epoch(data, at, stop)
            new_kind = ABSOLUTE if new_time >= 0 else NO_TIMESTAMP
        if new_kind != NO_TIMESTAMP or header_words >= 0:
            if new_kind > kind or (new_kind == kind and time % SECOND == 0):
                kind, time = new_kind, new_time
            at = stop
            continue

        word, last = keyword_number(KEYWORDS, data, at, stop), byte(data, stop - 1)
        is_tag = last == COLON and (stop - at < 2 or byte(data, stop - 2) != COLON)
        if word == CLIENT_WORD:  # `client` starts a BIND message, but may also be a host's name.
            after = find(data, stop + 1, end, SPACE)
            if peek(data, stop + 1, end) == _AT or find(data, stop, after, _HASH) < after:
                return BIND, stop + 1, kind, time
        # For query type 0, dnsmasq writes `query` with no brackets.
        is_type_0 = word == _BARE_QUERY and not words_left
        if is_type_0 or load_part(data, at, min(stop - at, 6)) == _DNSMASQ_QUERY:
            return DNSMASQ, at + 5, kind, time
        if previous == _COREDNS_INFO and is_digit(last):
            return COREDNS, at, kind, time
        if QUERY_WORD <= previous <= _REPLY and not is_tag:
            return UNBOUND, at, kind, time
        if word == _OVERFLOW:
            return LOST_LINES, stop + 1, kind, time
        if is_tag:
            words_left = 0
        elif not (is_digit(last) or last == _CLOSE or word == _FILLER):
            if words_left == 0:
                break
            words_left -= 1
        at, previous = stop, word
    return NO_MESSAGE, at, kind, time
