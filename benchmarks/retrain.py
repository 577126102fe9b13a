"""`python -m benchmarks.retrain LOGS [RANKING]`, as root: a full retrain, under traffic.

The history is the learning week and the nine days after it, each the size of the twin.
"""

import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.campus import DAY, Targets, as_pcap, megabytes
from benchmarks.live import send
from dnsguard.config import Config
from dnsguard.core.batch import Batch
from dnsguard.evaluate.poisoning.days import SyntheticDays, keeping_tiers
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.ingest.sink import BATCH_ROWS
from dnsguard.store.store import Store
from dnsguard.train.promotion import retrain
from dnsguard.train.recording import record_history
from tests.helpers.kills import workers_of
from tests.helpers.lab import Daemon, Lab

DAYS, RATE = 16, 100_000


def main(logs, ranking=Config.popular_domains):
    days, targets = SyntheticDays(Batch.join(list(Inputs([logs]))), 1), Targets()
    days.midnight = time.time_ns() // DAY * DAY - DAYS * DAY
    with (
        keeping_tiers(Config(popular_domains=ranking), DAYS, days) as config,
        tempfile.TemporaryDirectory() as folder,
        Lab(Path(folder)) as lab,
    ):
        with Store(lab.folder / "state-9853", access="write") as store:
            batches = (part for n in range(DAYS) for part in days.day(n).slices(BATCH_ROWS))
            record_history(batches, store, config)
            retrain(store, config, int(time.time()))
        settings = f"popular_domains: {config.popular_domains}\n"
        pcap, daemon = as_pcap([logs], lab.folder / "day.pcap"), Daemon(lab, settings)
        with ThreadPoolExecutor() as sender:
            sending = sender.submit(send, lab, pcap, RATE)
            daemon.reaches("dnsguard_queries_total", 1)
            daemon.config.write_text(settings + "incidents_per_day: 2.5")
            daemon.process.send_signal(signal.SIGHUP)
            peak = 0
            while lab.outside.metrics()["dnsguard_retrain_duration_seconds"] == 0:
                peak = max([peak, *map(megabytes, workers_of(daemon.process))])
                time.sleep(0.2)
            was_under_traffic = not sending.done()
        sent, _ = sending.result()
        metrics = lab.outside.metrics()
        lost = sent - metrics["dnsguard_queries_total"]
        seconds, own = metrics["dnsguard_retrain_duration_seconds"], megabytes(daemon.process.pid)
    is_promoted = metrics["dnsguard_model_generation"] == 2
    targets.check(f"the retrain takes {seconds:.0f} s", 120, is_promoted and seconds < 120)
    targets.check(f"and {peak:,.0f} MB, beside the daemon's {own:.0f}", "2,000", peak < 2000)
    targets.check(
        f"{lost:,.0f} of {sent:,} lost at {RATE:,} a second", 0, was_under_traffic and not lost
    )
    targets.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
