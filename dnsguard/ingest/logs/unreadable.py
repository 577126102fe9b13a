"""Count a log's records by outcome, and detect when the log can no longer be parsed.

A query in an unknown format looks like any other line that is not a query. The sign of a format
change is that queries stop while lines keep coming. From then on the lines count as malformed and
as lost, so the bound on leaked data is reported as degraded. Broken records also count as lost once
they are frequent.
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

# A log becomes unreadable when a run of lines with no query reaches all three of these limits.
MIN_RUN = 100
_MEAN_GAP_FACTOR = 50  # Multiplies the mean number of other lines per query.
# The factor multiplies the longest run that ended in a query, which is capped at _MAX_LEARNED_RUN.
_LONGEST_RUN_FACTOR, _MAX_LEARNED_RUN = 2, 10_000

# Each broken record adds _BROKEN_SCORE to a score and each query subtracts 1, so the score stays
# near 0 while fewer than a tenth of the records are broken.
_BROKEN_SCORE, _ALARM_SCORE, _MAX_SCORE = 9, 90, 900


@inline
def count_record(sink: Sink, outcome: int, rows_before: int) -> None:
    """Count one line or frame under its outcome, and update the log's health.

    `rows_before` is the sink's earlier row count, which shows whether the record gave a row.
    """
    health = sink.log_health[0]
    if outcome in (USED, COUNTED_SEPARATELY):
        health["longest_run"] = min(max(health["longest_run"], health["run"]), _MAX_LEARNED_RUN)
        health["run"] = health["is_unreadable"] = 0
        health["broken_score"] = max(health["broken_score"] - 1, 0)
    elif outcome != OTHER_TRAFFIC:
        outcome = _classify_skipped(sink, health, outcome, sink.filled[ROWS] > rows_before)
    sink.counts[outcome] += 1


@noinline
def _classify_skipped(sink: Sink, health: np.void, outcome: int, has_row: bool) -> int:
    """Update the log's health for a record with no query, and return the outcome to count."""
    is_broken = outcome in (MALFORMED, TOO_LONG, NO_TIME)
    if is_broken and not has_row:
        health["broken_score"] = min(health["broken_score"] + _BROKEN_SCORE, _MAX_SCORE)
    if not sink.counts[USED] or has_row:
        is_lost = False
    else:
        health["run"] += 1
        health["skipped"] += not health["is_unreadable"]
        mean_gap = (health["skipped"] - health["run"]) // sink.counts[USED]
        limit = max(
            MIN_RUN, _MEAN_GAP_FACTOR * mean_gap, _LONGEST_RUN_FACTOR * health["longest_run"]
        )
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
