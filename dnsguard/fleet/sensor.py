"""Holds the detector's state for one sensor: its unmerged messages and its health."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dnsguard.core.batch import Batch
from dnsguard.core.times import SECOND
from dnsguard.fleet.consumer import StreamMessage, StreamPosition
from dnsguard.fleet.wire import Flags, Header, unpack
from dnsguard.ingest.stats import ParseStats

# The clock skew that is left uncorrected. It is smaller than the jump that the daemon would take
# for its own clock going back.
CLOCK_TOLERANCE = 4 * SECOND


class Arrival(NamedTuple):
    """A message in a sensor's queue, with what was noted when it arrived."""

    stream_message: StreamMessage
    header: Header
    order: int  # The message's rank in order of arrival, across all sensors.
    seconds: float  # The arrival time, on the monotonic clock.
    skew: int  # How far the sensor's clock was ahead of the server's; 0 if within the tolerance.


@dataclass
class Sensor:
    name: str
    number: int
    flags: Flags = Flags.ENDED  # The flags of the sensor's latest message.
    last_stored: int = 0  # When the server stored the sensor's latest message.
    # The last message that was opened, and how many of its rows are merged: -1 for all.
    position: StreamPosition = field(default_factory=StreamPosition)
    merged_rows: int = -1

    def __post_init__(self) -> None:
        self.queue, self.last_arrival = deque[Arrival](), time.monotonic()
        self.watermark = self.skew = 0
        self._last_skew: int | None = None
        self.is_late = self.is_ahead = False
        # The unmerged rows of the first queued message, once that message is unpacked.
        self._unmerged: Batch | None = None
        # The merge time of each unmerged row: the running maximum of the rows' timestamps.
        self._merge_times = np.empty(0, np.int64)

    def has_merged(self, position: StreamPosition) -> bool:
        """Return whether all rows of the message at this stream position were merged already."""
        return self.position.covers(position) and (
            position != self.position or self.merged_rows < 0
        )

    def receive(self, stream_message: StreamMessage, header: Header, order: int) -> None:
        """Queue a message, and update the estimate of the sensor's clock skew.

        A slow link can make one message's clock seem wrong, so the estimate is the smaller skew of
        the last two messages.
        """
        skew = header.clock - stream_message.position.stored if header.flags & Flags.LIVE else 0
        least = skew if self._last_skew is None else min(skew, self._last_skew, key=abs)
        self.skew, self._last_skew = least * (abs(least) > CLOCK_TOLERANCE), skew
        self.flags, self.last_stored, self.last_arrival = (
            header.flags,
            stream_message.position.stored,
            time.monotonic(),
        )
        self.queue.append(Arrival(stream_message, header, order, self.last_arrival, self.skew))

    @property
    def is_open(self) -> bool:
        """Whether the first queued message has been unpacked."""
        return self._unmerged is not None

    @property
    def next_merge_time(self) -> int:
        """The merge time of the next unmerged row."""
        return int(self._merge_times[0])

    def open(self) -> ParseStats:
        """Unpack the first queued message, correct its times, and move the watermark to its end.

        Return the message's record counts, or zeros if they were counted before a restart.
        """
        stream_message, header, _, _, skew = self.queue[0]
        batch, stats = unpack(stream_message.content, self.number)
        times, latest = batch.rows["time"], time.time_ns() + CLOCK_TOLERANCE
        if skew:
            np.maximum(times - skew, 0, out=times)
        merge_times = np.maximum.accumulate(times)
        if len(merge_times):
            self.is_ahead = bool(merge_times[-1] > latest)
        if self.is_ahead:
            np.minimum(times, latest, out=times)
            np.minimum(merge_times, latest, out=merge_times)
        is_resumed = stream_message.position == self.position
        self.position, self.merged_rows = (
            stream_message.position,
            self.merged_rows if is_resumed else 0,
        )
        self._unmerged, self._merge_times = (
            batch[self.merged_rows :],
            merge_times[self.merged_rows :],
        )
        self.watermark = max(
            min(header.watermark - skew, latest), int(merge_times[-1]) if len(merge_times) else 0
        )
        return ParseStats() if is_resumed else stats

    def take(self, until: int) -> tuple[Batch, np.ndarray]:
        """Remove and return the open message's rows due by `until`, with their merge times."""
        assert self._unmerged is not None
        count = int(np.searchsorted(self._merge_times, until, "right"))
        taken = self._unmerged[:count], self._merge_times[:count]
        self._unmerged, self._merge_times, self.merged_rows = (
            self._unmerged[count:],
            self._merge_times[count:],
            self.merged_rows + count,
        )
        return taken

    @property
    def is_drained(self) -> bool:
        """Whether no unpacked row is left to merge."""
        return not len(self._merge_times)

    def pop(self) -> StreamMessage:
        """Remove and return the first queued message, and record it as fully merged."""
        stream_message = self.queue.popleft().stream_message
        self.position, self.merged_rows, self._unmerged = stream_message.position, -1, None
        return stream_message

    def health_problem(self, wait_seconds: float) -> str:
        """Return the sensor's problem as a phrase for the log, or "" if the sensor is healthy."""
        if self.skew:
            return "has a wrong clock, so its times are moved to the server's"
        if self.is_ahead:
            return "sends times from the future, which count as now"
        if self.is_late:
            return "is behind the others, so its queries are judged late"
        if self.flags & Flags.ENDED:
            return ""
        if time.monotonic() - self.last_arrival > wait_seconds:
            return "is silent"
        return "has an interface that is down" if self.flags & Flags.SOURCE_DOWN else ""
