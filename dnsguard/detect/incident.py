"""One key's trouble, and when it is worth telling again."""

import json
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from dnsguard.core.keys import DOMAIN
from dnsguard.core.stored_names import fields_from, stored_form
from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.core.windows import BURST, BYTES, Windows
from dnsguard.detect.evidence import Evidence

Action = Literal["opened", "continued", "escalated", "closed"]
Reason = Literal["volume", "client", "burst", "quiet", "verdict", "overflow", "end of input"]

_VOLUME_STEP = 10
_BURST_STEP, _SETTLING_SECONDS = 3, 600
_NOTABLE_BYTES, _NOTABLE_SHARE = 500, 0.1  # For a client to be news.
_MAX_CLIENTS = 1024


@dataclass(frozen=True)
class Trigger:
    """The look that beat a draw. The client and the name are in hex."""

    time: int
    client: str
    name: str
    view: str
    window_seconds: int
    features: dict[str, float]
    baseline: dict[str, float]
    probability: float
    generation: int
    is_learning: bool


class ClosedWindow(NamedTuple):
    """What an incident needs of a window."""

    seconds: int
    time: int
    key_hash: int
    amount: float
    burst: float
    top_client_bytes: float
    is_late: bool
    top_client: str  # In hex.

    @staticmethod
    def from_windows(windows: Windows) -> list["ClosedWindow"]:
        rows, features = windows.rows, windows.rows["features"]
        columns = windows.seconds(), rows["time"], rows["key_hash"]
        amounts = features[:, BYTES], features[:, BURST], rows["client_bytes"][:, 0]
        values = (column.tolist() for column in (*columns, *amounts, rows["is_late"]))
        return list(
            map(ClosedWindow._make, zip(*values, map(bytes.hex, windows.clients()), strict=True))
        )


@dataclass
class Incident:
    id: str
    key: bytes
    opened: int
    last_triggered: int  # In seconds, as are `day` and `reported_at`.
    trigger: Trigger | None = None  # Schema 1 kept none.
    evidence: Evidence = field(default_factory=Evidence)
    event_count: int = 0
    day: int = 0
    day_bytes: float = 0.0
    day_clients: dict[str, float] = field(default_factory=dict)
    counted_until: int = 0
    # What the analyst has been told of.
    reported_at: int = 0
    reported_bytes: float = 0.0
    reported_burst: float = 0.0
    reported_clients: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps(stored_form(self) | {"key": self.key.hex()}, default=stored_form)

    @staticmethod
    def from_json(state: str) -> "Incident":
        saved = fields_from(json.loads(state))
        saved["key"] = bytes.fromhex(saved["key"])
        saved["trigger"] = saved["trigger"] and Trigger(**saved["trigger"])
        saved["evidence"] = Evidence.from_json(saved["evidence"])
        return Incident(**saved)

    @property
    def client(self) -> str | None:
        """The one charged most: in the look that opened it, and from its next event on, in all."""
        if self.event_count <= 1 and self.trigger and self.trigger.client:
            return self.trigger.client
        return next(iter(self.evidence.clients), self.trigger and self.trigger.client) or None

    @property
    def ends_at(self) -> int:
        """After a whole UTC day with no flag."""
        return self.last_triggered - self.last_triggered % DAY_SECONDS + 2 * DAY_SECONDS

    def add_window(self, window: ClosedWindow, burst_threshold: float) -> Reason | None:
        """Why it has escalated, if it has: a false incident must not hide a real one."""
        seconds, _, _, amount, burst, top_client_bytes, is_late, top_client = window
        if is_late:
            seconds = max(seconds, self.counted_until, self.day)
        elif seconds < self.counted_until:  # A followed log repeats some lines after a crash.
            return None
        if (day := seconds - seconds % DAY_SECONDS) != self.day:
            self.day, self.day_bytes, self.day_clients = day, 0.0, {}
        self.day_bytes, self.counted_until = self.day_bytes + amount, seconds
        if len(self.day_clients) >= _MAX_CLIENTS:
            del self.day_clients[min(self.day_clients, key=self.day_clients.__getitem__)]
        top_client_bytes = self.day_clients[top_client] = (
            self.day_clients.get(top_client, 0) + top_client_bytes
        )
        if seconds < self.reported_at + _SETTLING_SECONDS:
            self.reported_burst = max(self.reported_burst, burst)
        if self.day_bytes >= _VOLUME_STEP * max(self.reported_bytes, _NOTABLE_BYTES / _VOLUME_STEP):
            reason: Reason = "volume"
        elif top_client not in self.reported_clients and self._is_notable(top_client_bytes):
            reason = "client"
        elif burst >= _BURST_STEP * self.reported_burst + burst_threshold:
            reason = "burst"
        else:
            return None
        self.reported_at, self.reported_burst = seconds, max(self.reported_burst, burst)
        if reason == "volume":
            self.reported_bytes = self.day_bytes
        else:
            self.reported_clients = [*self.reported_clients, top_client][-_MAX_CLIENTS:]
        return reason

    def _is_notable(self, top_client_bytes: float) -> bool:
        return self.key[0] == DOMAIN and top_client_bytes >= max(
            _NOTABLE_BYTES, _NOTABLE_SHARE * self.day_bytes
        )

    def mark_clients_reported(self) -> None:
        """Those whose part the evidence shows already."""
        least = _NOTABLE_SHARE * self.evidence.total / 2
        self.reported_clients = [
            name for name, c in self.evidence.clients.items() if c.bytes >= least
        ]

    def alert(self, event_id: str, action: Action, time: int, reason: Reason | None) -> "Alert":
        self.event_count += 1
        then = replace(self, evidence=self.evidence.copy(), day_clients=dict(self.day_clients))
        return Alert(event_id, action, time, reason, then)


@dataclass(frozen=True)
class Alert:
    """One event of an incident."""

    id: str
    action: Action
    time: int
    reason: Reason | None
    incident: Incident  # As it stood then.

    @property
    def key(self) -> bytes:
        return self.incident.key

    @property
    def opens(self) -> bool:
        return self.action == "opened"

    @property
    def seconds(self) -> int:
        return self.time // SECOND
