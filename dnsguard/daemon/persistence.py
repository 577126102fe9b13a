"""The daemon's side of the state. No fault of the disk stops detection, or the events."""

import logging
import sqlite3
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence

from dnsguard.config import Config
from dnsguard.core.health import Health
from dnsguard.core.keys import unpack_keys
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS, SECOND
from dnsguard.daemon.retention import enforce_retention
from dnsguard.detect.draws import Draws
from dnsguard.detect.incident import Alert, Incident
from dnsguard.errors import InputError
from dnsguard.outputs.delivery import Delivery
from dnsguard.outputs.ecs import decision_event, event_line, incident_event
from dnsguard.pipeline import Pipeline
from dnsguard.store.history import Chunk, Span, covering_span
from dnsguard.store.incidents import IncidentRecord
from dnsguard.store.store import Store
from dnsguard.triage.erase_target import EraseTarget
from dnsguard.triage.incident_io import load_incident, save_incident

log = logging.getLogger(__name__)

_REST_SECONDS = 5  # After a fault, since each try at a locked database waits.
_MAX_PENDING_CHUNKS, _MAX_PENDING_INCIDENTS = 16, 1000
_LAST_DELIVERY_SECONDS, _ESTABLISHED_HOURS = 5, 18


class Persistence:
    def __init__(self, store: Store, config: Config) -> None:
        self.store, self._draws = store, Draws(store.secret)
        self.delivery = Delivery(store.outbox, config.outputs)
        self.health, self.size = store.health.last_day(), store.size()
        self.faults: dict[str, str] = {}  # What cannot be done of late, and why.
        self.actions = Counter[str]()  # Events, since the start.
        self.last_incident_time = store.incidents.last_opened(int(time.time()))  # Or escalated.
        self._fits, self._rests_until, self._earliest = True, 0.0, 0
        self._chunks: deque[Chunk] = deque()
        self._losses: dict[int, Span] = {}  # By hour: the chunks that could not be stored.
        self._has_refused = False
        self._incidents: dict[str, tuple[Incident, int | None]] = {}

    def attempt(self, task: str, action: Callable[[], object]) -> bool:
        if time.monotonic() < self._rests_until:
            return False
        try:
            action()
        except (sqlite3.Error, OSError, InputError) as error:
            if self.faults.get(task) != str(error):
                log.error("Cannot %s in %s: %s. Detection goes on.", task, self.store.folder, error)
            self.faults[task] = str(error)
            if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY:
                self._rests_until = time.monotonic() + _REST_SECONDS
            return False
        if self.faults.pop(task, None):
            log.info("It can %s again.", task)
        return True

    def open_incidents(self) -> list[Incident]:
        return [load_incident(self.store, record) for record in self.store.incidents.still_open()]

    def add_history(self, chunk: Chunk) -> None:
        if not self.store.is_persistent or chunk.span()[0] < self._earliest:
            return
        self._chunks.append(chunk)
        while len(self._chunks) > _MAX_PENDING_CHUNKS * self._fits:
            lost = self._chunks.popleft().span()
            hour = lost[0] // HOUR_SECONDS
            self._losses[hour] = covering_span(lost, self._losses.get(hour))
        self.attempt("write", self._write_pending)

    def add_health(self, health: Health) -> None:
        def write() -> None:
            self._write_pending()
            self.store.health.add(int(time.time()), health)

        if self.attempt("write", write):
            self.attempt("read", self._read_health)
        elif health.lost_packets:
            self.health = health

    def _read_health(self) -> None:
        self.health = self.store.health.last_day()

    def save(self, incidents: Sequence[Incident]) -> None:
        self._incidents |= {incident.id: (incident, None) for incident in incidents}
        self.attempt("write", self._write_pending)

    def report(self, alerts: Sequence[Alert]) -> None:
        """An incident and its event are stored as one, before any output hears of it."""
        lines = [event_line(incident_event(alert)) for alert in alerts]
        self.actions.update(alert.action for alert in alerts)
        if any(alert.action in ("opened", "escalated") for alert in alerts):
            self.last_incident_time = int(time.time())
        for alert in (alert for alert in alerts if alert.action != "continued"):
            closed = alert.seconds if alert.action == "closed" else None
            self._incidents[alert.incident.id] = alert.incident, closed
        if lines and not self.attempt("write", lambda: self._write_pending(lines)):
            self.delivery.send_unstored(lines)
            self._incidents = dict(list(self._incidents.items())[-_MAX_PENDING_INCIDENTS:])
        if lines or self.delivery.is_busy():
            self.attempt("record deliveries", self.delivery.pump)

    def _write_pending(self, lines: Sequence[str] = ()) -> None:
        with self.store.transaction():
            for incident, closed in self._incidents.values():
                save_incident(self.store, incident, closed)
            for line in lines:
                self.store.outbox.add(int(time.time()), line)
            if not lines:
                self._write_history()
        self._incidents = {}
        if not lines:
            self._chunks.clear()
            self._losses.clear()

    def _write_history(self) -> None:
        for lost in self._losses.values():
            self.store.history.add_loss(lost)
        for chunk in self._chunks:
            if self.store.history.add_after_learning(chunk) and not self._has_refused:
                self._has_refused = True
                log.warning(
                    "Traffic has come that is dated before the end of the learning period. It is "
                    "judged, but not kept in the history."
                )

    def emit_decisions(self) -> None:
        store = self.store
        for decision in store.models.unreported():
            event_id = self._draws.event_id(f"decision {decision.id} {decision.seconds}")
            with store.transaction():
                store.outbox.add(int(time.time()), event_line(decision_event(decision, event_id)))
                store.models.mark_reported(decision)

    def has_commands(self) -> bool:
        return bool(self.store.commands.pending() or self.store.incidents.pending())

    def apply_commands(self, pipeline: Pipeline, save_all: Callable[[], None]) -> None:
        """Apply verdicts and commands. Each is marked applied once a checkpoint has its effect."""
        store = self.store
        commands, verdicts = store.commands.pending(), store.incidents.pending()
        if not commands and not verdicts:
            return
        self.report(pipeline.close_windows())
        self.save(pipeline.take_changed_incidents())
        closings = list(map(self._verdict_event, verdicts))
        for record in verdicts:
            pipeline.apply_verdict(record.key, record.id)
        for packed in filter(None, commands.values()):
            pipeline.forget(target := EraseTarget(*unpack_keys(packed)))
            self.delivery.drop_queued(target.is_in_event)
        save_all()
        with store.transaction():
            for record, line in zip(verdicts, closings, strict=True):
                store.outbox.add(int(time.time()), line)
                store.incidents.mark_applied(record)
            for command in commands:
                store.commands.mark_applied(command)

    def _verdict_event(self, record: IncidentRecord) -> str:
        event_id = self._draws.event_id(f"{record.id} {record.verdict} {record.judged}")
        incident = load_incident(self.store, record)
        alert = incident.alert(event_id, "closed", (record.judged or 0) * SECOND, "verdict")
        return event_line(incident_event(alert, record))

    def on_clock_jump(self, now: int) -> None:
        """It has gone far back, and either time may be the wrong one, so history stays.

        What now comes must not pass for the start of the learning period.
        """
        self.attempt("read", self._note_first_hour)
        self.attempt("write", lambda: self.store.health.delete_after(now + DAY_SECONDS))
        self.last_incident_time = min(self.last_incident_time, now)

    def _note_first_hour(self) -> None:
        spans = self.store.history.spans()
        self._earliest = spans[0][0] if spans[_ESTABLISHED_HOURS:] else 0

    def enforce_retention(self, config: Config) -> None:
        now = int(time.time())
        if not self.store.is_persistent:  # The files are not its own.
            self.store.outbox.expire(now - DAY_SECONDS)
            self.store.incidents.expire(now)
            return
        self._fits, self.size = enforce_retention(self.store, config, now), self.store.size()
        if not self._fits:
            raise OSError("the learning period alone fills it, so no more history is kept")

    def close(self) -> None:
        """Give the outputs that are up a moment. What is left waits for the next start."""
        deadline = time.monotonic() + _LAST_DELIVERY_SECONDS
        self.attempt("record deliveries", self.delivery.pump)
        while self.delivery.is_busy() and time.monotonic() < deadline:
            time.sleep(0.01)
            self.attempt("record deliveries", self.delivery.pump)
        self.attempt("record deliveries", self.delivery.pump)
