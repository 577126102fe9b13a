"""Run weeks of synthetic days through the real retraining, with and without an attacker.

The site's own windows are computed once, by the real pipeline, and stored again for each run. The
attacker shares no key with the site, so the attacker's queries go through a separate pipeline.
"""

import math
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from dnsguard.config import Config
from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.core.windows import BYTES, Windows
from dnsguard.evaluate.poisoning.attackers import ATTACKER_KEY, Attacker, as_queries
from dnsguard.evaluate.poisoning.days import DAY, SyntheticDays
from dnsguard.evaluate.simulation import ProbabilityRecorder
from dnsguard.ingest.sink import BATCH_ROWS
from dnsguard.model.bounds import bounds_of
from dnsguard.model.model import Model
from dnsguard.pipeline import Pipeline
from dnsguard.store.history import Chunk
from dnsguard.store.recorder import HistoryRecorder
from dnsguard.store.store import Store
from dnsguard.store.timeline import delete_unused_history
from dnsguard.train.dataset import HistoryReader
from dnsguard.train.promotion import retrain

_MARGIN = 1.03  # The attacker aims below the threshold by this factor.

# One day's results under that day's active model: the leak bounds, the expected incidents in the
# site's own traffic, and the bytes that the attacker can expect to move with no incident.
_DAY = np.dtype(
    [(name, float) for name in ("leak_bound", "client_bound", "false_incidents", "moved")]
)


class _Campaign:
    """One attacker's traffic, day after day.

    The attacker sees what each day was charged, and so learns how much payload fits under the
    thresholds.
    """

    def __init__(self, attacker: Attacker, config: Config, save: Callable[[Chunk], None]) -> None:
        self._attacker, self._config, self._recorder = attacker, config, HistoryRecorder(save)
        self._random, self._charge_per_byte = np.random.default_rng(0), 1.5
        self._pipeline: Pipeline | None = None
        self._observer = ProbabilityRecorder()
        self._charged: dict[bytes, float] = {}

    def _record(self, closed: Windows) -> None:
        """Record closed windows in the training history, and add up each key's charged bytes."""
        self._recorder.add(closed)
        for key, amount in zip(closed.keys(), closed.rows["features"][:, BYTES], strict=True):
            self._charged[key] = self._charged.get(key, 0) + amount

    def day(self, model: Model, number: int, midnight: int) -> float:
        """Run one day of the attack, and return the payload bytes expected to go undetected."""
        flows = self._attacker.plan(model, number)
        queries, payloads = as_queries(
            flows, _MARGIN * self._charge_per_byte, midnight, self._random
        )
        observer, self._charged = self._observer, {}
        observer.rises.clear()
        if self._pipeline is None:
            self._pipeline = Pipeline(
                self._config, model, secrets.token_bytes(), self._record, detector=observer
            )
        self._pipeline.reconfigure(self._config, model)
        list(self._pipeline.run(queries.slices(BATCH_ROWS)))
        self._recorder.flush()
        leaks = [pair for pair in zip(flows, payloads, strict=True) if pair[0].carries_data]
        self._charge_per_byte = sum(self._charged[s.domain] for s, _ in leaks) / sum(
            size for _, size in leaks
        )
        passing = {key: 1 - rises[-1][1] for (key, _), rises in observer.rises.items()}
        return sum(size * passing.get(s.domain, 1) * passing.get(s.client, 1) for s, size in leaks)


def _attacker_baselines(model: Model) -> Model:
    """Return `model` with only the attacker's baselines and the first baseline.

    The attacker's pipeline only needs to know whether the site has any baselines.
    """
    is_attackers = np.fromiter(
        map(bool, map(ATTACKER_KEY.match, model.keys)), bool, len(model.keys)
    )
    is_attackers[:1] = True
    rows = np.flatnonzero(is_attackers)
    return replace(model, keys=[model.keys[row] for row in rows], baselines=model.baselines[rows])


@contextmanager
def _new_store() -> Iterator[Store]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(Path(folder), access="write") as store,
    ):
        yield store


class PoisoningSimulation:
    def __init__(self, days: SyntheticDays, count: int, config: Config) -> None:
        self._days, self._count, self._config = days, count, config
        self._site_chunks: list[list[Chunk]] = []
        self.first_day = math.ceil(config.learning_hours / 24)  # The first day after learning ends.

    def _site_day(self, number: int, store: Store, pipeline: Pipeline) -> list[Chunk]:
        """Return the history chunks of the site's own traffic on day `number`, computed once."""
        if number == len(self._site_chunks):
            self._site_chunks.append([])
            recorder = HistoryRecorder(self._site_chunks[number].append)
            pipeline.on_closed = recorder.add
            pipeline.reconfigure(self._config, store.model())
            list(pipeline.run(self._days.day(number).slices(BATCH_ROWS)))
            recorder.flush()
        return self._site_chunks[number]

    def run(self, config: Config, attacker: Attacker | None) -> tuple[np.recarray, list[Model]]:
        """Return a `_DAY` record and the active model for each day after the learning period.

        Each model is cut down to the attacker's baselines.
        """
        retrains_while_learning = not self._site_chunks or (
            attacker is not None and attacker.is_early
        )
        days, models, flagged = [], [], np.zeros(0)
        with _new_store() as store:
            reader, model = HistoryReader(store, config.views), store.model()
            site = Pipeline(self._config, model, store.secret)
            campaign = attacker and _Campaign(attacker, config, store.history.add)
            for number in range(self._count):
                midnight, moved = self._days.midnight + number * DAY, 0.0
                for chunk in self._site_day(number, store, site):
                    store.history.add(chunk)
                attacker_model = _attacker_baselines(model)
                if attacker and campaign and (attacker.is_early or number >= self.first_day):
                    moved = campaign.day(attacker_model, number, midnight)
                if number >= self.first_day:
                    flagged, opened = _false_incidents(model, reader, midnight // SECOND, flagged)
                    bounds = bounds_of(attacker_model)
                    days.append(
                        (bounds.leak or math.inf, bounds.new_client or math.inf, opened, moved)
                    )
                    models.append(attacker_model)
                if number + 1 < self._count and (
                    retrains_while_learning or number + 1 >= self.first_day
                ):
                    retrain(store, config, (midnight + DAY) // SECOND, reader)
                    delete_unused_history(store, config)
                    model = store.model()
        return np.array(days, _DAY).view(np.recarray), models

    def expected_bytes_against(self, models: Sequence[Model], attacker: Attacker) -> list[float]:
        """Return the bytes that the attacker would move each day against unpoisoned `models`."""
        campaign = _Campaign(attacker, self._config, lambda chunk: None)
        return [
            campaign.day(model, number, self._days.midnight + number * DAY)
            for number, model in enumerate(models, self.first_day)
        ]


def _false_incidents(
    model: Model, reader: HistoryReader, start: int, yesterday: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return each key's chance of an alert in the day from `start`, and the expected incidents.

    `yesterday` has the previous day's chances, because a key that alerted then opens no new
    incident. The attacker's keys are left out.
    """
    block = reader.block(start, start + DAY_SECONDS)
    keys = list(reader.keys)
    chances, rows = np.zeros(len(keys)), np.full(len(keys), -1)
    rows[reader.keys.numbers_for(model.keys)] = np.arange(len(model.keys))
    for index, rule in enumerate(model.rules):
        peaks = block.peaks[rule.view.name]
        own = model.probability(index, peaks.features.astype(float), rows[peaks.keys])
        chances[peaks.keys] = np.maximum(chances[peaks.keys], own)
    chances[[number for number in np.flatnonzero(chances) if ATTACKER_KEY.match(keys[number])]] = 0
    return chances, float(chances @ (1 - np.pad(yesterday, (0, len(keys) - len(yesterday)))))
