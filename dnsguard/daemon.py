"""`dnsguard run`: live sources into the pipeline, with retrains, checkpoints and signals."""

import logging
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from dnsguard.bounds import bounds_of
from dnsguard.config import Config
from dnsguard.detect.detector import Detector
from dnsguard.errors import InputError
from dnsguard.ingest.live import Feed
from dnsguard.ingest.sources import open_sources
from dnsguard.model import Model
from dnsguard.outputs.events import event_line
from dnsguard.outputs.metrics import Metrics
from dnsguard.outputs.summary import status_line
from dnsguard.outputs.systemd import notify
from dnsguard.pipeline import Pipeline, ahead
from dnsguard.records import DAY_SECONDS, SECOND, Alert, Checkpoint
from dnsguard.retrain.schedule import Retrainer
from dnsguard.store import Recorder, Store

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 600  # Each is some 70 MB, so more would wear a disk.
_HEALTH_SECONDS = 5
_QUEUED_BATCHES = 32  # With a ring, this rides out a slow disk or a change of model.
_NEED_RESTART = (
    "interface",
    "follow",
    "dnstap",
    "ports",
    "timezone",
    "ring_mib",
    "state",
    "metrics",
)


class Daemon:
    def __init__(self, load_config: Callable[[], Config], config: Config, store: Store) -> None:
        self._load_config, self._config, self._store = load_config, config, store
        self._wants_reload, now = False, time.time()
        self._recorder = Recorder(store.add_history)
        incidents = store.incidents_since(int(now - now % DAY_SECONDS) - DAY_SECONDS)
        model, detector = store.model(), Detector(store.secret, incidents)
        self._pipeline = Pipeline(config, model, store.secret, detector, self._recorder.add)
        self._pipeline.resume(checkpoint := store.checkpoint(), time.time_ns())
        self._retrainer = Retrainer(store, self._recorder.flush, now)
        self._feed, self._noted_losses = Feed(open_sources(config, checkpoint or {})), 0
        # Where followed logs resume, if the totals are saved as they now stand; None if unknown.
        self._positions: Checkpoint | None = self._feed.positions()
        if self._positions:  # Or a crash in the first minutes would skip to the logs' ends.
            self._checkpoint()
        self._metrics = Metrics(
            self._feed, self._pipeline, self._retrainer, bounds_of(model), store.health()
        )

    def run(self) -> None:
        if address := self._config.metrics_address():
            self._metrics.serve(*address)
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, lambda *_: self._feed.stop())
        signal.signal(signal.SIGHUP, self._on_hangup)
        log.info("Watching %s. %s", self._feed.names(), status_line(self._pipeline.model))
        notify("READY=1")
        try:
            self._watch()
        finally:
            notify("STOPPING=1")
            self._feed.stop()
            self._retrainer.stop()
            alerts = self._pipeline.finish()
            self._note_health()
            self._checkpoint()
            self._report(alerts)
            log.info("%s; %d lost.", self._feed.tally, self._feed.tally.lost)

    def _on_hangup(self, *_: object) -> None:
        self._wants_reload = True

    def _watch(self) -> None:
        chores = {
            0.25: self._tend,
            _HEALTH_SECONDS: self._note_health,
            CHECKPOINT_SECONDS: self._feed.ask_for_positions,
        }
        done_at = dict.fromkeys(chores, time.monotonic())
        for batch, names in ahead(map(self._pipeline.describe, self._feed), _QUEUED_BATCHES):
            if len(batch) and self._positions:
                self._positions = None
            self._report(self._pipeline.feed(batch, names))
            if batch.positions is not None:
                self._positions = batch.positions
                if not self._feed.has_ended:
                    self._checkpoint()
            self._metrics.fed_until = max(batch.until, self._pipeline.tables.now) / SECOND
            for period, chore in chores.items():
                if time.monotonic() - done_at[period] >= period:
                    chore()
                    done_at[period] = time.monotonic()

    def _report(self, alerts: list[Alert]) -> None:
        if alerts:
            sys.stdout.writelines(map(event_line, alerts))
            sys.stdout.flush()
            self._store.add_alerts(alerts)
            self._metrics.alerts += len(alerts)
            self._metrics.incidents += sum(alert.opens for alert in alerts)

    def _tend(self) -> None:
        notify("WATCHDOG=1")  # From the loop itself, so that any hang is seen.
        if self._wants_reload:
            self._wants_reload = False
            self._reload()
        # A second behind, so that the period's last window has closed.
        if model := self._retrainer.poll(self._config, time.time() - 1):
            self._use(model)
            log.info("%s", status_line(model))

    def _use(self, model: Model) -> None:
        self._pipeline.use(self._config, model)
        self._metrics.bounds = bounds_of(model)

    def _reload(self) -> None:
        notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            config = self._load_config()
        except InputError as error:
            log.error("%s The old configuration stays in force.", error)
            self._metrics.reloads["refused"] += 1
        else:
            kept = {key: getattr(self._config, key) for key in _NEED_RESTART}
            if changed := [key for key in kept if getattr(config, key) != kept[key]]:
                log.warning("A change of %s takes a restart.", " or ".join(changed))
            if (config := replace(config, **kept)) != self._config:
                self._config = config
                self._use(self._pipeline.model)
                self._retrainer.request()
            log.info("Reloaded the configuration.")
            self._metrics.reloads["applied"] += 1
        notify("READY=1")

    def _note_health(self) -> None:
        lost = self._feed.tally.lost - self._noted_losses
        self._noted_losses += lost
        if lost:
            log.warning("%d packets or lines were lost, so the leak bound is degraded.", lost)
        self._store.add_health(int(time.time()), self._pipeline.tables.take_health(lost))
        self._metrics.health = self._store.health()

    def _checkpoint(self) -> None:
        """After a fault in mid-log the last one stays, so that the lines since are read again."""
        if self._positions is not None:
            self._recorder.flush()
            self._store.save_checkpoint(self._pipeline.tables.arrays() | self._positions)
