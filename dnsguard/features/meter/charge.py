"""What each query costs its domain and its client, and the burst that each then stands at."""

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
from dnsguard.core.keys import CLIENT, DOMAIN, KEY_KINDS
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
from dnsguard.features.qname import ParsedNames
from dnsguard.jit import Bytes, Floats, inline, kernel
from dnsguard.jit.hashing import hash_client
from dnsguard.jit.hashmap import HashMap, map_get
from dnsguard.jit.memory import aligned
from dnsguard.jit.primitives import to_i64

BURST_SECONDS = 120
_ORDINARY_ENVELOPE = 48  # Flags, EDNS, a cookie and a client subnet fit in this many bytes.
_HANDED_TO_DOMAIN = 500  # Past this burst the domain's own rule takes over from the client's.
_AHEAD, _DAY = 8, DAY_SECONDS * SECOND

# Two for each query: its domain's, then its client's.
CHARGE = np.dtype(
    [
        ("key_hash", "i8"),
        ("bytes", "f8"),
        ("burst", "f4"),  # 0 if this query added nothing to it.
        ("burst_threshold", "f4"),
        ("slot", "i4"),  # 0 if there is nothing to add to this key's window.
        ("baseline_row", "i4"),
        # The rest is only for evidence.
        ("day_bytes", "f4"),
        ("first_seconds", "u4"),
        ("aside", "f4"),  # A domain's: the chance of the type. A client's: bits for the envelope.
        ("case_bits", "f4"),
    ]
)
Charges = Annotated[np.ndarray, CHARGE]

CLOCK = np.dtype([("now", "i8"), ("started", "i8")])


class ChargeConfig(NamedTuple):
    """What the charges need of the configuration and the model."""

    resolvers: Annotated[np.ndarray, NETWORK]
    baselines: HashMap  # Their rows in the model.
    burst_thresholds: Floats  # For each kind of key with no baseline, then by baseline row.
    learning_seconds: int
    has_learned_baselines: (
        int  # Whether the baselines were learned, and are not only from verdicts.
    )
    allowances: UsageRows


@inline
def _is_resolver(site: ChargeConfig, query: np.void) -> bool:
    for index in range(len(site.resolvers)):
        if is_within(site.resolvers[index], query["server_hi"], query["server_lo"]):
            return True
    # A log may not name the server.
    return bool(query["flags"] & TO_RESOLVER or not query["server_hi"] | query["server_lo"])


@inline
def _look_up_baseline(site: ChargeConfig, key: np.void) -> None:
    row = key["baseline_row"] = map_get(site.baselines, key["hash"])
    key["burst_threshold"] = site.burst_thresholds[
        len(KEY_KINDS) + row if row >= 0 else key["kind"]
    ]


@inline
def _slot(meter: Meter, site: ChargeConfig, key_hash: int, kind: int, now: int, spared: int) -> int:
    slot = find_key(meter.keys, key_hash)
    if not slot:
        slot = add_key(meter.keys, key_hash, now, spared)
        meter.keys.rows[slot]["kind"] = kind
        _look_up_baseline(site, meter.keys.rows[slot])
    return slot


@inline
def _expect(
    meter: Meter, query: np.void, text: np.ndarray, name: np.void, paths: np.ndarray
) -> None:
    """Start to fetch what a coming query will need. For a common name, most is at hand."""
    slot = prefetch_key(meter.keys, name["key_hash"])
    prefetch_node(meter.tree, name["key_hash"])
    prefetch_node(meter.tree, name["hash"])
    if name["is_rare"]:
        client = hash_client(meter.hash_key, query["client_hi"], query["client_lo"])
        prefetch_new_key(meter.keys, name["key_hash"])
        prefetch_domain_choice(meter, client, name)
        prefetch_new_name(meter, slot, text, query["start"], name, paths)


@inline
def _familiar_before(site: ChargeConfig, clock: np.void) -> int:
    """Until a model lists them, domains known for a day, or half the time watched, are familiar."""
    age = min((clock["now"] - clock["started"]) // 2, _DAY)
    return int(min(clock["now"] - age, clock["started"] + site.learning_seconds * SECOND))


@inline
def _is_familiar(site: ChargeConfig, key: np.void, clock: np.void) -> bool:
    if site.has_learned_baselines or key["baseline_row"] >= 0:
        return bool(key["baseline_row"] >= 0)
    return bool(to_i64(key["first_seconds"]) * SECOND < _familiar_before(site, clock))


@inline
def is_redundant_forward(query: np.void, domain_charge: np.void) -> bool:
    """Whether a row only repeats a client's query, so that its bytes count but the row does not."""
    return bool(query["content"] == FORWARDED and not domain_charge["burst"])


@inline
def _add_to_burst(burst: np.void, time: int, new_bits: float) -> float:
    """Let a burst decay to `time`, add the bits, and return its size in bytes."""
    decay = math.exp(-abs(burst["burst_time"] - time) / (BURST_SECONDS * SECOND))
    burst["burst"], burst["burst_time"] = burst["burst"] * decay + new_bits / 8, time
    return float(burst["burst"])


@inline
def _post(
    charge: np.void,
    meter: Meter,
    slot: int,
    now: int,
    time: int,
    midnight: int,
    bits: float,
    new_bits: float,
) -> None:
    """Fill in a key's charge. `time` is earlier than `now` only for a late query."""
    key = meter.keys.rows[slot]
    key["day_bytes"], key["last_time"] = bytes_today(key, midnight) + bits / 8, now
    charge["key_hash"], charge["slot"], charge["bytes"] = key["hash"], slot, bits / 8
    charge["baseline_row"], charge["burst_threshold"] = key["baseline_row"], key["burst_threshold"]
    charge["day_bytes"], charge["first_seconds"] = key["day_bytes"], key["first_seconds"]
    charge["burst"] = 0
    if new_bits and time >= key["burst_time"]:
        charge["burst"] = _add_to_burst(key, time, new_bits)
    elif new_bits:  # The key has newer traffic, whose burst must not be mixed with the backlog's.
        late = meter.keys.late_bursts[slot]
        if late["hash"] != key["hash"]:
            late["hash"], late["burst"] = key["hash"], 0
        charge["burst"] = _add_to_burst(late, time, new_bits)


@kernel
def _charge(
    rows: Queries,
    text: Bytes,
    names: ParsedNames,
    choices: Matches,
    meter: Meter,
    site: ChargeConfig,
    clocks: Annotated[np.ndarray, CLOCK],
    charges: Charges,
) -> int:
    clock, keys = clocks[0], meter.keys
    is_flooded = keys.counters[EVICTIONS] > 0
    midnight = clock["now"] - clock["now"] % _DAY
    for index in range(len(rows)):
        coming = min(index + _AHEAD, len(rows) - 1)
        _expect(meter, rows[coming], text, names.rows[coming], names.paths)
        soon = names.rows[min(index + _AHEAD // 2, len(rows) - 1)]
        if is_flooded and soon["is_rare"]:
            prefetch_char_model(meter.char_models, prefetch_eviction(keys, soon["key_hash"]))
        query, name = rows[index], names.rows[index]
        to_domain, to_client = charges[2 * index + DOMAIN], charges[2 * index + CLIENT]
        client_hash = hash_client(meter.hash_key, query["client_hi"], query["client_lo"])
        to_domain["slot"], to_client["slot"], to_client["key_hash"] = 0, 0, client_hash
        to_domain["key_hash"] = name["key_hash"] if query["content"] == ANSWER else 0
        # A resolver passes no response on, so one that is sent to it cannot leave the site.
        is_harmless = query["flags"] & CLAIMS_RESPONSE and _is_resolver(site, query)
        if query["content"] == ANSWER or is_harmless:
            continue
        now = clock["now"] = max(clock["now"], query["time"])
        time = query["time"] if query["flags"] & LATE else now
        if not clock["started"]:
            clock["started"] = now
        if now >= midnight + _DAY:
            midnight = now - now % _DAY
        client_slot = _slot(meter, site, client_hash, CLIENT, now, 0)
        client = keys.rows[client_slot]

        client_bits = 8.0 * query["unread_bytes"]
        new_bits = client_bits if query["content"] == GARBAGE else 0.0
        is_direct, envelope_bits, case_bits = not _is_resolver(site, query), 0.0, 0.0
        if query["content"] == QUESTION or query["content"] == FORWARDED:
            observe_case(client, name)
            envelope_bits, is_new_envelope = charge_non_question(meter, client_slot, query, text)
            if is_new_envelope:
                new_bits += 8 * max(query["non_question_length"] - _ORDINARY_ENVELOPE, 0)
            if is_direct:  # A cookie ends at the server, so it can leak only if that is outside.
                envelope_bits += 8 * query["cookie_bytes"]
            # A forwarded copy is metered too, as its number and order could carry data. It
            # repeats the original, so it usually costs a bit or two.
            slot = _slot(meter, site, name["key_hash"], DOMAIN, now, client_slot)
            key, is_random = keys.rows[slot], randomises_case(client)
            bits, is_new = charge_domain(
                meter, slot, query, text, name, names.paths, not is_random, to_domain
            )
            unknown_bits = 8.0 * query["unknown_bytes"]  # They may be new even in a repeat.
            bits += unknown_bits
            new_name_bits = bits if is_new else unknown_bits
            is_free = False
            if len(choices) and choices[index] >= 0:
                is_free = consume_allowance(site.allowances[choices[index]], time, bits / 8)
            _post(
                to_domain,
                meter,
                slot,
                now,
                time,
                midnight,
                bits * (not is_free),
                new_name_bits * (not is_free),
            )

            # Uncharged case would be a free channel for whoever poses as such a source.
            case_bits += is_random * name["letters"]
            is_strange = not name["has_suffix"] or not _is_familiar(site, key, clock)
            if query["content"] == QUESTION and (is_direct or (is_strange and not is_free)):
                choice, is_new_key = charge_domain_choice(meter, client_slot, query, text, name)
                client_bits += bits + choice
                domain_burst = max(key["burst"], to_domain["burst"])
                if not name["has_suffix"] and domain_burst < _HANDED_TO_DOMAIN:
                    new_bits += new_name_bits + is_new_key * choice
        client_bits += envelope_bits + case_bits
        to_client["aside"], to_client["case_bits"] = envelope_bits, case_bits
        # Even a client that costs nothing gets a window now and then, so that history knows it.
        if client_bits or client["last_time"] < now - HOUR_SECONDS * SECOND:
            _post(to_client, meter, client_slot, now, time, midnight, client_bits, new_bits)
    return 0


@kernel
def look_up_baselines(meter: Meter, site: ChargeConfig) -> int:
    """For the keys already in the table, when the model has changed."""
    for slot in range(1, int(meter.keys.counters[USED_SLOTS]) + 1):
        _look_up_baseline(site, meter.keys.rows[slot])
    return 0


def charge(
    batch: Batch,
    names: ParsedNames,
    choices: np.ndarray,
    meter: Meter,
    site: ChargeConfig,
    clock: np.ndarray,
) -> np.ndarray:
    charges = aligned(2 * len(batch), CHARGE, np.empty)
    _charge(batch.rows, batch.text, names, choices, meter, site, clock, charges)
    return charges
