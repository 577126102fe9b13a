"""`python -m benchmarks.budget LOGS RANKING [SITE...]`: false incidents with no verdicts at all.

The sites are `campus`, 90 synthetic days like the logs; `large`, a week at ten times their traffic;
and `home`, a week of three ordinary clients. Each starts untrained, and retrains every midnight.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.campus import Targets
from dnsguard.config import Config
from dnsguard.core.batch import Batch
from dnsguard.core.keys import key_text
from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.evaluate.poisoning.days import SyntheticDays, keeping_tiers
from dnsguard.evaluate.poisoning.incidents import ChanceDetector, run_and_store_incidents
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.model.bounds import bounds_of
from dnsguard.pipeline import Pipeline
from dnsguard.store.recorder import HistoryRecorder
from dnsguard.store.store import Store
from dnsguard.store.timeline import delete_unused_history, record_learning_end
from dnsguard.train.dataset import HistoryReader
from dnsguard.train.promotion import retrain

BUDGET, DAYS, MAX_VERDICTS = 2.5, 90, 20


def live_through(sources, days, ranking):
    """Return the expected new incidents of each day, and how many incidents opened in all."""
    settings, detector = Config(BUDGET, popular_domains=ranking), ChanceDetector(b"budget")
    expected, yesterday = [], {}
    with (
        keeping_tiers(settings, days, *sources) as config,
        tempfile.TemporaryDirectory() as folder,
        Store(Path(folder), access="write") as store,
    ):
        recorder, reader = HistoryRecorder(store.history.add), HistoryReader(store, config.views)
        pipeline = Pipeline(config, store.model(), store.secret, recorder.add, detector=detector)
        for number in range(days):
            detector.chances.clear()
            day = Batch.join([source.day(number) for source in sources]).sorted_by_time()
            run_and_store_incidents(pipeline, day, store)
            recorder.flush()
            del day
            new = {key: p * (1 - yesterday.get(key, 0)) for key, p in detector.chances.items()}
            expected.append(sum(new.values()))
            yesterday, bounds = dict(detector.chances), bounds_of(pipeline.model)
            record_learning_end(store, config)
            midnight = sources[0].midnight // SECOND + (number + 1) * DAY_SECONDS
            decision = retrain(store, config, midnight, reader)
            delete_unused_history(store, config)
            pipeline.reconfigure(config, store.model())
            likeliest = sorted(new, key=new.get, reverse=True)[:3]
            print(
                f"day {number + 1:2}: {expected[-1]:5.2f} at {bounds.leak:6,.0f} B,",
                f"then {decision.action}.",
                *(f"{key_text(key)} {new[key]:.2f}" for key in likeliest),
                flush=True,
            )
        return np.array(expected), sum(not record.parent for record in store.incidents.all())


def check_campus(real, ranking, targets):
    expected, _ = live_through([SyntheticDays(real, 1)], DAYS, ranking)
    weeks = expected[: DAYS // 7 * 7].reshape(-1, 7).sum(axis=1)
    chance = stats.poisson.ppf(0.95, 7 * BUDGET)
    figure = f"each week expects {' '.join(f'{week:.0f}' for week in weeks)} incidents"
    targets.check(figure, f"{7 * BUDGET}, or {chance:.0f} by chance", weeks.max() <= chance)
    targets.check(f"{expected.mean():.2f} a day in all", BUDGET, expected.mean() <= BUDGET)


def check_first_week(name, sources, ranking, targets):
    expected, opened = live_through(sources, 7, ranking)
    figure = f"{name}: the first week expects {expected.sum():.1f} incidents, and {opened} opened"
    targets.check(figure, MAX_VERDICTS, expected.sum() <= MAX_VERDICTS)


def check_large(real, ranking, targets):
    sources = [SyntheticDays(real, seed) for seed in range(10)]
    check_first_week("ten times the traffic", sources, ranking, targets)


def check_home(real, ranking, targets):
    """The three clients are of median size among those that are active in every hour."""
    clients, numbers, counts = np.unique(real.rows["client_lo"], False, True, True)
    hours = np.unique(numbers * 24 + real.rows["time"] // (3600 * SECOND) % 24)
    always_on = np.flatnonzero(np.bincount(hours // 24, minlength=len(clients)) == 24)
    chosen = always_on[np.argsort(counts[always_on])][len(always_on) // 2 :][:3]
    home = real[np.isin(numbers, chosen)]
    check_first_week(
        f"a home with {len(home):,} queries", [SyntheticDays(home, 1)], ranking, targets
    )


def main(logs, ranking, *sites):
    real, targets = Batch.join(list(Inputs([logs]))), Targets()
    checks = {"home": check_home, "campus": check_campus, "large": check_large}
    for site in sites or checks:
        checks[site](real, ranking, targets)
    targets.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
