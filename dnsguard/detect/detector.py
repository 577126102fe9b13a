"""The randomized classifier: a look is flagged when its key's draw falls below its probability."""

from collections import deque
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dnsguard.config import Config
from dnsguard.core.keys import CLIENT, KEY_KINDS
from dnsguard.core.times import DAY_SECONDS, NEVER, SECOND, WINDOW_SECONDS
from dnsguard.core.windows import BYTES, FEATURES, Windows
from dnsguard.detect.draws import Draws
from dnsguard.detect.incident import Alert, ClosedWindow, Incident, Trigger
from dnsguard.detect.tracker import IncidentTracker, Lookups
from dnsguard.features.windows import ChargedBatch
from dnsguard.model.model import Model

_WARM_BASELINES, _WARM_VALUES = 1.5, 0.25  # A key is on its way to the line past their sum.
_MAX_STANDINGS = 2**18
_FILTER_SIZE = 2**14


@dataclass(frozen=True)
class ScoredWindows:
    """Totals of one view, scored by the rule at `rule` in the model."""

    rule: int
    windows: Windows
    probabilities: np.ndarray
    is_whole: bool = True  # Or else their 20 seconds are not over.


@dataclass(slots=True)
class _DrawState:
    """One key's standing in the day or the window that its draw holds for."""

    draw: float
    probability: float = 0.0


class Detector:
    def __init__(
        self,
        secret: bytes,
        incidents: Iterable[Incident] = (),
        sensors: Mapping[int, str] | None = None,
    ) -> None:
        """`incidents` are those that are open. `sensors` grows with a fleet's names, by number."""
        self.draws = Draws(secret)
        self.tracker = IncidentTracker(self.draws, incidents, {} if sensors is None else sensors)
        self.expected_alerts = 0.0  # The sum, over draws, of the largest probability against each.
        self._periods: dict[tuple[int, int], dict[bytes, _DrawState]] = {}
        self._certain: set[int] = set()  # The hashes of keys whose chance today has reached 1.
        self._day = self._seconds = 0

    def reconfigure(self, config: Config, model: Model, lookups: Lookups) -> None:
        self._certain.clear()
        lines = [rule.view.certain_burst or np.inf for rule in model.rules]
        self.tracker.reconfigure(config, lookups, model.draw == "day", min(lines, default=np.inf))
        self.tracker.lookback.set_thresholds(_warm_lines(model))
        self.tracker.discount.spans = [
            rule.view.seconds for rule in model.rules if rule.view.key == "client" and rule.value
        ]

    def observe(self, charged: ChargedBatch) -> None:
        """Each batch comes here before its windows are judged."""
        self.tracker.observe(charged)

    def detect(
        self, model: Model, all_scored: Sequence[ScoredWindows], closed: Windows
    ) -> list[Alert]:
        """In order of time. A draw is lost at the first look that beats it."""
        found, alerts = candidates(all_scored, self._certain, self._day + DAY_SECONDS), []
        windows = deque(self._of_incidents(all_scored, closed) if model.draw == "day" else ())
        for moment, order, row, key, probability in found:
            alerts += self._add_windows(windows, moment)
            alerts += self.advance(moment)
            alerts += self._judge_look(model, all_scored[order], row, key, probability)
        return alerts + self._add_windows(windows, NEVER)

    def _of_incidents(
        self, all_scored: Sequence[ScoredWindows], closed: Windows
    ) -> list[ClosedWindow]:
        """The windows of keys that have an incident or may be about to, and a few more."""
        hashes = [
            scored.windows.rows["key_hash"][scored.probabilities > 0] for scored in all_scored
        ]
        watched = np.concatenate([np.array([*self.tracker.followed], np.int64), *hashes])
        if not len(watched):
            return []
        is_watched = np.zeros(_FILTER_SIZE, bool)
        is_watched[watched & _FILTER_SIZE - 1] = True
        return ClosedWindow.from_windows(
            closed[np.flatnonzero(is_watched[closed.rows["key_hash"] & _FILTER_SIZE - 1])]
        )

    def _add_windows(self, windows: deque[ClosedWindow], before: int) -> list[Alert]:
        alerts = []
        while windows and windows[0].seconds < before:
            if windows[0].seconds > self._seconds:
                alerts += self.advance(windows[0].seconds)
            alerts += self.tracker.add_window(windows.popleft())
        return alerts

    def advance(self, seconds: int) -> list[Alert]:
        """Time has come to the window of `seconds`, and all before it are judged."""
        if (seconds := seconds - seconds % WINDOW_SECONDS) <= self._seconds:
            return []
        self._seconds, day = seconds, seconds - seconds % DAY_SECONDS
        self._periods = {
            p: draw_states for p, draw_states in self._periods.items() if sum(p) > seconds
        }
        is_new_day, self._day = day > self._day, day
        closings = self.tracker.close_quiet(day) if is_new_day else []
        if is_new_day or len(self._certain) > _MAX_STANDINGS:
            self._certain.clear()
        self.tracker.advance(seconds - 1)
        return closings

    def _judge_look(
        self, model: Model, scored: ScoredWindows, row: int, key: bytes, probability: float
    ) -> list[Alert]:
        look = scored.windows[row : row + 1]
        seconds = int(look.seconds()[0]) if look.rows["is_late"][0] else self._seconds
        period = period_of(model, model.rules[scored.rule].view.seconds, seconds)
        draw_states = self._periods.setdefault(period, {})
        if (draw_state := draw_states.get(key)) is None:
            if (
                len(draw_states) >= _MAX_STANDINGS
            ):  # The draws follow from the secret, so come back.
                draw_states.clear()
            draw_state = draw_states[key] = _DrawState(self.draws.draw(key, period))
        if probability <= (before := draw_state.probability):
            return []
        probability = max(self.discounted_probability(model, scored, row, seconds), before)
        draw_state.probability = probability
        if probability == 1 and model.draw == "day" and seconds >= self._day:
            self._certain.add(int(look.rows["key_hash"][0]))
        self.expected_alerts += probability - before
        if not before <= draw_state.draw < probability:
            return []
        trigger = _trigger(model, scored.rule, look, probability)
        if key in self.tracker:
            return self.tracker.trigger_again(key, trigger)
        rows = look.rows["baseline_row"]
        usual_day = max(model.baselines_at(r, rows)[0, BYTES] for r in range(len(model.rules)))
        closings = self.tracker.make_room(trigger.time)
        return [
            *closings,
            self.tracker.open(key, look.rows[0], trigger, usual_day, scored.is_whole),
        ]

    def discounted_probability(
        self, model: Model, scored: ScoredWindows, row: int, seconds: int
    ) -> float:
        """Return a look's probability, without a client's bytes under domains with an incident."""
        look, probability = scored.windows.rows[row : row + 1], float(scored.probabilities[row])
        if look["kind"][0] != CLIENT or not scored.is_whole:
            return probability
        self.tracker.advance(self._seconds)
        span, features = model.rules[scored.rule].view.seconds, look["features"].copy()
        if not (
            excused := self.tracker.discount.discounted_bytes(look["key_hash"][0], span, seconds)
        ):
            return probability
        features[:, BYTES] -= excused
        return float(model.probability(scored.rule, features, look["baseline_row"])[0])

    def rewind(self, seconds: int) -> None:
        self._seconds = self._day = 0
        self._certain.clear()
        self._periods = {
            p: draw_states for p, draw_states in self._periods.items() if p[0] <= seconds
        }
        self.tracker.rewind(seconds)

    def discount(self) -> np.ndarray:
        self.tracker.advance(self._seconds)
        return self.tracker.discount.array()

    def reset_key(self, key: bytes, key_hash: int) -> None:
        """After a verdict, the same draw can be lost again."""
        self._certain.discard(key_hash)
        self.tracker.drop(key)
        self.tracker.discount.reset_key(key_hash)
        self.tracker.lookback.reset_key(key_hash)
        for draw_states in self._periods.values():
            draw_states.pop(key, None)


def period_of(model: Model, window_seconds: int, seconds: int) -> tuple[int, int]:
    """The start and length of the span that one draw holds for."""
    length = DAY_SECONDS if model.draw == "day" else window_seconds
    return seconds - seconds % length, length


def _trigger(model: Model, rule: int, look: Windows, probability: float) -> Trigger:
    view, baseline = model.rules[rule].view, model.baselines_at(rule, look.rows["baseline_row"])[0]
    return Trigger(
        time=int(look.rows["time"][0]),
        client=look.clients()[0].hex(),
        name=look.names()[0].hex(),
        view=view.name,
        window_seconds=view.seconds,
        features=dict(zip(FEATURES, look.rows["features"][0].tolist(), strict=True)),
        baseline=dict(zip(FEATURES, baseline.tolist(), strict=True)),
        probability=probability,
        generation=model.generation,
        is_learning=model.learning.is_learning,
    )


def _warm_lines(model: Model) -> np.ndarray:
    """By kind with no baseline, then by baseline row."""
    kinds = model.kinds_of_lines()
    rows, lines = (
        np.maximum(np.arange(len(kinds)) - len(KEY_KINDS), -1),
        np.full(len(kinds), np.inf),
    )
    for index, rule in sorted(enumerate(model.rules), key=lambda pair: pair[1].view.seconds):
        if rule.value and rule.view.reward == ("bytes",):
            is_kind = kinds == KEY_KINDS.index(rule.view.key)
            usual = model.baselines_at(index, rows[is_kind], BYTES)
            lines[is_kind] = _WARM_BASELINES * usual + _WARM_VALUES * rule.value
    return lines


def candidates(
    all_scored: Sequence[ScoredWindows], certain: Container[int] = (), certain_until: int = 0
) -> list[tuple[int, int, int, bytes, float]]:
    """The looks that could be flagged, by time: second, place in `all_scored`, row, key, chance.

    Until that second, a look can add nothing for a key whose hash is among the `certain`.
    """
    found = []
    for order, scored in enumerate(all_scored):
        rows = np.flatnonzero(scored.probabilities > 0)
        hashes, times = (scored.windows.rows[field][rows] for field in ("key_hash", "time"))
        is_certain = np.fromiter(map(certain.__contains__, hashes.tolist()), bool)
        if len(rows := rows[~is_certain | (times >= certain_until * SECOND)]):
            windows = scored.windows[rows]
            columns = windows.seconds().tolist(), rows.tolist(), windows.keys()
            for seconds, row, key, chance in zip(
                *columns, scored.probabilities[rows].tolist(), strict=True
            ):
                found.append((seconds, order, row, key, chance))
    return sorted(found)
