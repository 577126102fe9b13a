"""Correct outlying timestamps, by giving such records the time of their neighbours.

The pipeline's clock never goes back, so one record dated in the future would put all later records
into a single window. A jump in time is accepted only if most of the next few records agree with the
jump.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from dnsguard.core.batch import Batch, Queries
from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.jit import Ints, inline, kernel

TIME_JUMP = 300 * SECOND  # A longer gap is checked. No real log is this far out of order.
# A jump that no later record confirms or contradicts is an outlier only if it is longer than this.
MAX_UNCONFIRMED_JUMP = 30 * DAY_SECONDS * SECOND
# A jump is checked against this many later records, found within this many rows.
_LOOKAHEAD_RECORDS, _LOOKAHEAD_ROWS = 16, 2**12
_PREVIOUS, _CORRECTED_COUNT = range(2)
_UNKNOWN = -1


@inline
def _corrected_time(rows: np.ndarray, index: int, previous: int, is_last: int) -> int:
    """Return the time to use for the first row, or for a row whose time jumps from `previous`.

    Each later record either followed the jump or returned to the previous time, and the majority
    decides. Return _UNKNOWN if more rows are needed and the input has not ended.
    """
    time = last = earlier = later = rows[index]["time"]
    examined = returned = followed = near = 0
    for at in range(index + 1, min(index + _LOOKAHEAD_ROWS, len(rows))):
        other = rows[at]["time"]
        if other == last:  # Rows with the same time may be one record, so they count once.
            continue
        if time < previous:
            has_returned = other >= previous - TIME_JUMP
            has_followed = not has_returned
        else:
            has_followed = other >= time - TIME_JUMP
            has_returned = not has_followed and other >= previous - TIME_JUMP
        earlier = other if has_returned and not returned else earlier
        later = later if examined else other
        returned, followed = returned + has_returned, followed + has_followed
        examined, near, last = (
            examined + 1,
            near + (abs(other - time) <= MAX_UNCONFIRMED_JUMP),
            other,
        )
        if examined == _LOOKAHEAD_RECORDS:
            break
    if examined < _LOOKAHEAD_RECORDS and index + _LOOKAHEAD_ROWS > len(rows) and not is_last:
        return _UNKNOWN
    if previous == _UNKNOWN:
        if returned > max(followed, 1):
            return int(earlier)
        return int(later if examined > 1 and not near else time)
    is_outlier = returned > followed or (
        not followed and abs(time - previous) > MAX_UNCONFIRMED_JUMP
    )
    # A row that is merely late keeps its time. It does no harm, as it counts in the open window.
    return int(
        previous if is_outlier and not previous - MAX_UNCONFIRMED_JUMP <= time < previous else time
    )


@kernel
def _correct_times(rows: Queries, is_last: int, state: Ints) -> int:
    """Correct outlying times in place, and return how many rows could be decided so far."""
    previous, done = state[_PREVIOUS], 0
    while done < len(rows):
        time = rows[done]["time"]
        if previous == _UNKNOWN or abs(time - previous) > TIME_JUMP:
            corrected_time = _corrected_time(rows, done, previous, is_last)
            if corrected_time == _UNKNOWN:
                break
            state[_CORRECTED_COUNT] += corrected_time != time
            rows[done]["time"] = time = corrected_time
        previous, done = time, done + 1
    state[_PREVIOUS] = previous
    return done


def correct_live_times(batch: Batch, now: int) -> None:
    """Correct a live batch's outlying times in place, taking `now` as the previous row's time.

    A live batch cannot wait for the next batch, so every row is decided at once.
    """
    _correct_times(batch.rows, True, np.array([now, 0]))


class TimeOutliers:
    """Corrects outlying timestamps in any number of inputs, and counts the corrected rows."""

    def __init__(self, *, is_on: bool = True) -> None:
        self._is_on, self.count = is_on, 0

    def corrected(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the rows, with outlying times corrected, in non-empty batches.

        The boundaries between the given batches do not affect the corrections.
        """
        if not self._is_on:
            yield from batches
            return
        state, undecided = np.array([_UNKNOWN, 0]), None
        for batch in batches:
            batch = Batch.join([undecided, batch]) if undecided else batch
            done = _correct_times(batch.rows, False, state)
            undecided = batch[done:]
            if done:
                yield batch[:done]
        if undecided:
            _correct_times(undecided.rows, True, state)
            yield undecided
        self.count += int(state[_CORRECTED_COUNT])
