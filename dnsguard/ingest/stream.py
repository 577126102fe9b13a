"""Read a file or a pipe through a sliding buffer, decompressing the input if necessary."""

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

# The size limit for a packet, a pcapng block or a line. Capture tools stop at 256 KiB a packet.
MAX_RECORD = 2**20
_COMPRESSED_READ_BYTES = 2**16
MAX_WINDOW_LOG = 27  # Limits xz and zstd windows to 128 MiB, the most that any preset level uses.
# A compressed file may expand to FREE_BYTES plus MAX_RATIO times the compressed bytes read.
MAX_RATIO, FREE_BYTES = 500, 2**24
# Each call of `consume` also counts as this many bytes of expansion, because a header that is
# parsed in Python takes as long as this many bytes of records.
_BYTES_PER_CONSUME = 2**12

# The libraries' file objects would need less code, but isal's drops the end of a truncated file.
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"\x1f\x8b": lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ\0": lambda: lzma.LZMADecompressor(memlimit=2**MAX_WINDOW_LOG + 2**20),
    b"\x28\xb5\x2f\xfd": lambda: zstd.ZstdDecompressor(
        options={zstd.DecompressionParameter.window_log_max: MAX_WINDOW_LOG}
    ),
}
_READ_ERRORS: tuple[Any, ...] = (
    EOFError,
    OSError,
    igzip_lib.IsalError,
    lzma.LZMAError,
    zstd.ZstdError,
)


class CorruptInputError(Exception):
    """The input cannot be read past this point."""


class BombError(Exception):
    """Stored in `Stream.fault` when the input expands like a decompression bomb."""


class Stream:
    """A buffered input: parsers read `data` and call `consume`, and `refill` reads more."""

    def __init__(self, file: BufferedIOBase, chunk: int = 3 * MAX_RECORD) -> None:
        self._file, self._chunk = file, chunk
        self._buffer = np.empty(chunk + MAX_RECORD + 1, np.uint8)
        self.is_growing = False  # Whether a writer may yet finish the last line.
        self._begin()

    def _begin(self) -> None:
        """Reset the stream's state, and detect compression from the file's first bytes."""
        self._compressed, self._start, self._stop = self._file.read(6), 0, 0
        self.file_position, self.consumed, self._consume_calls = len(self._compressed), 0, 0
        self.fault: Exception | None = None  # Why reading stopped early, if it did.
        self.is_last = False  # Whether `data` runs to the end of the input.
        kinds = (
            make for magic, make in _DECOMPRESSORS.items() if self._compressed.startswith(magic)
        )
        self._make_decompressor = next(kinds, None)
        self._decompressor = self._make_decompressor and self._make_decompressor()
        if not self._decompressor:
            self.append(self._compressed)

    @property
    def data(self) -> np.ndarray:
        """The bytes that have been read and not yet consumed."""
        return self._buffer[self._start : self._stop]

    @property
    def is_compressed(self) -> bool:
        return self._decompressor is not None

    def consume(self, size: int) -> None:
        """Drop `size` bytes from the front of `data`, and end the stream if it expands too much."""
        self._start += size
        self.consumed += size
        self._consume_calls += 1
        work = self.consumed + self._consume_calls * _BYTES_PER_CONSUME
        if self._decompressor and work > FREE_BYTES + MAX_RATIO * self.file_position:
            self.fault = BombError(f"it expands more than the limit of {MAX_RATIO} times")
            self._start, self.is_last = self._stop, True

    def seek(self, offset: int) -> None:
        """Move to an offset in the decompressed bytes."""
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
        """Add bytes to the end of `data`, and return how many were added."""
        self._buffer.data[self._stop : self._stop + len(more)] = more
        self._stop += len(more)
        return len(more)

    def need(self, size: int) -> bytes:
        """Return the next `size` bytes without consuming them, or fewer if the input ends."""
        while len(self.data) < size and self.refill():
            pass
        return self.data[:size].tobytes()

    def refill(self) -> bool:
        """Read more input into `data`, and return whether any bytes were added."""
        kept = len(self.data)
        if kept > MAX_RECORD:
            raise CorruptInputError(f"a record is longer than the limit of {MAX_RECORD:,} bytes")
        self._buffer[:kept] = self.data
        self._start, self._stop = 0, kept
        read = self._decompress if self._decompressor else self._read_plain
        try:
            while not self.is_last and (room := kept + self._chunk - self._stop):
                self.is_last = not read(room)
        except _READ_ERRORS as error:
            self.fault, self.is_last = error, True
        return self._stop > kept

    def _read_plain(self, max_bytes: int) -> int:
        size = self._file.readinto1(self._buffer.data[self._stop : self._stop + max_bytes])
        self._stop += size
        self.file_position += size
        return size

    def _read_compressed(self) -> bytes:
        compressed = self._file.read1(_COMPRESSED_READ_BYTES)
        self.file_position += len(compressed)
        return compressed

    def _decompress(self, max_bytes: int) -> int:
        """Append up to `max_bytes` of decompressed data, and return how many: 0 at the end."""
        assert self._decompressor and self._make_decompressor
        while True:
            if self._decompressor.eof:  # Compressed streams may be concatenated.
                self._compressed = self._decompressor.unused_data or self._read_compressed()
                if not self._compressed:
                    return 0
                self._decompressor = self._make_decompressor()
            compressed, self._compressed = self._compressed, b""
            if plain := self._decompressor.decompress(compressed, max_bytes):
                return self.append(plain)
            if not self._decompressor.eof:
                self._compressed = self._read_compressed()
                if not self._compressed:
                    raise EOFError("it ends in mid-stream")
