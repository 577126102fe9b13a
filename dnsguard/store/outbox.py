"""A durable queue of events, so that an output that was down gets them when it recovers."""

import sqlite3
from collections.abc import Callable


class Outbox:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._expired = database, list[int]()

    def add(self, seconds: int, line: str) -> None:
        self._database.execute("INSERT INTO events VALUES (NULL, ?, ?)", (seconds, line))

    def after(self, event: int, most: int) -> list[tuple[int, str]]:
        """Return the id and text of up to `most` events that follow the id `event`."""
        query = "SELECT id, line FROM events WHERE id > ? ORDER BY id LIMIT ?"
        return self._database.execute(query, (event, most)).fetchall()

    def count_after(self, event: int) -> int:
        query = "SELECT count(*) FROM events WHERE id > ?"
        return int(self._database.execute(query, (event,)).fetchone()[0])

    def delivered(self, output: str) -> int:
        """Return the id of the last event delivered to an output.

        A new output is registered at the end of the queue, so it gets only future events.
        """
        self._database.execute(
            "INSERT OR IGNORE INTO deliveries SELECT ?, coalesce(max(id), 0) FROM events", (output,)
        )
        query = "SELECT event FROM deliveries WHERE output = ?"
        return int(self._database.execute(query, (output,)).fetchone()[0])

    def mark_delivered(self, output: str, event: int) -> None:
        self._database.execute("UPDATE deliveries SET event = ? WHERE output = ?", (event, output))

    def expire(self, seconds: int) -> None:
        """Delete the events from before the time `seconds`, noting those not yet delivered."""
        query = """SELECT id FROM events
            WHERE seconds < ? AND id > (SELECT min(event) FROM deliveries)"""
        undelivered = [event for (event,) in self._database.execute(query, (seconds,))]
        self._database.execute("DELETE FROM events WHERE seconds < ?", (seconds,))
        self._expired += undelivered

    def take_expired(self) -> set[int]:
        """Return the ids of events that expired since the last call before all outputs had them."""
        expired, self._expired = set(self._expired), []
        return expired

    def delete_where(self, is_chosen: Callable[[str], bool]) -> None:
        events = self._database.execute("SELECT id, line FROM events")
        chosen = [(event,) for event, line in events if is_chosen(line)]
        self._database.executemany("DELETE FROM events WHERE id = ?", chosen)
