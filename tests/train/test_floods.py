"""What the recorder keeps of a flood and of late traffic, and what training makes of it."""

import numpy as np
import pytest

from dnsguard.config import Config
from dnsguard.core.keys import domain_key
from dnsguard.core.times import HOUR_SECONDS
from dnsguard.core.windows import QUERIES, Windows
from dnsguard.daemon.persistence import Persistence
from dnsguard.render.model_facts import summary
from dnsguard.store import recorder
from dnsguard.store.recorder import HistoryRecorder
from dnsguard.train.dataset import HistoryReader
from dnsguard.train.promotion import retrain
from dnsguard.train.recording import record_history
from dnsguard.train.trainer import learn
from tests.helpers.support import batch_of, pipeline
from tests.helpers.traffic import ANTIVIRUS, MIDNIGHT, name, query, site, tunnel

KNOWN = domain_key(name(ANTIVIRUS))
LIMIT = 4000  # An hour of `site` has about 1,300 windows.


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_WINDOWS_AN_HOUR", LIMIT)


def record(store, *parts):
    packets = [packet for part in parts for packet in part]
    record_history(batch_of(packets).sorted_by_time().slices(200), store, Config())


def flood(hour):
    """Large windows of new domains, which pass every limit in the hour's first ten minutes."""
    start = hour * HOUR_SECONDS
    domains = (f"junk-{hour}-{n}.com" for n in range(LIMIT + 500))
    return [p for n, d in enumerate(domains) for p in tunnel(d, 3, start + n / 8, 0.001, 39)]


def windows(seconds, text, *, baseline_row=-1, is_late=False):
    """The one window of a domain that a query at this time gives."""
    found = []

    def keep(closed):
        found.append(Windows(closed.rows[:1].copy(), closed.text[:300].copy()))

    list(pipeline(on_closed=keep).run([batch_of([query(seconds, text)])]))
    found[0].rows["baseline_row"], found[0].rows["is_late"] = baseline_row, is_late
    return found[0]


def test_a_flood_leaves_known_keys_their_windows_and_is_no_history(store, caplog):
    record(store, site(24))
    retrain(store, Config(), 0)
    record(store, site(3, 24), flood(25))
    hour = MIDNIGHT + 25 * HOUR_SECONDS
    assert len(store.history.windows_of(KNOWN, hour, hour + HOUR_SECONDS)) == 60
    lost = summary(store, Config())["lost_history_hours"]
    assert 0.3 < lost < 1
    assert learn(store, Config()).learning.history_hours == pytest.approx(27 - lost, abs=0.02)
    assert "A flood passed the history's limits" in caplog.text


def test_what_is_left_of_a_lost_time_teaches_baselines_but_is_not_calibrated_on(store):
    record(store, site(24), *(tunnel(f"busy{n}.com", 500, 7300, 6) for n in range(3)))
    whole = learn(store, Config())
    store.history.add_loss((MIDNIGHT + 7200, MIDNIGHT + 10_800))
    model = learn(store, Config())
    assert model.baselines.tolist() == whole.baselines.tolist()
    assert model.rules[1].value < whole.rules[1].value / 2


def test_a_history_that_is_mostly_lost_does_not_replace_a_learned_model(store):
    record(store, site(96))
    retrain(store, Config(), 0)
    for hour in range(MIDNIGHT, MIDNIGHT + 96 * HOUR_SECONDS, HOUR_SECONDS):
        store.history.add_loss((hour + 1200, hour + HOUR_SECONDS))
    decision = retrain(store, Config(), 0)
    assert (decision.action, "was lost" in decision.reason) == ("refused", True)


def test_chunks_that_the_daemon_has_no_room_for_count_as_lost(store):
    record(store, site(2))
    persistence = Persistence(store, Config())
    with pytest.raises(OSError, match="no more history"):
        persistence.enforce_retention(Config(state_mib=1))
    history = HistoryRecorder(persistence.add_history)
    history.add(windows(HOUR_SECONDS + 50, "a.com"))
    history.flush()
    assert list(store.history.losses().values()) == [(MIDNIGHT + 3640, MIDNIGHT + 3660)]


@pytest.mark.parametrize(("baseline_row", "most"), [(-1, LIMIT // 2), (0, 2 * LIMIT)])
def test_each_hour_keeps_its_limit_and_one_chunk_while_hours_alternate(baseline_row, most):
    history = HistoryRecorder((chunks := []).append)
    hours = [windows(h * HOUR_SECONDS, "a.com", baseline_row=baseline_row) for h in (5, 0, 2)]
    for _ in range(100):
        for one in hours:
            history.add(one[np.zeros(100, int)])
    history.flush()
    assert [most <= len(chunk.windows) <= most + 100 for chunk in chunks] == [True] * 3
    assert history.skipped == 30_000 - sum(len(chunk.windows) for chunk in chunks)


def test_late_parts_of_a_window_add_up_and_copies_of_them_do_not(store):
    history = HistoryRecorder(store.history.add)
    parts = [windows(3581, "a.com"), *(windows(s, "a.com", is_late=True) for s in (3580, 3599))]
    for part in 2 * parts:
        history.add(part)
    history.flush()
    stored = store.history.windows_of(domain_key(name("a.com")), 0, 2**32)
    assert (stored["seconds"] - MIDNIGHT).tolist() == [3580, 3581, 3599]
    assert store.history.spans() == [(MIDNIGHT + 3580, MIDNIGHT + 3600)]
    block = HistoryReader(store, Config().views).block(MIDNIGHT, MIDNIGHT + 6 * HOUR_SECONDS)
    assert block.peaks["domain-20s"].features[:, QUERIES].tolist() == [3]
