"""Delivers stored events to the outputs.

Each output has its own thread, so a slow output delays neither capture nor another output.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from dnsguard.config import Outputs
from dnsguard.outputs.destinations import Destination, RejectedError, destinations
from dnsguard.store.outbox import Outbox

log = logging.getLogger(__name__)

# A worker's queue is filled up to these lengths, with stored and with unstored events.
_MAX_QUEUED, _MAX_UNSTORED = 256, 2048
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 10


class OutputWorker:
    """A thread that sends queued events to one output in order, and retries with backoff."""

    def __init__(self, destination: Destination, delivered: int) -> None:
        self.destination, self.is_up = destination, True
        # The ids of the last event delivered, the last queued, and the last recorded as delivered.
        self.delivered = self.last_queued = self.last_recorded = delivered
        self.sent = self.failures = self.dropped = self.waiting = 0
        self.queue: deque[tuple[int, str]] = deque()
        self.is_stopped, self._wake = False, threading.Event()
        self._queue_lock = threading.Lock()
        threading.Thread(target=self._run, daemon=True).start()

    def take(self, events: list[tuple[int, str]]) -> None:
        """Queue events, each given as its id and its JSON line."""
        self.queue.extend(events)
        self._wake.set()

    def drop_queued(self, is_chosen: Callable[[int, str], bool]) -> None:
        """Cancel the queued events for which `is_chosen(id, line)` is true.

        A cancelled event stays queued as an empty line, because the thread may be sending the first
        entry, and removes that entry afterwards.
        """
        with self._queue_lock:
            self.queue = deque(
                (n, "" if line and is_chosen(n, line) else line) for n, line in self.queue
            )

    def drop_expired(self, events: set[int]) -> None:
        """Cancel the events with these ids, and count the undelivered ones as dropped."""
        self.drop_queued(lambda number, _: number in events)
        if count := sum(number > self.delivered for number in events):
            kind = self.destination.kind
            log.error("%d events expired before the %s output got them.", count, kind)
            self.dropped += count

    def stop(self) -> None:
        self.is_stopped = True
        self._wake.set()

    def _run(self) -> None:
        """Deliver queued events in order until stopped, retrying with exponential backoff."""
        pause = _FIRST_PAUSE_SECONDS
        while not self.is_stopped:
            self._wake.clear()
            if not self.queue:
                self._wake.wait(1)
            elif self._deliver(*self.queue[0]):
                with self._queue_lock:
                    self.queue.popleft()
                pause = _FIRST_PAUSE_SECONDS
            else:
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _deliver(self, number: int, line: str) -> bool:
        """Send an event unless it was cancelled, and return whether it can leave the queue."""
        if line and not self._send(line):
            return False
        self.delivered = max(self.delivered, number)
        return True

    def _send(self, line: str) -> bool:
        """Return True if the output accepted or permanently rejected the event, False to retry."""
        kind = self.destination.kind
        try:
            self.destination.send(line)
            self.sent += 1
        except RejectedError as error:
            log.error("The %s output rejected an event (%s), so will not get it.", kind, error)
            self.dropped += 1
        except BaseException as error:  # Nothing may end this thread, and it receives no signals.
            if self.is_up:
                cause = error if isinstance(error, OSError) else type(error).__name__
                log.error("The %s output is down (%s). Its events wait.", kind, cause)
            self.is_up, self.failures = False, self.failures + 1
            return False
        if not self.is_up:
            log.info("The %s output is up again.", kind)
        self.is_up = True
        return True


class Delivery:
    """Feeds the outbox's events to each output's worker. Call it only from the outbox's thread."""

    def __init__(self, outbox: Outbox, outputs: Outputs) -> None:
        self._outbox = outbox
        self.workers: dict[str, OutputWorker] = {}
        self.reconfigure(outputs)

    def reconfigure(self, outputs: Outputs) -> None:
        """Start and stop workers to match `outputs`. Queued events go to the new address."""
        workers = {}
        for destination in destinations(outputs):
            kept = self.workers.get(kind := destination.kind)
            workers[kind] = kept or OutputWorker(destination, self._outbox.delivered(kind))
            workers[kind].destination = destination
        for kind in self.workers.keys() - workers.keys():
            self.workers[kind].stop()
        self.workers = workers

    def pump(self) -> None:
        """Cancel expired events, refill the workers' queues, and record what was delivered."""
        if expired := self._outbox.take_expired():
            for worker in self.workers.values():
                worker.drop_expired(expired)
        for worker in self.workers.values():
            if (room := _MAX_QUEUED - len(worker.queue)) > 0 and (
                events := self._outbox.after(worker.last_queued, room)
            ):
                worker.last_queued = events[-1][0]
                worker.take(events)
            worker.waiting = len(worker.queue) + self._outbox.count_after(worker.last_queued)
        for kind, worker in self.workers.items():
            if (delivered := worker.delivered) != worker.last_recorded:
                self._outbox.mark_delivered(kind, delivered)
                worker.last_recorded = delivered

    def send_unstored(self, lines: list[str]) -> None:
        """Queue in memory the events that could not be stored. A full queue drops the excess."""
        for worker in self.workers.values():
            room = max(_MAX_UNSTORED - len(worker.queue), 0)
            worker.take([(0, line) for line in lines[:room]])
            worker.dropped += len(lines[room:])

    def drop_queued(self, is_chosen: Callable[[str], bool]) -> None:
        """Cancel, for every output, the queued events whose JSON line `is_chosen` selects."""
        for worker in self.workers.values():
            worker.drop_queued(lambda _, line: is_chosen(line))

    def is_busy(self) -> bool:
        """Return whether any output that is up still has events to send."""
        return any(c.is_up and (c.queue or c.waiting) for c in self.workers.values())
