"""The one pipeline: query batches in, windows and alerts out, with no I/O and no wall clock."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from dnsguard.config import Config
from dnsguard.core.addresses import network_rows
from dnsguard.core.batch import Batch
from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.keys import CLIENT, KEY_KINDS
from dnsguard.core.read_ahead import read_ahead
from dnsguard.core.times import HOUR_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.core.windows import BURST, BYTES, Windows
from dnsguard.detect.detector import Detector, ScoredWindows
from dnsguard.detect.incident import Alert
from dnsguard.detect.tracker import Lookups
from dnsguard.features.allowances import Allowances
from dnsguard.features.backlog_windows import BacklogAwareWindower
from dnsguard.features.meter.charge import ChargeConfig, charge, look_up_baselines
from dnsguard.features.pseudonyms import Pseudonyms
from dnsguard.features.qname import NameParser, ParsedNames, hash_keys
from dnsguard.features.tables import FeatureTables
from dnsguard.features.windows import ChargedBatch, WindowResults
from dnsguard.jit.hashmap import HashMap
from dnsguard.model.model import Model


class Pipeline:
    """Cutting the same queries into other batches changes nothing."""

    def __init__(
        self,
        config: Config,
        model: Model,
        secret: bytes,
        detector: Detector,
        on_closed: Callable[[Windows], None] | None = None,
        *,
        keeps_all_totals: bool = True,
    ) -> None:
        """`on_closed` gets every 20-second window, in arrays that it must not keep.

        A pipeline is lasting if another model may follow this one, here or after a checkpoint.
        """
        self._keeps_all_totals = keeps_all_totals
        self.tables = FeatureTables(secret, is_live=keeps_all_totals)
        self.detector, self.on_closed = detector, on_closed
        self.window_count = 0  # Of domains.
        self._reader = NameParser(self.tables.meter.hash_key)
        self.windower = BacklogAwareWindower(len(self.tables.meter.keys.rows))
        self._pseudonyms = Pseudonyms(secret) if config.pseudonyms else None
        self._allowed = Allowances([], self.tables.meter.hash_key)
        self.reconfigure(config, model)

    def checkpoint(self, *, only_changes: bool = False) -> Checkpoint:
        """A checkpoint, between two batches."""
        own = {"allowances": self._allowed.usage, "excuses": self.detector.discount()}
        return self.tables.checkpoint(only_changes=only_changes) | self.windower.checkpoint() | own

    def resume(self, checkpoint: Checkpoint | None, time: int) -> None:
        """Before the first batch, take up the meter and the totals if `time` follows them."""
        if checkpoint and self.tables.resume(checkpoint, time):
            look_up_baselines(self.tables.meter, self._site)
            self._allowed.restore_usage(checkpoint.get("allowances", ()))
            self.detector.tracker.discount.resume(checkpoint.get("excuses", ()))
            self.windower.resume(checkpoint)
            self.windower.set_baselines(self._site.baselines)

    def reconfigure(self, config: Config, model: Model) -> None:
        """Swap the model and the configuration between two batches. Every total carries on."""
        self.config, self.model = config, model
        rows = np.arange(-1, len(model.keys))
        self._lines = [self._lines_worth_a_look(rule, rows) for rule in range(len(model.rules))]
        # A view that is not active yet keeps its totals, to be whole when it is.
        scored = {(rule.view.key, rule.view.seconds) for rule in model.rules}
        unscored = {(v.key, v.seconds) for v in config.views if v.seconds > WINDOW_SECONDS} - scored
        self._unscored = sorted(unscored) if self._keeps_all_totals else []
        self._no_lines = np.full(len(rows), np.inf)
        hash_key, earlier = self.tables.meter.hash_key, self._allowed.usage
        self._allowed = Allowances(
            [(a, config.networks_of(a.clients)) for a in config.allowances], hash_key
        )
        self._allowed.restore_usage(earlier)
        self._site = ChargeConfig(
            network_rows(config.resolver_networks()),
            HashMap.from_pairs(hash_keys(hash_key, model.keys), rows[1:]),
            self._burst_lines(rows),
            int(config.learning_hours * HOUR_SECONDS),
            int(bool(model.keys) and not model.learning.is_starter),
            self._allowed.usage,
        )
        look_up_baselines(self.tables.meter, self._site)
        self.windower.set_baselines(self._site.baselines)
        real_address = self._pseudonyms.real_address if self._pseudonyms else bytes
        self.detector.reconfigure(config, model, Lookups(hash_key, real_address))

    def _lines_worth_a_look(self, index: int, rows: np.ndarray) -> np.ndarray:
        rule = self.model.rules[index]
        if rule.value is None or rule.view.reward != ("bytes",):
            return np.full(len(rows), -1.0)
        return self.model.baseline_limits(index, rows, BYTES) + rule.value

    def _burst_lines(self, rows: np.ndarray) -> np.ndarray:
        kinds = self.model.kinds_of_lines()
        rows, lines = np.append(-1, rows), np.full(len(kinds), np.inf)
        for index, rule in enumerate(self.model.rules):
            if rule.view.certain_burst:
                is_kind = kinds == KEY_KINDS.index(rule.view.key)
                lines[is_kind] = rule.burst_threshold(
                    self.model.baseline_limits(index, rows[is_kind], BURST)
                )
        return lines

    def parse_names(self, batch: Batch) -> tuple[Batch, ParsedNames]:
        """The part of the work that keeps no state, so may run ahead in another thread."""
        return batch, self._reader.parse_names(batch)

    def feed(self, batch: Batch, names: ParsedNames) -> list[Alert]:
        return self._add(self._charge(batch, names))

    def _charge(self, batch: Batch, names: ParsedNames) -> ChargedBatch:
        tables, choices = self.tables, self._allowed.matches(batch, names.rows)
        if self._pseudonyms and len(batch):
            batch = self._pseudonyms.applied_to(batch)
        charges = charge(batch, names, choices, tables.meter, self._site, tables.clock)
        return ChargedBatch(batch, names, charges)

    def _add(self, charged: ChargedBatch) -> list[Alert]:
        self.detector.observe(charged)
        alerts = [alert for step in self.windower.add(charged) for alert in self._judge(step)]
        return alerts + self.detector.advance(self.windower.now // SECOND)

    def close_incidents(self) -> list[Alert]:
        """At the end of the input."""
        return self.detector.tracker.close_all(self.windower.now)

    def reset_key(self, key: bytes) -> None:
        """After a verdict, only what comes next counts. Call it with no window open."""
        (key_hash,) = hash_keys(self.tables.meter.hash_key, [key]).tolist()
        self.tables.reset_key(key_hash)
        self.detector.reset_key(key, key_hash)

    def rewind(self, time: int) -> list[Alert]:
        """The clock has been set back to `time`, and windows must not wait for it to catch up."""
        alerts = self.finish()
        self.windower.rewind()
        self.tables.rewind(time)
        self.detector.rewind(time // SECOND)
        return alerts

    def finish(self) -> list[Alert]:
        return [alert for step in self.windower.close() for alert in self._judge(step)]

    def run(
        self, batches: Iterable[Batch], checkpoint: Checkpoint | None = None
    ) -> Iterator[Alert]:
        """Take a whole input under one model, with each stage in a thread of its own."""

        def charged() -> Iterator[ChargedBatch]:
            unused = checkpoint
            for batch, names in read_ahead(map(self.parse_names, read_ahead(batches))):
                if unused and len(batch):
                    self.resume(unused, int(batch.rows["time"][0]))
                    unused = None
                yield self._charge(batch, names)

        for queries in read_ahead(charged()):
            yield from self._add(queries)
        yield from self.finish()

    def _judge(self, step: WindowResults) -> list[Alert]:
        self.window_count += int(np.count_nonzero(step.closed.rows["kind"] != CLIENT))
        if self.on_closed and len(step.closed):
            self.on_closed(step.closed)
        for span in self._unscored:
            self.tables.totals(*span).add(step.closed, self._no_lines)
        looks = []
        for index, rule in enumerate(self.model.rules):
            if rule.view.certain_burst and len(step.bursts):
                kind = KEY_KINDS.index(rule.view.key)
                looks.append((index, step.bursts[step.bursts.rows["kind"] == kind], False))
        for index, rule in enumerate(self.model.rules):
            if rule.value or rule.net:
                totals = self.tables.totals(rule.view.key, rule.view.seconds)
                looks.append((index, totals.add(step.closed, self._lines[index]), True))
        scored = [self.score(*look) for look in looks if len(look[1])]
        return self.detector.detect(self.model, scored, step.closed)

    def score(self, rule: int, windows: Windows, is_whole: bool = True) -> ScoredWindows:
        rows = windows.rows
        chances = self.model.probability(rule, rows["features"], rows["baseline_row"])
        return ScoredWindows(rule, windows, chances, is_whole)
