"""The queue through which a CLI command asks the daemon to flush its data, or to erase keys."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_AGE_SECONDS = 3600  # An older request was left by a command that died.


class DaemonCommands:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    @contextmanager
    def send(self, forget: bytes | None, seconds: float) -> Iterator[bool]:
        """Queue a request, wait up to `seconds`, and yield whether the daemon has applied it.

        `forget` holds the packed keys to erase, or None for a flush alone. The request stays in the
        database until the `with` block ends.
        """
        query = "INSERT INTO commands VALUES (NULL, ?, ?, 0)"
        request_id = self._database.execute(query, (int(time.time()), forget)).lastrowid
        deadline = time.monotonic() + seconds
        try:
            while request_id in self.pending() and time.monotonic() < deadline:
                time.sleep(0.02)
            yield request_id not in self.pending()
        finally:
            query = "DELETE FROM commands WHERE id = ? OR seconds < ?"
            self._database.execute(query, (request_id, time.time() - _MAX_AGE_SECONDS))

    def pending(self) -> dict[int, bytes | None]:
        """Return the packed keys to erase, or None, of each unapplied request, by request id."""
        return dict(self._database.execute("SELECT id, forget FROM commands WHERE NOT is_applied"))

    def mark_applied(self, request: int) -> None:
        self._database.execute("UPDATE commands SET is_applied = 1 WHERE id = ?", (request,))

    def is_forgetting(self) -> bool:
        """Return whether a `forget` command is in progress."""
        query = "SELECT 1 FROM commands WHERE forget IS NOT NULL AND seconds > ?"
        return bool(self._database.execute(query, (time.time() - _MAX_AGE_SECONDS,)).fetchone())
