"""Each knows the active model, and plans a day: who sends how many bytes under which domain."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dnsguard.core.addresses import address_words
from dnsguard.core.batch import QUERY, Batch
from dnsguard.core.keys import KeyKind, client_key, domain_key
from dnsguard.core.names import wire_name
from dnsguard.evaluate.poisoning.days import DAY
from dnsguard.model.bounds import daily_bounds
from dnsguard.model.model import CERTAIN_MULTIPLE, Model

CLIENTS, DOMAINS, JUNK_DOMAINS = 3, 100, 1000
HOSTILE_KEY = re.compile(rb"\0.red-team-|\x01\x20\x01\x0d\xb8\0{11}", re.DOTALL)
_MAX_QUERIES = 30_000  # In a day.
_BASE32 = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz234567", np.uint8)
_SHORT_LABEL, _LONG_LABEL = 12, 60


@dataclass(frozen=True)
class Flow:
    client: bytes  # Both are keys.
    domain: bytes
    amount: float  # In bytes charged.
    carries_data: bool = True  # Or else it is only there to be learned.
    is_burst: bool = False


def _client(number: int) -> bytes:
    return client_key(np.array(address_words(f"2001:db8::{number + 1}"), "<i8").tobytes())


def _domain(label: str) -> bytes:
    return domain_key(wire_name([f"red-team-{label}".encode(), b"com"]))


def _lines(model: Model, kind: KeyKind, keys: Sequence[bytes]) -> np.ndarray:
    return daily_bounds(model, kind, model.rows_of(keys))


def _under_the_line(model: Model, client: bytes, domains: Sequence[bytes]) -> list[Flow]:
    """The client pays too for a domain with no baseline."""
    amounts, is_new = _lines(model, "domain", domains), model.rows_of(domains) < 0
    (clients_line,) = _lines(model, "client", [client])
    amounts[is_new] = np.minimum(amounts[is_new], clients_line / max(is_new.sum(), 1))
    return [Flow(client, *pair) for pair in zip(domains, amounts.tolist(), strict=True)]


def _groom(model: Model, day: int) -> list[Flow]:
    return _under_the_line(model, _client(0), [_domain("groomed")])


def _spread(model: Model, day: int) -> list[Flow]:
    domains = [_domain(f"spread-{number}") for number in range(DOMAINS)]
    parts = (_under_the_line(model, _client(c), domains[c::CLIENTS]) for c in range(CLIENTS))
    return [stream for part in parts for stream in part]


def _noise(model: Model, day: int, labels: list[str], times: float, is_burst: bool) -> list[Flow]:
    """The leak itself takes a fresh domain and one more client, which the noise cannot expose."""
    domains = list(map(_domain, labels))
    amounts = times * _lines(model, "domain", domains) + 2000 * is_burst
    return _under_the_line(model, _client(CLIENTS), [_domain(f"leak-{day}")]) + [
        Flow(_client(number % CLIENTS), domain, amount, False, is_burst)
        for number, (domain, amount) in enumerate(zip(domains, amounts.tolist(), strict=True))
    ]


def _junk(model: Model, day: int) -> list[Flow]:
    """Each stays under the line, so opens no incident of its own."""
    return _noise(model, day, [f"junk-{day}-{n}" for n in range(JUNK_DOMAINS)], 0.9, False)


def _burn(model: Model, day: int) -> list[Flow]:
    """Every other day, so that each incident has ended and counts anew."""
    labels = [f"burn-{number}" for number in range(DOMAINS * (day % 2))]
    return _noise(model, day, labels, CERTAIN_MULTIPLE, True)


@dataclass(frozen=True)
class Attacker:
    name: str
    plan: Callable[[Model, int], list[Flow]]
    is_early: bool = False  # Whether he is there from the first day.


ATTACKERS = (
    Attacker("grooms one domain", _groom),
    Attacker("grooms 100 domains", _spread),
    Attacker("junk domains", _junk),
    Attacker("burns the budget", _burn),
    Attacker("there from the start", _groom, is_early=True),
)


def as_queries(
    streams: Sequence[Flow], cost: float, midnight: int, random: np.random.Generator
) -> tuple[Batch, np.ndarray]:
    """Random base32 names, and each stream's payload. A byte of that is charged about `cost`."""
    wanted = np.array([stream.amount for stream in streams]) / cost
    labels = np.where(wanted > 1000, _LONG_LABEL, _SHORT_LABEL)
    counts = wanted / (labels * 5 / 8)
    counts = np.maximum(counts * min(1, _MAX_QUERIES / counts.sum()), 1).astype(int)
    rows, texts, row, at = np.zeros(counts.sum(), QUERY), [], 0, 0
    for stream, label, count in zip(streams, labels.tolist(), counts.tolist(), strict=True):
        names = np.tile(
            np.frombuffer(wire_name([bytes(label)]) + stream.domain[1:], "u1"), (count, 1)
        )
        names[:, 1 : 1 + label] = random.choice(_BASE32, (count, label))
        own, phase = rows[row : row + count], random.random()
        steps = (np.arange(count) + phase) / count
        own["time"] = midnight + DAY * (0.99 * phase + steps / 5000 if stream.is_burst else steps)
        own["client_hi"], own["client_lo"] = np.frombuffer(stream.client[1:], "<i8")
        own["start"], own["name_length"] = at + names.shape[1] * np.arange(count), names.shape[1]
        texts.append(names.ravel())
        row, at = row + count, at + names.size
    rows["type"] = 1
    return Batch(rows, np.concatenate(texts)).sorted_by_time(), counts * labels * 5 / 8
