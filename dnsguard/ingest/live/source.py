"""What every live source has in common."""

import time
from collections.abc import Iterable, Iterator

import numpy as np

from dnsguard.core.batch import Batch
from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.times import SECOND
from dnsguard.ingest.order.time_outliers import correct_live_times
from dnsguard.ingest.sink import Sink, port_table
from dnsguard.ingest.stats import ParseStats

WRITING_DELAY = 2 * SECOND  # Resolvers flush their logs about once a second, and some round down.


class LiveSource:
    """What a `Feed` needs of a source. All of it is called from one thread."""

    is_in_order = False  # Zeek, for one, logs a forwarded query before its original.
    has_many_sensors = False  # Then a restart must not fall between a query and its copy.
    is_log = False  # Whether its records are meant to be queries, unlike an interface's packets.
    is_up = True  # Whether it can see traffic at all.

    def __init__(self, name: str, ports: Iterable[int] = ()) -> None:
        self.name, self.stats = name, ParseStats()
        self.sink = Sink.empty(self.stats, port_table(ports))
        self.watermark = 0  # Its promise that nothing earlier is still to come.

    @staticmethod
    def with_corrected_times(batch: Batch) -> Batch:
        """A writer's fast clock must not move ours, or all true times would be late."""
        if len(batch):
            correct_live_times(batch, now := time.time_ns())
            np.minimum(batch.rows["time"], now, out=batch.rows["time"])
        return batch

    def read(self) -> Iterator[Batch]:
        """What has arrived, or a bounded part of it, with no wait for more. Move `watermark` on."""
        raise NotImplementedError

    def close(self) -> Iterator[Batch]:
        """The last of what has arrived."""
        raise NotImplementedError

    def position(self) -> Checkpoint:
        """What it needs to go on, after a restart, from just after all that it has given."""
        return {}

    def acknowledge(self, positions: Checkpoint) -> None:
        """A checkpoint with these is saved. This alone is called from another thread."""

    def notes(self) -> list[str]:
        """What the operator should know of it. Each is said once."""
        return []
