"""Attacks mixed into held-out traffic, through the real pipeline.

Draws are left out of it: what an attacker can expect follows exactly from the probabilities.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dnsguard.config import Config
from dnsguard.core.batch import Batch
from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.keys import domain_key
from dnsguard.core.times import DAY_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.core.windows import Windows
from dnsguard.detect.detector import Detector, ScoredWindows, candidates
from dnsguard.detect.incident import Alert, Incident
from dnsguard.evaluate.attacks import Attack, as_queries, check_payloads
from dnsguard.features.windows import ChargedBatch
from dnsguard.game.cfs import least_within_budget
from dnsguard.ingest.sink import BATCH_ROWS
from dnsguard.model.model import Model
from dnsguard.pipeline import Pipeline


class ProbabilityRecorder(Detector):
    """Notes each rise of each key's probability, in place of drawing."""

    def __init__(self, attacks: Sequence[Attack] = ()) -> None:
        incidents = [
            Incident(domain.hex(), domain_key(domain), start, start // SECOND)
            for attack in attacks
            if attack.cover.has_incident
            for start in [int(attack.times[0])]
            for domain in attack.cover.domains
        ]
        super().__init__(b"", incidents)
        self.rises: dict[tuple[bytes, int], list[tuple[int, float]]] = defaultdict(list)

    def observe(self, charged: ChargedBatch) -> None:
        """Only an incident that was open from the start needs to see the queries."""
        if len(self.tracker):
            super().observe(charged)

    def detect(
        self, model: Model, all_scored: Sequence[ScoredWindows], closed: Windows
    ) -> list[Alert]:
        for moment, order, row, key, probability in candidates(all_scored):
            if len(self.tracker):
                self.advance(moment)
                probability = self.discounted_probability(model, all_scored[order], row, moment)
            rises = self.rises[key, moment // DAY_SECONDS]
            if not rises or probability > rises[-1][1]:
                rises.append((moment, probability))
        return []

    def passing(self, attack: Attack, times: np.ndarray) -> np.ndarray:
        """The chance that none of his keys has an incident once each time's window has closed."""
        chances, day = np.ones(len(times)), int(attack.times[0]) // SECOND // DAY_SECONDS
        for key in attack.exposed_keys():
            if rises := self.rises.get((key, day)):
                seconds, probabilities = np.array([(0, 0), *rises]).T
                chances *= 1 - probabilities[np.searchsorted(seconds, times // SECOND, "right") - 1]
        return chances


@dataclass(frozen=True)
class Outcome:
    attack: Attack  # As he would run it, knowing the model.
    moved: float  # Expected bytes.


@dataclass(frozen=True)
class Simulation:
    config: Config
    secret: bytes
    checkpoint: Checkpoint | None
    benign: Batch

    def _observe(
        self, model: Model, attacks: Sequence[Attack] = (), queries: Batch | None = None
    ) -> ProbabilityRecorder:
        observer = ProbabilityRecorder(attacks)
        traffic = Batch.join([self.benign, queries]).sorted_by_time() if queries else self.benign
        pipeline = Pipeline(
            self.config, model, self.secret, keeps_all_totals=False, detector=observer
        )
        list(pipeline.run(traffic.slices(BATCH_ROWS), self.checkpoint))
        return observer

    def false_incidents(self, model: Model) -> float:
        """Expected, with no attacker."""
        return sum(rises[-1][1] for rises in self._observe(model).rises.values())

    def tuned(self, model: Model, allowed: float) -> Model:
        """Stretched to this many false incidents, with the hindsight that the rivals get."""

        def is_within(factor: float) -> bool:
            return self.false_incidents(model.scaled(factor)) <= allowed

        return model.scaled(least_within_budget(is_within, 1 / 16, 16, tolerance=0.01))

    def run(self, model: Model, attacks: Sequence[Attack]) -> list[Outcome]:
        """Once to find where each attacker should stop, and again with each stopping there."""
        rehearsal = self._observe(model, attacks, as_queries(attacks, self.benign))
        best: dict[tuple[str, str, str], Outcome] = {}
        for attack in attacks:
            outcome = _best_stop(attack, rehearsal.passing(attack, attack.times))
            kind = attack.encoding.name, attack.pace, attack.cover.name
            best[kind] = max(best.get(kind, outcome), outcome, key=lambda outcome: outcome.moved)
        chosen = [outcome.attack for outcome in best.values()]
        queries = as_queries(chosen, self.benign)
        check_payloads(chosen, queries)
        observer = self._observe(model, chosen, queries)
        return [Outcome(attack, _moved(attack, observer)) for attack in chosen]


def _best_stop(attack: Attack, passing: np.ndarray) -> Outcome:
    if attack.pace == "ramp":
        return Outcome(attack, attack.bytes_per_query * passing.sum())
    windows = attack.times // (WINDOW_SECONDS * SECOND)
    counts = np.flatnonzero(np.diff(windows, append=windows[-1] + 1)) + 1
    expected = attack.bytes_per_query * counts * passing[counts - 1]
    return Outcome(attack.stopped_after(counts[expected.argmax()]), expected.max())


def _moved(attack: Attack, observer: ProbabilityRecorder) -> float:
    if attack.pace == "ramp":  # He keeps all that went before the window that gave him away.
        return float(attack.bytes_per_query * observer.passing(attack, attack.times).sum())
    in_the_end = observer.passing(attack, np.array([2**62]))[0]
    return float(attack.bytes_per_query * len(attack.times) * in_the_end)
