"""Simulated exfiltration attacks, written as packets that decode back to their payload."""

import functools
import itertools
import random
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol

import numpy as np

from dnsguard.core.addresses import address_from_words
from dnsguard.core.batch import Batch
from dnsguard.core.keys import client_key, domain_key
from dnsguard.core.names import labels_of, wire_name
from dnsguard.core.times import SECOND, WINDOW_SECONDS
from dnsguard.evaluate.encodings import Encoding
from dnsguard.evaluate.pcap_writer import Packet, Question, option_of, write_capture
from dnsguard.ingest.files.inputs import Inputs

Pace = Literal["even", "burst", "edges", "ramp"]
# How the packets travel:
# - "resolver": to the site's resolver.
# - "forwarding loop": to the site's resolver, then back to the client as forged forwarded copies.
# - "direct": straight to the attacker's server.
# - "response bit": straight to the attacker's server, marked as responses, from port 53 to port 53.
Route = Literal["resolver", "forwarding loop", "direct", "response bit"]
_OUTSIDE_SERVER = bytes.fromhex("20010db8 ffff0000 00000000 00000053")
_FORGED_RESOLVER = bytes.fromhex("fd000000 00000000 00000000 00000053")
_DECOYS = 40
_DECOY_PORT = 1024  # Each attack in a run has its own source port above this, to identify it.


@dataclass(frozen=True)
class Span:
    """The time in which attackers send. It lies within one window of the longest active view."""

    start: int
    end: int

    def times(self, pace: Pace, count: int) -> np.ndarray:
        """Return the send times of `count` queries at this pace, in nanoseconds."""
        window, steps = WINDOW_SECONDS * SECOND, (np.arange(count) + 0.5) / count
        # "edges" is two bursts, at the start and end of the span, each across a window boundary.
        if pace == "edges":
            last_edge = self.end - self.end % window - window
            edges = np.where(steps < 0.5, self.start - self.start % window + window, last_edge)
            return edges + ((2 * steps % 1 - 0.5) * 4 * SECOND).astype(np.int64)
        length = 10 * SECOND if pace == "burst" else self.end - self.start
        return self.start + (length * (steps**0.5 if pace == "ramp" else steps)).astype(np.int64)


class Sender(Protocol):
    """An attack or a theft: what a simulation needs to send it, and to see if it is detected."""

    @property
    def times(self) -> np.ndarray: ...

    def exposed_keys(self) -> set[bytes]: ...

    def packets(self, server: bytes, number: int) -> Iterator[Packet]: ...


@dataclass(frozen=True)
class Cover:
    """The client, the domains and the evasion techniques that an attack uses."""

    name: str
    client: bytes
    # The choice of domain carries data too. With no domains, the names have no valid suffix.
    domains: tuple[bytes, ...]
    bound: float  # The leak bound that the model states for this attacker, in bytes a day.
    # Domains to query in mixed case, so that the client seems to use 0x20 case randomization.
    decoys: tuple[bytes, ...] = ()
    route: Route = "resolver"
    has_incident: bool = False  # Whether the domains already have an open, false incident.


@dataclass(frozen=True)
class Attack:
    """A random payload, sent in one query at each of `times`."""

    encoding: Encoding
    pace: Pace
    cover: Cover
    times: np.ndarray

    @property
    def _domain_count(self) -> int:
        return max(len(self.cover.domains), 1)

    @property
    def bytes_per_query(self) -> float:
        return (self.encoding.bits + float(np.log2(self._domain_count))) / 8

    def stopped_after(self, count: int) -> "Attack":
        """Return this attack with only its first `count` queries."""
        return replace(self, times=self.times[:count])

    def payload(self) -> list[tuple[int, int]]:
        """Return each query's symbol and domain index, which are random and so incompressible."""
        source, bits = (
            random.Random(f"{self.cover.client!r} {self.cover.domains[:1]}"),
            self.encoding.bits,
        )
        return [
            (source.getrandbits(bits), source.randrange(self._domain_count)) for _ in self.times
        ]

    @functools.cached_property
    def questions(self) -> list[Question]:
        domains = self.cover.domains or (b"",)
        if self.cover.decoys:
            domains = tuple(map(_mixed_case, domains))
        return [
            Question(prefix + domains[choice], query_type, option)
            for symbol, choice in self.payload()
            for prefix, query_type, option in [self.encoding.encode(symbol)]
        ]

    def exposed_keys(self) -> set[bytes]:
        """Return every client or domain key on which a new incident would expose the attacker."""
        if self.cover.has_incident:
            return {client_key(self.cover.client)}
        last_labels = (wire_name(labels_of(question.name)[-2:]) for question in self.questions)
        return {client_key(self.cover.client), *map(domain_key, self.cover.domains or last_labels)}

    def packets(self, server: bytes, number: int) -> Iterator[Packet]:
        """Yield the attack's packets, decoys first. `number` is the attack's index in its run."""
        client, start = self.cover.client, int(self.times[0])
        for decoy in itertools.islice(itertools.cycle(self.cover.decoys), _DECOYS):
            yield Packet(start, client, server, Question(_mixed_case(decoy)), _DECOY_PORT)
        route, port = self.cover.route, _DECOY_PORT + 1 + number
        for time, question in zip(self.times.tolist(), self.questions, strict=True):
            if route == "response bit":
                yield Packet(time, client, _OUTSIDE_SERVER, question, 53, has_response_bit=True)
            else:
                target = _OUTSIDE_SERVER if route == "direct" else server
                yield Packet(time, client, target, question, port)
            # The forged hops make the client's next query for this name look like a forwarded copy.
            if route == "forwarding loop":
                yield Packet(time, server, _FORGED_RESOLVER, question, _DECOY_PORT)
                yield Packet(time, _FORGED_RESOLVER, client, question, _DECOY_PORT)

    def own_rows(self, queries: Batch, number: int) -> Batch:
        """Return the parsed queries that carry the payload of this attack, the run's `number`th."""
        rows = queries.rows
        if self.cover.route != "response bit":
            return queries[rows["port"] == _DECOY_PORT + 1 + number]
        # The parser records the sender of a response as the server.
        addr_hi, addr_lo = np.frombuffer(self.cover.client, "<i8")
        return queries[(rows["server_hi"] == addr_hi) & (rows["server_lo"] == addr_lo)]

    def decode(self, queries: Batch) -> list[tuple[int, int]]:
        """Return the payload, as the attacker's server would recover it from these queries."""
        choices = {domain: choice for choice, domain in enumerate(self.cover.domains or (b"",))}
        cut, payload = len(next(iter(choices))), []
        for row, name in zip(queries.rows, queries.names(), strict=True):
            non_question = queries.text[row["start"] + len(name) :][
                : row["non_question_length"]
            ].tobytes()
            question = Question(name[: len(name) - cut], int(row["type"]), option_of(non_question))
            payload.append(
                (self.encoding.decode(question), choices[name[len(name) - cut :].lower()])
            )
        return payload


def _mixed_case(name: bytes) -> bytes:
    return b"".join(
        name[at : at + 1].upper() if at % 2 else name[at : at + 1] for at in range(len(name))
    )


def as_queries(attacks: Sequence[Sender], benign: Batch) -> Batch:
    """Return the attacks' packets as parsed queries, addressed to the busiest server of `benign`.

    The packets go through a temporary pcap file and the real parser.
    """
    servers, counts = np.unique(
        benign.rows[["server_hi", "server_lo"]][:10_000], return_counts=True
    )
    server = address_from_words(*servers[counts.argmax()].tolist())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "attacks.pcap")
        streams = (attack.packets(server, number) for number, attack in enumerate(attacks))
        write_capture(path, itertools.chain.from_iterable(streams))
        return Batch.join(list(Inputs([path])))


def check_payloads(attacks: Sequence[Attack], queries: Batch) -> None:
    """Raise `AssertionError` unless every attack's payload can be decoded from `queries`."""
    for number, attack in enumerate(attacks):
        if attack.decode(attack.own_rows(queries, number)) != attack.payload():
            raise AssertionError(f"{attack.encoding.name} did not decode to its payload")
