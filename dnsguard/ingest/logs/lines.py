"""Read logs that have no header, detecting the format of each line separately."""

import time
from datetime import tzinfo

import numpy as np

from dnsguard.ingest.logs.json_records import MESSAGE, index_record, is_wrapper, read_record
from dnsguard.ingest.logs.json_scanner import decode
from dnsguard.ingest.logs.line_prefix import JSON, LOST_LINES, NO_MESSAGE, find_message
from dnsguard.ingest.logs.local_time import LocalTimeResolver
from dnsguard.ingest.logs.log_formats import FORMAT_NOTES, ZEEK, Workspace
from dnsguard.ingest.logs.record_fields import ZEEK_LATENESS, span
from dnsguard.ingest.logs.resolvers import count_lost_lines, read_resolver_line
from dnsguard.ingest.logs.text_fields import NEWLINE, find, trim_end
from dnsguard.ingest.logs.text_reader import TextReader
from dnsguard.ingest.logs.timestamps import NO_TIMESTAMP, timestamp_flags
from dnsguard.ingest.logs.unreadable import count_record
from dnsguard.ingest.reader import LOG_LATENESS, LOOK_AHEAD, fallback_notes, scratch_sink
from dnsguard.ingest.sink import ROWS, Sink, begin_record, blank_row
from dnsguard.ingest.stats import MALFORMED, OTHER_LINE, TOO_LONG
from dnsguard.ingest.stream import MAX_RECORD, Stream
from dnsguard.jit import Bytes, inline, kernel


@kernel
def _scan_lines(data: Bytes, arrival: int, work: Workspace, sink: Sink) -> int:
    """Parse complete lines, and return the bytes consumed.

    A line with no timestamp is dated `arrival`, or is skipped if `arrival` is -1, as in a replay.
    """
    start = 0
    while begin_record(sink):
        end = find(data, start, len(data), NEWLINE)
        if end == len(data):
            break
        stop = trim_end(data, start, end)
        if stop > start:
            is_long, rows = end - start > MAX_RECORD, sink.filled[ROWS]
            outcome = TOO_LONG if is_long else _read_line(data, start, stop, arrival, work, sink)
            count_record(sink, outcome, rows)
        start = end + 1
    return start


@inline
def _read_line(
    data: np.ndarray, at: int, end: int, arrival: int, work: Workspace, sink: Sink
) -> int:
    """Detect one line's format, parse the line into the sink, and return its outcome."""
    kind, time = NO_TIMESTAMP, -1
    for _ in range(2):  # The second pass parses a line that was wrapped in JSON.
        log_format, at, kind, time = find_message(data, at, end, kind, time)
        if log_format == LOST_LINES:
            count_lost_lines(data, at, end, sink)
        if log_format in (NO_MESSAGE, LOST_LINES):
            break
        if log_format != JSON:
            row = blank_row(sink, time if kind != NO_TIMESTAMP else arrival)
            row["flags"] = timestamp_flags(kind)
            return read_resolver_line(data, at, end, log_format, work, sink, row)
        is_whole, own_kind, own_time = index_record(data, at, end, work.spans)
        if not is_whole:
            return MALFORMED
        if own_kind != NO_TIMESTAMP:
            kind, time = own_kind, own_time
        if not is_wrapper(work.spans):
            return read_record(data, kind, time if kind != NO_TIMESTAMP else arrival, work, sink)
        at, end = span(work.spans, MESSAGE)
        size = decode(data, at, end, work.message)
        data, at, end = work.message, 0, trim_end(work.message, 0, size)
    return OTHER_LINE


class LineLogReader(TextReader):
    """The reader for resolvers' logs and for logs of JSON records."""

    def __init__(self, stream: Stream, zone: tzinfo | None, written: float | None) -> None:
        super().__init__(stream)
        self._work, self._clock = Workspace.empty(), LocalTimeResolver(zone, written)
        self._is_live, self.is_recognised, self.lateness = written is None, False, LOG_LATENESS

    def notes(self) -> list[str]:
        losses = [note for log_format, note in FORMAT_NOTES.items() if self._work.seen[log_format]]
        return fallback_notes(self._work.best) + losses

    def scan_lines(self, sink: Sink) -> int:
        data, work, first = self.stream.data, self._work, sink.filled[ROWS]
        arrival = time.time_ns() if self._is_live else -1
        # Look ahead for queries, because a log that has them may still start with a response.
        if not self.is_recognised:
            _scan_lines(data[:LOOK_AHEAD], arrival, work, scratch_sink(sink))
        taken = _scan_lines(data, arrival, work, sink)
        self._clock.to_utc(sink.batch().rows[first:])
        self.is_recognised = bool(work.seen.any())
        self.lateness = ZEEK_LATENESS if work.seen[ZEEK] else LOG_LATENESS
        return taken
