"""The pipeline: query batches in, windows and alerts out, with no I/O and no wall clock.

The daemon, the commands, training and triage all reach detection through its methods.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from dnsguard.config import Config
from dnsguard.core.addresses import network_rows
from dnsguard.core.batch import Batch
from dnsguard.core.checkpoint import REPORTED_KEYS, Checkpoint, without_open_windows
from dnsguard.core.health import Health
from dnsguard.core.keys import CLIENT, KEY_KINDS, unpack_keys
from dnsguard.core.read_ahead import read_ahead
from dnsguard.core.times import HOUR_SECONDS, NEVER, SECOND, WINDOW_SECONDS
from dnsguard.core.windows import BYTES, Windows
from dnsguard.detect.detector import Detector, ScoredWindows
from dnsguard.detect.draws import period_of, secret_from_seed
from dnsguard.detect.incident import Alert, Incident
from dnsguard.features.allowances import Allowances
from dnsguard.features.backlog_windows import BacklogAwareWindower
from dnsguard.features.meter.charge import ChargeConfig, charge, look_up_baselines
from dnsguard.features.pseudonyms import Pseudonyms
from dnsguard.features.qname import NameParser, ParsedNames, hash_keys
from dnsguard.features.tables import FeatureTables
from dnsguard.features.windows import ChargedBatch, WindowResults
from dnsguard.jit.hashmap import HashMap
from dnsguard.model.model import Model
from dnsguard.model.thresholds import burst_thresholds, constant_thresholds, scoring_thresholds


class PipelineStats(NamedTuple):
    """A snapshot of a pipeline's clocks and counters."""

    meter_started: int  # The time of the first query that the meter saw, or 0.
    meter_time: int  # The time of the latest query that the meter charged.
    window_time: int  # The windows' clock, which advances even when there is no traffic.
    domain_windows: int  # The 20-second windows of domains that have closed.
    late_queries: int  # The queries that were out of order, and so counted in a later window.
    keys: int
    evictions: int
    open_incidents: int
    expected_alerts: float  # The expected number of random draws that flagged their key.


class Erasable(Protocol):
    """The clients and names that `forget` is to erase."""

    @property
    def keys(self) -> Collection[bytes]: ...

    @property
    def topmost_keys(self) -> Collection[bytes]: ...

    def covers(self, key: bytes) -> bool: ...

    def erase_from_incident(self, incident: Incident) -> None: ...


class Pipeline:
    """Meters, aggregates and scores queries. Results do not depend on batch boundaries.

    Call every method between two batches and from one thread, except `parse_names` and `stats`.
    """

    def __init__(
        self,
        config: Config,
        model: Model,
        secret: bytes,
        on_closed: Callable[[Windows], None] | None = None,
        *,
        seed: int | None = None,
        incidents: Iterable[Incident] = (),
        sensor_names: Mapping[int, str] | None = None,
        keeps_all_totals: bool = True,
        detector: Detector | None = None,
    ) -> None:
        """`on_closed` gets every closed 20-second window, in arrays that it must not keep.

        The random draws derive from `seed`, or from `secret` if there is no seed. `incidents` are
        the incidents that are still open. `keeps_all_totals` also keeps the totals that only a
        later model or a backlog would need. An evaluation passes its own `detector`.
        """
        self.on_closed, self._keeps_all_totals = on_closed, keeps_all_totals
        self._tables = FeatureTables(secret, is_live=keeps_all_totals)
        self._hash_key = self._tables.meter.hash_key
        self._pseudonyms = Pseudonyms(secret) if config.pseudonyms else None
        self._allowances = Allowances([], self._hash_key)
        self._windower = BacklogAwareWindower(len(self._tables.meter.keys.rows))
        draw_secret = secret if seed is None else secret_from_seed(seed)
        self._detector = detector or Detector(draw_secret, incidents, sensor_names)
        self._domain_windows = 0
        self.reconfigure(config, model)

    def reconfigure(self, config: Config, model: Model) -> None:
        """Replace the configuration and the model, and keep all running totals."""
        # The parser comes first, so that a ranking that cannot be read changes nothing.
        self._name_parser = NameParser(self._hash_key, config.popular_domains, config.local_zones)
        self.config = config
        self.activate(model)

    def activate(self, model: Model) -> None:
        """Replace the model, and keep all running totals. The ranking is not read again."""
        config = self.config
        self.model = model = model.for_ranking(config.popular_domains)
        self._thresholds = [scoring_thresholds(model, rule) for rule in range(len(model.rules))]
        self._no_thresholds = constant_thresholds(model, np.inf)
        # A view that is not active yet keeps totals, so that they are complete on activation.
        scored = {(rule.view.key, rule.view.seconds) for rule in model.rules}
        unscored = {(v.key, v.seconds) for v in config.views if v.seconds > WINDOW_SECONDS} - scored
        self._unscored = sorted(unscored) if self._keeps_all_totals else []
        earlier_usage = self._allowances.usage
        self._allowances = Allowances(
            [(a, config.networks_of(a.clients)) for a in config.allowances], self._hash_key
        )
        self._allowances.restore_usage(earlier_usage)
        self._charge_config = ChargeConfig(
            network_rows(config.resolver_networks()),
            HashMap.from_pairs(hash_keys(self._hash_key, model.keys), np.arange(len(model.keys))),
            burst_thresholds(model),
            np.fromiter(map(model.provisional.__contains__, model.keys), np.uint8),
            int(config.learning_hours * HOUR_SECONDS),
            int(bool(model.keys) and not model.learning.is_starter),
            self._allowances.usage,
        )
        self._look_up_baselines()
        # A bound method here would make a cycle, and keep the tables alive after their last use.
        role_of = functools.partial(_role_of, config, self._pseudonyms)
        self._detector.reconfigure(model, self._hash_key, role_of)

    def parse_names(self, batch: Batch) -> tuple[Batch, ParsedNames]:
        """Return a batch with its parsed names. This step may run ahead in another thread."""
        return batch, self._name_parser.parse_names(batch)

    def feed(self, batch: Batch, names: ParsedNames) -> list[Alert]:
        """Process one batch, as `parse_names` returned it, and return the alerts that it causes."""
        return self._detect(self._charge(batch, names))

    def run(
        self, batches: Iterable[Batch], checkpoint: Checkpoint | None = None
    ) -> Iterator[Alert]:
        """Process a whole input under one model and yield its alerts, with a thread per stage."""

        def charged() -> Iterator[ChargedBatch]:
            unused = checkpoint
            for batch, names in read_ahead(map(self.parse_names, read_ahead(batches))):
                if unused and len(batch):
                    self.resume(unused, int(batch.rows["time"][0]))
                    unused = None
                yield self._charge(batch, names)

        for queries in read_ahead(charged()):
            yield from self._detect(queries)
        yield from self.close_windows()

    def close_windows(self) -> list[Alert]:
        """Close and score the open windows now, and return the alerts that they cause."""
        return [alert for results in self._windower.close() for alert in self._score(results)]

    def close_incidents(self) -> list[Alert]:
        """Close every open incident, because the input has ended."""
        return self._detector.tracker.close_all(self._windower.now)

    def rewind(self, time: int) -> list[Alert]:
        """Follow a clock that was set back to `time`, so that windows do not wait for it.

        The open windows are closed first, and their alerts are returned.
        """
        alerts = self.close_windows()
        self._windower.rewind()
        self._tables.rewind(time)
        self._detector.rewind(time // SECOND)
        return alerts

    def apply_verdict(self, key: bytes, incident_id: str) -> None:
        """Drop an incident that an analyst has judged, and reset its key's totals.

        Close the windows first. If a later incident of the key is open, nothing changes.
        """
        if self._detector.tracker.id_of(key) in (None, incident_id):
            self._reset_key(key)

    def forget(self, target: Erasable) -> None:
        """Erase clients and names from all that is in memory. Close the windows first."""
        for incident in self._detector.tracker.incidents():
            if target.covers(incident.key):
                self._reset_key(incident.key)
            target.erase_from_incident(incident)
        self._detector.tracker.forget_recent_queries()
        self._tables.forget(target.topmost_keys, target.keys)

    @staticmethod
    def forget_in_checkpoint(checkpoint: Checkpoint, secret: bytes, target: Erasable) -> Checkpoint:
        """Return a checkpoint without some clients and names, for when no pipeline is running."""
        tables = FeatureTables(secret)
        tables.resume(checkpoint, NEVER)
        tables.forget(target.topmost_keys, target.keys)
        return without_open_windows(checkpoint) | tables.checkpoint()

    def checkpoint(self, *, only_changes: bool = False) -> Checkpoint:
        return (
            self._tables.checkpoint(only_changes=only_changes)
            | self._windower.checkpoint()
            | self._detector.checkpoint()
            | {"allowances": self._allowances.usage}
        )

    def resume(self, checkpoint: Checkpoint | None, time: int) -> None:
        """Before the first batch, load a checkpoint if traffic from `time` follows it."""
        if checkpoint and self._tables.resume(checkpoint, time):
            self._allowances.restore_usage(checkpoint.get("allowances", ()))
            self._detector.resume(checkpoint)
            self._windower.resume(checkpoint)
            self._look_up_baselines()
            if REPORTED_KEYS in checkpoint:
                for key in unpack_keys(checkpoint[REPORTED_KEYS].tobytes()):
                    self._reset_key(key)

    def take_changed_incidents(self) -> list[Incident]:
        """Return the open incidents that have changed since the last call."""
        return self._detector.tracker.take_changed()

    def stats(self) -> PipelineStats:
        """Return a snapshot of the pipeline's clocks and counters."""
        return PipelineStats(
            meter_started=self._tables.started,
            meter_time=self._tables.now,
            window_time=self._windower.now,
            domain_windows=self._domain_windows,
            late_queries=self._windower.late_queries,
            keys=self._tables.key_count,
            evictions=self._tables.evictions,
            open_incidents=len(self._detector.tracker),
            expected_alerts=self._detector.expected_alerts,
        )

    def health(self, lost_packets: int = 0, *, resets: bool = False) -> Health:
        """Return what has weakened the leak bound since the last call with `resets`."""
        return self._tables.health(lost_packets, resets=resets)

    def probabilities(self, rule: int, windows: Windows) -> np.ndarray:
        """Return the chance with which one of the model's rules flags each window."""
        return self.model.probability(rule, windows.rows["features"], windows.rows["baseline_row"])

    def is_flagged(self, key: bytes, window_seconds: int, start: int, probability: float) -> bool:
        """Return whether a probability exceeds a key's random draw for the window at `start`."""
        period = period_of(self.model, window_seconds, start)
        return self._detector.draws.draw(key, period) < probability

    def _charge(self, batch: Batch, names: ParsedNames) -> ChargedBatch:
        tables, matches = self._tables, self._allowances.matches(batch, names.rows)
        if self._pseudonyms and len(batch):
            batch = self._pseudonyms.applied_to(batch)
        charges = charge(batch, names, matches, tables.meter, self._charge_config, tables.clock)
        return ChargedBatch(batch, names, charges)

    def _detect(self, charged: ChargedBatch) -> list[Alert]:
        self._detector.observe(charged)
        alerts = [a for results in self._windower.add(charged) for a in self._score(results)]
        return alerts + self._detector.advance(self._windower.now // SECOND)

    def _score(self, results: WindowResults) -> list[Alert]:
        """Add closed windows to each view's totals, score totals and bursts, and return alerts."""
        closed, bursts = results
        self._domain_windows += int(np.count_nonzero(closed.rows["kind"] != CLIENT))
        if self.on_closed and len(closed):
            self.on_closed(closed)
        for span in self._unscored:
            self._tables.totals(*span).add(closed, self._no_thresholds)
        found = []
        for index, rule in enumerate(self.model.rules):
            if rule.view.certain_burst and len(bursts):
                kind = KEY_KINDS.index(rule.view.key)
                found.append((index, bursts[bursts.rows["kind"] == kind], False))
        for index, rule in enumerate(self.model.rules):
            if rule.value or rule.net:
                totals = self._tables.totals(rule.view.key, rule.view.seconds)
                column = rule.view.reward_column or BYTES
                found.append((index, totals.add(closed, self._thresholds[index], column), True))
        scored = [
            ScoredWindows(index, windows, self.probabilities(index, windows), is_closed)
            for index, windows, is_closed in found
            if len(windows)
        ]
        return self._detector.detect(self.model, scored, closed)

    def _look_up_baselines(self) -> None:
        look_up_baselines(self._tables.meter, self._charge_config)
        self._windower.set_baselines(self._charge_config.baselines)

    def _reset_key(self, key: bytes) -> None:
        (key_hash,) = hash_keys(self._hash_key, [key]).tolist()
        self._tables.reset_key(key_hash)
        self._detector.reset_key(key, key_hash)


def _role_of(config: Config, pseudonyms: Pseudonyms | None, client: bytes) -> str | None:
    return config.role_of(pseudonyms.real_address(client) if pseudonyms else client)
