"""Several sources, each nearly in order, as one stream in order of time."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dnsguard.core.batch import Batch
from dnsguard.core.read_ahead import read_ahead_many
from dnsguard.core.times import NEVER

MAX_HELD_ROWS = 2**21  # Past this, rows go out early and stragglers count as late.
_EARLY_FILES, _EARLY_BATCHES = 3, 16


@dataclass(frozen=True)
class MergeInput:
    batches: Iterator[Batch]  # Not touched until it is due, so that few files are open at once.
    first_time: int
    lateness: int  # How far a row may trail the newest before it.
    is_compressed: bool = False


@dataclass
class _Part:
    source: int
    batch: Batch
    due: np.ndarray  # Ascending.


class ReorderBuffer:
    """Rows that wait for their turn."""

    def __init__(self) -> None:
        self._parts: list[_Part] = []

    def add(self, source: int, batch: Batch, due: np.ndarray) -> None:
        if np.any(due[1:] < due[:-1]):
            order = np.argsort(due, kind="stable")
            batch, due = batch[order], due[order]
        self._parts.append(_Part(source, batch, due))

    def release(self, before: int) -> Iterator[Batch]:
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
    """Each batch is in the order of its dues already. Ties go to the earlier batch."""
    if len(batches) == 1:
        return batches[0]
    return Batch.join(batches)[np.argsort(np.concatenate(dues), kind="stable")]


def _decompressed_early(sources: Sequence[MergeInput]) -> list[Iterator[Batch]]:
    """A rotated log is many files, and decompressing one takes longer than all else."""
    streams = [source.batches for source in sources]
    packed = [index for index, source in enumerate(sources) if source.is_compressed]
    packed.sort(key=lambda index: sources[index].first_time)
    early = read_ahead_many([streams[index] for index in packed], _EARLY_FILES, _EARLY_BATCHES)
    for index, stream in zip(packed, early, strict=True):
        streams[index] = stream
    return streams


def merge_by_time(sources: Sequence[MergeInput]) -> Iterator[Batch]:
    """Ties go to the earlier source, and a row later than its source allows keeps its place."""
    if len(sources) == 1 and not sources[0].lateness:
        yield from sources[0].batches
        return
    streams = _decompressed_early(sources)
    # No source will yield a row that is due before its mark.
    marks = [(source.first_time - source.lateness, index) for index, source in enumerate(sources)]
    heapq.heapify(marks)
    held = ReorderBuffer()
    while marks:
        mark, index = heapq.heappop(marks)
        if (batch := next(streams[index], None)) is not None:
            times = batch.rows["time"]
            trailing = np.maximum(np.maximum.accumulate(times) - sources[index].lateness, mark)
            held.add(index, batch, np.maximum(times, trailing))
            heapq.heappush(marks, (int(trailing[-1]), index))
        yield from held.release(marks[0][0] if marks else NEVER)
