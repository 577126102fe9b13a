"""A real server's limits neither stop a fleet nor pass for a wrong address."""

import random
import re
import threading
import time

import pytest

from dnsguard.config import Fleet
from dnsguard.errors import InputError
from dnsguard.evaluate.pcap_writer import write_capture
from dnsguard.fleet.connection import probe
from dnsguard.fleet.forwarder import Forwarder
from dnsguard.ingest.files.inputs import Inputs
from tests.helpers.fleet_site import Detector
from tests.helpers.lab import wait_for
from tests.helpers.support import ROOT, names, read
from tests.helpers.traffic import query, tunnel

ACCOUNT = (
    "accounts {A {jetstream {max_file: 300KB, max_mem: 0}, users: [{user: a, password: a}]}}\n"
    "no_auth_user: a"
)


@pytest.fixture(scope="module")
def flood(tmp_path_factory):
    """About 1 MB on the wire."""
    write_capture(path := tmp_path_factory.mktemp("flood") / "flood.pcap", tunnel("a.com", 25_000))
    return path


def forward(url, path, rows=2000):
    inputs = Inputs([path], keeps_duplicates=True)
    with Forwarder(Fleet(url), "north") as forwarder:
        forwarder.send_files(inputs, (part for batch in inputs for part in batch.slices(rows)))


def in_background(*arguments):
    (thread := threading.Thread(target=forward, args=arguments, daemon=True)).start()
    return thread


def read_and_save(detector, sender):
    """The names that come until the sender ends, with a checkpoint at every turn."""
    found, deadline = [], time.monotonic() + 30
    while time.monotonic() < deadline:
        found += names(batch := next(detector.batches))
        if batch.positions is not None:
            detector.feed.acknowledge(batch.positions)
        detector.feed.request_positions()
        if not sender.is_alive():
            deadline = min(deadline, time.monotonic() + 1.5)
    return found


@pytest.mark.parametrize("limit", ["server", "account", "stream"])
def test_a_full_store_takes_more_once_the_detector_has_saved_it(server, flood, caplog, limit):
    server.start(
        ACCOUNT * (limit == "account"), limits="max_file_store: 300KB" * (limit == "server")
    )
    if limit == "stream":
        server.make_stream(max_bytes=300_000, discard="new")
    sender = in_background(server.url, flood)
    wait_for(lambda: "Cannot use NATS" in caplog.text)
    detector = Detector(server)
    assert read_and_save(detector, sender) == names(read(flood)[0])
    assert "its store is full" in caplog.text
    assert "Check the address" not in caplog.text
    assert limit == "account" or not detector.feed.stats.lost
    detector = Detector(server, detector.stop())
    assert not any(len(next(detector.batches)) for _ in range(10))
    assert not detector.feed.stats.lost
    detector.stop()


def test_the_documented_permissions_let_a_sensor_ask_for_room(server, flood):
    (users,) = re.findall(
        r"^authorization .*?^]}", (ROOT / "docs/fleet.md").read_text(), re.M | re.S
    )
    server.start(
        users.replace("...", "x") + "\nno_auth_user: detector", limits="max_file_store: 300KB"
    )
    detector = Detector(server)
    sender = in_background(server.url.replace("//", "//north:x@"), flood)
    assert len(read_and_save(detector, sender)) == 25_000
    detector.stop()


def test_another_consumer_holds_up_a_purge_only_for_a_while(server, flood, caplog, monkeypatch):
    detector = Detector(server.start(limits="max_file_store: 300KB"))
    server.add_consumer("stopped")
    sender, firsts = in_background(server.url, flood), []

    def lose_patience():
        wait_for(lambda: "its store is full" in caplog.text)
        time.sleep(2.5)
        firsts.append(server.first_number())
        monkeypatch.setattr("dnsguard.fleet.purger.OTHER_CONSUMER_WAIT_SECONDS", 0)

    threading.Thread(target=lose_patience).start()
    assert (len(read_and_save(detector, sender)), firsts) == (25_000, [1])
    detector.stop()


@pytest.mark.parametrize("limit", ["max_payload", "max_msg_size", "duplicate_window", "max_batch"])
def test_under_a_small_limit_each_query_arrives_once_and_in_order(server, flood, limit):
    limits = {
        "duplicate_window": 'limits {duplicate_window: "10m"}',
        "max_batch": "limits {max_request_batch: 5}",
    }
    server.start("max_payload: 16KB" * (limit == "max_payload"), limits=limits.get(limit, ""))
    if limit == "max_msg_size":
        server.make_stream(max_msg_size=16_000)
    for _ in range(2):
        (sender := in_background(server.url, flood)).join(20)
        assert not sender.is_alive()
    detector = Detector(server)
    assert read_and_save(detector, sender) == names(read(flood)[0])
    assert (detector.feed.stats.used, detector.feed.stats.lost) == (25_000, 0)
    detector.stop()


def test_one_query_that_is_too_large_is_lost_and_blocks_no_other(server, tmp_path):
    large = query(1, "large.com", option=random.Random(0).randbytes(20_000))
    write_capture(tmp_path / "in.pcap", [query(0, "a.com"), large, query(2, "b.com")])
    detector = Detector(server.start("max_payload: 16KB"))
    sender = in_background(server.url, tmp_path / "in.pcap")
    assert (read_and_save(detector, sender), detector.feed.stats.lost) == (["a.com", "b.com"], 1)
    detector.stop()


def test_a_limit_that_cannot_be_met_is_named(server):
    server.start().make_stream(max_msg_size=100)
    with pytest.raises(InputError, match=r"over 100 bytes.*max_msg_size"):
        forward(server.url, ROOT / "pcaps" / "ordinary.pcap")


def test_any_other_refusal_by_jetstream_is_told_in_its_own_words(server, monkeypatch):
    monkeypatch.setattr("dnsguard.fleet.connection.Connection.check.__defaults__", (2,))
    server.start(ACCOUNT.replace("max_mem: 0", "max_mem: 0, max_bytes_required: true"))
    with pytest.raises(InputError, match=r"max bytes.*See JetStream's limits"):
        probe(Fleet(server.url))
