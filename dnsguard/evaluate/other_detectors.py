"""The rules of other DNS tunnel detectors, each as a function that scores every domain.

docs/evaluate.md lists the sources.
"""

import bz2
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from dnsguard.core.batch import QUESTION, Batch
from dnsguard.core.names import labels_of
from dnsguard.core.times import HOUR_SECONDS, SECOND
from dnsguard.features.qname import NameParser
from dnsguard.jit.hashing import HashKey

_A, _NULL, _PTR, _TXT, _AAAA = 1, 10, 12, 16, 28
_QUERY = np.dtype([("seconds", "f8"), ("client", "i4"), ("name", "i4"), ("type", "i4")])


@dataclass(frozen=True)
class Traffic:
    """Queries, which refer to their names by index, and the properties of each distinct name.

    Every field but `queries` has one entry for each distinct name.
    """

    queries: np.ndarray
    names: list[bytes]  # In dotted form, with case preserved.
    domains: np.ndarray  # The number of each name's domain.
    lowered: np.ndarray  # Names that differ only in case have equal numbers here.
    lengths: np.ndarray
    subdomain_lengths: np.ndarray
    entropies: np.ndarray
    is_reverse: np.ndarray
    is_local: np.ndarray

    @staticmethod
    def from_batch(batch: Batch) -> "Traffic":
        """Return a batch's questions, with the facts that the detectors need about each name."""
        batch = batch[batch.rows["content"] == QUESTION]
        facts = NameParser(HashKey.from_secret(b"rivals")).parse_names(batch).rows
        _, firsts, numbers = np.unique(facts["case_sensitive_hash"], True, True)
        queries = np.empty(len(batch), _QUERY)
        queries["seconds"], queries["type"] = batch.rows["time"] / SECOND, batch.rows["type"]
        queries["client"] = _numbered(batch.rows["client_hi"] * 31 + batch.rows["client_lo"])
        queries["name"], facts = numbers, facts[firsts]
        names = [b".".join(labels_of(name)) for name in batch[firsts].names()]
        lengths = np.array([len(name) for name in names])
        return Traffic(
            *(queries, names, _numbered(facts["key_hash"]), _numbered(facts["hash"]), lengths),
            np.maximum(lengths - facts["key_length"], 0),
            facts["entropy"],
            *(
                np.array([name.lower().endswith(end) for name in names])
                for end in (b".arpa", b".local")
            ),
        )

    def only(self, which: np.ndarray | slice) -> "Traffic":
        """Return this traffic with only the selected queries."""
        return replace(self, queries=self.queries[which])

    def each(self, fact: np.ndarray) -> np.ndarray:
        """Expand an array with one value per distinct name to one value per query."""
        return fact[self.queries["name"]]

    def largest_by_domain(self, groups: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return, for each domain, the highest score among its groups of queries.

        `groups` has each query's group number, and `scores` has each group's score. A group must
        lie within one domain.
        """
        domains = np.zeros(len(scores), int)
        domains[groups] = self.each(self.domains)
        largest = np.zeros(self.domains.max() + 1)
        np.maximum.at(largest, domains, scores)
        return largest


Score = Callable[[Traffic], np.ndarray]


def _numbered(*columns: np.ndarray) -> np.ndarray:
    """Number the distinct combinations of values from 0, and return each row's number."""
    numbers = np.unique(columns[0], return_inverse=True)[1]
    for column in columns[1:]:
        numbers = np.unique(numbers << 32 | column.astype(np.int64), return_inverse=True)[1]
    return numbers


def _sum_over_distinct(groups: np.ndarray, members: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return, for each group, the sum of the weights of its distinct members."""
    firsts = np.unique(groups << 32 | members, return_index=True)[1]
    return np.bincount(groups[firsts], weights[firsts].astype(float))


def ibhh(traffic: Traffic) -> np.ndarray:
    """Score each domain by the total length of its distinct subdomains in 120 s, as ibHH does.

    Exact sets take the place of ibHH's sketch.
    """
    seconds, starts = traffic.queries["seconds"], [0]
    while starts[-1] < len(seconds):
        starts.append(int(np.searchsorted(seconds, seconds[starts[-1]] + 120, "right")))
    groups = _numbered(traffic.each(traffic.domains), np.repeat(starts[:-1], np.diff(starts)))
    sizes = _sum_over_distinct(
        groups, traffic.queries["name"], traffic.each(traffic.subdomain_lengths)
    )
    return traffic.largest_by_domain(groups, sizes)


def _compressed_size(names: list[bytes], numbers: np.ndarray) -> int:
    """Return the least compressed size of a sequence of names, given by their indexes `numbers`.

    Both zlib and bzip2 are tried, on the plain sequence and on a table of names with indexes.
    """
    distinct, indexes = np.unique(numbers, return_inverse=True)
    table = b"\n".join(names[number] for number in distinct.tolist())
    indexed = table + indexes.astype(np.min_scalar_type(len(distinct))).tobytes()
    if len(indexed) < 32:  # Compression cannot shrink so few bytes.
        return len(indexed)
    codings = indexed, b"\n".join(names[number] for number in numbers.tolist())
    size = min(len(zlib.compress(coding, wbits=-15)) for coding in codings)
    return size if size < 200 else min(size, *(len(bz2.compress(coding, 1)) for coding in codings))


def compression(traffic: Traffic) -> np.ndarray:
    """Score each domain by the most that one client sent under it, in bytes after compression."""
    groups = _numbered(traffic.each(traffic.domains), traffic.queries["client"])
    in_order = traffic.queries["name"][np.argsort(groups, kind="stable")]
    parts = np.split(in_order, np.cumsum(np.bincount(groups))[:-1])
    sizes = np.array([_compressed_size(traffic.names, part) for part in parts])
    return traffic.largest_by_domain(groups, sizes)


def rita(traffic: Traffic) -> np.ndarray:
    """Score each domain by its number of distinct names outside .arpa and .local, as RITA does."""
    groups = _numbered(traffic.each(traffic.domains))
    counts = traffic.each(~traffic.is_reverse & ~traffic.is_local)
    distinct = _sum_over_distinct(groups, traffic.each(traffic.lowered), counts)
    return traffic.largest_by_domain(groups, distinct)


def elastic(traffic: Traffic) -> np.ndarray:
    """Score each domain by Elastic's rule, which has three conditions on one client in 5 minutes.

    The score is the largest multiple of its own thresholds that any condition reaches.
    """
    queries = traffic.queries
    groups = _numbered(traffic.each(traffic.domains), queries["client"], queries["seconds"] // 300)
    counts = (queries["type"] != _PTR) & ~traffic.each(traffic.is_reverse)
    largest_multiple = np.zeros(groups.max() + 1)
    for matches, least_queries, least_names in (
        (traffic.each(traffic.subdomain_lengths) >= 50, 25, 15),
        (queries["type"] == _NULL, 3, 2),
        ((queries["type"] == _TXT) & (traffic.each(traffic.lengths) > 100), 5, 5),
    ):
        matches &= counts
        names = _sum_over_distinct(groups, 2 * traffic.each(traffic.lowered) + matches, matches)
        multiple = np.minimum(np.bincount(groups, matches) / least_queries, names / least_names)
        largest_multiple = np.maximum(largest_multiple, multiple)
    return traffic.largest_by_domain(groups, largest_multiple)


class IsolationForest:
    """Score each domain by an isolation forest on six features of 6 hours, computed hourly."""

    def __init__(self, learning: Traffic) -> None:
        from sklearn import ensemble

        # The dictionary is the runs of letters that five or more of the site's domains use.
        used = np.unique(learning.queries["name"]).tolist()
        pairs = {(word, learning.domains[i]) for i in used for word in _words(learning.names[i])}
        self._dictionary = {w for w, count in Counter(w for w, _ in pairs).items() if count >= 5}
        self._word_shares: dict[int, np.ndarray] = {}  # A cache, keyed by `id(traffic.names)`.
        features = np.concatenate([features for *_, features in self._windows(learning)])
        self._forest = ensemble.IsolationForest(
            max_samples=min(len(features), 4096), random_state=0
        )
        self._forest.fit(features)

    def _windows(self, traffic: Traffic) -> Iterator[tuple[Traffic, np.ndarray, np.ndarray]]:
        """Yield each 6-hour window's traffic, its queries' group numbers, and features by group.

        A group is the queries of one domain.
        """
        if id(traffic.names) not in self._word_shares:
            self._word_shares[id(traffic.names)] = np.array(
                list(map(self._longest_word_share, traffic.names))
            )
        seconds = traffic.queries["seconds"]
        for end in np.arange(
            seconds[0] + 6 * HOUR_SECONDS,
            max(seconds[-1] + HOUR_SECONDS, seconds[0] + 6 * HOUR_SECONDS + 1),
            HOUR_SECONDS,
        ):
            part = traffic.only(slice(*np.searchsorted(seconds, [end - 6 * HOUR_SECONDS, end])))
            if not len(part.queries):
                continue
            groups = _numbered(part.each(part.domains))
            counts = np.bincount(groups)
            distinct = _sum_over_distinct(groups, part.each(part.lowered), np.ones(len(groups)))
            facts = part.entropies, part.lengths, self._word_shares[id(traffic.names)]
            averaged = *map(part.each, facts), ~np.isin(part.queries["type"], (_A, _AAAA))
            means = [np.bincount(groups, values) / counts for values in averaged]
            yield part, groups, np.column_stack([*means, distinct / counts, distinct])

    def _longest_word_share(self, name: bytes) -> float:
        """Return the length of the longest dictionary word in `name`, as a share of the name."""
        known = (len(word) for word in _words(name) if word in self._dictionary)
        return max(known, default=0) / max(len(name), 1)

    def __call__(self, traffic: Traffic) -> np.ndarray:
        scores = [
            part.largest_by_domain(groups, -self._forest.score_samples(features))
            for part, groups, features in self._windows(traffic)
        ]
        return np.max(scores, axis=0)


def _words(name: bytes) -> list[bytes]:
    return re.findall(rb"[a-z]{3,}", name.lower())


def other_detectors(learning: Traffic) -> dict[str, Score]:
    """Return each other detector's scoring function by name, trained on `learning` if need be."""
    return {
        "ibHH": ibhh,
        "compression": compression,
        "isolation forest": IsolationForest(learning),
        "RITA": rita,
        "Elastic": elastic,
    }
