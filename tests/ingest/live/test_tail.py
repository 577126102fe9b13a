import gzip
import itertools
import tempfile
import time
from datetime import UTC

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dnsguard.core.batch import Batch
from dnsguard.core.times import SECOND
from dnsguard.errors import InputError
from dnsguard.ingest.live import feed
from dnsguard.ingest.live.feed import Feed
from dnsguard.ingest.live.source import LiveSource
from dnsguard.ingest.live.tail import TailedLog
from tests.helpers import log_writers
from tests.helpers.frames import GOOD, pcap
from tests.helpers.live_sources import Site
from tests.helpers.log_writers import Lookup
from tests.helpers.support import counts, names, questions

STEPS = [
    "write",
    "write",
    "write_in_halves",
    "poll",
    "rename",
    "copy_and_truncate",
    "stop",
    "restart",
]


@settings(max_examples=300)
@given(
    steps=st.lists(st.sampled_from(STEPS), max_size=16),
    writer=st.sampled_from([log_writers.unbound, log_writers.zeek_tsv]),
)
def test_no_line_is_lost_or_repeated(steps, writer):
    with tempfile.TemporaryDirectory() as folder:
        site = Site(folder, writer)
        for step in steps:
            getattr(site, step)()
        site.finish()


def test_a_log_that_was_compressed_while_stopped(tmp_path):
    site = Site(tmp_path, log_writers.zeek_tsv)
    site.stop()
    for number in (2, 1):
        site.write()
        (tmp_path / f"dns.log.{number}.gz").write_bytes(gzip.compress(site.path.read_bytes()))
        site.touch(tmp_path / f"dns.log.{number}.gz")
        site.path.unlink()
    (tmp_path / "dns.log.position").write_bytes(b"\1\0 of another program\n")
    site.write()
    site.finish()


def test_a_writer_that_is_slow_to_let_go(tmp_path):
    site = Site(tmp_path)
    with site.path.open("a", buffering=1) as old:
        site.rename()
        for _ in range(2):
            site.poll(2)
            old.write(site.line())
            site.poll(2)
            site.write()
    site.finish()


def test_lines_that_are_gone_degrade_the_bound(tmp_path, caplog):
    site = Site(tmp_path)
    site.stop()
    site.path.unlink()
    site.write()
    site.start()
    assert (site.source.stats.lost, "no copy of it" in caplog.text) == (1, True)
    site.finish()


def test_a_long_backlog_and_a_line_past_the_limit(tmp_path):
    site = Site(tmp_path)
    site.add("x" * 5_000_000 + "\n" + "".join(site.line() for _ in range(70_000)))
    site.poll(9)
    assert counts(site.source.stats) == {"used": 70_000, "too_long": 1}
    site.finish()


def test_a_line_with_no_time_or_a_future_one_is_dated_by_its_arrival(tmp_path):
    source, start = TailedLog(tmp_path / "log", [53], UTC, {}), time.time()
    early = Lookup(start + 7200, "192.0.2.7", "a.com")
    (tmp_path / "log").write_text(
        f"{log_writers.coredns_message(early)}\n{log_writers.bind(early)}"
    )
    first, second = (question[0] for question in questions(Batch.join(list(source.close()))))
    assert start <= first <= second <= time.time()


def test_a_capture_cannot_be_followed(tmp_path):
    source = TailedLog(tmp_path / "log", [53], UTC, {})
    (tmp_path / "log").write_bytes(pcap([GOOD.replace(b"www", b"w\nw")]))
    with pytest.raises(InputError, match="only `replay` reads"):
        list(Feed([source]))


def test_old_logs_are_merged_by_time_and_positions_follow_their_rows(tmp_path):
    sources = [TailedLog(tmp_path / name, [53], UTC, {}) for name in "ab"]
    for first, name in enumerate("ab"):
        lookups = (
            Lookup(10**9 + n, "192.0.2.7", "x" * 60 + ".com") for n in range(first, 99_000, 2)
        )
        log_writers.write(tmp_path / name, log_writers.unbound, lookups)
    feed, batches = Feed(sources), []
    for batch in feed:
        batches.append(batch)
        if feed.stats.used == 99_000:
            feed.stop()
    assert (Batch.join(batches).rows["time"] // SECOND - 10**9).tolist() == list(range(99_000))
    again = [TailedLog(tmp_path / name, [53], UTC, batches[-1].positions) for name in "ab"]
    assert [batch for source in again for batch in source.close()] == []


def test_a_source_that_is_stuck_delays_the_others_only_so_long(tmp_path, monkeypatch):
    class Stuck(LiveSource):
        def read(self):
            return iter(())

    monkeypatch.setattr(feed, "MAX_DELAY_SECONDS", 0.2)
    site = Site(tmp_path)
    site.write()
    batches = itertools.islice(Feed([Stuck("stuck"), site.source]), 100)
    assert names(next(filter(len, batches))) == site.written


def test_a_forwarded_query_that_is_logged_first_is_still_the_copy(tmp_path):
    site, asked = (
        Site(tmp_path, log_writers.zeek_json),
        Lookup(time.time() - 0.1, "192.0.2.7", "a.com"),
    )
    passed_on = log_writers.zeek_record(
        asked._replace(seconds=time.time(), client=log_writers.SERVER)
    )
    site.add(
        log_writers.compact(passed_on | {"id.resp_h": "192.0.2.9"}) + log_writers.zeek_json(asked)
    )
    feed = Feed([site.source])
    feed.stop()
    batch = Batch.join(list(feed))
    assert [question[1] for question in questions(batch)] == [asked.client]


def test_a_jump_in_broken_lines_is_told(tmp_path, caplog):
    site = Site(tmp_path, log_writers.eve_3)
    batches = iter(Feed([site.source]))
    for change, is_told in (("dns", False), ("dns_v4", True)):
        site.add("".join(site.line().replace('"dns":', f'"{change}":') for _ in range(200)))
        list(itertools.islice(batches, 3))
        assert ("has recently been unreadable" in caplog.text) == is_told
