"""The Pareto frontier of classifiers, and the mix of two in Proposition 5.1 (section 5.3)."""

import itertools
from dataclasses import dataclass

import numpy as np

from dnsguard.game.game import Classifier


@dataclass(frozen=True)
class Candidate:
    classifier: Classifier
    false_positive_rate: float
    utility: float  # The attacker's best utility; for a mix, an upper limit on that utility.


def mix(first: Candidate, second: Candidate, share: float) -> Candidate:
    """Return the classifier that uses `first` with probability `share`, and otherwise `second`."""

    def classifier(rows: np.ndarray) -> np.ndarray:
        return share * first.classifier(rows) + (1 - share) * second.classifier(rows)

    return Candidate(
        classifier,
        share * first.false_positive_rate + (1 - share) * second.false_positive_rate,
        share * first.utility + (1 - share) * second.utility,
    )


class Frontier:
    """The candidates that no other beats in both false-positive rate and attacker's utility."""

    def __init__(self) -> None:
        self.candidates: list[Candidate] = []

    def is_undominated(self, rate: float, utility: float) -> bool:
        """Return whether no candidate is at least as good in both `rate` and `utility`."""
        return not any(
            c.false_positive_rate <= rate and c.utility <= utility for c in self.candidates
        )

    def add(self, new: Candidate) -> None:
        """Add `new`, and drop the candidates that it dominates."""
        self.candidates = [
            *(
                c
                for c in self.candidates
                if c.false_positive_rate < new.false_positive_rate or c.utility < new.utility
            ),
            new,
        ]

    def best_within(self, phi: float) -> Candidate | None:
        """Return the candidate or mix of two with the least utility at a rate of at most `phi`."""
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
