"""The stored windows, cut into blocks of time and reduced to what learning needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dnsguard.config import Config
from dnsguard.game.sample import thin
from dnsguard.model import Learning, View
from dnsguard.records import (
    BURST,
    DAY_SECONDS,
    HOUR_SECONDS,
    KEY_KINDS,
    WINDOW_SECONDS,
    KeyKind,
)
from dnsguard.store import PAST_WINDOW, Store

SHORT_BLOCK = 6 * HOUR_SECONDS
_LEAST_BLOCKS = 3
_NEARLY = 0.95  # Logs of whole hours start and end a little off the hour.
_SAMPLED_WINDOWS = 2**16


def hours_needed(config: Config, view: View) -> float:
    """Rare alarms and baselines need most of a day, since a night alone misleads."""
    if config.incidents_per_day is None and config.baseline_multiple is None:
        block = view.seconds
    else:
        block = SHORT_BLOCK if SHORT_BLOCK % view.seconds == 0 else DAY_SECONDS
    return _LEAST_BLOCKS * block / HOUR_SECONDS


@dataclass(frozen=True)
class Timeline:
    """The hours that had traffic. A gap, or a sensor that was off, is no history."""

    spans: list[tuple[int, int]]
    config: Config

    def seconds(self, start: int = 0, end: int = 2**33) -> int:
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
    def learning_end(self) -> int:
        """The end of the hour that completes the learning period, or of the history."""
        hours = max(int(np.ceil(self.config.learning_hours)), _LEAST_BLOCKS * 6)
        first = self.spans[min(hours, len(self.spans) - 1)][0]
        return first - first % HOUR_SECONDS + HOUR_SECONDS

    @property
    def recent_start(self) -> int:
        """Between the learning period and this, the history is of no more use."""
        recent = self.spans[-int(max(self.config.history_days, _LEAST_BLOCKS) * 24) - 1 :][0][0]
        return self.end - -(-(self.end - recent) // DAY_SECONDS) * DAY_SECONDS

    def block_starts(self, length: int) -> list[int]:
        """Blocks count back from the end, so that the latest is whole."""
        backs = {(self.end - 1 - first) // length for first, _ in self.spans}
        return sorted(self.end - (back + 1) * length for back in backs)


def learning_state(timeline: Timeline) -> Learning:
    config = timeline.config
    waiting = {v.name: hours_needed(config, v) for v in config.views if not timeline.supports(v)}
    is_starter = len(waiting) == len(config.views)
    may_grow = bool(config.baseline_multiple) and timeline.hours < config.learning_hours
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
    if spans := store.spans():
        timeline = Timeline(spans, config)
        store.forget_history(timeline.learning_end, timeline.recent_start - DAY_SECONDS)


@dataclass(frozen=True)
class Rows:
    keys: np.ndarray  # Numbers in `Reader.keys`.
    features: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Block:
    start: int
    end: int
    peaks: dict[str, Rows]  # By view: for each key, in order, the largest of each feature.
    samples: dict[str, Rows]  # By view: windows, thinned.


class Reader:
    def __init__(self, history: Store, timeline: Timeline, views: Sequence[View]) -> None:
        self._history, self._timeline, self._views = history, timeline, views
        self._numbers: dict[bytes, int] = {}
        self._random = np.random.default_rng(0)

    @property
    def keys(self) -> list[bytes]:
        return list(self._numbers)

    def block(self, start: int, end: int) -> Block:
        windows, kinds = self._windows(start, end)
        peaks, samples = {}, {}
        for view in self._views:
            is_usable = windows["seconds"] >= self._timeline.usable_from(view.key)
            own = windows[is_usable & (kinds == KEY_KINDS.index(view.key))]
            keys, features = _roll_up(own, (own["seconds"].astype(np.int64) - end) // view.seconds)
            firsts = _run_starts(keys)
            peak = np.maximum.reduceat(features, firsts) if len(keys) else features
            peaks[view.name] = Rows(keys[firsts], peak, np.ones(len(firsts)))
            kept, weights = thin(
                view.reward_of(features), np.ones(len(keys)), _SAMPLED_WINDOWS, self._random
            )
            samples[view.name] = Rows(keys[kept], features[kept], weights)
        return Block(start, end, peaks, samples)

    def _windows(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """In order of key and time. A window that was stored twice counts once, at its largest."""
        parts, kinds = [np.empty(0, PAST_WINDOW)], [np.empty(0, np.uint8)]
        for chunk in self._history.chunks(start, end):
            numbers = [self._numbers.setdefault(key, len(self._numbers)) for key in chunk.keys]
            kinds.append(np.array([key[0] for key in chunk.keys], np.uint8)[chunk.windows["key"]])
            parts.append(chunk.windows.copy())
            parts[-1]["key"] = np.array(numbers)[chunk.windows["key"]]
        windows = np.concatenate(parts)
        places = windows["key"].astype(np.int64) << 32 | windows["seconds"] // WINDOW_SECONDS
        order = np.argsort(places)
        firsts = _run_starts(places[order])
        unique = windows[order[firsts]]
        if len(unique) < len(windows):
            unique["features"] = np.maximum.reduceat(windows["features"][order], firsts)
        return unique, np.concatenate(kinds)[order[firsts]]


def _run_starts(ordered: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(ordered, prepend=ordered[:1] - 1))


def _roll_up(windows: np.ndarray, periods: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    firsts = _run_starts((windows["key"].astype(np.int64) << 32) + periods)
    features = windows["features"].astype(np.float64)
    if len(firsts) < len(windows):
        bursts = np.maximum.reduceat(features[:, BURST], firsts)
        features = np.add.reduceat(features, firsts)
        features[:, BURST] = bursts
    return windows["key"][firsts], features
