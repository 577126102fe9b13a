"""The Pareto frontier of classifiers, and the mix of two in Proposition 5.1 (section 5.3)."""

import itertools
from dataclasses import dataclass

import numpy as np

from dnsguard.game.game import Classifier


@dataclass(frozen=True)
class Candidate:
    classifier: Classifier
    false_positive_rate: float
    utility: float  # Of the best response to it; for a mix, an upper limit.


def mix(first: Candidate, second: Candidate, share: float) -> Candidate:
    """Use `first` with probability `share`."""

    def classifier(rows: np.ndarray) -> np.ndarray:
        return share * first.classifier(rows) + (1 - share) * second.classifier(rows)

    return Candidate(
        classifier,
        share * first.false_positive_rate + (1 - share) * second.false_positive_rate,
        share * first.utility + (1 - share) * second.utility,
    )


class Frontier:
    def __init__(self) -> None:
        self.candidates: list[Candidate] = []

    def would_take(self, rate: float, utility: float) -> bool:
        return not any(
            c.false_positive_rate <= rate and c.utility <= utility for c in self.candidates
        )

    def add(self, new: Candidate) -> None:
        self.candidates = [
            *(
                c
                for c in self.candidates
                if c.false_positive_rate < new.false_positive_rate or c.utility < new.utility
            ),
            new,
        ]

    def best_within(self, phi: float) -> Candidate | None:
        within = [c for c in self.candidates if c.false_positive_rate <= phi]
        over = [c for c in self.candidates if c.false_positive_rate > phi]
        mixes = (
            mix(
                a,
                b,
                (b.false_positive_rate - phi) / (b.false_positive_rate - a.false_positive_rate),
            )
            for a, b in itertools.product(within, over)
        )
        return min(itertools.chain(within, mixes), key=lambda c: c.utility, default=None)
