"""The randomized classifier: a window triggers when its probability exceeds its key's draw."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.keys import CLIENT
from dnsguard.core.times import DAY_SECONDS, NEVER, SECOND, WINDOW_SECONDS
from dnsguard.core.windows import BYTES, FEATURES, Windows
from dnsguard.detect.draws import Draws, period_of
from dnsguard.detect.incident import Alert, ClosedWindow, Incident, Trigger
from dnsguard.detect.rotation import RecentDomain
from dnsguard.detect.tracker import IncidentTracker
from dnsguard.features.windows import ChargedBatch
from dnsguard.jit.hashing import HashKey
from dnsguard.model.model import Model

_MAX_DRAW_STATES = 2**18
_FILTER_SIZE = 2**14
_STORED_DISCOUNT = "excuses"  # The name that released checkpoints give to this array.


@dataclass(frozen=True)
class ScoredWindows:
    """The windows of one view, with their probabilities under the model's rule number `rule`."""

    rule: int
    windows: Windows
    probabilities: np.ndarray
    is_closed: bool = True  # False if the latest 20-second window is still open.


@dataclass(slots=True)
class _DrawState:
    """A key's draw for one day or window, and the highest probability it has faced there."""

    draw: float
    probability: float = 0.0


class Detector:
    def __init__(
        self,
        secret: bytes,
        incidents: Iterable[Incident] = (),
        sensors: Mapping[int, str] | None = None,
    ) -> None:
        """Start with `incidents` open.

        `sensors` maps sensor numbers to names, and grows as the sensors of a fleet connect.
        """
        self.draws = Draws(secret)
        self.tracker = IncidentTracker(self.draws, incidents, {} if sensors is None else sensors)
        # The sum, over all draws, of the highest probability that each draw has faced.
        self.expected_alerts = 0.0
        self._periods: dict[tuple[int, int], dict[bytes, _DrawState]] = {}
        self._certain: set[int] = set()  # The hashes of keys whose probability reached 1 today.
        self._day = self._seconds = 0

    def reconfigure(
        self, model: Model, hash_key: HashKey, role_of: Callable[[bytes], str | None]
    ) -> None:
        self._certain.clear()
        self.tracker.reconfigure(model, hash_key, role_of)

    def observe(self, charged: ChargedBatch) -> None:
        """Record a batch's queries for evidence. Call this before its windows are judged."""
        self.tracker.observe(charged)

    def detect(
        self, model: Model, all_scored: Sequence[ScoredWindows], closed: Windows
    ) -> list[Alert]:
        """Judge scored windows in order of time, and return the alerts that result.

        A key triggers at the first window whose probability exceeds the key's draw. The `closed`
        windows are added to their keys' incidents, which may escalate.
        """
        found, alerts = candidates(all_scored, self._certain, self._day + DAY_SECONDS), []
        recent, windows = deque[RecentDomain](), deque[ClosedWindow]()
        if model.draw == "day":
            recent.extend(RecentDomain.from_windows(closed))
            windows.extend(self._incident_windows(all_scored, closed, recent))
        for moment, order, row, key, probability in found:
            alerts += self._add_windows(windows, recent, moment)
            alerts += self.advance(moment)
            if all_scored[order].is_closed:  # A burst is judged before its window has closed.
                self._add_recent(recent, moment)
            alerts += self._judge_window(model, all_scored[order], row, key, probability)
        return alerts + self._add_windows(windows, recent, NEVER)

    def _incident_windows(
        self, all_scored: Sequence[ScoredWindows], closed: Windows, recent: Iterable[RecentDomain]
    ) -> list[ClosedWindow]:
        """Return the closed windows of keys that have an incident or may be about to get one.

        The filter is by the low bits of a key's hash, so a few other windows pass too.
        """
        hashes = [
            scored.windows.rows["key_hash"][scored.probabilities > 0] for scored in all_scored
        ]
        known = [*self.tracker.watched_hashes(), *(domain.key_hash for domain in recent)]
        watched = np.concatenate([np.array(known, np.int64), *hashes])
        if not len(watched):
            return []
        is_watched = np.zeros(_FILTER_SIZE, bool)
        is_watched[watched & _FILTER_SIZE - 1] = True
        return ClosedWindow.from_windows(
            closed[np.flatnonzero(is_watched[closed.rows["key_hash"] & _FILTER_SIZE - 1])]
        )

    def _add_recent(self, recent: deque[RecentDomain], seconds: int) -> None:
        """Pass on the queued domains, up to those of the window that starts at this time."""
        while recent and recent[0].time < (seconds + WINDOW_SECONDS) * SECOND:
            self.tracker.add_recent(recent.popleft())

    def _add_windows(
        self, windows: deque[ClosedWindow], recent: deque[RecentDomain], before: int
    ) -> list[Alert]:
        """Add the queued windows that began before a time to their incidents. Return alerts."""
        alerts = []
        while windows and windows[0].seconds < before:
            if windows[0].seconds > self._seconds:
                alerts += self.advance(windows[0].seconds)
            self._add_recent(recent, windows[0].seconds)
            self.tracker.follow_rotations()
            alerts += self.tracker.add_window(windows.popleft())
        return alerts

    def advance(self, seconds: int) -> list[Alert]:
        """Move on to the window that holds `seconds`, and return the alerts that have come due.

        All earlier windows must have been judged.
        """
        if (seconds := seconds - seconds % WINDOW_SECONDS) <= self._seconds:
            return []
        self._seconds, day = seconds, seconds - seconds % DAY_SECONDS
        self._periods = {
            p: draw_states for p, draw_states in self._periods.items() if sum(p) > seconds
        }
        is_new_day, self._day = day > self._day, day
        if is_new_day or len(self._certain) > _MAX_DRAW_STATES:
            self._certain.clear()
        return self.tracker.advance(seconds, is_new_day=is_new_day)

    def _judge_window(
        self, model: Model, scored: ScoredWindows, row: int, key: bytes, probability: float
    ) -> list[Alert]:
        """Compare one window's probability with its key's draw, and return any alerts."""
        window = scored.windows[row : row + 1]
        seconds = int(window.seconds()[0]) if window.rows["is_late"][0] else self._seconds
        period = period_of(model, model.rules[scored.rule].view.seconds, seconds)
        draw_states = self._periods.setdefault(period, {})
        if (draw_state := draw_states.get(key)) is None:
            # Draws are derived from the secret, so a dropped draw is recomputed unchanged.
            if len(draw_states) >= _MAX_DRAW_STATES:
                draw_states.clear()
            draw_state = draw_states[key] = _DrawState(self.draws.draw(key, period))
        if probability <= (before := draw_state.probability):
            return []
        probability = max(self.discounted_probability(model, scored, row, seconds), before)
        draw_state.probability = probability
        if probability == 1 and model.draw == "day" and seconds >= self._day:
            self._certain.add(int(window.rows["key_hash"][0]))
        self.expected_alerts += probability - before
        if not before <= draw_state.draw < probability:
            return []
        trigger = _trigger(model, scored.rule, window, probability)
        if key in self.tracker:
            return self.tracker.trigger_again(key, trigger)
        rows = window.rows["baseline_row"]
        baseline_bytes = max(model.baselines_at(r, rows)[0, BYTES] for r in range(len(model.rules)))
        return self.tracker.open(key, window.rows[0], trigger, baseline_bytes, scored.is_closed)

    def discounted_probability(
        self, model: Model, scored: ScoredWindows, row: int, seconds: int
    ) -> float:
        """Return a window's probability, leaving out a client's bytes under open incidents."""
        window, probability = scored.windows.rows[row : row + 1], float(scored.probabilities[row])
        if window["kind"][0] != CLIENT or not scored.is_closed:
            return probability
        self.tracker.advance_discount(self._seconds)
        span, features = model.rules[scored.rule].view.seconds, window["features"].copy()
        discount = self.tracker.discount.discounted_bytes(window["key_hash"][0], span, seconds)
        if not discount:
            return probability
        features[:, BYTES] -= discount
        return float(model.probability(scored.rule, features, window["baseline_row"])[0])

    def rewind(self, seconds: int) -> None:
        """Adjust to a clock that has been set back to `seconds`."""
        self._seconds = self._day = 0
        self._certain.clear()
        self._periods = {
            p: draw_states for p, draw_states in self._periods.items() if p[0] <= seconds
        }
        self.tracker.rewind(seconds)

    def checkpoint(self) -> Checkpoint:
        self.tracker.advance_discount(self._seconds)
        return {_STORED_DISCOUNT: self.tracker.discount.array()}

    def resume(self, checkpoint: Checkpoint) -> None:
        self.tracker.discount.resume(checkpoint.get(_STORED_DISCOUNT, ()))

    def reset_key(self, key: bytes, key_hash: int) -> None:
        """Forget a key's incident and past probabilities, as after a verdict.

        The key keeps its draw, and can trigger again in the same period.
        """
        self._certain.discard(key_hash)
        self.tracker.reset_key(key, key_hash)
        for draw_states in self._periods.values():
            draw_states.pop(key, None)


def _trigger(model: Model, rule: int, window: Windows, probability: float) -> Trigger:
    """Return the record of why the model's rule at index `rule` flagged a single window."""
    view, baseline = (
        model.rules[rule].view,
        model.baselines_at(rule, window.rows["baseline_row"])[0],
    )
    top, *others = window.rows["client_bytes"][0].tolist()
    return Trigger(
        time=int(window.rows["time"][0]),
        client=window.clients()[0].hex(),
        name=window.names()[0].hex(),
        view=view.name,
        window_seconds=view.seconds,
        features=dict(zip(FEATURES, window.rows["features"][0].tolist(), strict=True)),
        baseline=dict(zip(FEATURES, baseline.tolist(), strict=True)),
        probability=probability,
        generation=model.generation,
        is_learning=model.learning.is_learning,
        is_of_new_names=view.is_of_new_names,
        is_client_dominant=top >= sum(others),
    )


def candidates(
    all_scored: Sequence[ScoredWindows], certain: Container[int] = (), certain_until: int = 0
) -> list[tuple[int, int, int, bytes, float]]:
    """Return the windows with a probability above 0, in order of time.

    Each is a tuple of its start in seconds, index in `all_scored`, row, key and probability. Before
    `certain_until`, keys whose hashes are in `certain` are skipped, because their probability has
    already reached 1.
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
