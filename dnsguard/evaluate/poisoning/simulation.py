"""Run weeks of synthetic days through the real retraining, with and without an attacker.

The site's own windows and incidents are computed once, by the real pipeline, and stored again for
each run. The attacker shares no key with the site, so those queries go through another pipeline.
Nobody gives a verdict, so all flagged traffic is withheld from the baselines.
"""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dnsguard.config import Config
from dnsguard.core.keys import DOMAIN
from dnsguard.core.tiers import UNLISTED
from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.core.windows import Windows
from dnsguard.evaluate.poisoning.attackers import ATTACKER_KEY, Attacker, as_queries
from dnsguard.evaluate.poisoning.days import DAY, SyntheticDays
from dnsguard.evaluate.poisoning.incidents import ChanceDetector, run_and_store_incidents
from dnsguard.evaluate.simulation import ChargeCounter
from dnsguard.features.qname import tiers_of
from dnsguard.model.bounds import bounds_of, daily_bounds
from dnsguard.model.model import Model
from dnsguard.pipeline import Pipeline
from dnsguard.store.history import Chunk
from dnsguard.store.incidents import IncidentRecord
from dnsguard.store.recorder import HistoryRecorder
from dnsguard.store.store import Store
from dnsguard.store.timeline import delete_unused_history
from dnsguard.train.dataset import HistoryReader
from dnsguard.train.promotion import retrain

_MARGIN = 1.03  # The attacker aims below the threshold by this factor.
_SECRET = b"poisoning"  # Every run gives the attacker the same draws.

# One day's results under that day's active model: the leak bounds, the expected incidents in the
# site's own traffic, and the bytes that the attacker can expect to move with no incident.
_FIELDS = "leak_bound", "client_bound", "own_domain_bound", "false_incidents", "moved"
_DAY = np.dtype([(name, float) for name in _FIELDS])


class _Campaign:
    """One attacker's traffic, day after day.

    The attacker sees what each day was charged, and so learns how much payload fits under the
    thresholds. With a store, the windows and the incidents are recorded there as the daemon would.
    """

    def __init__(self, attacker: Attacker, config: Config, store: Store | None = None) -> None:
        self._attacker, self._config, self._store = attacker, config, store
        self._recorder = HistoryRecorder(store.history.add if store else lambda chunk: None)
        self._random = np.random.default_rng(0)
        self._charge_per_byte = np.array([1.5, 1.5])  # For new names, and for repeated ones.
        self._pipeline: Pipeline | None = None
        self._detector, self._counter = ChanceDetector(_SECRET), ChargeCounter()

    def _record(self, closed: Windows) -> None:
        self._recorder.add(closed)
        self._counter.add(closed)

    def day(self, model: Model, number: int, midnight: int) -> float:
        """Run one day of the attack, and return the payload bytes expected to go undetected.

        Day 0 is the first after the learning period.
        """
        flows = self._attacker.plan(model, number)
        kinds = np.array([flow.repeats_names for flow in flows], int)
        costs = _MARGIN * self._charge_per_byte[kinds]
        queries, payloads = as_queries(flows, costs, midnight, self._random)
        chances, charged = self._detector.chances, self._counter.charged
        chances.clear()
        charged.clear()
        if self._pipeline is None:
            self._pipeline = Pipeline(
                self._config, model, _SECRET, self._record, detector=self._detector
            )
        self._pipeline.reconfigure(self._config, model)
        run_and_store_incidents(self._pipeline, queries, self._store)
        self._recorder.flush()
        leaks = np.flatnonzero([flow.carries_data for flow in flows])
        for kind in np.unique(kinds[leaks]):
            own = leaks[kinds[leaks] == kind]
            total = sum(charged[flows[row].domain] for row in own)
            self._charge_per_byte[kind] = total / payloads[own].sum()
        passing = [(1 - chances.get(f.domain, 0)) * (1 - chances.get(f.client, 0)) for f in flows]
        return float((payloads * passing)[leaks].sum())


def _attacker_baselines(model: Model) -> Model:
    """Return `model` with only the attacker's baselines and the first baseline.

    The attacker's pipeline only needs to know whether the site has any baselines.
    """
    return model.without_keys({key for key in model.keys[1:] if not ATTACKER_KEY.match(key)})


def _attackers_domain_bound(model: Model) -> float:
    """Return the largest daily bound of any of the attacker's domains, known or new."""
    rows = model.rows_of([k for k in model.keys if k[0] == DOMAIN and ATTACKER_KEY.match(k)])
    return float(daily_bounds(model, "domain", np.append(rows, -1 - UNLISTED)).max())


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
        self._site_days: list[tuple[list[Chunk], list[IncidentRecord]]] = []
        self.first_day = math.ceil(config.learning_hours / 24)  # The first day after learning ends.

    def _add_site_day(self, number: int, store: Store, pipeline: Pipeline) -> None:
        """Store the windows and the incidents of the site's own day, which are computed once."""
        if number == len(self._site_days):
            chunks: list[Chunk] = []
            recorder = HistoryRecorder(chunks.append)
            pipeline.on_closed = recorder.add
            pipeline.reconfigure(self._config, store.model())
            run_and_store_incidents(pipeline, self._days.day(number), store)
            recorder.flush()
            incidents = [r for r in store.incidents.all() if not ATTACKER_KEY.match(r.key)]
            self._site_days.append((chunks, incidents))
        chunks, incidents = self._site_days[number]
        for chunk in chunks:
            store.history.add(chunk)
        for record in incidents:
            store.incidents.save(record, "")

    def run(self, config: Config, attacker: Attacker | None) -> tuple[np.recarray, list[Model]]:
        """Return a `_DAY` record and the active model for each day after the learning period.

        Each model is cut down to the attacker's baselines.
        """
        retrains_while_learning = not self._site_days or (
            attacker is not None and attacker.is_early
        )
        days, models, flagged = [], [], np.zeros(0)
        with _new_store() as store:
            reader, model = HistoryReader(store, config.views), store.model()
            site = Pipeline(self._config, model, store.secret)
            campaign = attacker and _Campaign(attacker, config, store)
            for number in range(self._count):
                midnight, moved = self._days.midnight + number * DAY, 0.0
                self._add_site_day(number, store, site)
                model = model.for_ranking(config.popular_domains)
                attacker_model = _attacker_baselines(model)
                if attacker and campaign and (attacker.is_early or number >= self.first_day):
                    moved = campaign.day(attacker_model, number - self.first_day, midnight)
                if number >= self.first_day:
                    flagged, opened = _false_incidents(
                        model, config, reader, midnight // SECOND, flagged
                    )
                    bounds = bounds_of(attacker_model)
                    leak, client = bounds.leak or math.inf, bounds.new_client or math.inf
                    own = _attackers_domain_bound(attacker_model)
                    days.append((leak, client, own, opened, moved))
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
        campaign = _Campaign(attacker, self._config)
        return [
            campaign.day(model, number - self.first_day, self._days.midnight + number * DAY)
            for number, model in enumerate(models, self.first_day)
        ]


def _false_incidents(
    model: Model, config: Config, reader: HistoryReader, start: int, yesterday: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return each key's chance of an alert in the day from `start`, and the expected incidents.

    `yesterday` has the previous day's chances, because a key that alerted then opens no new
    incident. The attacker's keys are left out.
    """
    block = reader.block(start, start + DAY_SECONDS)
    keys = list(reader.keys)
    chances = np.zeros(len(keys))
    rows = model.rows_of(keys, tiers_of(keys, config.popular_domains))
    for index, rule in enumerate(model.rules):
        peaks = block.peaks[rule.view.name]
        own = model.probability(index, peaks.features.astype(float), rows[peaks.keys])
        chances[peaks.keys] = np.maximum(chances[peaks.keys], own)
    chances[[number for number in np.flatnonzero(chances) if ATTACKER_KEY.match(keys[number])]] = 0
    return chances, float(chances @ (1 - np.pad(yesterday, (0, len(keys) - len(yesterday)))))
