"""Runs the retrain worker process when a retrain is due, without blocking the daemon."""

import json
import logging
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable

from dnsguard.config import Config
from dnsguard.core.times import HOUR_SECONDS
from dnsguard.errors import InputError
from dnsguard.model.model import Model
from dnsguard.store.feedback import Exclusion
from dnsguard.store.models import Decision
from dnsguard.store.store import Store
from dnsguard.store.timeline import delete_unused_history

log = logging.getLogger(__name__)

OUTCOMES = ("promoted", "refused", "failed", "timed_out")
_WORKER = [sys.executable, "-P", "-m", "dnsguard.train.worker"]


class RetrainScheduler:
    """Starts and supervises retrains, and notices when the active model changes.

    Retrains start at multiples of the period, so daily retrains fix the baselines for a UTC day.
    """

    def __init__(self, store: Store, flush_history: Callable[[], None], now: float) -> None:
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self.last_seconds = 0.0  # How long the last retrain took.
        self._store, self._flush_history = store, flush_history
        self._worker: subprocess.Popen[bytes] | None = None
        firsts = (first for first, _ in store.history.spans())
        self._started = store.models.last_retrain().seconds or min(firsts, default=now)
        self._has_failed = self._is_requested = self._is_rewritten = False
        self._retrain_before = store.models.last_retrain()
        self._data_version, self._sources = store.data_version(), self._model_sources()

    @property
    def promoted_at(self) -> int:
        """When the active model was activated, in epoch seconds, or 0 if there was no decision."""
        return self._sources[0].seconds

    def _model_sources(self) -> tuple[Decision, list[tuple[int, bool, float]], list[Exclusion]]:
        """Return what determines the active model: decision, verdict baselines, exclusions."""
        feedback = self._store.feedback
        verdict_baselines = [
            (one.id, one.is_final, one.weight) for one in feedback.verdict_baselines()
        ]
        return self._store.models.active_decision(), verdict_baselines, feedback.exclusions()

    def request(self) -> None:
        """Stop any running retrain and start one at the next poll, as after a reload."""
        self.stop()
        self._is_requested = True

    def postpone(self) -> None:
        """Stop any running retrain while `forget` rewrites the models.

        The next poll restarts that retrain, and loads the active model again.
        """
        self._is_rewritten = True
        if self._worker:
            self.request()

    def poll(self, config: Config, now: float) -> Model | None:
        """Start, reap or time out the worker. Return the active model if it has just changed."""
        if self._worker is None:
            period = min(config.retrain_seconds, HOUR_SECONDS if self._has_failed else float("inf"))
            if self._is_requested or now // period != self._started // period:
                self._start(config, now)
        elif (status := self._worker.poll()) is not None:
            self._worker = None
            self._finish(config, status, now)
        elif abs(now - self._started) > config.retrain_timeout_seconds:
            self.stop()
            self._fail(f"no result in {config.retrain_timeout_seconds:g} s", now, "timed_out")
        return self._changed_model()

    def _start(self, config: Config, now: float) -> None:
        """Flush the history, and start a retrain in a process of its own."""
        self._started, self._is_requested = now, False
        self._retrain_before = self._store.models.last_retrain()
        self._flush_history()
        try:
            self._worker = subprocess.Popen(
                [
                    *_WORKER,
                    str(self._store.folder),
                    json.dumps(config.training_settings()),
                    str(int(now)),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
                start_new_session=True,  # Terminal signals must not reach the worker.
            )
        except OSError as error:
            self._fail(str(error), now)

    def _finish(self, config: Config, status: int, now: float) -> None:
        """Record the outcome of a worker that has exited: a failure if it logged no decision."""
        if (decision := self._store.models.last_retrain()) == self._retrain_before:
            self._fail(f"exit status {status}", now)
            return
        delete_unused_history(self._store, config)
        self.outcomes[decision.action] += 1
        self.last_seconds, self._has_failed = now - self._started, False

    def _fail(self, reason: str, now: float, outcome: str = "failed") -> None:
        log.error("The retrain failed (%s). The old model stays active.", reason)
        self.outcomes[outcome] += 1
        self.last_seconds, self._has_failed = now - self._started, True

    def _changed_model(self) -> Model | None:
        """Return the active model if another process has changed it, and otherwise None.

        A change to the exclusions also requests a retrain.
        """
        is_rewritten, self._is_rewritten = self._is_rewritten, False
        if (version := self._store.data_version()) == self._data_version and not is_rewritten:
            return None
        self._data_version, before, self._sources = version, self._sources, self._model_sources()
        if self._sources[2] != before[2]:
            self.request()
        try:
            return self._store.model() if is_rewritten or self._sources != before else None
        except InputError as error:
            log.error("%s The old model stays active.", error)
            return None

    def stop(self) -> None:
        if self._worker:
            self._worker.kill()
            self._worker.wait()
            self._worker = None
