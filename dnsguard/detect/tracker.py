"""Track the open incidents, and emit the events with which they open, escalate and close."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from dnsguard.core.keys import DOMAIN
from dnsguard.core.times import DAY_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.core.windows import QUERIES
from dnsguard.detect.client_discount import ClientDiscount
from dnsguard.detect.draws import Draws
from dnsguard.detect.evidence import EvidenceCollector
from dnsguard.detect.incident import Action, Alert, ClosedWindow, Incident, Reason, Trigger
from dnsguard.features.qname import hash_keys
from dnsguard.features.windows import ChargedBatch
from dnsguard.jit.hashing import HashKey
from dnsguard.model.model import Model
from dnsguard.model.thresholds import escalation_burst, lookback_thresholds

MAX_COLLECTING = 1000  # Past this many open incidents, a new one collects no evidence.
MAX_OPEN = 10_000  # Past this many, the oldest one that collects no evidence is closed.
_WINDOW = WINDOW_SECONDS * SECOND


@dataclass
class _OpenIncident:
    incident: Incident
    key_hash: int = 0


class IncidentTracker:
    def __init__(
        self, draws: Draws, incidents: Iterable[Incident], sensor_names: Mapping[int, str]
    ) -> None:
        self._draws, self._collector = draws, EvidenceCollector(sensor_names)
        self.discount = ClientDiscount()
        self._open = {incident.key: _OpenIncident(incident) for incident in incidents}
        # The incidents that are collecting evidence, by the hash of their key.
        self.collecting: dict[int, _OpenIncident] = {}
        self._collecting_ids: set[str] = set()
        self._changed: set[bytes] = set()

    def reconfigure(
        self, model: Model, hash_key: HashKey, role_of: Callable[[bytes], str | None]
    ) -> None:
        # The paper's detector draws for each window, and keeps only the evidence of an opening.
        self._keeps_collecting = model.draw == "day"
        self._escalation_burst = escalation_burst(model)
        self._collector.reconfigure(hash_key, lookback_thresholds(model), role_of)
        self.discount.spans = [
            rule.view.seconds for rule in model.rules if rule.view.key == "client" and rule.value
        ]
        hashes = hash_keys(hash_key, [*self._open]).tolist()
        for entry, key_hash in zip(self._open.values(), hashes, strict=True):
            entry.key_hash = key_hash
            if not self._keeps_collecting:
                self._update_evidence(entry)
                self._stop_collecting(entry)
            elif key_hash not in self.collecting and self._admit_to_collecting(entry):
                self._collector.resume(entry.incident.key[0], key_hash, entry.incident.evidence)

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, key: bytes) -> bool:
        return key in self._open

    def id_of(self, key: bytes) -> str | None:
        return self._open[key].incident.id if key in self._open else None

    def observe(self, charged: ChargedBatch) -> None:
        """Pass a batch's queries to the evidence collector and to the client discount."""
        if len(charged.batch):
            rows, selected = self._collector.add_batch(charged)
            if len(selected):
                self.discount.add(rows, selected, self._collecting_id)

    def advance(self, seconds: int, *, is_new_day: bool) -> list[Alert]:
        """Move on to the window that starts at this time. A new day closes the quiet incidents."""
        self._collector.advance(seconds)
        closings = self._close_quiet(seconds) if is_new_day else []
        self.advance_discount(seconds - 1)
        return closings

    def advance_discount(self, seconds: int) -> None:
        self.discount.advance(seconds, self._collecting_ids)

    def open(
        self, key: bytes, window: np.void, trigger: Trigger, baseline_bytes: float, is_closed: bool
    ) -> list[Alert]:
        """Open an incident, after closing another if too many are open.

        `window` is the row that triggered the incident, and `is_closed` says whether that window's
        20 seconds are over. `baseline_bytes` is the key's largest baseline in bytes.
        """
        closings = self._make_room(trigger.time)
        seconds = trigger.time // _WINDOW * WINDOW_SECONDS
        incident_id = self._draws.incident_id(key, trigger.time)
        incident = Incident(incident_id, key, trigger.time, seconds, trigger)
        entry = self._open[key] = _OpenIncident(incident, int(window["key_hash"]))
        incident.day, incident.reported_at = seconds - seconds % DAY_SECONDS, seconds
        incident.reported_bytes = max(trigger.features["bytes"], baseline_bytes)
        incident.reported_burst = trigger.features["burst"]
        if self._admit_to_collecting(entry):
            queries = None if is_closed else window["features"][QUERIES]
            rows, incident.day_bytes, bytes_at_trigger = self._collector.start(
                key[0], entry.key_hash, incident.evidence, trigger.time, queries
            )
            self._changed.add(key)
            if key[0] == DOMAIN:
                self.discount.add(rows, np.arange(len(rows)), self._collecting_id)
            incident.reported_bytes = max(incident.reported_bytes, bytes_at_trigger)
            incident.mark_clients_reported()
            if not self._keeps_collecting:
                self._stop_collecting(entry)
        return [*closings, self._emit(incident, "opened", trigger.time)]

    def trigger_again(self, key: bytes, trigger: Trigger) -> list[Alert]:
        """Keep an incident open. Only the paper's detector emits an event for each trigger."""
        incident = self._open[key].incident
        incident.last_triggered = max(incident.last_triggered, trigger.time // SECOND)
        incident.trigger = incident.trigger or trigger
        self._changed.add(key)
        if self._keeps_collecting:
            return []
        event_id = self._event_id(incident)
        incident.event_count += 1
        without_evidence = Incident(
            incident.id, key, incident.opened, incident.last_triggered, trigger
        )
        return [Alert(event_id, "continued", trigger.time, None, without_evidence)]

    def add_window(self, window: ClosedWindow) -> list[Alert]:
        """Add a window to its key's incident, if there is one, and return any escalation."""
        entry = self.collecting.get(window.key_hash)
        if not entry or not (reason := entry.incident.add_window(window, self._escalation_burst)):
            return []
        end = (window.seconds + WINDOW_SECONDS) * SECOND
        self._update_evidence(entry, None if window.is_late else end)
        return [self._emit(entry.incident, "escalated", window.time, reason)]

    def close_all(self, time: int) -> list[Alert]:
        return [self._close(key, time, "end of input") for key in list(self._open)]

    def reset_key(self, key: bytes, key_hash: int) -> None:
        """Drop a key's incident with no event, and forget the key's discount and past queries."""
        self._drop(key)
        self.discount.reset_key(key_hash)
        self._collector.reset_key(key_hash)

    def forget_recent_queries(self) -> None:
        self._collector.forget_recent_queries()

    def rewind(self, seconds: int) -> None:
        """Adjust the open incidents to a clock that has been set back to `seconds`."""
        for incident in self.incidents():
            incident.counted_until, incident.reported_at = 0, min(incident.reported_at, seconds)
            incident.last_triggered = min(incident.last_triggered, seconds)
        self._collector.rewind()

    def incidents(self) -> list[Incident]:
        """Return the open incidents, with their evidence up to date. Call it between batches."""
        for entry in self.collecting.values():
            self._update_evidence(entry)
        return [entry.incident for entry in self._open.values()]

    def take_changed(self) -> list[Incident]:
        """Return the open incidents that have changed since the last call."""
        changed = [incident for incident in self.incidents() if incident.key in self._changed]
        self._changed.clear()
        return changed

    def _admit_to_collecting(self, entry: _OpenIncident) -> bool:
        """Mark an incident as collecting evidence if there is room, and return whether it was."""
        if has_room := len(self.collecting) < MAX_COLLECTING:
            self.collecting[entry.key_hash] = entry
            self._collecting_ids.add(entry.incident.id)
        return has_room

    def _stop_collecting(self, entry: _OpenIncident) -> None:
        if self.collecting.pop(entry.key_hash, None):
            self._collector.stop(entry.key_hash)
            self._collecting_ids.discard(entry.incident.id)

    def _collecting_id(self, key_hash: int) -> str | None:
        return self.collecting[key_hash].incident.id if key_hash in self.collecting else None

    def _update_evidence(self, entry: _OpenIncident, until: int | None = None) -> None:
        """Bring an incident's evidence up to a time, or with no time, up to the last row."""
        collector, key_hash = self._collector, entry.key_hash
        if key_hash in self.collecting and (
            collector.update_fully(key_hash) if until is None else collector.update(key_hash, until)
        ):
            self._changed.add(entry.incident.key)

    def _close_quiet(self, seconds: int) -> list[Alert]:
        """Close the incidents that have gone a whole UTC day with no trigger."""
        ends = sorted((entry.incident.ends_at, key) for key, entry in self._open.items())
        return [self._close(key, end * SECOND, "quiet") for end, key in ends if end <= seconds]

    def _make_room(self, time: int) -> list[Alert]:
        """If too many incidents are open, close the oldest one that collects no evidence."""
        if len(self._open) < MAX_OPEN:
            return []
        oldest = (key for key, entry in self._open.items() if entry.key_hash not in self.collecting)
        return [self._close(next(oldest), time, "overflow")]

    def _close(self, key: bytes, time: int, reason: Reason) -> Alert:
        entry = self._open[key]
        self._update_evidence(entry, time if reason == "quiet" else None)
        alert = self._emit(entry.incident, "closed", time, reason)
        self._drop(key)
        return alert

    def _drop(self, key: bytes) -> None:
        if entry := self._open.pop(key, None):
            self._stop_collecting(entry)
        self._changed.discard(key)

    def _event_id(self, incident: Incident) -> str:
        return self._draws.event_id(f"{incident.id} {incident.event_count}")

    def _emit(
        self, incident: Incident, action: Action, time: int, reason: Reason | None = None
    ) -> Alert:
        self._collector.describe_clients(incident.evidence, None if action == "closed" else time)
        return incident.alert(self._event_id(incident), action, time, reason)
