"""`python -m benchmarks.detection LOGS RANKING`: false alarms and bounds.

Models learn on hours 0 to 17, unless another quarter of the day is the one held out.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.campus import DAY, DNSGUARD, PAPER_CONFIG, Targets, as_pcap, hourly_logs
from dnsguard.config import load_config
from dnsguard.core.batch import Batch
from dnsguard.evaluate.simulation import ProbabilityRecorder
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.ingest.sink import BATCH_ROWS
from dnsguard.model.bounds import baselines_by_bound, bounds_of
from dnsguard.model.model import STARTER_PATH, Model
from dnsguard.model.views import DEFAULT_VIEWS
from dnsguard.pipeline import Pipeline
from dnsguard.store.store import Store
from dnsguard.train.recording import record_history
from dnsguard.train.trainer import learn

BUDGET = 2.5
SEEDS = range(1, 21)
TOTALS = tuple(view for view in DEFAULT_VIEWS if not view.is_of_new_names)


def lines(*arguments):
    done = subprocess.run([DNSGUARD, *map(str, arguments)], capture_output=True, check=True)
    return done.stdout.decode().splitlines()


def incident_counts(*arguments):
    """For each seed."""
    events = (lines("replay", *arguments, "--json", "--seed", seed) for seed in SEEDS)
    return [len({json.loads(line)["dnsguard"]["incident"]["id"] for line in run}) for run in events]


def in_random_case(name, source=random.Random(1)):  # noqa: B008
    lower, upper = int.from_bytes(name.lower()), int.from_bytes(name.upper())
    return (lower ^ (lower ^ upper) & source.getrandbits(8 * len(name))).to_bytes(len(name))


def check_paper(logs, folder, targets):
    state = folder / "paper"
    lines("train", *logs[:18], "--state", state, "--config", PAPER_CONFIG)
    windows = lines("windows", *logs[18:], "--state", state, "--config", PAPER_CONFIG)[1:]
    share = sum(line.split("\t")[-2] == "1" for line in windows) / len(windows)
    figure = f"paper.yaml flags {share:.2%} of {len(windows):,} held-out windows"
    targets.check(figure, "4% to 6%", 0.04 <= share <= 0.06)
    with closing(Store(state)) as store:
        start = time.perf_counter()
        (rule,) = learn(store, load_config(PAPER_CONFIG)).rules
        seconds = time.perf_counter() - start
    figure = f"its retrain takes {seconds:.1f} s, and EDA leaves {rule.net_gain:.0%} less than CFS"
    targets.check(figure, "under 30 s", seconds < 30)


def known_domain_bounds(model):
    """Return the daily bound of the median known domain, of the 100 widest, and of the widest."""
    _, daily = baselines_by_bound(model, "domain")
    return np.median(daily), np.exp(np.log(daily[:100]).mean()), daily[0]


def check_budget(logs, folder, targets):
    state, settings = folder / "budget", folder / "site.yaml"
    lines("train", *logs[:18], "--state", state, "--config", settings)
    with closing(Store(state)) as store:
        model = store.model()
        # The fixed rule gives every known domain the ceiling that the configuration sets.
        with mock.patch("dnsguard.train.trainer.has_context", return_value=False):
            fixed = known_domain_bounds(learn(store, replace(load_config(settings), views=TOTALS)))
    bounds, (median, *widest) = bounds_of(model), known_domain_bounds(model)
    leak, client = bounds.leak, bounds.ordinary_client
    targets.check(f"the leak bound is {leak:,.0f} B a day", "1,000, goal 400", leak <= 1000)
    figure = f"the median known domain's is {median:,.0f} B, and {fixed[0]:,.0f} by the fixed rule"
    targets.check(figure, "3,000, goal 1,000", median <= 3000)
    for name, own, by_rule in zip(
        ("100 widest have", "widest has"), widest, fixed[1:], strict=True
    ):
        figure = f"the {name} {own:,.0f} B, and {by_rule:,.0f} by the fixed rule"
        targets.check(figure, "a half, goal a quarter", own <= by_rule / 2)
    targets.check(f"an ordinary client's is {client:,.0f} B a day", "25,000", client <= 25_000)
    counts = incident_counts(*logs[18:], "--state", state, "--config", settings)
    rate = 4 * sum(counts) / len(SEEDS)
    figure = f"hours 18 to 23 open {rate:.1f} incidents a day, over {len(SEEDS)} seeds"
    targets.check(figure, BUDGET, rate <= BUDGET)


def check_rotations(logs, folder, targets):
    """Hours 18 to 23 are quiet, so hold out each quarter of the day in turn."""
    day, config = Batch.join(list(Inputs(logs))), load_config(folder / "site.yaml")
    midnight, bounds = int(np.median(day.rows["time"])) // DAY * DAY, []
    opened = continued = 0
    for quarter in range(4):
        rows = day.rows.copy()
        rows["time"] = midnight + (rows["time"] + quarter * DAY // 4) % DAY
        turned = Batch(rows, day.text).sorted_by_time()
        cut = np.searchsorted(turned.rows["time"], midnight + 3 * DAY // 4)
        with closing(Store(folder / f"turn-{quarter}", access="write")) as store:
            _, flagged = record_history(turned[:cut].slices(BATCH_ROWS), store, config)
            model, recorder = learn(store, config), ProbabilityRecorder()
            pipeline = Pipeline(config, model, store.secret, detector=recorder)
            list(pipeline.run(turned[cut:].slices(BATCH_ROWS), store.checkpoint_for_replay()))
        bounds.append(f"{bounds_of(model).leak:,.0f}")
        for (key, _), rises in recorder.rises.items():
            opened += rises[-1][1] * (key not in flagged)
            continued += rises[-1][1] * (key in flagged)
    figure = f"each quarter held out in turn: {opened:.1f} a day, at {' / '.join(bounds)} B"
    targets.check(figure, BUDGET, opened <= BUDGET)
    print(f"        and {continued:.1f} on keys whose incidents from training are still open")


def check_starter(logs, folder, targets):
    leak = bounds_of(Model.load(STARTER_PATH)).leak
    targets.check(f"untrained, the leak bound is {leak:,.0f} B", "1,500, goal 800", leak <= 1500)
    figure = f"so 20 new domains from one host carry at most {20 * leak:,.0f} B"
    targets.check(figure, "25,000, goal 10,000", 20 * leak <= 25_000)
    for case, options in (("as it is", {}), ("in random case", {"change_name": in_random_case})):
        capture = as_pcap(logs, folder / "day.pcap", **options)
        counts = incident_counts(capture, "--config", folder / "site.yaml")
        figure = f"untrained, the day {case} opens {min(counts)} to {max(counts)} incidents"
        targets.check(f"{figure}, {np.mean(counts):.1f} on average", "at most 5", max(counts) <= 5)


def main(logs, ranking):
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        settings = {"incidents_per_day": BUDGET, "popular_domains": str(Path(ranking).absolute())}
        Path(folder, "site.yaml").write_text(json.dumps(settings))
        for check in (check_paper, check_budget, check_rotations, check_starter):
            check(hourly_logs(logs), Path(folder), targets)
    targets.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
