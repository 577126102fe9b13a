"""Tails a log through rotation, truncation and restarts, with no line lost or repeated."""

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

# A rotated file is still read for this long, because its writer may still have it open.
GRACE_SECONDS = 10
_WRONG_CLOCK = 600 * SECOND
_WRONG_CLOCK_NOTE = "Its times are far from this host's. Unless that is a backlog, set `timezone`."


def check_log(path: Path) -> None:
    """Raise InputError unless the log is a readable file, or is absent from a readable folder."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{str(path)!r} is not a plain file. Give --follow the log itself.")
        os.close(os.open(path if path.exists() else path.parent, os.O_RDONLY))
    except OSError as error:
        raise unreadable(str(path), error) from None


class TailedLog(LiveSource):
    """A live source that tails one log, from the checkpoint's position or else from the end."""

    is_log = True

    def __init__(
        self, path: Path, ports: Iterable[int], zone: tzinfo | None, checkpoint: Checkpoint
    ) -> None:
        super().__init__(str(path), ports)
        self._path, self._zone, self._notes = path, zone, list[str]()
        self._key = f"log-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"
        self._file: TailedFile | None = None
        # Files that were rotated before they were read, oldest first.
        self._queued: list[TailedFile] = []
        # Maps each rotated file that is still watched to the monotonic time at which to close it.
        self._draining: dict[TailedFile, float] = {}
        self._is_caught_up = False  # Whether everything written so far has been read.
        self._read_at = time.time_ns()  # Every file rotated before this time has been read.
        self._header = bytes(checkpoint.get(f"{self._key}-header", b""))
        if self._key in checkpoint:
            offset, self._read_at = checkpoint[self._key].tolist()
            self._resume_at(offset, checkpoint[f"{self._key}-tail"].tobytes(), is_restart=True)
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
        """Yield the log's new queries, advance `watermark`, and note if its clock is wrong."""
        now, was_caught_up = time.time_ns(), self._is_caught_up
        for batch in filter(len, self._read(now)):
            newest = int(batch.rows["time"].max())
            if was_caught_up and abs(newest - now) > _WRONG_CLOCK:
                self._notes = [_WRONG_CLOCK_NOTE]
            self.watermark = (
                min(int(self.with_corrected_times(batch).rows["time"].max()), now) - WRITING_DELAY
            )
            yield batch
        if self._is_caught_up:
            self.watermark = now - WRITING_DELAY

    def close(self) -> Iterator[Batch]:
        self._draining = dict.fromkeys(self._draining, 0.0)
        with suppress(InputError):  # The error was raised before, or will be at the next start.
            yield from self.read()
        for file in filter(None, (self._file, *self._queued)):
            file.close()

    def _read(self, now: int) -> Iterator[Batch]:
        """Read the next chunk of each open file, and switch files after rotation or truncation."""
        for rotated, deadline in list(self._draining.items()):
            rotated.stream.is_growing = time.monotonic() < deadline
            yield from rotated.read(self.sink, self._header)
            if not rotated.stream.is_growing:
                rotated.close()
                del self._draining[rotated]
        file = self._file = self._file or self._open(self._path)
        if file and not file.offset and file.path == self._path:
            file = self._rotated_before(file)
        # Check for rotation before reading: if the writer had already moved to a new file, then
        # reading this file to its end misses nothing.
        replacement_size = self._replacement_size(file) if file else None
        if file:
            yield from file.read(self.sink, self._header)
            self._header = file.reader.header() if file.reader else self._header
        self._is_caught_up = not file
        if file and file.was_truncated:
            file.close()
            self._resume_at(file.offset, fingerprint(file.tail), is_restart=False)
        elif file and file.stream.is_last and (self._queued or replacement_size):
            self._draining[file] = time.monotonic() + GRACE_SECONDS
            self._read_at = max(self._read_at, file.status().st_mtime_ns)
            self._switch_to(self._queued or self._rotated_since(file, is_restart=False))
        elif file and file.stream.is_last:
            self._is_caught_up = True
            if replacement_size is None:
                self._read_at = now
        yield self.sink.take()

    def _switch_to(self, files: list[TailedFile]) -> None:
        """Make the first file current and queue the rest. With none, the log is reopened later."""
        self._file, self._queued = files[0] if files else None, files[1:]

    def _rotated_before(self, unread: TailedFile) -> TailedFile:
        """Return the file to read first: the oldest unread rotated file if any, else `unread`.

        While nothing has been read from the log, there are no last bytes to compare, so a
        copytruncate rotation would otherwise go unnoticed.
        """
        is_touched = unread.status().st_ctime_ns > self._read_at - SECOND
        if not is_touched or not (files := self._rotated_since(None, is_restart=False)):
            return unread
        unread.close()
        self._switch_to(files)
        return files[0]

    def _replacement_size(self, file: TailedFile) -> int | None:
        """Return the size of the file now at the log's path: 0 if absent, None if it is `file`."""
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return 0
        return None if os.path.samestat(status, file.status()) else status.st_size

    def _open(self, path: Path) -> TailedFile | None:
        """Open a file, or return None if it is absent. Raise InputError if it is unreadable."""
        try:
            return TailedFile(path, self._zone)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise unreadable(str(path), error) from None

    def _resume_at(self, offset: int, digest: bytes, *, is_restart: bool) -> None:
        """Resume at `offset` in whichever file now holds the last bytes read.

        That file may be the log, a rotated copy or a compressed archive. `digest` is the
        `fingerprint` of those bytes. Files that were rotated later are queued.
        """
        self._file, siblings = None, related_files(self._path, self._read_at)
        for path in [self._path, *(path for _, path in siblings)] if offset else []:
            with suppress(InputError):
                if (file := self._open(path)) and file.continues(offset, digest):
                    self._file = file
                    break
                if file:
                    file.close()
        if offset and not self._file:
            log.warning("%s was emptied or replaced, and no copy of it was found.", self.name)
            # The number of lost queries is unknown, but any loss marks the bound as degraded.
            self.stats.counts[LOST] += is_restart
        if not self._file or self._file.path != self._path:
            later = self._rotated_since(self._file, is_restart=is_restart)
            self._switch_to([self._file, *later] if self._file else later)

    def _rotated_since(self, last: TailedFile | None, *, is_restart: bool) -> list[TailedFile]:
        """Open and return the unread files that were rotated after `last`, oldest first."""
        since, files = max(self._read_at, last.status().st_mtime_ns if last else 0), []
        seen_heads = set()
        for written, path in related_files(self._path, since)[::-1]:
            if written <= since or not is_rotated_name(self._path, path.name):
                continue
            if file := self._open_rotated(path):
                # An archive's modification time is when it was compressed, however old its lines
                # are. So an archive is read only after a restart, and not if the file that it is
                # being compressed from is still there.
                head = file.first_bytes()
                is_old = file.stream.is_compressed and (not is_restart or head in seen_heads)
                if is_old or (
                    last and last.tail and file.continues(last.offset, fingerprint(last.tail))
                ):
                    file.close()
                else:
                    files.append(file)
                seen_heads.add(head)
        return files

    def _open_rotated(self, path: Path) -> TailedFile | None:
        """Open a rotated file. If it is unreadable, count a loss and return None."""
        try:
            return self._open(path)
        except InputError as error:
            log.warning("%s Its queries count as lost.", error)
            self.stats.counts[LOST] += 1
            return None
