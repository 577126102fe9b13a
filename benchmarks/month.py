"""`python -m benchmarks.month LOGS`: thirty synthetic days made from one real one.

They go through one pipeline, with a retrain each midnight, as in the daemon. Each day:
- a domain's traffic is scaled by its own log-normal factor, and moved by up to a few hours;
- a weekend has 40% of a weekday's traffic;
- a name that the real day had once or twice is spelled anew;
- half of the domains seen in only one quarter of the real day are new ones;
- one in a thousand of the others is replaced for good by a new one, as chatty as the old.
"""

import string
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.twin import DAY, Targets
from dnsguard.bounds import bounds_of
from dnsguard.config import Config
from dnsguard.detect.detector import Detector
from dnsguard.features.hashing import HashKey
from dnsguard.features.names import NameReader
from dnsguard.ingest.inputs import Inputs
from dnsguard.ingest.sink import BATCH_ROWS
from dnsguard.pipeline import Pipeline
from dnsguard.records import HOUR_SECONDS, SECOND, Batch
from dnsguard.retrain.history import forget_unused
from dnsguard.retrain.learn import learn
from dnsguard.store import Recorder, Store

DAYS, BUDGET = 30, 2.5


class Generator:
    def __init__(self, real: Batch, seed: int):
        self.random = np.random.default_rng(seed)
        self.real, self.midnight = real, int(np.median(real.rows["time"])) // DAY * DAY
        facts = NameReader(HashKey.from_secret(b"month")).describe(real).rows
        _, firsts, self.name_of, counts = np.unique(facts["hash"], True, True, True)
        self.names, facts = Batch.join([real[firsts]]), facts[firsts]
        self.domain_of_name = np.unique(facts["key_hash"], return_inverse=True)[1]
        self.domain_of = self.domain_of_name[self.name_of]
        self.is_one_off = (counts <= 2) & (facts["depth"] > 0)
        quarters = np.unique(self.domain_of * 4 + real.rows["time"] % DAY // (DAY // 4))
        self.is_passing = np.bincount(quarters // 4) == 1
        self.first_label = self.names.rows["start"]
        self.owner_label = self.first_label + self.names.rows["name_length"] - facts["key_length"]
        self.can_rename = facts["key_length"] > 0

    def respelled(self, text, starts):
        """With the labels at `starts` put through a fresh cipher that keeps their shape."""
        cipher = np.arange(256, dtype=np.uint8)
        for symbols in (string.ascii_lowercase, string.digits):
            codes = np.frombuffer(symbols.encode(), np.uint8)
            cipher[codes] = self.random.permutation(codes)
        lengths = text[starts].astype(int)
        places = np.repeat(starts + 1 - np.cumsum(lengths) + lengths, lengths) + np.arange(
            lengths.sum()
        )
        text = text.copy()
        text[places] = cipher[text[places]]
        return text

    def renamed(self, text, is_chosen):
        return self.respelled(
            text, self.owner_label[is_chosen[self.domain_of_name] & self.can_rename]
        )

    def day(self, number):
        chances = self.random.random(len(self.is_passing))
        lasting = self.renamed(self.names.text, ~self.is_passing & (chances < 0.001))
        self.names = Batch(self.names.rows, lasting)
        text = self.renamed(lasting, self.is_passing & (chances < 0.5))
        text = self.respelled(text, self.first_label[self.is_one_off])

        volumes = self.random.lognormal(0, 0.3, len(chances)) * (0.4 if number % 7 >= 5 else 1)
        copies = (volumes[self.domain_of] + self.random.random(len(self.real))).astype(int)
        chosen = np.repeat(np.arange(len(copies)), copies)
        rows = self.real[chosen].rows
        shifts = self.random.normal(0, HOUR_SECONDS * SECOND, len(chances)).astype(np.int64)
        # A second copy comes some minutes later, so that it is not a mere repeat.
        again = (np.diff(chosen, prepend=-1) == 0) * self.random.integers(
            600 * SECOND, size=len(rows)
        )
        time_of_day = (rows["time"] + shifts[self.domain_of[chosen]] + again) % DAY
        rows["time"] = self.midnight + number * DAY + time_of_day
        rows["start"] = self.names.rows["start"][self.name_of[chosen]]
        return Batch(rows, text).by_time()


def main(logs, seed=1):
    generator = Generator(Batch.join(list(Inputs([logs]))), int(seed))
    config, expected, opened = Config(incidents_per_day=BUDGET), [], []
    print("day  queries  expected  alerts  bound that day  views  retrain")
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Store(Path(folder), writable=True)) as store,
    ):
        recorder, detector = Recorder(store.add_history), Detector(store.secret, {})
        pipeline = Pipeline(config, store.model(), store.secret, detector, recorder.add)
        for number in range(DAYS):
            day, model = generator.day(number), pipeline.model
            opened.append(len(list(pipeline.run(day.pieces(BATCH_ROWS)))))
            expected.append(detector.expected_alerts - sum(expected))
            recorder.flush()
            start = time.perf_counter()
            pipeline.use(config, store.promote(learn(store, config), 0))
            forget_unused(store, config)
            print(
                f"{number + 1:3} {len(day) / 1e6:6.1f} M {expected[-1]:9.2f} {opened[-1]:7} "
                f"{bounds_of(model).leak:13,.0f} B {len(model.rules):6} "
                f"{time.perf_counter() - start:6.0f} s",
                flush=True,
            )
    targets, allowed = Targets(), BUDGET * DAYS
    figure = f"{np.mean(expected):.2f} false alerts a day expected, and {np.mean(opened):.2f} drawn"
    targets.check(figure, BUDGET, sum(expected) <= allowed)
    view = bounds_of(pipeline.model).view
    targets.check(f"{view} gives the bound", "domain-24h", view == "domain-24h")
    targets.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
