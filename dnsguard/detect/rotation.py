"""Remember the new, unlisted domains to which each client has lately sent new names.

A view of a client's new names flags the client. This record says over which domains it rotated.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dnsguard.core.keys import DOMAIN
from dnsguard.core.tiers import UNLISTED
from dnsguard.core.times import HOUR_SECONDS, SECOND
from dnsguard.core.windows import CLIENT_NEW_BYTES_A_DOMAIN, NEW_BYTES, Windows
from dnsguard.detect.kinship import kinship_marks

# A web site's few host names cost less than this, so the site is not made part of a tunnel's
# incident and blocked with it.
_MIN_NEW_BYTES = 32
_MAX_DOMAINS, _MAX_DOMAINS_A_CLIENT, _MAX_MARKS = 2**13, 2**10, 32


@dataclass(slots=True)
class RecentDomain:
    """A domain's latest window of new names from one client, whose address is in hex."""

    key: bytes
    key_hash: int
    client: str
    time: int
    name: bytes
    features: list[float]
    marks: list[bytes]  # The kinship marks of this window's name and of earlier ones.

    @staticmethod
    def from_windows(closed: Windows) -> list["RecentDomain"]:
        """Return the windows of new names under unlisted domains that have no baseline."""
        rows = closed.rows
        windows = closed[np.flatnonzero(rows["features"][:, NEW_BYTES] >= _MIN_NEW_BYTES)]
        is_new = (windows.rows["kind"] == DOMAIN) & (windows.rows["baseline_row"] == -1 - UNLISTED)
        if not len(windows := windows[np.flatnonzero(is_new)]):
            return []
        columns = (windows.rows[field].tolist() for field in ("key_hash", "time", "features"))
        return [
            RecentDomain(key, key_hash, client.hex(), time, name, features, marks)
            for key, client, name, key_hash, time, features in zip(
                windows.keys(), windows.clients(), windows.names(), *columns, strict=True
            )
            for marks in [kinship_marks(key[1:], name)]
        ]


def weight_of(domains: Iterable[RecentDomain]) -> float:
    """Return about how much these domains add to their client's `new_bytes`."""
    return sum(min(domain.features[NEW_BYTES], CLIENT_NEW_BYTES_A_DOMAIN) for domain in domains)


def kin_groups(domains: list[RecentDomain]) -> list[list[RecentDomain]]:
    """Split domains into groups that are linked by kinship marks, heaviest first."""
    by_mark: dict[bytes, list[RecentDomain]] = {}
    for domain in domains:
        for mark in domain.marks:
            by_mark.setdefault(mark, []).append(domain)
    ungrouped, groups = {domain.key: domain for domain in domains}, []
    while ungrouped:
        groups.append(group := [ungrouped.popitem()[1]])
        for member in group:
            for mark in member.marks:
                kin = (domain.key for domain in by_mark.pop(mark, ()))
                group.extend(ungrouped.pop(key) for key in kin if key in ungrouped)
    return sorted(groups, key=weight_of, reverse=True)


class RecentDomains:
    """Each client's recent domains. When it is full, the least recently used are dropped."""

    def __init__(self) -> None:
        self._all = OrderedDict[tuple[str, bytes], RecentDomain]()
        self._by_client: dict[str, dict[bytes, RecentDomain]] = {}

    def add(self, domain: RecentDomain) -> None:
        """Record a client's latest window under a domain, and keep the earlier kinship marks.

        Entries that are over an hour old, or past the limits on size, are dropped.
        """
        if earlier := self.get(domain.client, domain.key):
            self._remove(earlier)
            domain.marks = [*dict.fromkeys(domain.marks + earlier.marks)][:_MAX_MARKS]
        own = self._by_client.setdefault(domain.client, {})
        own[domain.key] = self._all[domain.client, domain.key] = domain
        if len(own) > _MAX_DOMAINS_A_CLIENT:
            self._remove(next(iter(own.values())))
        expired = domain.time - HOUR_SECONDS * SECOND
        while (oldest := next(iter(self._all.values()))).time < expired or (
            len(self._all) > _MAX_DOMAINS
        ):
            self._remove(oldest)

    def get(self, client: str, key: bytes) -> RecentDomain | None:
        return self._all.get((client, key))

    def of_client(self, client: str, time: int) -> list[RecentDomain]:
        """Return a client's domains of the hour before `time`, oldest first."""
        domains = self._by_client.get(client, {}).values()
        return [domain for domain in domains if domain.time >= time - HOUR_SECONDS * SECOND]

    def hashes(self) -> list[int]:
        return [domain.key_hash for domain in self._all.values()]

    def remove_key(self, key: bytes) -> None:
        for domain in [own[key] for own in self._by_client.values() if key in own]:
            self._remove(domain)

    def _remove(self, domain: RecentDomain) -> None:
        del self._all[domain.client, domain.key], self._by_client[domain.client][domain.key]
        if not self._by_client[domain.client]:
            del self._by_client[domain.client]
