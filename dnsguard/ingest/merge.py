"""Several sources, each nearly in order, as one stream in order of time."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dnsguard.records import Batch

MAX_HELD_ROWS = 2**21  # Past this, rows go out early and stragglers count as late.
_NEVER = 2**63 - 1


@dataclass(frozen=True)
class Source:
    batches: Iterator[Batch]  # Not touched until it is due, so that few files are open at once.
    first_time: int
    lateness: int  # How far a row may trail the newest before it.


@dataclass
class _Held:
    source: int
    batch: Batch
    due: np.ndarray  # Ascending.


def merge_by_time(sources: Sequence[Source]) -> Iterator[Batch]:
    """Ties go to the earlier source, and a row later than its source allows keeps its place."""
    if len(sources) == 1 and not sources[0].lateness:
        yield from sources[0].batches
        return
    # No source will yield a row that is due before its mark.
    marks = [(source.first_time - source.lateness, index) for index, source in enumerate(sources)]
    heapq.heapify(marks)
    held: list[_Held] = []
    while marks:
        mark, index = heapq.heappop(marks)
        if (batch := next(sources[index].batches, None)) is not None:
            times = batch.rows["time"]
            trailing = np.maximum(np.maximum.accumulate(times) - sources[index].lateness, mark)
            due = np.maximum(times, trailing)
            if np.any(due[1:] < due[:-1]):
                order = np.argsort(due, kind="stable")
                batch, due = batch[order], due[order]
            held.append(_Held(index, batch, due))
            heapq.heappush(marks, (int(trailing[-1]), index))
        before = marks[0][0] if marks else _NEVER
        if sum(len(part.batch) for part in held) > MAX_HELD_ROWS:
            before = max(before, min(int(part.due[-1]) for part in held) + 1)
        yield from _release(held, before)


def _release(held: list[_Held], before: int) -> Iterator[Batch]:
    batches, dues = [], []
    for part in sorted(held, key=lambda part: part.source):
        if count := int(np.searchsorted(part.due, before)):
            batches.append(part.batch[:count])
            dues.append(part.due[:count])
            part.batch, part.due = part.batch[count:], part.due[count:]
    held[:] = [part for part in held if len(part.batch)]
    if batches:
        due = np.concatenate(dues)
        if np.all(due[1:] >= due[:-1]):
            yield from batches
        else:
            yield Batch.join(batches)[np.argsort(due, kind="stable")]
