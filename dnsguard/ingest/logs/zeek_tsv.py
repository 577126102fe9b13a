"""Parse Zeek's tab-separated dns.log, finding the columns by name in each `#fields` line."""

import codecs
from typing import NamedTuple

import numpy as np

from dnsguard.core.batch import QUESTION
from dnsguard.ingest.logs.record_fields import (
    TIME,
    ZEEK_FIELDS,
    ZEEK_LATENESS,
    ZEEK_NOTE,
    add_zeek_answer,
    fill_row,
    keep_zeek_nameless,
    span,
    zeek_name,
)
from dnsguard.ingest.logs.text_fields import HEX_ESCAPES, NEWLINE, keep_name, read_time, trim_end
from dnsguard.ingest.logs.text_reader import TextReader, first_line
from dnsguard.ingest.logs.unreadable import count_record
from dnsguard.ingest.reader import UnsupportedLogError
from dnsguard.ingest.sink import ROWS, Sink, begin_record, blank_row
from dnsguard.ingest.stats import MALFORMED, TOO_LONG, USED
from dnsguard.ingest.stream import MAX_RECORD, CorruptInputError, Stream
from dnsguard.jit import Bytes, Ints, inline, kernel
from dnsguard.jit.primitives import MASK_BYTES, byte, lowest_bit, match_mask

_REQUIRED = ZEEK_FIELDS[:3]
_HEADER_STARTS = (ord("#"), codecs.BOM_UTF8[0])


class _Layout(NamedTuple):
    """The log's column layout and markers, with the buffers for parsing one line."""

    separator: int
    unset: Bytes
    empty: Bytes
    wanted: Ints  # Flattened pairs of an index into ZEEK_FIELDS and that field's column.
    ends: Ints  # ends[c + 1] is where column c of the current line ends.
    spans: Ints
    scratch: Bytes


@kernel
def _scan_lines(data: Bytes, layout: _Layout, sink: Sink) -> int:
    """Parse complete lines up to the next header line, and return the bytes consumed."""
    start, ends, last = 0, layout.ends, len(layout.ends) - 1
    while start < len(data) and byte(data, start) not in _HEADER_STARTS and begin_record(sink):
        at, columns = _split_line(data, start, layout.separator, ends)
        if at == len(data):
            break
        stop, rows = trim_end(data, start, at), sink.filled[ROWS]
        if at - start > MAX_RECORD:
            count_record(sink, TOO_LONG, rows)
        elif stop > start:
            is_whole = columns == last or (columns > last and stop <= ends[last])
            if is_whole:
                ends[last] = max(min(ends[last], stop), ends[last - 1] + 1)
            outcome = _read_row(data, layout, sink) if is_whole else MALFORMED
            count_record(sink, outcome, rows)
        start = at + 1
    return start


@inline
def _split_line(data: np.ndarray, start: int, separator: int, ends: np.ndarray) -> tuple[int, int]:
    """Record each column's end in `ends`, and return the newline's offset and the column count.

    The offset is len(data) if the line is incomplete.
    """
    ends[0], columns = start - 1, 0
    for first in range(start, len(data), MASK_BYTES):
        places = match_mask(data, first, len(data) - first, separator, NEWLINE)
        while places:
            at, places, columns = first + lowest_bit(places), places & places - 1, columns + 1
            if columns < len(ends):
                ends[columns] = at
            if byte(data, at) == NEWLINE:
                return at, columns
    return len(data), columns


@inline
def _equals(data: np.ndarray, at: int, end: int, marker: np.ndarray) -> bool:
    if end - at != len(marker):
        return False
    differences = 0
    for step in range(len(marker)):
        differences |= byte(data, at + step) ^ byte(marker, step)
    return differences == 0


@inline
def _read_row(data: np.ndarray, layout: _Layout, sink: Sink) -> int:
    """Parse the line that `_split_line` has just split into the sink, and return its outcome."""
    spans = layout.spans
    for pair in range(0, len(layout.wanted), 2):
        field, column = layout.wanted[pair], layout.wanted[pair + 1]
        at, end = layout.ends[column] + 1, layout.ends[column + 1]
        is_unset = at == end or _equals(data, at, end, layout.unset)
        spans[2 * field], spans[2 * field + 1] = (0, 0) if is_unset else (at, end)
    at, end = span(spans, TIME)
    row = blank_row(sink, read_time(data, at, end))
    at, end = zeek_name(spans)
    outcome = fill_row(data, spans, end - at, layout.scratch, sink, row)
    if outcome != USED:
        return outcome
    if not end:
        return keep_zeek_nameless(spans, sink, row)
    add_zeek_answer(data, spans, row)
    end = at if _equals(data, at, end, layout.empty) else end
    return keep_name(data, at, end, HEX_ESCAPES, sink, row, QUESTION)


class ZeekTsvReader(TextReader):
    """The reader for Zeek's tab-separated dns.log."""

    lateness = ZEEK_LATENESS

    def __init__(self, stream: Stream, header: bytes = b"") -> None:
        """`header` supplies the header lines of a log that lost its own by being truncated."""
        super().__init__(stream)
        self.separator, self.fields = b"\t", list[str]()
        self.markers = {b"#unset_field": b"-", b"#empty_field": b"(empty)"}
        self.layout, self._header_lines = self._layout(), dict[bytes, bytes]()
        for line in header.splitlines():
            self._read_header(line)

    def header(self) -> bytes:
        return b"\n".join(self._header_lines.values())

    def notes(self) -> list[str]:
        return [ZEEK_NOTE]

    def scan_lines(self, sink: Sink) -> int:
        if taken := _scan_lines(self.stream.data, self.layout, sink):
            return taken
        if (whole := first_line(self.stream.data)) is None:
            return 0
        line = whole.removeprefix(codecs.BOM_UTF8).rstrip()
        if line.startswith(b"#"):
            self._read_header(line)
        elif line:
            sink.counts[MALFORMED] += 1
        return len(whole)

    def _read_header(self, line: bytes) -> None:
        """Apply one header line, such as `#separator` or `#fields`, to the layout."""
        if line.startswith(b"#separator "):
            value = line.split(b" ", 1)[1].decode("unicode_escape", "replace")
            self.separator = value.encode("latin-1", "replace")
            if len(self.separator) != 1 or self.separator == b"\0":
                raise CorruptInputError(f"its separator {value!a} is not a single byte, or is 0")
            self._header_lines = {b"#separator": line}
        name, *values = line.split(self.separator)
        if name == b"#fields" or name in self.markers:
            self._header_lines[name] = line
        if name == b"#fields":
            # Zeek's Log::default_scope_sep option may turn `id.orig_h` into `id_orig_h`.
            self.fields = [v.strip().replace(b"id_", b"id.").decode("latin-1") for v in values]
            if missing := " and ".join(field for field in _REQUIRED if field not in self.fields):
                raise UnsupportedLogError(f"is a Zeek log whose #fields line lacks {missing}")
        elif name in self.markers and values:
            self.markers[name] = values[0]
        self.layout = self._layout()

    def _layout(self) -> _Layout:
        wanted = [
            (field, self.fields.index(name))
            for field, name in enumerate(ZEEK_FIELDS)
            if name in self.fields
        ]
        unset, empty = (np.frombuffer(marker, np.uint8) for marker in self.markers.values())
        ends, spans = (np.zeros(n, np.int64) for n in (len(self.fields) + 1, 2 * len(ZEEK_FIELDS)))
        pairs, scratch = np.array(wanted, np.int64).ravel(), np.zeros(16, np.uint8)
        return _Layout(self.separator[0], unset, empty, pairs, ends, spans, scratch)
