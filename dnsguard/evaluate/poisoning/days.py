"""Generate synthetic days of DNS traffic from one real day.

On each synthetic day:
- each domain's traffic is scaled by its own log-normal factor, and shifted by up to a few hours;
- a weekend day has 40% of a weekday's traffic;
- a name that occurred once or twice in the real day gets a new first label;
- half of the domains that were seen in only one quarter of the real day get new names;
- one in a thousand of the other domains is permanently replaced by a new one with equal traffic.

A new domain is as popular as the one that it replaces, under the ranking of `keeping_tiers`.

A tier is a domain's class of popularity: unlisted, top million, top 10,000 or reverse zone.
"""

import itertools
import re
import string
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from dnsguard.config import Config
from dnsguard.core.batch import QUESTION, Batch
from dnsguard.core.names import name_text
from dnsguard.core.rows import text_slices
from dnsguard.core.tiers import TOP_10K, TOP_MILLION
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS, SECOND
from dnsguard.errors import InputError
from dnsguard.features.qname import NameParser
from dnsguard.jit.hashing import HashKey

DAY = DAY_SECONDS * SECOND
_HOUR = HOUR_SECONDS * SECOND
_HASH_KEY = HashKey.from_secret(b"days")
_RANKS = {TOP_10K: 10**4, TOP_MILLION: 10**6}  # A rank in each listed tier.


class SyntheticDays:
    def __init__(self, traffic: Batch, seed: int, local_zones: Sequence[str] = ()) -> None:
        """Take the last 24 hours of `traffic` as the real day. Local zones keep their names."""
        times = traffic.rows["time"]
        real = traffic[(times > times.max() - DAY) & (traffic.rows["content"] == QUESTION)]
        if (hours := len(np.unique(real.rows["time"] % DAY // _HOUR))) < 23:
            raise InputError(
                f"This needs a whole day, but the last 24 hours have {hours} with traffic."
            )
        self._seed, self._random, self._real = seed, np.random.default_rng(seed), real
        self.midnight = int(np.median(real.rows["time"])) // DAY * DAY
        facts = NameParser(_HASH_KEY, None, local_zones).parse_names(real).rows
        _, firsts, self._name_of, counts = np.unique(facts["hash"], True, True, True)
        self._names, facts = Batch.join([real[firsts]]), facts[firsts]
        self._domain_of_name = np.unique(facts["key_hash"], return_inverse=True)[1]
        self._domain_of = self._domain_of_name[self._name_of]
        self._is_one_off = (counts <= 2) & (facts["depth"] > 0)
        quarters = np.unique(self._domain_of * 4 + real.rows["time"] % DAY // (DAY // 4))
        self._is_transient = np.bincount(quarters // 4) == 1
        self._first_label = self._names.rows["start"]
        self._domain_label = (
            self._first_label + self._names.rows["name_length"] - facts["key_length"]
        )
        self._domain_length = facts["key_length"]
        self._can_rename = (facts["key_length"] > 0) & ~facts["is_local"]
        self._texts = self._daily_texts()

    def _daily_texts(self) -> Iterator[np.ndarray]:
        """Yield the text of all names for each day in turn. Every call yields the same texts."""
        random, lasting = np.random.default_rng([self._seed, 1]), self._names.text

        def renamed(text: np.ndarray, is_chosen: np.ndarray) -> np.ndarray:
            chosen = is_chosen[self._domain_of_name] & self._can_rename
            return _scrambled(text, self._domain_label[chosen], random)

        while True:
            chances = random.random(len(self._is_transient))
            lasting = renamed(lasting, ~self._is_transient & (chances < 0.001))
            yield renamed(lasting, self._is_transient & (chances < 0.5))

    def ranks(self, popular_domains: str, count: int) -> set[tuple[int, bytes]]:
        """Return a rank for each name that a listed domain has in the first `count` days made."""
        tiers = NameParser(_HASH_KEY, popular_domains).parse_names(self._names).rows["tier"]
        found = set[tuple[int, bytes]]()
        for tier, rank in _RANKS.items():
            rows = np.flatnonzero(tiers == tier)
            names = text_slices(
                self._names.text, self._domain_label[rows], self._domain_length[rows]
            )
            rows = np.array([*dict(zip(names, rows, strict=True)).values()], int)
            for text in itertools.islice(self._daily_texts(), count):
                names = text_slices(text, self._domain_label[rows], self._domain_length[rows])
                found.update((rank, name) for name in names if name)
        return found

    def day(self, number: int) -> Batch:
        """Return the queries of day `number`. Day 0 counts as a Monday."""
        random = self._random
        text = _scrambled(next(self._texts), self._first_label[self._is_one_off], random)
        volumes = random.lognormal(0, 0.3, len(self._is_transient))
        volumes *= 0.4 if number % 7 >= 5 else 1
        copies = (volumes[self._domain_of] + random.random(len(self._real))).astype(int)
        chosen = np.repeat(np.arange(len(copies)), copies)
        shifts = random.normal(0, _HOUR, len(volumes)).astype(np.int64)
        # Extra copies of a query come up to 10 minutes later, so that they are not mere repeats.
        delays = (np.diff(chosen, prepend=-1) == 0) * random.integers(
            600 * SECOND, size=len(chosen)
        )
        times = (self._real.rows["time"][chosen] + shifts[self._domain_of[chosen]] + delays) % DAY
        order = np.argsort(times)
        rows = self._real[chosen := chosen[order]].rows
        rows["time"] = self.midnight + number * DAY + times[order]
        for field in ("start", "non_question_length"):
            rows[field] = np.ascontiguousarray(self._names.rows[field])[self._name_of[chosen]]
        return Batch(rows, text)


def _scrambled(text: np.ndarray, starts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return `text` with the labels at `starts` put through a new random substitution cipher.

    Lower-case letters map to letters and digits to digits, so each label keeps its shape.
    """
    cipher = np.arange(256, dtype=np.uint8)
    for symbols in (string.ascii_lowercase, string.digits):
        codes = np.frombuffer(symbols.encode(), np.uint8)
        cipher[codes] = random.permutation(codes)
    lengths = text[starts].astype(int)
    offsets = starts + 1 - np.cumsum(lengths) + lengths
    places, text = np.repeat(offsets, lengths) + np.arange(lengths.sum()), text.copy()
    text[places] = cipher[text[places]]
    return text


@contextmanager
def keeping_tiers(config: Config, count: int, *sources: SyntheticDays) -> Iterator[Config]:
    """Yield `config` with a temporary ranking, in which renamed domains keep their tiers.

    The ranking covers the first `count` days that each source makes.
    """
    if config.popular_domains is None:
        yield config
        return
    ranks = {pair for days in sources for pair in days.ranks(config.popular_domains, count)}
    # A bare host name or an address gets its tier with no ranking, and is refused in one.
    texts = [(rank, name_text(name)) for rank, name in sorted(ranks)]
    lines = [f"{rank},{text}\n" for rank, text in texts if re.search(r"\.[a-z][^.]*$", text)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ranking.csv")
        path.write_text("".join(lines) or "1,ranking.invalid\n")  # An empty ranking is refused.
        yield replace(config, popular_domains=str(path))
