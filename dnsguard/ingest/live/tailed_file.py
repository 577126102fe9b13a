"""Reads one log file incrementally, while it may still be written, truncated or renamed."""

import hashlib
import os
from collections.abc import Iterator
from datetime import tzinfo
from pathlib import Path

from dnsguard.core.batch import Batch
from dnsguard.errors import InputError
from dnsguard.ingest.detect_format import HEAD_BYTES, reader_for, skip_hole
from dnsguard.ingest.logs.text_reader import TextReader
from dnsguard.ingest.reader import FormatReader, UnsupportedLogError
from dnsguard.ingest.sink import Sink, begin_record
from dnsguard.ingest.stats import ParseStats
from dnsguard.ingest.stream import MAX_RECORD, CorruptInputError, Stream

TAIL_BYTES = 1024  # A file is recognised by this many last-read bytes, even after a rename.


def fingerprint(tail: bytes) -> bytes:
    """Return the length and SHA-256 digest of the last bytes read from a file.

    Only a digest is saved, because the state must not hold the log's names and addresses.
    """
    return len(tail).to_bytes(2) + hashlib.sha256(tail).digest()


class TailedFile:
    """An open log file, with the offset reached and the bytes just before that offset (`tail`)."""

    def __init__(self, path: Path, zone: tzinfo | None) -> None:
        self.path, self._zone, self._file = path, zone, path.open("rb")
        self.stream = Stream(self._file)
        self.reader: FormatReader | None = None
        self.stream.is_growing = True
        self.offset, self.tail = 0, b""
        self.was_truncated = False

    def status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def first_bytes(self) -> bytes:
        self.stream.seek(0)
        return self.stream.need(HEAD_BYTES)

    def continues(self, offset: int, digest: bytes) -> bool:
        """Return whether the bytes before `offset` have this fingerprint. If so, resume there."""
        self.stream.seek(offset - (size := int.from_bytes(digest[:2])))
        if is_same := fingerprint(tail := self.stream.need(size)) == digest:
            self.offset, self.tail = offset, tail
        return is_same

    def skip_to_last_line(self) -> None:
        """Move the offset to just after the last complete line."""
        start = max(self.status().st_size - MAX_RECORD, 0)
        self.stream.seek(start)
        lines, newline, _ = self.stream.need(MAX_RECORD).rpartition(b"\n")
        self.offset, self.tail = start + len(lines + newline), (lines + newline)[-TAIL_BYTES:]

    def read(self, sink: Sink, earlier_header: bytes) -> Iterator[Batch]:
        """Read the next few megabytes, yielding a batch whenever the sink fills.

        Afterwards `stream.is_last` says whether the end of the file was reached. `earlier_header`
        is the previous file's header, for use if this file has none.
        """
        try:
            self.reader = self.reader or self._detect_format(sink, earlier_header)
            if self._refill() and self.reader:
                yield from self._scan(self.reader, sink)
        except CorruptInputError as error:
            cause = error if isinstance(error, UnsupportedLogError) else f"is damaged: {error}"
            raise InputError(f"{str(self.path)!r} {cause}. Give --follow a text log.") from None

    def _detect_format(self, sink: Sink, earlier_header: bytes) -> FormatReader | None:
        """Detect the log's format and return its reader, or None if no line is complete yet."""
        self.stream.seek(0)
        skip_hole(self.stream)
        start = self.stream.consumed
        if b"\n" not in self.stream.need(MAX_RECORD).lstrip() and self.stream.is_last:
            return None
        reader = reader_for(self.stream, self._zone, None, earlier_header)
        if self.offset < start:
            self.offset, self.tail = start, bytes(min(start, TAIL_BYTES))
        if not isinstance(reader, TextReader):
            raise UnsupportedLogError("is a capture or a dnstap file, which only `replay` reads")
        # Parse and discard the start of the file, because the skipped part may hold the header.
        for _ in reader.batches(ParseStats(), sink.dns_ports, min(self.offset, start + HEAD_BYTES)):
            pass
        return reader

    def _refill(self) -> bool:
        """Buffer the bytes after `offset`. Return False if the file was truncated or rewritten."""
        stream = self.stream
        if stream.is_compressed:
            stream.seek(self.offset)
            stream.refill()
            return True
        # One read fetches both the old tail and the new bytes, so that the file cannot be truncated
        # between the check and the read.
        stream.seek(self.offset - len(self.tail))
        stream.refill()
        self.was_truncated = stream.data[: len(self.tail)].tobytes() != self.tail
        stream.consume(len(self.tail))
        return not self.was_truncated

    def _scan(self, reader: FormatReader, sink: Sink) -> Iterator[Batch]:
        """Parse the buffered lines and advance `offset`, yielding a batch when the sink fills."""
        while True:
            data = self.stream.data
            if not (taken := reader.scan(sink)):
                return
            self.stream.consume(taken)
            self.offset += taken
            self.tail = (self.tail + data[:taken][-TAIL_BYTES:].tobytes())[-TAIL_BYTES:]
            if not begin_record(sink):
                yield sink.take()
