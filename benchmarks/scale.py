"""`python -m benchmarks.scale LOGS [RANKING]`: a synthetic day at 1 and 10 times the traffic."""

import ctypes
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.campus import Targets, megabytes
from dnsguard.config import Config
from dnsguard.core.batch import Batch
from dnsguard.evaluate.poisoning.days import SyntheticDays, keeping_tiers
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.ingest.sink import BATCH_ROWS
from dnsguard.store.store import Store
from dnsguard.train.recording import record_history


def measure(days, times, config):
    """Seconds of CPU a million queries, and megabytes of further memory and of disk."""
    day = Batch.join([days.day(0) for _ in range(times)]).sorted_by_time()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before, start = megabytes("self"), time.process_time()
    with tempfile.TemporaryDirectory() as folder, Store(Path(folder), access="write") as store:
        record_history(day.slices(BATCH_ROWS), store, config)
        cost = (time.process_time() - start) / len(day) * 1e6
        figures = cost, megabytes("self") - before, store.size() / 1e6
    print(
        f"{len(day) / 1e6:.1f} M queries:",
        "{:.2f} s a million, {:.0f} MB, a state of {:.0f} MB".format(*figures),
    )
    return figures


def main(logs, ranking=Config.popular_domains):
    days, targets = SyntheticDays(Batch.join(list(Inputs([logs]))), 1), Targets()
    with keeping_tiers(Config(popular_domains=ranking), 1 + 10, days) as config:
        cost, _, _ = measure(days, 1, config)
        large_cost, memory, size = measure(days, 10, config)
    targets.check(
        f"a query costs {large_cost / cost:.2f} times as much", 1.5, large_cost < 1.5 * cost
    )
    targets.check(f"{memory:.0f} MB of memory", "under 1 GiB", memory < 1000)
    targets.check(f"{size:.0f} MB of state", "under state_mib", size < Config.state_mib)
    targets.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
