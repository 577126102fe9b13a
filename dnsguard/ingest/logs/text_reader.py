"""The base class for readers of line-based logs."""

import numpy as np

from dnsguard.ingest.reader import FormatReader
from dnsguard.ingest.sink import Sink
from dnsguard.ingest.stats import TOO_LONG
from dnsguard.ingest.stream import MAX_RECORD


def first_line(data: np.ndarray) -> bytes | None:
    """Return the first line with its newline, or None if `data` holds no newline."""
    for size in (2**12, len(data)):
        line, newline, _ = data[:size].tobytes().partition(b"\n")
        if newline:
            return line + newline
    return None


class TextReader(FormatReader):
    """A reader that skips overlong lines and accepts a last line that has no newline."""

    _is_skipping = False  # True while the rest of an overlong line is being discarded.

    def scan_lines(self, sink: Sink) -> int:
        """Parse complete lines into the sink, and return the bytes consumed."""
        raise NotImplementedError

    def scan(self, sink: Sink) -> int:
        """Parse whole lines, and return the bytes used. A line past MAX_RECORD is skipped."""
        stream, data = self.stream, self.stream.data
        if self._is_skipping:
            line = first_line(data)
            self._is_skipping = line is None
            return len(data if line is None else line)
        if not len(data) or (taken := self.scan_lines(sink)):
            return len(data) and taken
        if len(data) > MAX_RECORD:
            sink.counts[TOO_LONG] += 1
            self._is_skipping = True
            return len(data)
        if stream.is_last and not stream.is_growing and not stream.fault:
            stream.append(b"\n")  # An editor may leave the last line without a newline.
            return self.scan_lines(sink)
        return 0
