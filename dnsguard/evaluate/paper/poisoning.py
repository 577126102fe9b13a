"""Measure how far poisoning moves a one-class SVM, by projection size (Weerasinghe et al.)."""

from typing import Any

import numpy as np

from dnsguard.evaluate.paper.result import Result, draw_lines
from dnsguard.game.ocsvm import KitchenSinks, OneClass, norm_change_bound, poison

_ROWS, _DIMENSIONS, _SPREAD, _DISTANCE = 1000, 10, 0.15, 1.5
_NU, _SHARE, _SEVERITY = 0.05, 0.1, 0.8


def _trial(size: int, seed: int) -> list[float]:
    """Fit a clean and a poisoned SVM, and return the values of the columns of `poisoning`."""
    random = np.random.default_rng(seed)
    training, normal, around = random.normal(0, _SPREAD, (3, _ROWS, _DIMENSIONS))
    target = np.full(_DIMENSIONS, _DISTANCE / _DIMENSIONS**0.5)
    anomalies, sinks = target + around / 2, KitchenSinks.draw(_DIMENSIONS, size, random)
    clean = OneClass.fit(training, sinks, _NU)
    poisoned = OneClass.fit(poison(training, target, _SHARE, _SEVERITY), sinks, _NU)
    misses = (100 * (1 - machine.is_anomaly(anomalies).mean()) for machine in (clean, poisoned))
    return [clean.norm, clean.norm - poisoned.norm, *misses, 100 * clean.is_anomaly(normal).mean()]


def poisoning(sizes: list[int], seeds: range) -> Result:
    """Return the effect of poisoning for each number of random features, averaged over `seeds`."""
    columns = "clean_norm", "norm_change", "missed_clean", "missed_poisoned", "false_alarms"
    rows = [
        {"r": size, "bound_paper": norm_change_bound(size)}
        | dict(
            zip(
                columns,
                np.mean([_trial(size, seed) for seed in seeds], axis=0).tolist(),
                strict=True,
            )
        )
        for size in sizes
    ]

    def draw(figure: Any) -> None:
        left, right = figure.subplots(1, 2)
        draw_lines(left, rows, "r", ["bound_paper", "clean_norm", "norm_change"])
        draw_lines(right, rows, "r", ["missed_clean", "missed_poisoned"])
        left.set(xscale="log", yscale="log")
        right.set(xscale="log", ylabel="percent of anomalies")

    note = (
        f"{_SHARE:.0%} of {_ROWS:,} normal rows move {_SEVERITY:.0%} of the way to the attacker's "
        "target. The last three columns are in percent. Theorem 1's bound is above the norm "
        "itself, so it cannot fail."
    )
    return Result("Poisoning a one-class SVM on r random features", rows, note, draw)
