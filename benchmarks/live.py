"""`python -m benchmarks.live LOGS`, as root: the real daemon on a veth pair, at rising rates."""

import re
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.campus import Targets, as_pcap, megabytes
from tests.helpers.lab import Daemon, Lab, stop

RATES = (200_000, 400_000, 800_000, None)  # None is as fast as tcpreplay can send.


def send(lab, pcap, rate):
    """How many packets went, and at what rate. With no rate, as fast as tcpreplay can."""
    pace = ["--pps", rate] if rate else ["--topspeed"]
    report = lab.inside.run("tcpreplay", "-i", "va", "--preload-pcap", *pace, pcap).stdout.decode()
    time.sleep(3)
    return int(re.search(r"Successful packets:\s+(\d+)", report)[1]), float(
        re.search(r"([\d.]+) pps", report)[1]
    )


def measure(lab, pcap, rate):
    daemon = Daemon(lab, port=9000 + RATES.index(rate))
    sent, reached = send(lab, pcap, rate)
    read = lab.outside.metrics(daemon.port)["dnsguard_queries_total"]
    peak = megabytes(daemon.process.pid)
    stop(daemon.process)
    return reached, sent, sent - int(read), peak


def main(logs):
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        pcap = as_pcap([logs], lab.folder / "day.pcap")
        for rate in RATES:
            reached, sent, lost, peak = measure(lab, pcap, rate)
            figure = f"{reached:,.0f} a second: {lost:,} of {sent:,} lost, {peak:.0f} MB at most"
            if rate == RATES[0]:
                is_met = reached >= 0.99 * rate and not lost and peak < 400
                targets.check(figure, "none lost at 200,000, in under 400 MB", is_met)
            else:
                print(f"        {figure}", flush=True)
    targets.exit()


if __name__ == "__main__":
    main(sys.argv[1])
