"""Counts of the records that the parsers used and skipped, by reason."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

# What can become of a record. A record is a packet, a log line or a dnstap frame; where one holds
# several questions, each question counts as a record.
OUTCOMES = (
    "used",
    "response",
    "duplicate",
    "forwarded",
    "other_traffic",
    "other_line",
    "tcp_overhead",
    "fragment",
    "cut_short",
    "malformed",
    "too_long",
    "not_a_query",
    "unknown_link_type",
    "no_time",
    "no_name",
)
(
    USED,
    RESPONSE,
    DUPLICATE,
    FORWARDED_COPY,
    OTHER_TRAFFIC,
    OTHER_LINE,
    TCP_OVERHEAD,
    FRAGMENT,
    CUT_SHORT,
    MALFORMED,
    TOO_LONG,
    NOT_A_QUERY,
    UNKNOWN_LINK_TYPE,
    NO_TIME,
    NO_NAME,
    COUNTED_SEPARATELY,  # Not an outcome: the record's contents are counted instead, now or later.
    LOST,  # Not an outcome: records that never arrived, or fragments with no room to be stored.
) = range(len(OUTCOMES) + 2)

# The state with which `logs/unreadable.py` detects that a log can no longer be parsed.
LOG_HEALTH = np.dtype(
    [
        ("run", "i8"),  # Consecutive records that gave no query.
        ("longest_run", "i8"),  # The longest run that ended in a query.
        ("skipped", "i8"),  # Records that gave no query while the log could be read.
        ("broken_score", "i8"),  # Rises with each broken record and falls with each query.
        ("is_unreadable", "i8"),
        ("unreadable_periods", "i8"),
    ]
)


@dataclass
class ParseStats:
    """Counts of records by outcome. Every record that is read is either used or skipped."""

    counts: np.ndarray = field(default_factory=lambda: np.zeros(LOST + 1, np.int64))
    log_health: np.ndarray = field(default_factory=lambda: np.zeros(1, LOG_HEALTH))

    @staticmethod
    def total(all_stats: Iterable["ParseStats"]) -> "ParseStats":
        return ParseStats(sum((stats.counts for stats in all_stats), ParseStats().counts))

    @property
    def read(self) -> int:
        return int(self.counts[: len(OUTCOMES)].sum())

    @property
    def used(self) -> int:
        return int(self.counts[USED])

    @property
    def lost(self) -> int:
        return int(self.counts[LOST])

    @property
    def unparsed(self) -> int:
        """The number of records that may have been queries but could not be parsed."""
        return int(self.counts[[CUT_SHORT, MALFORMED, TOO_LONG, NO_TIME]].sum())

    @property
    def is_largely_unparsed(self) -> bool:
        """Whether unparsed records are more than a tenth of the used and unparsed together."""
        return 9 * self.unparsed > self.used

    @property
    def unreadable_periods(self) -> int:
        """The number of times that a log stopped giving queries while it still gave lines."""
        return int(self.log_health["unreadable_periods"][0])

    def skipped(self) -> dict[str, int]:
        """Return the number of skipped records for each reason."""
        return dict(zip(OUTCOMES[1:], self.counts[1 : len(OUTCOMES)].tolist(), strict=True))

    def __str__(self) -> str:
        reasons = [f"{n:,} {name.replace('_', ' ')}" for name, n in self.skipped().items() if n]
        detail = f" ({', '.join(reasons)})" if reasons else ""
        skipped = self.read - self.used
        return f"{self.read:,} records read, {self.used:,} used, {skipped:,} skipped{detail}"
