"""Merges any number of live sources into one stream of batches in time order."""

import hashlib
import logging
import os
import time
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from dnsguard.core.batch import QUERY, Batch
from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.times import NEVER, SECOND
from dnsguard.errors import InputError
from dnsguard.ingest.hints import BECAME_UNREADABLE, hint
from dnsguard.ingest.live.source import LiveSource
from dnsguard.ingest.order.backlog import SourceClock
from dnsguard.ingest.order.dedup import Deduplicator
from dnsguard.ingest.order.merge import ReorderBuffer
from dnsguard.ingest.order.time_outliers import TIME_JUMP
from dnsguard.ingest.stats import LOST, ParseStats

log = logging.getLogger(__name__)

MAX_DELAY_SECONDS = 15  # The longest that a row waits for a source that is behind.
_BEHIND = 5 * SECOND  # A source whose watermark is older than this is catching up.
_PAUSE_SECONDS = 0.05  # Larger batches cost less than waking for each packet.
# The fewest records from which to judge a source's error rate, and the number of records after
# which a source without any query gets a warning.
_MIN_SAMPLE_RECORDS, _RECORDS_WITHOUT_QUERY = 100, 1000


class _SourceMonitor:
    """Warns the operator when a source yields no queries, or starts to yield unparsable records."""

    def __init__(self, source: LiveSource) -> None:
        self._source, self._logged = source, set[str]()
        self._last_stats, self._was_broken, self._unreadable_periods = ParseStats(), False, 0

    def check(self) -> None:
        """Log any new warnings about the source, and count a log without queries as a loss."""
        source = self._source
        notes, recent = source.notes(), ParseStats(source.stats.counts - self._last_stats.counts)
        if source.stats.read >= _RECORDS_WITHOUT_QUERY and not source.stats.used:
            notes.append(f"It has given no query. {hint(source.stats)}")
            if source.is_log and recent.read >= _MIN_SAMPLE_RECORDS:
                # The number of lost queries is unknown, but any loss marks the bound as degraded.
                source.stats.counts[LOST] += 1
        if source.stats.unreadable_periods > self._unreadable_periods:
            self._unreadable_periods = source.stats.unreadable_periods
            log.warning("%s: %s", source.name, BECAME_UNREADABLE)
        for note in notes:
            if note not in self._logged:
                self._logged.add(note)
                log.warning("%s: %s", source.name, note)
        if recent.read >= _MIN_SAMPLE_RECORDS:
            if recent.is_largely_unparsed and not self._was_broken:
                log.warning("Much of %s has recently been unreadable: %s.", source.name, recent)
            self._last_stats, self._was_broken = (
                ParseStats.total([source.stats]),
                recent.is_largely_unparsed,
            )


class Feed:
    """The merged batches of all live sources, deduplicated unless `keeps_duplicates` is set.

    A feed can be iterated only once. It yields a batch about 20 times a second, even an empty one,
    so that the detector's time advances.
    """

    def __init__(
        self,
        sources: Sequence[LiveSource],
        checkpoint: Checkpoint | None = None,
        *,
        keeps_duplicates: bool = False,
    ) -> None:
        self._sources, self._monitors = sources, list(map(_SourceMonitor, sources))
        self._reorder_buffer, self._deduplicator = (
            ReorderBuffer(),
            Deduplicator(is_on=not keeps_duplicates),
        )
        self._deduplicator.resume(checkpoint := checkpoint or {})
        self._source_clocks = [SourceClock(checkpoint.get(_clock_key(s))) for s in sources]
        # The time that detection has reached. Rows from well before it are a backlog.
        self._current = int(checkpoint["clock"]["now"][0]) if "clock" in checkpoint else 0
        self._rewind(time.time_ns())
        self._wall_clock = time.time_ns()
        # For each buffered batch: its monotonic arrival time and its newest timestamp.
        self._arrivals: deque[tuple[float, int]] = deque()
        self._read_at = [-np.inf] * len(sources)
        self._is_stopping = self._wants_positions = self.has_ended = False

    @property
    def stats(self) -> ParseStats:
        return self._deduplicator.adjusted_stats(
            ParseStats.total(source.stats for source in self._sources)
        )

    def source_names(self) -> str:
        return ", ".join(source.name for source in self._sources)

    def source_status(self) -> dict[str, bool]:
        """Return whether each source is up, by name."""
        return {source.name: source.is_up for source in self._sources}

    def stop(self) -> None:
        """End the iteration once all that has arrived is read. Safe in a signal handler."""
        self._is_stopping = True

    def request_positions(self) -> None:
        """Ask for the sources' positions in an upcoming batch. The final batch always has them."""
        self._wants_positions = True

    def acknowledge(self, positions: Checkpoint) -> None:
        """Tell every source that a checkpoint with these positions has been saved."""
        for source in self._sources:
            source.acknowledge(positions)

    def positions(self) -> Checkpoint:
        """Return the checkpoint from which the sources would resume.

        Call this only before the first batch. Later, rows may be buffered, so use
        `request_positions`.
        """
        found = {key: array for source in self._sources for key, array in source.position().items()}
        for source, clock in zip(self._sources, self._source_clocks, strict=True):
            found[_clock_key(source)] = clock.newest.copy()
        has_many = any(source.has_many_sensors for source in self._sources)
        return found | self._deduplicator.checkpoint() if has_many else found

    def __iter__(self) -> Iterator[Batch]:
        fault = None
        try:
            while not self._is_stopping:
                yield from self._poll()
        except (OSError, InputError) as error:  # Deliver the other sources' rows before raising.
            fault = error
        for index, source in enumerate(self._sources):
            yield from self._buffer(index, source.close())
        self.has_ended = True
        yield from self._release(NEVER)
        yield self._heartbeat(0, self.positions())
        if fault:
            raise fault

    def _poll(self) -> Iterator[Batch]:
        """Poll the sources once; yield the rows that are ready, and then a heartbeat batch."""
        earlier, self._wall_clock = self._wall_clock, time.time_ns()
        # The system clock was set back. Release the buffered rows, which would otherwise wait for
        # the clock to catch up.
        if self._wall_clock < earlier:
            self._arrivals.clear()
            yield from self._release(NEVER)
            self._rewind(self._wall_clock)
        slowest, lagging = self._watermark(), self._wall_clock - _BEHIND
        overdue = time.monotonic() - MAX_DELAY_SECONDS
        for index, source in enumerate(self._sources):
            # When several sources are catching up, read the one that is furthest behind first.
            can_wait = slowest < source.watermark < lagging
            if not can_wait or self._read_at[index] < overdue:
                self._read_at[index] = time.monotonic()
                yield from self._buffer(index, source.read())
                self._monitors[index].check()
        before = watermark = self._watermark()
        while self._arrivals and self._arrivals[0][0] < overdue:
            before = max(before, self._arrivals.popleft()[1] + 1)
        wants_positions, self._wants_positions = self._wants_positions, False
        yield from self._release(NEVER if wants_positions else before)
        yield self._heartbeat(watermark, self.positions() if wants_positions else None)
        if watermark == slowest or watermark >= lagging:
            time.sleep(_PAUSE_SECONDS)

    def _rewind(self, time: int) -> None:
        """Move the feed's time and every source's clock back to `time`, if they are later."""
        self._current = min(self._current, time)
        for clock in self._source_clocks:
            clock.rewind(time)

    def _heartbeat(self, watermark: int, positions: Checkpoint | None) -> Batch:
        """Return an empty batch that carries the watermark and any positions."""
        self._current = max(self._current, watermark)
        return Batch(np.empty(0, QUERY), np.empty(0, np.uint8), watermark, positions)

    def _watermark(self) -> int:
        """Return the earliest watermark of all the sources."""
        return min(source.watermark for source in self._sources)

    def _buffer(self, index: int, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Flag a source's backlog rows, and buffer its batches for merging.

        If the only source is already in time order, yield its batches at once instead.
        """
        for batch in filter(len, batches):
            # The batch replays older traffic, and the detector's time goes back to its start.
            if 0 < batch.replayed_from < self._current - TIME_JUMP:
                self._rewind(batch.replayed_from)
            self._source_clocks[index].mark_backlog(batch, self._current)
            if len(self._sources) == 1 and self._sources[0].is_in_order:
                yield self._emit(batch)
            else:
                self._reorder_buffer.add(index, batch, batch.rows["time"].copy())
                self._arrivals.append((time.monotonic(), int(batch.rows["time"].max())))

    def _release(self, before: int) -> Iterator[Batch]:
        """Return the buffered rows that are earlier than `before`, in order and deduplicated."""
        return map(self._emit, self._reorder_buffer.release(before))

    def _emit(self, batch: Batch) -> Batch:
        """Advance the feed's time to the batch's newest row, and return the batch deduplicated."""
        self._current = max(self._current, int(batch.rows["time"].max()))
        return self._deduplicator.deduplicate(batch)


def _clock_key(source: LiveSource) -> str:
    """Return the checkpoint key under which a source's newest timestamps are saved."""
    return f"newest-{hashlib.sha256(os.fsencode(source.name)).hexdigest()[:16]}"
