"""One sensor as its detector knows it: what it has sent that is not merged yet, and its health."""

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

CLOCK_TOLERANCE = 4 * SECOND  # Less than would make the daemon think that its own clock went back.


class Arrival(NamedTuple):
    stream_message: StreamMessage
    header: Header
    order: int  # Among all sensors'.
    seconds: float  # By the monotonic clock.
    skew: int


@dataclass
class Sensor:
    name: str
    number: int
    flags: Flags = Flags.ENDED  # Of its latest message.
    last_stored: int = 0
    # The last message that was opened, and how many of its rows are merged: -1 for all.
    position: StreamPosition = field(default_factory=StreamPosition)
    merged_rows: int = -1

    def __post_init__(self) -> None:
        self.queue, self.last_heard = deque[Arrival](), time.monotonic()
        self.watermark = self.skew = 0
        self._last_skew: int | None = None
        self.is_late = self.is_ahead = False
        self._rest: Batch | None = None  # Of the first in the queue, once that is open.
        self._due = np.empty(0, np.int64)

    def has_merged(self, position: StreamPosition) -> bool:
        return self.position.covers(position) and (
            position != self.position or self.merged_rows < 0
        )

    def receive(self, stream_message: StreamMessage, header: Header, order: int) -> None:
        """A slow link can make one message's clock seem wrong, so it takes two."""
        skew = header.clock - stream_message.position.stored if header.flags & Flags.LIVE else 0
        least = skew if self._last_skew is None else min(skew, self._last_skew, key=abs)
        self.skew, self._last_skew = least * (abs(least) > CLOCK_TOLERANCE), skew
        self.flags, self.last_stored, self.last_heard = (
            header.flags,
            stream_message.position.stored,
            time.monotonic(),
        )
        self.queue.append(Arrival(stream_message, header, order, self.last_heard, self.skew))

    @property
    def is_open(self) -> bool:
        return self._rest is not None

    @property
    def first_due(self) -> int:
        return int(self._due[0])

    def open(self) -> ParseStats:
        """Unpack the first message, move the watermark to its end, and return its new counts."""
        stream_message, header, _, _, skew = self.queue[0]
        batch, stats = unpack(stream_message.content, self.number)
        times, latest = batch.rows["time"], time.time_ns() + CLOCK_TOLERANCE
        if skew:
            np.maximum(times - skew, 0, out=times)
        due = np.maximum.accumulate(times)
        if len(due):
            self.is_ahead = bool(due[-1] > latest)
        if self.is_ahead:
            np.minimum(times, latest, out=times)
            np.minimum(due, latest, out=due)
        is_resumed = stream_message.position == self.position
        self.position, self.merged_rows = (
            stream_message.position,
            self.merged_rows if is_resumed else 0,
        )
        self._rest, self._due = batch[self.merged_rows :], due[self.merged_rows :]
        self.watermark = max(min(header.watermark - skew, latest), int(due[-1]) if len(due) else 0)
        return ParseStats() if is_resumed else stats

    def take(self, until: int) -> tuple[Batch, np.ndarray]:
        """The open message's rows up to and at a time, and when each is due."""
        assert self._rest is not None
        count = int(np.searchsorted(self._due, until, "right"))
        taken = self._rest[:count], self._due[:count]
        self._rest, self._due, self.merged_rows = (
            self._rest[count:],
            self._due[count:],
            self.merged_rows + count,
        )
        return taken

    @property
    def is_drained(self) -> bool:
        return not len(self._due)

    def pop(self) -> StreamMessage:
        stream_message = self.queue.popleft().stream_message
        self.position, self.merged_rows, self._rest = stream_message.position, -1, None
        return stream_message

    def health_problem(self, wait_seconds: float) -> str:
        if self.skew:
            return "has a wrong clock, so its times are moved to the server's"
        if self.is_ahead:
            return "sends times from the future, which count as now"
        if self.is_late:
            return "is behind the others, so its queries are judged late"
        if self.flags & Flags.ENDED:
            return ""
        if time.monotonic() - self.last_heard > wait_seconds:
            return "is silent"
        return "has an interface that is down" if self.flags & Flags.SOURCE_DOWN else ""
