"""`python -m benchmarks.month LOGS [RANKING]`: thirty synthetic days, as a daemon lives them.

They go through one pipeline, and the worker process retrains each midnight. On day 10 a chatty
antivirus arrives, and gets one benign verdict after an hour. From day 17 the traffic is doubled.
"""

import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.campus import DAY, Targets, megabytes
from dnsguard.config import Config
from dnsguard.core.addresses import address_from_words
from dnsguard.core.batch import Batch
from dnsguard.core.keys import client_key, domain_key
from dnsguard.core.names import wire_name
from dnsguard.core.times import HOUR_SECONDS, SECOND
from dnsguard.daemon.retention import enforce_retention
from dnsguard.daemon.scheduler import RetrainScheduler
from dnsguard.evaluate.poisoning.attackers import Flow, as_queries
from dnsguard.evaluate.poisoning.days import SyntheticDays, keeping_tiers
from dnsguard.evaluate.poisoning.incidents import ChanceDetector, run_and_store_incidents
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.model.bounds import bounds_of
from dnsguard.pipeline import Pipeline
from dnsguard.store.recorder import HistoryRecorder
from dnsguard.store.store import Store
from dnsguard.train.verdict_baselines import learn_from_verdict

DAYS, BUDGET, ANTIVIRUS_DAY, DOUBLING_DAY = 30, 2.5, 9, 16
ANTIVIRUS = domain_key(wire_name([b"chatty-antivirus", b"com"]))


class Site:
    def __init__(self, real):
        self.days, self.more_days = SyntheticDays(real, 1), SyntheticDays(real, 2)
        self.random = np.random.default_rng(1)
        words = np.unique(real.rows[["client_hi", "client_lo"]][::1000]).tolist()
        self.clients = [client_key(address_from_words(*pair)) for pair in words[:40]]

    def day(self, number):
        parts = [self.days.day(number)]
        if number >= DOUBLING_DAY:  # With new domains and new names of its own.
            parts.append(self.more_days.day(number))
        if number >= ANTIVIRUS_DAY:
            streams = [Flow(client, ANTIVIRUS, 10_000) for client in self.clients]
            parts.append(as_queries(streams, 1, self.days.midnight + number * DAY, self.random)[0])
        return Batch.join(parts).sorted_by_time() if parts[1:] else parts[0]


def retrain(retrainer, config, seconds):
    """The model that the worker leaves active, if it is another, and the seconds that it took."""
    start, ended, model = time.perf_counter(), retrainer.outcomes.total(), None
    while retrainer.outcomes.total() == ended:
        model = retrainer.poll(config, seconds) or model
        time.sleep(0.05)
    return model, time.perf_counter() - start


def judge_antivirus(store, pipeline, first, now):
    baseline = learn_from_verdict(store, ANTIVIRUS, first, now)
    for record in store.incidents.of_key(ANTIVIRUS):
        store.incidents.save_verdict(
            replace(record, verdict="benign", closed=now, judged=now, verdict_baseline=baseline)
        )
        pipeline.apply_verdict(ANTIVIRUS, record.id)


def main(logs, ranking=Config.popular_domains):
    site = Site(Batch.join(list(Inputs([logs]))))
    settings = Config(incidents_per_day=BUDGET, popular_domains=ranking)
    opened, yesterday, observer = [], {}, ChanceDetector(b"month")
    print("day  queries  incidents  bound that day  retrain           s/M  memory  state")
    with (
        keeping_tiers(settings, DAYS, site.days, site.more_days) as config,
        tempfile.TemporaryDirectory() as folder,
        closing(Store(Path(folder), access="write")) as store,
    ):
        recorder, start = HistoryRecorder(store.history.add), site.days.midnight // SECOND
        pipeline = Pipeline(config, store.model(), store.secret, recorder.add, detector=observer)
        retrainer = RetrainScheduler(store, recorder.flush, start)
        for number in range(DAYS):
            day, bound = site.day(number), bounds_of(pipeline.model).leak
            observer.chances.clear()
            midnight = start + number * DAY // SECOND
            if number == ANTIVIRUS_DAY:
                is_early = day.rows["time"] < (midnight + HOUR_SECONDS) * SECOND
                run_and_store_incidents(pipeline, day[is_early], store)
                recorder.flush()
                judge_antivirus(store, pipeline, midnight, midnight + HOUR_SECONDS)
                pipeline.reconfigure(config, store.model())
                day = day[~is_early]
            began = time.process_time()
            run_and_store_incidents(pipeline, day, store)
            queries, cost = len(day), (time.process_time() - began) / len(day) * 1e6
            del day
            today = dict(observer.chances)
            opened.append(sum(p * (1 - yesterday.get(key, 0)) for key, p in today.items()))
            if number > ANTIVIRUS_DAY and ANTIVIRUS in today:
                print(f"The antivirus is flagged again, with a chance of {today[ANTIVIRUS]:.2f}.")
            yesterday = today
            model, seconds = retrain(retrainer, config, midnight + DAY // SECOND)
            pipeline.reconfigure(config, model or pipeline.model)
            assert enforce_retention(store, config, midnight + DAY // SECOND)
            print(
                f"{number + 1:3} {queries / 1e6:6.1f} M {opened[-1]:10.2f} {bound:13,.0f} B "
                f"{seconds:6.0f} s  {store.models.last_retrain().action:8} {cost:5.2f} "
                f"{megabytes('self', 'VmRSS'):5.0f} MB {store.size() / 1e6:4.0f} MB",
                flush=True,
            )
        view = bounds_of(pipeline.model).view
    targets = Targets()
    for what, days in (
        ("before any change", slice(1, ANTIVIRUS_DAY)),
        ("from 2 days after the antivirus", slice(ANTIVIRUS_DAY + 2, DOUBLING_DAY)),
        ("in the week from 2 days after the doubling", slice(DOUBLING_DAY + 2, DOUBLING_DAY + 9)),
    ):
        rate = np.mean(opened[days])
        targets.check(f"{rate:.2f} false incidents a day {what}", BUDGET, rate <= BUDGET)
    targets.check(f"{view} gives the bound", "domain-24h", view == "domain-24h")
    print(f"        {np.mean(opened[DOUBLING_DAY + 9 :]):.2f} a day from then on, with no verdicts")
    targets.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
