"""Build attacks of each encoding, pace and cover, in many sizes, each with its leak bound.

A cover is the client and the domains that an attack goes through.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from dnsguard.core.keys import KeyKind, domain_key
from dnsguard.core.names import wire_name
from dnsguard.core.times import SECOND
from dnsguard.evaluate.attacks import Attack, Cover, Pace, Route, Span
from dnsguard.evaluate.encodings import (
    BASE32,
    CASE,
    EDNS,
    ENCODINGS,
    REPEATS,
    REPEATS_AND_TYPES,
    SHORT_BASE32,
    Encoding,
)
from dnsguard.evaluate.malware import SHAPES, Theft
from dnsguard.evaluate.new_names import new_names_per_day
from dnsguard.model.bounds import baselines_by_bound, bounds_of
from dnsguard.model.model import Model

OWN_DOMAIN = "own domain"
_DOCUMENTATION_PREFIX = bytes.fromhex("20010db8 0000000000000000")
_SPREADS = (200, 2000, 10)  # The numbers of domains to spread an attack over.


def most_queries(span: Span) -> int:
    """Return the most queries that a sustained attack sends in `span`: one a second."""
    return (span.end - span.start) // SECOND


class AttackSuite:
    """A factory of attacks on one model. Each new client or domain is used by one attack only."""

    def __init__(self, model: Model, span: Span, windows_per_day: float) -> None:
        self._model, self._span, self._bounds = model, span, bounds_of(model)
        self._spans_a_day, self._max_queries = windows_per_day, most_queries(span)
        self._serials = itertools.count(1)
        self._counts: dict[Pace, tuple[int, ...]] = {
            "even": (8, 64, 512, 4096, self._max_queries),
            "burst": (1, 2, 4, 8, 16, 64, 256, 1024),
            "edges": (2, 4, 8, 16, 64, 256, 1024),
            "ramp": (256, self._max_queries),
        }

    def _new_client(self) -> bytes:
        return _DOCUMENTATION_PREFIX + next(self._serials).to_bytes(4)

    def _new_domain(self) -> bytes:
        return wire_name([b"red-team-%06d" % next(self._serials), b"com"])

    def _attack(self, encoding: Encoding, pace: Pace, cover: Cover, count: int) -> Attack:
        return Attack(encoding, pace, cover, self._span.times(pace, count))

    def on_own_domain(self, encoding: Encoding, pace: Pace, count: int) -> Attack:
        """Return an attack of `count` queries, from a new client to a new attacker-owned domain."""
        bounds = self._bounds
        # A resolver does not pass EDNS options on to a domain, so they are charged to the client.
        bound = bounds.ramping if pace == "ramp" else bounds.leak
        bound = bounds.new_client if encoding is EDNS else bound
        cover = Cover(OWN_DOMAIN, self._new_client(), (self._new_domain(),), bound or np.inf)
        return self._attack(encoding, pace, cover, count)

    def on_own_domains(self) -> list[Attack]:
        """Return attacks on attacker-owned domains, in every encoding, pace and size."""
        return [
            self.on_own_domain(encoding, pace, count)
            for encoding, (pace, counts) in itertools.product(ENCODINGS, self._counts.items())
            if encoding is not EDNS or pace != "ramp"
            for count in counts
        ]

    def under_cover(self) -> list[Attack]:
        """Return the attacks that use known domains, many domains, odd names or forged packets."""
        return [
            *self._under_known_domains(),
            *self._over_many_domains(),
            *self._as_new_clients(),
            *self._with_forged_packets(),
        ]

    def thefts(self) -> list[Theft]:
        """Return a theft of each shape, under new domains, each from a typical client of the site.

        The clients are those nearest to the median bound. If too few exist, new ones are added.
        """
        clients = [client for client, _ in self._ordinary_clients()]
        first = max(len(clients) - len(SHAPES), 0) // 2
        hosts = itertools.chain(clients[first:], iter(self._new_client, None))
        return [
            Theft.within(
                self._span, shape, host, [self._new_domain() for _ in range(shape.domains)]
            )
            for shape, host in zip(SHAPES, hosts, strict=False)
        ]

    def _ordinary_clients(self) -> list[tuple[bytes, float]]:
        ordinary = self._bounds.ordinary_client or 0
        return [pair for pair in self._keys_by_bound("client") if pair[1] <= ordinary]

    def _keys_by_bound(self, kind: KeyKind) -> list[tuple[bytes, float]]:
        """Return each domain or client that has a baseline, with its leak bound, largest first."""
        pairs = zip(*baselines_by_bound(self._model, kind), strict=True)
        return [(self._model.keys[row][1:], float(bound)) for row, bound in pairs]

    def _usable_domains(self) -> list[tuple[bytes, float]]:
        """Return the known domains that an attack can hide under, with bounds, largest first.

        A usable domain is short enough to leave room for data. It is also directly under .com, .net
        or .org, so that every name below the domain is charged to the domain.
        """
        suffixes = (b"\x03com", b"\x03net", b"\x03org")
        return [
            (name, bound)
            for name, bound in self._keys_by_bound("domain")
            if 0 < len(name) <= 60 and name[1 + name[0] :] in suffixes
        ]

    def _under_known_domains(self) -> Iterator[Attack]:
        """Yield attacks under domains with a baseline: the four largest bounds, and typical ones.

        Attacks must not share a key, so each takes the next domain in order of bound.
        """
        domains = self._usable_domains()
        # The burst threshold and the domain's own traffic leave the attacker only part of a large
        # bound, so the attacker tries several fractions of the bound.
        widest = list(itertools.product((0.7, 0.4), (REPEATS_AND_TYPES, SHORT_BASE32)))
        for (domain, bound), (share, encoding) in zip(domains, widest, strict=False):
            cover = Cover("widest known domains", self._new_client(), (domain,), bound)
            room = min(bound, self._new_names_per_day(domain)) if encoding.uses_new_names else bound
            count = share * room / self._spans_a_day / (encoding.bits / 8)
            yield self._attack(encoding, "even", cover, int(min(count + 1, self._max_queries)))
        plans = itertools.product(
            (BASE32, SHORT_BASE32, REPEATS, REPEATS_AND_TYPES), (64, 512, self._max_queries)
        )
        typical = domains[max(len(domains) // 2, len(widest)) :]
        for (domain, bound), (encoding, count) in zip(typical, plans, strict=False):
            cover = Cover("typical known domain", self._new_client(), (domain,), bound)
            yield self._attack(encoding, "even", cover, count)

    def _new_names_per_day(self, known_domain: bytes) -> float:
        rows = self._model.rows_of([domain_key(known_domain)])
        return float(new_names_per_day(self._model, "domain", rows, SHORT_BASE32.bits / 8)[0])

    def _over_many_domains(self) -> Iterator[Attack]:
        """Yield attacks that an ordinary client spreads over many new domains."""
        clients = self._ordinary_clients()
        plans = itertools.product(((SHORT_BASE32, 1024), (REPEATS, 8192)), _SPREADS)
        for ((encoding, count), spread), known in zip(
            plans, itertools.chain(clients, itertools.repeat(None)), strict=False
        ):
            client, bound = known or (self._new_client(), self._bounds.new_client or np.inf)
            domains = tuple(self._new_domain() for _ in range(spread))
            cover = Cover(f"{spread:,} domains, ordinary client", client, domains, bound)
            yield self._attack(encoding, "even", cover, count)

    def _as_new_clients(self) -> Iterator[Attack]:
        """Yield attacks that a new client's bound limits: no valid suffix, and fake 0x20 case."""
        bound = self._bounds.new_client or np.inf
        decoys = tuple(name for name, _ in self._usable_domains()[4:14])
        for count in (64, 512):
            yield self._attack(
                SHORT_BASE32, "even", Cover("no valid suffix", self._new_client(), (), bound), count
            )
            # The names are still charged to the domain. Only their case is charged to the client.
            posing = Cover(
                "posing as a 0x20 source", self._new_client(), (self._new_domain(),), bound, decoys
            )
            yield self._attack(CASE, "even", posing, count)

    def _with_forged_packets(self) -> Iterator[Attack]:
        """Yield attacks that abuse deduplication, the response bit, or an open incident."""

        def cover(name: str, bound: float | None, route: Route, has_incident: bool) -> Cover:
            domains = (self._new_domain(),)
            return Cover(
                name, self._new_client(), domains, bound or np.inf, (), route, has_incident
            )

        leak, new_client = self._bounds.leak, self._bounds.new_client
        # The pace is a burst, so that each query comes soon enough to count as a forwarded copy.
        for count in (16, 64, 256, 1024, 8192):
            loop = cover("loop of forwarded copies", leak, "forwarding loop", False)
            yield self._attack(REPEATS, "burst", loop, count)
        for count in (64, 4096):
            responses = cover("response bit, port 53 to 53", new_client, "response bit", False)
            yield self._attack(SHORT_BASE32, "even", responses, count)
            discounted = cover("domain with an open incident", new_client, "direct", True)
            yield self._attack(EDNS, "even", discounted, count)
