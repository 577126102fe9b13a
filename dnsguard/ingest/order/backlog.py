"""Mark a live source's backlog, without letting forged old timestamps pass as backlog.

A source that was stopped, disconnected or stalled delivers its queries after the other sources have
moved on. Counted in the current window, hours of ordinary traffic would look like one burst, so
such rows are flagged LATE and scored at their own times. A source's clock never goes back, so the
source can report each past moment only once: a row with an old timestamp among newer rows is
counted with the newer rows.
"""

import numpy as np

from dnsguard.core.batch import LATE, Batch
from dnsguard.core.times import SECOND, WINDOW_SECONDS
from dnsguard.ingest.logs.record_fields import ZEEK_LATENESS

_SENSORS = 256
# Rows that are less late than this are counted in the current window.
_TOLERANCE = WINDOW_SECONDS * SECOND


class SourceClock:
    """The newest timestamp that one source has delivered, for each of its sensors."""

    def __init__(self, saved: np.ndarray | None = None) -> None:
        self.newest = np.zeros(_SENSORS, np.int64) if saved is None else saved.copy()

    def rewind(self, time: int) -> None:
        """Set every sensor's clock back to `time`, unless the clock is already earlier."""
        np.minimum(self.newest, time, out=self.newest)

    def mark_backlog(self, batch: Batch, current: int) -> None:
        """Flag as LATE the rows more than a window before `current`, and advance the clocks.

        `current` is the time that detection has reached. A flagged row that is older than its
        sensor's clock is moved up to that clock.
        """
        times, sensors, flags = (batch.rows[field] for field in ("time", "sensor", "flags"))
        if times.min() < current - _TOLERANCE:
            # A forwarder has already flagged the backlog of its own logs.
            is_unmarked = ~batch.is_late()
            for sensor in np.unique(sensors):
                rows = np.flatnonzero((sensors == sensor) & is_unmarked)
                corrected = np.maximum(times[rows], self.newest[sensor])
                newest = np.maximum.accumulate(corrected)
                # Within a batch, a row keeps its time if it is no more out of order than a real log
                # can be.
                corrected = np.where(corrected >= newest - ZEEK_LATENESS, corrected, newest)
                is_late = corrected < current - _TOLERANCE
                times[rows[is_late]] = corrected[is_late]
                flags[rows[is_late]] |= LATE
        np.maximum.at(self.newest, sensors, times)
