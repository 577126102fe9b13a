"""Mix attacks into held-out traffic, and run the result through the real pipeline.

No random draws are made: the bytes that an attacker can expect to move follow exactly from the
alert probabilities.

A cover is the client and the domains that an attack goes through.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dnsguard.config import Config
from dnsguard.core.batch import Batch
from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.keys import domain_key
from dnsguard.core.times import DAY_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.core.windows import BYTES, Windows
from dnsguard.detect.detector import Detector, ScoredWindows, candidates
from dnsguard.detect.incident import Alert, Incident
from dnsguard.evaluate.attacks import Attack, Sender, as_queries, check_payloads
from dnsguard.features.windows import ChargedBatch
from dnsguard.game.cfs import least_within_budget
from dnsguard.ingest.sink import BATCH_ROWS
from dnsguard.model.model import Model
from dnsguard.pipeline import Pipeline

_RETREATS = (0.7, 0.3)  # The shares of a failed attack's queries that are tried next.


class ProbabilityRecorder(Detector):
    """A detector that records each rise in a key's alert probability, and never alerts."""

    def __init__(self, attacks: Sequence[Attack] = ()) -> None:
        incidents = [
            Incident(domain.hex(), domain_key(domain), start, start // SECOND)
            for attack in attacks
            if attack.cover.has_incident
            for start in [int(attack.times[0])]
            for domain in attack.cover.domains
        ]
        super().__init__(b"", incidents)
        # For each key and day: the time in seconds and the new probability of each rise.
        self.rises: dict[tuple[bytes, int], list[tuple[int, float]]] = defaultdict(list)

    def observe(self, charged: ChargedBatch) -> None:
        """Pass the queries to the incident tracker, if an incident was open from the start."""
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

    def passing(self, attack: Sender, times: np.ndarray) -> np.ndarray:
        """Return, for each of `times`, the probability that the attack is still undetected.

        Undetected means that none of the attack's keys has an incident once the window of that time
        has closed.
        """
        chances, day = np.ones(len(times)), int(attack.times[0]) // SECOND // DAY_SECONDS
        for key in attack.exposed_keys():
            if rises := self.rises.get((key, day)):
                seconds, probabilities = np.array([(0, 0), *rises]).T
                chances *= 1 - probabilities[np.searchsorted(seconds, times // SECOND, "right") - 1]
        return chances


class ChargeCounter:
    """Adds up the bytes that closed windows charge to each key."""

    def __init__(self) -> None:
        self.charged: dict[bytes, float] = defaultdict(float)

    def add(self, closed: Windows) -> None:
        amounts = closed.rows["features"][:, BYTES].tolist()
        for key, amount in zip(closed.keys(), amounts, strict=True):
            self.charged[key] += amount


@dataclass(frozen=True)
class Outcome:
    attack: Attack  # Stopped where an attacker who knows the model would stop.
    moved: float  # The payload bytes that the attacker can expect to move.


@dataclass(frozen=True)
class Simulation:
    """Held-out benign traffic, and the pipeline state from which to replay it."""

    config: Config
    secret: bytes
    checkpoint: Checkpoint | None
    benign: Batch

    def replay(
        self,
        model: Model,
        attacks: Sequence[Attack] = (),
        queries: Batch | None = None,
        on_closed: Callable[[Windows], None] | None = None,
    ) -> ProbabilityRecorder:
        """Replay the benign traffic with `queries` mixed in, and return the probabilities."""
        recorder = ProbabilityRecorder(attacks)
        traffic = Batch.join([self.benign, queries]).sorted_by_time() if queries else self.benign
        pipeline = Pipeline(
            self.config, model, self.secret, on_closed, keeps_all_totals=False, detector=recorder
        )
        list(pipeline.run(traffic.slices(BATCH_ROWS), self.checkpoint))
        return recorder

    def false_incidents(self, model: Model) -> float:
        """Return the expected number of incidents in the benign traffic alone."""
        return sum(rises[-1][1] for rises in self.replay(model).rises.values())

    def tuned(self, model: Model, allowed: float) -> Model:
        """Return `model` scaled to expect at most `allowed` false incidents in the test traffic.

        Tuning on the test traffic gives dnsguard the hindsight that the other detectors get.
        """

        def is_within(factor: float) -> bool:
            return self.false_incidents(model.scaled(factor)) <= allowed

        return model.scaled(least_within_budget(is_within, 1 / 16, 16, tolerance=0.01))

    def run(self, model: Model, attacks: Sequence[Attack]) -> list[Outcome]:
        """Return the outcome of the best attack for each encoding, pace and cover.

        A first replay finds where each attacker should stop. A second replay measures the best
        attacks, each stopped at that point. A key's benign traffic goes on after the stop, and may
        cross the threshold. Such an attack is measured again, stopped earlier.
        """
        rehearsal = self.replay(model, attacks, as_queries(attacks, self.benign))
        best: dict[tuple[str, str, str], Outcome] = {}
        for attack in attacks:
            outcome = _best_stop(attack, rehearsal.passing(attack, attack.times))
            kind = attack.encoding.name, attack.pace, attack.cover.name
            best[kind] = max(best.get(kind, outcome), outcome, key=lambda outcome: outcome.moved)
        planned = list(best.values())
        outcomes = self._measure(model, [plan.attack for plan in planned])
        for share in _RETREATS:
            failed = [n for n, plan in enumerate(planned) if outcomes[n].moved < plan.moved / 2]
            shorter = [
                attack.stopped_after(math.ceil(share * len(attack.times)))
                for attack in (planned[number].attack for number in failed)
            ]
            for number, outcome in zip(failed, self._measure(model, shorter), strict=True):
                outcomes[number] = max(outcomes[number], outcome, key=lambda each: each.moved)
        return outcomes

    def _measure(self, model: Model, chosen: Sequence[Attack]) -> list[Outcome]:
        if not chosen:
            return []
        queries = as_queries(chosen, self.benign)
        check_payloads(chosen, queries)
        recorder = self.replay(model, chosen, queries)
        return [Outcome(attack, _expected_bytes(attack, recorder)) for attack in chosen]


def _best_stop(attack: Attack, passing: np.ndarray) -> Outcome:
    """Cut `attack` short at the end of the window that maximizes its expected bytes.

    A ramping attack is left whole, because it runs until it is detected.
    """
    if attack.pace == "ramp":
        return Outcome(attack, attack.bytes_per_query * passing.sum())
    windows = attack.times // (WINDOW_SECONDS * SECOND)
    counts = np.flatnonzero(np.diff(windows, append=windows[-1] + 1)) + 1
    expected = attack.bytes_per_query * counts * passing[counts - 1]
    return Outcome(attack.stopped_after(counts[expected.argmax()]), expected.max())


def _expected_bytes(attack: Attack, recorder: ProbabilityRecorder) -> float:
    """Return the expected bytes moved. A detected attack counts for nothing, unless it ramps."""
    if attack.pace == "ramp":  # The attacker keeps all bytes sent before the window that alerts.
        return float(attack.bytes_per_query * recorder.passing(attack, attack.times).sum())
    never_detected = recorder.passing(attack, np.array([2**62]))[0]
    return float(attack.bytes_per_query * len(attack.times) * never_detected)
