"""Times that a log gives with no zone, or no year, to times since the epoch."""

import calendar
import itertools
import time
from datetime import datetime, timedelta, tzinfo

import numpy as np

from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.ingest.logs.timestamps import KIND_SHIFT, NO_YEAR

_STEP_SECONDS = 900  # Every zone changes its offset on a quarter of an hour.
_EPOCH = datetime(1970, 1, 1)


class LocalTimeResolver:
    def __init__(self, zone: tzinfo | None, written: float | None) -> None:
        """None is the host's zone, and a log that is written now."""
        self._zone, self._written, self._previous = zone, written, -np.inf
        self._reached = -np.inf  # By two stretches in a row, so by no stray line alone.

    def to_utc(self, rows: np.ndarray) -> None:
        kinds = rows["flags"] >> KIND_SHIFT
        if not kinds.any():
            return
        steps = rows["time"] // (_STEP_SECONDS * SECOND)
        changes = np.flatnonzero((np.diff(steps) != 0) | (kinds[1:] != kinds[:-1])) + 1
        for first, stop in itertools.pairwise([0, *changes.tolist(), len(rows)]):
            if kinds[first]:
                seconds = int(steps[first]) * _STEP_SECONDS
                local = _EPOCH + timedelta(seconds=seconds)
                found = self._seconds(self._with_year(local) if kinds[first] == NO_YEAR else local)
                self._reached = min(self._previous, found) if self._previous > 0 else found
                self._previous = found
                rows["time"][first:stop] += (max(int(self._previous), 0) - seconds) * SECOND
        rows["flags"] &= (1 << KIND_SHIFT) - 1

    def _seconds(self, local: datetime) -> float:
        """An hour that comes twice is the second one once the log has gone back in it."""
        first, second = (local.replace(tzinfo=self._zone, fold=n).timestamp() for n in (0, 1))
        return max(first, second) if first < self._previous - _STEP_SECONDS else first

    def _with_year(self, local: datetime) -> datetime:
        """The latest that is not after the writing, give or take a zone, nor far before the rest.

        A copied file is dated by its copying, which may fall anywhere among its lines.
        """
        written = time.time() if self._written is None else self._written
        latest = _EPOCH + timedelta(seconds=max(written, 0) + DAY_SECONDS)
        earliest = _EPOCH + timedelta(seconds=max(self._reached - 180 * DAY_SECONDS, 0))
        dates = [
            local.replace(year=year)
            for year in range(latest.year + 1, latest.year - 9, -1)
            if calendar.isleap(year) or (local.month, local.day) != (2, 29)
        ]
        date = next(date for date in dates if date <= latest)
        return min((other for other in dates if other >= max(date, earliest)), default=date)
