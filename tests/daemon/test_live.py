"""The real daemon, in network namespaces of its own."""

import itertools
import json
import os
import random
import signal
import socket
import struct
import time
from datetime import datetime
from pathlib import Path

import pytest
from scapy.layers.inet import IP, TCP, UDP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt
from scapy.layers.l2 import Dot1AD, Dot1Q

from dnsguard.core.names import labels_of
from dnsguard.evaluate.pcap_writer import write_capture
from tests.helpers import log_writers
from tests.helpers.frames import ETHER, IPV4, WRAPPINGS, ask, pcap
from tests.helpers.lab import (
    DNSGUARD,
    GENERATION,
    INSIDE,
    QUERIES,
    Daemon,
    send,
    stop,
    wait_for,
    what_is_missing,
)
from tests.helpers.support import json_lines, run
from tests.helpers.traffic import CLIENT, MIDNIGHT, query, site, tunnel

MISSING = what_is_missing(
    "iodine", "iodined", "socat", "curl", "tcpreplay", "tcpdump", "prometheus", "promtool"
)
pytestmark = pytest.mark.skipif(bool(MISSING), reason=f"needs {MISSING}")


def test_a_real_tunnel_is_caught_and_scraped_and_a_retrain_takes_over(lab):
    # Yesterday's history, so that the daemon's own retrain has a game to solve.
    start_hour = (int(time.time()) - MIDNIGHT) // 3600 - 25
    write_capture(lab.folder / "history.pcap", site(24, start_hour))
    run("train", lab.folder / "history.pcap", "--state", lab.folder / "state-9853")
    daemon = Daemon(lab, "retrain_seconds: 5\nincidents_per_day: 2")
    scrape = {"job_name": "dnsguard", "static_configs": [{"targets": ["127.0.0.1:9853"]}]}
    settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}
    (lab.folder / "prometheus.yaml").write_text(json.dumps(settings))
    lab.outside.start(
        *("prometheus", f"--config.file={lab.folder}/prometheus.yaml"),
        *(f"--storage.tsdb.path={lab.folder}/tsdb", "--web.listen-address=127.0.0.1:9090"),
    )
    tcpdump = lab.outside.start(
        "tcpdump", "-Uni", "vb", "-Z", "root", "-w", lab.folder / "all.pcap", "udp dst port 53"
    )
    wait_for((lab.folder / "all.pcap").exists)

    started, leak = time.time(), lab.start_iodine("t.example.com")
    secret = random.Random(0).randbytes(20_000)
    assert leak(secret) == secret
    event = wait_for(
        lambda: [
            e for e in daemon.events() if "dns" in e and "registered_domain" in e["dns"]["question"]
        ],
        25,
    )[0]
    assert time.time() - started < 25
    assert started < datetime.fromisoformat(event["@timestamp"]).timestamp() < time.time()
    assert (event["dns"]["question"]["registered_domain"], event["source"]["ip"]) == (
        "example.com",
        INSIDE,
    )

    generation = lab.outside.metrics()[GENERATION]
    wait_for(lambda: leak(secret) == secret and lab.outside.metrics()[GENERATION] > generation, 180)
    (facts,) = json_lines("model", "show", "--state", daemon.state)
    assert (facts["incidents_per_day"], facts["starter"]) == (2, False)
    assert "torch" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()

    def scraped():
        ask = "promtool", "query", "instant", "http://127.0.0.1:9090"
        return lab.outside.run(*ask, "dnsguard_incidents_total > 0", check=False).stdout.strip()

    assert b'job="dnsguard"' in wait_for(scraped)
    page = lab.outside.run("curl", "-s", "--noproxy", "*", "http://127.0.0.1:9853/metrics").stdout
    lab.outside.run("promtool", "check", "metrics", input=page)
    assert all(name.startswith("dnsguard_") for name in lab.outside.metrics())
    assert b"example" not in page

    lab.inside.run("ip", "link", "set", "va", "down")
    time.sleep(2)
    stop(tcpdump)
    assert lab.outside.metrics()[QUERIES] == len(
        run("queries", lab.folder / "all.pcap").stdout.splitlines()
    )
    assert stop(daemon.process) == 0


@pytest.mark.parametrize("interface", ["vb", "any"])
def test_the_filter_passes_queries_of_every_shape_and_nothing_else(lab, interface):
    daemon, ipv6 = (
        Daemon(lab, "ports: [5300, 53]", ["--interface", interface]),
        IPv6(src="2001:db8::1", dst="2001:db8::2"),
    )
    links = [ETHER, ETHER / Dot1Q(vlan=5), ETHER / Dot1AD(vlan=5) / Dot1Q(vlan=6)]
    networks = [
        IPV4,
        IP(src=IPV4.src, dst=IPV4.dst, options=b"\1" * 4),
        ipv6,
        ipv6 / IPv6ExtHdrDestOpt(),
    ]
    asks = (ask(f"{number}.example.com") for number in itertools.count())

    def frames(port):
        message = bytes(next(asks).payload)
        return [
            *(ETHER / ip / UDP(sport=4000, dport=123) / bytes(30) for ip in (IPV4, ipv6)),
            *(ETHER / ip / UDP(sport=53, dport=4000) / bytes(30) for ip in (IPV4, ipv6)),
            *(link / network / next(asks) for link in links for network in networks),
            *(wrap(IPV4 / next(asks)) for name, wrap in WRAPPINGS.items() if name != "snap"),
            *(ETHER / part for part in fragment(IPV4 / next(asks), 24)),
            ETHER / IPV4 / TCP(sport=port, dport=53) / (struct.pack(">H", len(message)) + message),
        ]

    for host, link, port in ((lab.inside, "va", 4000), (lab.outside, "vb", 4001)):  # And its own.
        (lab.folder / "shapes.pcap").write_bytes(pcap(frames(port), gap=0))
        host.run("tcpreplay", "-i", link, lab.folder / "shapes.pcap")
    assert stop(daemon.process) == 0
    assert "68 records read, 62 used, 6 skipped (4 response, 2 fragment)" in daemon.log()


def test_two_interfaces_and_a_log_feed_one_pipeline(lab):
    log, packets = lab.folder / "dns.log", list(tunnel("example.com", 15))
    daemon = Daemon(lab, f"interface: [vb, lo]\nfollow: {log}", sources=())
    send(lab, packets[:5])
    write_capture(lab.folder / "own.pcap", packets[5:10])
    lab.outside.run("tcpreplay", "-i", "lo", "--topspeed", lab.folder / "own.pcap")
    texts = (b".".join(labels_of(packet.question.name)).decode() for packet in packets[10:])
    log_writers.write(
        log, log_writers.unbound, (log_writers.Lookup(time.time(), CLIENT, t) for t in texts)
    )
    daemon.reaches(QUERIES, 15)
    (event,) = wait_for(daemon.events, 60)  # No two of the three have enough new names.
    assert event["source"]["ip"] == CLIENT


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_followed_log_counts_each_line_once_across_a_restart(lab, ending):
    log = lab.folder / "dns.log"

    def add(count):
        with log.open("a") as file:
            file.write(
                log_writers.unbound(log_writers.Lookup(time.time(), CLIENT, f"{count}.com")) * count
            )

    add(1000)
    daemon = Daemon(lab, sources=["--follow", log])
    add(1)
    daemon.reaches(QUERIES, 1)
    daemon.process.send_signal(ending)
    daemon.process.wait(20)
    add(20)
    log.rename(lab.folder / "dns.log.1")
    add(300)
    daemon = Daemon(lab, sources=["--follow", log])
    daemon.reaches(QUERIES, 320)
    assert stop(daemon.process) == 0
    # A kill loses the totals since the checkpoint, so their lines are read again.
    assert f" {320 + (ending == signal.SIGKILL)} used" in daemon.log()


@pytest.mark.parametrize("interface", ["lo", "any"])
def test_a_query_on_loopback_counts_once(lab, interface):
    daemon = Daemon(lab, sources=["--interface", interface])
    lab.outside.run("socat", "-u", "-", "UDP:127.0.0.1:53", input=bytes(ask().payload))
    assert stop(daemon.process) == 0
    assert "1 records read, 1 used" in daemon.log()


def test_an_interface_with_no_link_layer(lab):
    lab.outside.run("ip", "tuntap", "add", "tun0", "mode", "tun")
    lab.outside.run("ip", "address", "add", "10.54.0.1/24", "dev", "tun0")
    lab.outside.start("socat", "-u", "TUN,tun-name=tun0,iff-up", "/dev/null")
    wait_for(lambda: b"LOWER_UP" in lab.outside.run("ip", "link", "show", "tun0").stdout)
    daemon = Daemon(lab, sources=["--interface", "tun0"])
    lab.outside.run("socat", "-u", "-", "UDP:10.54.0.2:53", input=bytes(ask().payload))
    daemon.reaches(QUERIES, 1)
    lab.outside.run("ip", "link", "del", "tun0")
    wait_for(lambda: "tun0 is gone" in daemon.log())
    assert stop(daemon.process) == 0


def test_a_restart_neither_forgets_totals_nor_reopens_an_incident(lab):
    packets = list(tunnel("example.com", 180))
    for part, count in ((packets[:8], 0), (packets[8:16], 1), (packets[16:], 0)):
        daemon = Daemon(lab)
        send(lab, part)
        assert stop(daemon.process) == 0
        assert (
            sum(event["event"]["action"] == "incident-opened" for event in daemon.events()) == count
        )


def test_reloads_a_hung_retrain_and_systemd_notices(lab, trained_state):
    trained_state.rename(lab.folder / "state-9853")  # So that a retrain takes a while.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(lab.folder / "notify"))
        systemd.settimeout(30)
        daemon = Daemon(lab, env=os.environ | {"NOTIFY_SOCKET": str(lab.folder / "notify")})
        assert [systemd.recv(99), systemd.recv(99)] == [b"READY=1", b"WATCHDOG=1"]

    daemon.config.write_text("phy: 1")
    daemon.process.send_signal(signal.SIGHUP)
    daemon.reaches('dnsguard_reloads_total{outcome="refused"}', 1)
    assert "nearest valid one is 'phi'" in daemon.log()

    daemon.config.write_text("retrain_timeout_seconds: 0.001\nring_mib: 8\nphi: 0.04")
    daemon.process.send_signal(signal.SIGHUP)
    daemon.reaches('dnsguard_retrains_total{outcome="timed_out"}', 1)
    assert "ring_mib takes a restart" in daemon.log()
    send(lab, tunnel("example.com", 100))
    assert wait_for(lambda: daemon.events()[1:])[0]["dnsguard"]["model"]["generation"] == 1

    daemon.config.write_text("incidents_per_day: 3")
    daemon.process.send_signal(signal.SIGHUP)
    daemon.reaches(GENERATION, 2, 120)
    assert json_lines("model", "show", "--state", daemon.state)[0]["incidents_per_day"] == 3


def test_lost_packets_are_counted_and_degrade_the_bound(lab):
    daemon = Daemon(lab, "ring_mib: 1")
    daemon.process.send_signal(signal.SIGSTOP)
    send(lab, [query(0, "example.com")] * 20_000, "--pps", 50_000)
    daemon.process.send_signal(signal.SIGCONT)
    daemon.reaches("dnsguard_leak_bound_degraded", 1)
    metrics = lab.outside.metrics()
    assert 0 < metrics["dnsguard_packets_dropped_total"] == 20_000 - metrics[QUERIES]


@pytest.mark.parametrize(
    ("before", "options", "cause"),
    [
        ([], ["--interface", "eth9"], "no interface 'eth9'. Give one of: any, lo, vb"),
        (["setpriv", "--bounding-set=-net_raw"], [], "CAP_NET_RAW"),
        ([], ["--follow", "/no/such/dns.log"], "Cannot read '/no/such/dns.log'"),
        ([], ["--follow", "/"], "not a plain file"),
        ([], ["--dnstap", "/no/such/socket"], "Cannot listen for dnstap"),
        ([], ["--metrics", "9853"], "--metrics must be HOST:PORT"),
        ([], ["--metrics", "10.53.0.77:9853"], "Cannot serve metrics"),
    ],
)
def test_what_stops_it_from_starting_gets_one_line(lab, before, options, cause):
    done = lab.outside.run(
        *before, *DNSGUARD, "run", "--state", lab.folder / "state", *options, check=False
    )
    assert (done.returncode, done.stdout) == (2, b"")
    (line,) = (x for x in done.stderr.decode().splitlines() if not x.startswith("Compiling"))
    assert cause in line
