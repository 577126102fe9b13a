"""`python -m benchmarks.fleet LOGS`: a day dealt to three sensors, against one replay of it.

It needs root, for the namespaces. Bytes are counted on the sensors' links, both ways, with all
their headers.
"""

import itertools
import json
import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.campus import DNSGUARD, Targets, as_pcap
from dnsguard.core.batch import Batch
from dnsguard.fleet.forwarder import BATCH_SECONDS
from dnsguard.fleet.wire import Flags, pack
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.ingest.stats import ParseStats
from tests.helpers.fleet_site import NAMES, Site, incidents
from tests.helpers.lab import Lab, stop, wait_for

QUERIES = "dnsguard_queries_total"


def deal(capture, folder):
    """Packet by packet, so that every client and every domain is split."""
    paths = [folder / f"{name}.pcap" for name in NAMES]
    parts = [path.open("wb") for path in paths]
    with capture.open("rb") as file:
        header = file.read(24)
        for part in parts:
            part.write(header)
        for part in itertools.cycle(parts):
            if not (head := file.read(16)):
                break
            part.write(head + file.read(struct.unpack_from("<I", head, 8)[0]))
    for part in parts:
        part.close()
    return paths


def link_bytes(host):
    (link,) = json.loads(host.run("ip", "-json", "-stats", "link", "show", "uplink").stdout)
    return link["stats64"]["rx"]["bytes"] + link["stats64"]["tx"]["bytes"]


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def timed_replay(capture):
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    command = [DNSGUARD, "replay", capture, "--seed", "1", "--json"]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    seconds, after = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, sum(after[:2]) - sum(before[:2]), list(map(json.loads, lines))


def packed_bytes(batch):
    return sum(len(message) for message, _ in pack(batch, ParseStats(), Flags.LIVE, 0))


def live_bytes(path, headers):
    """By rate: a sample of the batches that a live forwarder would make, with their headers."""
    batches = list(Inputs([path]))[::4]
    for rows in (20, 60, 200, 2000):
        sample = [batch[:rows] for batch in batches]
        size = sum(packed_bytes(batch) + headers for batch in sample)
        yield rows / BATCH_SECONDS, size / sum(map(len, sample))


def timed_detector(site, port, total):
    """Seconds once up, of CPU in all, and to start; then peak MiB, queries and events."""
    started, daemon = time.monotonic(), site.detector("", "--seed", "1", port=port)
    up = time.monotonic()
    daemon.reaches(QUERIES, total, 300)
    seconds, cpu = time.monotonic() - up, cpu_seconds(daemon.process)
    counted = site.lab.outside.metrics(port)[QUERIES]
    peak = Path(f"/proc/{daemon.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
    stop(daemon.process)
    return seconds, cpu, up - started, int(peak) // 1024, counted, daemon.events()


def idle_bytes(site, seconds=5 * BATCH_SECONDS):
    """What a live batch costs on the link before it holds any query."""
    forwarder, host = site.forward(NAMES[0], "--interface", "lo"), site.branches[NAMES[0]][0]
    wait_for(lambda: "Forwarding" in site.log(NAMES[0]), 120)
    time.sleep(1)
    before = link_bytes(host), site.stream()["state"]["messages"]
    time.sleep(seconds)
    size, count = link_bytes(host) - before[0], site.stream()["state"]["messages"] - before[1]
    stop(forwarder)
    return size / count


def main(logs):
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        capture = as_pcap([logs], lab.folder / "day.pcap")
        total = sum(map(len, Inputs([capture])))
        site, parts = Site(lab), deal(capture, lab.folder)
        started = time.monotonic()
        forwarders = [site.forward(name, part) for name, part in zip(NAMES, parts, strict=True)]
        assert [forwarder.wait() for forwarder in forwarders] == [0, 0, 0]
        print(f"        the three forwarders take {time.monotonic() - started:.1f} s")
        each = sum(link_bytes(host) for host, _ in site.branches.values()) / total
        targets.check(f"{each:.1f} bytes a query on the wire", "under 30", each < 30)
        time.sleep(5)  # For so long, a detector expects more sensors to start.

        rounds = [(timed_replay(capture), timed_detector(site, 9853 + n, total)) for n in range(3)]
        replay, detector = (min(runs, key=lambda run: run[0]) for runs in zip(*rounds, strict=True))
        for kind, own, other in zip(("once up", "of CPU"), detector, replay, strict=False):
            figure = f"{own:.2f} s {kind}, and {other:.2f} s for a replay"
            targets.check(figure, "at most twice", own <= 2 * other)
        seconds, _, start, peak, counted, events = detector
        print(f"        {total / seconds / 1e6:.1f} M queries/s in {peak} MiB, after {start:.2f} s")
        targets.check(f"{counted:,.0f} queries", f"{total:,}", counted == total)
        found, expected = incidents(events), incidents(replay[2])
        targets.check(f"{len(found)} incidents", f"the replay's {len(expected)}", found == expected)

        headers = idle_bytes(site) - packed_bytes(Batch.join([]))
        for rate, size in live_bytes(parts[0], headers):
            print(f"        live at {rate:,.0f} queries/s: {size:.1f} bytes a query")
    targets.exit()


if __name__ == "__main__":
    main(sys.argv[1])
