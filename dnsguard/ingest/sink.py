"""The output buffer to which every parser appends its query rows."""

from collections.abc import Iterable
from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.core.batch import GARBAGE, QUERY, Batch, Queries, text_size
from dnsguard.core.names import MAX_NAME
from dnsguard.ingest.stats import LOG_HEALTH, ParseStats
from dnsguard.jit import Bytes, Ints, inline

BATCH_ROWS = 2**15
MAX_EXTRA_QUESTIONS = 256  # The limit per record on questions after a message's first.
_BATCH_TEXT = 2**21
# Spare room for the most that one record can add. The worst case is a TCP segment full of tiny
# messages, plus the buffered data that the segment completes.
_RECORD_ROWS, _RECORD_TEXT = 2**13, 2**18
# Indexes of `Sink.filled`: rows used, text bytes used, and extra questions still allowed.
ROWS, TEXT, SPARE_QUESTIONS = range(3)


class Sink(NamedTuple):
    """A batch that is being filled, with the counters and the port table that parsers need."""

    rows: Queries
    text: Bytes
    filled: Ints  # Indexed by ROWS, TEXT and SPARE_QUESTIONS.
    counts: Ints  # Records by outcome, shared with a `ParseStats`.
    dns_ports: Bytes  # 1 at each port that DNS servers listen on.
    log_health: Annotated[np.ndarray, LOG_HEALTH]

    @staticmethod
    def empty(stats: ParseStats, dns_ports: np.ndarray) -> "Sink":
        rows = np.empty(BATCH_ROWS + _RECORD_ROWS, QUERY)
        text = np.empty(_BATCH_TEXT + _RECORD_TEXT, np.uint8)
        return Sink(rows, text, np.zeros(3, np.int64), stats.counts, dns_ports, stats.log_health)

    def batch(self) -> Batch:
        """Return the rows kept so far, as a view of the sink's buffers."""
        return Batch(self.rows[: self.filled[ROWS]], self.text[: self.filled[TEXT]])

    def take(self) -> Batch:
        """Return a copy of the rows and empty the sink, so that small live batches can reuse it."""
        batch = self.batch()
        self.filled[:] = 0
        return Batch(batch.rows.view(np.uint8).copy().view(QUERY), batch.text.copy())


def port_table(ports: Iterable[int]) -> np.ndarray:
    """Return an array indexed by port number, with 1 at each of the given ports."""
    table = np.zeros(2**16, np.uint8)
    table[list(ports)] = 1
    return table


@inline
def begin_record(sink: Sink) -> bool:
    """Return whether the largest possible record fits, and reset the limit on extra questions."""
    sink.filled[SPARE_QUESTIONS] = MAX_EXTRA_QUESTIONS
    return bool(sink.filled[ROWS] < BATCH_ROWS and sink.filled[TEXT] < _BATCH_TEXT)


@inline
def blank_row(sink: Sink, time: int) -> np.void:
    """Return the next free row, cleared except for its addresses, which the caller must set.

    The row becomes part of the batch only when it is passed to `keep_row`.
    """
    row = sink.rows[sink.filled[ROWS]]
    row["time"], row["start"] = time, sink.filled[TEXT]
    row["non_question_length"] = row["unread_bytes"] = 0
    row["port"] = row["type"] = row["id"] = row["rcode"] = row["answer_bytes"] = 0
    row["name_length"] = row["cookie_bytes"] = row["unknown_bytes"] = row["flags"] = 0
    row["sensor"] = 0
    return row


@inline
def copy_endpoints(source: np.void, target: np.void) -> None:
    target["client_hi"], target["client_lo"] = source["client_hi"], source["client_lo"]
    target["server_hi"], target["server_lo"] = source["server_hi"], source["server_lo"]
    target["port"] = source["port"]


@inline
def swap_endpoints(row: np.void) -> None:
    """Swap the row's client and server addresses. The port is left unchanged."""
    row["client_hi"], row["server_hi"] = row["server_hi"], row["client_hi"]
    row["client_lo"], row["server_lo"] = row["server_lo"], row["client_lo"]


@inline
def row_for_next_question(sink: Sink, kept: np.void) -> np.void:
    """Return the next free row, set up for another question of the message in row `kept`."""
    row = blank_row(sink, kept["time"])
    copy_endpoints(kept, row)
    row["id"], row["flags"] = kept["id"], kept["flags"]
    return row


@inline
def keep_row(sink: Sink, row: np.void, content: int) -> None:
    """Add the row from `blank_row` to the batch, marked as `content` (such as QUESTION)."""
    row["content"] = content
    sink.filled[ROWS] += 1
    sink.filled[TEXT] += text_size(row)


@inline
def keep_unread(sink: Sink, row: np.void, size: int, content: int, outcome: int) -> int:
    """Keep a row for `size` bytes that gave no question, and return `outcome` unchanged.

    Bytes that reach a DNS port can carry data even if they hold no question.
    """
    row["unread_bytes"] = size
    keep_row(sink, row, content)
    return outcome


@inline
def keep_nameless(sink: Sink, row: np.void, outcome: int) -> int:
    """Keep a query with an unreadable name, and return `outcome` unchanged.

    The query's client is charged for a name of the maximum length.
    """
    return keep_unread(sink, row, MAX_NAME, GARBAGE, outcome)
