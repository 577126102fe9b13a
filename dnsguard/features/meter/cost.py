"""The information meter: each query is charged -log2 P(query | what its key has seen) bits.

After any history, the probabilities of all queries and of the window's end sum to at most 1. So
at most 2^B sequences cost B bits or fewer (Kraft), and no encoding carries more than it is
charged. All state is per key, so that an attacker cannot prime it from elsewhere.
"""

import math
from typing import NamedTuple

import numpy as np

from dnsguard.features.meter.char_model import CharModels, literal_cost, prefetch_char_model
from dnsguard.features.meter.key_table import TYPE_CLASSES, KeyTable
from dnsguard.features.meter.label_tree import (
    LabelTree,
    find_root,
    prefetch_node,
    visit_child,
    visit_end,
    visit_member,
)
from dnsguard.features.meter.new_names import NewNames
from dnsguard.jit import inline
from dnsguard.jit.hashing import (
    CASE_SEED,
    NON_QUESTION_SEED,
    POOL_SEED,
    TYPE_SEED,
    HashKey,
    hash_bytes,
    mix,
)
from dnsguard.jit.primitives import byte, load_part, to_i64

# This probability is reserved for "no more queries", so a window can carry 1 byte uncharged.
END_PROBABILITY = 1 / 256
MIN_BITS = 1.0
NEW_DOMAIN_BITS = 16
_A, _AAAA, _HTTPS = 1, 28, 65
_TYPE_PRIORS = (1.0, 0.5, 0.25, 0.25)
_TYPE_PRIOR_SUM = sum(_TYPE_PRIORS)
_MAX_COUNT = 2**12
_ONES = 0x010101010101


class Meter(NamedTuple):
    hash_key: HashKey
    keys: KeyTable
    tree: LabelTree
    char_models: CharModels  # One for each slot of the key table.
    new_names: NewNames


@inline
def _boolean_probability(counts: np.ndarray, at: int, is_set: bool) -> float:
    """Return the probability of a boolean outcome, and count the outcome.

    `counts[at]` is the count of False so far, and `counts[at + 1]` is the count of True.
    """
    total = counts[at] + counts[at + 1]
    probability = (counts[at + is_set] + 0.5) / (total + 1)
    counts[at + is_set] += 1
    if total >= _MAX_COUNT:
        counts[at], counts[at + 1] = counts[at] // 2, counts[at + 1] // 2
    return float(probability)


@inline
def _char_model(meter: Meter, slot: int) -> np.void:
    """Return the character model of the key in a slot, clearing the model on first use."""
    key = meter.keys.rows[slot]
    if not key["is_char_model_ready"]:  # An evicted key may have left its counts in the slot.
        meter.char_models[slot], key["is_char_model_ready"] = meter.char_models[0], True
    return meter.char_models[slot]


@inline
def _label_start(text: np.ndarray, start: int, label: int) -> int:
    for _ in range(label):
        start += 1 + byte(text, start)
    return start


@inline
def _hash_in_pool(key: HashKey, pool: int, text: np.ndarray, at: int) -> int:
    """Return the hash of the label at `text[at]` as a member of a key's pool of seen labels.

    The label's lower-cased bytes are mixed in six at a time, big-endian.
    """
    label, lead = pool, byte(text, at)
    end = at + 1 + lead
    for start in range(at + 1, end, 6):
        size = min(end - start, 6)
        word = load_part(text, start, size)
        low = word & 0x7F * _ONES
        word |= ((low + 0x3F * _ONES ^ low + 0x25 * _ONES) & ~word) >> 2 & 0x20 * _ONES
        word = (word & 0xFF00FF00FF) << 8 | word >> 8 & 0xFF00FF00FF
        word = (word & 0xFFFF) << 32 | word & 0xFFFF0000 | word >> 32
        label, lead = mix(key, label, lead << 8 * size | word >> 48 - 8 * size), 1
    return label


@inline
def prefetch_new_name(
    meter: Meter, slot: int, text: np.ndarray, start: int, name: np.void, paths: np.ndarray
) -> None:
    """Prefetch what charging a new name needs, assuming that its leftmost label is the new one."""
    pool = name["key_hash"] ^ POOL_SEED
    for level in range(to_i64(name["depth"]) - 1):
        prefetch_node(meter.tree, paths[name["first_path"] + level])
    if name["depth"]:
        prefetch_node(meter.tree, pool)
        prefetch_node(meter.tree, _hash_in_pool(meter.hash_key, pool, text, start))
        prefetch_char_model(meter.char_models, slot)


@inline
def prefetch_domain_choice(meter: Meter, client: int, name: np.void) -> None:
    prefetch_node(meter.tree, mix(meter.hash_key, client, name["key_hash"]))


@inline
def _new_labels_bits(
    meter: Meter, slot: int, text: np.ndarray, start: int, first_new: int, depth: int
) -> float:
    """Return the bits for a name's labels from level `first_new` on, which are new to the tree.

    A label is cheap if it is in the key's pool, the set of labels seen anywhere under the key.
    Any other label is coded character by character.
    """
    bits, pool = 0.0, meter.keys.rows[slot]["hash"] ^ POOL_SEED
    at = member = 0
    # Each label's node is prefetched while the label before it is coded.
    for level in range(first_new - 1, depth):
        next_at = next_member = 0
        if level + 1 < depth:
            next_at = _label_start(text, start, depth - 2 - level)
            next_member = _hash_in_pool(meter.hash_key, pool, text, next_at)
            prefetch_node(meter.tree, next_member)
        if level >= first_new:
            probability, is_new = visit_member(meter.tree, pool, member)
            bits -= math.log2(probability)
            if is_new:
                bits += literal_cost(_char_model(meter, slot), text, at + 1, byte(text, at), level)
        at, member = next_at, next_member
    return bits


@inline
def _name_cost(
    meter: Meter, slot: int, text: np.ndarray, start: int, name: np.void, paths: np.ndarray
) -> tuple[float, float, bool]:
    """Return a name's cost, as a probability and additional bits, and whether the name is new."""
    node, depth = find_root(meter.tree, name["key_hash"]), to_i64(name["depth"])
    probability, bits, first_new = 1.0, 0.0, depth
    for level in range(depth):
        node, chance, is_new = visit_child(meter.tree, node, paths[name["first_path"] + level])
        probability *= chance
        if is_new:
            probability *= 0.25 if level else 0.75
            first_new = min(first_new, level)
        if probability < 1e-200:
            bits, probability = bits - math.log2(probability), 1.0
    chance, is_new = visit_end(meter.tree, node)
    probability *= chance
    if is_new:
        probability *= 0.75 if depth else 0.25
    if first_new < depth:  # All labels below a new one are new.
        bits += _new_labels_bits(meter, slot, text, start, first_new, depth)
    return probability, bits, is_new


@inline
def _type_cost(meter: Meter, key: np.void, query_type: int, is_repeat: bool) -> tuple[float, bool]:
    """Return a query type's probability, and whether the type is both rare and new to the key."""
    chosen = 3 - 3 * (query_type == _A) - 2 * (query_type == _AAAA) - (query_type == _HTTPS)
    counts, first = key["types"], (2 * key["last_type_class"] + is_repeat) * TYPE_CLASSES
    total = 0
    for other in range(TYPE_CLASSES):
        total += counts[first + other]
    probability = (counts[first + chosen] + _TYPE_PRIORS[chosen]) / (total + _TYPE_PRIOR_SUM)
    counts[first + chosen] += 1
    if total >= _MAX_COUNT:
        for other in range(TYPE_CLASSES):
            counts[first + other] //= 2
    key["last_type_class"] = chosen
    if chosen < TYPE_CLASSES - 1:
        return probability, False
    family = key["hash"] ^ TYPE_SEED
    chance, is_new = visit_member(meter.tree, family, mix(meter.hash_key, family, query_type))
    if is_new:  # Half of the probability goes to types below 64, as nearly all real ones are.
        chance *= 2.0**-7 if query_type < 64 else 2.0**-17
    return probability * chance, is_new


@inline
def charge_domain(
    meter: Meter,
    slot: int,
    query: np.void,
    text: np.ndarray,
    name: np.void,
    paths: np.ndarray,
    counts_case: bool,
    parts: np.void,
) -> tuple[float, bool]:
    """Return the bits that a question costs its domain, and whether it holds anything new.

    The probability of the query type and the bits for letter case are written to `parts`.
    """
    key = meter.keys.rows[slot]
    is_repeat = name["hash"] == key["last_name"]
    probability = (1 - END_PROBABILITY) * _boolean_probability(
        key["repeats"], 2 * key["last_type_class"], is_repeat
    )
    bits, is_new = 0.0, False
    if not is_repeat:
        key["last_name"] = name["hash"]
        chance, bits, is_new = _name_cost(meter, slot, text, query["start"], name, paths)
        probability *= chance
    chance, is_new_type = _type_cost(meter, key, to_i64(query["type"]), is_repeat)
    probability *= chance
    parts["type_probability"], parts["case_bits"] = chance, 0
    if counts_case:
        probability *= _boolean_probability(key["capitals"], 0, name["capitals"] > 0)
        if name["capitals"]:
            family = name["hash"] ^ CASE_SEED
            size = to_i64(query["name_length"])
            case_sensitive_hash = hash_bytes(meter.hash_key, CASE_SEED, text, query["start"], size)
            chance, is_new_case = visit_member(meter.tree, family, case_sensitive_hash)
            probability *= chance
            parts["case_bits"] = is_new_case * name["letters"] - math.log2(chance)
            if is_new_case:
                bits, is_new = bits + name["letters"], True
    return max(bits - math.log2(probability), MIN_BITS), is_new or is_new_type


@inline
def charge_domain_choice(
    meter: Meter, slot: int, query: np.void, text: np.ndarray, name: np.void
) -> tuple[float, bool]:
    """Return the bits that a client pays for choosing a domain, and whether the choice is new."""
    client = meter.keys.rows[slot]["hash"]
    chance, is_new = visit_member(meter.tree, client, mix(meter.hash_key, client, name["key_hash"]))
    bits = -math.log2(chance)
    if is_new and name["has_suffix"]:
        bits += NEW_DOMAIN_BITS
    elif is_new:  # Nobody had to register this key, so its characters can carry data.
        end, depth = query["start"] + query["name_length"], 0
        at = end - name["key_length"]
        while at < end:
            bits += 1 + literal_cost(_char_model(meter, slot), text, at + 1, byte(text, at), depth)
            at, depth = at + 1 + byte(text, at), depth + 1
    return bits, is_new


@inline
def charge_non_question(
    meter: Meter, slot: int, query: np.void, text: np.ndarray
) -> tuple[float, bool]:
    """Return a client's bits for a query's header and EDNS, and whether those bytes are new."""
    key, size = meter.keys.rows[slot], to_i64(query["non_question_length"])
    if not size and not key["has_sent_non_question"]:
        return 0.0, False
    key["has_sent_non_question"], family = True, key["hash"] ^ NON_QUESTION_SEED
    non_question_hash = hash_bytes(
        meter.hash_key, family, text, query["start"] + query["name_length"], size
    )
    chance, is_new = visit_member(meter.tree, family, non_question_hash)
    # New non-question bytes are coded as their length, in Elias gamma code, and then literally.
    return (2 * math.log2(size + 1) + 1 + 8 * size if is_new else 0.0) - math.log2(chance), is_new
