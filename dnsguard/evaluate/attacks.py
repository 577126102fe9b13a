"""An attack: a payload, an encoding, a pace and a cover, as packets that decode to the payload."""

import functools
import itertools
import random
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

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
# How the packets travel: to the site's resolver; the same, inside a loop of forged copies; or
# straight to the attacker's server, as queries or with the response bit set between two ports 53.
Route = Literal["resolver", "forwarding loop", "direct", "response bit"]
_OUTSIDE_SERVER = bytes.fromhex("20010db8 ffff0000 00000000 00000053")
_FORGED_RESOLVER = bytes.fromhex("fd000000 00000000 00000000 00000053")
_DECOYS = 40
_DECOY_PORT = 1024  # Each attack of a run has its own port above this, to tell its queries apart.


@dataclass(frozen=True)
class Span:
    """When attackers send: within one window of the longest active view."""

    start: int
    end: int

    def times(self, pace: Pace, count: int) -> np.ndarray:
        window, steps = WINDOW_SECONDS * SECOND, (np.arange(count) + 0.5) / count
        if pace == "edges":  # Half as the long window opens, half as it closes, each over an edge.
            last_edge = self.end - self.end % window - window
            edges = np.where(steps < 0.5, self.start - self.start % window + window, last_edge)
            return edges + ((2 * steps % 1 - 0.5) * 4 * SECOND).astype(np.int64)
        length = 10 * SECOND if pace == "burst" else self.end - self.start
        return self.start + (length * (steps**0.5 if pace == "ramp" else steps)).astype(np.int64)


@dataclass(frozen=True)
class Cover:
    name: str
    client: bytes
    domains: tuple[bytes, ...]  # The choice among them carries data too. None: no valid suffix.
    bound: float  # What the model states for this attacker, in bytes a day.
    decoys: tuple[bytes, ...] = ()  # Domains to ask for in mixed case, to pass for a 0x20 source.
    route: Route = "resolver"
    has_incident: bool = False  # Whether the domains already have an open, false incident.


@dataclass(frozen=True)
class Attack:
    encoding: Encoding
    pace: Pace
    cover: Cover
    times: np.ndarray

    @property
    def _choices(self) -> int:
        return max(len(self.cover.domains), 1)

    @property
    def bytes_per_query(self) -> float:
        return (self.encoding.bits + float(np.log2(self._choices))) / 8

    def stopped_after(self, count: int) -> "Attack":
        return replace(self, times=self.times[:count])

    def payload(self) -> list[tuple[int, int]]:
        """Random, so that it cannot be compressed: for each query, a symbol and a choice."""
        source, bits = (
            random.Random(f"{self.cover.client!r} {self.cover.domains[:1]}"),
            self.encoding.bits,
        )
        return [(source.getrandbits(bits), source.randrange(self._choices)) for _ in self.times]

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
        """Every key on which an incident would give him away."""
        if self.cover.has_incident:
            return {client_key(self.cover.client)}
        last_labels = (wire_name(labels_of(question.name)[-2:]) for question in self.questions)
        return {client_key(self.cover.client), *map(domain_key, self.cover.domains or last_labels)}

    def packets(self, server: bytes, number: int) -> Iterator[Packet]:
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
            if route == "forwarding loop":  # The name's next use then looks like a forwarded copy.
                yield Packet(time, server, _FORGED_RESOLVER, question, _DECOY_PORT)
                yield Packet(time, _FORGED_RESOLVER, client, question, _DECOY_PORT)

    def own_rows(self, queries: Batch, number: int) -> Batch:
        """Pick the rows that carry this attack's payload."""
        rows = queries.rows
        if self.cover.route != "response bit":
            return queries[rows["port"] == _DECOY_PORT + 1 + number]
        head, tail = np.frombuffer(self.cover.client, "<i8")  # A response's sender is its server.
        return queries[(rows["server_hi"] == head) & (rows["server_lo"] == tail)]

    def decode(self, queries: Batch) -> list[tuple[int, int]]:
        """The payload, as his server would recover it from what the sensor saw."""
        choices = {domain: choice for choice, domain in enumerate(self.cover.domains or (b"",))}
        cut, payload = len(next(iter(choices))), []
        for row, name in zip(queries.rows, queries.names(), strict=True):
            envelope = queries.text[row["start"] + len(name) :][
                : row["non_question_length"]
            ].tobytes()
            question = Question(name[: len(name) - cut], int(row["type"]), option_of(envelope))
            payload.append(
                (self.encoding.decode(question), choices[name[len(name) - cut :].lower()])
            )
        return payload


def _mixed_case(name: bytes) -> bytes:
    return b"".join(
        name[at : at + 1].upper() if at % 2 else name[at : at + 1] for at in range(len(name))
    )


def as_queries(attacks: Sequence[Attack], benign: Batch) -> Batch:
    """The attacks' packets, sent to the busiest server of `benign`, as the parser reads them."""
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
    for number, attack in enumerate(attacks):
        if attack.decode(attack.own_rows(queries, number)) != attack.payload():
            raise AssertionError(f"{attack.encoding.name} did not decode to its payload")
