"""A file that is reopened for each read, so that reading many files needs few descriptors."""

import errno
import io
import os
from pathlib import Path
from typing import Any


class ReopeningFile(io.RawIOBase):
    def __init__(self, path: Path) -> None:
        self._path, self._identity, self._offset = path, path.stat(), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._path.open("rb", buffering=0) as file:
            if not os.path.samestat(self._identity, os.fstat(file.fileno())):
                raise OSError(errno.ESTALE, "it was replaced while it was being read")
            size = os.preadv(file.fileno(), [buffer], self._offset)
        self._offset += size
        return size
