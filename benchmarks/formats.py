"""`python -m benchmarks.formats LOGS`: what a query costs in each format, and how memory grows.

The same queries are written in every format and replayed. CPU time is counted less the start-up.
"""

import itertools
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.campus import DNSGUARD, Targets, hourly_logs
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.outputs.queries import query_lines
from tests.helpers import log_writers

QUERIES, ROUNDS = 1_000_000, 3
# A child's peak memory starts at its parent's, so a small process starts the one that is measured.
MEASURE = """
import os, sys
_, status, used = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1000, file=sys.stderr)
sys.exit(status > 0)
"""


def lookups(logs):
    source = random.Random(1)
    for batch in Inputs(hourly_logs(logs)[8:]):
        for line in bytes(query_lines(batch)).decode().splitlines():
            seconds, client, name, query_type = line.split("\t")
            numbers = int(query_type), source.randrange(1024, 2**16), source.randrange(2**16)
            yield log_writers.Lookup(float(seconds), client, name, *numbers)


def cost(*arguments):
    """The least CPU seconds and megabytes of a few runs."""
    command = [sys.executable, "-c", MEASURE, DNSGUARD, *arguments]
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "check": True}
    runs = [subprocess.run(command, **options).stderr.split()[-2:] for _ in range(ROUNDS)]
    return [min(map(float, figures)) for figures in zip(*runs, strict=True)]


def main(logs):
    day, targets, pcap_cost = list(itertools.islice(lookups(logs), QUERIES)), Targets(), None
    with tempfile.TemporaryDirectory() as folder:
        for writer in (log_writers.pcap, *log_writers.LOGS, log_writers.dnstap):
            tiny, half, whole = (
                log_writers.write(Path(folder, str(count)), writer, day[:count])
                for count in (100, QUERIES // 2, QUERIES)
            )
            (seconds, peak), half_peak = cost("replay", whole), cost("replay", half)[1]
            each = (seconds - cost("replay", tiny)[0]) / QUERIES
            pcap_cost, most = pcap_cost or each, 2 if writer is log_writers.zeek_tsv else 5
            figure = (
                f"{writer.__name__:10}{each * 1e9:5.0f} ns, {each / pcap_cost:.1f} times a pcap"
            )
            targets.check(figure, most, each <= most * pcap_cost)
            figure = f"{'':10}{peak:5.0f} MB, and {half_peak:.0f} MB for half the file"
            targets.check(figure, "within a quarter", peak <= 1.25 * half_peak)
    targets.exit()


if __name__ == "__main__":
    main(sys.argv[1])
