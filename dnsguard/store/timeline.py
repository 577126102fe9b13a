"""Divides the history's hours into the learning period, the recent days and training blocks.

A block is a stretch of history that is read as one: a day, or six hours while the history is short.
"""

import functools
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from dnsguard.config import Config
from dnsguard.config.settings import MIN_LEARNING_HOURS
from dnsguard.core.keys import KeyKind
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS, WINDOW_SECONDS
from dnsguard.model.model import Learning
from dnsguard.model.views import View
from dnsguard.store.feedback import FOREVER
from dnsguard.store.history import Span
from dnsguard.store.store import Store

MIN_BLOCKS = 3
SHORT_BLOCK = MIN_LEARNING_HOURS * HOUR_SECONDS // MIN_BLOCKS
_MIN_COVERAGE = 0.95  # Logs of whole hours start and end a little off the hour.
_Seconds = TypeVar("_Seconds", int, np.ndarray)


def hours_needed(config: Config, view: View) -> float:
    """Return how many hours of history are needed to train a view.

    An incident budget or baselines need most of a day, since night traffic alone would mislead.
    """
    if config.incidents_per_day is None and config.baseline_multiple is None:
        block = view.seconds
    else:
        block = SHORT_BLOCK if SHORT_BLOCK % view.seconds == 0 else DAY_SECONDS
    return MIN_BLOCKS * block / HOUR_SECONDS


def clients_usable_from(meter_started: _Seconds) -> _Seconds:
    """Return the time from which clients' totals from a newly started meter can be trained on.

    A new meter knows no domain yet, so a client's first totals are not typical of a usual day.
    """
    return (meter_started + HOUR_SECONDS // 2) // HOUR_SECONDS * HOUR_SECONDS + SHORT_BLOCK


@dataclass(frozen=True)
class Timeline:
    """The hours that had traffic. Gaps, such as when the sensor was off, do not count."""

    spans: list[Span]
    config: Config
    # Both mappings are keyed by the hour's number since the epoch.
    losses: dict[int, Span] = field(default_factory=dict)
    meter_starts: dict[int, int] = field(default_factory=dict)

    @staticmethod
    def from_store(store: Store, config: Config, until: int = FOREVER) -> "Timeline":
        """Return the timeline of the stored history before `until`.

        Hours in which all traffic is excluded are left out, so later hours fill the learning
        period.
        """
        spans = [span for span in store.history.spans() if span[0] < until]
        for exclusion in store.feedback.exclusions():
            if exclusion.key is None:
                spans = [s for s in spans if s[0] < exclusion.first or exclusion.last < s[1]]
        return Timeline(spans, config, store.history.losses(), store.history.meter_starts())

    def seconds(self, start: int = 0, end: int = FOREVER, kind: KeyKind = "domain") -> int:
        """Return how many seconds between two times were monitored with no window lost.

        For clients, the warm-up hours of a new meter do not count.
        """
        spans = self.spans if kind == "domain" else self._spans_for_clients(self.warm_up_cutoff)
        return self._seconds(spans, start, end)

    def _seconds(self, spans: Iterable[Span], start: int, end: int = FOREVER) -> int:
        """Return the seconds monitored, less losses, in spans that begin in [start, end)."""
        # If an adjacent hour had traffic, monitoring is taken to have run up to that boundary.
        hours = {first // HOUR_SECONDS for first, _ in self.spans}
        total = 0
        for first, last in spans:
            hour = first // HOUR_SECONDS
            if start <= first < end:
                first = hour * HOUR_SECONDS if hour - 1 in hours else first
                last = (hour + 1) * HOUR_SECONDS if hour + 1 in hours else last
                lost_first, lost_last = self.losses.get(hour, (0, 0))
                total += last - first - max(min(last, lost_last) - max(first, lost_first), 0)
        return total

    def _spans_for_clients(self, warm_up_cutoff: int) -> list[Span]:
        """Return the spans, less the warm-up hours of meters started up to `warm_up_cutoff`."""
        return [
            (first, last)
            for first, last in self.spans
            for started in [self.meter_starts.get(first // HOUR_SECONDS, 0)]
            if first >= clients_usable_from(min(started, warm_up_cutoff))
        ]

    @functools.cached_property
    def warm_up_cutoff(self) -> int:
        """The time up to which a meter's start makes its warm-up hours unusable for clients.

        A history has several meters if logs were trained on out of order. If dropping every meter's
        warm-up would leave under a day, only the first meter's is dropped: missing a time of day
        would mislead more than a later meter's high charges do. A very short history drops none.
        """
        if self._seconds(self._spans_for_clients(FOREVER), self.recent_start) >= DAY_SECONDS:
            return FOREVER
        is_enough = self.hours >= 2 * SHORT_BLOCK / HOUR_SECONDS
        return min(self.meter_starts.values()) if is_enough else 0

    def has_lost_too_much(self, view: View) -> bool:
        """Return whether lost windows alone leave the recent days too short to train the view."""
        if not self.spans:
            return False
        needed, start = (
            _MIN_COVERAGE * hours_needed(self.config, view) * HOUR_SECONDS,
            self.recent_start,
        )
        return self.seconds(start) < needed <= replace(self, losses={}).seconds(start)

    @property
    def lost_hours(self) -> float:
        return replace(self, losses={}).hours - self.hours

    @property
    def hours(self) -> float:
        """The number of hours that were monitored with no window lost."""
        return self.seconds() / HOUR_SECONDS

    def supports(self, view: View) -> bool:
        """Return whether the history is long enough to train the view."""
        return self.hours >= _MIN_COVERAGE * hours_needed(self.config, view)

    @property
    def end(self) -> int:
        """The end of the last hour with traffic, in epoch seconds."""
        return -(-self.spans[-1][1] // HOUR_SECONDS) * HOUR_SECONDS

    @property
    def learning_hours(self) -> int:
        """The length of the learning period, in hours with traffic.

        An hour that lost windows counts too, or a flood could keep the learning period open.
        """
        return math.ceil(self.config.learning_hours)

    @property
    def learning_end(self) -> int:
        """The end of the learning period's last hour, or of the history if that is shorter."""
        first = self.spans[: self.learning_hours][-1][0]
        return first - first % HOUR_SECONDS + HOUR_SECONDS

    @property
    def recent_start(self) -> int:
        """The start of the recent days, which retraining uses besides the learning period.

        History between the end of the learning period and this time is no longer needed.
        """
        recent = self.spans[-int(max(self.config.history_days, MIN_BLOCKS) * 24) - 1 :][0][0]
        return self.end - -(-(self.end - recent) // DAY_SECONDS) * DAY_SECONDS

    def block_starts(self, length: int) -> list[int]:
        """Return the start of each block of `length` seconds that had traffic, oldest first.

        Blocks are counted back from the end of the history, so that the latest block is complete.
        """
        blocks_from_end = {(self.end - 1 - first) // length for first, _ in self.spans}
        return sorted(self.end - (back + 1) * length for back in blocks_from_end)


def learning_state(timeline: Timeline) -> Learning:
    """Return the progress of learning: the history so far, and the views that need more."""
    config = timeline.config
    waiting = {v.name: hours_needed(config, v) for v in config.views if not timeline.supports(v)}
    is_starter = len(waiting) == len(config.views)
    may_grow = bool(config.baseline_multiple) and len(timeline.spans) < timeline.learning_hours
    return Learning(
        history_hours=timeline.hours,
        history_end=timeline.spans[-1][1] if timeline.spans else None,
        learning_hours=timeline.learning_hours if config.baseline_multiple else None,
        waiting=waiting,
        phi=config.phi,
        incidents_per_day=config.incidents_per_day,
        is_starter=is_starter,
        is_learning=is_starter or may_grow,
    )


def record_learning_end(store: Store, config: Config) -> None:
    """If the learning period is complete, record its end, so that earlier traffic is refused."""
    timeline = Timeline.from_store(store, config, int(time.time()) + DAY_SECONDS)
    if config.baseline_multiple and len(timeline.spans) >= timeline.learning_hours:
        # The period's last hour may be the current hour, which must still accept windows.
        last_window = timeline.spans[-1][1] - WINDOW_SECONDS
        store.history.finish_learning(min(timeline.learning_end, last_window))


def delete_unused_history(store: Store, config: Config) -> None:
    """Delete the history between the learning period and the day before the recent days.

    The baselines are computed from the learning period, so a period that was finished under a
    longer `learning_hours` is kept whole.
    """
    if (timeline := Timeline.from_store(store, config)).spans:
        learned = max(timeline.learning_end, store.history.learned_until())
        store.history.delete_between(learned, timeline.recent_start - DAY_SECONDS)
