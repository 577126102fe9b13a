"""Zeek's dns.log as tab-separated values. Columns go by the names in each `#fields` line."""

import codecs
from typing import NamedTuple

import numpy as np

from dnsguard.ingest.fields import read_address, read_name, read_number, read_time
from dnsguard.ingest.message import keep_unread
from dnsguard.ingest.sink import (
    MALFORMED,
    NO_NAME,
    NO_TIME,
    NOT_A_QUERY,
    OTHER_TRAFFIC,
    USED,
    Sink,
    blank_row,
    has_room,
    keep_row,
)
from dnsguard.ingest.stream import DamagedError, Stream
from dnsguard.kernels import Bytes, Ints, helper, kernel
from dnsguard.kernels.primitives import byte, load
from dnsguard.records import GARBAGE, QUESTION, SECOND

_FIELDS = (
    *(b"ts", b"id.orig_h", b"query"),
    *(b"id.orig_p", b"id.resp_h", b"id.resp_p", b"qtype", b"opcode", b"original_query"),
)
_TIME, _CLIENT, _NAME, _PORT, _SERVER, _SERVER_PORT, _TYPE, _OPCODE, _ORIGINAL = range(9)
_REQUIRED = _FIELDS[:3]
_NEWLINE, _RETURN, _HASH, _SPACE = b"\n\r# "
_ONES = 0x0001010101010101  # Seven bytes at a time, so that no sum passes the sign bit.


class _Layout(NamedTuple):
    separator: int
    unset: Bytes
    empty: Bytes
    columns: Ints  # For each of _FIELDS, its column, or -1.
    ends: Ints  # ends[c + 1] is where column c of the current line ends.
    scratch: Bytes


@helper
def _next_break(data: np.ndarray, at: int, separator: int) -> int:
    """The place of the next separator or newline, or the end of the data."""
    while at + 8 <= len(data):
        word = load(data, at, 8) & 0xFF * _ONES
        separators, newlines = word ^ separator * _ONES, word ^ _NEWLINE * _ONES
        zeros = ((separators - _ONES) & ~separators | (newlines - _ONES) & ~newlines) & 128 * _ONES
        if zeros:  # The lowest flag is exact: count the bytes below it.
            return at + ((((zeros & -zeros) >> 7) - 1 & _ONES) * _ONES >> 48 & 7)
        at += 7
    while at < len(data) and byte(data, at) != separator and byte(data, at) != _NEWLINE:
        at += 1
    return at


@kernel
def _scan_lines(data: Bytes, layout: _Layout, sink: Sink) -> int:
    """Read whole lines up to a header line, and return how many bytes they took."""
    start, ends = 0, layout.ends
    while start < len(data) and byte(data, start) not in (_HASH, 0xEF) and has_room(sink):
        at, columns = start - 1, 0
        ends[0] = at
        while True:
            at, columns = _next_break(data, at + 1, layout.separator), columns + 1
            if at == len(data):
                return start
            if columns < len(ends):
                ends[columns] = at
            if byte(data, at) == _NEWLINE:
                break
        stop = at
        while stop > start and byte(data, stop - 1) <= _SPACE:
            stop -= 1
        if stop > start:
            is_whole = columns == len(ends) - 1 or (columns >= len(ends) and stop <= ends[-1])
            if is_whole:
                ends[-1] = max(min(ends[-1], stop), ends[-2] + 1)
            sink.counts[_read_row(data, layout, sink) if is_whole else MALFORMED] += 1
        start = at + 1
    return start


@helper
def _equals(data: np.ndarray, at: int, end: int, marker: np.ndarray) -> bool:
    if end - at != len(marker):
        return False
    differences = 0
    for step in range(len(marker)):
        differences |= byte(data, at + step) ^ byte(marker, step)
    return differences == 0


@helper
def _span(data: np.ndarray, layout: _Layout, field: int) -> tuple[int, int]:
    """Where a field lies in the current line; (0, 0) if it is absent or unset."""
    column = layout.columns[field]
    if column < 0:
        return 0, 0
    at, end = layout.ends[column] + 1, layout.ends[column + 1]
    return (0, 0) if at == end or _equals(data, at, end, layout.unset) else (at, end)


@helper
def _short(data: np.ndarray, layout: _Layout, field: int) -> int:
    """A 16-bit field: 0 if it is unset, and -1 if it is broken."""
    at, end = _span(data, layout, field)
    number = read_number(data, at, end) if end else 0
    return number if number < 2**16 else -1


@helper
def _read_row(data: np.ndarray, layout: _Layout, sink: Sink) -> int:
    server_port, port = _short(data, layout, _SERVER_PORT), _short(data, layout, _PORT)
    query_type, opcode = _short(data, layout, _TYPE), _short(data, layout, _OPCODE)
    if min(server_port, port, query_type, opcode) < 0:
        return MALFORMED
    if server_port and not sink.dns_ports[server_port]:  # NetBIOS, mDNS and LLMNR share the log.
        return OTHER_TRAFFIC
    if opcode:
        return NOT_A_QUERY
    at, end = _span(data, layout, _TIME)
    time = read_time(data, at, end)
    if time < 0:
        return NO_TIME
    row = blank_row(sink, time)
    row["port"], row["type"] = port, query_type
    at, end = _span(data, layout, _CLIENT)
    is_client, row["client_head"], row["client_tail"] = read_address(data, at, end, layout.scratch)
    at, end = _span(data, layout, _SERVER)
    is_server, row["server_head"], row["server_tail"] = read_address(data, at, end, layout.scratch)
    if not is_client or (end and not is_server):
        return MALFORMED

    at, end = _span(data, layout, _ORIGINAL)
    if not end:
        at, end = _span(data, layout, _NAME)
    if not end:
        return NO_NAME
    if not _equals(data, at, end, layout.empty):
        length = read_name(data, at, end, sink.text, row["start"])
        if length < 0:
            return keep_unread(sink, row, end - at, GARBAGE, MALFORMED)
        row["name_length"] = length
    keep_row(sink, row, QUESTION)
    return USED


class OtherLogError(DamagedError):
    """A Zeek log, but not one of DNS that can be read."""


class ZeekLog:
    @staticmethod
    def recognises(head: bytes) -> bool:
        lines = head.removeprefix(codecs.BOM_UTF8).splitlines()
        return any(line.startswith((b"#separator", b"#fields")) for line in lines)

    # A row is written at the reply or at a timeout, but dated by the query. 80 s has been seen.
    lateness = 120 * SECOND

    def __init__(self, stream: Stream) -> None:
        self.stream, self.unknown_links = stream, set[int]()
        self.separator, self.fields = b"\t", list[bytes]()
        self.markers = {b"#unset_field": b"-", b"#empty_field": b"(empty)"}
        self.layout = self._layout()

    def scan(self, sink: Sink) -> int:
        data = self.stream.data
        if taken := _scan_lines(data, self.layout, sink):
            return taken
        size = _line_length(data)
        if size == len(data):
            if not self.stream.is_last or not len(data):
                return 0
            self.stream.append(b"\n")  # An editor may leave the last line without one.
            return self.scan(sink)
        line = data[:size].tobytes().removeprefix(codecs.BOM_UTF8).rstrip()
        if b"\r#fields" in line:
            raise OtherLogError("its lines end in CR alone, not in LF or CRLF")
        if line.startswith(b"#"):
            self._read_header(line)
        elif line:
            sink.counts[MALFORMED] += 1
        return size + 1

    def _read_header(self, line: bytes) -> None:
        if line.startswith(b"#separator "):
            value = line.split(b" ", 1)[1].decode("unicode_escape", "replace")
            self.separator = value.encode("latin-1", "replace")
            if len(self.separator) != 1:
                raise DamagedError(f"its separator {value!a} is not a single byte")
        name, *values = line.split(self.separator)
        if name == b"#fields":
            self.fields = [value.strip() for value in values]
            if missing := [field.decode() for field in _REQUIRED if field not in self.fields]:
                raise OtherLogError(f"its #fields line lacks {' and '.join(missing)}")
        elif name in self.markers and values:
            self.markers[name] = values[0]
        self.layout = self._layout()

    def _layout(self) -> _Layout:
        columns = [self.fields.index(field) if field in self.fields else -1 for field in _FIELDS]
        unset, empty = (np.frombuffer(marker, np.uint8) for marker in self.markers.values())
        ends, scratch = np.zeros(len(self.fields) + 1, np.int64), np.zeros(16, np.uint8)
        return _Layout(self.separator[0], unset, empty, np.array(columns), ends, scratch)


@kernel
def _line_length(data: Bytes) -> int:
    return _next_break(data, 0, _NEWLINE)
