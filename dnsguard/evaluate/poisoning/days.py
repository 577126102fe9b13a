"""Generate synthetic days of DNS traffic from one real day.

On each synthetic day:
- each domain's traffic is scaled by its own log-normal factor, and shifted by up to a few hours;
- a weekend day has 40% of a weekday's traffic;
- a name that occurred once or twice in the real day gets a new first label;
- half of the domains that were seen in only one quarter of the real day get new names;
- one in a thousand of the other domains is permanently replaced by a new one with equal traffic.
"""

import string

import numpy as np

from dnsguard.core.batch import QUESTION, Batch
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS, SECOND
from dnsguard.errors import InputError
from dnsguard.features.qname import NameParser
from dnsguard.jit.hashing import HashKey

DAY = DAY_SECONDS * SECOND
_HOUR = HOUR_SECONDS * SECOND


class SyntheticDays:
    def __init__(self, traffic: Batch, seed: int) -> None:
        """Take the last 24 hours of `traffic` as the real day."""
        times = traffic.rows["time"]
        real = traffic[(times > times.max() - DAY) & (traffic.rows["content"] == QUESTION)]
        if (hours := len(np.unique(real.rows["time"] % DAY // _HOUR))) < 23:
            raise InputError(
                f"This needs a whole day, but the last 24 hours have {hours} with traffic."
            )
        self._random, self._real = np.random.default_rng(seed), real
        self.midnight = int(np.median(real.rows["time"])) // DAY * DAY
        facts = NameParser(HashKey.from_secret(b"days")).parse_names(real).rows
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
        self._can_rename = facts["key_length"] > 0

    def _scrambled(self, text: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return `text` with the labels at `starts` put through a new random substitution cipher.

        Lower-case letters map to letters and digits to digits, so each label keeps its shape.
        """
        cipher = np.arange(256, dtype=np.uint8)
        for symbols in (string.ascii_lowercase, string.digits):
            codes = np.frombuffer(symbols.encode(), np.uint8)
            cipher[codes] = self._random.permutation(codes)
        lengths = text[starts].astype(int)
        offsets = starts + 1 - np.cumsum(lengths) + lengths
        places, text = np.repeat(offsets, lengths) + np.arange(lengths.sum()), text.copy()
        text[places] = cipher[text[places]]
        return text

    def _renamed(self, text: np.ndarray, is_chosen: np.ndarray) -> np.ndarray:
        """Return `text` with a new name for each domain that `is_chosen` marks."""
        chosen = is_chosen[self._domain_of_name] & self._can_rename
        return self._scrambled(text, self._domain_label[chosen])

    def day(self, number: int) -> Batch:
        """Return the queries of day `number`. Day 0 counts as a Monday."""
        random, chances = self._random, self._random.random(len(self._is_transient))
        persistent = self._renamed(self._names.text, ~self._is_transient & (chances < 0.001))
        self._names = Batch(self._names.rows, persistent)
        text = self._renamed(persistent, self._is_transient & (chances < 0.5))
        text = self._scrambled(text, self._first_label[self._is_one_off])

        volumes = random.lognormal(0, 0.3, len(chances)) * (0.4 if number % 7 >= 5 else 1)
        copies = (volumes[self._domain_of] + random.random(len(self._real))).astype(int)
        chosen = np.repeat(np.arange(len(copies)), copies)
        shifts = random.normal(0, _HOUR, len(chances)).astype(np.int64)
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
