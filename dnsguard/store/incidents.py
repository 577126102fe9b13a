"""Stores incidents and their verdicts.

Evidence is in a table of its own, because it expires while a judged incident's record stays.
"""

import json
import sqlite3
from dataclasses import dataclass, fields
from typing import Literal

from dnsguard.core.times import DAY_SECONDS
from dnsguard.errors import InputError
from dnsguard.store.database import transaction

Verdict = Literal["benign", "malicious", "exercise"]


@dataclass(frozen=True)
class IncidentRecord:
    """An incident's row in the database. Times are in epoch seconds."""

    id: str
    key: bytes
    opened: int
    last_alert: int
    closed: int | None = None
    client: bytes | None = None
    bytes: float | None = None
    verdict: Verdict | None = None
    note: str | None = None
    judged: int | None = None
    verdict_baseline: int | None = None  # The id of the baseline that a benign verdict made.
    exclusion: int | None = None  # The id of the exclusion that any other verdict made.
    is_of_new_names: bool = False  # Whether a view of `new_bytes` opened it.
    parent: str | None = None  # The id of the incident that this one is a child of.

    @property
    def flagged_days(self) -> tuple[int, int]:
        """Return the start of the first UTC day with a flag, and the end of the last."""
        return self.opened // DAY_SECONDS * DAY_SECONDS, (
            self.last_alert // DAY_SECONDS + 1
        ) * DAY_SECONDS


_COLUMNS = ", ".join(field.name for field in fields(IncidentRecord))


class Incidents:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def _where(self, condition: str, *values: object) -> list[IncidentRecord]:
        query = f"SELECT {_COLUMNS} FROM incidents WHERE {condition} ORDER BY opened, id"
        return [IncidentRecord(*row) for row in self._database.execute(query, values)]

    def all(self) -> list[IncidentRecord]:
        return self._where("1")

    def still_open(self) -> list[IncidentRecord]:
        return self._where("closed IS NULL")

    def of_key(self, key: bytes) -> list[IncidentRecord]:
        return self._where("key = ?", key)

    def children_of(self, incident_id: str) -> list[IncidentRecord]:
        return self._where("parent = ?", incident_id)

    def members(self, record: IncidentRecord) -> list[IncidentRecord]:
        """Return the parent and then all the children of the incident that a record is part of."""
        parent = record.parent or record.id
        return self._where("id = ?", parent) + self.children_of(parent)

    def last_opened(self, now: int) -> int:
        """Return the latest time up to `now` at which an incident opened, or 0."""
        query = "SELECT coalesce(max(opened), 0) FROM incidents WHERE opened <= ?"
        return int(self._database.execute(query, (now,)).fetchone()[0])

    def by_id_prefix(self, start: str) -> IncidentRecord:
        """Return the one incident whose id begins with `start`, or raise InputError."""
        found = self._where("substr(id, 1, ?) = ?", len(start := start.strip()), start.lower())
        if not start or len(found) != 1:
            count = "No incident's id starts" if not found else f"{len(found)} incidents' ids start"
            raise InputError(f"{count} with {start!a}. `dnsguard incidents list` shows them.")
        return found[0]

    def save(self, record: IncidentRecord, state: str) -> None:
        """Insert or update an incident, with its evidence as JSON in `state`.

        A verdict or a closing time that another process has stored meanwhile is kept.
        """
        with transaction(self._database):
            self._database.execute(
                "INSERT INTO incidents (id, key, opened, last_alert, closed, client, bytes, "
                "is_of_new_names, parent) VALUES (:id, :key, :opened, :last_alert, :closed, "
                ":client, :bytes, :is_of_new_names, :parent) ON CONFLICT (id) DO UPDATE SET "
                "last_alert = :last_alert, closed = coalesce(closed, :closed), client = :client, "
                "bytes = :bytes, "
                "parent = CASE WHEN verdict IS NULL THEN :parent ELSE parent END",
                vars(record),
            )
            self._database.execute("REPLACE INTO evidence VALUES (?, ?)", (record.id, state))

    def evidence_json(self, incident_id: str) -> str | None:
        query = "SELECT state FROM evidence WHERE incident = ?"
        return next(iter(self._database.execute(query, (incident_id,)).fetchone() or ()), None)

    def save_verdict(self, record: IncidentRecord) -> None:
        """Store the record's verdict, and mark it as pending for the daemon to apply."""
        self._database.execute(
            "UPDATE incidents SET closed = :closed, verdict = :verdict, note = :note, "
            "judged = :judged, verdict_baseline = :verdict_baseline, exclusion = :exclusion, "
            "is_applied = 0 WHERE id = :id",
            vars(record),
        )

    def subtrees(self, incident_id: str) -> dict[bytes, float] | None:
        """Return a judged incident's tunnel subtrees, each with its share of the bytes.

        The subtrees are kept after the evidence expires. None means that none were ever saved.
        """
        query = "SELECT subtrees FROM incidents WHERE id = ? AND subtrees IS NOT NULL"
        for (saved,) in self._database.execute(query, (incident_id,)).fetchall():
            return {bytes.fromhex(name): share for name, share in json.loads(saved).items()}
        return None

    def save_subtrees(self, incident_id: str, shares: dict[bytes, float]) -> None:
        saved = json.dumps({name.hex(): share for name, share in shares.items()})
        self._database.execute(
            "UPDATE incidents SET subtrees = ? WHERE id = ?", (saved, incident_id)
        )

    def pending(self) -> list[IncidentRecord]:
        """Return the incidents whose verdicts the daemon has not yet applied."""
        return self._where("NOT is_applied")

    def mark_applied(self, record: IncidentRecord) -> None:
        """Mark the record's verdict as applied, unless the verdict has changed meanwhile."""
        query = "UPDATE incidents SET is_applied = 1 WHERE id = ? AND verdict = ?"
        self._database.execute(query, (record.id, record.verdict))

    def delete(self, incident_id: str) -> None:
        """Delete an incident. Its oldest child, if it has any, becomes the others' parent."""
        for heir in self.children_of(incident_id)[:1]:
            query = "UPDATE incidents SET parent = nullif(?, id) WHERE parent = ?"
            self._database.execute(query, (heir.id, incident_id))
        self._database.execute("DELETE FROM incidents WHERE id = ?", (incident_id,))
        self._database.execute("DELETE FROM evidence WHERE incident = ?", (incident_id,))

    def expire(self, seconds: int) -> None:
        """Delete the incidents that closed before the time `seconds`, with their evidence.

        An incident keeps its record, without the client's address, if it has a verdict or is from
        the learning period: that period's history is kept, and must not be learned unjudged.
        """
        with transaction(self._database):
            for statement in (
                "DELETE FROM evidence WHERE incident IN "
                "(SELECT id FROM incidents WHERE closed < ?)",
                "DELETE FROM incidents WHERE closed < ? AND verdict IS NULL AND opened > coalesce("
                "(SELECT value FROM settings WHERE name = 'learned_until'), "
                "(SELECT max(last) FROM history), 0)",
                "UPDATE incidents SET client = NULL WHERE closed < ? AND client IS NOT NULL",
            ):
                self._database.execute(statement, (seconds,))
            self._database.execute(
                "UPDATE incidents SET parent = NULL WHERE parent NOT IN (SELECT id FROM incidents)"
            )
