"""Any number of live sources as one stream of batches in order of time."""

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

MAX_DELAY_SECONDS = 15  # No row waits longer for a source that is behind.
_BEHIND = 5 * SECOND
_PAUSE_SECONDS = 0.05  # Larger batches cost less than waking for each packet.
_JUDGED_RECORDS, _RECORDS_WITHOUT_QUERY = 100, 1000


class _Watch:
    """Tells the operator when a source gives no queries, or starts to give broken records."""

    def __init__(self, source: LiveSource) -> None:
        self._source, self._said = source, set[str]()
        self._judged, self._was_broken, self._unreadable_periods = ParseStats(), False, 0

    def look(self) -> None:
        source = self._source
        notes, recent = source.notes(), ParseStats(source.stats.counts - self._judged.counts)
        if source.stats.read >= _RECORDS_WITHOUT_QUERY and not source.stats.used:
            notes.append(f"It has given no query. {hint(source.stats)}")
            if source.is_log and recent.read >= _JUDGED_RECORDS:
                source.stats.counts[LOST] += 1  # How many is unknown, but the bound is degraded.
        if source.stats.unreadable_periods > self._unreadable_periods:
            self._unreadable_periods = source.stats.unreadable_periods
            log.warning("%s: %s", source.name, BECAME_UNREADABLE)
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                log.warning("%s: %s", source.name, note)
        if recent.read >= _JUDGED_RECORDS:
            if recent.is_largely_unparsed and not self._was_broken:
                log.warning("Much of %s has recently been unreadable: %s.", source.name, recent)
            self._judged, self._was_broken = (
                ParseStats.total([source.stats]),
                recent.is_largely_unparsed,
            )


class Feed:
    """Iterate once. A batch comes about 20 times a second, even if empty, so that time moves on."""

    def __init__(
        self,
        sources: Sequence[LiveSource],
        checkpoint: Checkpoint | None = None,
        *,
        keeps_copies: bool = False,
    ) -> None:
        self._sources, self._watches = sources, list(map(_Watch, sources))
        self._held, self._deduplicator = ReorderBuffer(), Deduplicator(is_on=not keeps_copies)
        self._deduplicator.resume(checkpoint := checkpoint or {})
        self._source_clocks = [SourceClock(checkpoint.get(_clock_key(s))) for s in sources]
        # The time that detection has reached. Rows from well before it are a backlog.
        self._current = int(checkpoint["clock"]["now"][0]) if "clock" in checkpoint else 0
        self._rewind(time.time_ns())
        self._clock = time.time_ns()
        self._arrivals: deque[tuple[float, int]] = deque()  # When rows came, and their last time.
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
        return {source.name: source.is_up for source in self._sources}

    def stop(self) -> None:
        """End the batches once all that has arrived is read. A signal handler may call it."""
        self._is_stopping = True

    def request_positions(self) -> None:
        """A coming batch will carry them, as the last one always does."""
        self._wants_positions = True

    def acknowledge(self, positions: Checkpoint) -> None:
        for source in self._sources:
            source.acknowledge(positions)

    def positions(self) -> Checkpoint:
        """Only before the first batch: later, rows are in flight."""
        found = {key: array for source in self._sources for key, array in source.position().items()}
        for source, clock in zip(self._sources, self._source_clocks, strict=True):
            found[_clock_key(source)] = clock.newest.copy()
        has_many = any(source.has_many_sensors for source in self._sources)
        return found | self._deduplicator.checkpoint() if has_many else found

    def __iter__(self) -> Iterator[Batch]:
        fault = None
        try:
            while not self._is_stopping:
                yield from self._round()
        except (OSError, InputError) as error:  # The other sources' rows are still owed.
            fault = error
        for index, source in enumerate(self._sources):
            yield from self._hold(index, source.close())
        self.has_ended = True
        yield from self._release(NEVER)
        yield self._tick(0, self.positions())
        if fault:
            raise fault

    def _round(self) -> Iterator[Batch]:
        earlier, self._clock = self._clock, time.time_ns()
        if self._clock < earlier:  # It was set back, and what is held would wait for it.
            self._arrivals.clear()
            yield from self._release(NEVER)
            self._rewind(self._clock)
        slowest, lagging = self._until(), self._clock - _BEHIND
        overdue = time.monotonic() - MAX_DELAY_SECONDS
        for index, source in enumerate(self._sources):
            can_wait = slowest < source.watermark < lagging  # Of two old logs, the later one.
            if not can_wait or self._read_at[index] < overdue:
                self._read_at[index] = time.monotonic()
                yield from self._hold(index, source.read())
                self._watches[index].look()
        before = until = self._until()
        while self._arrivals and self._arrivals[0][0] < overdue:
            before = max(before, self._arrivals.popleft()[1] + 1)
        wants_positions, self._wants_positions = self._wants_positions, False
        yield from self._release(NEVER if wants_positions else before)
        yield self._tick(until, self.positions() if wants_positions else None)
        if until == slowest or until >= lagging:
            time.sleep(_PAUSE_SECONDS)

    def _rewind(self, time: int) -> None:
        self._current = min(self._current, time)
        for clock in self._source_clocks:
            clock.rewind(time)

    def _tick(self, until: int, positions: Checkpoint | None) -> Batch:
        self._current = max(self._current, until)
        return Batch(np.empty(0, QUERY), np.empty(0, np.uint8), until, positions)

    def _until(self) -> int:
        return min(source.watermark for source in self._sources)

    def _hold(self, index: int, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in filter(len, batches):
            if 0 < batch.replayed_from < self._current - TIME_JUMP:  # Detection goes back with it.
                self._rewind(batch.replayed_from)
            self._source_clocks[index].mark_backlog(batch, self._current)
            if len(self._sources) == 1 and self._sources[0].is_in_order:
                yield self._pass_on(batch)
            else:
                self._held.add(index, batch, batch.rows["time"].copy())
                self._arrivals.append((time.monotonic(), int(batch.rows["time"].max())))

    def _release(self, before: int) -> Iterator[Batch]:
        return map(self._pass_on, self._held.release(before))

    def _pass_on(self, batch: Batch) -> Batch:
        self._current = max(self._current, int(batch.rows["time"].max()))
        return self._deduplicator.deduplicate(batch)


def _clock_key(source: LiveSource) -> str:
    return f"newest-{hashlib.sha256(os.fsencode(source.name)).hexdigest()[:16]}"
