"""`python -m benchmarks.live LOGS`, as root: the real daemon on a veth pair, at rising rates."""

import re
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.twin import DNSGUARD, Targets, as_pcap
from tests.lab import Lab, stop, wait_for

RATES = (200_000, 400_000, 800_000, None)  # None is as fast as tcpreplay can send.


def measure(lab, pcap, rate):
    state = lab.folder / f"state-{rate}"
    daemon = lab.outside.start(DNSGUARD, "run", "--interface", "vb", "--state", state)
    wait_for(lab.outside.metrics, 90)
    pace = ["--pps", rate] if rate else ["--topspeed"]
    report = lab.inside.run("tcpreplay", "-i", "va", "--preload-pcap", *pace, pcap).stdout.decode()
    sent = int(re.search(r"Successful packets:\s+(\d+)", report)[1])
    reached = float(re.search(r"([\d.]+) pps", report)[1])
    time.sleep(3)
    read = lab.outside.metrics()["dnsguard_queries_total"]
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{daemon.pid}/status").read_text())[1])
    stop(daemon)
    return reached, sent, sent - int(read), peak * 1024 / 1e6


def main(logs):
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        pcap = as_pcap([logs], lab.folder / "day.pcap")
        for rate in RATES:
            reached, sent, lost, megabytes = measure(lab, pcap, rate)
            figure = (
                f"{reached:,.0f} a second: {lost:,} of {sent:,} lost, {megabytes:.0f} MB at most"
            )
            if rate == RATES[0]:
                is_met = reached >= 0.99 * rate and not lost and megabytes < 400
                targets.check(figure, "none lost at 200,000, in under 400 MB", is_met)
            else:
                print(f"        {figure}", flush=True)
    targets.exit()


if __name__ == "__main__":
    main(sys.argv[1])
