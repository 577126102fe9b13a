"""The base class and the helpers that the readers of all input formats share."""

from collections.abc import Iterator

import numpy as np

from dnsguard.core.batch import Batch
from dnsguard.core.times import SECOND
from dnsguard.ingest.sink import ROWS, Sink
from dnsguard.ingest.stats import ParseStats
from dnsguard.ingest.stream import CorruptInputError, Stream
from dnsguard.jit import inline

# How far out of order a resolver's log may be. Its threads write concurrently, and some resolvers
# log a query only after the reply.
LOG_LATENESS = 5 * SECOND
# This many bytes are searched for the best kind of record before any record is used.
LOOK_AHEAD = 2**20

# The kinds of record that can show a DNS lookup, best first. Only the best kind that an input
# contains is counted as the input's queries.
CLIENT_QUERY, CLIENT_RESPONSE, UPSTREAM_QUERY, UPSTREAM_RESPONSE, NO_KIND = range(5)
_UPSTREAM = "Only the resolver's own {} are logged, so every query seems to come from it."
_FALLBACK_NOTES = {
    CLIENT_RESPONSE: "Only responses are logged, so unanswered queries are missed.",
    UPSTREAM_QUERY: _UPSTREAM.format("queries"),
    UPSTREAM_RESPONSE: _UPSTREAM.format("responses"),
}


@inline
def is_best_record_kind(best: np.ndarray, kind: int) -> bool:
    """Keep the best kind of record seen so far in best[0], and return whether `kind` is it."""
    best[0] = min(best[0], kind)
    return bool(best[0] == kind)


def fallback_notes(best: np.ndarray) -> list[str]:
    """Return a warning for the operator if the input's best records are not client queries."""
    return [note for kind, note in _FALLBACK_NOTES.items() if kind == best[0]]


class UnsupportedLogError(CorruptInputError):
    """The input is not a supported DNS log. The message is worded to follow the input's name."""


class FormatReader:
    """The base class of the readers, each of which parses a stream in one format into rows."""

    lateness = 0  # How many nanoseconds a row may be older than the newest row before it.
    is_recognised = True  # Readers of headerless logs keep this False until a line is recognised.

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def scan(self, sink: Sink) -> int:
        """Parse buffered input into the sink, and return the bytes used: 0 if more are needed."""
        raise NotImplementedError

    def flush(self, sink: Sink) -> None:
        """At the end of the input, move as much still-buffered data into the sink as fits."""

    def notes(self) -> list[str]:
        """Return remarks for the operator about the input so far, such as what it omits."""
        return []

    def header(self) -> bytes:
        """Return the header lines to assume if the log's next file has no header."""
        return b""

    def batches(
        self, stats: ParseStats, ports: np.ndarray, limit: float = np.inf
    ) -> Iterator[Batch]:
        """Yield non-empty batches until the input ends or `limit` bytes have been consumed."""
        stream, sink = self.stream, Sink.empty(stats, ports)
        while stream.consumed < limit:
            taken = self.scan(sink)
            stream.consume(taken)
            if sink.filled[ROWS]:
                yield sink.batch()
                sink = Sink.empty(stats, ports)
            elif not taken:
                was_last = stream.is_last
                if not stream.refill() and was_last:
                    yield from self.flush_batches(stats, ports)
                    return

    def flush_batches(self, stats: ParseStats, ports: np.ndarray) -> Iterator[Batch]:
        """Yield batches of the data that the reader still buffers, such as partial messages."""
        while True:
            self.flush(sink := Sink.empty(stats, ports))
            if not sink.filled[ROWS]:
                return
            yield sink.batch()


def scratch_sink(sink: Sink) -> Sink:
    """Return a throwaway sink, for looking ahead without keeping any rows or counts."""
    return Sink.empty(ParseStats(), sink.dns_ports)
