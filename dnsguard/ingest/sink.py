"""Where every parser puts its rows, and the count of what it used and skipped."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dnsguard.kernels import Bytes, Ints, helper
from dnsguard.records import QUERY, Batch, Queries

# What became of a record.
OUTCOMES = (
    "used",
    "response",
    "other_traffic",
    "dns_over_tcp",
    "later_fragment",
    "cut_short",
    "malformed",
    "not_a_query",
    "unknown_link_type",
    "no_time",
    "no_name",
)
(
    USED,
    RESPONSE,
    OTHER_TRAFFIC,
    DNS_OVER_TCP,
    LATER_FRAGMENT,
    CUT_SHORT,
    MALFORMED,
    NOT_A_QUERY,
    UNKNOWN_LINK_TYPE,
    NO_TIME,
    NO_NAME,
) = range(len(OUTCOMES))

BATCH_ROWS = 2**15
_BATCH_TEXT = 2**21
_LARGEST_ROW_TEXT = 2**16 + 16  # A whole UDP payload, and the envelope's fixed part.
ROWS, TEXT = range(2)


@dataclass
class Tally:
    """Records by outcome, so that read = used + skipped."""

    counts: np.ndarray = field(default_factory=lambda: np.zeros(len(OUTCOMES), np.int64))

    @property
    def read(self) -> int:
        return int(self.counts.sum())

    @property
    def used(self) -> int:
        return int(self.counts[USED])

    def skipped(self) -> dict[str, int]:
        return dict(zip(OUTCOMES[1:], self.counts[1:].tolist(), strict=True))

    def __str__(self) -> str:
        reasons = [f"{n:,} {name.replace('_', ' ')}" for name, n in self.skipped().items() if n]
        detail = f" ({', '.join(reasons)})" if reasons else ""
        skipped = self.read - self.used
        return f"{self.read:,} records read, {self.used:,} used, {skipped:,} skipped{detail}"


class Sink(NamedTuple):
    rows: Queries
    text: Bytes
    filled: Ints  # By ROWS and TEXT.
    counts: Ints
    dns_ports: Bytes  # 1 at each port that DNS servers listen on.

    @staticmethod
    def empty(tally: Tally, dns_ports: np.ndarray) -> "Sink":
        rows, text = np.empty(BATCH_ROWS, QUERY), np.empty(_BATCH_TEXT, np.uint8)
        return Sink(rows, text, np.zeros(2, np.int64), tally.counts, dns_ports)

    def batch(self, until: int = 0) -> Batch:
        return Batch(self.rows[: self.filled[ROWS]], self.text[: self.filled[TEXT]], until)


def port_table(ports: Iterable[int]) -> np.ndarray:
    table = np.zeros(2**16, np.uint8)
    table[list(ports)] = 1
    return table


@helper
def has_room(sink: Sink) -> bool:
    free_text = len(sink.text) - sink.filled[TEXT]
    return bool(sink.filled[ROWS] < len(sink.rows) and free_text >= _LARGEST_ROW_TEXT)


@helper
def blank_row(sink: Sink, time: int) -> np.void:
    """The next row, which counts only once it is passed to `keep_row`."""
    row = sink.rows[sink.filled[ROWS]]
    row["time"], row["start"] = time, sink.filled[TEXT]
    row["envelope_length"] = row["unread_bytes"] = 0
    row["port"] = row["type"] = row["name_length"] = row["cookie_bytes"] = 0
    return row


@helper
def keep_row(sink: Sink, row: np.void, content: int) -> None:
    row["content"] = content
    sink.filled[ROWS] += 1
    sink.filled[TEXT] += row["envelope_length"] + row["name_length"]
