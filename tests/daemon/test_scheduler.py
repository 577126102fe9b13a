import sys
from contextlib import closing

import pytest

from dnsguard.config import Config
from dnsguard.core.keys import domain_key
from dnsguard.daemon import scheduler
from dnsguard.store.store import Store
from tests.helpers.lab import wait_for
from tests.helpers.support import run
from tests.helpers.traffic import ANTIVIRUS, MIDNIGHT, name

NOON, NEXT_DAY = MIDNIGHT + 43_200, MIDNIGHT + 86_400


@pytest.fixture
def store(trained_state):
    with closing(Store(trained_state, access="write")) as store:
        store.models.add(store.model(), "promoted", "At noon.", NOON)
        yield store


def test_the_worker_runs_at_midnight_and_its_model_takes_over(store):
    flushes = []
    retrainer = scheduler.RetrainScheduler(store, lambda: flushes.append(1), NOON)
    config = Config(incidents_per_day=1)
    assert (retrainer.poll(config, NEXT_DAY - 1), flushes) == (None, [])
    model = wait_for(lambda: retrainer.poll(config, NEXT_DAY), 120)
    assert (model.generation, model.learning.incidents_per_day, flushes) == (3, 1, [1])
    assert store.model().rules[0].value == model.rules[0].value
    wait_for(lambda: retrainer.poll(config, NEXT_DAY) or retrainer.outcomes.total())
    assert retrainer.outcomes == {"promoted": 1, "refused": 0, "failed": 0, "timed_out": 0}


def test_it_follows_commands_from_another_process(store):
    flushes, config = [], Config()
    retrainer = scheduler.RetrainScheduler(store, lambda: flushes.append(1), NOON)
    run("model", "rollback", "--state", store.folder)
    assert retrainer.poll(config, NOON).generation == 1
    assert retrainer.poll(config, NOON) is None

    run("model", "exclude", ANTIVIRUS, "--state", store.folder)
    assert domain_key(name(ANTIVIRUS)) not in retrainer.poll(config, NOON).keys
    wait_for(lambda: retrainer.poll(config, NOON) or retrainer.outcomes.total(), 120)
    assert (retrainer.outcomes["refused"], store.model().generation) == (1, 1)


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
    monkeypatch.setattr(scheduler, "_WORKER", worker)
    flushes = []
    retrainer = scheduler.RetrainScheduler(store, lambda: flushes.append(1), NOON)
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
