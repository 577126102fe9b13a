"""Read files, folders and pipes as one stream of batches. Formats are detected by content."""

import itertools
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import tzinfo
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from typing import cast

from dnsguard.config import Config
from dnsguard.core.batch import GARBAGE, Batch
from dnsguard.errors import InputError
from dnsguard.ingest.detect_format import reader_for
from dnsguard.ingest.files.reopening import ReopeningFile
from dnsguard.ingest.hints import BECAME_UNREADABLE, FORMATS, hint, likely_cause, unreadable
from dnsguard.ingest.order.dedup import Deduplicator
from dnsguard.ingest.order.merge import MergeInput, merge_by_time
from dnsguard.ingest.order.time_outliers import TimeOutliers
from dnsguard.ingest.reader import FormatReader, UnsupportedLogError
from dnsguard.ingest.sink import port_table
from dnsguard.ingest.stats import CUT_SHORT, MALFORMED, ParseStats
from dnsguard.ingest.stream import BombError, CorruptInputError, Stream

log = logging.getLogger(__name__)

MAX_SEARCH = 2**26  # A file in a folder is skipped if it has no DNS line in this many bytes.
_PEEK_BYTES = 2**16
# An input with no query is still accepted if this many non-DNS bytes went to a DNS port, because
# those bytes may be a leak.
_MIN_GARBAGE_BYTES = 1000
# Files that overlap in time are read together. Beyond this many, each further file is read in small
# chunks and closed between reads, to stay within the limits on descriptors and buffered rows.
_MAX_OPEN_FILES = 32


class _UnrelatedError(InputError):
    """A file that holds no DNS traffic in a known format."""


class Inputs:
    """The deduplicated batches of the named inputs, merged by time. Iterate only once.

    `stats` counts what became of each record. `keeps_duplicates` turns deduplication off, and
    `keeps_times` turns the correction of outlying timestamps off.
    """

    def __init__(
        self,
        names: Sequence[str | Path],
        ports: Iterable[int] = (53,),
        zone: tzinfo | None = None,
        *,
        keeps_duplicates: bool = False,
        keeps_times: bool = False,
    ) -> None:
        self.total_bytes: int | None = 0  # None if any input is a pipe, whose size is unknown.
        self.bytes_read = 0
        # Remarks for the operator, such as what a log format omits. Complete once all is read.
        self.notes: list[str] = []
        self.unread: dict[str, str] = {}  # For each file not read in full, the reason.
        self._open_files = 0
        self._names, self._ports, self._zone = list(map(str, names)), port_table(ports), zone
        self._deduplicator, self._stats_by_file = (
            Deduplicator(is_on=not keeps_duplicates),
            dict[str, ParseStats](),
        )
        self._time_outliers = TimeOutliers(is_on=not keeps_times)
        self._sources = list(self._find_sources())

    @staticmethod
    def from_config(names: Sequence[str | Path], config: Config, **keeps: bool) -> "Inputs":
        return Inputs(names, config.ports, config.zone(), **keeps)

    @property
    def files(self) -> list[str]:
        """The files and pipes that are read, with each folder replaced by its files."""
        return list(self._stats_by_file)

    @property
    def stats(self) -> ParseStats:
        return self._deduplicator.adjusted_stats(ParseStats.total(self._stats_by_file.values()))

    def __iter__(self) -> Iterator[Batch]:
        merged = merge_by_time(self._sources)
        # An outlier may be alone in its file, so check again after the merge.
        if len(self._sources) > 1:
            merged = self._time_outliers.corrected(merged)
        garbage_bytes = 0
        for batch in filter(len, map(self._deduplicator.deduplicate, merged)):
            if garbage_bytes < _MIN_GARBAGE_BYTES and not self.stats.used:
                garbage_bytes += batch.rows["unread_bytes"][batch.rows["content"] == GARBAGE].sum()
            yield batch
        if count := self._time_outliers.count:
            self.notes.append(f"Dated far from their neighbours, and given their time: {count:,}.")
        if not self.stats.used and garbage_bytes < _MIN_GARBAGE_BYTES:
            notes = self.notes if likely_cause(self.stats) == "unknown_link_type" else []
            raise InputError(_no_query_message(self._names, self.stats, *notes))
        if empty := [name for name, stats in self._stats_by_file.items() if not stats.used]:
            log.warning(
                "%s",
                _no_query_message(
                    empty, ParseStats.total(map(self._stats_by_file.__getitem__, empty))
                ),
            )
        for name, stats in self._stats_by_file.items():
            if not stats.used:
                self.unread.setdefault(name, f"It gave no query: {stats}.")
            elif stats.unreadable_periods:
                log.warning("%r: %s", name, BECAME_UNREADABLE)
                self.unread.setdefault(name, BECAME_UNREADABLE)
            elif stats.is_largely_unparsed:
                log.warning("Much of %r could not be read: %s.", name, stats)
                self.unread.setdefault(name, f"Much of it could not be read: {stats}.")

    def _find_sources(self) -> Iterator[MergeInput]:
        """Yield a merge input for each pipe and file, skipping the unrelated files in folders."""
        seen: set[tuple[int, int]] = set()
        for name in self._names:
            is_folder = name != "-" and Path(name).is_dir()
            files = sorted(filter(Path.is_file, Path(name).rglob("*"))) if is_folder else [name]
            unrelated = []
            for file in map(str, files):
                if file != "-":
                    status = _status(file)
                    if (status.st_dev, status.st_ino) in seen:
                        log.warning("%r is named twice, and read once.", file)
                        continue
                    seen.add((status.st_dev, status.st_ino))
                try:
                    is_pipe = file == "-" or not Path(file).is_file()
                    yield self._pipe_source(file) if is_pipe else self._file_source(file, is_folder)
                except _UnrelatedError as error:
                    if not is_folder:
                        raise
                    self.unread[file] = (
                        str(error).removesuffix(FORMATS).strip().replace(repr(file), "It")
                    )
                    unrelated.append(file)
            if len(unrelated) == len(files):
                raise InputError(f"The folder {name!r} holds no DNS capture or log. {FORMATS}")
            if unrelated:
                log.warning("Skipped %d unrelated files, such as %r.", len(unrelated), unrelated[0])

    def _pipe_source(self, name: str) -> MergeInput:
        """Open a pipe and check its format. The first batch is kept, as a pipe cannot rewind."""
        self.total_bytes, self._stats_by_file[name] = None, ParseStats()
        reader = self._reader(name, Stream(_open(name)), time.time())
        batches = self._time_outliers.corrected(self._read(name, reader))
        first = list(itertools.islice(batches, 1))
        if not reader.is_recognised:
            raise _unknown_format_error(name)
        return MergeInput(itertools.chain(first, batches), 0, reader.lateness)

    def _file_source(self, name: str, is_in_folder: bool) -> MergeInput:
        """Check a file's format and find its first timestamp. The file is read in full later."""
        status, stats, first = _status(name), ParseStats(), None
        with _open(name) as file:
            reader = self._reader(name, Stream(file, _PEEK_BYTES), status.st_mtime)
            try:
                first = next(
                    TimeOutliers().corrected(reader.batches(stats, self._ports, MAX_SEARCH)), None
                )
            except UnsupportedLogError as error:
                raise _not_dns_error(name, error) from None
            except CorruptInputError:  # The full read reports the damage later.
                pass
        _refuse_bomb(name, reader.stream)
        is_all_seen = reader.stream.consumed < MAX_SEARCH
        if not reader.is_recognised and (is_in_folder or is_all_seen):
            raise _unknown_format_error(name)
        if is_all_seen and not first and not is_in_folder and likely_cause(stats) == "no_time":
            raise InputError(_no_query_message([name], stats))
        if self.total_bytes is not None:
            self.total_bytes += status.st_size
        self._stats_by_file[name] = ParseStats()
        batches = self._time_outliers.corrected(self._read_file(name))
        first_time = first.rows["time"][0] if first else 0
        return MergeInput(batches, first_time, reader.lateness, reader.stream.is_compressed)

    def _reader(self, name: str, stream: Stream, written: float) -> FormatReader:
        """Return the reader for a stream's format, or raise _UnrelatedError."""
        if not stream.need(1):
            if stream.fault:
                raise _decompression_error(name, stream, "Copy it again, or unpack it first")
            raise _UnrelatedError(f"{name!r} is empty. {FORMATS}")
        try:
            return reader_for(stream, self._zone, written)
        except UnsupportedLogError as error:
            raise _not_dns_error(name, error) from None
        except CorruptInputError as error:
            raise _UnrelatedError(f"{name!r} is cut short: {error}. Copy it again.") from None

    def _read_file(self, name: str) -> Iterator[Batch]:
        written = _status(name).st_mtime
        if self._open_files >= _MAX_OPEN_FILES:
            stream = Stream(BufferedReader(ReopeningFile(Path(name))), _PEEK_BYTES)
            yield from self._read(name, self._reader(name, stream, written))
            return
        self._open_files += 1
        with _open(name) as file:
            yield from self._read(name, self._reader(name, Stream(file), written))
        self._open_files -= 1

    def _report_damage(self, name: str, damage: str) -> None:
        log.warning("%r %s", name, damage)
        self.unread[name] = f"It {damage}"

    def _read(self, name: str, reader: FormatReader) -> Iterator[Batch]:
        """Yield a reader's batches, while recording progress, damage and the reader's notes."""
        stream, stats, position = reader.stream, self._stats_by_file[name], 0
        try:
            for batch in reader.batches(stats, self._ports):
                self.bytes_read += stream.file_position - position
                position = stream.file_position
                yield batch
            _refuse_bomb(name, stream)
            if len(stream.data):
                stats.counts[CUT_SHORT] += 1
            if stream.fault:
                self._report_damage(
                    name, f"is cut or damaged ({stream.fault}); all before that was read."
                )
            elif len(stream.data):
                self._report_damage(name, "is cut in mid-packet; all its whole packets were read.")
        except UnsupportedLogError as error:
            raise _not_dns_error(name, error) from None
        except CorruptInputError as error:
            self._report_damage(
                name, f"is damaged at byte {stream.consumed}: {error}. The rest of it was not read."
            )
            stats.counts[MALFORMED] += 1
            yield from reader.flush_batches(stats, self._ports)
        self.bytes_read += stream.file_position - position
        self.notes += [note for note in reader.notes() if note not in self.notes]


def _no_query_message(names: list[str], stats: ParseStats, *notes: str) -> str:
    listed = ", ".join(map(repr, names[:3])) + (" and more" if names[3:] else "")
    return " ".join([f"No DNS query in {listed}: {stats}.", *notes, hint(stats)])


def _decompression_error(name: str, stream: Stream, fix: str) -> InputError:
    return _UnrelatedError(f"Cannot decompress {name!r}: {stream.fault}. {fix}.")


def _refuse_bomb(name: str, stream: Stream) -> None:
    """Raise an InputError if the stream was stopped as a decompression bomb."""
    if isinstance(stream.fault, BombError):
        raise _decompression_error(name, stream, "If you trust it, unpack it first")


def _status(name: str) -> os.stat_result:
    try:
        return Path(name).stat()
    except OSError as error:
        raise unreadable(name, error) from None


def _open(name: str) -> BufferedIOBase:
    try:
        return cast(BufferedIOBase, sys.stdin.buffer) if name == "-" else Path(name).open("rb")
    except OSError as error:
        raise unreadable(name, error) from None


def _unknown_format_error(name: str) -> InputError:
    return _not_dns_error(name, "is in an unknown format, or is a log with no query in it")


def _not_dns_error(name: str, cause: object) -> InputError:
    return _UnrelatedError(f"{name!r} {cause}. {FORMATS}")
