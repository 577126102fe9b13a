"""Which hours of the history count, and for what."""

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
_NEARLY = 0.95  # Logs of whole hours start and end a little off the hour.
_Seconds = TypeVar("_Seconds", int, np.ndarray)


def hours_needed(config: Config, view: View) -> float:
    """Rare alarms and baselines need most of a day, since a night alone misleads."""
    if config.incidents_per_day is None and config.baseline_multiple is None:
        block = view.seconds
    else:
        block = SHORT_BLOCK if SHORT_BLOCK % view.seconds == 0 else DAY_SECONDS
    return MIN_BLOCKS * block / HOUR_SECONDS


def clients_usable_from(meter_started: _Seconds) -> _Seconds:
    """To a new meter no domain is familiar, so a client's totals say little of a usual day."""
    return (meter_started + HOUR_SECONDS // 2) // HOUR_SECONDS * HOUR_SECONDS + SHORT_BLOCK


@dataclass(frozen=True)
class Timeline:
    """The hours that had traffic. A gap, or a sensor that was off, is no history."""

    spans: list[Span]
    config: Config
    # These are by hour.
    losses: dict[int, Span] = field(default_factory=dict)
    meter_starts: dict[int, int] = field(default_factory=dict)

    @staticmethod
    def from_store(store: Store, config: Config, until: int = FOREVER) -> "Timeline":
        """Nor is an excluded hour, so later ones make up the learning period."""
        spans = [span for span in store.history.spans() if span[0] < until]
        for left_out in store.feedback.exclusions():
            if left_out.key is None:
                spans = [s for s in spans if s[0] < left_out.first or left_out.last < s[1]]
        return Timeline(spans, config, store.history.losses(), store.history.meter_starts())

    def seconds(self, start: int = 0, end: int = FOREVER, kind: KeyKind = "domain") -> int:
        """How long it was watched, with no window lost."""
        spans = self.spans if kind == "domain" else self._spans_for_clients(self.last_new_meter)
        return self._seconds(spans, start, end)

    def _seconds(self, spans: Iterable[Span], start: int, end: int = FOREVER) -> int:
        # An hour with traffic in the hours on either side was watched throughout.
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

    def _spans_for_clients(self, last_new_meter: int) -> list[Span]:
        return [
            (first, last)
            for first, last in self.spans
            for started in [self.meter_starts.get(first // HOUR_SECONDS, 0)]
            if first >= clients_usable_from(min(started, last_new_meter))
        ]

    @functools.cached_property
    def last_new_meter(self) -> int:
        """The first hours of every meter that started up to this time are left out for clients.

        A history has several meters if it was trained out of order. With less than a day left,
        missing a time of day would mislead more than a later meter's high charges do.
        """
        if self._seconds(self._spans_for_clients(FOREVER), self.recent_start) >= DAY_SECONDS:
            return FOREVER
        is_enough = self.hours >= 2 * SHORT_BLOCK / HOUR_SECONDS
        return min(self.meter_starts.values()) if is_enough else 0

    def has_lost_too_much(self, view: View) -> bool:
        """Whether the recent days would support the view, but for the windows that were lost."""
        if not self.spans:
            return False
        needed, start = _NEARLY * hours_needed(self.config, view) * HOUR_SECONDS, self.recent_start
        return self.seconds(start) < needed <= replace(self, losses={}).seconds(start)

    @property
    def lost_hours(self) -> float:
        return replace(self, losses={}).hours - self.hours

    @property
    def hours(self) -> float:
        return self.seconds() / HOUR_SECONDS

    def supports(self, view: View) -> bool:
        return self.hours >= _NEARLY * hours_needed(self.config, view)

    @property
    def end(self) -> int:
        return -(-self.spans[-1][1] // HOUR_SECONDS) * HOUR_SECONDS

    @property
    def learning_hours(self) -> int:
        """An hour that lost windows is one of them, or a flood could keep the period open."""
        return math.ceil(self.config.learning_hours)

    @property
    def learning_end(self) -> int:
        """The end of the hour that completes the learning period, or of the history."""
        first = self.spans[: self.learning_hours][-1][0]
        return first - first % HOUR_SECONDS + HOUR_SECONDS

    @property
    def recent_start(self) -> int:
        """Between the learning period and this, the history is of no more use."""
        recent = self.spans[-int(max(self.config.history_days, MIN_BLOCKS) * 24) - 1 :][0][0]
        return self.end - -(-(self.end - recent) // DAY_SECONDS) * DAY_SECONDS

    def block_starts(self, length: int) -> list[int]:
        """Blocks count back from the end, so that the latest is whole."""
        backs = {(self.end - 1 - first) // length for first, _ in self.spans}
        return sorted(self.end - (back + 1) * length for back in backs)


def learning_state(timeline: Timeline) -> Learning:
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
    """Once the period is over, traffic that is dated before its end is no longer taken in."""
    timeline = Timeline.from_store(store, config, int(time.time()) + DAY_SECONDS)
    if config.baseline_multiple and len(timeline.spans) >= timeline.learning_hours:
        # Its last hour may be the current one, which still grows.
        last_window = timeline.spans[-1][1] - WINDOW_SECONDS
        store.history.finish_learning(min(timeline.learning_end, last_window))


def delete_unused_history(store: Store, config: Config) -> None:
    """Keep the learning period, which the baselines rest on, and the recent days.

    A period that was finished under a longer `learning_hours` is kept whole.
    """
    if (timeline := Timeline.from_store(store, config)).spans:
        learned = max(timeline.learning_end, store.history.learned_until())
        store.history.delete_between(learned, timeline.recent_start - DAY_SECONDS)
