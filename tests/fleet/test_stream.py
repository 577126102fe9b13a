"""The detector's side of a real stream, and the forwarder's spool, driven in this process."""

import itertools
import random
import time

import numpy as np
import pytest

from dnsguard.config import Fleet
from dnsguard.core.batch import Batch
from dnsguard.core.times import SECOND
from dnsguard.evaluate.pcap_writer import write_capture
from dnsguard.fleet import consumer, source, wire
from dnsguard.fleet.forwarder import Forwarder
from dnsguard.fleet.wire import Flags
from dnsguard.ingest.live.feed import Feed
from dnsguard.ingest.live.source import LiveSource
from dnsguard.ingest.stats import ParseStats
from dnsguard.ingest.stream import zstd
from tests.helpers.fleet_site import Detector
from tests.helpers.lab import wait_for
from tests.helpers.support import ROOT, batch_of, names, read, run
from tests.helpers.traffic import LISTED, MIDNIGHT, query, tunnel


def message(packets, flags=Flags.ENDED):
    ((content, _),) = wire.pack(batch_of(packets), ParseStats(), flags, 0)
    return wire.with_clock(content, time.time_ns())


def whole_rows(batch):
    batch = Batch.join([batch])
    return batch.rows.tolist(), batch.text.tobytes()


@pytest.mark.parametrize("sample", ["iodine", "dns2tcp", "ordinary"])
def test_a_batch_comes_back_as_it_was(sample):
    batch, stats = read(ROOT / "pcaps" / f"{sample}.pcap", keeps_duplicates=True)
    batch = batch[np.random.default_rng(0).permutation(len(batch))]
    ((content, _),) = wire.pack(batch, stats, Flags.LIVE, 7)
    assert wire.header_of(wire.with_clock(content, 9)) == (Flags.LIVE, 7, 9)
    found, counted = wire.unpack(content, 0)
    assert (whole_rows(found), str(counted)) == (whole_rows(batch), str(stats))


def test_the_largest_rows_are_cut_into_messages_that_fit():
    noise = random.Random(0)
    batch = batch_of(query(n, "a.com", option=noise.randbytes(60_000)) for n in range(50))
    messages = [content for content, _ in wire.pack(batch, ParseStats(), Flags.LIVE, 0)]
    assert all(map(wire.header_of, messages))
    assert whole_rows(Batch.join([wire.unpack(m, 0)[0] for m in messages])) == whole_rows(batch)


def test_a_message_of_version_1_is_still_read():
    content = bytes.fromhex(
        "444e5347010000000000000000bed6793f02000000000000000028b52ffd00600d0400f2471723902bad01ff"
        "ff8f773fb6f5dbef3749762e16e5fff5e201f34bff63fd65038b1a21320590ab2611889250aaa94245d37db7"
        "56a374994da7f3dcd61a63ecf7ee71e15458341886e32f12477cfd70c30b974ef8e0d1050f1c70e8cfef030e"
        "00627206038a81071800f666b600b4810240f89d59c0fd20d3f6c00f82ed2a33"
    )
    batch, stats = wire.unpack(content, 3)
    assert wire.header_of(content).flags == Flags.ENDED
    assert names(batch) == ["a.example.com", "b.example.com", "a.example.com"]
    assert (batch.rows["time"] // SECOND - MIDNIGHT).tolist() == [0, 1, 2]
    assert (stats.used, stats.skipped()["no_name"], stats.lost) == (0, 14, 16)


def test_bad_batches_are_counted_and_block_nothing(server, caplog):
    detector, good = Detector(server.start()), message([query(0, "a.com")])
    bomb = [bytes(2**26)]
    for content in (
        *(b"", b"DNSG", b"{}", good[:-1], good[:-1] + b"x", zstd.compress(good)),
        *(wire.build_message(body, Flags.ENDED, 0) for body in (bomb, [b"short"], [bytes(200)])),
        b"DNSG\2" + good[5:],
    ):
        server.publish("north", content)
    server.publish("<script>\x1b", good)
    server.publish("north", good)
    assert detector.names(1) == ["a.com"]
    assert detector.source.set_aside == {
        "malformed": 10,
        "unknown_version": 1,
        "too_many_sensors": 0,
    }
    assert (detector.feed.stats.lost, list(detector.source.health)) == (11, ["north"])
    assert "Set aside DNSGUARD #1" in caplog.text
    detector.stop()


def test_a_restart_goes_on_in_mid_batch_and_knows_a_copy_from_before(server):
    detector = Detector(server.start())
    server.publish("north", message([query(n, f"n{n}.com") for n in (1, 3, 5)]))
    server.publish("south", message([query(2, "s2.com"), query(3.1, "s3.com")], Flags(0)))
    assert detector.names(4) == ["n1.com", "s2.com", "n3.com", "s3.com"]
    positions = detector.stop()
    copies = [query(3.2, "s4.com"), query(3.3, "n3.com"), query(6, "s6.com")]  # With the same id.
    server.publish("south", message(copies))
    detector = Detector(server, positions)
    assert detector.names(3) == ["s4.com", "n5.com", "s6.com"]
    detector.stop()
    server.publish("north", message([query(7, "n7.com")]))
    detector = Detector(server)  # With its checkpoint gone, what it acknowledged tells the place.
    assert detector.names(1) == ["n7.com"]
    detector.stop()


@pytest.mark.parametrize(("fault", "count"), [("purge", 1), ("delete", 1), ("delete", 5)])
def test_a_stream_that_lost_batches_degrades_the_bound_and_is_read_on(server, fault, count):
    detector = Detector(server.start())
    for number in range(3):
        server.publish("north", message([query(number, "old.com")]))
    assert len(detector.names(3)) == 3
    positions = detector.stop()
    server.publish("north", message([query(4, "lost.com")]))
    server.purge() if fault == "purge" else server.delete_stream()
    if fault == "delete":
        server.make_stream()
    for number in range(count):
        server.publish("north", message([query(10 + number, "new.com")]))
    detector = Detector(server, positions)
    assert detector.names(count) == ["new.com"] * count
    assert detector.feed.stats.lost == 1
    detector.stop()


def live_message(seconds, text):
    return message([query(seconds - MIDNIGHT, text)], Flags.LIVE)


def test_a_sensor_that_talks_but_stays_behind_delays_the_others_only_so_long(server):
    detector, found, now = Detector(server.start()), [], time.time()
    server.publish("south", live_message(now - 100, "slow.com"))
    server.publish("north", live_message(now, "fast.com"))
    for step in range(600):
        server.publish("south", live_message(now - 100 + step / 10, "slow.com"))
        found += detector.names(1)
        if "fast.com" in found:
            break
    assert found.index("fast.com") > 2  # Though south never comes near its time.
    server.publish("south", live_message(now - 30, "late.com"))
    assert "late.com" in detector.names(1) or "late.com" in detector.names(1)
    next(detector.batches)
    assert detector.source.health["south"] is False
    detector.stop()


def test_past_the_limits_on_sensors_and_on_waiting_batches(server, monkeypatch):
    monkeypatch.setattr(source, "MAX_SENSORS", 2)
    monkeypatch.setattr(consumer, "MAX_BYTES", 0)
    detector = Detector(server.start(), wait_seconds=3600)
    for number, sensor in enumerate("abca"):
        server.publish(sensor, message([query(number, f"{sensor}.com")], Flags(0)))
    assert detector.names(3) == ["a.com", "b.com", "a.com"]
    assert detector.source.set_aside["too_many_sensors"] == 1
    detector.stop()


def test_files_that_come_after_later_ones_keep_their_own_windows(server, following):
    following.configure(follow=None, fleet={"server": server.start().url, "wait_seconds": 5})
    following.start()
    for count, (sensor, start) in enumerate((("north", 86400), ("south", 0)), 1):
        # In one window, these names would pass even a listed domain's burst threshold.
        write_capture(
            path := following.folder / sensor, tunnel(LISTED, 200, start, 60, seed=sensor)
        )
        run("forward", path, "--to", server.url, "--sensor", sensor)
        wait_for(lambda: following.metrics()["dnsguard_windows_total"] == 200 * count)  # noqa: B023
    assert following.opened() == []


def test_a_trained_state_takes_an_older_live_backlog_in_its_own_windows(
    server, following, trained_state
):
    trained_state.rename(following.state)
    server.start().make_stream()
    server.publish("north", message(tunnel("old.com", 5, gap=60), Flags.LIVE))
    following.configure(follow=None, fleet={"server": server.url})
    following.start()
    wait_for(lambda: following.metrics()["dnsguard_windows_total"] >= 4)
    assert following.metrics()["dnsguard_late_queries_total"] == 0


def test_a_full_spool_keeps_its_cap_and_tells_what_it_dropped(server, tmp_path):
    batches, sizes = list(batch_of(tunnel("a.com", 2**17)).slices(2**14)), []

    class Source(LiveSource):
        is_in_order = True

        def read(self):
            sizes.append(sum(path.stat().st_size for path in (tmp_path / "spool").iterdir()))
            if batches:
                yield batches.pop(0)
            elif not server.process:
                server.start()
            elif not forwarder.spool.oldest() and not forwarder.spool.dropped():
                feed.stop()

        def close(self):
            return iter(())

    feed = Feed([Source("flood")], keeps_duplicates=True)
    with Forwarder(Fleet(server.url, spool=str(tmp_path / "spool"), spool_mib=2), "a") as forwarder:
        forwarder.send_live(feed, str)
    assert max(sizes) < 4 * 2**20  # With no cap, 5 MB.
    assert not [p for p in (tmp_path / "spool").iterdir() if p.stat().st_mode & 0o077]
    detector = Detector(server)
    for _ in itertools.islice(detector.batches, 600):
        if detector.feed.stats.used + detector.feed.stats.lost >= 2**17:
            break
    assert 0 < detector.feed.stats.lost == 2**17 - detector.feed.stats.used
    detector.stop()
