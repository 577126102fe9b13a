"""Charges each query to its domain and its client, and updates their bursts.

A key's burst is the bytes charged for new content, decaying with the time constant BURST_SECONDS.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.core.addresses import NETWORK, is_within
from dnsguard.core.batch import (
    ANSWER,
    CLAIMS_RESPONSE,
    FORWARDED,
    GARBAGE,
    LATE,
    QUESTION,
    TO_RESOLVER,
    Batch,
    Queries,
)
from dnsguard.core.keys import CLIENT, DOMAIN
from dnsguard.core.tiers import UNLISTED
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS, SECOND
from dnsguard.features.allowances import Matches, UsageRows, consume_allowance
from dnsguard.features.meter.case_0x20 import observe_case, randomises_case
from dnsguard.features.meter.char_model import prefetch_char_model
from dnsguard.features.meter.cost import (
    Meter,
    charge_domain,
    charge_domain_choice,
    charge_non_question,
    prefetch_domain_choice,
    prefetch_new_name,
)
from dnsguard.features.meter.key_table import (
    EVICTIONS,
    USED_SLOTS,
    add_key,
    bytes_today,
    find_key,
    prefetch_eviction,
    prefetch_key,
    prefetch_new_key,
)
from dnsguard.features.meter.label_tree import prefetch_node
from dnsguard.features.meter.new_names import add_new_name
from dnsguard.features.qname import ParsedNames
from dnsguard.jit import Bytes, Floats, inline, kernel
from dnsguard.jit.hashing import hash_client
from dnsguard.jit.hashmap import HashMap, map_get
from dnsguard.jit.memory import aligned
from dnsguard.jit.primitives import to_i64
from dnsguard.model.thresholds import threshold_of

BURST_SECONDS = 120
_ORDINARY_NON_QUESTION_BYTES = 48  # Flags, EDNS, a cookie and a client subnet fit in this many.
# Once a domain's burst has this many bytes, its queries stop adding to the client's burst, and the
# domain's own rule takes over.
_DOMAIN_TAKEOVER_BURST = 500
_TKEY = 249
_PREFETCH_DISTANCE, _DAY = 8, DAY_SECONDS * SECOND

# Each query has two charges: its domain's, then its client's.
CHARGE = np.dtype(
    [
        ("key_hash", "i8"),
        ("bytes", "f8"),
        ("burst", "f4"),  # The key's burst after the query, or 0 if the query added nothing to it.
        ("burst_threshold", "f4"),
        ("new_bytes", "f4"),  # The key's `new_bytes` after the query, or 0 as for the burst.
        ("slot", "i4"),  # The key's slot, or 0 if there is nothing to add to the key's window.
        ("baseline_row", "i4"),
        # The remaining fields are used only for evidence.
        ("day_bytes", "f4"),
        ("first_seconds", "u4"),
        ("case_bits", "f4"),
        ("type_probability", "f4"),  # Only a domain's charge has this.
        ("non_question_bits", "f4"),  # Only a client's charge has this.
    ],
    align=True,
)
Charges = Annotated[np.ndarray, CHARGE]

CLOCK = np.dtype([("now", "i8"), ("started", "i8")])


class ChargeConfig(NamedTuple):
    """The parts of the configuration and the model that charging needs."""

    resolvers: Annotated[np.ndarray, NETWORK]
    baselines: HashMap  # Maps the hash of a key to its row in the model.
    burst_thresholds: Floats
    # By baseline row, whether the key earned its baseline only by age, after the learning period.
    is_provisional: Bytes
    learning_seconds: int
    has_learned_baselines: int  # 0 if the model has no baselines except those from verdicts.
    allowances: UsageRows


class _Moment(NamedTuple):
    """The times that apply when one query is charged."""

    now: int  # The meter's clock, which never goes back.
    time: int  # The time of the query's window, which is earlier than `now` only in a backlog.
    midnight: int  # The start of the day that holds `now`.
    meter_started: int


class _Cost(NamedTuple):
    bits: float
    new_bits: float  # The part of the bits that is for something new, and so adds to the burst.


@inline
def _is_resolver(config: ChargeConfig, query: np.void) -> bool:
    """Return whether a query was sent to one of the site's resolvers."""
    for index in range(len(config.resolvers)):
        if is_within(config.resolvers[index], query["server_hi"], query["server_lo"]):
            return True
    # A log may not name the server, which is then taken to be a resolver.
    return bool(query["flags"] & TO_RESOLVER or not query["server_hi"] | query["server_lo"])


@inline
def _is_uncharged(config: ChargeConfig, query: np.void, name: np.void) -> bool:
    """Return whether a row is free, because it is a response or ends at one of the resolvers.

    A resolver passes on no message that has the response bit set, and no name in a local zone.
    A TKEY exchange is with the resolver itself, but a name that has an owner is charged even so.
    """
    if query["content"] == ANSWER:
        return True
    is_question = query["content"] == QUESTION or query["content"] == FORWARDED
    is_local = name["is_local"] or (query["type"] == _TKEY and not name["has_suffix"])
    ends_there = query["flags"] & CLAIMS_RESPONSE != 0 or (is_question and is_local)
    return bool(ends_there and _is_resolver(config, query))


@inline
def _look_up_baseline(config: ChargeConfig, key: np.void) -> None:
    """Set a key's baseline row and burst threshold from the model."""
    row = key["baseline_row"] = map_get(config.baselines, key["hash"])
    key["burst_threshold"] = threshold_of(config.burst_thresholds, key["kind"], row)


@inline
def _slot_of(
    meter: Meter, config: ChargeConfig, key_hash: int, kind: int, now: int, spared: int
) -> int:
    """Return a key's slot, adding the key if it is new. The slot `spared` is never evicted."""
    slot = find_key(meter.keys, key_hash)
    if not slot:
        slot = add_key(meter.keys, key_hash, now, spared)
        meter.keys.rows[slot]["kind"] = kind
        _look_up_baseline(config, meter.keys.rows[slot])
    return slot


@inline
def _prefetch_ahead(
    meter: Meter,
    rows: np.ndarray,
    text: np.ndarray,
    names: ParsedNames,
    index: int,
    is_evicting: bool,
) -> None:
    """Start to fetch from memory what the queries a few rows after `index` will need."""
    upcoming = min(index + _PREFETCH_DISTANCE, len(rows) - 1)
    query, name = rows[upcoming], names.rows[upcoming]
    slot = prefetch_key(meter.keys, name["key_hash"])
    prefetch_node(meter.tree, name["key_hash"])
    prefetch_node(meter.tree, name["hash"])
    if name["is_rare"]:
        client = hash_client(meter.hash_key, query["client_hi"], query["client_lo"])
        prefetch_new_key(meter.keys, name["key_hash"])
        prefetch_domain_choice(meter, client, name)
        prefetch_new_name(meter, slot, text, query["start"], name, names.paths)
    sooner = names.rows[min(index + _PREFETCH_DISTANCE // 2, len(rows) - 1)]
    if is_evicting and sooner["is_rare"]:
        prefetch_char_model(meter.char_models, prefetch_eviction(meter.keys, sooner["key_hash"]))


@inline
def _advance_clock(clock: np.void, query: np.void, midnight: int) -> _Moment:
    """Advance the meter's clock to a query's time, and return the times for charging the query.

    `midnight` is the start of the last known day, which usually saves a division.
    """
    now = clock["now"] = max(clock["now"], query["time"])
    if not clock["started"]:
        clock["started"] = now
    if now >= midnight + _DAY:
        midnight = now - now % _DAY
    return _Moment(now, query["time"] if query["flags"] & LATE else now, midnight, clock["started"])


@inline
def _is_known_domain(config: ChargeConfig, key: np.void, moment: _Moment) -> bool:
    """Return whether a domain is known, which normally means that it has a baseline.

    Until baselines are learned, a domain is also known if it was first seen in the learning period,
    and either at least a day ago or in the first half of the time that the meter has run.
    """
    if key["baseline_row"] >= 0:
        return not config.is_provisional[key["baseline_row"]]
    if config.has_learned_baselines:
        return False
    age = min((moment.now - moment.meter_started) // 2, _DAY)
    limit = min(moment.now - age, moment.meter_started + config.learning_seconds * SECOND)
    return bool(to_i64(key["first_seconds"]) * SECOND < limit)


@inline
def is_redundant_forward(query: np.void, domain_charge: np.void) -> bool:
    """Return whether a row is a resolver's forwarded copy of a query, with nothing new in it.

    Such a row adds its bytes to the domain's window, but does not count as a query.
    """
    return bool(query["content"] == FORWARDED and not domain_charge["burst"])


@inline
def _add_to_burst(burst: np.void, time: int, new_bits: float) -> float:
    """Let a burst decay to `time`, add the bits, and return its size in bytes."""
    decay = math.exp(-abs(burst["burst_time"] - time) / (BURST_SECONDS * SECOND))
    burst["burst"], burst["burst_time"] = burst["burst"] * decay + new_bits / 8, time
    return float(burst["burst"])


@inline
def _record_charge(charge: np.void, meter: Meter, slot: int, moment: _Moment, cost: _Cost) -> None:
    """Add a cost to the day's total and the burst of the key in a slot, and fill in its charge."""
    key, amount = meter.keys.rows[slot], cost.bits / 8
    key["day_bytes"], key["last_time"] = bytes_today(key, moment.midnight) + amount, moment.now
    charge["key_hash"], charge["slot"], charge["bytes"] = key["hash"], slot, amount
    charge["baseline_row"], charge["burst_threshold"] = key["baseline_row"], key["burst_threshold"]
    charge["day_bytes"], charge["first_seconds"] = key["day_bytes"], key["first_seconds"]
    charge["burst"] = charge["new_bytes"] = 0
    if cost.new_bits and moment.time >= key["burst_time"]:
        charge["burst"] = _add_to_burst(key, moment.time, cost.new_bits)
    elif cost.new_bits:  # A backlog's burst is kept apart from that of the key's newer traffic.
        late = meter.keys.late_bursts[slot]
        if late["hash"] != key["hash"]:
            late["hash"], late["burst"] = key["hash"], 0
        charge["burst"] = _add_to_burst(late, moment.time, cost.new_bits)


@inline
def _non_question_cost(
    meter: Meter, client_slot: int, query: np.void, text: np.ndarray, is_direct: bool
) -> _Cost:
    """Return what a query's header and EDNS cost its client.

    `is_direct` means that the query bypasses the site's resolvers.
    """
    if query["type"] == _TKEY and not is_direct:  # The key material ends at the resolver.
        return _Cost(0.0, 0.0)
    bits, is_new = charge_non_question(meter, client_slot, query, text)
    if is_direct:  # A cookie ends at the server, so it leaks only to an outside server.
        bits += 8 * query["cookie_bytes"]
    unusual_bytes = max(query["non_question_length"] - _ORDINARY_NON_QUESTION_BYTES, 0)
    return _Cost(bits, 8.0 * unusual_bytes if is_new else 0.0)


@inline
def _question_cost(
    meter: Meter,
    slot: int,
    query: np.void,
    text: np.ndarray,
    name: np.void,
    paths: np.ndarray,
    counts_case: bool,
    to_domain: np.void,
) -> _Cost:
    """Return what a question costs the domain whose key is in `slot`."""
    bits, is_new = charge_domain(meter, slot, query, text, name, paths, counts_case, to_domain)
    # Bytes that the log did not show may be new even when the rest of the name is a repeat.
    unknown_bits = 8.0 * query["unknown_bytes"]
    return _Cost(bits + unknown_bits, bits + unknown_bits if is_new else unknown_bits)


@inline
def _clients_share(
    meter: Meter,
    client_slot: int,
    query: np.void,
    text: np.ndarray,
    name: np.void,
    question: _Cost,
    domain_burst: float,
) -> _Cost:
    """Return what a question costs a client that could be spreading a leak over many domains."""
    choice_bits, is_new_key = charge_domain_choice(meter, client_slot, query, text, name)
    adds_to_burst = not name["has_suffix"] and domain_burst < _DOMAIN_TAKEOVER_BURST
    new_bits = question.new_bits + is_new_key * choice_bits if adds_to_burst else 0.0
    return _Cost(question.bits + choice_bits, new_bits)


@inline
def _charge_question(
    meter: Meter,
    config: ChargeConfig,
    query: np.void,
    text: np.ndarray,
    name: np.void,
    paths: np.ndarray,
    allowance: int,
    client_slot: int,
    moment: _Moment,
    to_domain: np.void,
    to_client: np.void,
) -> _Cost:
    """Charge a question to its domain, and return what the whole message costs its client.

    A resolver's forwarded copies are metered too, as their number and order could carry data. A
    copy repeats the original query, so it usually costs a bit or two.
    """
    client, is_direct = meter.keys.rows[client_slot], not _is_resolver(config, query)
    observe_case(client, name)
    non_question = _non_question_cost(meter, client_slot, query, text, is_direct)

    slot = _slot_of(meter, config, name["key_hash"], DOMAIN, moment.now, client_slot)
    domain, is_random = meter.keys.rows[slot], randomises_case(client)
    question = _question_cost(meter, slot, query, text, name, paths, not is_random, to_domain)
    is_allowed = allowance >= 0 and consume_allowance(
        config.allowances[allowance], moment.time, question.bits / 8
    )
    _record_charge(to_domain, meter, slot, moment, _Cost(0.0, 0.0) if is_allowed else question)
    if domain["baseline_row"] < 0:
        row = to_domain["baseline_row"] = -1 - to_i64(name["tier"])
        to_domain["burst_threshold"] = threshold_of(config.burst_thresholds, DOMAIN, row)

    share = _Cost(0.0, 0.0)
    is_unknown = not name["has_suffix"] or not _is_known_domain(config, domain, moment)
    if query["content"] == QUESTION and (is_direct or (is_unknown and not is_allowed)):
        burst = max(domain["burst"], to_domain["burst"])
        share = _clients_share(meter, client_slot, query, text, name, question, burst)
    # The client pays for random case, which would otherwise be a free channel.
    case_bits = float(is_random * name["letters"])
    to_client["non_question_bits"], to_client["case_bits"] = non_question.bits, case_bits
    bits = 8.0 * query["unread_bytes"] + share.bits + (non_question.bits + case_bits)
    return _Cost(bits, non_question.new_bits + share.new_bits)


@inline
def _count_new_name(
    meter: Meter, query: np.void, name: np.void, moment: _Moment, client: int, to_domain: np.void
) -> float:
    """Fill in the `new_bytes` of a new name's domain, and return that of its client."""
    is_new_unlisted = to_domain["baseline_row"] == -1 - UNLISTED
    is_late, amount = query["flags"] & LATE != 0, to_domain["bytes"]
    to_domain["new_bytes"], of_client = add_new_name(
        meter.new_names, name["key_hash"], client, moment.time, is_late, amount, is_new_unlisted
    )
    return of_client


@inline
def _unparsed_cost(query: np.void, to_client: np.void) -> _Cost:
    """Return what a client is charged for bytes that could not be parsed as a question."""
    to_client["non_question_bits"] = to_client["case_bits"] = 0
    bits = 8.0 * query["unread_bytes"]
    return _Cost(bits, bits if query["content"] == GARBAGE else 0.0)


@kernel
def _charge(
    rows: Queries,
    text: Bytes,
    names: ParsedNames,
    matches: Matches,
    meter: Meter,
    config: ChargeConfig,
    clocks: Annotated[np.ndarray, CLOCK],
    charges: Charges,
) -> int:
    """Meter each row, and fill two entries of `charges` for it: its domain's and its client's.

    An entry whose slot is 0 adds nothing to any window. The result is always 0.
    """
    clock, is_evicting = clocks[0], meter.keys.counters[EVICTIONS] > 0
    midnight = clock["now"] - clock["now"] % _DAY
    for index in range(len(rows)):
        _prefetch_ahead(meter, rows, text, names, index, is_evicting)
        query, name = rows[index], names.rows[index]
        to_domain, to_client = charges[2 * index + DOMAIN], charges[2 * index + CLIENT]
        client_hash = hash_client(meter.hash_key, query["client_hi"], query["client_lo"])
        to_domain["slot"], to_client["slot"], to_client["key_hash"] = 0, 0, client_hash
        to_domain["key_hash"] = name["key_hash"] if query["content"] == ANSWER else 0
        if _is_uncharged(config, query, name):
            continue
        moment = _advance_clock(clock, query, midnight)
        midnight = moment.midnight
        slot = _slot_of(meter, config, client_hash, CLIENT, moment.now, 0)
        new_bytes = 0.0
        if query["content"] == QUESTION or query["content"] == FORWARDED:
            allowance = matches[index] if len(matches) else -1
            cost = _charge_question(
                meter,
                config,
                query,
                text,
                name,
                names.paths,
                allowance,
                slot,
                moment,
                to_domain,
                to_client,
            )
            if query["content"] == QUESTION and to_domain["burst"]:
                new_bytes = _count_new_name(meter, query, name, moment, client_hash, to_domain)
        else:
            cost = _unparsed_cost(query, to_client)
        # Even a client that costs nothing gets a window now and then, so that history knows it.
        is_due = meter.keys.rows[slot]["last_time"] < moment.now - HOUR_SECONDS * SECOND
        if cost.bits or new_bytes or is_due:
            _record_charge(to_client, meter, slot, moment, cost)
            to_client["new_bytes"] = new_bytes
    return 0


@kernel
def look_up_baselines(meter: Meter, config: ChargeConfig) -> int:
    """Point the keys that are already in the table at their baselines in a new model."""
    for slot in range(1, int(meter.keys.counters[USED_SLOTS]) + 1):
        _look_up_baseline(config, meter.keys.rows[slot])
    return 0


def charge(
    batch: Batch,
    names: ParsedNames,
    matches: np.ndarray,
    meter: Meter,
    config: ChargeConfig,
    clock: np.ndarray,
) -> np.ndarray:
    """Charge a batch, and return two charges for each row: the domain's, then the client's.

    `matches` holds the allowance of each row, or is empty if there are no allowances.
    """
    charges = aligned(2 * len(batch), CHARGE, np.empty)
    _charge(batch.rows, batch.text, names, matches, meter, config, clock, charges)
    return charges
