"""The randomized classifier: a look is flagged when its key's draw falls below its probability."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dnsguard.detect.draws import Draws
from dnsguard.model import Model
from dnsguard.records import DAY_SECONDS, FEATURES, SECOND, Alert, Windows


@dataclass(frozen=True)
class Looks:
    """Totals of one view, scored by the rule at `rule` in the model."""

    rule: int
    windows: Windows
    probabilities: np.ndarray


@dataclass(slots=True)
class _Period:
    """One key's standing in the day or the window that its draw holds for."""

    draw: float
    probability: float = 0.0


class Detector:
    def __init__(self, secret: bytes, incidents: dict[bytes, tuple[str, int]]) -> None:
        """`incidents` has, by key, a recent incident's id and the second of its last alert."""
        self.draws, self.incidents = Draws(secret), incidents
        self.expected_alerts = 0.0  # The sum, over draws, of the largest probability against each.
        self._periods: dict[tuple[int, int], dict[bytes, _Period]] = {}
        self._day = 0

    def period(self, model: Model, window_seconds: int, seconds: int) -> tuple[int, int]:
        length = DAY_SECONDS if model.draw == "day" else window_seconds
        return seconds - seconds % length, length

    def judge(self, model: Model, all_looks: Sequence[Looks]) -> list[Alert]:
        """One alert for each draw that is lost, at the first look that beats it."""
        alerts, latest = [], 0
        for seconds, order, row, key, probability in candidates(all_looks):
            if seconds > latest:
                self._expire(latest := seconds)
            period = self.period(model, model.rules[all_looks[order].rule].view.seconds, seconds)
            standings = self._periods.setdefault(period, {})
            if (standing := standings.get(key)) is None:
                standing = standings[key] = _Period(self.draws.draw(key, period))
            before = standing.probability
            if probability <= before:
                continue
            standing.probability = probability
            self.expected_alerts += probability - before
            if before <= standing.draw < probability and not self._was_reported(model, key, period):
                alerts.append(self._alert(model, all_looks[order], row, key, period))
        return alerts

    def _expire(self, seconds: int) -> None:
        self._periods = {p: standings for p, standings in self._periods.items() if sum(p) > seconds}
        if (day := seconds - seconds % DAY_SECONDS) > self._day:
            self._day = day  # An incident ends after a whole UTC day with no alert.
            recent = self.incidents.items()
            self.incidents = {key: last for key, last in recent if last[1] >= day - DAY_SECONDS}

    def _was_reported(self, model: Model, key: bytes, period: tuple[int, int]) -> bool:
        """Whether it was, before a restart."""
        return model.draw == "day" and self.incidents.get(key, ("", -1))[1] >= period[0]

    def _alert(
        self, model: Model, looks: Looks, row: int, key: bytes, period: tuple[int, int]
    ) -> Alert:
        look, view = looks.windows[row : row + 1], model.rules[looks.rule].view
        time, opens = int(look.rows["time"][0]), key not in self.incidents
        incident_id = self.draws.incident_id(key, period) if opens else self.incidents[key][0]
        self.incidents[key] = incident_id, time // SECOND
        baseline = model.baselines_at(looks.rule, look.rows["baseline_row"])[0]
        return Alert(
            id=self.draws.event_id(key, period),
            incident_id=incident_id,
            opens=opens,
            time=time,
            key=key,
            client=look.clients()[0],
            name=look.names()[0],
            view=view.name,
            window_seconds=view.seconds,
            features=dict(zip(FEATURES, look.rows["features"][0].tolist(), strict=True)),
            baseline=dict(zip(FEATURES, baseline.tolist(), strict=True)),
            probability=float(looks.probabilities[row]),
            generation=model.generation,
        )


def candidates(all_looks: Sequence[Looks]) -> list[tuple[int, int, int, bytes, float]]:
    """The looks that could be flagged, by time: second, place in `all_looks`, row, key, chance."""
    found = []
    for order, looks in enumerate(all_looks):
        if len(rows := np.flatnonzero(looks.probabilities > 0)):
            windows = looks.windows[rows]
            columns = windows.seconds().tolist(), rows.tolist(), windows.keys()
            for seconds, row, key, chance in zip(
                *columns, looks.probabilities[rows].tolist(), strict=True
            ):
                found.append((seconds, order, row, key, chance))
    return sorted(found)
