"""What comes before a line's message: times, and the words of syslog, journals and containers.

The attacker writes part of many lines. So a message is recognised only by how it starts, and
after a program's tag, the first word that no prefix could hold ends the search.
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

MAX_PREFIX_WORDS = 8  # Before the tag, and not counting times or numbers.
NO_MESSAGE, JSON, LOST_LINES = -1, -2, -3  # Messages that belong to no one dialect.

CLIENT_WORD, QUERY_WORD, _INFO, _REPLY, _COREDNS_INFO, _OVERFLOW = range(6)
RESPONSE_WORD, _BARE_QUERY, _FILLER = range(6, 9)
KEYWORDS = keyword_table(
    numbered(0, "client query: info: reply: [INFO] overflow: response: query")
    # These may stand between a program's tag and its message: a transport, or a severity.
    | numbered(_FILLER, "UDP|TCP|debug|info|notice|warning|warn|error|err|critical|crit")
    | numbered(_FILLER, "DEBUG|INFO|NOTICE|WARNING|WARN|ERROR|CRITICAL")
)
_DNSMASQ_QUERY, _BOM = (int.from_bytes(text, "little") for text in (b"query[", codecs.BOM_UTF8))
_LESS, _GREATER, _OPEN, _CLOSE, _AT, _HASH, _ONE = b"<>[]@#1"
_RFC_5424_WORDS = 5  # Time, host, program, process and message id.


@inline
def _epoch(data: np.ndarray, at: int, end: int) -> int:
    """Unbound's `[1767225600]` or journalctl's `1767225600.250000`, as against a mere number."""
    if byte(data, at) == _OPEN and byte(data, end - 1) == _CLOSE:
        return read_time(data, at + 1, end - 1) if end - at >= 11 else -1
    return read_time(data, at, end) if peek(data, at + 10, end) == DOT else -1


@inline
def _skip_structured_data(data: np.ndarray, at: int, end: int) -> int:
    while peek(data, at, end) == _OPEN:
        at = find(data, at, end, _CLOSE) + 1
    return find(data, at, end, SPACE)


@noinline
def find_message(
    data: np.ndarray, at: int, end: int, kind: int, time: int
) -> tuple[int, int, int, int]:
    """The message's dialect and place, and the fullest time before it, if it beats the given."""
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
        if word == CLIENT_WORD:  # It may also be a host's name.
            after = find(data, stop + 1, end, SPACE)
            if peek(data, stop + 1, end) == _AT or find(data, stop, after, _HASH) < after:
                return BIND, stop + 1, kind, time
        is_type_0 = word == _BARE_QUERY and not words_left  # dnsmasq then writes no brackets.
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
