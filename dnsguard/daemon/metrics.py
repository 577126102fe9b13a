"""Serves the daemon's Prometheus metrics. No label ever holds a domain or a client."""

import math
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dnsguard.daemon.persistence import Persistence
from dnsguard.daemon.scheduler import RetrainScheduler
from dnsguard.errors import InputError
from dnsguard.ingest.live.feed import Feed
from dnsguard.model.bounds import Bounds
from dnsguard.pipeline import Pipeline
from dnsguard.store.recorder import HistoryRecorder

if TYPE_CHECKING:
    from dnsguard.fleet.source import FleetSource


@dataclass(eq=False)
class Metrics(Collector):
    """A collector that reads the daemon's components at each scrape.

    The daemon itself updates `bounds`, `reloads` and `processed_until`.
    """

    feed: Feed
    pipeline: Pipeline
    scheduler: RetrainScheduler
    persistence: Persistence
    recorder: HistoryRecorder
    bounds: Bounds
    reloads: dict[str, int] = field(default_factory=lambda: {"applied": 0, "refused": 0})
    processed_until: float = field(default_factory=time.time)
    fleet: "FleetSource | None" = None

    def __post_init__(self) -> None:
        # The starter model has no promotion time. The state's creation time is used instead, so
        # that a restart does not make the model look newer.
        try:
            self._starter_since = (self.persistence.store.folder / "secret").stat().st_mtime
        except OSError:
            self._starter_since = time.time()

    def collect(self) -> Iterator[Metric]:
        """Yield the current value of each of the daemon's Prometheus metrics."""
        stats, pipeline = self.feed.stats, self.pipeline
        scheduler, bounds, persistence = self.scheduler, self.bounds, self.persistence
        snapshot, model = pipeline.stats(), pipeline.model
        views = {v.name: 0 for v in pipeline.config.views} | {r.view.name: 1 for r in model.rules}
        for name, help_text, value in [
            ("queries_total", "Queries read.", stats.used),
            ("packets_dropped_total", "Packets or lines that were lost unread.", stats.lost),
            (
                "late_queries_total",
                "Queries counted in a later window.",
                snapshot.late_queries,
            ),
            ("windows_total", "20-second windows of domains closed.", snapshot.domain_windows),
            ("incidents_total", "Incidents opened.", persistence.actions["opened"]),
            ("alerts_total", "Events of incidents.", persistence.actions.total()),
            (
                "last_incident_timestamp_seconds",
                "When one last opened or escalated.",
                persistence.last_incident_time,
            ),
            (
                "incident_budget_per_day",
                "False incidents.",
                pipeline.config.incidents_per_day or math.inf,
            ),
            ("records_unparsed_total", "Records that should have been queries.", stats.unparsed),
            (
                "unrecorded_windows_total",
                "Windows of a flood left out of the history.",
                self.recorder.skipped,
            ),
            (
                "state_healthy",
                "0 if the state is damaged, or cannot be written.",
                not persistence.faults,
            ),
            ("state_bytes", "The state's size.", persistence.size),
            ("disk_free_bytes", "Free on the state's disk.", _free_bytes(persistence.store.folder)),
            ("key_evictions_total", "Keys evicted from the full table.", snapshot.evictions),
            (
                "open_incidents",
                "Incidents that are open.",
                snapshot.open_incidents,
            ),
            ("keys", "Domains and clients in the table.", snapshot.keys),
            (
                "largest_evicted_bytes",
                "The largest total evicted in 24 hours.",
                persistence.health.largest_evicted_bytes,
            ),
            (
                "case_randomisers",
                "Sources that randomise letter case.",
                persistence.health.case_randomisers,
            ),
            (
                "lag_seconds",
                "How far detection trails the clock.",
                time.time() - self.processed_until,
            ),
            ("model_generation", "The active model; 0 is the starter.", model.generation),
            (
                "model_timestamp_seconds",
                "When it became active.",
                scheduler.promoted_at or self._starter_since,
            ),
            ("retrain_duration_seconds", "How long the last retrain ran.", scheduler.last_seconds),
            (
                "provisional_baselines",
                "Baselines earned by age, after the learning period.",
                len(model.provisional),
            ),
            ("learning", "1 while the model is still learning.", model.learning.is_learning),
            (
                "leak_bound_bytes_per_day",
                "Through one unlisted domain with no baseline.",
                bounds.leak or math.inf,
            ),
            (
                "client_leak_bound_bytes_per_day",
                "Through many, from an ordinary client.",
                bounds.ordinary_client or math.inf,
            ),
            (
                "leak_bound_degraded",
                "1 if traffic was lost in 24 hours.",
                bounds.is_degraded(persistence.health),
            ),
        ]:
            yield _family(name, help_text, "", {"": value})
        yield _family(
            "records_skipped_total", "Records that gave no query.", "reason", stats.skipped()
        )
        yield _family(
            "listed_leak_bound_bytes_per_day",
            "Through one domain of a tier, with no baseline.",
            "tier",
            bounds.tiers,
        )
        certain = {"domain": bounds.certain_new_names, "client": bounds.certain_rotation}
        yield _family(
            "certain_new_name_bytes",
            "New names under unlisted domains at which an incident is certain.",
            "key",
            {kind: amount or math.inf for kind, amount in certain.items()},
        )
        yield _family("retrains_total", "Retrains ended.", "outcome", scheduler.outcomes)
        yield _family("reloads_total", "Reloads of the configuration.", "outcome", self.reloads)
        for name, help_text, field_name in (
            ("output_events_total", "Events delivered.", "sent"),
            ("output_failures_total", "Tries that failed.", "failures"),
            ("output_dropped_total", "Events that it will never get.", "dropped"),
            ("output_waiting_events", "Events not yet delivered.", "waiting"),
        ):
            workers = persistence.delivery.workers.items()
            yield _family(
                name, help_text, "output", {kind: getattr(c, field_name) for kind, c in workers}
            )
        yield _family("view_in_force", "1 if the view is active.", "view", views)
        yield _family("source_up", "0 if it cannot be read.", "source", self.feed.source_status())
        if fleet := self.fleet:
            yield _family(
                "sensor_healthy",
                "0 if it is silent or down, or its clock is wrong.",
                "sensor",
                fleet.health,
            )
            yield _family("batches_set_aside_total", "Not read.", "reason", fleet.set_aside)

    def serve(self, host: str, port: int) -> None:
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(namespace="dnsguard", registry=registry)
        try:
            start_http_server(port, host, registry)
        except OSError as error:
            raise InputError(
                f"Cannot serve metrics on {host}:{port}: {error.strerror}. Give another --metrics."
            ) from None


def _free_bytes(folder: Path) -> int:
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return 0


def _family(name: str, help_text: str, label: str, values: Mapping[str, float]) -> Metric:
    """Return a metric with one sample per label value: a counter if named *_total, else a gauge."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"dnsguard_{name}", help_text, labels=[label] if label else [])
    for label_value, value in values.items():
        family.add_metric([label_value], float(value))
    return family
