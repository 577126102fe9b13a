"""Where every parser puts its rows, and the count of what it used and skipped."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.kernels import Bytes, Ints, helper
from dnsguard.records import GARBAGE, MAX_NAME, QUERY, Batch, Queries, text_size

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
    COUNTED_APART,  # No outcome: what the record holds is counted by itself, now or later.
    LOST,  # No outcome either: records that never arrived, or pieces that found no room.
) = range(len(OUTCOMES) + 2)

BATCH_ROWS = 2**15
MAX_EXTRA_QUESTIONS = 256  # In one record, after each message's first.
_BATCH_TEXT = 2**21
# The most that one record can add: a TCP segment of tiny messages, and all that it completes.
_RECORD_ROWS, _RECORD_TEXT = 2**13, 2**18
ROWS, TEXT, SPARE_QUESTIONS = range(3)

# What `blindness` remembers of a log.
_LOG_HEALTH = np.dtype(
    [
        ("run", "i8"),  # Records since the last query.
        ("longest_run", "i8"),
        ("skipped", "i8"),  # Records that gave no query while the log could be read.
        ("broken_score", "i8"),
        ("is_blind", "i8"),
        ("blind_spells", "i8"),
    ]
)


@dataclass
class Tally:
    """Records by outcome, so that read = used + skipped."""

    counts: np.ndarray = field(default_factory=lambda: np.zeros(LOST + 1, np.int64))
    log_health: np.ndarray = field(default_factory=lambda: np.zeros(1, _LOG_HEALTH))

    @staticmethod
    def total(tallies: Iterable["Tally"]) -> "Tally":
        return Tally(sum((tally.counts for tally in tallies), Tally().counts))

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
    def is_much_broken(self) -> bool:
        """Whether more than a tenth of what should have been queries could not be read."""
        return 9 * self.unparsed > self.used

    @property
    def blind_spells(self) -> int:
        """How often a log's queries have stopped while its lines went on."""
        return int(self.log_health["blind_spells"][0])

    def skipped(self) -> dict[str, int]:
        return dict(zip(OUTCOMES[1:], self.counts[1 : len(OUTCOMES)].tolist(), strict=True))

    def __str__(self) -> str:
        reasons = [f"{n:,} {name.replace('_', ' ')}" for name, n in self.skipped().items() if n]
        detail = f" ({', '.join(reasons)})" if reasons else ""
        skipped = self.read - self.used
        return f"{self.read:,} records read, {self.used:,} used, {skipped:,} skipped{detail}"


class Sink(NamedTuple):
    rows: Queries
    text: Bytes
    filled: Ints  # By ROWS, TEXT and SPARE_QUESTIONS.
    counts: Ints
    dns_ports: Bytes  # 1 at each port that DNS servers listen on.
    log_health: Annotated[np.ndarray, _LOG_HEALTH]

    @staticmethod
    def empty(tally: Tally, dns_ports: np.ndarray) -> "Sink":
        rows = np.empty(BATCH_ROWS + _RECORD_ROWS, QUERY)
        text = np.empty(_BATCH_TEXT + _RECORD_TEXT, np.uint8)
        return Sink(rows, text, np.zeros(3, np.int64), tally.counts, dns_ports, tally.log_health)

    def batch(self) -> Batch:
        return Batch(self.rows[: self.filled[ROWS]], self.text[: self.filled[TEXT]])

    def take(self) -> Batch:
        """A copy of the rows, which leaves this sink empty. Live batches are many and small."""
        batch = self.batch()
        self.filled[:] = 0
        return Batch(batch.rows.view(np.uint8).copy().view(QUERY), batch.text.copy())


def port_table(ports: Iterable[int]) -> np.ndarray:
    table = np.zeros(2**16, np.uint8)
    table[list(ports)] = 1
    return table


@helper
def admits_record(sink: Sink) -> bool:
    """Make ready for one more record, and say whether there is room for all that it may hold."""
    sink.filled[SPARE_QUESTIONS] = MAX_EXTRA_QUESTIONS
    return bool(sink.filled[ROWS] < BATCH_ROWS and sink.filled[TEXT] < _BATCH_TEXT)


@helper
def blank_row(sink: Sink, time: int) -> np.void:
    """The next row, which counts only once it is passed to `keep_row`. Its addresses are stale."""
    row = sink.rows[sink.filled[ROWS]]
    row["time"], row["start"] = time, sink.filled[TEXT]
    row["envelope_length"] = row["unread_bytes"] = 0
    row["port"] = row["type"] = row["id"] = row["rcode"] = row["answer_bytes"] = 0
    row["name_length"] = row["cookie_bytes"] = row["unknown_bytes"] = row["flags"] = 0
    row["sensor"] = 0
    return row


@helper
def copy_ends(source: np.void, target: np.void) -> None:
    target["client_head"], target["client_tail"] = source["client_head"], source["client_tail"]
    target["server_head"], target["server_tail"] = source["server_head"], source["server_tail"]
    target["port"] = source["port"]


@helper
def swap_ends(row: np.void) -> None:
    row["client_head"], row["server_head"] = row["server_head"], row["client_head"]
    row["client_tail"], row["server_tail"] = row["server_tail"], row["client_tail"]


@helper
def row_like(sink: Sink, kept: np.void) -> np.void:
    """The next row, for another question of the same message."""
    row = blank_row(sink, kept["time"])
    copy_ends(kept, row)
    row["id"], row["flags"] = kept["id"], kept["flags"]
    return row


@helper
def keep_row(sink: Sink, row: np.void, content: int) -> None:
    row["content"] = content
    sink.filled[ROWS] += 1
    sink.filled[TEXT] += text_size(row)


@helper
def keep_unread(sink: Sink, row: np.void, size: int, content: int, outcome: int) -> int:
    """Bytes that reach a DNS port can carry data even if they hold no question."""
    row["unread_bytes"] = size
    keep_row(sink, row, content)
    return outcome


@helper
def keep_nameless(sink: Sink, row: np.void, outcome: int) -> int:
    """Charge a query whose name cannot be read to its client, as if it were the longest name."""
    return keep_unread(sink, row, MAX_NAME, GARBAGE, outcome)
