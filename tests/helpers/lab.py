"""Two network namespaces joined by a veth pair, with no route out, and real programs in them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import AbstractContextManager
from pathlib import Path

from dnsguard.evaluate.pcap_writer import write_capture

INSIDE, OUTSIDE = "10.53.0.1", "10.53.0.2"
DNSGUARD = [sys.executable, "-m", "dnsguard"]


def wait_for(condition, seconds=30.0):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s")
        time.sleep(0.1)
    return value


def what_is_missing(*programs):
    if os.geteuid():
        return "root"
    return ", ".join(name for name in ("ip", *programs) if not shutil.which(name))


class Host:
    def __init__(self, name, processes):
        self.name, self._processes = name, processes

    def command(self, *words):
        return ["ip", "netns", "exec", self.name, *map(str, words)]

    def run(self, *words, check=True, **options):
        return subprocess.run(
            self.command(*words), check=check, capture_output=True, timeout=300, **options
        )

    def start(self, *words, **options):
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        self._processes.append(subprocess.Popen(self.command(*words), **quiet | options))
        return self._processes[-1]

    def is_listening(self, port, address=""):
        return self.run("ss", "-Hltun", f"src {address}:{port}").stdout

    def has_address(self, address):
        return address.encode() in self.run("ip", "address").stdout

    def wait_for_carrier(self, link):
        """The kernel tells of it up to a second late, and a sensor counts that time as a loss."""
        wait_for(lambda: b"state UP" in self.run("ip", "link", "show", link).stdout)

    def metrics(self, port=9853):
        """Each sample's value by its name and labels; empty until the daemon serves them."""
        page = self.run(
            "curl", "-s", "--noproxy", "*", f"http://127.0.0.1:{port}/metrics", check=False
        )
        lines = (line for line in page.stdout.decode().splitlines() if not line.startswith("#"))
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}


class Lab(AbstractContextManager):
    """`inside` has the interface `va`, and `outside` has `vb`."""

    def __init__(self, folder: Path):
        self.folder, self._processes, self._branches = folder, [], []
        self.inside, self.outside = (
            Host(f"dnsguard-{os.getpid()}-{side}", self._processes) for side in "ab"
        )

    def __enter__(self):
        inside, outside = self.inside, self.outside
        try:
            for host in (inside, outside):
                subprocess.run(["ip", "netns", "add", host.name], check=True)
            inside.run(*f"ip link add va type veth peer name vb netns {outside.name}".split())
            for host, link, address in ((inside, "va", INSIDE), (outside, "vb", OUTSIDE)):
                host.run("ip", "link", "set", link, "addrgenmode", "none")  # No IPv6 chatter.
                host.run("ip", "address", "add", f"{address}/24", "dev", link)
                host.run("ip", "link", "set", link, "up")
                host.run("ip", "link", "set", "lo", "up")
            inside.wait_for_carrier("va")
            outside.wait_for_carrier("vb")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in reversed(self._processes):
            stop(process)
        for host in (self.inside, self.outside, *self._branches):
            subprocess.run(["ip", "netns", "del", host.name], check=False)

    def add_branch(self):
        """Another host, whose `uplink` reaches `outside` at the address that comes with it."""
        number = len(self._branches) + 1
        host = Host(f"dnsguard-{os.getpid()}-{number}", self._processes)
        self._branches.append(host)
        subprocess.run(["ip", "netns", "add", host.name], check=True)
        host.run(
            *f"ip link add uplink type veth peer name v{number} netns {self.outside.name}".split()
        )
        for end, link, last in ((host, "uplink", 1), (self.outside, f"v{number}", 2)):
            end.run("ip", "address", "add", f"10.53.{number}.{last}/24", "dev", link)
            end.run("ip", "link", "set", link, "up")
        host.run("ip", "link", "set", "lo", "up")
        host.wait_for_carrier("uplink")
        return host, f"10.53.{number}.2"

    def start_iodine(self, domain, server=OUTSIDE):
        """Return a function that sends bytes through the tunnel, and gives back what arrived."""
        self.outside.start("iodined", "-f", "-P", "lab", "-l", server, "172.31.53.1/27", domain)
        wait_for(lambda: self.outside.has_address("172.31.53.1"))
        wait_for(lambda: self.outside.is_listening(53, server))
        self.inside.start("iodine", "-f", "-r", "-P", "lab", OUTSIDE, domain)
        wait_for(lambda: self.inside.has_address("172.31.53.2"))
        return lambda data: self._send(data, "172.31.53.1", "172.31.53.1:9000")

    def start_dns2tcp(self, domain, server=OUTSIDE):
        settings = self.folder / "dns2tcpd.conf"
        settings.write_text(
            f"listen = {server}\nport = 53\ndomain = {domain}\nkey = lab\n"
            "resources = sink:127.0.0.1:9000\n"
        )
        self.outside.start("dns2tcpd", "-F", "-f", settings)
        wait_for(lambda: self.outside.is_listening(53, server))
        self.inside.start("dns2tcpc", "-z", domain, "-k", "lab", "-r", "sink", "-l", 9001, OUTSIDE)
        wait_for(lambda: self.inside.is_listening(9001))
        return lambda data: self._send(data, "127.0.0.1", "127.0.0.1:9001")

    def _send(self, data, sink_address, entrance):
        arrived = self.folder / "arrived"
        arrived.write_bytes(b"")
        listen = f"TCP-LISTEN:9000,bind={sink_address},reuseaddr"
        sink = self.outside.start("socat", "-u", listen, f"CREATE:{arrived}")
        wait_for(lambda: self.outside.is_listening(9000))
        sender = self.inside.start("socat", "-u", "-", f"TCP:{entrance}", stdin=subprocess.PIPE)
        sender.stdin.write(data)
        sender.stdin.flush()  # Kept open, since dns2tcp drops what is in flight at a close.
        wait_for(lambda: arrived.stat().st_size >= len(data), 60)
        sender.stdin.close()
        stop(sender)
        stop(sink)
        return arrived.read_bytes()


class Daemon:
    """`dnsguard run` on the outside host. Its files and its metrics are told apart by `port`."""

    def __init__(self, lab, settings="", sources=("--interface", "vb"), port=9853, **options):
        self.lab, self.port, self.state = lab, port, lab.folder / f"state-{port}"
        self.config, self._events, self._log = (
            lab.folder / f"{name}-{port}" for name in ("config", "events", "log")
        )
        self.config.write_text(settings)
        arguments = "--state", self.state, "--config", self.config, "--metrics", f"127.0.0.1:{port}"
        with self._events.open("w") as out, self._log.open("w") as log:
            self.process = lab.outside.start(
                *DNSGUARD, "run", *sources, *arguments, stdout=out, stderr=log, **options
            )
        wait_for(lambda: lab.outside.metrics(port) or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.log()

    def events(self):
        return [json.loads(line) for line in self._events.read_text().splitlines()]

    def log(self):
        return self._log.read_text()

    def reaches(self, metric, value, seconds=30):
        return wait_for(lambda: self.lab.outside.metrics(self.port)[metric] >= value, seconds)


def stop(process):
    process.send_signal(signal.SIGTERM)
    try:
        return process.wait(20)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()


QUERIES, GENERATION = "dnsguard_queries_total", "dnsguard_model_generation"


def send(lab, packets, *options):
    write_capture(lab.folder / "sent.pcap", packets)
    lab.inside.run("tcpreplay", "-i", "va", *(options or ["--pps", 5000]), lab.folder / "sent.pcap")
