"""Merge several sources, each nearly in time order, into one stream in time order."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dnsguard.core.batch import Batch
from dnsguard.core.read_ahead import read_ahead_many
from dnsguard.core.times import NEVER

# Beyond this many buffered rows, rows are released early, and older rows that follow are late.
MAX_HELD_ROWS = 2**21
_READ_AHEAD_FILES, _READ_AHEAD_BATCHES = 3, 16


@dataclass(frozen=True)
class MergeInput:
    batches: Iterator[Batch]  # Read only when the merge needs it, so that few files are open.
    first_time: int
    lateness: int  # How many nanoseconds a row may be older than the newest row before it.
    is_compressed: bool = False


@dataclass
class _HeldBatch:
    source: int
    batch: Batch
    due: np.ndarray  # The time by which each row is sorted and released, in ascending order.


class ReorderBuffer:
    """Holds the rows of several sources until they can be released in time order."""

    def __init__(self) -> None:
        self._parts: list[_HeldBatch] = []

    def add(self, source: int, batch: Batch, due: np.ndarray) -> None:
        """Hold a batch. `due` gives the time by which each row is sorted and released."""
        if np.any(due[1:] < due[:-1]):
            order = np.argsort(due, kind="stable")
            batch, due = batch[order], due[order]
        self._parts.append(_HeldBatch(source, batch, due))

    def release(self, before: int) -> Iterator[Batch]:
        """Yield, in order, the rows that are due before `before`, or more if the buffer is full."""
        if sum(len(part.batch) for part in self._parts) > MAX_HELD_ROWS:
            before = max(before, min(int(part.due[-1]) for part in self._parts) + 1)
        batches, dues = [], []
        for part in sorted(self._parts, key=lambda part: part.source):
            if count := int(np.searchsorted(part.due, before)):
                batches.append(part.batch[:count])
                dues.append(part.due[:count])
                part.batch, part.due = part.batch[count:], part.due[count:]
        self._parts = [part for part in self._parts if len(part.batch)]
        if batches:
            if all(first[-1] <= second[0] for first, second in itertools.pairwise(dues)):
                yield from batches
            else:
                yield merge_batches(batches, dues)


def merge_batches(batches: Sequence[Batch], dues: Sequence[np.ndarray]) -> Batch:
    """Merge batches that are each sorted by their times in `dues`. Ties go to the earlier batch."""
    if len(batches) == 1:
        return batches[0]
    return Batch.join(batches)[np.argsort(np.concatenate(dues), kind="stable")]


def _with_read_ahead(sources: Sequence[MergeInput]) -> list[Iterator[Batch]]:
    """Return each source's batches, with compressed sources read ahead in other threads.

    A rotated log is many compressed files, and decompression is the slowest step in reading them.
    """
    streams = [source.batches for source in sources]
    compressed = [index for index, source in enumerate(sources) if source.is_compressed]
    compressed.sort(key=lambda index: sources[index].first_time)
    prefetched = read_ahead_many(
        [streams[index] for index in compressed], _READ_AHEAD_FILES, _READ_AHEAD_BATCHES
    )
    for index, stream in zip(compressed, prefetched, strict=True):
        streams[index] = stream
    return streams


def merge_by_time(sources: Sequence[MergeInput]) -> Iterator[Batch]:
    """Yield the rows of all sources in time order. Ties go to the earlier source.

    A row that is more out of order than its source's `lateness` is moved back only that far.
    """
    if len(sources) == 1 and not sources[0].lateness:
        yield from sources[0].batches
        return
    streams = _with_read_ahead(sources)
    # No source will yield a row that is due before that source's watermark.
    watermarks = [
        (source.first_time - source.lateness, index) for index, source in enumerate(sources)
    ]
    heapq.heapify(watermarks)
    held = ReorderBuffer()
    while watermarks:
        watermark, index = heapq.heappop(watermarks)
        if (batch := next(streams[index], None)) is not None:
            times = batch.rows["time"]
            row_watermarks = np.maximum(
                np.maximum.accumulate(times) - sources[index].lateness, watermark
            )
            held.add(index, batch, np.maximum(times, row_watermarks))
            heapq.heappush(watermarks, (int(row_watermarks[-1]), index))
        yield from held.release(watermarks[0][0] if watermarks else NEVER)
