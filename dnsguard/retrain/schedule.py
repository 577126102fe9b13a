"""Running the retrain worker when it is due, without ever waiting for it."""

import json
import logging
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict

from dnsguard.config import Config
from dnsguard.errors import InputError
from dnsguard.model import Model
from dnsguard.records import HOUR_SECONDS
from dnsguard.retrain.history import forget_unused
from dnsguard.store import Store, open_private

log = logging.getLogger(__name__)

OUTCOMES = ("promoted", "failed", "timed_out")
_WORKER = [sys.executable, "-P", "-m", "dnsguard.retrain.worker"]


class Retrainer:
    """Retrains fall on multiples of the period, so daily ones fix baselines for a UTC day."""

    def __init__(self, store: Store, flush_history: Callable[[], None], now: float) -> None:
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self.last_seconds = 0.0  # How long the last one took.
        self.promoted_at = store.promoted_at()
        self._store, self._flush_history = store, flush_history
        self._worker: subprocess.Popen[bytes] | None = None
        self._started = self.promoted_at or min((first for first, _ in store.spans()), default=now)
        self._has_failed = self._is_wanted = False

    def request(self) -> None:
        """Retrain at once, as after a change of the configuration."""
        self.stop()
        self._is_wanted = True

    def poll(self, config: Config, now: float) -> Model | None:
        """The new model, if one has just come into force."""
        if self._worker is None:
            period = min(config.retrain_seconds, HOUR_SECONDS if self._has_failed else float("inf"))
            if self._is_wanted or now // period > self._started // period:
                self._start(config, now)
        elif (status := self._worker.poll()) is not None:
            self._worker = None
            return (
                self._promote(config, now)
                if status == 0
                else self._fail(f"exit status {status}", now)
            )
        elif now - self._started > config.retrain_timeout_seconds:
            self.stop()
            self._fail(f"no result in {config.retrain_timeout_seconds:g} s", now, "timed_out")
        return None

    def _start(self, config: Config, now: float) -> None:
        self._started, self._is_wanted = now, False
        self._flush_history()
        try:
            self._store.candidate_path.unlink(missing_ok=True)  # An orphan may still write to it.
            with open_private(self._store.candidate_path) as candidate:
                self._worker = subprocess.Popen(
                    [*_WORKER, str(self._store.folder), json.dumps(asdict(config))],
                    stdin=subprocess.DEVNULL,
                    stdout=candidate,
                    env=os.environ | {"OMP_NUM_THREADS": "1"},
                    start_new_session=True,  # Signals for the daemon's terminal are not for it.
                )
        except OSError as error:
            self._fail(str(error), now)

    def _promote(self, config: Config, now: float) -> Model | None:
        try:
            model = self._store.promote(Model.load(self._store.candidate_path), int(now))
        except (InputError, OSError) as error:
            return self._fail(str(error), now)
        self._store.candidate_path.unlink()
        forget_unused(self._store, config)
        self.outcomes["promoted"] += 1
        self.last_seconds, self.promoted_at, self._has_failed = now - self._started, int(now), False
        return model

    def _fail(self, reason: str, now: float, outcome: str = "failed") -> Model | None:
        log.error("The retrain failed (%s). The old model stays in force.", reason)
        self.outcomes[outcome] += 1
        self.last_seconds, self._has_failed = now - self._started, True
        return None

    def stop(self) -> None:
        if self._worker:
            self._worker.kill()
            self._worker.wait()
            self._worker = None
