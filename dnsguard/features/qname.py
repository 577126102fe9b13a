"""Parses each query's name into its domain key, its hashes and the paper's three features.

The features are length, entropy and special characters. No charge depends on the order in which
names are parsed, so parsing can run ahead in its own thread.

A tier is a domain's class of popularity: unlisted, top million, top 10,000 or reverse zone.
"""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.core.batch import QUERY, Batch, Queries
from dnsguard.core.keys import CLIENT
from dnsguard.core.names import name_from_text
from dnsguard.core.suffix_rules import PRIVATE_SUFFIXES
from dnsguard.core.tiers import REVERSE, TOP_MILLION, UNLISTED
from dnsguard.features.popularity import Popularity, listed_tier, load_popularity
from dnsguard.features.public_suffix import (
    HAS_LONGER,
    HAS_WILDCARD,
    IS_EXCEPTION,
    IS_IPV4_REVERSE,
    IS_IPV6_REVERSE,
    IS_SUFFIX,
    REVERSE_ZONES,
    Suffixes,
    suffix_slot,
    suffix_table,
)
from dnsguard.features.zones import local_zone_names
from dnsguard.jit import Bytes, Ints, inline, kernel
from dnsguard.jit.hashing import NAME_SEED, HashKey, hash_bytes, hash_client, quick_hash
from dnsguard.jit.hashmap import HashMap, map_get
from dnsguard.jit.memory import aligned
from dnsguard.jit.primitives import BLOCK, byte, copy_padded, lower_case, prefetch, store, to_i64

NAME = np.dtype(
    [
        ("key_hash", "i8"),
        ("hash", "i8"),  # The hash of the whole lower-cased name.
        ("case_sensitive_hash", "i8"),
        ("entropy", "f8"),
        # The index in `paths` at which the hashes of the suffixes longer than the key start.
        ("first_path", "i4"),
        ("depth", "u1"),  # The number of labels below the key.
        ("key_length", "u1"),
        ("special", "u1"),  # The number of characters other than letters, digits and dots.
        ("letters", "u1"),
        ("capitals", "u1"),
        ("key_letters", "u1"),  # The key's letters are counted only if the name has capitals.
        ("key_capitals", "u1"),
        ("has_suffix", "?"),  # Whether the name ends in a listed public suffix or reverse zone.
        ("tier", "u1"),  # The tier of the name's domain.
        ("is_local", "?"),  # Whether the name is in a zone that the site's resolvers answer for.
        # Whether the name missed the cache. That depends on earlier queries, so this field is only
        # a hint for prefetching.
        ("is_rare", "?"),
    ],
    align=True,
)
NameRows = Annotated[np.ndarray, NAME]

LOWER = np.frombuffer(bytes(range(256)).lower(), np.uint8)
_DOT, _ZERO = b".0"
_IPV4_KEY_LABELS, _IPV6_KEY_LABELS = 3, 12  # Reverse lookups are keyed by /24 and by /48.

# Each byte's entry packs three 8-bit counts (special, letter, capital), so one addition sums all.
_CLASSES = np.array(
    [
        (not c.isalnum() and c != b".") | c.isalpha() << 8 | c.isupper() << 16
        for c in (bytes([value]) for value in range(256))
    ]
)
# The entropy of n symbols is (n log n - sum of c log c) / n, where c is each symbol's count.
# Fixed point keeps the sum exact.
_FIXED_POINT = 2**40
_C_LOG_C = np.array([round(c * math.log2(max(c, 1)) * _FIXED_POINT) for c in range(257)])
_C_LOG_C_STEP = np.diff(_C_LOG_C)


class ParsedNames(NamedTuple):
    """A row for each query's name, and the hashes of each name's suffixes below its domain key."""

    rows: NameRows
    paths: Ints


class _Site(NamedTuple):
    """What the configuration says of names."""

    popularity: Popularity
    zones: HashMap  # Maps the hash of a zone's name to its kind.
    may_be_zone: Bytes  # By a hash's low bits. Most names need no look-up in `zones`.


_LOCAL_ZONE, _PRIVATE_SUFFIX, _REVERSE_ZONE = 1, 2, 4
_ZONE_FILTER_SIZE = 2**14


class _NameCache(NamedTuple):
    """Recently parsed names by case-sensitive hash. Nine queries in ten repeat a recent name."""

    names: NameRows
    paths: Ints


_CACHE_SIZE, _CACHE_DEPTH, _PREFETCH_DISTANCE = 2**16, 4, 16
_NAME_PREFETCH_BYTES = NAME.itemsize + 64  # A row may start late in a cache line.


class _Scratch(NamedTuple):
    lowered: Bytes
    counts: Bytes
    starts: Bytes  # The offset of each label, followed by the name's length.

    @staticmethod
    def empty() -> "_Scratch":
        return _Scratch(*(np.zeros(size, np.uint8) for size in (272, 256, 136)))


@inline
def _split(text: np.ndarray, start: int, length: int, starts: np.ndarray) -> int:
    """Write the offset of each label of a name to `starts`, and return the number of labels."""
    labels = at = 0
    while at < length:
        store(starts, labels, 1, at)
        labels, at = labels + 1, at + 1 + byte(text, start + at)
    store(starts, labels, 1, length)
    return labels


@inline
def _hash_label(key: HashKey, parent: int, scratch: _Scratch, label: int) -> int:
    """Return the hash of the suffix made of one label and the parent whose hash is `parent`."""
    at = byte(scratch.starts, label) + 1
    return hash_bytes(key, parent, scratch.lowered, at, byte(scratch.starts, label + 1) - at)


@inline
def _is_address_part(scratch: _Scratch, label: int, flags: int) -> bool:
    """Return whether a label is a canonical IPv4 octet, or a hex digit if under ip6.arpa."""
    at, end = byte(scratch.starts, label) + 1, byte(scratch.starts, label + 1)
    first = byte(scratch.lowered, at)
    if flags & IS_IPV6_REVERSE:
        return end - at == 1 and (0 <= first - _ZERO <= 9 or 0x61 <= first <= 0x66)
    number = 0
    for place in range(at, end):
        digit = byte(scratch.lowered, place) - _ZERO
        number = 10 * number + digit
        if not 0 <= digit <= 9 or number > 255:
            return False
    return first != _ZERO or end - at == 1


@inline
def _key_labels(
    suffixes: np.ndarray, scratch: _Scratch, paths: np.ndarray, first: int, labels: int
) -> tuple[int, bool]:
    """Return the number of labels in a name's domain key, and whether its suffix is listed.

    The key is the registered domain, or the /24 or /48 network in a reverse zone.
    """
    suffix, is_listed, flags = 1, False, 0  # An unlisted name's last label serves as its suffix.
    for depth in range(1, labels + 1):
        if flags & HAS_WILDCARD:
            suffix = depth
        if is_listed and not flags & HAS_LONGER:
            break
        entry = suffixes[suffix_slot(suffixes, paths[first + depth - 1])]
        if entry["hash"] == 0:
            break
        flags, is_listed = entry["flags"], True
        if flags & IS_EXCEPTION:
            return depth, True
        if flags & (IS_IPV4_REVERSE | IS_IPV6_REVERSE):
            # Only address parts join the key: any other label could carry data and is metered.
            most = depth + (_IPV4_KEY_LABELS if flags & IS_IPV4_REVERSE else _IPV6_KEY_LABELS)
            count = depth
            while count < min(labels, most) and _is_address_part(
                scratch, labels - 1 - count, flags
            ):
                count += 1
            return count, True
        if flags & IS_SUFFIX:
            suffix = depth
    return min(suffix + 1, labels), is_listed or labels == 0


@inline
def _measure(
    text: np.ndarray, start: int, length: int, labels: int, scratch: _Scratch, name: np.void
) -> None:
    """Lower-case a name into `scratch`, and write its entropy and character counts to `name`."""
    lowered, counts = scratch.lowered, scratch.counts
    copy_padded(text, start, length, lowered, 0)
    for label in range(labels):
        store(lowered, byte(scratch.starts, label), 1, _DOT)
    for at in range(0, 256, 8):
        store(counts, at, 8, 0)
    classes = c_log_c = 0
    for at in range(1, length):
        value = byte(lowered, at)
        lower = byte(LOWER, value)
        seen = byte(counts, lower)
        store(counts, lower, 1, seen + 1)
        classes, c_log_c = classes + _CLASSES[value], c_log_c + _C_LOG_C_STEP[seen]
    lower_case(text, start, length, lowered)
    symbols = max(length - 1, 1)
    name["entropy"] = (_C_LOG_C[symbols] - c_log_c) / (symbols * _FIXED_POINT)
    name["special"], name["letters"] = classes & 255, classes >> 8 & 255
    name["capitals"] = classes >> 16


@inline
def _zone_kinds(site: _Site, paths: np.ndarray, first: int, labels: int) -> int:
    """Return the kinds of zone that a name lies in, given the hashes of its suffixes."""
    kinds = 0
    for place in range(first, first + labels):
        if site.may_be_zone[paths[place] & _ZONE_FILTER_SIZE - 1]:
            kinds |= max(map_get(site.zones, paths[place]), 0)
    return kinds


@inline
def _tier_of(site: _Site, scratch: _Scratch, labels: int, key_labels: int, zone_kinds: int) -> int:
    """Return the tier of a name's domain."""
    if zone_kinds & _REVERSE_ZONE:
        return REVERSE
    key_hash = NAME_SEED
    for depth in range(key_labels):
        key_hash = _hash_label(site.popularity.hash_key, key_hash, scratch, labels - 1 - depth)
    tier = listed_tier(site.popularity, key_hash)
    if tier != UNLISTED:
        return tier
    # Nobody can register a bare host name, an address or a private suffix, so such names are
    # treated as leniently as a domain in the top million.
    if labels < 2 or zone_kinds & _PRIVATE_SUFFIX:
        return TOP_MILLION
    last_label_start = byte(scratch.lowered, byte(scratch.starts, labels - 1) + 1)
    return TOP_MILLION if 0 <= last_label_start - _ZERO <= 9 else UNLISTED


@inline
def _parse_name(
    text: np.ndarray,
    query: np.void,
    key: HashKey,
    suffixes: np.ndarray,
    site: _Site,
    scratch: _Scratch,
    name: np.void,
    paths: np.ndarray,
    first: int,
) -> None:
    """Parse one query's name into the row `name`, and its suffix hashes into `paths[first:]`."""
    start, length = query["start"], to_i64(query["name_length"])
    labels, path = _split(text, start, length, scratch.starts), NAME_SEED
    _measure(text, start, length, labels, scratch, name)
    for depth in range(labels):
        path = paths[first + depth] = _hash_label(key, path, scratch, labels - 1 - depth)
    key_labels, name["has_suffix"] = _key_labels(suffixes, scratch, paths, first, labels)
    zone_kinds = _zone_kinds(site, paths, first, labels)
    name["tier"] = _tier_of(site, scratch, labels, key_labels, zone_kinds)
    name["is_local"] = zone_kinds & _LOCAL_ZONE != 0
    depth = labels - key_labels
    name["hash"], name["depth"] = path, depth
    name["key_hash"] = paths[first + key_labels - 1] if labels else NAME_SEED
    name["key_length"] = length - byte(scratch.starts, depth)
    for step in range(depth):
        paths[first + step] = paths[first + key_labels + step]
    classes = 0
    if name["capitals"]:
        for at in range(byte(scratch.starts, depth), length):
            classes += _CLASSES[byte(text, start + at)]  # No length byte is a letter.
    name["key_letters"], name["key_capitals"] = classes >> 8 & 255, classes >> 16


@kernel
def _hash_case_sensitive(rows: Queries, text: Bytes, key: HashKey, names: NameRows) -> int:
    """Write each name's case-sensitive hash to `names`, and return the names' total length."""
    total = 0
    for index in range(len(rows)):
        start, length = rows[index]["start"], to_i64(rows[index]["name_length"])
        names[index]["case_sensitive_hash"] = quick_hash(key, NAME_SEED, text, start, length)
        total += length
    return total


@kernel
def _parse_names(
    rows: Queries,
    text: Bytes,
    key: HashKey,
    suffixes: Suffixes,
    site: _Site,
    scratch: _Scratch,
    cache: _NameCache,
    names: ParsedNames,
) -> int:
    """Parse or copy from the cache each query's name, and return the number of suffix hashes."""
    paths, first, mask = names.paths, 0, len(cache.names) - 1
    for index in range(len(rows)):
        upcoming = (
            names.rows[min(index + _PREFETCH_DISTANCE, len(rows) - 1)]["case_sensitive_hash"] & mask
        )
        prefetch(cache.names, upcoming, _NAME_PREFETCH_BYTES)
        prefetch(cache.paths, upcoming * _CACHE_DEPTH, 8 * _CACHE_DEPTH)
        name = names.rows[index]
        place = name["case_sensitive_hash"] & mask
        if cache.names[place]["case_sensitive_hash"] == name["case_sensitive_hash"]:
            names.rows[index] = cache.names[place]
            for step in range(_CACHE_DEPTH):
                paths[first + step] = cache.paths[place * _CACHE_DEPTH + step]
        else:
            _parse_name(text, rows[index], key, suffixes, site, scratch, name, paths, first)
            name["is_rare"] = False
            if name["depth"] <= _CACHE_DEPTH:
                cache.names[place] = name
                for step in range(_CACHE_DEPTH):
                    cache.paths[place * _CACHE_DEPTH + step] = paths[first + step]
            name["is_rare"] = True
        name["first_path"] = first
        first += to_i64(name["depth"])
    return first


@kernel
def _hash_names(text: Bytes, lengths: Ints, key: HashKey, scratch: _Scratch, hashes: Ints) -> int:
    start = 0
    for index in range(len(lengths)):
        labels, path = _split(text, start, lengths[index], scratch.starts), NAME_SEED
        copy_padded(text, start, lengths[index], scratch.lowered, 0)
        for label in range(labels - 1, -1, -1):
            path = _hash_label(key, path, scratch, label)
        hashes[index], start = path, start + lengths[index]
    return 0


def hash_names(key: HashKey, names: Sequence[bytes]) -> np.ndarray:
    """Return the hash of each lower-cased name, which is the `key_hash` of a domain so named."""
    text = np.frombuffer(b"".join(names), np.uint8)
    lengths, hashes = np.fromiter(map(len, names), np.int64), np.empty(len(names), np.int64)
    _hash_names(text, lengths, key, _Scratch.empty(), hashes)
    return hashes


def _zone_tables(key: HashKey, local_zones: Sequence[str]) -> tuple[HashMap, np.ndarray]:
    """Return the fields `zones` and `may_be_zone` of a `_Site`."""
    kinds = dict.fromkeys(map(name_from_text, PRIVATE_SUFFIXES), _PRIVATE_SUFFIX)
    kinds |= {name_from_text(zone.decode()): _REVERSE_ZONE for zone in REVERSE_ZONES}
    kinds |= {zone: kinds.get(zone, 0) | _LOCAL_ZONE for zone in local_zone_names(local_zones)}
    hashes, may_be_zone = hash_names(key, list(kinds)), np.zeros(_ZONE_FILTER_SIZE, np.uint8)
    may_be_zone[hashes & _ZONE_FILTER_SIZE - 1] = 1
    return HashMap.from_pairs(hashes, np.array(list(kinds.values()))), may_be_zone


class NameParser:
    def __init__(
        self, key: HashKey, popular_domains: str | None = None, local_zones: Sequence[str] = ()
    ) -> None:
        self._key, self._suffixes = key, suffix_table(key)
        self._site = _Site(load_popularity(popular_domains), *_zone_tables(key, local_zones))
        self._cache = _NameCache(
            aligned(_CACHE_SIZE, NAME), aligned(_CACHE_SIZE * _CACHE_DEPTH, np.int64)
        )

    def parse_names(self, batch: Batch) -> ParsedNames:
        rows = aligned(len(batch), NAME, np.empty)
        most_labels = _hash_case_sensitive(batch.rows, batch.text, self._key, rows) // 2
        names = ParsedNames(rows, np.empty(most_labels + _CACHE_DEPTH, np.int64))
        tables = self._key, self._suffixes, self._site
        _parse_names(batch.rows, batch.text, *tables, _Scratch.empty(), self._cache, names)
        return names

    def parse_wire_names(self, names: Sequence[bytes]) -> np.ndarray:
        """Return a NAME row for each name in wire format."""
        rows = np.zeros(len(names), QUERY)
        lengths = rows["name_length"] = np.fromiter(map(len, names), np.int64, len(names))
        rows["start"] = np.cumsum(lengths) - lengths
        text = np.frombuffer(b"".join([*names, bytes(BLOCK)]), np.uint8)
        return self.parse_names(Batch(rows, text)).rows


_KEYS_AT_ONCE = 2**14  # Keys are hashed in chunks, as joining their names takes 150 bytes a key.


@functools.cache
def _shared_parser() -> NameParser:
    """Return a parser that all calls share, as building the table of public suffixes is slow."""
    return NameParser(HashKey.from_secret(b""))


def registered_domain(name: bytes) -> bytes:
    """Return the suffix of a wire-format name that is its domain key."""
    return name[len(name) - int(_shared_parser().parse_wire_names([name])["key_length"][0]) :]


def tiers_of(keys: Sequence[bytes], popular_domains: str | None) -> np.ndarray:
    """Return the tier of each domain key or client key."""
    parser, tiers = NameParser(HashKey.from_secret(b""), popular_domains), np.zeros(len(keys), int)
    domains = [row for row, key in enumerate(keys) if key[0] != CLIENT]
    for start in range(0, len(domains), _KEYS_AT_ONCE):
        rows = domains[start : start + _KEYS_AT_ONCE]
        tiers[rows] = parser.parse_wire_names([keys[row][1:] for row in rows])["tier"]
    return tiers


def hash_keys(hash_key: HashKey, keys: list[bytes]) -> np.ndarray:
    """Return the hash under which the tables hold each domain key or client key."""
    hashes = np.empty(len(keys), np.int64)
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        part = slice(start, start + _KEYS_AT_ONCE)
        names = [b"" if key[0] == CLIENT else key[1:] for key in keys[part]]
        hashes[part] = hash_names(hash_key, names)
    for row, key in enumerate(keys):
        if key[0] == CLIENT:
            hashes[row] = hash_client(hash_key, *struct.unpack("<qq", key[1:]))
    return hashes
