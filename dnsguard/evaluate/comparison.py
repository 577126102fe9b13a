"""Train every detector on the earlier part of some traffic, and attack each in the later part.

A block is a stretch of history that is read as one: a day, or six hours while the history is short.
"""

import logging
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dnsguard.config import Config
from dnsguard.core.batch import Batch
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.errors import InputError
from dnsguard.evaluate.attack_suite import OWN_DOMAIN, AttackSuite, most_queries
from dnsguard.evaluate.attacks import Attack, Span, as_queries
from dnsguard.evaluate.encodings import ENCODINGS
from dnsguard.evaluate.other_detectors import IsolationForest, Score, Traffic, other_detectors
from dnsguard.evaluate.simulation import Outcome, Simulation
from dnsguard.evaluate.thefts import TheftResult, run_thefts
from dnsguard.ingest.sink import BATCH_ROWS
from dnsguard.model.model import Model
from dnsguard.model.views import View
from dnsguard.store.store import Store
from dnsguard.store.timeline import SHORT_BLOCK, hours_needed
from dnsguard.train.recording import record_history
from dnsguard.train.trainer import learn

log = logging.getLogger(__name__)

MAX_QUERIES = 30_000_000  # The comparison holds all queries in memory.
PAPER_VIEW = View(
    "domain-20s", "domain", WINDOW_SECONDS, ("length", "entropy", "special"), ("length", "entropy")
)
AS_LEARNED = "dnsguard, as learned"
_SCALES = (0.25, 1.0, 2.0)
_HOUR, _DAY = HOUR_SECONDS * SECOND, DAY_SECONDS * SECOND


@dataclass(frozen=True)
class Leak:
    """What the best attacker moves past a detector. `attacker` is the name of the encoding."""

    bytes_per_day: float
    attacker: str
    is_at_limit: bool = False  # The attacker sent at the top rate tried, so could move more.


@dataclass(frozen=True)
class Point:
    """One detector at one setting, against its best attacker on an attacker-owned domain."""

    detector: str
    false_incidents_per_day: float
    leak: Leak
    leak_by_new_names: Leak  # Counts only the attackers who put their data in new names.
    exempt_domains: int = 0


@dataclass(frozen=True)
class Comparison:
    model: Model
    learning_hours: float
    test_hours: float
    windows_per_day: float  # The number of windows of the longest view in a day.
    table: list[Point]  # Each detector at the false-incident budget.
    curves: list[Point]  # Each detector at several settings, for the plot.
    outcomes: list[Outcome]  # The attacks on dnsguard as learned.
    thefts: list[TheftResult]


def compare(traffic: Batch, config: Config) -> Comparison:
    """Return each detector's leak and false incidents on `traffic`, which is in time order."""
    assert config.incidents_per_day is not None
    times = traffic.rows["time"]
    split = _split_time(int(times[0]), int(times[-1]), config)
    learned = int(np.searchsorted(times, split))
    test_days = (times[-1] - split) / _DAY

    log.info("Learning dnsguard's model, and the paper's.")
    paper_config = replace(config, baseline_multiple=None, views=(PAPER_VIEW,))
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(Path(folder), access="write") as store,
    ):
        record_history(traffic[:learned].slices(BATCH_ROWS), store, config)
        model, paper_model = learn(store, config), learn(store, paper_config)
        simulation = Simulation(
            config, store.secret, store.checkpoint_for_replay(), traffic[learned:]
        )
    if model.learning.is_starter:
        raise InputError("The earlier part has too many hours with no traffic. Give more of it.")
    longest = max(rule.view.seconds for rule in model.rules) * SECOND
    span, windows_per_day = _attack_span(split, int(times[-1]), longest), _DAY / longest
    suite = AttackSuite(model, span, windows_per_day)

    def point(name: str, tried: Model, outcomes: Sequence[Outcome]) -> Point:
        leaks = [
            (outcome.attack, outcome.moved * windows_per_day)
            for outcome in outcomes
            if outcome.attack.cover.name == OWN_DOMAIN and outcome.attack.pace != "ramp"
        ]
        return Point(
            name, simulation.false_incidents(tried) / test_days, *_largest_leaks(leaks, span)
        )

    log.info("Attacking both.")
    own = suite.on_own_domains()
    outcomes = simulation.run(model, own + suite.under_cover())
    table = [point(AS_LEARNED, model, outcomes)]
    # A deterministic detector raises a whole number of incidents, so the budget is rounded up.
    allowed = math.ceil(config.incidents_per_day * test_days)
    for name, learned_model in (("dnsguard", model), ("the paper's", paper_model)):
        tuned = simulation.tuned(learned_model, allowed)
        table.append(point(name, tuned, simulation.run(tuned, own)))
    slow = [attack for attack in own if attack.pace == "even" and len(attack.times) <= 4096]
    others = map(model.scaled, _SCALES)
    curves = table + [point("dnsguard", other, simulation.run(other, slow)) for other in others]

    log.info("Mixing in malware.")
    thefts = run_thefts(simulation, model, suite.thefts())

    log.info("Attacking the other detectors.")
    counts = sorted({allowed, 0, 2 * allowed, 4 * allowed, 8 * allowed})
    for points in _other_detector_points(
        traffic, split, suite, span, counts, test_days, windows_per_day
    ):
        curves += points
        table.append(points[counts.index(allowed)])
    hours = (split - times[0]) / _HOUR, 24 * test_days
    return Comparison(model, *hours, windows_per_day, table, curves, outcomes, thefts)


def _split_time(first: int, last: int, config: Config) -> int:
    """Return the time at which training ends and the test begins, about three quarters in.

    The time is aligned to a day, a short block or an hour: the longest of these units that leaves
    about one whole unit for the test.
    """
    needed = min(hours_needed(config, view) for view in config.views)
    earliest = first + int((needed - 0.1) * _HOUR)
    for step in (_DAY, SHORT_BLOCK * SECOND, _HOUR):
        split = max(round((first + 0.75 * (last - first)) / step), -(-earliest // step)) * step
        if last - split >= 0.95 * step:
            return split
    raise InputError(
        f"evaluate needs {needed:g} hours to learn from and more to test on, but the input spans "
        f"{(last - first) / _HOUR:.1f}. Give it a day or more."
    )


def _attack_span(start: int, end: int, window: int) -> Span:
    """Return the longest part of `start` to `end` that lies within one aligned `window`."""
    edges = [start, *range(start - start % window + window, end, window), end]
    longest = int(np.argmax(np.diff(edges)))
    return Span(edges[longest], edges[longest + 1])


def _largest_leaks(leaks: Sequence[tuple[Attack, float]], span: Span) -> tuple[Leak, Leak]:
    """Return the largest leak of all attacks, and of the attacks that put data in new names."""

    def best(among: Sequence[tuple[Attack, float]]) -> Leak:
        if not among:
            return Leak(0.0, "none passes")
        attack, moved = max(among, key=lambda pair: pair[1])
        return Leak(float(moved), attack.encoding.name, len(attack.times) >= most_queries(span))

    return best(leaks), best([pair for pair in leaks if pair[0].encoding.uses_new_names])


def _threshold(learning: np.ndarray, test: np.ndarray, allowed: int) -> tuple[float, int, int]:
    """Return a threshold, its number of false incidents, and its number of exempt domains.

    `learning` and `test` hold each domain's score. A domain whose score exceeded the threshold
    while learning is exempt. The threshold is the lowest such that neither it nor any higher
    threshold gives more than `allowed` false incidents.
    """
    lowest = 0.0
    is_rising = test > learning
    lows, highs = np.sort(learning[is_rising]), np.sort(test[is_rising])
    for candidate in np.unique(np.concatenate([[0], lows, highs]))[::-1]:
        if (
            np.searchsorted(lows, candidate, "right") - np.searchsorted(highs, candidate, "right")
            > allowed
        ):
            break
        lowest = float(candidate)
    return (
        lowest,
        int(np.sum((learning <= lowest) & (test > lowest))),
        int(np.sum(learning > lowest)),
    )


def _other_detector_points(
    batch: Batch,
    split: int,
    suite: AttackSuite,
    span: Span,
    counts: list[int],
    test_days: float,
    windows_per_day: float,
) -> Iterator[list[Point]]:
    """Yield the results of each other detector, one for each false-incident limit in `counts`."""
    traffic = Traffic.from_batch(batch)
    is_learning = traffic.queries["seconds"] < split / SECOND
    learning, test = traffic.only(is_learning), traffic.only(~is_learning)
    attacks = [suite.on_own_domain(encoding, "even", most_queries(span)) for encoding in ENCODINGS]
    streams = [(attack, Traffic.from_batch(as_queries([attack], batch))) for attack in attacks]
    for name, score in other_detectors(learning).items():
        scores = score(learning), score(test)
        settings = [_threshold(*scores, count) for count in counts]
        highest = max(threshold for threshold, _, _ in settings)
        tried = [pair for stream in streams for pair in _attempts(score, *stream, span, highest)]
        yield [
            Point(
                name,
                false / test_days,
                *_largest_leaks(
                    [
                        (a, a.bytes_per_query * len(a.times) * windows_per_day)
                        for a, peak_score in tried
                        if peak_score <= threshold
                    ],
                    span,
                ),
                exempt,
            )
            for threshold, false, exempt in settings
        ]


def _attempts(
    score: Score, attack: Attack, stream: Traffic, span: Span, highest: float
) -> Iterator[tuple[Attack, float]]:
    """Yield ever longer prefixes of `attack`, each with the score that the detector gives it.

    The queries are evenly paced, which is the attacker's best pace against all these detectors.
    """
    for count in np.unique(np.geomspace(1, len(attack.times), 60).round().astype(int)).tolist():
        sent = replace(stream, queries=stream.queries[:count].copy())
        sent.queries["seconds"] = span.times("even", count) / SECOND
        peak_score = float(score(sent).max())
        # Every score but the isolation forest's grows with the count, so the search can stop.
        if peak_score > highest and not isinstance(score, IsolationForest):
            return
        yield attack.stopped_after(count), peak_score
