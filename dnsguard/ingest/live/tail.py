"""Following a log through rotation, truncation and restarts, with no line lost or repeated."""

import hashlib
import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import tzinfo
from pathlib import Path

import numpy as np

from dnsguard.core.batch import Batch
from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.times import SECOND
from dnsguard.errors import InputError
from dnsguard.ingest.hints import unreadable
from dnsguard.ingest.live.rotation import is_rotated_name, related_files
from dnsguard.ingest.live.source import WRITING_DELAY, LiveSource
from dnsguard.ingest.live.tailed_file import TailedFile, fingerprint
from dnsguard.ingest.stats import LOST

log = logging.getLogger(__name__)

GRACE_SECONDS = 10  # A rotated file is watched so long, for a writer that has yet to let go.
_WRONG_CLOCK = 600 * SECOND
_FAR_TIMES = "Its times are far from this host's. Unless that is a backlog, set `timezone`."


def check_log(path: Path) -> None:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{str(path)!r} is not a plain file. Give --follow the log itself.")
        os.close(os.open(path if path.exists() else path.parent, os.O_RDONLY))
    except OSError as error:
        raise unreadable(str(path), error) from None


class TailedLog(LiveSource):
    """It starts at the log's end, unless the checkpoint says where it stopped."""

    is_log = True

    def __init__(
        self, path: Path, ports: Iterable[int], zone: tzinfo | None, checkpoint: Checkpoint
    ) -> None:
        super().__init__(str(path), ports)
        self._path, self._zone, self._notes = path, zone, list[str]()
        self._key = f"log-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"
        self._file: TailedFile | None = None
        self._coming: list[TailedFile] = []  # Rotated before they were read, the oldest first.
        self._retired: dict[TailedFile, float] = {}  # To when each is closed.
        self._is_caught_up = False  # With the writer.
        self._read_at = time.time_ns()  # What was rotated before this has been read.
        self._header = bytes(checkpoint.get(f"{self._key}-header", b""))
        if self._key in checkpoint:
            offset, self._read_at = checkpoint[self._key].tolist()
            self._find(offset, checkpoint[f"{self._key}-tail"].tobytes(), is_restart=True)
        elif file := self._open(path):
            self._file = file
            file.skip_to_last_line()
        else:
            log.warning("%s does not exist yet. It is read once it does.", path)

    def position(self) -> Checkpoint:
        offset, tail = (self._file.offset, self._file.tail) if self._file else (0, b"")
        return {
            self._key: np.array([offset, self._read_at]),
            f"{self._key}-tail": np.frombuffer(fingerprint(tail), np.uint8),
            f"{self._key}-header": np.frombuffer(self._header, np.uint8),
        }

    def notes(self) -> list[str]:
        return self._notes + (self._file.reader.notes() if self._file and self._file.reader else [])

    def read(self) -> Iterator[Batch]:
        now, was_caught_up = time.time_ns(), self._is_caught_up
        for batch in filter(len, self._read(now)):
            newest = int(batch.rows["time"].max())
            if was_caught_up and abs(newest - now) > _WRONG_CLOCK:
                self._notes = [_FAR_TIMES]
            self.watermark = (
                min(int(self.with_corrected_times(batch).rows["time"].max()), now) - WRITING_DELAY
            )
            yield batch
        if self._is_caught_up:
            self.watermark = now - WRITING_DELAY

    def close(self) -> Iterator[Batch]:
        self._retired = dict.fromkeys(self._retired, 0.0)
        with suppress(InputError):  # It has been raised before, or will be at the next start.
            yield from self.read()
        for file in filter(None, (self._file, *self._coming)):
            file.close()

    def _read(self, now: int) -> Iterator[Batch]:
        for retired, deadline in list(self._retired.items()):
            retired.stream.is_growing = time.monotonic() < deadline
            yield from retired.read(self.sink, self._header)
            if not retired.stream.is_growing:
                retired.close()
                del self._retired[retired]
        file = self._file = self._file or self._open(self._path)
        if file and not file.offset and file.path == self._path:
            file = self._step_back_from(file)
        # Asked first: once the writer has moved on, reading to the end leaves nothing behind.
        other = self._other_in_place_of(file) if file else None
        if file:
            yield from file.read(self.sink, self._header)
            self._header = file.reader.header() if file.reader else self._header
        self._is_caught_up = not file
        if file and file.was_emptied:
            file.close()
            self._find(file.offset, fingerprint(file.tail), is_restart=False)
        elif file and file.stream.is_last and (self._coming or other):
            self._retired[file] = time.monotonic() + GRACE_SECONDS
            self._read_at = max(self._read_at, file.status().st_mtime_ns)
            self._go_on(self._coming or self._rotated_since(file, is_restart=False))
        elif file and file.stream.is_last:
            self._is_caught_up = True
            if other is None:
                self._read_at = now
        yield self.sink.take()

    def _go_on(self, files: list[TailedFile]) -> None:
        """To the first of these, or if there is none, to the log as it then is."""
        self._file, self._coming = files[0] if files else None, files[1:]

    def _step_back_from(self, unread: TailedFile) -> TailedFile:
        """With nothing read, nothing would show that it was filled, copied and emptied again."""
        is_touched = unread.status().st_ctime_ns > self._read_at - SECOND
        if not is_touched or not (files := self._rotated_since(None, is_restart=False)):
            return unread
        unread.close()
        self._go_on(files)
        return files[0]

    def _other_in_place_of(self, file: TailedFile) -> int | None:
        """The size of what now has the log's name; None if that is this file."""
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return 0
        return None if os.path.samestat(status, file.status()) else status.st_size

    def _open(self, path: Path) -> TailedFile | None:
        try:
            return TailedFile(path, self._zone)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise unreadable(str(path), error) from None

    def _find(self, offset: int, mark: bytes, *, is_restart: bool) -> None:
        """Go on in whichever file now holds the last bytes read: the log, a copy or an archive."""
        self._file, siblings = None, related_files(self._path, self._read_at)
        for path in [self._path, *(path for _, path in siblings)] if offset else []:
            with suppress(InputError):
                if (file := self._open(path)) and file.continues(offset, mark):
                    self._file = file
                    break
                if file:
                    file.close()
        if offset and not self._file:
            log.warning("%s was emptied or replaced, and no copy of it was found.", self.name)
            self.stats.counts[LOST] += is_restart  # How many is unknown, but the bound is degraded.
        if not self._file or self._file.path != self._path:
            later = self._rotated_since(self._file, is_restart=is_restart)
            self._go_on([self._file, *later] if self._file else later)

    def _rotated_since(self, last: TailedFile | None, *, is_restart: bool) -> list[TailedFile]:
        """The files that came between `last` and the log as it is now."""
        since, files = max(self._read_at, last.status().st_mtime_ns if last else 0), []
        starts = set()
        for written, path in related_files(self._path, since)[::-1]:
            if written <= since or not is_rotated_name(self._path, path.name):
                continue
            if file := self._open_rotated(path):
                # An archive that is being made has the time of its making, whatever it holds,
                # and the file that it is made from is still there.
                start = file.first_bytes()
                is_old = file.stream.is_compressed and (not is_restart or start in starts)
                if is_old or (
                    last and last.tail and file.continues(last.offset, fingerprint(last.tail))
                ):
                    file.close()
                else:
                    files.append(file)
                starts.add(start)
        return files

    def _open_rotated(self, path: Path) -> TailedFile | None:
        """A rotated file that cannot be read is a loss, but no reason to stop following the log."""
        try:
            return self._open(path)
        except InputError as error:
            log.warning("%s Its queries count as lost.", error)
            self.stats.counts[LOST] += 1
            return None
