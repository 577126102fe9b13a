"""The one pipeline: query batches in, windows and alerts out, with no I/O and no wall clock."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from dnsguard.config import Config
from dnsguard.core.addresses import network_rows
from dnsguard.core.batch import Batch
from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.keys import CLIENT, KEY_KINDS
from dnsguard.core.read_ahead import ahead
from dnsguard.core.times import HOUR_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.core.windows import BURST, BYTES, Windows
from dnsguard.detect.detector import Detector, Looks
from dnsguard.detect.incident import Alert
from dnsguard.detect.tracker import Lookups
from dnsguard.features.allowances import Allowed
from dnsguard.features.backlog_windows import Windowers
from dnsguard.features.meter.charge import Site, charge, look_up_baselines
from dnsguard.features.pseudonyms import Pseudonyms
from dnsguard.features.qname import NameReader, Names, hash_keys
from dnsguard.features.state import Tables
from dnsguard.features.windows import Charged, Step
from dnsguard.jit.hashmap import Lookup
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
        is_lasting: bool = True,
    ) -> None:
        """`on_closed` gets every 20-second window, in arrays that it must not keep.

        A pipeline is lasting if another model may follow this one, here or after a checkpoint.
        """
        self._is_lasting = is_lasting
        self.tables = Tables(secret, is_live=is_lasting)
        self.detector, self.on_closed = detector, on_closed
        self.window_count = 0  # Of domains.
        self._reader = NameReader(self.tables.meter.hash_key)
        self.windower = Windowers(len(self.tables.meter.keys.rows))
        self._pseudonyms = Pseudonyms(secret) if config.pseudonyms else None
        self._allowed = Allowed([], self.tables.meter.hash_key)
        self.use(config, model)

    def arrays(self, *, only_changes: bool = False) -> Checkpoint:
        """A checkpoint, between two batches."""
        own = {"allowances": self._allowed.uses, "excuses": self.detector.excuses()}
        return self.tables.arrays(only_changes=only_changes) | self.windower.arrays() | own

    def resume(self, checkpoint: Checkpoint | None, time: int) -> None:
        """Before the first batch, take up the meter and the totals if `time` follows them."""
        if checkpoint and self.tables.resume(checkpoint, time):
            look_up_baselines(self.tables.meter, self._site)
            self._allowed.carry_on(checkpoint.get("allowances", ()))
            self.detector.casework.excuses.resume(checkpoint.get("excuses", ()))
            self.windower.resume(checkpoint)
            self.windower.use(self._site.baselines)

    def use(self, config: Config, model: Model) -> None:
        """Swap the model and the configuration between two batches. Every total carries on."""
        self.config, self.model = config, model
        rows = np.arange(-1, len(model.keys))
        self._lines = [self._lines_worth_a_look(rule, rows) for rule in range(len(model.rules))]
        # A view that is not in force yet keeps its totals, to be whole when it is.
        scored = {(rule.view.key, rule.view.seconds) for rule in model.rules}
        unscored = {(v.key, v.seconds) for v in config.views if v.seconds > WINDOW_SECONDS} - scored
        self._unscored = sorted(unscored) if self._is_lasting else []
        self._no_lines = np.full(len(rows), np.inf)
        hash_key, earlier = self.tables.meter.hash_key, self._allowed.uses
        self._allowed = Allowed(
            [(a, config.networks_of(a.clients)) for a in config.allowances], hash_key
        )
        self._allowed.carry_on(earlier)
        self._site = Site(
            network_rows(config.resolver_networks()),
            Lookup.of(hash_keys(hash_key, model.keys), rows[1:]),
            self._burst_lines(rows),
            int(config.learning_hours * HOUR_SECONDS),
            int(bool(model.keys) and not model.learning.is_starter),
            self._allowed.uses,
        )
        look_up_baselines(self.tables.meter, self._site)
        self.windower.use(self._site.baselines)
        real_address = self._pseudonyms.real_address if self._pseudonyms else bytes
        self.detector.use(config, model, Lookups(hash_key, real_address))

    def _lines_worth_a_look(self, index: int, rows: np.ndarray) -> np.ndarray:
        rule = self.model.rules[index]
        if rule.value is None or rule.view.reward != ("bytes",):
            return np.full(len(rows), -1.0)
        return self.model.allowances(index, rows, BYTES) + rule.value

    def _burst_lines(self, rows: np.ndarray) -> np.ndarray:
        kinds = self.model.kinds_of_lines()
        rows, lines = np.append(-1, rows), np.full(len(kinds), np.inf)
        for index, rule in enumerate(self.model.rules):
            if rule.view.certain_burst:
                is_kind = kinds == KEY_KINDS.index(rule.view.key)
                lines[is_kind] = rule.burst_line(self.model.allowances(index, rows[is_kind], BURST))
        return lines

    def describe(self, batch: Batch) -> tuple[Batch, Names]:
        """The part of the work that keeps no state, so may run ahead in another thread."""
        return batch, self._reader.describe(batch)

    def feed(self, batch: Batch, names: Names) -> list[Alert]:
        return self._add(self._charge(batch, names))

    def _charge(self, batch: Batch, names: Names) -> Charged:
        tables, choices = self.tables, self._allowed.choices(batch, names.rows)
        if self._pseudonyms and len(batch):
            batch = self._pseudonyms.applied_to(batch)
        charges = charge(batch, names, choices, tables.meter, self._site, tables.clock)
        return Charged(batch, names, charges)

    def _add(self, charged: Charged) -> list[Alert]:
        self.detector.see(charged)
        alerts = [alert for step in self.windower.add(charged) for alert in self._judge(step)]
        return alerts + self.detector.advance(self.windower.now // SECOND)

    def close_incidents(self) -> list[Alert]:
        """At the end of the input."""
        return self.detector.casework.close_all(self.windower.now)

    def start_afresh(self, key: bytes) -> None:
        """After a verdict, only what comes next counts. Call it with no window open."""
        (key_hash,) = hash_keys(self.tables.meter.hash_key, [key]).tolist()
        self.tables.start_afresh(key_hash)
        self.detector.start_afresh(key, key_hash)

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

        def charged() -> Iterator[Charged]:
            unused = checkpoint
            for batch, names in ahead(map(self.describe, ahead(batches))):
                if unused and len(batch):
                    self.resume(unused, int(batch.rows["time"][0]))
                    unused = None
                yield self._charge(batch, names)

        for queries in ahead(charged()):
            yield from self._add(queries)
        yield from self.finish()

    def _judge(self, step: Step) -> list[Alert]:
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
        return self.detector.judge(self.model, scored, step.closed)

    def score(self, rule: int, windows: Windows, is_whole: bool = True) -> Looks:
        rows = windows.rows
        chances = self.model.probability(rule, rows["features"], rows["baseline_row"])
        return Looks(rule, windows, chances, is_whole)
