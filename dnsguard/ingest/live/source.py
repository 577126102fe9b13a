"""Defines the base class of all live sources."""

import time
from collections.abc import Iterable, Iterator

import numpy as np

from dnsguard.core.batch import Batch
from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.times import SECOND
from dnsguard.ingest.order.time_outliers import correct_live_times
from dnsguard.ingest.sink import Sink, port_table
from dnsguard.ingest.stats import ParseStats

# How late a log record may arrive. Resolvers flush their logs about once a second, and some round
# their timestamps down.
WRITING_DELAY = 2 * SECOND


class LiveSource:
    """The interface that a `Feed` reads. All methods but `acknowledge` run on one thread."""

    # Whether rows arrive in time order. Zeek, for example, logs a forwarded query before the
    # client's original.
    is_in_order = False
    # If True, the deduplicator's state is checkpointed, because a restart may fall between a query
    # and another sensor's duplicate of it.
    has_many_sensors = False
    # Whether every record is expected to be a query, unlike the packets on an interface.
    is_log = False
    is_up = True  # Whether the source can currently receive traffic.

    def __init__(self, name: str, ports: Iterable[int] = ()) -> None:
        self.name, self.stats = name, ParseStats()
        self.sink = Sink.empty(self.stats, port_table(ports))
        self.watermark = 0  # No row earlier than this time is still to come.

    @staticmethod
    def with_corrected_times(batch: Batch) -> Batch:
        """Correct outlying timestamps in place, cap them at the present, and return the batch.

        A writer's fast clock must not advance the detector's time, or every correct timestamp would
        count as late.
        """
        if len(batch):
            correct_live_times(batch, now := time.time_ns())
            np.minimum(batch.rows["time"], now, out=batch.rows["time"])
        return batch

    def read(self) -> Iterator[Batch]:
        """Yield what has arrived, or a bounded part, without blocking, and advance `watermark`."""
        raise NotImplementedError

    def close(self) -> Iterator[Batch]:
        """Yield the remaining queries, and close the source."""
        raise NotImplementedError

    def position(self) -> Checkpoint:
        """Return the state needed to resume, after a restart, just after the last row yielded."""
        return {}

    def acknowledge(self, positions: Checkpoint) -> None:
        """Note that a checkpoint with these positions was saved. Another thread calls this."""

    def notes(self) -> list[str]:
        """Return warnings about this source for the operator. The feed logs each one once."""
        return []
