"""`python -m benchmarks.floods`, as root: the real daemon under floods, with a tunnel in each.

Its model has as many baselines as one can have, and another as large takes over in mid-flood.
"""

import tempfile
import threading
from pathlib import Path

import numpy as np

from benchmarks.campus import Targets, megabytes
from benchmarks.live import send
from benchmarks.shapes import CLIENT, records
from dnsguard.core.keys import domain_key
from dnsguard.core.tiers import TIERS
from dnsguard.core.windows import FEATURES
from dnsguard.model.model import Learning, Model, Rule
from dnsguard.model.views import DEFAULT_VIEWS
from dnsguard.train.baselines import MAX_BASELINES
from tests.helpers.lab import Daemon, Lab, stop
from tests.helpers.support import run
from tests.helpers.traffic import name

RATE, CAP_MEGABYTES, TUNNEL_QUERIES = 200_000, 2**30 / 1e6, 400
# Each is a name, whose X are random, a number of packets, and whether each has a client of its own.
FLOODS = {
    "10 M domains": ("a.XXXXXXXXXXXX.com", 10**7, False),
    "2 M clients": ("www.examplesite.com", 2 * 10**6, True),
    "10 M names under one key": ("XXXXXXXXXX.big.com", 10**7, False),
    "2 M domains, each from a new client": ("a.XXXXXXXXXXXX.com", 2 * 10**6, True),
}


def write_flood(path, text, count, is_spoofed):
    random = np.random.default_rng(1)
    header, flood = records(path, text, count, random)
    if is_spoofed:
        flood[:, CLIENT + 1 : CLIENT + 4] = (
            np.arange(count, dtype=">u4").view("u1").reshape(-1, 4)[:, 1:]
        )
    _, leak = records(path, "X" * 48 + ".leak.net", TUNNEL_QUERIES, random, "192.168.1.10")
    with path.open("wb") as file:
        file.write(header)
        file.write(flood[: count // 2])  # The tunnel starts once the tables are full.
        for part, record in zip(np.array_split(flood[count // 2 :], len(leak)), leak, strict=True):
            file.writelines([part, record])


def largest_model():
    tier_rooms = np.tile([0.0, 2000], (len(TIERS), 1))
    rules = tuple(Rule(view, 2000, 20_000, tier_rooms=tier_rooms) for view in DEFAULT_VIEWS)
    keys = [domain_key(name(f"familiar-{number}.com")) for number in range(MAX_BASELINES)]
    baselines = np.ones((len(keys), len(rules), len(FEATURES)), np.float32)
    rooms = np.tile(np.float32([3, 20_000]), (len(keys), len(rules), 1))
    return Model(rules, "day", 3, keys, baselines, Learning(is_starter=False), rooms=rooms)


def main():
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        with (model := lab.folder / "model.npz").open("wb") as file:
            largest_model().save(file)
        for port, (title, flood) in enumerate(FLOODS.items(), 9000):
            write_flood(pcap := lab.folder / "flood.pcap", *flood)
            importing = "model", "import", model, "--state", lab.folder / f"state-{port}"
            run(*importing)
            daemon = Daemon(lab, port=port)
            (swap := threading.Timer(0.75 * flood[1] / RATE, run, importing)).start()
            sent, _ = send(lab, pcap, RATE)
            swap.join()
            daemon.reaches("dnsguard_model_generation", 2, 60)
            daemon.reaches("dnsguard_windows_total", 1, 60)
            metrics, peak = lab.outside.metrics(port), megabytes(daemon.process.pid)
            stop(daemon.process)
            lost = metrics["dnsguard_packets_dropped_total"]
            is_caught = any("under leak.net" in event["message"] for event in daemon.events())
            size = sum(path.stat().st_size for path in daemon.state.rglob("*")) / 1e6
            targets.check(
                f"{title}: {peak:.0f} MB, a state of {size:.0f} MB, {lost:,.0f} of {sent:,} lost, "
                f"the tunnel {'caught' if is_caught else 'missed'}",
                "under 1 GiB, caught, and degraded if any are lost",
                peak < CAP_MEGABYTES
                and is_caught
                and bool(lost) <= metrics["dnsguard_leak_bound_degraded"],
            )
    targets.exit()


if __name__ == "__main__":
    main()
