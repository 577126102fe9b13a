"""Convert log timestamps that lack a time zone or a year to time since the epoch."""

import calendar
import itertools
import time
from datetime import datetime, timedelta, tzinfo

import numpy as np

from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.ingest.logs.timestamps import KIND_SHIFT, NO_YEAR

_STEP_SECONDS = 900  # Time zones change their UTC offset only on a quarter of an hour.
_EPOCH = datetime(1970, 1, 1)


class LocalTimeResolver:
    """Infers the UTC offset and the year of one log's timestamps, taken in the log's order."""

    def __init__(self, zone: tzinfo | None, written: float | None) -> None:
        """`written` is the log's modification time in epoch seconds, or None for a live log.

        A `zone` of None means the host's time zone.
        """
        self._zone, self._written, self._previous = zone, written, -np.inf
        # How far the log has got, for choosing years. This is the earlier of the last two
        # quarter-hours seen, so that one misdated line cannot advance it.
        self._confirmed_time = -np.inf

    def to_utc(self, rows: np.ndarray) -> None:
        """Convert the rows' local times to UTC in place, and clear their timestamp-kind flags."""
        kinds = rows["flags"] >> KIND_SHIFT
        if not kinds.any():
            return
        steps = rows["time"] // (_STEP_SECONDS * SECOND)
        changes = np.flatnonzero((np.diff(steps) != 0) | (kinds[1:] != kinds[:-1])) + 1
        for first, stop in itertools.pairwise([0, *changes.tolist(), len(rows)]):
            if kinds[first]:
                seconds = int(steps[first]) * _STEP_SECONDS
                local = _EPOCH + timedelta(seconds=seconds)
                found = self._epoch_seconds(
                    self._with_year(local) if kinds[first] == NO_YEAR else local
                )
                self._confirmed_time = min(self._previous, found) if self._previous > 0 else found
                self._previous = found
                rows["time"][first:stop] += (max(int(self._previous), 0) - seconds) * SECOND
        rows["flags"] &= (1 << KIND_SHIFT) - 1

    def _epoch_seconds(self, local: datetime) -> float:
        """Return a local time as epoch seconds.

        When daylight saving ends, an hour repeats. A time in that hour is taken as the second
        occurrence once the log's timestamps have stepped back.
        """
        first, second = (local.replace(tzinfo=self._zone, fold=n).timestamp() for n in (0, 1))
        return max(first, second) if first < self._previous - _STEP_SECONDS else first

    def _with_year(self, local: datetime) -> datetime:
        """Return `local` in the latest year that does not put it after the log was written.

        A day of slack allows for time zones. A later year is used if the date would otherwise be
        more than 180 days before the preceding lines, because a copied file's modification time is
        the time of the copy, which may fall anywhere among the dates of its lines.
        """
        written = time.time() if self._written is None else self._written
        latest = _EPOCH + timedelta(seconds=max(written, 0) + DAY_SECONDS)
        earliest = _EPOCH + timedelta(seconds=max(self._confirmed_time - 180 * DAY_SECONDS, 0))
        dates = [
            local.replace(year=year)
            for year in range(latest.year + 1, latest.year - 9, -1)
            if calendar.isleap(year) or (local.month, local.day) != (2, 29)
        ]
        date = next(date for date in dates if date <= latest)
        return min((other for other in dates if other >= max(date, earliest)), default=date)
