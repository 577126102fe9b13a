"""Routes current traffic and backlogs to separate windowers, each with its own clock."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.times import SECOND, WINDOW_SECONDS
from dnsguard.features.windows import ChargedBatch, Windower, WindowResults
from dnsguard.jit.hashmap import HashMap


class BacklogAwareWindower:
    def __init__(self, key_slots: int) -> None:
        self._current, self._late = Windower(key_slots), Windower(key_slots, is_late=True)
        self._late_added_at = 0  # Current traffic's time when a backlog last added queries.

    @property
    def now(self) -> int:
        return self._current.now

    @property
    def late_queries(self) -> int:
        """Return how many queries were out of order, and so were counted in a later window."""
        return self._current.late_queries

    def checkpoint(self) -> Checkpoint:
        return self._current.checkpoint() | self._late.checkpoint()

    def resume(self, checkpoint: Checkpoint) -> None:
        self._current.resume(checkpoint)
        self._late.resume(checkpoint)

    def rewind(self) -> None:
        """Reset the clock, so that the next query may have any time. Close the windows first."""
        self._current.rewind()
        self._late_added_at = 0

    def set_baselines(self, baselines: HashMap) -> None:
        self._current.set_baselines(baselines)
        self._late.set_baselines(baselines)

    def add(self, charged: ChargedBatch) -> Iterator[WindowResults]:
        batch = charged.batch
        if (is_late := batch.is_late()).any():
            is_late &= batch.rows["time"] < self._current.window_start
            yield from self._add_late(charged, np.flatnonzero(is_late))
            charged = charged.at(np.flatnonzero(~is_late))
            charged = charged._replace(batch=replace(charged.batch, watermark=batch.watermark))
        elif self._late.now and self.now > self._late_added_at + WINDOW_SECONDS * SECOND:
            yield from self._close_late()  # The backlog has ended.
        yield from self._current.add(charged)

    def close(self) -> Iterator[WindowResults]:
        yield from self._close_late()
        yield from self._current.close()

    def _add_late(self, charged: ChargedBatch, rows: np.ndarray) -> Iterator[WindowResults]:
        if len(rows):
            times = charged.batch.rows["time"][rows]
            if times.min() < self._late.window_start:  # Another source's backlog has begun.
                yield from self._close_late()
            yield from self._late.add(charged.at(rows[np.argsort(times, kind="stable")]))
            self._late_added_at = self.now

    def _close_late(self) -> Iterator[WindowResults]:
        yield from self._late.close()
        self._late.rewind()
