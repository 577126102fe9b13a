"""Delivering stored events. Each output has a thread, so none holds up capture or another."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from dnsguard.config import Outputs
from dnsguard.outputs.destinations import Destination, RejectedError, destinations
from dnsguard.store.outbox import Outbox

log = logging.getLogger(__name__)

_HANDED_OVER, _MAX_UNSTORED = 256, 2048
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 10


class OutputWorker:
    def __init__(self, destination: Destination, delivered: int) -> None:
        self.destination, self.is_up = destination, True
        self.delivered = self.handed = self.marked = delivered  # Events, by number.
        self.sent = self.failures = self.dropped = self.waiting = 0
        self.queue: deque[tuple[int, str]] = deque()
        self.is_stopped, self._wake = False, threading.Event()
        self._changing = threading.Lock()
        threading.Thread(target=self._run, daemon=True).start()

    def take(self, events: list[tuple[int, str]]) -> None:
        self.queue.extend(events)
        self._wake.set()

    def drop_queued(self, is_chosen: Callable[[int, str], bool]) -> None:
        """Each leaves an empty line in its place, as the thread may be sending the first."""
        with self._changing:
            self.queue = deque(
                (n, "" if line and is_chosen(n, line) else line) for n, line in self.queue
            )

    def drop_expired(self, events: set[int]) -> None:
        self.drop_queued(lambda number, _: number in events)
        if count := sum(number > self.delivered for number in events):
            kind = self.destination.kind
            log.error("%d events expired before the %s output got them.", count, kind)
            self.dropped += count

    def stop(self) -> None:
        self.is_stopped = True
        self._wake.set()

    def _run(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not self.is_stopped:
            self._wake.clear()
            if not self.queue:
                self._wake.wait(1)
            elif self._deliver(*self.queue[0]):
                with self._changing:
                    self.queue.popleft()
                pause = _FIRST_PAUSE_SECONDS
            else:
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _deliver(self, number: int, line: str) -> bool:
        if line and not self._send(line):
            return False
        self.delivered = max(self.delivered, number)
        return True

    def _send(self, line: str) -> bool:
        """Return whether the output has answered, and so is done with the event."""
        kind = self.destination.kind
        try:
            self.destination.send(line)
            self.sent += 1
        except RejectedError as error:
            log.error("The %s output rejected an event (%s), so will not get it.", kind, error)
            self.dropped += 1
        except BaseException as error:  # Nothing may end the thread. Signals go to the main one.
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
    """Only the thread that owns the outbox calls it."""

    def __init__(self, outbox: Outbox, outputs: Outputs) -> None:
        self._outbox = outbox
        self.workers: dict[str, OutputWorker] = {}
        self.reconfigure(outputs)

    def reconfigure(self, outputs: Outputs) -> None:
        """What waits for an output goes to its new address."""
        workers = {}
        for destination in destinations(outputs):
            kept = self.workers.get(kind := destination.kind)
            workers[kind] = kept or OutputWorker(destination, self._outbox.delivered(kind))
            workers[kind].destination = destination
        for kind in self.workers.keys() - workers.keys():
            self.workers[kind].stop()
        self.workers = workers

    def pump(self) -> None:
        if expired := self._outbox.take_expired():
            for worker in self.workers.values():
                worker.drop_expired(expired)
        for worker in self.workers.values():
            if (room := _HANDED_OVER - len(worker.queue)) > 0 and (
                events := self._outbox.after(worker.handed, room)
            ):
                worker.handed = events[-1][0]
                worker.take(events)
            worker.waiting = len(worker.queue) + self._outbox.count_after(worker.handed)
        for kind, worker in self.workers.items():
            if (delivered := worker.delivered) != worker.marked:
                self._outbox.mark_delivered(kind, delivered)
                worker.marked = delivered

    def send_unstored(self, lines: list[str]) -> None:
        """When the state cannot take them, they wait in memory."""
        for worker in self.workers.values():
            room = max(_MAX_UNSTORED - len(worker.queue), 0)
            worker.take([(0, line) for line in lines[:room]])
            worker.dropped += len(lines[room:])

    def drop_queued(self, is_chosen: Callable[[str], bool]) -> None:
        for worker in self.workers.values():
            worker.drop_queued(lambda _, line: is_chosen(line))

    def is_busy(self) -> bool:
        return any(c.is_up and (c.queue or c.waiting) for c in self.workers.values())
