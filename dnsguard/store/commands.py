"""How a command asks the running daemon to store all that it holds, or to forget something."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_SECONDS = 3600  # A request that is older was left by a command that died.


class Requests:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    @contextmanager
    def asking(self, forget: bytes | None, seconds: float) -> Iterator[bool]:
        """Wait to be heard, and give whether it was. The request stands until the block ends.

        `forget` holds packed keys.
        """
        query = "INSERT INTO requests VALUES (NULL, ?, ?, 0)"
        own = self._database.execute(query, (int(time.time()), forget)).lastrowid
        deadline = time.monotonic() + seconds
        try:
            while own in self.unheard() and time.monotonic() < deadline:
                time.sleep(0.02)
            yield own not in self.unheard()
        finally:
            query = "DELETE FROM requests WHERE id = ? OR seconds < ?"
            self._database.execute(query, (own, time.time() - _LONGEST_SECONDS))

    def unheard(self) -> dict[int, bytes | None]:
        return dict(self._database.execute("SELECT id, forget FROM requests WHERE NOT is_heard"))

    def mark_heard(self, request: int) -> None:
        self._database.execute("UPDATE requests SET is_heard = 1 WHERE id = ?", (request,))

    def is_forgetting(self) -> bool:
        query = "SELECT 1 FROM requests WHERE forget IS NOT NULL AND seconds > ?"
        return bool(self._database.execute(query, (time.time() - _LONGEST_SECONDS,)).fetchone())
