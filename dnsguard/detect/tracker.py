"""Track the open incidents, and emit the events with which they open, escalate and close."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from dnsguard.core.keys import CLIENT, DOMAIN, client_key
from dnsguard.core.times import DAY_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.core.windows import FEATURES, QUERIES
from dnsguard.detect.client_discount import ClientDiscount
from dnsguard.detect.draws import Draws
from dnsguard.detect.evidence import EvidenceCollector
from dnsguard.detect.incident import Action, Alert, ClosedWindow, Incident, Reason, Trigger
from dnsguard.detect.relations import Relations
from dnsguard.detect.rotation import RecentDomain
from dnsguard.features.qname import hash_keys
from dnsguard.features.windows import ChargedBatch
from dnsguard.jit.hashing import HashKey
from dnsguard.model.model import Model
from dnsguard.model.thresholds import escalation_burst, lookback_thresholds

MAX_COLLECTING = 1000  # Past this many open incidents, a new one collects no evidence.
MAX_OPEN = 10_000  # Past this many, the oldest one that collects no evidence is closed.
# An incident has this many children at most, and the first of them collect evidence. All children
# together get half of each limit above, so that a storm leaves room for other incidents.
MAX_CHILDREN, MAX_COLLECTING_CHILDREN = 1024, 64
_WINDOW = WINDOW_SECONDS * SECOND


class IncidentTracker:
    def __init__(
        self, draws: Draws, incidents: Iterable[Incident], sensor_names: Mapping[int, str]
    ) -> None:
        """`incidents` is a flat list, in which each child names its parent."""
        self._draws, self._collector = draws, EvidenceCollector(sensor_names)
        self.discount = ClientDiscount()
        self._open = {incident.key: incident for incident in incidents}  # Children are here too.
        self._hashes: dict[bytes, int] = {}
        self._parents = {each.id: each for each in self._open.values() if not each.parent}
        # The incidents that are collecting evidence, and the children, by the hash of their key.
        self._collecting: dict[int, Incident] = {}
        self._children: dict[int, Incident] = {}
        self._collecting_ids: set[str] = set()
        self._changed: set[bytes] = set()
        self._with_news = {each.id for each in self._parents.values() if each.news}
        self._rotating: dict[str, int] = {}  # When flagged clients last sent new names.
        self._seconds = 0
        self._link_children()
        self._forget_relations()

    def _link_children(self) -> None:
        """Give each child to its parent. A parent may have got a verdict without the child."""
        children: dict[str, list[Incident]] = {}
        for incident in self._open.values():
            if incident.parent:
                children.setdefault(incident.parent, []).append(incident)
        for parent_id, own in children.items():
            if parent_id in self._parents:
                self._parents[parent_id].children = own
            else:
                self._promote(own)

    def _forget_relations(self) -> None:
        self._relations = Relations(self._open, self._collector.looks_shared)

    def reconfigure(
        self, model: Model, hash_key: HashKey, role_of: Callable[[bytes], str | None]
    ) -> None:
        """Adopt a model's thresholds, and resume or stop collecting each incident's evidence."""
        # The paper's detector draws for each window, keeps only the evidence of an opening, and
        # merges no incidents.
        self._keeps_collecting = model.draw == "day"
        self._escalation_burst = escalation_burst(model)
        self._collector.reconfigure(hash_key, lookback_thresholds(model), role_of)
        self.discount.spans = [
            rule.view.seconds for rule in model.rules if rule.view.key == "client" and rule.value
        ]
        hashes = hash_keys(hash_key, [*self._open]).tolist()
        self._hashes = dict(zip(self._open, hashes, strict=True))
        self._children = {
            self._hashes[key]: incident
            for key, incident in self._open.items()
            if incident.parent and self._keeps_collecting
        }
        for incident in sorted(self._open.values(), key=lambda incident: bool(incident.parent)):
            key_hash = self._hashes[incident.key]
            if not self._keeps_collecting:
                self._update_evidence([incident])
                self._stop_collecting(incident)
            elif incident.parent and not incident.evidence.queries:
                continue  # This child found no room for evidence when it joined.
            elif key_hash not in self._collecting and self._admit_to_collecting(incident):
                self._collector.resume(incident.key[0], key_hash, incident.evidence)

    def __len__(self) -> int:
        """Return the number of open incidents, not counting children."""
        return len(self._parents)

    def __contains__(self, key: bytes) -> bool:
        return key in self._open

    def id_of(self, key: bytes) -> str | None:
        return self._open[key].id if key in self._open else None

    def watched_hashes(self) -> list[int]:
        """Return the hashes of the keys whose windows an incident needs, or soon may."""
        return [*self._collecting, *self._children, *self._relations.recent.hashes()]

    def observe(self, charged: ChargedBatch) -> None:
        """Pass a batch's queries to the evidence collector and to the client discount."""
        if len(charged.batch):
            rows, selected = self._collector.add_batch(charged)
            if len(selected):
                self.discount.add(rows, selected, self._collecting_id)

    def advance(self, seconds: int, *, is_new_day: bool) -> list[Alert]:
        """Move on to the window that starts at this time, and report the news that is due.

        A new day closes the incidents that have gone a whole UTC day with no trigger.
        """
        earlier, self._seconds = self._seconds or seconds, seconds
        self._collector.advance(seconds)
        # News that was due before a restart is dated now.
        due = [
            (max(self._parents[each].news_due, earlier), False, each) for each in self._with_news
        ]
        if is_new_day:
            due += [(parent.ends_at, True, parent.id) for parent in self._parents.values()]
        alerts = []
        for time, is_quiet, parent_id in sorted(each for each in due if each[0] <= seconds):
            if not (parent := self._parents.get(parent_id)):
                continue
            self._update_evidence(parent.members, time * SECOND)
            if is_quiet:
                alerts.append(self._close(parent, time * SECOND, "quiet"))
            else:
                alerts += self._report_news(parent, time * SECOND)
        self.advance_discount(seconds - 1)
        return alerts

    def advance_discount(self, seconds: int) -> None:
        self.discount.advance(seconds, self._collecting_ids)

    def open(
        self, key: bytes, window: np.void, trigger: Trigger, baseline_bytes: float, is_closed: bool
    ) -> list[Alert]:
        """Open an incident, or make it the child of a related one.

        `window` is the row that triggered the incident, and `is_closed` says whether that window's
        20 seconds are over. `baseline_bytes` is the key's largest baseline in bytes.
        """
        incident = self._new_incident(key, trigger, baseline_bytes)
        key_hash, time = int(window["key_hash"]), trigger.time
        queries = None if is_closed else window["features"][QUERIES]
        relative = self._relations.relative_of(incident) if self._keeps_collecting else None
        parent = relative and self._parent_of(relative)
        if parent and self._has_room_for_child(parent):
            self._join(parent, incident, key_hash, queries)
            self._add_news(parent, "domain" if key[0] == DOMAIN else "client", incident.id)
        elif parent and key[0] == DOMAIN:
            parent.unkept_domains += 1
            parent.last_triggered = max(parent.last_triggered, incident.last_triggered)
            self._add_news(parent, "domain", "")
        else:
            closings = self._make_room(time)
            self._parents[incident.id] = incident
            self._start(incident, key_hash, queries)
            if key[0] == CLIENT and is_closed and self._keeps_collecting:
                self._adopt_domains(incident, time)
            incident.take_news(incident.reported_at)
            self._with_news.discard(incident.id)
            return [*closings, self._emit(incident, "opened", time)]
        if is_closed and key[0] == CLIENT:
            self._adopt_domains(incident, time)
        if is_closed or parent.news_due > self._seconds + WINDOW_SECONDS:
            return []
        self._collector.catch_up(time)  # A burst is reported at once, before its window closes.
        return self._report_news(parent, time)

    def trigger_again(self, key: bytes, trigger: Trigger) -> list[Alert]:
        """Keep an incident open. Only the paper's detector emits an event for each trigger."""
        incident = self._open[key]
        incident.last_triggered = max(incident.last_triggered, trigger.time // SECOND)
        incident.trigger = incident.trigger or trigger
        self._changed.add(key)
        if self._keeps_collecting:
            return []
        incident = self._parent_of(incident)
        event_id = self._event_id(incident)
        incident.event_count += 1
        without_evidence = Incident(
            incident.id, key, incident.opened, incident.last_triggered, trigger
        )
        return [Alert(event_id, "continued", trigger.time, None, without_evidence)]

    def add_recent(self, domain: RecentDomain) -> None:
        """Note a window of new names under a new, unlisted domain, before the window is judged."""
        self._relations.add_recent(domain)
        if client_key(bytes.fromhex(domain.client)) in self._open:
            self._rotating[domain.client] = domain.time

    def follow_rotations(self) -> None:
        """Let the domains that flagged clients have just used join those clients' incidents."""
        for address, time in self._rotating.items():
            if client := self._open.get(client_key(bytes.fromhex(address))):
                self._adopt_domains(client, time)
        self._rotating.clear()

    def add_window(self, window: ClosedWindow) -> list[Alert]:
        """Add a window to its key's incident, if there is one, and return any escalation."""
        incident = self._collecting.get(window.key_hash) or self._children.get(window.key_hash)
        if not incident or not (reason := incident.add_window(window, self._escalation_burst)):
            return []
        if incident.parent:
            self._add_news(self._parent_of(incident), reason, incident.id)
            return []
        self._update_evidence(incident.members, None if window.is_late else self._window_end)
        return [self._emit(incident, "escalated", window.time, reason)]

    def close_all(self, time: int) -> list[Alert]:
        alerts = []
        for parent in list(self._parents.values()):
            self._update_evidence(parent.members)
            alerts += self._report_news(parent, time)
            alerts.append(self._close(parent, time, "end of input"))
        return alerts

    def reset_key(self, key: bytes, key_hash: int) -> None:
        """Drop a key's incident with no event, and forget the key's discount and past queries.

        If the incident has children, they go on as an incident of their own.
        """
        if incident := self._open.get(key):
            if incident.parent:
                parent = self._parent_of(incident)
                parent.children = [child for child in parent.children if child is not incident]
            elif incident.children:
                self._promote(incident.children)
            self._drop(incident)
        self._relations.recent.remove_key(key)
        self.discount.reset_key(key_hash)
        self._collector.reset_key(key_hash)

    def forget_recent_queries(self) -> None:
        self._collector.forget_recent_queries()
        self._forget_relations()

    def rewind(self, seconds: int) -> None:
        """Adjust the open incidents to a clock that has been set back to `seconds`."""
        for incident in self.incidents():
            incident.counted_until, incident.reported_at = 0, min(incident.reported_at, seconds)
            incident.last_triggered = min(incident.last_triggered, seconds)
            incident.news_due = incident.news_reported_at = 0
        self._seconds = 0
        self._collector.rewind()
        self._forget_relations()

    def incidents(self) -> list[Incident]:
        """Return the open incidents and their children, up to date. Call it between batches."""
        self._update_evidence(self._collecting.values())
        return list(self._open.values())

    def take_changed(self) -> list[Incident]:
        """Return the open incidents and children that have changed since the last call.

        Each stands alone, without its children, and parents come first.
        """
        changed = [replace(i, children=[]) for i in self.incidents() if i.key in self._changed]
        self._changed.clear()
        return sorted(changed, key=lambda incident: bool(incident.parent))

    @property
    def _window_end(self) -> int:
        return (self._seconds + WINDOW_SECONDS) * SECOND

    def _new_incident(self, key: bytes, trigger: Trigger, baseline_bytes: float) -> Incident:
        seconds = trigger.time // _WINDOW * WINDOW_SECONDS
        incident_id = self._draws.incident_id(key, trigger.time)
        incident = Incident(incident_id, key, trigger.time, seconds, trigger)
        incident.day, incident.reported_at = seconds - seconds % DAY_SECONDS, seconds
        incident.reported_bytes = max(trigger.features["bytes"], baseline_bytes)
        incident.reported_burst = trigger.features["burst"]
        return incident

    def _start(
        self, incident: Incident, key_hash: int, queries: float | None, *, collects: bool = True
    ) -> None:
        """Count an incident as open, and fill its evidence if there is room to collect it."""
        key = incident.key
        self._open[key], self._hashes[key] = incident, key_hash
        self._changed.add(key)
        self._relations.add(incident)
        if collects and self._admit_to_collecting(incident):
            rows, incident.day_bytes, bytes_at_trigger = self._collector.start(
                key[0], key_hash, incident.evidence, incident.opened, queries
            )
            if key[0] == DOMAIN:
                self.discount.add(rows, np.arange(len(rows)), self._collecting_id)
            incident.reported_bytes = max(incident.reported_bytes, bytes_at_trigger)
            incident.mark_clients_reported()
            if not self._keeps_collecting:
                self._stop_collecting(incident)

    def _parent_of(self, incident: Incident) -> Incident:
        """Return an incident's parent, or the incident itself if it is no child."""
        return self._parents[incident.parent or incident.id]

    def _has_room_for_child(self, parent: Incident) -> bool:
        return len(parent.children) < MAX_CHILDREN and len(self._open) < MAX_OPEN // 2

    def _join(
        self, parent: Incident, child: Incident, key_hash: int, queries: float | None
    ) -> None:
        is_early = len(parent.children) < MAX_COLLECTING_CHILDREN or child.key[0] == CLIENT
        has_room = len(self._collecting) < MAX_COLLECTING // 2
        child.parent, self._children[key_hash] = parent.id, child
        parent.children.append(child)
        self._start(child, key_hash, queries, collects=is_early and has_room)
        if child.host and child.host not in child.reported_clients:
            child.reported_clients = [*child.reported_clients, child.host]
        self._collector.describe_clients(child.evidence, child.opened)

    def _adopt_domains(self, client: Incident, time: int) -> None:
        """Make children of the domains over which a flagged client rotates."""
        parent = self._parent_of(client)
        for domain in self._relations.rotated_domains(client, parent, time):
            if child := self._open.get(domain.key):
                # The client's flags count for its domains, which keeps those days out of learning.
                if child.parent == parent.id and child.last_triggered < client.last_triggered:
                    child.last_triggered = client.last_triggered
                    self._changed.add(child.key)
            elif client.trigger and self._has_room_for_child(parent):
                trigger = replace(
                    client.trigger,
                    time=time,
                    name=domain.name.hex(),
                    window_seconds=WINDOW_SECONDS,
                    features=dict(zip(FEATURES, domain.features, strict=True)),
                    baseline=dict.fromkeys(FEATURES, 0.0),
                    is_of_new_names=True,
                    is_client_dominant=True,
                )
                child = self._new_incident(domain.key, trigger, trigger.features["new_bytes"])
                self._join(parent, child, domain.key_hash, None)
                self._update_evidence([child], self._window_end)
                self._add_news(parent, "domain", child.id)

    def _promote(self, orphans: list[Incident]) -> None:
        """Make the oldest of these children the others' parent, and have its opening reported."""
        heir = min(orphans, key=lambda child: (child.opened // SECOND, child.id))
        for orphan in orphans:
            orphan.parent = None if orphan is heir else heir.id
            self._changed.add(orphan.key)
        heir.children = [orphan for orphan in orphans if orphan is not heir]
        self._parents[heir.id] = heir
        self._add_news(heir, "domain", "")

    def _add_news(self, parent: Incident, reason: Reason, child_id: str) -> None:
        parent.add_news(reason, child_id, self._seconds + WINDOW_SECONDS)
        self._with_news.add(parent.id)
        self._changed.add(parent.key)

    def _report_news(self, parent: Incident, time: int) -> list[Alert]:
        """Return an escalation of the parent for each kind of news that its children have."""
        self._with_news.discard(parent.id)
        news = parent.take_news(time // _WINDOW * WINDOW_SECONDS)
        if not parent.event_count:  # A promoted child has had no event yet.
            return [self._emit(parent, "opened", time)]
        return [self._emit(parent, "escalated", time, *each) for each in news.items()]

    def _admit_to_collecting(self, incident: Incident) -> bool:
        """Mark an incident as collecting evidence if there is room, and return whether it was."""
        if has_room := len(self._collecting) < MAX_COLLECTING:
            self._collecting[self._hashes[incident.key]] = incident
            self._collecting_ids.add(incident.id)
        return has_room

    def _stop_collecting(self, incident: Incident) -> None:
        if self._collecting.pop(key_hash := self._hashes[incident.key], None):
            self._collector.stop(key_hash)
            self._collecting_ids.discard(incident.id)

    def _collecting_id(self, key_hash: int) -> str | None:
        return self._collecting[key_hash].id if key_hash in self._collecting else None

    def _update_evidence(self, incidents: Iterable[Incident], until: int | None = None) -> None:
        """Bring the incidents' evidence up to a time, or with no time, up to the last row."""
        collector = self._collector
        for incident in incidents:
            if (key_hash := self._hashes[incident.key]) in self._collecting and (
                collector.update(key_hash, until) if until else collector.update_fully(key_hash)
            ):
                self._changed.add(incident.key)

    def _make_room(self, time: int) -> list[Alert]:
        """If too many incidents are open, close the oldest one that collects no evidence."""
        if len(self._open) < MAX_OPEN:
            return []
        oldest = (each for each in self._parents.values() if each.id not in self._collecting_ids)
        return [self._close(next(oldest), time, "overflow")]

    def _close(self, parent: Incident, time: int, reason: Reason) -> Alert:
        alert = self._emit(parent, "closed", time, reason)
        for member in parent.members:
            self._drop(member)
        return alert

    def _drop(self, incident: Incident) -> None:
        self._stop_collecting(incident)
        del self._open[incident.key]
        self._children.pop(self._hashes.pop(incident.key), None)
        self._parents.pop(incident.id, None)
        self._with_news.discard(incident.id)
        self._changed.discard(incident.key)

    def _event_id(self, incident: Incident) -> str:
        return self._draws.event_id(f"{incident.id} {incident.event_count}")

    def _emit(
        self,
        incident: Incident,
        action: Action,
        time: int,
        reason: Reason | None = None,
        child_id: str = "",
    ) -> Alert:
        self._collector.describe_clients(incident.evidence, None if action == "closed" else time)
        return incident.alert(self._event_id(incident), action, time, reason, child_id)
