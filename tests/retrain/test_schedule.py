import sys
from contextlib import closing

import pytest

from dnsguard.config import Config
from dnsguard.retrain import schedule
from dnsguard.store import Store
from tests.lab import wait_for
from tests.traffic import MIDNIGHT

NOON, NEXT_DAY = MIDNIGHT + 43_200, MIDNIGHT + 86_400


@pytest.fixture
def store(trained_state):
    with closing(Store(trained_state, writable=True)) as store:
        store.promote(store.model(), NOON)
        yield store


def test_the_worker_runs_at_midnight_and_its_model_takes_over(store):
    flushes = []
    retrainer = schedule.Retrainer(store, lambda: flushes.append(1), NOON)
    config = Config(incidents_per_day=1)
    assert (retrainer.poll(config, NEXT_DAY - 1), flushes) == (None, [])
    model = wait_for(lambda: retrainer.poll(config, NEXT_DAY), 120)
    assert (model.generation, model.learning.incidents_per_day, flushes) == (3, 1, [1])
    assert store.model().rules[0].value == model.rules[0].value
    assert retrainer.outcomes == {"promoted": 1, "failed": 0, "timed_out": 0}


@pytest.mark.parametrize(
    ("worker", "outcome", "waited"),
    [
        ([sys.executable, "-c", "raise SystemExit(1)"], "failed", 0),
        ([sys.executable, "-c", "print('no model')"], "failed", 0),
        (["/no/such/program"], "failed", 0),
        ([sys.executable, "-c", "import time; time.sleep(600)"], "timed_out", 1801),
    ],
)
def test_a_bad_retrain_leaves_the_old_model_and_is_tried_again(
    store, monkeypatch, worker, outcome, waited
):
    monkeypatch.setattr(schedule, "_WORKER", worker)
    flushes = []
    retrainer = schedule.Retrainer(store, lambda: flushes.append(1), NOON)
    retrainer.poll(Config(), NEXT_DAY)
    assert (
        wait_for(lambda: retrainer.poll(Config(), NEXT_DAY + waited) or retrainer.outcomes[outcome])
        == 1
    )
    assert store.model().generation == 2
    retrainer.poll(Config(), NEXT_DAY + 3599)
    assert len(flushes) == 1
    retrainer.poll(Config(), NEXT_DAY + 3600)
    assert len(flushes) == 2
    retrainer.stop()
