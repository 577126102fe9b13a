"""Counting a log's records, and noticing when the log can no longer be read.

A line in an unknown form cannot be told from the log's other business. What gives a change of
format away is that the queries stop while the lines go on. From then on the lines count as
malformed and as lost, which degrades the bound. So do broken records, once they are frequent.
"""

import numpy as np

from dnsguard.ingest.sink import ROWS, Sink
from dnsguard.ingest.stats import (
    COUNTED_SEPARATELY,
    LOST,
    MALFORMED,
    NO_TIME,
    OTHER_LINE,
    OTHER_TRAFFIC,
    TOO_LONG,
    USED,
)
from dnsguard.jit import inline, noinline

# A run of lines with no query is suspect once it is longer than each of these.
MIN_RUN = 100
_USUAL_GAPS = 50  # Times the mean number of other lines for each query.
_LONGEST_RUNS, _MAX_LEARNED = 2, 10_000  # Times the longest run that did end in a query.

# Each broken record adds to a score and each query takes 1 off, so the score stays near 0 while
# under a tenth of the records are broken.
_BROKEN_SCORE, _ALARM_SCORE, _TOP_SCORE = 9, 90, 900


@inline
def count_record(sink: Sink, outcome: int, rows_before: int) -> None:
    """Count one line or frame. `rows_before` shows whether anything was charged for it."""
    health = sink.log_health[0]
    if outcome in (USED, COUNTED_SEPARATELY):
        health["longest_run"] = min(max(health["longest_run"], health["run"]), _MAX_LEARNED)
        health["run"] = health["is_unreadable"] = 0
        health["broken_score"] = max(health["broken_score"] - 1, 0)
    elif outcome != OTHER_TRAFFIC:
        outcome = _judge_skipped(sink, health, outcome, sink.filled[ROWS] > rows_before)
    sink.counts[outcome] += 1


@noinline
def _judge_skipped(sink: Sink, health: np.void, outcome: int, has_row: bool) -> int:
    """Return the outcome under which a record that gave no query is counted."""
    is_broken = outcome in (MALFORMED, TOO_LONG, NO_TIME)
    if is_broken and not has_row:
        health["broken_score"] = min(health["broken_score"] + _BROKEN_SCORE, _TOP_SCORE)
    if not sink.counts[USED] or has_row:
        is_lost = False
    else:
        health["run"] += 1
        health["skipped"] += not health["is_unreadable"]
        usual_gap = (health["skipped"] - health["run"]) // sink.counts[USED]
        limit = max(MIN_RUN, _USUAL_GAPS * usual_gap, _LONGEST_RUNS * health["longest_run"])
        if not health["is_unreadable"] and health["run"] >= limit:
            health["is_unreadable"], health["unreadable_periods"] = (
                1,
                health["unreadable_periods"] + 1,
            )
            sink.counts[LOST] += health["run"] - 1
        is_lost = health["is_unreadable"] != 0
    is_lost |= is_broken and not has_row and health["broken_score"] >= _ALARM_SCORE
    sink.counts[LOST] += is_lost
    return MALFORMED if is_lost and outcome == OTHER_LINE else outcome
