"""Files, folders and pipes as one stream of batches. Formats are recognised by content."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from io import BufferedIOBase
from pathlib import Path
from typing import cast

import numpy as np

from dnsguard.errors import InputError
from dnsguard.ingest.capture import Pcap, Pcapng
from dnsguard.ingest.merge import Source, merge_by_time
from dnsguard.ingest.sink import CUT_SHORT, ROWS, Sink, Tally, port_table
from dnsguard.ingest.stream import DamagedError, Stream
from dnsguard.ingest.zeek import OtherLogError, ZeekLog
from dnsguard.records import Batch

log = logging.getLogger(__name__)

Reader = Pcap | Pcapng | ZeekLog
_HEAD_BYTES = 4096
_GIVE = "Give a pcap, a pcapng or a Zeek dns.log in TSV, plain or compressed (gz, bz2, xz, zst)."
_HINTS = {
    "unknown_link_type": "Capture on an Ethernet, loopback, `any` or bare IP interface.",
    "cut_short": "The packets are cut short: capture with a snap length of 0.",
    "no_time": "The records have no usable time: dnsguard needs epoch seconds.",
    "dns_over_tcp": "DNS over TCP is charged to the client, but its names are not read.",
    "later_fragment": "Fragments are not joined: only a question in the first one is read.",
    "response": "It holds only responses: capture the traffic towards the server too.",
    "other_traffic": "If DNS runs on another port here, set `ports` in the configuration.",
}


class _UnrelatedError(InputError):
    """A file that holds no DNS traffic in a known format."""


class Inputs:
    """Iterate once for the batches, merged by time. `tally` counts what became of each record."""

    def __init__(self, names: Sequence[str | Path], ports: Iterable[int] = (53,)) -> None:
        self.tally = Tally()
        self.total_bytes: int | None = 0  # None if a pipe makes it unknown.
        self.bytes_read = 0
        self._names, self._ports = [str(name) for name in names], port_table(ports)
        self._unknown_links: set[int] = set()
        self._sources = list(self._find_sources())

    def __iter__(self) -> Iterator[Batch]:
        yield from merge_by_time(self._sources)
        if not self.tally.used:
            raise InputError(self._why_empty())
        if self._unknown_links and self.tally.skipped()["unknown_link_type"]:
            log.warning("Packets of link type %s were skipped.", self._link_list())

    def _find_sources(self) -> Iterator[Source]:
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
                    yield self._source(file)
                except _UnrelatedError:
                    if not is_folder:
                        raise
                    unrelated.append(file)
            if len(unrelated) == len(files):
                raise InputError(f"The folder {name!r} holds no DNS capture or log. {_GIVE}")
            if unrelated:
                log.warning("Skipped %d unrelated files, such as %r.", len(unrelated), unrelated[0])

    def _source(self, name: str) -> Source:
        if name == "-" or not Path(name).is_file():  # A pipe can be read only once.
            self.total_bytes = None
            reader = _recognise(name, Stream(_open(name)))
            return Source(self._read(name, reader), 0, reader.lateness)
        with _open(name) as file:
            reader = _recognise(name, Stream(file, chunk=2**14))
            try:
                first = next(_batches(reader, Tally(), self._ports, patience=16), None)
            except OtherLogError as error:
                raise _not_dns(name, error) from None
            except DamagedError:  # The real read reports it.
                first = None
        if self.total_bytes is not None:
            self.total_bytes += _status(name).st_size
        return Source(self._read_file(name), first.rows["time"][0] if first else 0, reader.lateness)

    def _read_file(self, name: str) -> Iterator[Batch]:
        with _open(name) as file:
            yield from self._read(name, _recognise(name, Stream(file)))

    def _read(self, name: str, reader: Reader) -> Iterator[Batch]:
        stream, position = reader.stream, 0
        try:
            for batch in _batches(reader, self.tally, self._ports):
                self.bytes_read += stream.file_position - position
                position = stream.file_position
                yield batch
            if len(stream.data):
                self.tally.counts[CUT_SHORT] += 1
            if stream.fault:
                log.warning(
                    "%r is cut or damaged (%s); all before that was read.", name, stream.fault
                )
            elif len(stream.data):
                log.warning("%r is cut in mid-packet; all its whole packets were read.", name)
        except OtherLogError as error:
            raise _not_dns(name, error) from None
        except DamagedError as error:
            log.warning(
                "%r is damaged at byte %d: %s. The rest of it was not read.",
                *(name, stream.consumed, error),
            )
        self.bytes_read += stream.file_position - position
        self._unknown_links |= reader.unknown_links

    def _link_list(self) -> str:
        return ", ".join(map(str, sorted(self._unknown_links)))

    def _why_empty(self) -> str:
        skipped = self.tally.skipped()
        # Responses outnumber most causes, but are the cause only when there is nothing else.
        reason = max(
            skipped, key=lambda why: min(skipped[why], 0.5) if why == "response" else skipped[why]
        )
        hint = _HINTS.get(reason, _GIVE) if self.tally.read else "Check that the capture ran."
        if reason == "unknown_link_type":
            hint = f"Link type {self._link_list()} is not supported. {hint}"
        return f"No DNS query in {', '.join(map(repr, self._names[:3]))}: {self.tally}. {hint}"


def _batches(
    reader: Reader, tally: Tally, ports: np.ndarray, patience: float = float("inf")
) -> Iterator[Batch]:
    """Read to the end, or until `patience` refills are spent. No batch is empty."""
    stream, sink = reader.stream, Sink.empty(tally, ports)
    while True:
        taken = reader.scan(sink)
        stream.consume(taken)
        if sink.filled[ROWS]:
            yield sink.batch()
            sink = Sink.empty(tally, ports)
        if not taken:
            patience -= 1
            was_last = stream.is_last
            if patience < 0 or (not stream.refill() and was_last):
                return


def _status(name: str) -> os.stat_result:
    try:
        return Path(name).stat()
    except OSError as error:
        raise _unreadable(name, error) from None


def _open(name: str) -> BufferedIOBase:
    try:
        return cast(BufferedIOBase, sys.stdin.buffer) if name == "-" else Path(name).open("rb")
    except OSError as error:
        raise _unreadable(name, error) from None


def _unreadable(name: str, error: OSError) -> InputError:
    return InputError(
        f"Cannot read {name!r}: {error.strerror}. Check the path and its permissions."
    )


def _not_dns(name: str, error: OtherLogError) -> InputError:
    return _UnrelatedError(f"{name!r} is a Zeek log, but {error}. Give Zeek's dns.log.")


def _recognise(name: str, stream: Stream) -> Reader:
    head = stream.need(_HEAD_BYTES)
    for reader in (Pcap, Pcapng, ZeekLog):
        if reader.recognises(head):
            try:
                return reader(stream)
            except DamagedError as error:
                raise _UnrelatedError(f"{name!r} is cut short: {error}. Copy it again.") from None
    if stream.fault:
        raise _UnrelatedError(f"Cannot decompress {name!r}: {stream.fault}. Copy it again.")
    raise _UnrelatedError(f"{name!r} is {'in an unknown format' if head else 'empty'}. {_GIVE}")
