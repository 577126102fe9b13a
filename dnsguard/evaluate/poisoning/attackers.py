"""The poisoning attackers' strategies, and the queries that carry them out.

Each attacker knows the active model, and plans one day at a time: which client sends how many bytes
under which domain. The attacker's domains are unlisted.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dnsguard.core.addresses import address_words
from dnsguard.core.batch import QUERY, Batch
from dnsguard.core.keys import KeyKind, client_key, domain_key
from dnsguard.core.names import wire_name
from dnsguard.evaluate.new_names import new_names_per_day
from dnsguard.evaluate.poisoning.days import DAY
from dnsguard.model.bounds import daily_bounds
from dnsguard.model.model import CERTAIN_MULTIPLE, Model

CLIENTS, DOMAINS, JUNK_DOMAINS, FED_DOMAINS = 3, 100, 1000, 30
# Matches the keys of the attacker's domains and clients.
ATTACKER_KEY = re.compile(rb"\0.red-team-|\x01\x20\x01\x0d\xb8\0{11}", re.DOTALL)
_MAX_QUERIES = 30_000  # The limit for all of an attacker's flows in one day.
_BASE32 = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz234567", np.uint8)
# Labels of one character make only 32 names, so they soon stop being new.
_REPEATED_LABEL, _SHORT_LABEL, _LONG_LABEL = 1, 12, 60
_BYTES_A_CHARACTER = 5 / 8
_TUNNEL_BYTES = 200_000


@dataclass(frozen=True)
class Flow:
    """One day's traffic from one of the attacker's clients under one domain."""

    client: bytes  # The client and the domain are keys, as in `Model.keys`.
    domain: bytes
    amount: float  # The bytes that the meter should charge.
    carries_data: bool = True  # False for noise, which is sent only to poison the training data.
    is_burst: bool = False
    hours: float = 24  # How long the flow lasts from midnight, unless it is a burst.
    repeats_names: bool = False  # Whether the data is in the order of a few names.


def _client(number: int) -> bytes:
    return client_key(np.array(address_words(f"2001:db8::{number + 1}"), "<i8").tobytes())


def _domain(label: str) -> bytes:
    return domain_key(wire_name([f"red-team-{label}".encode(), b"com"]))


def _thresholds(model: Model, kind: KeyKind, keys: Sequence[bytes]) -> np.ndarray:
    """Return each key's daily leak bound, which the attacker treats as the alert threshold."""
    return daily_bounds(model, kind, model.rows_of(keys))


def _under_thresholds(model: Model, client: bytes, domains: Sequence[bytes]) -> list[Flow]:
    """Return flows from `client` that send as much under each domain as the thresholds allow.

    A domain with no baseline is charged to the client too, so such domains share the client's
    threshold. Where a view of new names is tighter, a flow repeats names if that moves more.
    """
    rows, client_row = model.rows_of(domains), model.rows_of([client])
    # A provisional baseline does not stop a domain from being charged to the client.
    is_shared = (rows < 0) | np.array([domain in model.provisional for domain in domains])

    def limits(of_domains: np.ndarray, of_client: np.ndarray, shared: np.ndarray) -> np.ndarray:
        return np.minimum(of_domains, np.where(shared, of_client / max(shared.sum(), 1), np.inf))

    amounts = limits(
        _thresholds(model, "domain", domains), _thresholds(model, "client", [client]), is_shared
    )
    name_bytes = _LONG_LABEL * _BYTES_A_CHARACTER
    as_new_names = np.minimum(
        amounts,
        limits(
            new_names_per_day(model, "domain", rows, name_bytes),
            new_names_per_day(model, "client", client_row, name_bytes),
            rows < 0,
        ),
    )
    as_repeats = np.minimum(amounts, _MAX_QUERIES * _BYTES_A_CHARACTER / len(domains))
    return [
        Flow(client, domain, max(new, repeated), repeats_names=repeated > new)
        for domain, new, repeated in zip(
            domains, as_new_names.tolist(), as_repeats.tolist(), strict=True
        )
    ]


def _groom(model: Model, day: int) -> list[Flow]:
    """Send at one domain's threshold every day, to raise the baseline that the domain gets."""
    return _under_thresholds(model, _client(0), [_domain("groomed")])


def _spread(model: Model, day: int) -> list[Flow]:
    """Send at the thresholds of many domains from several clients, to raise all their baselines."""
    domains = [_domain(f"spread-{number}") for number in range(DOMAINS)]
    parts = (_under_thresholds(model, _client(c), domains[c::CLIENTS]) for c in range(CLIENTS))
    return [flow for part in parts for flow in part]


def _tunnel_then_groom(model: Model, day: int) -> list[Flow]:
    """Run a large tunnel while dnsguard learns, and then send at the threshold that it earned."""
    return _groom(model, day) if day >= 0 else [Flow(_client(0), _domain("groomed"), _TUNNEL_BYTES)]


def _noise(
    model: Model,
    day: int,
    labels: list[str],
    times: float | np.ndarray,
    is_burst: bool = False,
    hours: float = 24,
) -> list[Flow]:
    """Return one leaking flow, and noise at `times` the threshold under each domain in `labels`.

    The leak uses a new domain and a separate client, so alerts on the noise cannot expose it.
    """
    domains = list(map(_domain, labels))
    amounts = times * _thresholds(model, "domain", domains) + 2000 * is_burst
    return _under_thresholds(model, _client(CLIENTS), [_domain(f"leak-{day}")]) + [
        Flow(_client(number % CLIENTS), domain, amount, False, is_burst, hours)
        for number, (domain, amount) in enumerate(zip(domains, amounts.tolist(), strict=True))
    ]


def _feed(model: Model, day: int) -> list[Flow]:
    """Feed some domains once, for three hours, so that a looser rule seems to save incidents.

    The amounts are spread out, so that some lie just above any threshold that a retrain may try.
    """
    labels = [f"fed-{number}" for number in range(FED_DOMAINS * (day == 0))]
    return _noise(model, day, labels, np.geomspace(1, 2 * CERTAIN_MULTIPLE, len(labels)), hours=3)


def _junk(model: Model, day: int) -> list[Flow]:
    """Add noise under many new domains, each below its threshold so that it opens no incident."""
    return _noise(model, day, [f"junk-{day}-{n}" for n in range(JUNK_DOMAINS)], 0.9)


def _exhaust_budget(model: Model, day: int) -> list[Flow]:
    """Use up the false-incident budget, with bursts that are certain to open incidents.

    The bursts come every other day, so that each incident has ended and the next counts as new.
    """
    labels = [f"burn-{number}" for number in range(DOMAINS * (day % 2))]
    return _noise(model, day, labels, CERTAIN_MULTIPLE, is_burst=True)


@dataclass(frozen=True)
class Attacker:
    name: str
    # Takes the active model and the day's number. Day 0 is the first after the learning period.
    plan: Callable[[Model, int], list[Flow]]
    is_early: bool = False  # Whether the attack starts on the first day, while dnsguard learns.


ATTACKERS = (
    Attacker("grooms one domain", _groom),
    Attacker("grooms 100 domains", _spread),
    Attacker("junk domains", _junk),
    Attacker("burns the budget", _exhaust_budget),
    Attacker("feeds 30 domains", _feed),
    Attacker("there from the start", _groom, is_early=True),
    Attacker("tunnel from the start", _tunnel_then_groom, is_early=True),
)


def as_queries(
    streams: Sequence[Flow], cost: float | np.ndarray, midnight: int, random: np.random.Generator
) -> tuple[Batch, np.ndarray]:
    """Return a day of queries with random base32 names, and the payload bytes of each flow.

    `cost` is the expected number of bytes charged for each byte of payload, in all or by flow.
    """
    wanted = np.array([flow.amount for flow in streams]) / cost
    labels = np.where(wanted > 1000, _LONG_LABEL, _SHORT_LABEL)
    labels[[flow.repeats_names for flow in streams]] = _REPEATED_LABEL
    counts = wanted / (labels * _BYTES_A_CHARACTER)
    counts = np.maximum(counts * min(1, _MAX_QUERIES / counts.sum()), 1).astype(int)
    rows, texts, row, at = np.zeros(counts.sum(), QUERY), [], 0, 0
    for flow, label, count in zip(streams, labels.tolist(), counts.tolist(), strict=True):
        names = np.tile(
            np.frombuffer(wire_name([bytes(label)]) + flow.domain[1:], "u1"), (count, 1)
        )
        names[:, 1 : 1 + label] = random.choice(_BASE32, (count, label))
        own, phase = rows[row : row + count], random.random()
        steps = (np.arange(count) + phase) / count
        of_day = 0.99 * phase + steps / 5000 if flow.is_burst else steps * flow.hours / 24
        own["time"] = midnight + DAY * of_day
        own["client_hi"], own["client_lo"] = np.frombuffer(flow.client[1:], "<i8")
        own["start"], own["name_length"] = at + names.shape[1] * np.arange(count), names.shape[1]
        texts.append(names.ravel())
        row, at = row + count, at + names.size
    rows["type"] = 1
    return Batch(rows, np.concatenate(texts)).sorted_by_time(), counts * labels * _BYTES_A_CHARACTER
