"""What the readers of all formats have in common."""

from collections.abc import Iterator

import numpy as np

from dnsguard.core.batch import Batch
from dnsguard.core.times import SECOND
from dnsguard.ingest.sink import ROWS, Sink
from dnsguard.ingest.stats import ParseStats
from dnsguard.ingest.stream import CorruptInputError, Stream
from dnsguard.jit import inline

LOG_LATENESS = 5 * SECOND  # A resolver's threads write side by side, and some after the reply.
LOOK_AHEAD = 2**20  # So many bytes are searched for a better kind of record before any is used.

# What a record shows of a look-up, best first. An input's best kind stands for its queries.
CLIENT_QUERY, CLIENT_RESPONSE, UPSTREAM_QUERY, UPSTREAM_RESPONSE, NO_KIND = range(5)
_UPSTREAM = "Only the resolver's own {} are logged, so every query seems to come from it."
_STAND_IN_NOTES = {
    CLIENT_RESPONSE: "Only responses are logged, so unanswered queries are missed.",
    UPSTREAM_QUERY: _UPSTREAM.format("queries"),
    UPSTREAM_RESPONSE: _UPSTREAM.format("responses"),
}


@inline
def is_best_record_kind(best: np.ndarray, kind: int) -> bool:
    """Note a record's kind in best[0], and say whether the input has shown none better."""
    best[0] = min(best[0], kind)
    return bool(best[0] == kind)


def fallback_notes(best: np.ndarray) -> list[str]:
    return [note for kind, note in _STAND_IN_NOTES.items() if kind == best[0]]


class UnsupportedLogError(CorruptInputError):
    """No DNS log that can be read. The message goes on from the input's name."""


class FormatReader:
    lateness = 0  # How far a row may trail the newest before it.
    is_recognised = True  # Any text may be a log, until its lines show otherwise.

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def scan(self, sink: Sink) -> int:
        """Read what is at hand, and return how many bytes that took: 0 if it needs more."""
        raise NotImplementedError

    def flush(self, sink: Sink) -> None:
        """At the end of the input, give up as much of what is held as the sink takes."""

    def notes(self) -> list[str]:
        """What the operator should know of this input so far."""
        return []

    def header(self) -> bytes:
        """The lines that the log's next file needs, should it come without a header."""
        return b""

    def batches(
        self, stats: ParseStats, ports: np.ndarray, limit: float = np.inf
    ) -> Iterator[Batch]:
        """Read to the end, or until `limit` bytes are taken. No batch is empty."""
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
                    yield from self.leftovers(stats, ports)
                    return

    def leftovers(self, stats: ParseStats, ports: np.ndarray) -> Iterator[Batch]:
        while True:
            self.flush(sink := Sink.empty(stats, ports))
            if not sink.filled[ROWS]:
                return
            yield sink.batch()


def scratch_sink(sink: Sink) -> Sink:
    """For a look ahead, whose rows and counts are thrown away."""
    return Sink.empty(ParseStats(), sink.dns_ports)
