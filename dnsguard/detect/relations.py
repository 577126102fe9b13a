"""Decide which open incident a key belongs with, so that one host's trouble is one incident.

Keys are related if one client dominates both, and either that client is a single host or the keys
are kin. Clients are given by their addresses in hex.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping

from dnsguard.core.keys import CLIENT, client_key
from dnsguard.core.times import HOUR_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.core.windows import CLIENT_NEW_BYTES_A_DOMAIN
from dnsguard.detect.incident import Incident
from dnsguard.detect.kinship import kinship_marks
from dnsguard.detect.rotation import RecentDomain, RecentDomains, kin_groups, weight_of

_MAX_MARKS = 2**16
_ANY_KEY = b""  # The mark that every key of a client has.


class Relations:
    def __init__(
        self, incidents: Mapping[bytes, Incident], looks_shared: Callable[[str, int], bool]
    ) -> None:
        """`incidents` is the caller's own mapping of the open incidents, children included.

        `looks_shared` says whether many hosts seem to use an address at a time.
        """
        self._incidents, self._looks_shared = incidents, looks_shared
        self.recent = RecentDomains()
        # For a client and a mark, the key of the latest incident that had both.
        self._keys = OrderedDict[tuple[str, bytes], bytes]()
        self._shared: dict[str, bool] = {}  # Caches `looks_shared` for one window.
        self._shared_window = 0
        for incident in sorted(incidents.values(), key=lambda incident: incident.opened):
            self.add(incident)

    def add(self, incident: Incident) -> None:
        """Let later keys find an incident that has opened or joined."""
        if host := incident.host:
            self._index(host, [_ANY_KEY, *self._marks(incident, host)], incident.key)

    def add_recent(self, domain: RecentDomain) -> None:
        if domain.key in self._incidents:
            self._index(domain.client, domain.marks, domain.key)
        self.recent.add(domain)

    def relative_of(self, incident: Incident) -> Incident | None:
        """Return an open incident, which may be a child, that a new incident is related to."""
        if not (host := incident.host):
            return None
        for mark in self._marks(incident, host):
            if kin := self._find(host, mark):
                return kin
        if (other := self._find(host, _ANY_KEY)) and not self._is_shared(host, incident.opened):
            return other
        if incident.key[0] == CLIENT:
            return self._behind_rotation(incident, host)
        # If a shared address was flagged for new names in the last hour and has no related incident
        # yet, the first of its recent domains to be flagged joins it.
        own = self._incidents.get(client_key(bytes.fromhex(host)))
        is_unexplained = own and own.is_of_new_names and not (own.parent or own.children)
        is_soon = own and incident.opened < own.opened + HOUR_SECONDS * SECOND
        return own if is_unexplained and is_soon and self.recent.get(host, incident.key) else None

    def rotated_domains(self, client: Incident, parent: Incident, time: int) -> list[RecentDomain]:
        """Return the domains over which a flagged client rotates, which belong in `parent`."""
        host = client.key[1:].hex()
        if not (domains := self._rotation(client, time)) or not self._is_shared(host, time):
            return domains
        groups, members = kin_groups(domains), set(parent.domain_keys)
        if not members:
            least = 0 if time == client.opened else CLIENT_NEW_BYTES_A_DOMAIN
            return next((g for g in groups if len(g) > 1 and weight_of(g) > least), [])
        return [d for group in groups if any(d.key in members for d in group) for d in group]

    def _rotation(self, client: Incident, time: int) -> list[RecentDomain]:
        """Return a flagged client's recent domains, if they amount to a rotation.

        A key is flagged once a day, so a client that another view flagged first counts as rotating
        once its domains weigh more than a single domain can.
        """
        domains = self.recent.of_client(client.key[1:].hex(), time)
        if client.is_of_new_names:
            return domains if len(domains) > 1 or time == client.opened else []
        return domains if weight_of(domains) > CLIENT_NEW_BYTES_A_DOMAIN else []

    def _behind_rotation(self, client: Incident, host: str) -> Incident | None:
        """Return the open incident of a domain that explains why a client was flagged."""
        if not (domains := self._rotation(client, client.opened)):
            return None
        least = weight_of(domains) / 2
        if self._is_shared(host, client.opened) and (
            kin := next((group for group in kin_groups(domains) if len(group) > 1), None)
        ):
            domains, least = kin, 0
        flagged = [domain for domain in domains if domain.key in self._incidents]
        if not flagged or weight_of(flagged) < least:
            return None
        return self._incidents[max(flagged, key=lambda domain: weight_of([domain])).key]

    def _marks(self, incident: Incident, host: str) -> list[bytes]:
        if incident.key[0] == CLIENT or not incident.trigger:
            return []
        recent = self.recent.get(host, incident.key)
        own = kinship_marks(incident.key[1:], bytes.fromhex(incident.trigger.name))
        return own + (recent.marks if recent else [])

    def _index(self, host: str, marks: Iterable[bytes], key: bytes) -> None:
        for mark in marks:
            self._keys[host, mark] = key
            self._keys.move_to_end((host, mark))
        while len(self._keys) > _MAX_MARKS:
            self._keys.popitem(last=False)

    def _find(self, host: str, mark: bytes) -> Incident | None:
        found = self._incidents.get(self._keys.get((host, mark), b""))
        return found if found and found.host == host else None

    def _is_shared(self, host: str, time: int) -> bool:
        """Return whether an address looks shared, or did when its last incident was reported."""
        if (window := time // (WINDOW_SECONDS * SECOND)) != self._shared_window:
            self._shared, self._shared_window = {}, window
        last = self._find(host, _ANY_KEY)
        if last and (known := last.evidence.clients.get(host)) and known.shared:
            return True
        if host not in self._shared:
            self._shared[host] = self._looks_shared(host, time)
        return self._shared[host]
