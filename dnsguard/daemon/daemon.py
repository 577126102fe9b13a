"""The daemon's main loop, which feeds live sources to the pipeline and runs periodic tasks."""

import logging
import math
import signal
import time
from collections.abc import Callable
from dataclasses import replace

from dnsguard.config import NEED_RESTART, Config
from dnsguard.core.batch import Batch
from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.read_ahead import read_ahead
from dnsguard.core.times import DAY_SECONDS, NEVER, SECOND
from dnsguard.daemon.metrics import Metrics
from dnsguard.daemon.persistence import Persistence
from dnsguard.daemon.scheduler import RetrainScheduler
from dnsguard.daemon.systemd import notify
from dnsguard.errors import InputError
from dnsguard.ingest.live.feed import Feed
from dnsguard.ingest.live.opening import open_sources
from dnsguard.ingest.order.time_outliers import TIME_JUMP
from dnsguard.ingest.stats import ParseStats
from dnsguard.pipeline import Pipeline
from dnsguard.render.status import allowance_text, site_bounds, status_line
from dnsguard.store.recorder import HistoryRecorder
from dnsguard.store.recovery import newest_readable_model, readable_checkpoint
from dnsguard.store.store import Store

log = logging.getLogger(__name__)

# Most saves write only the changes: a full checkpoint is about 70 MB, and would wear out a disk.
SAVE_SECONDS = 30
_FULL_CHECKPOINT_SECONDS, _HEALTH_SECONDS, _RETENTION_SECONDS = 1800, 5, 60
_CLOCK_STEP = 5 * SECOND
# Together with the capture ring, this queue absorbs a pause for a slow disk or a change of model.
_QUEUED_BATCHES = 16


class Daemon:
    def __init__(
        self,
        load_config: Callable[[], Config],
        config: Config,
        store: Store,
        seed: int | None = None,
    ) -> None:
        self._load_config, self._store, self._wants_reload = load_config, store, False
        config = replace(config, pseudonyms=store.has_pseudonyms(config))
        self._persistence = persistence = Persistence(store, config)
        self._recorder = HistoryRecorder(persistence.add_history)
        (model, fault), checkpoint = newest_readable_model(store), readable_checkpoint(store)
        if fault or not store.is_persistent:
            persistence.faults["load" if store.is_persistent else "open"] = fault or ""
        # The pipeline's copy is adapted to `popular_domains`, which a reload may change.
        self._model, fleet = model, None
        if config.fleet.server:
            from dnsguard.fleet.source import FleetSource

            fleet = FleetSource(config.fleet, store.secret, checkpoint or {})
        self._pipeline = Pipeline(
            config,
            model,
            store.secret,
            self._recorder.add,
            seed=seed,
            incidents=persistence.open_incidents(),
            sensor_names=fleet.sensor_names if fleet else None,
        )
        self._pipeline.resume(checkpoint, NEVER)
        self._scheduler = RetrainScheduler(store, self._recorder.flush, time.time())
        sources = open_sources(config, checkpoint or {}) + ([fleet] if fleet else [])
        self._feed, self._recorded_stats = Feed(sources, checkpoint), ParseStats()
        self._metrics = Metrics(
            self._feed,
            self._pipeline,
            self._scheduler,
            persistence,
            self._recorder,
            site_bounds(model, config),
        )
        self._metrics.fleet, self._full_saved_at = fleet, time.monotonic()
        self._check_clock()
        # The source positions that match the current totals, or None if they are unknown.
        self._positions: Checkpoint | None = self._feed.positions()
        # Save at once, or the start after an early crash would skip to the end of a tailed log.
        self._save()

    @property
    def _config(self) -> Config:
        return self._pipeline.config

    def run(self) -> None:
        """Process live traffic until a signal or the end of the sources, then save the state."""
        if address := self._config.metrics_address():
            self._metrics.serve(*address)
        for stop in (signal.SIGTERM, signal.SIGINT):
            signal.signal(stop, lambda *_: self._feed.stop())
        signal.signal(signal.SIGHUP, self._on_hangup)
        status = status_line(self._pipeline.model, self._config)
        log.info("Watching %s. %s", self._feed.source_names(), status)
        self._log_allowances()
        notify("READY=1")
        try:
            self._main_loop()
        finally:
            notify("STOPPING=1")
            self._feed.stop()
            self._scheduler.stop()
            self._persistence.report(self._pipeline.close_windows())
            self._full_saved_at = -math.inf
            self._save()
            self._persistence.close()
            log.info("%s; %d lost.", self._feed.stats, self._feed.stats.lost)

    def _on_hangup(self, *_: object) -> None:
        self._wants_reload = True

    def _main_loop(self) -> None:
        """Feed each batch to the pipeline, and run the periodic tasks between batches."""
        periodic_tasks = {
            0.2: self._poll,
            _HEALTH_SECONDS: self._report_health,
            SAVE_SECONDS: self._feed.request_positions,
            _RETENTION_SECONDS: self._enforce_retention,
        }
        done_at = dict.fromkeys(periodic_tasks, time.monotonic())
        for batch, names in read_ahead(
            map(self._pipeline.parse_names, self._feed), _QUEUED_BATCHES
        ):
            if len(batch) and self._positions:
                self._positions = None
            if 0 < batch.replayed_from < self._pipeline.stats().window_time - TIME_JUMP:
                log.warning("The fleet's queries take time back. The totals carry on.")
                self._persistence.report(self._pipeline.rewind(batch.replayed_from))
            self._persistence.report(self._pipeline.feed(batch, names))
            self._after_batch(batch)
            for period, task in periodic_tasks.items():
                if time.monotonic() - done_at[period] >= period:
                    task()
                    done_at[period] = time.monotonic()

    def _after_batch(self, batch: Batch) -> None:
        """Check the clock, update the lag metric, and save if the batch has source positions."""
        self._check_clock()
        self._metrics.processed_until = (
            max(batch.watermark, self._pipeline.stats().meter_time) / SECOND
        )
        if batch.positions is not None:
            self._positions = batch.positions
            if not self._feed.has_ended:
                self._save()

    def _check_clock(self) -> None:
        """Rewind the pipeline's time if the system clock has stepped backwards."""
        stats, now = self._pipeline.stats(), time.time_ns()
        if (step := max(stats.window_time, stats.meter_time) - now) > _CLOCK_STEP:
            log.warning("The clock went back by %d s. The totals carry on.", step // SECOND)
            self._persistence.report(self._pipeline.rewind(now))
            if step > DAY_SECONDS * SECOND:
                self._recorder.flush()
                self._persistence.on_clock_jump(now // SECOND)

    def _poll(self) -> None:
        """Ping the systemd watchdog, and handle reloads, model changes and pending deliveries."""
        notify("WATCHDOG=1")  # Sent from the main loop, so that systemd notices any hang.
        if self._wants_reload:
            self._wants_reload = False
            self._reload()
        if self._store.is_persistent:
            self._persistence.attempt("check for a new model", self._poll_models)
        self._persistence.attempt("record deliveries", self._persistence.delivery.pump)

    def _poll_models(self) -> None:
        """Notice pending commands, drive the retrain scheduler, and activate any changed model."""
        if self._persistence.has_commands():
            self._feed.request_positions()
        if self._store.commands.is_forgetting():  # A retrain would restore the erased key.
            self._scheduler.postpone()
        # The scheduler runs a second late, so that the retrain period's last window has closed.
        elif model := self._scheduler.poll(self._config, time.time() - 1):
            self._pipeline.activate(model)
            self._model, self._metrics.bounds = model, site_bounds(model, self._config)
            self._persistence.faults.pop("load", None)
            log.info("%s", status_line(model, self._config))
        self._persistence.emit_decisions()

    def _log_allowances(self) -> None:
        for allowance in self._config.allowances:
            log.info("%s", allowance_text(allowance))

    def _reload(self) -> None:
        """Reload the configuration, keeping the old values of the keys that need a restart."""
        notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        old = self._config
        kept = {key: getattr(old, key) for key in NEED_RESTART}
        try:
            config = self._load_config()
            self._pipeline.reconfigure(replace(config, **kept), self._model)
        except InputError as error:
            log.error("%s The old configuration stays active.", error)
            self._metrics.reloads["refused"] += 1
        else:
            if changed := [key for key in kept if getattr(config, key) != kept[key]]:
                log.warning("A change of %s takes a restart.", " or ".join(changed))
            if config.training_settings() != old.training_settings():
                self._scheduler.request()
            self._metrics.bounds = site_bounds(self._model, config)
            self._persistence.attempt(
                "add an output", lambda: self._persistence.delivery.reconfigure(config.outputs)
            )
            log.info("Reloaded the configuration.")
            self._log_allowances()
            self._metrics.reloads["applied"] += 1
        notify("READY=1")

    def _report_health(self) -> None:
        self._record_health()
        if self._persistence.faults:  # An early save shows whether the state is writable again.
            self._feed.request_positions()

    def _record_health(self) -> None:
        """Store the health counters since the last call, and warn of lost packets or lines."""
        stats = self._feed.stats
        recent, self._recorded_stats = ParseStats(stats.counts - self._recorded_stats.counts), stats
        if recent.lost:
            log.warning(
                "%d packets or lines were lost, so the leak bound is degraded.", recent.lost
            )
        health = self._pipeline.health(recent.lost, resets=True)
        self._persistence.add_health(replace(health, queries=recent.used, unparsed=recent.unparsed))

    def _enforce_retention(self) -> None:
        self._persistence.attempt(
            "keep within state_mib", lambda: self._persistence.enforce_retention(self._config)
        )

    def _save(self) -> None:
        """Apply pending commands and save a checkpoint, if the sources' positions are known.

        After a failure partway through a log the positions are unknown. The last checkpoint then
        stays, so the next start reads the later lines again.
        """
        persistence = self._persistence
        self._record_health()
        if self._positions is not None and self._store.is_persistent:
            persistence.attempt(
                "apply a command",
                lambda: persistence.apply_commands(self._pipeline, self._save_all),
            )
            persistence.attempt("save the totals", self._save_all)

    def _save_all(self) -> None:
        """Store the history, the incidents and a checkpoint, then acknowledge the sources' data."""
        self._recorder.flush()
        self._persistence.save(self._pipeline.take_changed_incidents())
        is_full_due = time.monotonic() - self._full_saved_at > _FULL_CHECKPOINT_SECONDS
        arrays = self._pipeline.checkpoint(only_changes=not is_full_due) | (self._positions or {})
        # If this save fails, the next one must be a full checkpoint.
        full_saved_at, self._full_saved_at = self._full_saved_at, -math.inf
        self._store.save_checkpoint(arrays)
        self._full_saved_at = time.monotonic() if is_full_due else full_saved_at
        self._feed.acknowledge(self._positions or {})
