"""Training the same hours again, or in another order, or after the learning period."""

import functools
import logging
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from dnsguard.config import Config
from dnsguard.core.keys import domain_key
from dnsguard.core.times import DAY_SECONDS
from dnsguard.daemon.persistence import Persistence
from dnsguard.evaluate.pcap_writer import write_capture
from dnsguard.model.bounds import bounds_of
from dnsguard.store.recorder import HistoryRecorder
from dnsguard.store.store import SECRET_BYTES, Store
from dnsguard.store.timeline import delete_unused_history
from dnsguard.train import trainer
from dnsguard.train.recording import record_history
from dnsguard.train.trainer import learn
from tests.helpers import released
from tests.helpers.support import batch_of, json_lines, pipeline, refusal, run
from tests.helpers.traffic import MIDNIGHT, name, site, tunnel

ONE_DAY = Config(learning_hours=24, history_days=3)
TUNNEL = domain_key(name("tunnel.com"))


@functools.cache
def day(number):
    return site(24, 24 * number, number)


def batches(packets):
    return batch_of(packets).sorted_by_time().slices(5000)


def trained(folder, *runs):
    """Each run is the first of its days, and the one after its last.

    The formula solves the game, because it gives equal values for equal histories. A net's values
    also depend a little on the order in which keys were first read.
    """
    folder.mkdir()
    (folder / "secret").write_bytes(bytes(SECRET_BYTES))
    with Store(folder, access="write") as store, pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "has_context", lambda *_: False)
        for first, end in runs:
            packets = [packet for number in range(first, end) for packet in day(number)]
            record_history(batches(packets), store, Config())
        return learn(store, Config()), store.checkpoint()


def baselines(model):
    return dict(zip(model.keys, model.baselines.tolist(), strict=True))


@pytest.fixture(scope="module")
def in_order(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("in-order") / "state", (0, 4))


@pytest.mark.parametrize(
    "runs",
    [
        [(0, 4), (1, 2)],
        [(0, 4), (3, 4)],
        [(0, 2), (1, 3), (2, 4)],
        [(3, 4), (1, 2), (0, 4)],
    ],
    ids=["a day again", "the last day again", "overlapping", "out of order and then all"],
)
def test_hours_that_are_trained_again_change_nothing(tmp_path, in_order, runs):
    (model, checkpoint), (once, once_checkpoint) = trained(tmp_path / "state", *runs), in_order
    assert baselines(model) == baselines(once)
    assert [r.value for r in model.rules] == pytest.approx([r.value for r in once.rules])
    assert np.array_equal(checkpoint["nodes"], once_checkpoint["nodes"])


def test_days_in_reverse_do_not_widen_a_clients_bound(tmp_path, in_order, caplog):
    caplog.set_level(logging.INFO)
    model, _ = trained(tmp_path / "state", (3, 4), (2, 3), (1, 2), (0, 1))
    found, once = bounds_of(model), bounds_of(in_order[0])
    assert found.leak == pytest.approx(once.leak, rel=0.1)
    assert found.ordinary_client == pytest.approx(once.ordinary_client, rel=0.1)
    assert "Later hours were trained first" in caplog.text


@pytest.mark.parametrize("tunnels_day", [-9, 0], ids=["older logs", "other logs of its hours"])
@pytest.mark.parametrize("hours", [24, 168, 18], ids="with learning_hours {}".format)
def test_a_finished_learning_period_stays_whatever_is_trained(store, caplog, tunnels_day, hours):
    record_history(batches([p for number in range(6) for p in day(number)]), store, ONE_DAY)
    before, config = learn(store, ONE_DAY), replace(ONE_DAY, learning_hours=hours)
    leak = tunnel("tunnel.com", 1000, tunnels_day * DAY_SECONDS, 60)
    record_history(batches([*day(tunnels_day), *leak]), store, config)
    delete_unused_history(store, config)
    assert baselines(learn(store, ONE_DAY)) == baselines(before)
    assert "left out: 24 of the input's hours" in caplog.text


def test_the_daemon_adds_nothing_to_a_finished_learning_period(store, caplog):
    record_history(batches(day(0)), store, ONE_DAY)
    recorder = HistoryRecorder(Persistence(store, ONE_DAY).add_history)
    late = [*tunnel("tunnel.com", 10, 3600), *tunnel("later.com", 10, DAY_SECONDS)]
    list(pipeline(on_closed=recorder.add).run(batches(late)))
    recorder.flush()
    assert TUNNEL not in learn(store, ONE_DAY).keys
    assert len(store.history.windows_of(domain_key(name("later.com")), 0, 2**32)) == 1
    assert "not kept in the history" in caplog.text


def test_older_logs_still_join_a_period_that_is_not_over(store):
    for number in (1, 0):
        record_history(batches(day(number)), store, Config())
    assert learn(store, Config()).learning.history_hours == pytest.approx(48, abs=0.1)


@released.each_archive
def test_a_released_states_history_is_kept_from_repeats_and_from_older_logs(archive, tmp_path):
    released.unpack(archive, tmp_path)
    again = [packet for packet in released.traffic() if packet.time > (MIDNIGHT + 9 * 3600) * 10**9]
    older = [*day(-3), *tunnel("tunnel.com", 1000, -3 * DAY_SECONDS, 60)]
    with closing(Store(tmp_path, access="write")) as store:
        before = learn(store, Config())
        record_history(batches(again), store, Config())
        record_history(batches(older), store, Config(learning_hours=18))
        assert baselines(learn(store, Config())) == baselines(before)


def test_the_learning_period_is_as_long_as_it_is_said_to_be(tmp_path):
    write_capture(capture := tmp_path / "day.pcap", day(0))
    options = "--state", tmp_path / "state", "--config", tmp_path / "config"
    (tmp_path / "config").write_text("learning_hours: 12")
    assert "learning_hours must be at least 18" in refusal("train", capture, *options)
    (tmp_path / "config").write_text("learning_hours: 20.5")
    run("train", capture, *options)
    assert json_lines("model", "show", *options)[0]["learning_hours"] == 21
