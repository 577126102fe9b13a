"""Finds zones that look like the site's own, for `dnsguard check` to suggest as `local_zones`.

The attacker can write any of these signs, so only the operator can confirm a suggestion.
"""

import ipaddress
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from dnsguard.config import Config
from dnsguard.core.addresses import address_from_words, address_text
from dnsguard.core.batch import QUESTION, TO_RESOLVER, Batch
from dnsguard.core.keys import CLIENT
from dnsguard.core.names import labels_of, name_from_text, wire_name
from dnsguard.core.suffix_rules import has_many_owners
from dnsguard.core.times import DAY_SECONDS
from dnsguard.core.windows import NEW_BYTES
from dnsguard.features.zones import local_zone_names, zone_holding
from dnsguard.store.history import UNKNOWN_CLIENT, Chunk
from dnsguard.store.store import Store
from dnsguard.triage.domain_tiers import PRIVATE_SUFFIX_NAMES

MIN_CLIENTS = 3
_MAX_ZONES = 2**16  # A flood can hide a suggestion, but cannot fill the memory.
_SRV = 33
_IPV4_ZONE, _IPV6_ZONE = map(name_from_text, ("in-addr.arpa", "ip6.arpa"))
_IPV6_KEY_BYTES = 2 * 12 + len(_IPV6_ZONE)  # The length of the name of a /48's zone.
_MANY_ADDRESSES_BYTES = 500  # Some sixty new IPv6 addresses cost this much.
_CONTROLLERS = b"\x06_msdcs"


class _ClientsByZone(dict[bytes, set[bytes]]):
    """Holds up to MIN_CLIENTS clients for each of a limited number of zones."""

    def add(self, zone: bytes, client: bytes) -> None:
        if zone in self or len(self) < _MAX_ZONES:
            clients = self.setdefault(zone, set())
            if len(clients) < MIN_CLIENTS:
                clients.add(client)

    def with_several(self) -> list[bytes]:
        return sorted(zone for zone, clients in self.items() if len(clients) >= MIN_CLIENTS)


def _reverse_zone(address: bytes) -> bytes:
    """Return the reverse zone of an address's /24 or /48, which is the key of its look-ups."""
    parsed = ipaddress.ip_address(address_text(address))
    host_labels = 1 if parsed.version == 4 else 20
    return name_from_text(parsed.reverse_pointer.split(".", host_labels)[-1])


class ZoneSuggestions:
    def __init__(self, config: Config) -> None:
        self._resolvers = config.resolver_networks()
        self._local = set(local_zone_names(config.local_zones))
        self._directories, self._private, self._networks = (_ClientsByZone() for _ in range(3))
        self._reverse: dict[bytes, float] = {}  # The largest `new_bytes` of each reverse key.
        self._malicious: set[bytes] = set()

    def add_batch(self, batch: Batch) -> None:
        """Note the Active Directory domains whose controllers are asked of a resolver."""
        asked = batch[(batch.rows["type"] == _SRV) & (batch.rows["content"] == QUESTION)]
        for name, row in zip(map(bytes.lower, asked.names()), asked.rows, strict=True):
            if _CONTROLLERS in name and b"_msdcs" in (labels := labels_of(name)):
                zone = wire_name(labels[labels.index(b"_msdcs") + 1 :])
                if self._is_to_resolver(row):
                    self._directories.add(
                        zone, address_from_words(row["client_hi"], row["client_lo"])
                    )

    def _is_to_resolver(self, row: np.void) -> bool:
        server = address_from_words(row["server_hi"], row["server_lo"])
        if row["flags"] & TO_RESOLVER or not any(server):  # A log may not name the server.
            return True
        address = ipaddress.ip_address(address_text(server))
        return any(address in network for network in self._resolvers)

    def add_chunk(self, chunk: Chunk) -> None:
        """Note the clients' networks, the reverse zones and the domains under private suffixes."""
        for client in {*chunk.clients, *(key for key in chunk.keys if key[0] == CLIENT)}:
            self._networks.add(_reverse_zone(client[1:]), client)
        peaks, is_private = np.zeros(len(chunk.keys)), np.zeros(len(chunk.keys), bool)
        np.maximum.at(peaks, chunk.windows["key"], chunk.windows["features"][:, NEW_BYTES])
        endings = (*PRIVATE_SUFFIX_NAMES, _IPV4_ZONE, _IPV6_ZONE)
        for number, key in enumerate(chunk.keys):
            if key[0] == CLIENT or not (name := key[1:]).endswith(endings):
                continue
            if zone_holding(name, PRIVATE_SUFFIX_NAMES):
                is_private[number] = True
            elif name in self._reverse or len(self._reverse) < _MAX_ZONES:
                self._reverse[name] = max(self._reverse.get(name, 0), peaks[number])
        rows = is_private[chunk.windows["key"]] & (chunk.top_clients != UNKNOWN_CLIENT)
        for number, top in set(
            zip(chunk.windows["key"][rows], chunk.top_clients[rows], strict=True)
        ):
            self._private.add(chunk.keys[number][1:], chunk.clients[top])

    def add_history(self, store: Store) -> None:
        """Read the history's last day. It holds domains and clients, but no whole names."""
        end = max((last for _, last in store.history.spans()), default=0)
        for chunk in store.history.chunks(end - DAY_SECONDS, end):
            self.add_chunk(chunk)
        judged = (record for record in store.incidents.all() if record.verdict == "malicious")
        self._malicious = {record.key[1:] for record in judged}

    def found(self) -> dict[bytes, str]:
        """Return each zone that is not local yet with the sign of it, strongest sign first."""
        signs = {
            "several clients ask a resolver for its Active Directory controllers": (
                self._directories.with_several()
            ),
            "it is looked up, and holds the addresses of several of the site's clients": [
                zone for zone in self._networks.with_several() if zone in self._reverse
            ],
            "several clients ask for it, and nobody can register it": _private_zones(
                self._private.with_several()
            ),
            "many of its addresses are looked up, as a site's own are, and as in a tunnel": [
                zone
                for zone, amount in sorted(self._reverse.items(), key=lambda item: -item[1])
                if amount >= _MANY_ADDRESSES_BYTES
                and zone.endswith(_IPV6_ZONE)
                and len(zone) == _IPV6_KEY_BYTES
            ],
        }
        found: dict[bytes, str] = {}
        covered = self._local | self._malicious
        for sign, zones in signs.items():
            for zone in zones:
                if not zone_holding(zone, covered) and not has_many_owners(zone):
                    found[zone] = sign
                    covered.add(zone)
        return found


def _private_zones(domains: Collection[bytes]) -> list[bytes]:
    """Return the domains, but a private suffix in place of several domains under it."""
    by_suffix = defaultdict(list)
    for domain in domains:
        by_suffix[zone_holding(domain, PRIVATE_SUFFIX_NAMES) or domain].append(domain)
    return [suffix if len(own) > 1 else own[0] for suffix, own in by_suffix.items()]
