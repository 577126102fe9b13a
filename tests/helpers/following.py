"""The real daemon on a log that the test writes. It needs no root, and reaches only loopback."""

import json
import signal
import socket
import subprocess
import time
import urllib.request

import yaml

from dnsguard.core.addresses import address_text
from dnsguard.core.names import labels_of
from tests.helpers.lab import DNSGUARD, stop, wait_for
from tests.helpers.support import json_lines, run

HEADER = "#fields\tts\tid.orig_h\tid.orig_p\tid.resp_h\tid.resp_p\tquery\tqtype\n"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def zeek_line(packet, seconds):
    labels = labels_of(packet.question.name)
    name = ".".join(
        "".join(chr(c) if chr(c).isalnum() and c < 128 else f"\\x{c:02x}" for c in x)
        for x in labels
    )
    ends = address_text(packet.client), packet.port, address_text(packet.server), 53
    return "\t".join(map(str, (f"{seconds:.6f}", *ends, name, packet.question.type))) + "\n"


class Following:
    def __init__(self, folder):
        self.folder, self.state, self.process = folder, folder / "state", None
        self.config, self.port = folder / "config.yaml", free_port()
        (folder / "dns.log").write_text(HEADER)
        self.configure()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.kill()

    def configure(self, **settings):
        usual = {"follow": str(self.folder / "dns.log"), "metrics": f"127.0.0.1:{self.port}"}
        self.config.write_text(yaml.safe_dump(usual | {"state": str(self.state)} | settings))

    def start(self, *before, **options):
        with (self.folder / "events").open("a") as out, (self.folder / "log").open("a") as log:
            command = [*before, *DNSGUARD, "run", "--config", self.config]
            self.process = subprocess.Popen(command, **{"stdout": out, "stderr": log} | options)
        wait_for(lambda: self.metrics() or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.log()
        return self

    def stop(self):
        assert stop(self.process) == 0, self.log()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def reload(self, **settings):
        applied = 'dnsguard_reloads_total{outcome="applied"}'
        before = self.metrics()[applied]
        self.configure(**settings)
        self.process.send_signal(signal.SIGHUP)
        wait_for(lambda: self.metrics()[applied] > before)

    def write(self, packets, ahead=0):
        """As having all come just now."""
        with (self.folder / "dns.log").open("a") as log:
            log.writelines(zeek_line(packet, time.time() + ahead) for packet in packets)

    def send(self, packets, ahead=0):
        """And wait until they are judged."""
        packets, before = list(packets), self.metrics()["dnsguard_queries_total"]
        self.write(packets, ahead)
        wait_for(lambda: self.metrics()["dnsguard_queries_total"] >= before + len(packets))
        time.sleep(0.5)

    def metrics(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            page = opener.open(f"http://127.0.0.1:{self.port}/metrics", timeout=10).read().decode()
        except OSError:
            return None
        pairs = (line.rsplit(" ", 1) for line in page.splitlines() if not line.startswith("#"))
        return {name: float(value) for name, value in pairs}

    def events(self, action=None):
        found = map(json.loads, (self.folder / "events").read_text().split("\n")[:-1])
        return [event for event in found if action in (None, event["event"]["action"])]

    def opened(self):
        return [
            event["dns"]["question"]["registered_domain"]
            for event in self.events("incident-opened")
        ]

    def log(self):
        return (self.folder / "log").read_text()

    def command(self, *arguments, **options):
        return run(*arguments, "--config", self.config, **options)

    def json(self, *arguments):
        return json_lines(*arguments, "--config", self.config)
