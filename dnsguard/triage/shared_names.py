"""Whether others than the attacker use a name, so that blocking it would harm them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from publicsuffixlist import PSLFILE, PublicSuffixList

from dnsguard.config import Config
from dnsguard.core.keys import domain_key
from dnsguard.core.names import labels_of
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS
from dnsguard.core.windows import BURST, BYTES
from dnsguard.detect.incident import Incident
from dnsguard.features.qname import registered_domain
from dnsguard.store.feedback import FOREVER
from dnsguard.store.history import UNKNOWN_CLIENT
from dnsguard.store.incidents import IncidentRecord
from dnsguard.store.store import Store
from dnsguard.store.timeline import Timeline
from dnsguard.triage.senders import NOTABLE_BYTES, senders

_MIN_BYSTANDERS = 2  # One may be an analyst who looked the domain up.

Incidents = Mapping[
    bytes, Sequence[tuple[IncidentRecord, Incident]]
]  # All of each domain's, by its key.


class SharedNames:
    def __init__(self, store: Store, config: Config, incidents: Incidents) -> None:
        """It can answer for the domains of these incidents, and for names below them."""
        text = Path(PSLFILE).read_text("utf-8")
        self._suffixes, self._above_suffixes = PublicSuffixList(text), _names_above_rules(text)
        self._incidents, self._familiar = incidents, incidents.keys() & store.model().keys
        # A verdict excludes a domain from learning for ever, unless it had a baseline.
        limited = {e.id for e in store.feedback.exclusions() if e.last != FOREVER}
        self._familiar |= {
            key for key, own in incidents.items() if any(r.exclusion in limited for r, _ in own)
        }
        self._asked_in_learning, self._bystanders = _other_use(store, config, incidents)

    def why(self, name: bytes) -> str | None:
        """Why this name must not be blocked whole. None if it seems to be the attacker's alone."""
        labels, key = tuple(labels_of(name)), domain_key(name)
        if self._suffixes.is_public(labels) or labels in self._above_suffixes:
            return "the Public Suffix List shows that names below it have many owners"
        if registered_domain(b"\x011" + name) != registered_domain(name):
            return "it spans many networks"  # Such as 10.in-addr.arpa.
        if key not in self._incidents:  # The state knows of registered domains only.
            return None
        if any(record.verdict == "benign" for record, _ in self._incidents[key]):
            return "another of its incidents was judged benign"
        if key in self._familiar:
            return "it has a baseline, or had one when it was judged"
        if key in self._asked_in_learning:
            return "the site asked for it in the learning period, before its first incident"
        if (count := len(self._bystanders[key])) >= _MIN_BYSTANDERS:
            return f"{count:,} clients with no part in its incidents ask for it"
        return None


def _names_above_rules(listed: str) -> set[tuple[bytes, ...]]:
    """Such as amazonaws.com, which is no public suffix, though s3.amazonaws.com is."""
    rules = (rule.encode("idna").split(b".") for rule in re.findall(r"(?m)^[^/\s]\S*", listed))
    return {tuple(labels[start:]) for labels in rules for start in range(1, len(labels))}


def _span(record: IncidentRecord) -> tuple[int, int]:
    """Totals count from midnight, and a burst may begin just before it."""
    return (record.opened - HOUR_SECONDS) // DAY_SECONDS * DAY_SECONDS, record.closed or FOREVER


def _other_use(
    store: Store, config: Config, incidents: Incidents
) -> tuple[set[bytes], dict[bytes, set[bytes]]]:
    """The domains asked for in learning before any incident, and each one's uninvolved clients.

    The history still shows these once the evidence has expired, or a verdict has ended a baseline.
    """
    timeline, asked_in_learning = Timeline.from_store(store, config), set()
    learning_end = timeline.learning_end if timeline.spans else 0
    spans = {key: np.array([_span(record) for record, _ in own]) for key, own in incidents.items()}
    # By client: the bytes of the windows with new names that it led during the incidents.
    sent = {key: defaultdict[bytes, float](float) for key in incidents}
    for chunk in store.history.chunks(0, FOREVER) if incidents else ():
        for key in incidents.keys() & chunk.keys:
            rows = np.flatnonzero(chunk.windows["key"] == chunk.keys.index(key))
            seconds, (starts, ends) = chunk.windows["seconds"][rows, None], spans[key].T
            if (seconds < min(starts.min(), learning_end)).any():
                asked_in_learning.add(key)
            is_during = ((starts <= seconds) & (seconds < ends)).any(axis=1)
            features = chunk.windows["features"][rows]
            amounts = features[:, BYTES] * (is_during & (features[:, BURST] > 0))
            for leader, amount in zip(
                chunk.top_clients[rows].tolist(), amounts.tolist(), strict=True
            ):
                if leader != UNKNOWN_CLIENT:
                    sent[key][chunk.clients[leader][1:]] += amount
    bystanders = {}
    for key, own in incidents.items():
        clients = {bytes.fromhex(ip) for _, incident in own for ip in incident.evidence.clients}
        small = {ip for ip in clients | sent[key].keys() if sent[key][ip] < NOTABLE_BYTES}
        bystanders[key] = small.difference(*(senders(*pair) for pair in own))
    return asked_in_learning, bystanders
