"""An incident of one domain or client, its alerts, and the rules by which it escalates.

An incident that is related to an open one is that incident's child. A child has its own evidence
and its own row in the store, but only its parent has events. A parent's news is the joinings and
escalations of its children that it has not reported yet.
"""

import json
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from dnsguard.core.keys import CLIENT, DOMAIN
from dnsguard.core.stored_names import fields_from, stored_form
from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.core.windows import BURST, BYTES, Windows
from dnsguard.detect.evidence import Evidence

Action = Literal["opened", "continued", "escalated", "closed"]
Reason = Literal[
    "volume", "client", "burst", "domain", "quiet", "verdict", "overflow", "end of input"
]

_VOLUME_FACTOR = 10
_BURST_FACTOR, _SETTLING_SECONDS = 3, 600
# A new client escalates a domain's incident once it has sent both this many bytes and this share of
# the day's bytes.
_NOTABLE_BYTES, _NOTABLE_SHARE = 500, 0.1
_MAX_CLIENTS = 1024
# Past this many domains, news of children waits until their number doubles or some time has passed.
_PROMPT_DOMAINS, _NEWS_SECONDS = 10, 600


@dataclass(frozen=True)
class Trigger:
    """The scored window whose probability exceeded its key's secret draw.

    The client's address and the query name are in hex.
    """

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
    is_of_new_names: bool = False  # Whether the view looks at `new_bytes`.
    is_client_dominant: bool = False  # Whether `client` outweighs the other top clients together.


class ClosedWindow(NamedTuple):
    """The fields of a finished 20-second window that escalation depends on."""

    seconds: int
    time: int
    key_hash: int
    amount: float
    burst: float
    top_client_bytes: float
    is_late: bool
    top_client: str  # The address in hex.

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
    last_triggered: int  # In epoch seconds, as are `day`, `counted_until` and `reported_at`.
    trigger: Trigger | None = None  # Incidents from database schema 1 have no trigger.
    evidence: Evidence = field(default_factory=Evidence)
    event_count: int = 0
    day: int = 0
    day_bytes: float = 0.0
    day_clients: dict[str, float] = field(default_factory=dict)
    counted_until: int = 0
    # What the incident's events have reported so far. An escalation must go beyond these.
    reported_at: int = 0
    reported_bytes: float = 0.0
    reported_burst: float = 0.0
    reported_clients: list[str] = field(default_factory=list)
    # The parent's id and the children are not in the JSON, because the store's rows hold them.
    parent: str | None = None
    children: list["Incident"] = field(default_factory=list)
    unkept_domains: int = 0  # Related domains that were flagged when there was no room for a child.
    # The children's news that is not reported yet: for each reason, the id of the latest child.
    news: dict[Reason, str] = field(default_factory=dict)
    news_due: int = 0  # In epoch seconds, as is `news_reported_at`.
    news_reported_at: int = 0
    reported_domains: int = 0

    def to_json(self) -> str:
        saved = stored_form(self) | {"key": self.key.hex()}
        del saved["parent"], saved["children"]
        return json.dumps(saved, default=stored_form)

    @staticmethod
    def from_json(state: str) -> "Incident":
        saved = fields_from(json.loads(state))
        saved["key"] = bytes.fromhex(saved["key"])
        saved["trigger"] = saved["trigger"] and Trigger(**saved["trigger"])
        saved["evidence"] = Evidence.from_json(saved["evidence"])
        return Incident(**saved)

    @property
    def client(self) -> str | None:
        """Return the address, in hex, of the client that was charged most.

        The opening event names the top client of the triggering window. Later events name the top
        client of all the evidence.
        """
        if self.event_count <= 1 and self.trigger and self.trigger.client:
            return self.trigger.client
        return next(iter(self.evidence.clients), self.trigger and self.trigger.client) or None

    @property
    def host(self) -> str | None:
        """Return the address, in hex, of the one client that caused the trigger, if one did."""
        if self.key[0] == CLIENT:
            return self.key[1:].hex()
        return (self.trigger and self.trigger.is_client_dominant and self.trigger.client) or None

    @property
    def is_of_new_names(self) -> bool:
        return bool(self.trigger and self.trigger.is_of_new_names)

    @property
    def members(self) -> list["Incident"]:
        return [self, *self.children]

    @property
    def domain_keys(self) -> list[bytes]:
        return [member.key for member in self.members if member.key[0] == DOMAIN]

    @property
    def domain_count(self) -> int:
        return len(self.domain_keys) + self.unkept_domains

    @property
    def bytes_charged(self) -> float:
        """Return the bytes in this key's evidence, or those of its trigger if it has none."""
        return self.evidence.total or (self.trigger.features["bytes"] if self.trigger else 0.0)

    @property
    def ends_at(self) -> int:
        """Return the epoch second at which a whole UTC day will have passed with no trigger."""
        last = max(member.last_triggered for member in self.members)
        return last - last % DAY_SECONDS + 2 * DAY_SECONDS

    def add_news(self, reason: Reason, child_id: str, earliest: int) -> None:
        """Note that a child has joined or escalated, to be reported at `earliest` or later."""
        count = self.domain_count
        is_prompt = count <= _PROMPT_DOMAINS or count >= 2 * self.reported_domains
        due = earliest if is_prompt else max(earliest, self.news_reported_at + _NEWS_SECONDS)
        self.news_due = min(due, self.news_due) if self.news else due
        self.news[reason] = child_id

    def take_news(self, seconds: int) -> dict[Reason, str]:
        """Return the children's news, and mark it as reported at this time."""
        news, self.news = self.news, {}
        self.news_reported_at, self.reported_domains = seconds, self.domain_count
        return news

    def add_window(self, window: ClosedWindow, burst_threshold: float) -> Reason | None:
        """Add a window to the day's totals, and return the reason to escalate, if there is one.

        Escalation keeps an open false incident from hiding a real leak under the same key.
        """
        seconds, _, _, amount, burst, top_client_bytes, is_late, top_client = window
        if is_late:
            seconds = max(seconds, self.counted_until, self.day)
        elif seconds < self.counted_until:  # A tailed log repeats some lines after a crash.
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
        if self.day_bytes >= _VOLUME_FACTOR * max(
            self.reported_bytes, _NOTABLE_BYTES / _VOLUME_FACTOR
        ):
            reason: Reason = "volume"
        elif top_client not in self.reported_clients and self._is_notable(top_client_bytes):
            reason = "client"
        elif burst >= _BURST_FACTOR * self.reported_burst + burst_threshold:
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
        """Return whether a client's bytes today are enough to escalate a domain's incident."""
        return self.key[0] == DOMAIN and top_client_bytes >= max(
            _NOTABLE_BYTES, _NOTABLE_SHARE * self.day_bytes
        )

    def mark_clients_reported(self) -> None:
        """Mark the clients that already stand out in the evidence, so they cause no escalation."""
        least = _NOTABLE_SHARE * self.evidence.total / 2
        self.reported_clients = [
            name for name, c in self.evidence.clients.items() if c.bytes >= least
        ]

    def snapshot(self) -> "Incident":
        return replace(
            self,
            evidence=self.evidence.copy(),
            day_clients=dict(self.day_clients),
            children=[child.snapshot() for child in self.children],
            news=dict(self.news),
        )

    def alert(
        self, event_id: str, action: Action, time: int, reason: Reason | None, child_id: str = ""
    ) -> "Alert":
        """Count a new event, and return it with a snapshot of the incident."""
        self.event_count += 1
        snapshot = self.snapshot()
        child = next((child for child in snapshot.children if child.id == child_id), None)
        return Alert(event_id, action, time, reason, snapshot, child)


@dataclass(frozen=True)
class Alert:
    """One event of an incident."""

    id: str
    action: Action
    time: int
    reason: Reason | None
    incident: Incident  # A snapshot from the time of the event.
    child: Incident | None = None  # The child whose joining or escalation this event reports.

    @property
    def key(self) -> bytes:
        return self.incident.key

    @property
    def opens(self) -> bool:
        return self.action == "opened"

    @property
    def seconds(self) -> int:
        return self.time // SECOND
