"""A file or a pipe as a window of decompressed bytes that moves forwards."""

import bz2
import lzma
import sys
from collections.abc import Callable
from io import BufferedIOBase
from typing import Any

import numpy as np
from isal import igzip_lib

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RECORD = 2**20  # A packet, a pcapng block or a line. Captures stop at 256 KiB a packet.
_PACKED_READ = 2**16
MAX_WINDOW_LOG = 27  # Of xz and zstd: 128 MiB, which is the most that any of their levels uses.
MAX_RATIO, FREE_BYTES = 500, 2**24  # A file may expand to the sum of so many times and bytes.
_STEP_BYTES = 2**12  # A header that Python reads takes as long as this much of records.

# The libraries' file objects would be shorter, but isal's drops the end of a cut file.
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ\0": lambda: lzma.LZMADecompressor(memlimit=2**MAX_WINDOW_LOG + 2**20),
    b"\x28\xb5\x2f\xfd": lambda: zstd.ZstdDecompressor(
        options={zstd.DecompressionParameter.window_log_max: MAX_WINDOW_LOG}
    ),
}
_FAULTS: tuple[Any, ...] = (EOFError, OSError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError)


class CorruptInputError(Exception):
    """The input cannot be read past this point."""


class BombError(Exception):
    """A stream's `fault`, if it expands as no real input does."""


class Stream:
    def __init__(self, file: BufferedIOBase, chunk: int = 3 * MAX_RECORD) -> None:
        self._file, self._chunk = file, chunk
        self._buffer = np.empty(chunk + MAX_RECORD + 1, np.uint8)
        self.is_growing = False  # Whether a writer may yet finish the last line.
        self._begin()

    def _begin(self) -> None:
        self._packed, self._start, self._stop = self._file.read(6), 0, 0
        self.file_position, self.consumed, self._steps = len(self._packed), 0, 0
        self.fault: Exception | None = None  # Why reading stopped early, if it did.
        self.is_last = False  # Whether `data` runs to the end of the input.
        kinds = (make for magic, make in _DECOMPRESSORS.items() if self._packed.startswith(magic))
        self._make_decompressor = next(kinds, None)
        self._decompressor = self._make_decompressor and self._make_decompressor()
        if not self._decompressor:
            self.append(self._packed)

    @property
    def data(self) -> np.ndarray:
        """The bytes that have been read and not yet consumed."""
        return self._buffer[self._start : self._stop]

    @property
    def is_compressed(self) -> bool:
        return self._decompressor is not None

    def consume(self, size: int) -> None:
        self._start += size
        self.consumed += size
        self._steps += 1
        work = self.consumed + self._steps * _STEP_BYTES
        if self._decompressor and work > FREE_BYTES + MAX_RATIO * self.file_position:
            self.fault = BombError(f"it expands more than the limit of {MAX_RATIO} times")
            self._start, self.is_last = self._stop, True

    def seek(self, offset: int) -> None:
        """Go to a place in the decompressed bytes."""
        if self._decompressor:
            if offset < self.consumed:
                self._file.seek(0)
                self._begin()
            while self.consumed < offset and (len(self.data) or self.refill()):
                self.consume(min(len(self.data), offset - self.consumed))
        else:
            self.consumed = self.file_position = self._file.seek(offset)
            self._start, self._stop, self.is_last = 0, 0, False

    def append(self, more: bytes) -> int:
        self._buffer.data[self._stop : self._stop + len(more)] = more
        self._stop += len(more)
        return len(more)

    def need(self, size: int) -> bytes:
        """The next `size` bytes, or all that is left if that is fewer."""
        while len(self.data) < size and self.refill():
            pass
        return self.data[:size].tobytes()

    def refill(self) -> bool:
        """Read on, and say whether there was more."""
        kept = len(self.data)
        if kept > MAX_RECORD:
            raise CorruptInputError(f"a record is longer than the limit of {MAX_RECORD:,} bytes")
        self._buffer[:kept] = self.data
        self._start, self._stop = 0, kept
        read = self._decompress if self._decompressor else self._read_plain
        try:
            while not self.is_last and (room := kept + self._chunk - self._stop):
                self.is_last = not read(room)
        except _FAULTS as error:
            self.fault, self.is_last = error, True
        return self._stop > kept

    def _read_plain(self, most: int) -> int:
        size = self._file.readinto1(self._buffer.data[self._stop : self._stop + most])
        self._stop += size
        self.file_position += size
        return size

    def _read_packed(self) -> bytes:
        packed = self._file.read1(_PACKED_READ)
        self.file_position += len(packed)
        return packed

    def _decompress(self, most: int) -> int:
        assert self._decompressor and self._make_decompressor
        while True:
            if self._decompressor.eof:  # Archives may be joined end to end.
                self._packed = self._decompressor.unused_data or self._read_packed()
                if not self._packed:
                    return 0
                self._decompressor = self._make_decompressor()
            packed, self._packed = self._packed, b""
            if plain := self._decompressor.decompress(packed, most):
                return self.append(plain)
            if not self._decompressor.eof:
                self._packed = self._read_packed()
                if not self._packed:
                    raise EOFError("it ends in mid-stream")
