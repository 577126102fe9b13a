"""The red team: each encoding, pace and cover at many amounts, with the bound that applies."""

import itertools
from collections.abc import Iterator

import numpy as np

from dnsguard.core.keys import KeyKind
from dnsguard.core.names import wire_name
from dnsguard.core.times import SECOND
from dnsguard.evaluate.attacks import Attack, Cover, Pace, Route, Span
from dnsguard.evaluate.encodings import (
    BASE32,
    CASE,
    EDNS,
    ENCODINGS,
    REPEATS,
    SHORT_BASE32,
    Encoding,
)
from dnsguard.model.bounds import baselines_by_bound, bounds_of
from dnsguard.model.model import Model

OWN_DOMAIN = "own domain"
_DOCUMENTATION_PREFIX = bytes.fromhex("20010db8 0000000000000000")
_SPREADS = (200, 2000, 10)


def most_queries(span: Span) -> int:
    """No attacker here sends more than one query a second for long."""
    return (span.end - span.start) // SECOND


class AttackSuite:
    def __init__(self, model: Model, span: Span, spans_a_day: float) -> None:
        self._model, self._span, self._bounds = model, span, bounds_of(model)
        self._spans_a_day, self._most = spans_a_day, most_queries(span)
        self._serials = itertools.count(1)
        self._counts: dict[Pace, tuple[int, ...]] = {
            "even": (8, 64, 512, 4096, self._most),
            "burst": (1, 2, 4, 8, 16, 64, 256, 1024),
            "edges": (2, 4, 8, 16, 64, 256, 1024),
            "ramp": (256, self._most),
        }

    def _client(self) -> bytes:
        return _DOCUMENTATION_PREFIX + next(self._serials).to_bytes(4)

    def _domain(self) -> bytes:
        return wire_name([b"red-team-%06d" % next(self._serials), b"com"])

    def _attack(self, encoding: Encoding, pace: Pace, cover: Cover, count: int) -> Attack:
        return Attack(encoding, pace, cover, self._span.times(pace, count))

    def on_own_domain(self, encoding: Encoding, pace: Pace, count: int) -> Attack:
        bounds = self._bounds
        # EDNS never reaches a domain's servers through a resolver, so it is the client's to pay.
        bound = bounds.ramping if pace == "ramp" else bounds.leak
        bound = bounds.new_client if encoding is EDNS else bound
        cover = Cover(OWN_DOMAIN, self._client(), (self._domain(),), bound or np.inf)
        return self._attack(encoding, pace, cover, count)

    def on_own_domains(self) -> list[Attack]:
        return [
            self.on_own_domain(encoding, pace, count)
            for encoding, (pace, counts) in itertools.product(ENCODINGS, self._counts.items())
            if encoding is not EDNS or pace != "ramp"
            for count in counts
        ]

    def under_cover(self) -> list[Attack]:
        return [
            *self._under_familiar_domains(),
            *self._over_many_domains(),
            *self._as_new_clients(),
            *self._with_forged_packets(),
        ]

    def _widest_first(self, kind: KeyKind) -> list[tuple[bytes, float]]:
        pairs = zip(*baselines_by_bound(self._model, kind), strict=True)
        return [(self._model.keys[row][1:], float(bound)) for row, bound in pairs]

    def _usable_domains(self) -> list[tuple[bytes, float]]:
        """Those short enough to leave room for data, and that own every name below them."""
        suffixes = (b"\x03com", b"\x03net", b"\x03org")
        return [
            (name, bound)
            for name, bound in self._widest_first("domain")
            if 0 < len(name) <= 60 and name[1 + name[0] :] in suffixes
        ]

    def _under_familiar_domains(self) -> Iterator[Attack]:
        """Attacks share nothing, so each takes the next domain in order of width."""
        domains = self._usable_domains()
        # Burst and the cover's own traffic leave him only part of a wide bound, so he tries shares.
        for (domain, bound), share in zip(domains[:3], (0.4, 0.55, 0.7), strict=False):
            cover = Cover("widest familiar domains", self._client(), (domain,), bound)
            count = share * bound / self._spans_a_day / (SHORT_BASE32.bits / 8)
            yield self._attack(SHORT_BASE32, "even", cover, int(min(count + 1, self._most)))
        plans = itertools.product((BASE32, SHORT_BASE32, REPEATS), (64, 512, self._most))
        typical = domains[max(len(domains) // 2, 3) :]
        for (domain, bound), (encoding, count) in zip(typical, plans, strict=False):
            cover = Cover("typical familiar domain", self._client(), (domain,), bound)
            yield self._attack(encoding, "even", cover, count)

    def _over_many_domains(self) -> Iterator[Attack]:
        ordinary = self._bounds.ordinary_client or 0
        clients = [pair for pair in self._widest_first("client") if pair[1] <= ordinary]
        plans = itertools.product(((SHORT_BASE32, 1024), (REPEATS, 8192)), _SPREADS)
        for ((encoding, count), spread), known in zip(
            plans, itertools.chain(clients, itertools.repeat(None)), strict=False
        ):
            client, bound = known or (self._client(), self._bounds.new_client or np.inf)
            domains = tuple(self._domain() for _ in range(spread))
            cover = Cover(f"{spread:,} domains, ordinary client", client, domains, bound)
            yield self._attack(encoding, "even", cover, count)

    def _as_new_clients(self) -> Iterator[Attack]:
        bound = self._bounds.new_client or np.inf
        decoys = tuple(name for name, _ in self._usable_domains()[3:13])
        for count in (64, 512):
            yield self._attack(
                SHORT_BASE32, "even", Cover("no valid suffix", self._client(), (), bound), count
            )
            # His names still pay the domain; only their case moves to the client.
            posing = Cover(
                "posing as a 0x20 source", self._client(), (self._domain(),), bound, decoys
            )
            yield self._attack(CASE, "even", posing, count)

    def _with_forged_packets(self) -> Iterator[Attack]:
        def cover(name: str, bound: float | None, route: Route, has_incident: bool) -> Cover:
            domains = (self._domain(),)
            return Cover(name, self._client(), domains, bound or np.inf, (), route, has_incident)

        leak, new_client = self._bounds.leak, self._bounds.new_client
        for count in (16, 64, 256, 1024, 8192):  # A burst, so that the loop never times out.
            loop = cover("loop of forwarded copies", leak, "forwarding loop", False)
            yield self._attack(REPEATS, "burst", loop, count)
        for count in (64, 4096):
            responses = cover("response bit, port 53 to 53", new_client, "response bit", False)
            yield self._attack(SHORT_BASE32, "even", responses, count)
            excused = cover("domain with an open incident", new_client, "direct", True)
            yield self._attack(EDNS, "even", excused, count)
