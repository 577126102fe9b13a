"""One file of a log, read a piece at a time while it may still be written, emptied or renamed."""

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
from dnsguard.ingest.sink import Sink, has_room_for_record
from dnsguard.ingest.stats import ParseStats
from dnsguard.ingest.stream import MAX_RECORD, CorruptInputError, Stream

TAIL_BYTES = 1024  # A file is known by these last bytes read, whatever its name has become.


def fingerprint(tail: bytes) -> bytes:
    """Its size and a digest. The state must not hold the names and addresses themselves."""
    return len(tail).to_bytes(2) + hashlib.sha256(tail).digest()


class TailedFile:
    def __init__(self, path: Path, zone: tzinfo | None) -> None:
        self.path, self._zone, self._file = path, zone, path.open("rb")
        self.stream = Stream(self._file)
        self.reader: FormatReader | None = None
        self.stream.is_growing = True
        self.offset, self.tail = 0, b""
        self.was_emptied = False

    def status(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def first_bytes(self) -> bytes:
        self.stream.seek(0)
        return self.stream.need(HEAD_BYTES)

    def continues(self, offset: int, mark: bytes) -> bool:
        """Whether the tail that was marked ends at `offset` here. If so, read on from there."""
        self.stream.seek(offset - (size := int.from_bytes(mark[:2])))
        if is_same := fingerprint(tail := self.stream.need(size)) == mark:
            self.offset, self.tail = offset, tail
        return is_same

    def skip_to_last_line(self) -> None:
        start = max(self.status().st_size - MAX_RECORD, 0)
        self.stream.seek(start)
        lines, newline, _ = self.stream.need(MAX_RECORD).rpartition(b"\n")
        self.offset, self.tail = start + len(lines + newline), (lines + newline)[-TAIL_BYTES:]

    def read(self, sink: Sink, earlier_header: bytes) -> Iterator[Batch]:
        """Read the next few megabytes. `stream.is_last` then says if that was all."""
        try:
            self.reader = self.reader or self._recognise(sink, earlier_header)
            if self._refill() and self.reader:
                yield from self._scan(self.reader, sink)
        except CorruptInputError as error:
            cause = error if isinstance(error, UnsupportedLogError) else f"is damaged: {error}"
            raise InputError(f"{str(self.path)!r} {cause}. Give --follow a text log.") from None

    def _recognise(self, sink: Sink, earlier_header: bytes) -> FormatReader | None:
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
        # Whatever is skipped may hold the header.
        for _ in reader.batches(ParseStats(), sink.dns_ports, min(self.offset, start + HEAD_BYTES)):
            pass
        return reader

    def _refill(self) -> bool:
        stream = self.stream
        if stream.is_compressed:
            stream.seek(self.offset)
            stream.refill()
            return True
        # The check and the new bytes come from one read, so that no truncation falls between.
        stream.seek(self.offset - len(self.tail))
        stream.refill()
        self.was_emptied = stream.data[: len(self.tail)].tobytes() != self.tail
        stream.consume(len(self.tail))
        return not self.was_emptied

    def _scan(self, reader: FormatReader, sink: Sink) -> Iterator[Batch]:
        while True:
            data = self.stream.data
            if not (taken := reader.scan(sink)):
                return
            self.stream.consume(taken)
            self.offset += taken
            self.tail = (self.tail + data[:taken][-TAIL_BYTES:].tobytes())[-TAIL_BYTES:]
            if not has_room_for_record(sink):
                yield sink.take()
