"""The one pipeline: query batches in, windows and alerts out, with no I/O and no wall clock."""

import struct
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from dnsguard.config import Config
from dnsguard.detect.detector import Detector, Looks
from dnsguard.features.charges import Site, charge, look_up_baselines, network_table
from dnsguard.features.hashing import hash_client
from dnsguard.features.keys import Baselines
from dnsguard.features.names import NameReader, Names, hash_names
from dnsguard.features.tables import Tables
from dnsguard.features.windows import Charged, Step, Windower
from dnsguard.model import Model
from dnsguard.records import (
    BYTES,
    CLIENT,
    HOUR_SECONDS,
    KEY_KINDS,
    WINDOW_SECONDS,
    Alert,
    Batch,
    Checkpoint,
    Windows,
)

_Item = TypeVar("_Item")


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
        self.tables, self.detector, self.on_closed = Tables(secret), detector, on_closed
        # Gets each batch before its windows: every row, responses too, with its name and charges.
        self.on_charged: Callable[[Charged], None] | None = None
        self.window_count = 0  # Of domains.
        self._reader = NameReader(self.tables.meter.hash_key)
        self.windower = Windower(len(self.tables.meter.keys.rows))
        self.use(config, model)

    def resume(self, checkpoint: Checkpoint | None, time: int) -> None:
        """Before the first batch, take up the meter and the totals if `time` follows them."""
        if checkpoint and self.tables.resume(checkpoint, time):
            look_up_baselines(self.tables.meter, self._site)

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
        hashes = self._hash_keys(model.keys)
        order = np.argsort(hashes)
        self._site = Site(
            network_table(config.resolver_networks()),
            Baselines(hashes[order], order),
            self._burst_lines(rows),
            int(config.learning_hours * HOUR_SECONDS),
        )
        look_up_baselines(self.tables.meter, self._site)
        self.windower.use(self._site.baselines)

    def _lines_worth_a_look(self, index: int, rows: np.ndarray) -> np.ndarray:
        rule = self.model.rules[index]
        if rule.value is None or rule.view.reward != ("bytes",):
            return np.full(len(rows), -1.0)
        return self.model.allowances(index, rows)[:, BYTES] + rule.value

    def _burst_lines(self, rows: np.ndarray) -> np.ndarray:
        kinds = np.array([*range(len(KEY_KINDS)), *(key[0] for key in self.model.keys)])
        rows, lines = np.append(-1, rows), np.full(len(kinds), np.inf)
        for index, rule in enumerate(self.model.rules):
            if rule.view.certain_burst:
                is_kind = kinds == KEY_KINDS.index(rule.view.key)
                lines[is_kind] = rule.burst_line(self.model.allowances(index, rows[is_kind]))
        return lines

    def _hash_keys(self, keys: list[bytes]) -> np.ndarray:
        hash_key = self.tables.meter.hash_key
        hashes = hash_names(hash_key, [b"" if key[0] == CLIENT else key[1:] for key in keys])
        for row, key in enumerate(keys):
            if key[0] == CLIENT:
                hashes[row] = hash_client(hash_key, *struct.unpack("<qq", key[1:]))
        return hashes

    def describe(self, batch: Batch) -> tuple[Batch, Names]:
        """The part of the work that keeps no state, so may run ahead in another thread."""
        return batch, self._reader.describe(batch)

    def feed(self, batch: Batch, names: Names) -> list[Alert]:
        return self._add(self._charge(batch, names))

    def _charge(self, batch: Batch, names: Names) -> Charged:
        tables = self.tables
        return Charged(batch, names, charge(batch, names, tables.meter, self._site, tables.clock))

    def _add(self, charged: Charged) -> list[Alert]:
        if self.on_charged:
            self.on_charged(charged)
        return [alert for step in self.windower.add(charged) for alert in self._judge(step)]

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
                looks.append((index, step.bursts[step.bursts.rows["kind"] == kind]))
        for index, rule in enumerate(self.model.rules):
            if rule.value or rule.net:
                totals = self.tables.totals(rule.view.key, rule.view.seconds)
                looks.append((index, totals.add(step.closed, self._lines[index])))
        return self.detector.judge(
            self.model, [self.score(index, windows) for index, windows in looks if len(windows)]
        )

    def score(self, rule: int, windows: Windows) -> Looks:
        rows = windows.rows
        return Looks(
            rule, windows, self.model.probability(rule, rows["features"], rows["baseline_row"])
        )


def ahead(items: Iterable[_Item], depth: int = 2) -> Iterator[_Item]:
    """The same items, made a few steps early in another thread."""
    iterator, thread = iter(items), ThreadPoolExecutor(1)
    try:
        coming = [thread.submit(next, iterator, None) for _ in range(depth)]
        while (item := coming.pop(0).result()) is not None:
            coming.append(thread.submit(next, iterator, None))
            yield item
    finally:
        thread.shutdown(wait=False, cancel_futures=True)
