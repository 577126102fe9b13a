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
from dnsguard.ingest.hints import WENT_BLIND, hint
from dnsguard.ingest.live.source import LiveSource
from dnsguard.ingest.order.backlog import SourceClock
from dnsguard.ingest.order.dedup import Copies
from dnsguard.ingest.order.merge import Held
from dnsguard.ingest.order.time_outliers import LEAP
from dnsguard.ingest.stats import LOST, Tally

log = logging.getLogger(__name__)

MAX_DELAY_SECONDS = 15  # No row waits longer for a source that is behind.
_BEHIND = 5 * SECOND
_PAUSE_SECONDS = 0.05  # Larger batches cost less than waking for each packet.
_JUDGED_RECORDS, _RECORDS_WITHOUT_QUERY = 100, 1000


class _Watch:
    """Tells the operator when a source gives no queries, or starts to give broken records."""

    def __init__(self, source: LiveSource) -> None:
        self._source, self._said = source, set[str]()
        self._judged, self._was_broken, self._blind_spells = Tally(), False, 0

    def look(self) -> None:
        source = self._source
        notes, recent = source.notes(), Tally(source.tally.counts - self._judged.counts)
        if source.tally.read >= _RECORDS_WITHOUT_QUERY and not source.tally.used:
            notes.append(f"It has given no query. {hint(source.tally)}")
            if source.is_log and recent.read >= _JUDGED_RECORDS:
                source.tally.counts[LOST] += 1  # How many is unknown, but the bound is degraded.
        if source.tally.blind_spells > self._blind_spells:
            self._blind_spells = source.tally.blind_spells
            log.warning("%s: %s", source.name, WENT_BLIND)
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                log.warning("%s: %s", source.name, note)
        if recent.read >= _JUDGED_RECORDS:
            if recent.is_much_broken and not self._was_broken:
                log.warning("Much of %s has recently been unreadable: %s.", source.name, recent)
            self._judged, self._was_broken = Tally.total([source.tally]), recent.is_much_broken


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
        self._held, self._copies = Held(), Copies(is_on=not keeps_copies)
        self._copies.resume(checkpoint := checkpoint or {})
        self._source_clocks = [SourceClock(checkpoint.get(_clock_key(s))) for s in sources]
        # The time that detection has reached. Rows from well before it are a backlog.
        self._current = int(checkpoint["clock"]["now"][0]) if "clock" in checkpoint else 0
        self._rewind(time.time_ns())
        self._clock = time.time_ns()
        self._arrivals: deque[tuple[float, int]] = deque()  # When rows came, and their last time.
        self._read_at = [-np.inf] * len(sources)
        self._is_stopping = self._wants_positions = self.has_ended = False

    @property
    def tally(self) -> Tally:
        return self._copies.recount(Tally.total(source.tally for source in self._sources))

    def names(self) -> str:
        return ", ".join(source.name for source in self._sources)

    def which_are_up(self) -> dict[str, bool]:
        return {source.name: source.is_up for source in self._sources}

    def stop(self) -> None:
        """End the batches once all that has arrived is read. A signal handler may call it."""
        self._is_stopping = True

    def ask_for_positions(self) -> None:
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
        return found | self._copies.arrays() if has_many else found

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
            can_wait = slowest < source.until < lagging  # Of two old logs, the later one.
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
        return min(source.until for source in self._sources)

    def _hold(self, index: int, batches: Iterator[Batch]) -> Iterator[Batch]:
        for batch in filter(len, batches):
            if 0 < batch.replayed_from < self._current - LEAP:  # Detection goes back with it.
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
        return self._copies.sift(batch)


def _clock_key(source: LiveSource) -> str:
    return f"newest-{hashlib.sha256(os.fsencode(source.name)).hexdigest()[:16]}"
