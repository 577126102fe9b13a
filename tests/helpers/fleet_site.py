"""A real NATS server and a detector on the lab's outside host, and three sensors on their own."""

import json
import subprocess
import time

from dnsguard.config import Fleet
from dnsguard.fleet.source import FleetSource
from dnsguard.ingest.live.feed import Feed
from tests.helpers.lab import DNSGUARD, Daemon, wait_for
from tests.helpers.support import SECRET, names

NAMES = ("north", "south", "west")


class Site:
    def __init__(self, lab):
        self.lab, self.folder = lab, lab.folder
        self.branches = {name: lab.add_branch() for name in NAMES}
        self.start_server()

    def start_server(self):
        self.server = self.lab.outside.start(
            "nats-server", "--jetstream", "--store_dir", self.folder / "nats", "--http_port", 8222
        )
        wait_for(lambda: self.lab.outside.is_listening(4222))

    def detector(self, settings="fleet: {wait_seconds: 5}", *options, port=9853):
        return Daemon(self.lab, settings, ["--from", "nats://127.0.0.1:4222", *options], port)

    def forward(self, name, *arguments, before=(), **options):
        host, server = self.branches[name]
        with (self.folder / f"{name}.log").open("a") as log:
            return host.start(
                *(*before, *DNSGUARD, "forward", *arguments, "--to", f"nats://{server}:4222"),
                *("--sensor", name, "--spool", self.folder / f"{name}.spool"),
                **{"stderr": log, "stdout": subprocess.DEVNULL} | options,
            )

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def monitoring(self):
        url = "http://127.0.0.1:8222/jsz?consumers=true"
        return json.loads(self.lab.outside.run("curl", "-s", "--noproxy", "*", url).stdout)

    def stream(self):
        return self.monitoring()["account_details"][0]["stream_detail"][0]


def incidents(events):
    """What a fleet must agree on with a replay."""
    opened = (event for event in events if event["event"]["action"] == "incident-opened")
    return sorted(
        (event["dnsguard"]["incident"]["id"], event["@timestamp"], event["source"]["ip"])
        for event in opened
    )


class Detector:
    def __init__(self, server, positions=None, wait_seconds=1):
        settings = Fleet(server.url)
        object.__setattr__(settings, "wait_seconds", wait_seconds)  # It may be under the least.
        self.source = FleetSource(settings, SECRET, positions or {})
        self.feed = Feed([self.source], positions)
        self.batches = iter(self.feed)

    def names(self, count):
        found, deadline = [], time.monotonic() + 30
        while len(found) < count and time.monotonic() < deadline:
            found += names(next(self.batches))
        return found

    def stop(self):
        self.feed.stop()
        *rest, last = self.batches
        assert not sum(map(len, rest))
        self.feed.acknowledge(last.positions)
        return last.positions
