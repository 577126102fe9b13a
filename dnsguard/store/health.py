"""Stores the capture's health counters, hour by hour."""

import sqlite3
from dataclasses import astuple

from dnsguard.core.health import Health
from dnsguard.core.times import HOUR_SECONDS


class HealthLog:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add(self, seconds: int, health: Health) -> None:
        """Merge the counters into the record of the hour that contains the time `seconds`."""
        self._database.execute(
            "INSERT INTO health VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (hour) DO UPDATE SET "
            "lost_packets = lost_packets + ?2, "
            "largest_evicted_bytes = max(largest_evicted_bytes, ?3), case_randomisers = ?4, "
            "queries = queries + ?5, unparsed = unparsed + ?6",
            (seconds // HOUR_SECONDS, *astuple(health)),
        )

    def _combined(self, hours: str) -> Health | None:
        """Return the combined health of the hours that match an SQL condition, or None."""
        count, *figures = self._database.execute(
            "SELECT count(*), sum(lost_packets), max(largest_evicted_bytes), "
            f"max(case_randomisers), sum(queries), sum(unparsed) FROM health WHERE {hours}"
        ).fetchone()
        return Health(*figures) if count else None

    def delete_after(self, seconds: int) -> None:
        self._database.execute("DELETE FROM health WHERE hour > ?", (seconds // HOUR_SECONDS,))

    def last_day(self) -> Health:
        """Return the combined health of the 24 hours that end with the latest record."""
        return self._combined("hour > (SELECT max(hour) FROM health) - 24") or Health()

    def at(self, seconds: int) -> Health | None:
        """Return the health of the hour that contains `seconds`, or None if it has no record."""
        return self._combined(f"hour = {seconds // HOUR_SECONDS:d}")
