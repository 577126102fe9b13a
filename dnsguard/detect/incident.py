"""One key's trouble, and when it is worth telling again."""

import json
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from dnsguard.core.keys import DOMAIN
from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.core.windows import BURST, BYTES, Windows
from dnsguard.detect.evidence.evidence import Dossier

Action = Literal["opened", "continued", "escalated", "closed"]
Reason = Literal["volume", "client", "burst", "quiet", "verdict", "overflow", "end of input"]

_VOLUME_STEP = 10
_BURST_STEP, _SETTLING_SECONDS = 3, 600
_NOTABLE_BYTES, _NOTABLE_SHARE = 500, 0.1  # For a client to be news.
_MOST_CLIENTS = 1024


@dataclass(frozen=True)
class Flag:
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


class Closed(NamedTuple):
    """What an incident needs of a window."""

    seconds: int
    time: int
    key_hash: int
    amount: float
    burst: float
    led: float
    is_late: bool
    leader: str  # In hex.

    @staticmethod
    def each_of(windows: Windows) -> list["Closed"]:
        rows, features = windows.rows, windows.rows["features"]
        columns = windows.seconds(), rows["time"], rows["key_hash"]
        amounts = features[:, BYTES], features[:, BURST], rows["client_bytes"][:, 0]
        values = (column.tolist() for column in (*columns, *amounts, rows["is_late"]))
        return list(map(Closed._make, zip(*values, map(bytes.hex, windows.clients()), strict=True)))


@dataclass
class Incident:
    id: str
    key: bytes
    opened: int
    last_flagged: int  # In seconds, as are `day` and `told_at`.
    flag: Flag | None = None  # Schema 1 kept none.
    dossier: Dossier = field(default_factory=Dossier)
    event_count: int = 0
    day: int = 0
    day_bytes: float = 0.0
    day_clients: dict[str, float] = field(default_factory=dict)
    counted_until: int = 0
    # What the analyst has been told of.
    told_at: int = 0
    told_bytes: float = 0.0
    told_burst: float = 0.0
    told_clients: list[str] = field(default_factory=list)

    def state(self) -> str:
        return json.dumps(vars(self) | {"key": self.key.hex()}, default=vars)

    @staticmethod
    def of(state: str) -> "Incident":
        saved = json.loads(state)
        flag = saved["flag"] and Flag(**saved["flag"])
        parts = {"key": bytes.fromhex(saved["key"]), "dossier": Dossier.of(saved["dossier"])}
        return Incident(**saved | parts | {"flag": flag})

    @property
    def client(self) -> str | None:
        """The one charged most: in the look that opened it, and from its next event on, in all."""
        if self.event_count <= 1 and self.flag and self.flag.client:
            return self.flag.client
        return next(iter(self.dossier.clients), self.flag and self.flag.client) or None

    @property
    def ends_at(self) -> int:
        """After a whole UTC day with no flag."""
        return self.last_flagged - self.last_flagged % DAY_SECONDS + 2 * DAY_SECONDS

    def add_window(self, window: Closed, burst_line: float) -> Reason | None:
        """Why it has escalated, if it has: a false incident must not hide a real one."""
        seconds, _, _, amount, burst, led, is_late, leader = window
        if is_late:
            seconds = max(seconds, self.counted_until, self.day)
        elif seconds < self.counted_until:  # A followed log repeats some lines after a crash.
            return None
        if (day := seconds - seconds % DAY_SECONDS) != self.day:
            self.day, self.day_bytes, self.day_clients = day, 0.0, {}
        self.day_bytes, self.counted_until = self.day_bytes + amount, seconds
        if len(self.day_clients) >= _MOST_CLIENTS:
            del self.day_clients[min(self.day_clients, key=self.day_clients.__getitem__)]
        led = self.day_clients[leader] = self.day_clients.get(leader, 0) + led
        if seconds < self.told_at + _SETTLING_SECONDS:
            self.told_burst = max(self.told_burst, burst)
        if self.day_bytes >= _VOLUME_STEP * max(self.told_bytes, _NOTABLE_BYTES / _VOLUME_STEP):
            reason: Reason = "volume"
        elif leader not in self.told_clients and self._is_notable(led):
            reason = "client"
        elif burst >= _BURST_STEP * self.told_burst + burst_line:
            reason = "burst"
        else:
            return None
        self.told_at, self.told_burst = seconds, max(self.told_burst, burst)
        if reason == "volume":
            self.told_bytes = self.day_bytes
        else:
            self.told_clients = [*self.told_clients, leader][-_MOST_CLIENTS:]
        return reason

    def _is_notable(self, led: float) -> bool:
        return self.key[0] == DOMAIN and led >= max(_NOTABLE_BYTES, _NOTABLE_SHARE * self.day_bytes)

    def tell_of_clients(self) -> None:
        """Those whose part the evidence shows already."""
        least = _NOTABLE_SHARE * self.dossier.total / 2
        self.told_clients = [name for name, c in self.dossier.clients.items() if c.bytes >= least]

    def alert(self, event_id: str, action: Action, time: int, reason: Reason | None) -> "Alert":
        self.event_count += 1
        then = replace(self, dossier=self.dossier.copy(), day_clients=dict(self.day_clients))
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
