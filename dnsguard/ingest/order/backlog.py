"""Telling a backlog from a forged old time.

A source that was stopped, cut off or stalled gives its queries after the others have moved on.
Counted in the current window, hours of ordinary traffic would look like one burst, so these rows
are marked to be judged at their own times. A source's time never goes back, so it can account for
each moment of the past only once: an old time among newer ones counts with the newer ones.
"""

import numpy as np

from dnsguard.core.batch import LATE, Batch
from dnsguard.core.times import SECOND, WINDOW_SECONDS
from dnsguard.ingest.logs.record_fields import ZEEK_LATENESS

_SENSORS = 256
_TOLERANCE = WINDOW_SECONDS * SECOND  # Rows that trail by less are counted in the current window.


class SourceClock:
    """The newest time that one source has given, for each of its sensors."""

    def __init__(self, saved: np.ndarray | None = None) -> None:
        self.newest = np.zeros(_SENSORS, np.int64) if saved is None else saved.copy()

    def rewind(self, time: int) -> None:
        np.minimum(self.newest, time, out=self.newest)

    def mark_backlog(self, batch: Batch, current: int) -> None:
        """Flag the rows that are late. `current` is the time that detection has reached."""
        times, sensors, flags = (batch.rows[field] for field in ("time", "sensor", "flags"))
        if times.min() < current - _TOLERANCE:
            is_unmarked = ~batch.is_late()  # A forwarder has marked the backlog of its own logs.
            for sensor in np.unique(sensors):
                rows = np.flatnonzero((sensors == sensor) & is_unmarked)
                believed = np.maximum(times[rows], self.newest[sensor])
                newest = np.maximum.accumulate(believed)
                # Within a batch, a row keeps a time that is no further back than logs really go.
                believed = np.where(believed >= newest - ZEEK_LATENESS, believed, newest)
                is_late = believed < current - _TOLERANCE
                times[rows[is_late]] = believed[is_late]
                flags[rows[is_late]] |= LATE
        np.maximum.at(self.newest, sensors, times)
