"""`python -m benchmarks.detection LOGS`: false alarms and bounds, learning on hours 0 to 17."""

import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.campus import DAY, DNSGUARD, PAPER_CONFIG, Targets, as_pcap, hourly_logs
from dnsguard.config import Config, load_config
from dnsguard.core.batch import Batch
from dnsguard.evaluate.simulation import Simulation
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.ingest.sink import BATCH_ROWS
from dnsguard.model.bounds import bounds_of
from dnsguard.store.store import Store
from dnsguard.train.recording import record_history
from dnsguard.train.trainer import learn

BUDGET = 2.5
SEEDS = range(1, 21)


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
    share = sum(line.endswith("1") for line in windows) / len(windows)
    figure = f"paper.yaml flags {share:.2%} of {len(windows):,} held-out windows"
    targets.check(figure, "4% to 6%", 0.04 <= share <= 0.06)
    with closing(Store(state)) as store:
        start = time.perf_counter()
        (rule,) = learn(store, load_config(PAPER_CONFIG)).rules
        seconds = time.perf_counter() - start
    figure = f"its retrain takes {seconds:.1f} s, and EDA leaves {rule.net_gain:.0%} less than CFS"
    targets.check(figure, "under 30 s", seconds < 30)


def check_budget(logs, folder, targets):
    state, config = folder / "budget", folder / "budget.yaml"
    config.write_text(f"incidents_per_day: {BUDGET}\n")
    lines("train", *logs[:18], "--state", state, "--config", config)
    facts = json.loads(lines("model", "show", "--state", state, "--json")[0])
    leak, client = facts["leak_bound_bytes_per_day"], facts["ordinary_client_bytes_per_day"]
    targets.check(
        f"the leak bound is {leak:,.0f} B a day", "5,000, with a goal of 1,000", leak <= 5000
    )
    targets.check(f"an ordinary client's is {client:,.0f} B a day", "25,000", client <= 25_000)
    rate = 4 * sum(incident_counts(*logs[18:], "--state", state)) / len(SEEDS)
    figure = f"hours 18 to 23 open {rate:.1f} incidents a day, over {len(SEEDS)} seeds"
    targets.check(figure, BUDGET, rate <= BUDGET)


def check_rotations(logs, folder, targets):
    """Hours 18 to 23 are quiet, so hold out each quarter of the day in turn."""
    day, config = Batch.join(list(Inputs(logs))), Config(incidents_per_day=BUDGET)
    midnight, bounds, expected = int(np.median(day.rows["time"])) // DAY * DAY, [], 0
    for quarter in range(4):
        rows = day.rows.copy()
        rows["time"] = midnight + (rows["time"] + quarter * DAY // 4) % DAY
        turned = Batch(rows, day.text).sorted_by_time()
        cut = np.searchsorted(turned.rows["time"], midnight + 3 * DAY // 4)
        with closing(Store(folder / f"turn-{quarter}", access="write")) as store:
            record_history(turned[:cut].slices(BATCH_ROWS), store, config)
            model = learn(store, config)
            trial = Simulation(config, store.secret, store.checkpoint(), turned[cut:])
        bounds.append(f"{bounds_of(model).leak:,.0f}")
        expected += trial.false_incidents(model)
    figure = f"each quarter held out in turn: {expected:.1f} a day, at {' / '.join(bounds)} B"
    targets.check(figure, BUDGET, expected <= BUDGET)


def check_starter(logs, folder, targets):
    for case, options in (("as it is", {}), ("in random case", {"change_name": in_random_case})):
        counts = incident_counts(as_pcap(logs, folder / "day.pcap", **options))
        figure = f"untrained, the day {case} opens {min(counts)} to {max(counts)} incidents"
        targets.check(figure, "at most 5", max(counts) <= 5)


def main(logs):
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        for check in (check_paper, check_budget, check_rotations, check_starter):
            check(hourly_logs(logs), Path(folder), targets)
    targets.exit()


if __name__ == "__main__":
    main(sys.argv[1])
