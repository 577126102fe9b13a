"""Counts of the records that the parsers used and skipped, by reason."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

# What became of a record: a packet, a line or a frame, or each question of one that has several.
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
    COUNTED_SEPARATELY,  # No outcome: what the record holds is counted by itself, now or later.
    LOST,  # No outcome either: records that never arrived, or pieces that found no room.
) = range(len(OUTCOMES) + 2)

# What `blindness` remembers of a log.
LOG_HEALTH = np.dtype(
    [
        ("run", "i8"),  # Records since the last query.
        ("longest_run", "i8"),
        ("skipped", "i8"),  # Records that gave no query while the log could be read.
        ("broken_score", "i8"),
        ("is_unreadable", "i8"),
        ("unreadable_periods", "i8"),
    ]
)


@dataclass
class ParseStats:
    """Records by outcome, so that read = used + skipped."""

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
        """Records that should have been queries."""
        return int(self.counts[[CUT_SHORT, MALFORMED, TOO_LONG, NO_TIME]].sum())

    @property
    def is_largely_unparsed(self) -> bool:
        """Whether more than a tenth of what should have been queries could not be read."""
        return 9 * self.unparsed > self.used

    @property
    def unreadable_periods(self) -> int:
        """How often a log's queries have stopped while its lines went on."""
        return int(self.log_health["unreadable_periods"][0])

    def skipped(self) -> dict[str, int]:
        return dict(zip(OUTCOMES[1:], self.counts[1 : len(OUTCOMES)].tolist(), strict=True))

    def __str__(self) -> str:
        reasons = [f"{n:,} {name.replace('_', ' ')}" for name, n in self.skipped().items() if n]
        detail = f" ({', '.join(reasons)})" if reasons else ""
        skipped = self.read - self.used
        return f"{self.read:,} records read, {self.used:,} used, {skipped:,} skipped{detail}"
