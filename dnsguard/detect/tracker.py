"""The open incidents: gathering their evidence, and telling when they open, escalate and close."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dnsguard.config import Config
from dnsguard.core.batch import ANSWER
from dnsguard.core.keys import DOMAIN
from dnsguard.core.times import DAY_SECONDS, NEVER, SECOND, WINDOW_SECONDS
from dnsguard.core.windows import QUERIES
from dnsguard.detect.client_discount import ClientDiscount
from dnsguard.detect.draws import Draws
from dnsguard.detect.evidence.accumulator import EvidenceAccumulator
from dnsguard.detect.evidence.lookback import LookbackBuffer
from dnsguard.detect.evidence.shared_address import why_shared
from dnsguard.detect.incident import Action, Alert, ClosedWindow, Incident, Reason, Trigger
from dnsguard.features.qname import hash_keys
from dnsguard.features.windows import ChargedBatch
from dnsguard.jit.hashing import HashKey

MAX_COLLECTING = 1000  # Past this many open incidents, a new one gathers no evidence.
MAX_OPEN = 10_000  # Past this many, the oldest of those is closed.
SHOWN_CLIENTS = 5
_WINDOW = WINDOW_SECONDS * SECOND


@dataclass(frozen=True)
class Lookups:
    """What only the pipeline can answer."""

    hash_key: HashKey
    real_address: Callable[[bytes], bytes]


@dataclass
class _OpenIncident:
    incident: Incident
    key_hash: int = 0
    page: int | None = None  # Of notes, if it is followed.


class IncidentTracker:
    def __init__(
        self, draws: Draws, incidents: Iterable[Incident], sensors: Mapping[int, str]
    ) -> None:
        self._draws, self.lookback, self.discount = draws, LookbackBuffer(), ClientDiscount()
        self._cases = {incident.key: _OpenIncident(incident) for incident in incidents}
        self._sensors = sensors
        self.followed: dict[int, _OpenIncident] = {}
        self._changed: set[bytes] = set()
        self._ids: set[str] = set()

    def reconfigure(
        self, config: Config, lookups: Lookups, follows: bool, burst_threshold: float
    ) -> None:
        self._config, self._lookups = config, lookups
        self._follows, self._burst_line = follows, burst_threshold
        hashes = hash_keys(lookups.hash_key, [*self._cases]).tolist()
        for case, key_hash in zip(self._cases.values(), hashes, strict=True):
            case.key_hash = key_hash
            if not follows:
                self._gather(case)
                self._unfollow(case)
            elif case.page is None and len(self.followed) < MAX_COLLECTING:
                self._follow(case, case.incident.evidence.last_time + 1)

    @cached_property
    def _notebook(self) -> EvidenceAccumulator:
        return EvidenceAccumulator(self._lookups.hash_key, self._sensors)

    def __len__(self) -> int:
        return len(self._cases)

    def __contains__(self, key: bytes) -> bool:
        return key in self._cases

    def id_of(self, key: bytes) -> str | None:
        return self._cases[key].incident.id if key in self._cases else None

    def _followed_id(self, key_hash: int) -> str | None:
        return self.followed[key_hash].incident.id if key_hash in self.followed else None

    def _follow(self, case: _OpenIncident, counted_from: int = 0) -> int:
        incident, self.followed[case.key_hash] = case.incident, case
        case.page = self._notebook.open(
            case.key_hash, incident.key[0], incident.evidence, counted_from
        )
        self._ids.add(incident.id)
        self.lookback.follow(self.followed)
        return case.page

    def _unfollow(self, case: _OpenIncident) -> None:
        if case.page is not None:
            self._notebook.close(case.page)
            del self.followed[case.key_hash]
            case.page = None
            self._ids.discard(case.incident.id)
            self.lookback.follow(self.followed)

    def observe(self, charged: ChargedBatch) -> None:
        if len(charged.batch):
            seen, rows = self.lookback.add(charged)
            self._notebook.next_batch(seen, rows)
            if len(rows):
                self.discount.add(seen, rows, self._followed_id)

    def _gather(self, case: _OpenIncident, until: int = NEVER) -> None:
        if case.page is not None and self._notebook.flush_until(case.page, until):
            self._changed.add(case.incident.key)

    def open(
        self, key: bytes, look: np.void, trigger: Trigger, usual_day: float, is_whole: bool
    ) -> Alert:
        """`is_whole` if the look is at a window that has closed."""
        seconds = trigger.time // _WINDOW * WINDOW_SECONDS
        incident = Incident(
            self._draws.incident_id(key, trigger.time), key, trigger.time, seconds, trigger
        )
        case = self._cases[key] = _OpenIncident(incident, int(look["key_hash"]))
        incident.day, incident.reported_at = seconds - seconds % DAY_SECONDS, seconds
        incident.reported_bytes = max(trigger.features["bytes"], usual_day)
        incident.reported_burst = trigger.features["burst"]
        if len(self.followed) < MAX_COLLECTING:
            page = self._follow(case)
            seen = self.lookback.of_key(key[0], case.key_hash, seconds * SECOND)
            self._changed.add(key)
            if key[0] == DOMAIN:
                self.discount.add(seen, np.arange(len(seen)), self._followed_id)
            is_own = seen.judged_times() // _WINDOW == trigger.time // _WINDOW
            own = np.flatnonzero(is_own & (seen.batch.rows["content"] != ANSWER))
            if not is_whole:  # The window goes on after the query that completed the burst.
                is_counted = (key[0] != DOMAIN) | ~seen[own].is_redundant_forward()
                own = own[np.cumsum(is_counted) - is_counted < look["features"][QUERIES]]
            if len(own):
                first, last = seen.charges[own[[0, -1]], key[0]]
                incident.day_bytes = max(float(first["day_bytes"] - first["bytes"]), 0)
                incident.reported_bytes = max(incident.reported_bytes, float(last["day_bytes"]))
            self._notebook.add_earlier(page, seen, own[-1] + 1 if len(own) else 0)
            incident.mark_clients_reported()
            if not self._follows:
                self._unfollow(case)
        return self._emit(case, "opened", trigger.time)

    def trigger_again(self, key: bytes, trigger: Trigger) -> list[Alert]:
        """Only the paper's detector, which draws for each window, tells of each flag."""
        incident = self._cases[key].incident
        incident.last_triggered = max(incident.last_triggered, trigger.time // SECOND)
        incident.trigger = incident.trigger or trigger
        self._changed.add(key)
        if self._follows:
            return []
        event_id = self._event_id(incident)
        incident.event_count += 1
        bare = Incident(incident.id, key, incident.opened, incident.last_triggered, trigger)
        return [Alert(event_id, "continued", trigger.time, None, bare)]

    def add_window(self, window: ClosedWindow) -> list[Alert]:
        case = self.followed.get(window.key_hash)
        if not case or not (reason := case.incident.add_window(window, self._burst_line)):
            return []
        self._gather(case, NEVER if window.is_late else (window.seconds + WINDOW_SECONDS) * SECOND)
        return [self._emit(case, "escalated", window.time, reason)]

    def advance(self, seconds: int) -> None:
        self.discount.advance(seconds, self._ids)

    def close_quiet(self, seconds: int) -> list[Alert]:
        ends = sorted((case.incident.ends_at, key) for key, case in self._cases.items())
        return [self.close(key, end * SECOND, "quiet") for end, key in ends if end <= seconds]

    def make_room(self, time: int) -> list[Alert]:
        if len(self._cases) < MAX_OPEN:
            return []
        oldest = (key for key, case in self._cases.items() if case.page is None)
        return [self.close(next(oldest), time, "overflow")]

    def rewind(self, seconds: int) -> None:
        for case in self._cases.values():
            self._gather(case)
            incident = case.incident
            incident.counted_until, incident.reported_at = 0, min(incident.reported_at, seconds)
            incident.last_triggered = min(incident.last_triggered, seconds)
        self._notebook.count_all_rows()
        self.lookback.clear()

    def close_all(self, time: int) -> list[Alert]:
        return [self.close(key, time, "end of input") for key in list(self._cases)]

    def close(self, key: bytes, time: int, reason: Reason) -> Alert:
        case = self._cases[key]
        self._gather(case, time if reason == "quiet" else NEVER)
        alert = self._emit(case, "closed", time, reason)
        self.drop(key)
        return alert

    def drop(self, key: bytes) -> None:
        if case := self._cases.pop(key, None):
            self._unfollow(case)
        self._changed.discard(key)

    def incidents(self) -> list[Incident]:
        """All the open ones, brought up to date. Call it between two batches."""
        for case in self._cases.values():
            self._gather(case)
        return [case.incident for case in self._cases.values()]

    def take_changed(self) -> list[Incident]:
        for case in self.followed.values():
            self._gather(case)
        keys, self._changed = self._changed, set()
        return [self._cases[key].incident for key in keys]

    def _event_id(self, incident: Incident) -> str:
        return self._draws.event_id(f"{incident.id} {incident.event_count}")

    def _emit(
        self, case: _OpenIncident, action: Action, time: int, reason: Reason | None = None
    ) -> Alert:
        incident = case.incident
        clients = list(incident.evidence.clients.items())[:SHOWN_CLIENTS]
        recent = self.lookback.recent(time) if clients and action != "closed" else []
        for name, client in clients:
            address = bytes.fromhex(name)
            client.role = self._config.role_of(self._lookups.real_address(address)) or client.role
            found = why_shared(address, client.role, [] if client.shared else recent)
            client.shared = found or client.shared
        return incident.alert(self._event_id(incident), action, time, reason)
