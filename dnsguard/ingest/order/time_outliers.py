"""Records dated far from their neighbours, which are given their neighbours' time.

The pipeline's time never goes back, so one record from the future would put all the rest into a
single window. A leap in time is believed only if most of the next few records follow it.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from dnsguard.core.batch import Batch, Queries
from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.jit import Ints, inline, kernel

TIME_JUMP = 300 * SECOND  # More than any log is out of order.
FAR = 30 * DAY_SECONDS * SECOND  # With no record to speak against a leap, it must be this long.
_LOOKAHEAD, _MAX_AHEAD = (
    16,
    2**12,
)  # Later records that are asked, and the rows that they may fill.
_PREVIOUS, _REDATED = range(2)
_UNKNOWN = -1


@inline
def _believed_time(rows: np.ndarray, index: int, previous: int, is_last: int) -> int:
    """For a row that leaps, or is the first. _UNKNOWN if it takes more rows to tell."""
    time = last = earlier = later = rows[index]["time"]
    witnesses = returned = followed = near = 0
    for at in range(index + 1, min(index + _MAX_AHEAD, len(rows))):
        other = rows[at]["time"]
        if other == last:  # One record may give many rows.
            continue
        if time < previous:
            has_returned = other >= previous - TIME_JUMP
            has_followed = not has_returned
        else:
            has_followed = other >= time - TIME_JUMP
            has_returned = not has_followed and other >= previous - TIME_JUMP
        earlier = other if has_returned and not returned else earlier
        later = later if witnesses else other
        returned, followed = returned + has_returned, followed + has_followed
        witnesses, near, last = witnesses + 1, near + (abs(other - time) <= FAR), other
        if witnesses == _LOOKAHEAD:
            break
    if witnesses < _LOOKAHEAD and index + _MAX_AHEAD > len(rows) and not is_last:
        return _UNKNOWN
    if previous == _UNKNOWN:
        if returned > max(followed, 1):
            return int(earlier)
        return int(later if witnesses > 1 and not near else time)
    is_stray = returned > followed or (not followed and abs(time - previous) > FAR)
    # A row that is only late does no harm: it counts in the open window.
    return int(previous if is_stray and not previous - FAR <= time < previous else time)


@kernel
def _redate(rows: Queries, is_last: int, marks: Ints) -> int:
    """Return how many rows are settled."""
    previous, done = marks[_PREVIOUS], 0
    while done < len(rows):
        time = rows[done]["time"]
        if previous == _UNKNOWN or abs(time - previous) > TIME_JUMP:
            believed = _believed_time(rows, done, previous, is_last)
            if believed == _UNKNOWN:
                break
            marks[_REDATED] += believed != time
            rows[done]["time"] = time = believed
        previous, done = time, done + 1
    marks[_PREVIOUS] = previous
    return done


def correct_live_times(batch: Batch, now: int) -> None:
    """A live batch cannot wait for the next, so the clock stands in for what came before it."""
    _redate(batch.rows, True, np.array([now, 0]))


class TimeOutliers:
    """It counts the rows that it has redated, over any number of inputs."""

    def __init__(self, *, is_on: bool = True) -> None:
        self._is_on, self.count = is_on, 0

    def corrected(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Other batches of the same rows change nothing. No batch that comes out is empty."""
        if not self._is_on:
            yield from batches
            return
        marks, unsettled = np.array([_UNKNOWN, 0]), None
        for batch in batches:
            batch = Batch.join([unsettled, batch]) if unsettled else batch
            done = _redate(batch.rows, False, marks)
            unsettled = batch[done:]
            if done:
                yield batch[:done]
        if unsettled:
            _redate(unsettled.rows, True, marks)
            yield unsettled
        self.count += int(marks[_REDATED])
