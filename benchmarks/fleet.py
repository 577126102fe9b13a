"""`python -m benchmarks.fleet CAPTURE`: a pcap dealt to three sensors, against one replay of it.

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

import numpy as np

from benchmarks.twin import DNSGUARD, Targets
from dnsguard.fleet.forwarder import BATCH_SECONDS
from dnsguard.fleet.wire import Flags, pack
from dnsguard.ingest.inputs import Inputs
from dnsguard.ingest.sink import Tally
from dnsguard.records import SECOND
from tests.fleet.site import NAMES, Site, incidents
from tests.lab import Lab, stop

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


def live_bytes(path, every=50):
    """What a live forwarder would put in its messages, from a sample of them."""
    size = count = 0
    for batch in Inputs([path]):
        cuts = np.flatnonzero(np.diff(batch.rows["time"] // (BATCH_SECONDS * SECOND))) + 1
        for start, end in list(itertools.pairwise(cuts))[::every]:
            size += sum(len(m) for m, _ in pack(batch[start:end], Tally(), Flags.LIVE, 0))
            count += end - start
    return size / count


def main(capture):
    targets, inputs = Targets(), Inputs([capture])
    total = sum(1 for _ in inputs) and inputs.tally.used
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        site, parts = Site(lab), deal(capture, lab.folder)
        forwarders = [site.forward(name, part) for name, part in zip(NAMES, parts, strict=True)]
        assert [forwarder.wait() for forwarder in forwarders] == [0, 0, 0]
        each = sum(link_bytes(host) for host, _ in site.branches.values()) / total
        targets.check(f"{each:.1f} bytes a query on the wire", "under 30", each < 30)
        print(
            f"        live, a third of it: {live_bytes(parts[0]):.1f} in messages, with no headers"
        )
        time.sleep(5)  # For so long, a detector expects more sensors to start.

        seconds, cpu, events = min((timed_replay(capture) for _ in range(3)), key=lambda r: r[0])
        daemon = site.detector("", "--seed", "1")
        started = time.monotonic()
        daemon.reaches(QUERIES, total, 300)
        own_seconds, own_cpu = time.monotonic() - started, cpu_seconds(daemon.process)
        counted = lab.outside.metrics()[QUERIES]
        peak = Path(f"/proc/{daemon.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]
        stop(daemon.process)
        print(f"        {total / own_seconds / 1e6:.1f} M queries/s, in {int(peak) // 1024} MiB")
        for kind, own, other in (("once up", own_seconds, seconds), ("of CPU", own_cpu, cpu)):
            figure = f"{own:.2f} s {kind}, and {other:.2f} s for a replay"
            targets.check(figure, "at most twice", own <= 2 * other)
        targets.check(f"{counted:,.0f} queries", f"{total:,}", counted == total)
        found, expected = incidents(daemon.events()), incidents(events)
        targets.check(f"{len(found)} incidents", f"the replay's {len(expected)}", found == expected)
    targets.exit()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
