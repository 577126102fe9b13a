"""Which hours of the history count, and for what."""

import math
from dataclasses import dataclass

from dnsguard.config import Config
from dnsguard.model import Learning, View
from dnsguard.records import DAY_SECONDS, HOUR_SECONDS, KeyKind
from dnsguard.store import Store
from dnsguard.store.guidance import FOREVER

SHORT_BLOCK = 6 * HOUR_SECONDS
LEAST_BLOCKS = 3
_NEARLY = 0.95  # Logs of whole hours start and end a little off the hour.


def hours_needed(config: Config, view: View) -> float:
    """Rare alarms and baselines need most of a day, since a night alone misleads."""
    if config.incidents_per_day is None and config.baseline_multiple is None:
        block = view.seconds
    else:
        block = SHORT_BLOCK if SHORT_BLOCK % view.seconds == 0 else DAY_SECONDS
    return LEAST_BLOCKS * block / HOUR_SECONDS


@dataclass(frozen=True)
class Timeline:
    """The hours that had traffic. A gap, or a sensor that was off, is no history."""

    spans: list[tuple[int, int]]
    config: Config

    @staticmethod
    def of(store: Store, config: Config, until: int = FOREVER) -> "Timeline":
        """Nor is an excluded hour, so later ones make up the learning period."""
        spans = [span for span in store.history.spans() if span[0] < until]
        for left_out in store.guidance.exclusions():
            if left_out.key is None:
                spans = [s for s in spans if s[0] < left_out.first or left_out.last < s[1]]
        return Timeline(spans, config)

    def seconds(self, start: int = 0, end: int = FOREVER) -> int:
        # An hour with traffic in the hours on either side was watched throughout.
        hours = {first // HOUR_SECONDS for first, _ in self.spans}
        total = 0
        for first, last in self.spans:
            hour = first // HOUR_SECONDS
            if start <= first < end:
                first = hour * HOUR_SECONDS if hour - 1 in hours else first
                last = (hour + 1) * HOUR_SECONDS if hour + 1 in hours else last
                total += last - first
        return total

    @property
    def hours(self) -> float:
        return self.seconds() / HOUR_SECONDS

    def supports(self, view: View) -> bool:
        return self.hours >= _NEARLY * hours_needed(self.config, view)

    @property
    def end(self) -> int:
        return -(-self.spans[-1][1] // HOUR_SECONDS) * HOUR_SECONDS

    def usable_from(self, kind: KeyKind) -> int:
        """At first no domain is familiar, so a client's totals say little of a usual day."""
        if kind == "domain" or self.hours < 2 * SHORT_BLOCK / HOUR_SECONDS:
            return 0
        return round(self.spans[0][0] / HOUR_SECONDS) * HOUR_SECONDS + SHORT_BLOCK

    @property
    def learning_hours(self) -> int:
        return max(
            math.ceil(self.config.learning_hours), LEAST_BLOCKS * SHORT_BLOCK // HOUR_SECONDS
        )

    @property
    def learning_end(self) -> int:
        """The end of the hour that completes the learning period, or of the history."""
        first = self.spans[: self.learning_hours][-1][0]
        return first - first % HOUR_SECONDS + HOUR_SECONDS

    @property
    def recent_start(self) -> int:
        """Between the learning period and this, the history is of no more use."""
        recent = self.spans[-int(max(self.config.history_days, LEAST_BLOCKS) * 24) - 1 :][0][0]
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
        learning_hours=config.learning_hours if config.baseline_multiple else None,
        waiting=waiting,
        phi=config.phi,
        incidents_per_day=config.incidents_per_day,
        is_starter=is_starter,
        is_learning=is_starter or may_grow,
    )


def forget_unused(store: Store, config: Config) -> None:
    """Keep the learning period, which the baselines rest on, and the recent days."""
    if (timeline := Timeline.of(store, config)).spans:
        store.history.forget(timeline.learning_end, timeline.recent_start - DAY_SECONDS)
