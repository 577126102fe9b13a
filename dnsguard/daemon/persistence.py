"""Writes the daemon's data to the state, so that no storage fault stops detection or events."""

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
from dnsguard.detect.stored_incidents import load_open_incidents, load_with_children, save_incident
from dnsguard.errors import InputError
from dnsguard.outputs.delivery import Delivery
from dnsguard.outputs.ecs import decision_event, event_line, incident_event
from dnsguard.pipeline import Pipeline
from dnsguard.store.history import Chunk, Span, covering_span
from dnsguard.store.incidents import IncidentRecord
from dnsguard.store.store import Store
from dnsguard.triage.erase_target import EraseTarget

log = logging.getLogger(__name__)

_BACKOFF_SECONDS = 5  # The pause after finding the database locked, since each attempt blocks.
_MAX_PENDING_CHUNKS, _MAX_PENDING_INCIDENTS = 16, 1000
_LAST_DELIVERY_SECONDS, _ESTABLISHED_HOURS = 5, 18


class Persistence:
    """Queues history, incidents and events for the store, and retries the writes that fail."""

    def __init__(self, store: Store, config: Config) -> None:
        self.store, self._draws = store, Draws(store.secret)
        self.delivery = Delivery(store.outbox, config.outputs)
        self.health, self.size = store.health.last_day(), store.size()
        self.faults: dict[str, str] = {}  # The error of each task whose last attempt failed.
        self.actions = Counter[str]()  # Incident events by action, since the daemon started.
        # When an incident last opened or escalated.
        self.last_incident_time = store.incidents.last_opened(int(time.time()))
        self._is_within_size, self._backoff_until, self._earliest_accepted = True, 0.0, 0
        self._chunks: deque[Chunk] = deque()
        self._losses: dict[int, Span] = {}  # By hour, the time span of the dropped chunks.
        self._has_warned_of_old_traffic = False
        self._incidents: dict[str, tuple[Incident, int | None]] = {}

    def attempt(self, task: str, action: Callable[[], object]) -> bool:
        """Run a storage action, and return whether it succeeded.

        A failure is logged and kept in `faults` under `task`. For a few seconds after the database
        was found locked, no action is run.
        """
        if time.monotonic() < self._backoff_until:
            return False
        try:
            action()
        except (sqlite3.Error, OSError, InputError) as error:
            if self.faults.get(task) != str(error):
                log.error("Cannot %s in %s: %s. Detection goes on.", task, self.store.folder, error)
            self.faults[task] = str(error)
            if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY:
                self._backoff_until = time.monotonic() + _BACKOFF_SECONDS
            return False
        if self.faults.pop(task, None):
            log.info("It can %s again.", task)
        return True

    def open_incidents(self) -> list[Incident]:
        return load_open_incidents(self.store)

    def add_history(self, chunk: Chunk) -> None:
        """Queue a chunk and try to write it. Chunks that overflow the queue count as lost."""
        if not self.store.is_persistent or chunk.span()[0] < self._earliest_accepted:
            return
        self._chunks.append(chunk)
        while len(self._chunks) > _MAX_PENDING_CHUNKS * self._is_within_size:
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
        """Queue the current state of open incidents, and try to write all that is queued."""
        self._incidents |= {incident.id: (incident, None) for incident in incidents}
        self.attempt("write", self._write_pending)

    def report(self, alerts: Sequence[Alert]) -> None:
        """Store the alerts' incidents and events in one transaction, then deliver the events.

        If the write fails, the events are sent to the outputs without being stored.
        """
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
        """Write the queued incidents, with the event `lines` if any, or else the queued history."""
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
            if self.store.history.add_after_learning(chunk) and not self._has_warned_of_old_traffic:
                self._has_warned_of_old_traffic = True
                log.warning(
                    "Traffic has come that is dated before the end of the learning period. It is "
                    "judged, but not kept in the history."
                )

    def emit_decisions(self) -> None:
        """Add an event to the outbox for each model decision that has not been reported."""
        store = self.store
        for decision in store.models.unreported():
            event_id = self._draws.event_id(f"decision {decision.id} {decision.seconds}")
            with store.transaction():
                store.outbox.add(int(time.time()), event_line(decision_event(decision, event_id)))
                store.models.mark_reported(decision)

    def has_commands(self) -> bool:
        """Return whether a command or a verdict is waiting to be applied."""
        return bool(self.store.commands.pending() or self.store.incidents.pending())

    def apply_commands(self, pipeline: Pipeline, save_all: Callable[[], None]) -> None:
        """Apply verdicts and commands. Each is marked applied once a checkpoint has its effect."""
        store = self.store
        commands, verdicts = store.commands.pending(), store.incidents.pending()
        if not commands and not verdicts:
            return
        self.report(pipeline.close_windows())
        self.save(pipeline.take_changed_incidents())
        closings = [self._verdict_event(record) for record in verdicts if not record.parent]
        # Children go first, so that only a child that joined after the verdict outlives its parent.
        for record in sorted(verdicts, key=lambda record: not record.parent):
            pipeline.apply_verdict(record.key, record.id)
        for packed in filter(None, commands.values()):
            pipeline.forget(target := EraseTarget(*unpack_keys(packed)))
            self.delivery.drop_queued(target.is_in_event)
        save_all()
        with store.transaction():
            for line in closings:
                store.outbox.add(int(time.time()), line)
            for record in verdicts:
                store.incidents.mark_applied(record)
            for command in commands:
                store.commands.mark_applied(command)

    def _verdict_event(self, record: IncidentRecord) -> str:
        """Return the JSON line of the event that closes an incident with its verdict."""
        event_id = self._draws.event_id(f"{record.id} {record.verdict} {record.judged}")
        incident = load_with_children(self.store, record)
        judged = {r.id for r in self.store.incidents.children_of(record.id) if r.verdict}
        incident.children = [child for child in incident.children if child.id in judged]
        alert = incident.alert(event_id, "closed", (record.judged or 0) * SECOND, "verdict")
        return event_line(incident_event(alert, record))

    def on_clock_jump(self, now: int) -> None:
        """Protect the state after the clock has jumped far back to `now`.

        Either time may be the wrong one, so the history is kept. Unless the history is still short,
        traffic dated before its start is no longer stored, so that such traffic cannot become the
        start of the learning period.
        """
        self.attempt("read", self._set_earliest_accepted)
        self.attempt("write", lambda: self.store.health.delete_after(now + DAY_SECONDS))
        self.last_incident_time = min(self.last_incident_time, now)

    def _set_earliest_accepted(self) -> None:
        """Refuse chunks from before the start of the history, unless the history is still short."""
        spans = self.store.history.spans()
        self._earliest_accepted = spans[0][0] if spans[_ESTABLISHED_HOURS:] else 0

    def enforce_retention(self, config: Config) -> None:
        """Delete old data, and raise OSError if the state still exceeds `state_mib`."""
        now = int(time.time())
        if not self.store.is_persistent:  # An in-memory fallback must not touch the state's files.
            self.store.outbox.expire(now - DAY_SECONDS)
            self.store.incidents.expire(now)
            return
        self._is_within_size, self.size = (
            enforce_retention(self.store, config, now),
            self.store.size(),
        )
        if not self._is_within_size:
            raise OSError("the learning period alone fills it, so no more history is kept")

    def close(self) -> None:
        """Give working outputs a few seconds to finish. Other events wait for the next start."""
        deadline = time.monotonic() + _LAST_DELIVERY_SECONDS
        self.attempt("record deliveries", self.delivery.pump)
        while self.delivery.is_busy() and time.monotonic() < deadline:
            time.sleep(0.01)
            self.attempt("record deliveries", self.delivery.pump)
        self.attempt("record deliveries", self.delivery.pump)
