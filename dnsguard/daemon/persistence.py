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
from dnsguard.daemon.retention import tidy
from dnsguard.detect.draws import Draws
from dnsguard.detect.incident import Alert, Incident
from dnsguard.errors import InputError
from dnsguard.outputs.delivery import Delivery
from dnsguard.outputs.ecs import decision_event, event_line, incident_event
from dnsguard.pipeline import Pipeline
from dnsguard.store.history import Chunk, Span, hull
from dnsguard.store.incidents import Record
from dnsguard.store.store import Store
from dnsguard.triage.erase_target import Subject
from dnsguard.triage.incident_io import load_incident, save_incident

log = logging.getLogger(__name__)

_REST_SECONDS = 5  # After a fault, since each try at a locked database waits.
_MOST_OWED_CHUNKS, _MOST_OWED_INCIDENTS = 16, 1000
_LAST_DELIVERY_SECONDS, _ESTABLISHED_HOURS = 5, 18


class Keeper:
    def __init__(self, store: Store, config: Config) -> None:
        self.store, self._draws = store, Draws(store.secret)
        self.delivery = Delivery(store.outbox, config.outputs)
        self.health, self.size = store.health.last_day(), store.size()
        self.faults: dict[str, str] = {}  # What cannot be done of late, and why.
        self.actions = Counter[str]()  # Events, since the start.
        self.last_trouble = store.incidents.last_opened(int(time.time()))  # Or escalated.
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
        if not self.store.is_lasting or chunk.span()[0] < self._earliest:
            return
        self._chunks.append(chunk)
        while len(self._chunks) > _MOST_OWED_CHUNKS * self._fits:
            lost = self._chunks.popleft().span()
            hour = lost[0] // HOUR_SECONDS
            self._losses[hour] = hull(lost, self._losses.get(hour))
        self.attempt("write", self._write_owed)

    def add_health(self, health: Health) -> None:
        def write() -> None:
            self._write_owed()
            self.store.health.add(int(time.time()), health)

        if self.attempt("write", write):
            self.attempt("read", self._read_health)
        elif health.lost_packets:
            self.health = health

    def _read_health(self) -> None:
        self.health = self.store.health.last_day()

    def save(self, incidents: Sequence[Incident]) -> None:
        self._incidents |= {incident.id: (incident, None) for incident in incidents}
        self.attempt("write", self._write_owed)

    def report(self, alerts: Sequence[Alert]) -> None:
        """An incident and its event are stored as one, before any output hears of it."""
        lines = [event_line(incident_event(alert)) for alert in alerts]
        self.actions.update(alert.action for alert in alerts)
        if any(alert.action in ("opened", "escalated") for alert in alerts):
            self.last_trouble = int(time.time())
        for alert in (alert for alert in alerts if alert.action != "continued"):
            closed = alert.seconds if alert.action == "closed" else None
            self._incidents[alert.incident.id] = alert.incident, closed
        if lines and not self.attempt("write", lambda: self._write_owed(lines)):
            self.delivery.send_unstored(lines)
            self._incidents = dict(list(self._incidents.items())[-_MOST_OWED_INCIDENTS:])
        if lines or self.delivery.is_busy():
            self.attempt("note deliveries", self.delivery.pump)

    def _write_owed(self, lines: Sequence[str] = ()) -> None:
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

    def tell_of_decisions(self) -> None:
        store = self.store
        for decision in store.models.unreported():
            event_id = self._draws.event_id(f"decision {decision.id} {decision.seconds}")
            with store.transaction():
                store.outbox.add(int(time.time()), event_line(decision_event(decision, event_id)))
                store.models.mark_reported(decision)

    def has_commands(self) -> bool:
        return bool(self.store.requests.unheard() or self.store.incidents.unheard())

    def follow_commands(self, pipeline: Pipeline, save_all: Callable[[], None]) -> None:
        """A command counts as heard only once the checkpoint shows its effect."""
        store, casework = self.store, pipeline.detector.casework
        requests, verdicts = store.requests.unheard(), store.incidents.unheard()
        if not requests and not verdicts:
            return
        self.report(pipeline.finish())
        self.save(casework.take_changed())
        closings = [self._hear_verdict(record, pipeline) for record in verdicts]
        for packed in filter(None, requests.values()):
            subject = Subject(*unpack_keys(packed))
            for incident in casework.incidents():
                if subject.covers(incident.key):
                    pipeline.start_afresh(incident.key)
                subject.strike_from(incident)
            casework.trail.clear()
            subject.strike_from_tables(pipeline.tables)
            self.delivery.withhold(subject.is_in_event)
        save_all()
        with store.transaction():
            for record, line in zip(verdicts, closings, strict=True):
                store.outbox.add(int(time.time()), line)
                store.incidents.mark_heard(record)
            for request in requests:
                store.requests.mark_heard(request)

    def _hear_verdict(self, record: Record, pipeline: Pipeline) -> str:
        """Return its event."""
        open_id = pipeline.detector.casework.id_of(record.key)
        if open_id in (None, record.id):  # Or else a later incident is open, and goes on.
            pipeline.start_afresh(record.key)
        event_id = self._draws.event_id(f"{record.id} {record.verdict} {record.judged}")
        incident = load_incident(self.store, record)
        alert = incident.alert(event_id, "closed", (record.judged or 0) * SECOND, "verdict")
        return event_line(incident_event(alert, record))

    def doubt_clock(self, now: int) -> None:
        """It has gone far back, and either time may be the wrong one, so history stays.

        What now comes must not pass for the start of the learning period.
        """
        self.attempt("read", self._note_first_hour)
        self.attempt("write", lambda: self.store.health.forget_after(now + DAY_SECONDS))
        self.last_trouble = min(self.last_trouble, now)

    def _note_first_hour(self) -> None:
        spans = self.store.history.spans()
        self._earliest = spans[0][0] if spans[_ESTABLISHED_HOURS:] else 0

    def tidy(self, config: Config) -> None:
        now = int(time.time())
        if not self.store.is_lasting:  # The files are not its own.
            self.store.outbox.expire(now - DAY_SECONDS)
            self.store.incidents.expire(now)
            return
        self._fits, self.size = tidy(self.store, config, now), self.store.size()
        if not self._fits:
            raise OSError("the learning period alone fills it, so no more history is kept")

    def close(self) -> None:
        """Give the outputs that are up a moment. What is left waits for the next start."""
        deadline = time.monotonic() + _LAST_DELIVERY_SECONDS
        self.attempt("note deliveries", self.delivery.pump)
        while self.delivery.is_busy() and time.monotonic() < deadline:
            time.sleep(0.01)
            self.attempt("note deliveries", self.delivery.pump)
        self.attempt("note deliveries", self.delivery.pump)
