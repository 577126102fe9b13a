"""Stores analysts' feedback: baselines from benign verdicts, and exclusions from training."""

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dnsguard.core.keys import KEY_KINDS
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS, WINDOW_SECONDS
from dnsguard.core.windows import PEAKS, with_all_features
from dnsguard.model.model import Model
from dnsguard.model.views import View

VERDICT_BASELINE_SPANS = np.array(
    [WINDOW_SECONDS, 600, HOUR_SECONDS, 6 * HOUR_SECONDS, DAY_SECONDS]
)
FOREVER = 2**33  # A time beyond any real one, in epoch seconds.


@dataclass(frozen=True)
class VerdictBaseline:
    """The baseline that a benign verdict gives to a key."""

    id: int
    key: bytes
    first: int
    last: int
    peaks: np.ndarray  # The largest total of each feature, for each of VERDICT_BASELINE_SPANS.
    is_final: bool  # Whether the traffic of the following days has replaced the first estimate.
    weight: float  # Falls below 1 as the baseline decays.

    def baseline(self, view: View) -> np.ndarray:
        """Return the baseline's features for a view, or zeros if the view is of another key kind.

        Each span's peak is multiplied up to cover the view's window, and the smallest result
        counts.
        """
        scaled = self.peaks * np.ceil(view.seconds / VERDICT_BASELINE_SPANS)[:, None]
        scaled[:, PEAKS] = self.peaks[:, PEAKS]
        return self.weight * scaled.min(axis=0) * (KEY_KINDS[self.key[0]] == view.key)


@dataclass(frozen=True)
class Exclusion:
    """Traffic between two times, in epoch seconds, that is left out of training."""

    id: int
    key: bytes | None  # None means all traffic.
    first: int
    last: int
    reason: str


def _decode_peaks(saved: bytes) -> np.ndarray:
    return with_all_features(np.frombuffer(saved).reshape(len(VERDICT_BASELINE_SPANS), -1))


class AnalystFeedback:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def verdict_baselines(self) -> list[VerdictBaseline]:
        """Return the verdict baselines of nonzero weight that no exclusion of the key overlaps."""
        query = (
            "SELECT id, key, first, last, peaks, is_final, weight FROM verdict_baselines v "
            "WHERE weight > 0 AND NOT EXISTS (SELECT 1 FROM exclusions e "
            "WHERE e.key = v.key AND e.first < v.last AND v.first < e.last)"
        )
        return [
            VerdictBaseline(id_, key, first, last, _decode_peaks(peaks), *rest)
            for id_, key, first, last, peaks, *rest in self._database.execute(query)
        ]

    def add_verdict_baseline(self, key: bytes, first: int, last: int, peaks: np.ndarray) -> int:
        query = "INSERT INTO verdict_baselines (key, first, last, peaks) VALUES (?, ?, ?, ?)"
        return self._database.execute(query, (key, first, last, peaks.tobytes())).lastrowid or 0

    def update_verdict_baseline(self, verdict_baseline: VerdictBaseline) -> None:
        self._database.execute(
            "UPDATE verdict_baselines SET peaks = ?, is_final = ?, weight = ? WHERE id = ?",
            (
                verdict_baseline.peaks.tobytes(),
                verdict_baseline.is_final,
                verdict_baseline.weight,
                verdict_baseline.id,
            ),
        )

    def delete_verdict_baseline(self, verdict_baseline: int) -> None:
        self._database.execute("DELETE FROM verdict_baselines WHERE id = ?", (verdict_baseline,))

    def forget(self, is_chosen: Callable[[bytes], bool]) -> None:
        """Delete the verdict baselines and the exclusions of the keys that `is_chosen` selects."""
        for table in ("verdict_baselines", "exclusions"):
            keys = self._database.execute(f"SELECT key FROM {table} WHERE key IS NOT NULL")
            chosen = [row for row in keys if is_chosen(*row)]
            self._database.executemany(f"DELETE FROM {table} WHERE key = ?", chosen)

    def exclusions(self) -> list[Exclusion]:
        query = "SELECT id, key, first, last, reason FROM exclusions ORDER BY id"
        return [Exclusion(*row) for row in self._database.execute(query)]

    def exclude(self, key: bytes | None, first: int, last: int, reason: str) -> int:
        """Exclude a key, or all traffic if None, from training. Return the exclusion's id."""
        query = "INSERT INTO exclusions VALUES (NULL, ?, ?, ?, ?)"
        return self._database.execute(query, (key, first, last, reason)).lastrowid or 0

    def include(self, exclusion: int) -> bool:
        """Delete an exclusion by its id, and return whether it existed."""
        query = "DELETE FROM exclusions WHERE id = ?"
        return self._database.execute(query, (exclusion,)).rowcount > 0

    def applied_to(self, model: Model, seconds: int = FOREVER) -> Model:
        """Return the model with the verdict baselines added, and keys excluded for ever removed.

        Feedback thus takes effect without a retrain, even on a pinned model. A verdict baseline
        counts only if the traffic that was judged had ended by `seconds`.
        """
        banned = {e.key for e in self.exclusions() if e.key and (e.first, e.last) == (0, FOREVER)}
        raised = [
            (
                verdict_baseline.key,
                np.array([verdict_baseline.baseline(rule.view) for rule in model.rules]),
            )
            for verdict_baseline in self.verdict_baselines()
            if verdict_baseline.last <= seconds
        ]
        return model.without_keys(banned).with_minimum_baselines(raised)
