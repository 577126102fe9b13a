"""A file or a pipe as a window of decompressed bytes that moves forwards."""

import io
from typing import IO, Any, cast

import numpy as np
from xopen import xopen

MAX_RECORD = 2**20  # A packet, a pcapng block or a line. Captures stop at 256 KiB a packet.


class DamagedError(Exception):
    """The input cannot be read past this point."""


class _Counted(io.RawIOBase):
    """Counts what is read. It has no name, since xopen would trust that before the content."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.position = cast(io.BufferedReader, file), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # The first read waits for enough bytes to recognise the compression.
        size = self.file.readinto1(buffer) if self.position else self.file.readinto(buffer)
        self.position += size
        return size


class Stream:
    def __init__(self, file: IO[bytes], chunk: int = 3 * MAX_RECORD) -> None:
        self._counted = _Counted(file)
        self._plain = cast(
            io.BufferedReader, xopen(io.BufferedReader(self._counted), "rb", threads=0)
        )
        self._buffer = np.empty(chunk + MAX_RECORD + 1, np.uint8)
        self._chunk, self._start, self._stop = chunk, 0, 0
        self.consumed = 0
        self.fault: Exception | None = None  # Why decompression stopped early, if it did.
        self.is_last = False  # Whether `data` runs to the end of the input.

    @property
    def file_position(self) -> int:
        return self._counted.position

    @property
    def data(self) -> np.ndarray:
        """The bytes that have been read and not yet consumed."""
        return self._buffer[self._start : self._stop]

    def consume(self, size: int) -> None:
        self._start += size
        self.consumed += size

    def append(self, value: int) -> None:
        self._buffer[self._stop] = value
        self._stop += 1

    def need(self, size: int) -> bytes:
        """The next `size` bytes, or all that is left if that is fewer."""
        while len(self.data) < size and self.refill():
            pass
        return self.data[:size].tobytes()

    def refill(self) -> bool:
        """Read on, and say whether there was more."""
        kept = len(self.data)
        if kept > MAX_RECORD:
            raise DamagedError(f"a record is longer than the limit of {MAX_RECORD:,} bytes")
        self._buffer[:kept] = self.data
        self._start, self._stop = 0, kept
        while not self.is_last and self._stop < kept + self._chunk:
            try:
                size = self._plain.readinto1(self._buffer[self._stop : kept + self._chunk].data)
            except Exception as error:  # Each decompressor has errors of its own.
                self.fault, size = error, 0
            self._stop += size
            self.is_last = size == 0
        return self._stop > kept
