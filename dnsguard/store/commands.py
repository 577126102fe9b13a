"""How a command asks the running daemon to store all that it holds, or to forget something."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_SECONDS = 3600  # A request that is older was left by a command that died.


class DaemonCommands:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    @contextmanager
    def send(self, forget: bytes | None, seconds: float) -> Iterator[bool]:
        """Wait to be heard, and give whether it was. The request stands until the block ends.

        `forget` holds packed keys.
        """
        query = "INSERT INTO commands VALUES (NULL, ?, ?, 0)"
        own = self._database.execute(query, (int(time.time()), forget)).lastrowid
        deadline = time.monotonic() + seconds
        try:
            while own in self.pending() and time.monotonic() < deadline:
                time.sleep(0.02)
            yield own not in self.pending()
        finally:
            query = "DELETE FROM commands WHERE id = ? OR seconds < ?"
            self._database.execute(query, (own, time.time() - _LONGEST_SECONDS))

    def pending(self) -> dict[int, bytes | None]:
        return dict(self._database.execute("SELECT id, forget FROM commands WHERE NOT is_applied"))

    def mark_applied(self, request: int) -> None:
        self._database.execute("UPDATE commands SET is_applied = 1 WHERE id = ?", (request,))

    def is_forgetting(self) -> bool:
        query = "SELECT 1 FROM commands WHERE forget IS NOT NULL AND seconds > ?"
        return bool(self._database.execute(query, (time.time() - _LONGEST_SECONDS,)).fetchone())
