"""Decides whether anyone but the attacker uses a name, so that blocking it would do harm."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from publicsuffixlist import PSLFILE, PublicSuffixList

from dnsguard.config import Config
from dnsguard.core.keys import domain_key
from dnsguard.core.names import labels_of, name_text
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS
from dnsguard.core.windows import BURST, BYTES
from dnsguard.detect.incident import Incident
from dnsguard.features.popularity import dynamic_dns_providers
from dnsguard.features.qname import registered_domain
from dnsguard.store.feedback import FOREVER
from dnsguard.store.history import UNKNOWN_CLIENT
from dnsguard.store.incidents import IncidentRecord
from dnsguard.store.store import Store
from dnsguard.store.timeline import Timeline
from dnsguard.triage.domain_tiers import DomainTiers
from dnsguard.triage.senders import NOTABLE_BYTES, senders

_MIN_BYSTANDERS = 2  # A single bystander may be an analyst who looked the domain up.

# All the incidents of each domain, by the domain's key.
Incidents = Mapping[bytes, Sequence[tuple[IncidentRecord, Incident]]]


class SharedNames:
    def __init__(self, store: Store, config: Config, incidents: Incidents) -> None:
        """Gather what `why` needs for the domains of these incidents, and for names below them."""
        text = Path(PSLFILE).read_text("utf-8")
        self._suffixes, self._above_suffixes = PublicSuffixList(text), _names_above_rules(text)
        self._incidents, self._tiers = incidents, DomainTiers(config)
        self._providers = set(dynamic_dns_providers() if config.popular_domains else ())
        # A baseline from a benign verdict does not count, as the verdict may be about to change.
        learned = store.models.load(store.models.active_decision().generation)
        self._with_baseline = incidents.keys() & learned.keys & set(store.model().keys)
        # A verdict excludes a domain from learning for ever unless `why` found it shared. So a
        # time-limited exclusion shows that it was shared, even after the evidence has expired.
        limited = {e.id for e in store.feedback.exclusions() if e.last != FOREVER}
        self._shared_when_judged = {
            key
            for key, key_incidents in incidents.items()
            if any(r.exclusion in limited for r, _ in key_incidents)
        }
        self._asked_in_learning, self._bystanders = _other_use(store, config, incidents)

    def why(self, name: bytes) -> str | None:
        """Return why blocking the whole name would harm others, or None if it seems safe."""
        labels, key = tuple(labels_of(name)), domain_key(name)
        if self._suffixes.is_public(labels) or labels in self._above_suffixes:
            return "the Public Suffix List shows that names below it have many owners"
        if registered_domain(b"\x011" + name) != registered_domain(name):
            return "it spans many networks"  # Such as 10.in-addr.arpa.
        if name_text(name) in self._providers:
            return "it is a dynamic-DNS provider, so names below it have many owners"
        if registered_domain(name) == name and (rank := self._tiers.rank_text(name)):
            return f"it is {rank} of popular domains"
        if key not in self._incidents:  # The state has records of registered domains only.
            return None
        if any(record.verdict == "benign" for record, _ in self._incidents[key]):
            return "another of its incidents was judged benign"
        if key in self._with_baseline:
            return "it has a baseline"
        if key in self._asked_in_learning:
            return "the site asked for it in the learning period, before its first incident"
        if (count := len(self._bystanders[key])) >= _MIN_BYSTANDERS:
            return f"{count:,} clients with no part in its incidents ask for it"
        if key in self._shared_when_judged:
            return "it had other uses when it was judged"
        return None


def _names_above_rules(listed: str) -> set[tuple[bytes, ...]]:
    """Return the labels of every ancestor of a Public Suffix List rule.

    An example is amazonaws.com, which is not a public suffix, though s3.amazonaws.com is.
    """
    rules = (rule.encode("idna").split(b".") for rule in re.findall(r"(?m)^[^/\s]\S*", listed))
    return {tuple(labels[start:]) for labels in rules for start in range(1, len(labels))}


def _traffic_span(record: IncidentRecord) -> tuple[int, int]:
    """Return the start and end, in epoch seconds, of the traffic that may belong to an incident.

    Totals count from midnight UTC, and a burst may begin just before midnight.
    """
    return (record.opened - HOUR_SECONDS) // DAY_SECONDS * DAY_SECONDS, record.closed or FOREVER


def _other_use(
    store: Store, config: Config, incidents: Incidents
) -> tuple[set[bytes], dict[bytes, set[bytes]]]:
    """Return the evidence in the history that the incidents' domains have legitimate users.

    The first result is the domains queried in the learning period, before their first incident. The
    second is each domain's clients that had no part in its incidents. The history still shows both
    after the evidence has expired, or a verdict has removed a baseline.
    """
    timeline, asked_in_learning = Timeline.from_store(store, config), set()
    learning_end = timeline.learning_end if timeline.spans else 0
    spans = {
        key: np.array([_traffic_span(record) for record, _ in key_incidents])
        for key, key_incidents in incidents.items()
    }
    # For each domain and client: the bytes of the windows, during the incidents, that had new
    # names and in which that client was charged most.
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
            for top_client, amount in zip(
                chunk.top_clients[rows].tolist(), amounts.tolist(), strict=True
            ):
                if top_client != UNKNOWN_CLIENT:
                    sent[key][chunk.clients[top_client][1:]] += amount
    bystanders = {}
    for key, key_incidents in incidents.items():
        clients = {
            bytes.fromhex(ip) for _, incident in key_incidents for ip in incident.evidence.clients
        }
        small = {ip for ip in clients | sent[key].keys() if sent[key][ip] < NOTABLE_BYTES}
        bystanders[key] = small.difference(*(senders(*pair) for pair in key_incidents))
    return asked_in_learning, bystanders
