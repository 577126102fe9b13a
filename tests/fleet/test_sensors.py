"""A real server, a detector, and three forwarders in namespaces of their own."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

from dnsguard.evaluate.pcap_writer import write_capture
from dnsguard.store.store import Store
from tests.helpers import traffic
from tests.helpers.fleet_site import NAMES, Site, incidents
from tests.helpers.following import HEADER, zeek_line
from tests.helpers.lab import stop, wait_for, what_is_missing
from tests.helpers.support import json_lines
from tests.helpers.traffic import LISTED, tunnel

MISSING = what_is_missing("nats-server", "curl", "tcpreplay")
FAKETIME = list(map(str, Path("/usr/lib").glob("*/faketime/libfaketime.so.1")))
pytestmark = pytest.mark.skipif(bool(MISSING), reason=f"needs {MISSING}")

QUERIES = "dnsguard_queries_total"


@pytest.fixture
def site(lab):
    return Site(lab)


def health(site):
    metrics = site.lab.outside.metrics()
    return {name: metrics.get(f'dnsguard_sensor_healthy{{sensor="{name}"}}') for name in NAMES}


def domains(events):
    return {event.get("dns", {}).get("question", {}).get("registered_domain") for event in events}


def saved_queries(daemon):
    """In the history, which is what the state has counted."""
    with Store(daemon.state) as store:
        chunks = list(store.history.chunks(0, 2**40))
    return sum(
        int(window["features"][0])
        for chunk in chunks
        for window in chunk.windows
        if chunk.keys[window["key"]][0] == 0
    )


def test_a_day_split_three_ways_gives_the_incidents_of_one_replay(site):
    slow = tunnel("example.org", 18, gap=60, client="192.168.1.77")
    day = sorted([*traffic.site(20), *slow, *tunnel(LISTED, 200, 500)], key=lambda p: p.time)
    write_capture(whole := site.folder / "whole.pcap", day)
    expected = json_lines("replay", whole, "--seed", 1)
    assert {"example.org", LISTED} <= domains(expected)

    daemon, forwarders = site.detector("", "--seed", "1"), []
    for first, name in enumerate(NAMES):
        write_capture(part := site.folder / f"{name}.pcap", day[first::3])
        assert not {"example.org", LISTED} & domains(json_lines("replay", part, "--seed", 1))
    for name in NAMES:
        forwarders.append(site.forward(name, site.folder / f"{name}.pcap"))
    assert [forwarder.wait(60) for forwarder in forwarders] == [0, 0, 0]
    daemon.reaches(QUERIES, len(day))
    assert site.lab.outside.metrics()["dnsguard_late_queries_total"] == 0
    assert site.stream()["consumer_detail"][0]["ack_floor"]["stream_seq"] == 0
    assert stop(daemon.process) == 0
    stream = site.stream()
    assert stream["consumer_detail"][0]["ack_floor"]["stream_seq"] == stream["state"]["last_seq"]
    assert incidents(daemon.events()) == incidents(expected)
    (leak,) = (event for event in daemon.events() if domains([event]) == {"example.org"})
    assert leak["dnsguard"]["evidence"]["sensors"] == list(NAMES)


def handles_sigterm(process):
    """A process that has only just started would be killed by the signal."""
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(caught[1], 16) >> signal.SIGTERM - 1 & 1


def test_kills_and_a_cut_link_lose_nothing_and_count_nothing_twice(site):
    logs = {name: site.folder / f"{name}.txt" for name in NAMES}
    forwarders, written = {}, 0
    for name, log in logs.items():
        log.write_text(HEADER)
        forwarders[name] = site.forward(name, "--follow", log)
    daemon = site.detector()
    wait_for(lambda: all(health(site).values()), 120)

    def write(seconds=1.5):
        nonlocal written
        for _ in range(int(seconds * 10)):
            for log in logs.values():
                with log.open("a") as file:
                    for packet in tunnel("example.com", 10, seed=written):
                        file.write(zeek_line(packet, time.time()))
                written += 10
            time.sleep(0.1)

    def kill(process):
        process.kill()
        process.wait()

    write(3)
    json_lines("explain", "example.com", "--state", daemon.state)  # A checkpoint in mid-stream.
    wait_for(lambda: site.stream()["consumer_detail"][0]["ack_floor"]["stream_seq"])
    write()
    kill(daemon.process)
    kill(forwarders["north"])
    site.branches["south"][0].run("ip", "link", "set", "uplink", "down")
    write()
    daemon = site.detector()
    forwarders["north"] = site.forward("north", "--follow", logs["north"])
    write()
    kill(site.server)
    write(2.5)
    kill(forwarders["west"])  # With batches in its spool.
    forwarders["west"] = site.forward("west", "--follow", logs["west"])
    site.start_server()
    site.branches["south"][0].run("ip", "link", "set", "uplink", "up")
    write()

    def is_all_saved():
        json_lines("explain", "example.com", "--state", daemon.state)  # The daemon saves first.
        (consumer,) = site.stream()["consumer_detail"]
        return consumer["num_pending"] == consumer["num_ack_pending"] == 0

    wait_for(lambda: all("reached again" in site.log(name) for name in NAMES[:2]), 60)
    wait_for(lambda: all(health(site).values()))
    wait_for(lambda: all(map(handles_sigterm, forwarders.values())))
    assert [stop(forwarder) for forwarder in forwarders.values()] == [0, 0, 0]
    wait_for(is_all_saved)
    assert site.lab.outside.metrics()["dnsguard_packets_dropped_total"] == 0
    assert stop(daemon.process) == 0
    assert saved_queries(daemon) == written


@pytest.mark.skipif(not FAKETIME, reason="needs libfaketime")
def test_a_copy_counts_once_and_a_silent_or_wrong_sensor_stops_no_other(site):
    site.lab.outside.run("ip", "link", "add", "mirror", "type", "bridge", "ageing_time", 0)
    for number, name in enumerate(NAMES[:2]):
        host, _ = site.branches[name]
        host.run(
            *f"ip link add tap type veth peer name t{number} netns {site.lab.outside.name}".split()
        )
        host.run("ip", "link", "set", "tap", "up")
        site.lab.outside.run("ip", "link", "set", f"t{number}", "master", "mirror", "up")
    site.lab.outside.run("ip", "link", "set", "mirror", "up")
    (log := site.folder / "west.txt").write_text(HEADER)
    faked = {"LD_PRELOAD": FAKETIME[0], "FAKETIME": "+400d"}
    site.forward("west", "--follow", log, env=os.environ | faked)
    _, south = (site.forward(name, "--interface", "tap") for name in NAMES[:2])
    daemon = site.detector()
    wait_for(lambda: health(site) == {"north": 1, "south": 1, "west": 0}, 90)
    assert "west has a wrong clock" in daemon.log()
    assert "torch" not in Path(f"/proc/{south.pid}/maps").read_text()

    def mirror(packets):
        write_capture(site.folder / "sent.pcap", packets)
        site.lab.outside.run("tcpreplay", "-i", "mirror", "--pps", 500, site.folder / "sent.pcap")

    mirror(tunnel("twice.org", 8, client="192.168.1.77"))
    daemon.reaches('dnsguard_records_skipped_total{reason="duplicate"}', 8)
    south.kill()
    started = time.time()
    mirror(tunnel("example.com", 8))
    with log.open("a") as file:
        ahead = time.time() + 400 * 86400
        file.writelines(zeek_line(packet, ahead) for packet in tunnel("example.com", 8, seed=1))
    (event,) = wait_for(daemon.events, 60)
    assert event["dnsguard"]["evidence"]["sensors"] == ["north", "west"]
    assert event["@timestamp"][:10] in {
        time.strftime("%F", time.gmtime(t)) for t in (started, time.time())
    }
    wait_for(lambda: health(site) == {"north": 1, "south": 0, "west": 0})
    assert "south is silent" in daemon.log()
    assert site.lab.outside.metrics()[QUERIES] == 24


def test_a_forwarder_of_files_that_is_killed_sends_only_the_rest(site):
    write_capture(path := site.folder / "day.pcap", tunnel("example.com", 100_000, size=5))
    first = site.forward("north", "-", stdin=subprocess.PIPE)
    first.stdin.write(path.read_bytes()[:7_000_000])
    wait_for(
        lambda: "stream_detail" in str(site.monitoring()) and site.stream()["state"]["messages"] > 2
    )
    first.kill()
    first.wait()
    assert site.forward("north", path).wait(60) == 0
    assert "already, and they count once" in site.log("north")
    daemon = site.detector()
    daemon.reaches(QUERIES, 100_000)
    assert stop(daemon.process) == 0
    assert "100,000 used" in daemon.log()
