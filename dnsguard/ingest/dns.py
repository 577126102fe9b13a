"""Parse a DNS message (RFC 1035) into rows: its questions and its non-question bytes.

The non-question bytes are everything that the sender chose besides the id and the first question's
name and type: the flags, the counts, the class, and whatever follows the first question. They
exclude standard padding and the value of a well-formed cookie.
"""

import numpy as np

from dnsguard.core.batch import GARBAGE, HAS_ID, HAS_RCODE, QUESTION, UNREAD
from dnsguard.core.names import MAX_LABEL, MAX_NAME
from dnsguard.ingest.sink import SPARE_QUESTIONS, Sink, keep_row, keep_unread, row_for_next_question
from dnsguard.ingest.stats import CUT_SHORT, MALFORMED, NOT_A_QUERY, RESPONSE, USED
from dnsguard.jit import inline, noinline
from dnsguard.jit.primitives import big_endian_16, byte, copy_bytes, copy_padded, load, to_i64

HEADER_BYTES, _POINTER = 12, 0xC0
# The flags and the first three counts of an ordinary query, loaded little-endian: only RD is set,
# and there is one question.
_PLAIN_HEADER = 0x01000001
_CLASS_IN, _TYPE_OPT, _OPT_FIXED = 1, 41, 11
_COOKIE, _PADDING = 10, 12
_PADDING_BLOCK = 128  # RFC 8467 pads queries to a multiple of this many bytes.


@inline
def is_response(data: np.ndarray, start: int, end: int) -> bool:
    return start + HEADER_BYTES <= end and byte(data, start + 2) >= 0x80


@inline
def _read_question(
    data: np.ndarray, start: int, size: int, end: int, sink: Sink, row: np.void
) -> int:
    """Put the id and the first question in `row`, and return the outcome."""
    at, length = start + HEADER_BYTES, 1
    while at < end:
        length = byte(data, at)
        # The first name has nothing to point back to, so a pointer is malformed too.
        if length == 0 or length > MAX_LABEL:
            break
        at += 1 + length
    name_length = at - start - HEADER_BYTES
    if length > MAX_LABEL or name_length > MAX_NAME or at + 5 > start + size:
        return MALFORMED
    if at + 5 > end:
        return CUT_SHORT
    copy_padded(data, start + HEADER_BYTES, name_length, sink.text, row["start"])
    row["name_length"], row["type"] = name_length, big_endian_16(data, at + 1)
    row["id"] = big_endian_16(data, start)
    row["flags"] |= HAS_ID
    return USED


@noinline
def read_response(
    data: np.ndarray, start: int, size: int, end: int, sink: Sink, row: np.void, content: int
) -> int:
    """Keep a response's question, rcode and size as a row of `content`, and return the outcome.

    No row is kept unless the message answers a standard query and has a readable question.
    """
    if not is_response(data, start, end) or byte(data, start + 2) & 0x78:
        return RESPONSE
    if not big_endian_16(data, start + 4) or _read_question(data, start, size, end, sink, row):
        return RESPONSE
    row["rcode"], row["answer_bytes"] = byte(data, start + 3) & 15, size
    row["flags"] |= HAS_RCODE
    keep_row(sink, row, content)
    return USED if content == QUESTION else RESPONSE


@inline
def read_query(data: np.ndarray, start: int, size: int, end: int, sink: Sink, row: np.void) -> int:
    """Parse a query of `size` bytes, captured as far as `end`, and return its outcome.

    A message that is not a valid query is still kept, as a row of unread bytes.
    """
    if start + HEADER_BYTES <= end:
        flags = byte(data, start + 2)
        if flags & 0x80:
            return keep_unread(sink, row, size, GARBAGE, RESPONSE)
        if flags & 0x78 or big_endian_16(data, start + 4) == 0:
            # The known opcodes are QUERY (here a probe with no question), NOTIFY and UPDATE.
            is_known = (flags >> 3) == 0 or 4 <= (flags >> 3) <= 5
            return keep_unread(sink, row, size, UNREAD if is_known else GARBAGE, NOT_A_QUERY)
    outcome = _read_question(data, start, size, end, sink, row)
    if outcome != USED:
        return keep_unread(sink, row, size, GARBAGE if outcome == MALFORMED else UNREAD, outcome)

    name_length = to_i64(row["name_length"])
    at = start + HEADER_BYTES + name_length
    row["unread_bytes"] = start + size - end
    is_plain = (
        at + 5 == end
        and load(data, start + 2, 8) == _PLAIN_HEADER
        and load(data, start + 10, 2) == 0
        and big_endian_16(data, at + 3) == _CLASS_IN
    )
    if not is_plain:
        first = row["start"] + name_length
        copy_bytes(data, start + 2, 10, sink.text, first)
        copy_bytes(data, at + 3, 2, sink.text, first + 10)
        _copy_records(data, at + 5, end, size, sink.text, first + 12, row)
    keep_row(sink, row, QUESTION)
    if not is_plain and big_endian_16(data, start + 4) > 1:
        _read_more_questions(data, start, at + 5, end, sink, row)
    return USED


@noinline
def _read_more_questions(
    data: np.ndarray, start: int, at: int, end: int, sink: Sink, first: np.void
) -> None:
    """Keep a row for each question after the first, up to the record's limit.

    These questions also stay in the first row's non-question bytes, because their classes and their
    name compression can carry data.
    """
    for _ in range(min(big_endian_16(data, start + 4) - 1, sink.filled[SPARE_QUESTIONS])):
        row = row_for_next_question(sink, first)
        at = _expand_name(data, start, at, end, sink.text, row)
        if at < 0 or at + 4 > end:
            return
        row["type"], at = big_endian_16(data, at), at + 4
        keep_row(sink, row, QUESTION)
        sink.counts[USED] += 1
        sink.filled[SPARE_QUESTIONS] -= 1


@inline
def _expand_name(
    data: np.ndarray, start: int, at: int, end: int, text: np.ndarray, row: np.void
) -> int:
    """Decompress a name into the row's text. Return its end in the message, or -1 if invalid."""
    size, after = 0, 0
    for _ in range(MAX_NAME):  # The bound ends any loop of compression pointers.
        if at + 2 > end:
            break
        length = byte(data, at)
        if length == 0:
            row["name_length"] = size
            return after if after else at + 1
        if length >= _POINTER:
            after, at = after if after else at + 2, start + (big_endian_16(data, at) & 0x3FFF)
        elif length > MAX_LABEL or size + 1 + length > MAX_NAME or at + 1 + length > end:
            break
        else:
            copy_bytes(data, at, 1 + length, text, row["start"] + size)
            size, at = size + 1 + length, at + 1 + length
    return -1


@noinline
def _copy_records(
    data: np.ndarray, at: int, end: int, size: int, text: np.ndarray, out: int, row: np.void
) -> None:
    """Append what follows the first question to the row's non-question bytes, then the cookie."""
    cookie = 0
    is_one_opt = (
        at + _OPT_FIXED <= end
        and byte(data, at) == 0
        and big_endian_16(data, at + 1) == _TYPE_OPT
        and at + _OPT_FIXED + big_endian_16(data, at + 9) == end
    )
    if is_one_opt:
        # RDLENGTH is left out, because the options determine it.
        copy_bytes(data, at, _OPT_FIXED - 2, text, out)
        at, out = at + _OPT_FIXED, out + _OPT_FIXED - 2
        while at + 4 <= end:
            code, length = big_endian_16(data, at), big_endian_16(data, at + 2)
            stop, kept = at + 4 + length, 4 + length
            if stop > end:
                break
            if code == _COOKIE and not cookie and (length == 8 or 16 <= length <= 40):
                cookie, row["cookie_bytes"], kept = at + 4, length, 4  # RFC 7873.
            is_block = stop == end and length < _PADDING_BLOCK and size % _PADDING_BLOCK == 0
            if code == _PADDING and is_block and _is_zero(data, at + 4, stop):
                kept = 2
            copy_bytes(data, at, kept, text, out)
            at, out = stop, out + kept
    copy_bytes(data, at, end - at, text, out)
    out += end - at
    row["non_question_length"] = out - row["start"] - to_i64(row["name_length"])
    copy_bytes(data, cookie, to_i64(row["cookie_bytes"]), text, out)


@inline
def _is_zero(data: np.ndarray, start: int, stop: int) -> bool:
    bits = 0
    for at in range(start, stop):
        bits |= byte(data, at)
    return bits == 0
