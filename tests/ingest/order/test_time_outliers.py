"""Times that leap: one record dated years away, real gaps, and a live clock that steps."""

import itertools
import time
from datetime import UTC

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnsguard.core.batch import QUERY, Batch
from dnsguard.core.keys import domain_key
from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.ingest.live import feed
from dnsguard.ingest.live.feed import Feed
from dnsguard.ingest.live.source import WRITING_DELAY, LiveSource
from dnsguard.ingest.order.time_outliers import TimeOutliers
from tests.helpers import log_writers
from tests.helpers.frames import GOOD, pcap
from tests.helpers.log_writers import Lookup
from tests.helpers.segments import STREAM, TEXTS, segment, unread
from tests.helpers.support import batch_of, names, read, run, windows_of
from tests.helpers.traffic import MIDNIGHT, name, query

YEARS = 3 * 365 * DAY_SECONDS + 150 * DAY_SECONDS  # In a log with no year, months are what shows.
STRAY = domain_key(name("stray.org"))


def lookups(gap, first=0):
    return [Lookup(MIDNIGHT + n * gap, "192.0.2.7", f"n{n}.example.com") for n in range(first, 40)]


def redated(seconds, size=1000):
    rows = np.zeros(len(seconds), QUERY)
    rows["time"] = np.array(seconds) * SECOND
    pieces = Batch(rows, np.zeros(0, np.uint8)).slices(size)
    return (Batch.join(list(TimeOutliers().corrected(pieces))).rows["time"] // SECOND).tolist()


def assert_only_the_stray_is_added(with_it, without_it):
    def of_domains(paths):
        return [found[:3] for found in windows_of(Inputs(paths, zone=UTC)) if found[1][0] == 0]

    found, expected = of_domains(with_it), of_domains(without_it)
    assert [window for window in found if window[1] != STRAY] == expected
    ((seconds, _, features),) = (window for window in found if window[1] == STRAY)
    assert expected[0][0] <= seconds <= expected[-1][0] and features["bytes"] > 0


@pytest.mark.parametrize("writer", [log_writers.pcap, *log_writers.LOGS, log_writers.dnstap])
def test_one_record_years_away_is_charged_and_moves_no_other(tmp_path, writer):
    plain = log_writers.write(tmp_path / "plain", writer, lookups(7))
    for away, place in itertools.product((YEARS, -YEARS), (0, 20, 40)):
        records = lookups(7)
        records.insert(place, Lookup(MIDNIGHT + away, "192.0.2.7", "stray.org"))
        path = log_writers.write(tmp_path / "stray", writer, records)
        if writer is log_writers.dnsmasq and not place:
            continue  # With no year on any line, the first one's month decides it.
        assert_only_the_stray_is_added([path], [plain])


@pytest.mark.parametrize("away", [YEARS, -YEARS])
@pytest.mark.parametrize("place", [0, 10, 20, None])
def test_a_stray_in_one_of_several_files_holds_none_back(tmp_path, away, place):
    def write(label, records):
        return log_writers.write(tmp_path / label, log_writers.zeek_tsv, records)

    even, odd, stray = (
        lookups(3600)[::2],
        lookups(3600)[1::2],
        Lookup(MIDNIGHT + away, "::1", "stray.org"),
    )
    plain = [write("even", even), write("odd", odd)]
    if place is None:
        mixed = [*plain, write("alone", [stray])]
    else:
        mixed = [plain[0], write("mixed", [*odd[:place], stray, *odd[place:]])]
    assert_only_the_stray_is_added(mixed, plain)


def test_a_stray_is_counted_and_queries_prints_it_as_it_is(tmp_path):
    records = [*lookups(1), Lookup(MIDNIGHT + YEARS, "192.0.2.7", "stray.org")]
    path = log_writers.write(tmp_path / "log", log_writers.zeek_tsv, records)
    assert "given their time: 1.\n41 records read, 41 used" in run("replay", path).stderr
    assert f"{MIDNIGHT + YEARS}" in run("queries", path).stdout


def test_a_stray_packet_times_out_no_stream(tmp_path):
    content = bytearray(
        pcap(
            [GOOD, segment(0, STREAM[:20]), GOOD.replace(b"www", b"ftp"), segment(20, STREAM[20:])]
        )
    )
    content[len(pcap([GOOD, segment(0, STREAM[:20])])) + 3] = 0x7F
    (tmp_path / "input").write_bytes(content)
    batch, _ = read(tmp_path / "input")
    assert (names(batch)[2:], unread(batch)) == (TEXTS, 0)


@given(st.lists(st.sampled_from([0, 1, 3600, 29 * DAY_SECONDS]), min_size=1, max_size=40))
def test_sparse_traffic_and_gaps_of_weeks_keep_their_times(gaps):
    seconds = list(itertools.accumulate(gaps, initial=MIDNIGHT))
    assert redated(seconds) == seconds


def test_a_gap_of_years_with_traffic_on_both_sides_is_real():
    seconds = [MIDNIGHT + n + YEARS * (n > 1) for n in range(4)]
    assert redated(seconds) == seconds


@given(
    st.lists(st.sampled_from([0, 1, 2, 999, YEARS, -YEARS]), min_size=1, max_size=60),
    st.integers(1, 9),
)
def test_other_batches_change_nothing(offsets, size):
    seconds = [MIDNIGHT + offset for offset in offsets]
    assert redated(seconds, size) == redated(seconds)


def test_live_a_stray_takes_the_time_of_its_neighbours_or_of_the_clock():
    backlog = batch_of([query(seconds, "a.com") for seconds in (0, 1, YEARS, 2, -YEARS, 3)])
    seconds = LiveSource.with_corrected_times(backlog).rows["time"] // SECOND - MIDNIGHT
    assert seconds.tolist() == [0, 1, 1, 2, 2, 3]
    started = time.time_ns()
    assert (
        LiveSource.with_corrected_times(batch_of([query(-YEARS, "a.com")])).rows["time"][0]
        >= started
    )


@pytest.mark.parametrize("step", [YEARS, -YEARS, 60, -60])
def test_a_step_of_the_clock_neither_holds_nor_drops_a_row(monkeypatch, step):
    clock, arriving = [0.0], []

    class Source(LiveSource):
        def read(self):
            self.watermark = time.time_ns() - WRITING_DELAY
            while arriving:
                yield self.with_corrected_times(batch_of([query(clock[0], arriving.pop())]))

    monkeypatch.setattr(time, "time_ns", lambda: round((MIDNIGHT + clock[0]) * SECOND))
    monkeypatch.setattr(feed, "_PAUSE_SECONDS", 0)
    batches, found = iter(Feed([Source("one"), Source("other")])), []
    for text, then in (("before.com", step), ("after.com", 3), ("later.com", 3)):
        arriving.append(text)
        found += itertools.islice(batches, 3)
        clock[0] += then
    found += itertools.islice(batches, 3)
    assert names(Batch.join(found)) == ["before.com", "after.com", "later.com"]
