"""Presents a fleet as one live source, with every sensor's rows merged by time.

The saved position covers only rows that have been yielded. Messages that still wait to be merged
stay unacknowledged and are fetched again after a restart, so a checkpoint never has to release rows
out of order.
"""

import hashlib
import itertools
import json
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import astuple, replace

import numpy as np

from dnsguard.config.fleet import SENSOR_NAME, Fleet
from dnsguard.core.batch import Batch
from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.times import NEVER, SECOND, WINDOW_SECONDS
from dnsguard.fleet.connection import KEPT_SECONDS, STREAM
from dnsguard.fleet.consumer import Consumer, StreamMessage, StreamPosition
from dnsguard.fleet.sensor import Sensor
from dnsguard.fleet.wire import Flags, UnknownVersionError, header_of
from dnsguard.ingest.live.source import LiveSource
from dnsguard.ingest.order.merge import merge_batches
from dnsguard.ingest.stats import LOST, MALFORMED

log = logging.getLogger(__name__)

MAX_SENSORS = 255
_POSITION = "fleet"
_MAX_READ_SECONDS, _WARNING_SECONDS = 0.2, 10
_WINDOW = WINDOW_SECONDS * SECOND


class FleetSource(LiveSource):
    """A live source that reads all sensors' messages from JetStream and merges them by time."""

    is_in_order = has_many_sensors = True

    def __init__(self, settings: Fleet, secret: bytes, checkpoint: Checkpoint) -> None:
        """Connect to NATS and wait until the connection works.

        The durable consumer's name is derived from `secret`, so each state has its own consumer.
        """
        super().__init__(settings.redacted_servers())
        self.set_aside = dict.fromkeys(("malformed", "unknown_version", "too_many_sensors"), 0)
        self.health: dict[str, bool] = {}
        self.sensor_names: dict[int, str] = {}
        self._wait_seconds, self._sensors = settings.wait_seconds, dict[str, Sensor]()
        self._problems: dict[str, str] = {}
        self._merged_until = self._gaps = 0
        saved = self._resume(checkpoint)
        name = hashlib.blake2b(key=secret, person=b"consumer", digest_size=8).hexdigest()
        self._consumer = Consumer(settings, f"dnsguard-{name}", saved)
        self._consumer.start()
        self._consumer.wait_until_it_works()
        self._last, self._order = (
            self._consumer.start_position or StreamPosition(),
            itertools.count(),
        )
        self._last_activity = self._last_arrival = time.monotonic()
        self._awaits_files_until, self._warned_at, self._is_closed = 0.0, -math.inf, False

    def _resume(self, checkpoint: Checkpoint) -> StreamPosition | None:
        """Restore the sensors from a checkpoint, and return its stream position if it has one."""
        if _POSITION not in checkpoint:
            return None
        saved = json.loads(checkpoint[_POSITION].tobytes())
        for name, number, flags, last_stored, position, merged_rows in saved["sensors"]:
            self._sensors[name] = Sensor(
                name, number, Flags(flags), last_stored, StreamPosition(*position), merged_rows
            )
            self.sensor_names[number] = name
        self._merged_until = saved["until"]
        return StreamPosition(*saved["done"])

    def position(self) -> Checkpoint:
        firsts = [sensor.queue[0] for sensor in self._sensors.values() if sensor.queue]
        done = (
            min(firsts, key=lambda first: first.order).stream_message.previous
            if firsts
            else self._last
        )
        sensors = list(map(astuple, self._sensors.values()))
        saved = {"done": done, "until": self._merged_until, "sensors": sensors}
        return {_POSITION: np.frombuffer(json.dumps(saved).encode(), np.uint8)}

    def acknowledge(self, positions: Checkpoint) -> None:
        self._consumer.acknowledge(
            StreamPosition(*json.loads(positions[_POSITION].tobytes())["done"])
        )
        if self._is_closed:
            self._consumer.stop()

    def close(self) -> Iterator[Batch]:
        """Yield the rows that are ready. The connection stays open for the final `acknowledge`."""
        yield from self.read()
        self._is_closed = True

    def read(self) -> Iterator[Batch]:
        """Yield the sensors' rows merged by time, or none while the consumer is catching up."""
        consumer, deadline = self._consumer, time.monotonic() + _MAX_READ_SECONDS
        is_behind, self.is_up = (
            consumer.is_behind and consumer.is_up and not consumer.is_full,
            consumer.is_up,
        )
        for _ in range(len(consumer.messages)):
            self._receive(consumer.messages.popleft())
        gaps = consumer.gaps
        self.stats.counts[LOST], self._gaps = self.stats.lost + gaps - self._gaps, gaps
        # While the consumer is catching up or disconnected, a sensor's silence means nothing.
        if is_behind or not consumer.is_up:
            self._last_activity = time.monotonic()
        while not is_behind and time.monotonic() < deadline and (batch := self._merge()):
            yield batch
        self._update_health()

    def _receive(self, stream_message: StreamMessage) -> None:
        """Queue a message at its sensor, unless it must be set aside or was merged already."""
        self._last = stream_message.position
        try:
            header = header_of(stream_message.content)
            if not SENSOR_NAME.fullmatch(stream_message.sensor):
                raise ValueError("its subject names no sensor")
        except ValueError as error:
            is_newer = isinstance(error, UnknownVersionError)
            self._set_aside(stream_message, "unknown_version" if is_newer else "malformed", error)
        else:
            if not (
                sensor := self._sensors.get(stream_message.sensor)
                or self._register(stream_message.sensor)
            ):
                self._set_aside(
                    stream_message, "too_many_sensors", f"the limit is {MAX_SENSORS} sensors"
                )
            elif not sensor.has_merged(stream_message.position):
                self._note_arrival(sensor, stream_message, header.flags)
                sensor.receive(stream_message, header, next(self._order))
                return
        self._consumer.free(stream_message)

    def _note_arrival(self, sensor: Sensor, stream_message: StreamMessage, flags: Flags) -> None:
        """Extend the wait for other sensors when traffic resumes, or a sensor starts on files."""
        now = time.monotonic()
        # After a silence of the whole fleet, the other sensors may be about to return too.
        if now - self._last_arrival > self._wait_seconds / 2:
            self._last_activity = now
        self._last_arrival = now
        # This sensor is starting to send files, and other sensors may be about to start too.
        if sensor.flags & Flags.ENDED and not flags & Flags.LIVE:
            age = max(time.time_ns() - stream_message.position.stored, 0) / SECOND
            self._awaits_files_until = max(
                self._awaits_files_until, now + self._wait_seconds / 2 - age
            )

    def _register(self, name: str) -> Sensor | None:
        """Add a sensor under a free number and return it, or None if MAX_SENSORS is reached.

        Numbers that were used before are reused last, because evidence may still refer to them.
        """
        taken = {sensor.number for sensor in self._sensors.values()}
        if not (free := set(range(1, MAX_SENSORS + 1)) - taken):
            return None
        number = min(free, key=lambda number: (number in self.sensor_names, number))
        log.info("The sensor %s has joined.", name)
        self.sensor_names[number] = name
        self._sensors = dict(sorted((self._sensors | {name: Sensor(name, number)}).items()))
        return self._sensors[name]

    def _set_aside(self, stream_message: StreamMessage, reason: str, cause: object) -> None:
        """Count a message that cannot be used as lost, and log the cause with a rate limit."""
        self.set_aside[reason] += 1
        # The message may have held any number of queries.
        self.stats.counts[[MALFORMED, LOST]] += 1
        if time.monotonic() > self._warned_at + _WARNING_SECONDS:
            self._warned_at, number = time.monotonic(), stream_message.position.number
            log.warning(
                "Set aside %s #%d, from %.70a: %s.", STREAM, number, stream_message.sensor, cause
            )

    def _unpack_next(self, sensor: Sensor) -> None:
        """Unpack and discard a sensor's queued messages until one has rows left to merge."""
        while sensor.queue and sensor.is_drained:
            try:
                if not sensor.is_open:
                    self.stats.counts += sensor.open().counts
            except ValueError as error:
                self._set_aside(sensor.queue[0].stream_message, "malformed", error)
            if sensor.is_drained:
                self._consumer.free(sensor.pop())

    def _horizon(self) -> int:
        """Return the time up to which rows can be merged, or NEVER if there is no sensor to await.

        A sensor with nothing queued holds the merge back at its watermark, but not once it has been
        silent for `wait_seconds`, another sensor's live message has waited that long, or the
        consumer's buffer is full.
        """
        now, sensors, is_full = time.monotonic(), self._sensors.values(), self._consumer.is_full
        limits = [
            sensor.watermark
            for sensor in sensors
            if not (sensor.queue or is_full or sensor.flags & Flags.ENDED)
            and now - max(sensor.last_arrival, self._last_activity) < self._wait_seconds
        ]
        if now < self._awaits_files_until and not is_full:
            limits.append(0)
        overdue = [
            sensor.watermark
            for sensor in sensors
            for first in itertools.islice(sensor.queue, 1)
            if first.header.flags & Flags.LIVE and now - first.seconds > self._wait_seconds
        ]
        horizon = max([min(limits, default=NEVER), *overdue])
        return min([horizon, *(sensor.watermark for sensor in sensors if sensor.queue)])

    def _merge(self) -> Batch | None:
        """Update the watermark, and return the merged rows up to the horizon, or None."""
        for sensor in self._sensors.values():
            self._unpack_next(sensor)
        horizon, now = self._horizon(), time.time_ns()
        live = [s for s in self._sensors.values() if s.flags & Flags.LIVE and self._is_active(s)]
        # The first batch may move the detector's time back, because a trained state may be ahead of
        # the stream's start.
        is_first = not self._merged_until
        # When no sensor is left to wait for, the watermark moves to the end of the last window, so
        # that the window can close.
        last_end = self._merged_until and self._merged_until // _WINDOW * _WINDOW + _WINDOW
        self.watermark = min(last_end if horizon == NEVER else horizon, now)
        if not live:  # Forwarded files may be older than the rows merged so far.
            self._merged_until = min(self._merged_until, horizon or NEVER)
        # Like a row, an open window waits at most `wait_seconds` for a sensor that is behind.
        elif time.monotonic() - self._last_activity > self._wait_seconds:
            deadline = min(max(s.watermark for s in live), now) - int(self._wait_seconds * SECOND)
            self.watermark = max(self.watermark, min([deadline, *self._next_merge_times()]))
        parts = {
            sensor.name: sensor.take(horizon)
            for sensor in self._sensors.values()
            if sensor.queue and sensor.next_merge_time <= horizon
        }
        if not parts:
            return None
        batches, merge_times = zip(*parts.values(), strict=True)
        for name, due in zip(parts, merge_times, strict=True):
            self._sensors[name].is_late = bool(live and due[-1] < self._merged_until - _WINDOW)
        self._merged_until = min(max(self._merged_until, horizon), now)
        first = min(int(due[0]) for due in merge_times) if is_first or not live else 0
        return replace(merge_batches(batches, merge_times), replayed_from=first)

    def _next_merge_times(self) -> list[int]:
        """Return the merge time of the next row of each sensor that has a message queued."""
        return [sensor.next_merge_time for sensor in self._sensors.values() if sensor.queue]

    def _is_active(self, sensor: Sensor) -> bool:
        """Return whether a sensor has messages queued, or has sent one within `wait_seconds`."""
        return bool(sensor.queue) or time.monotonic() - sensor.last_arrival < self._wait_seconds

    def _update_health(self) -> None:
        """Update `health` and log each change. Forget sensors that have been silent for a week."""
        for name, sensor in list(self._sensors.items()):
            # The detector is behind, so the sensor must not count as silent.
            if self._consumer.is_full and sensor.queue:
                sensor.last_arrival = time.monotonic()
            sensor.is_late &= sensor.watermark < self._merged_until - _WINDOW
            if (health_problem := sensor.health_problem(self._wait_seconds)) != self._problems.get(
                name, ""
            ):
                log.warning("The sensor %s %s.", name, health_problem or "has recovered")
                self._problems[name] = health_problem
            if not sensor.queue and self._last.stored - sensor.last_stored > KEPT_SECONDS * SECOND:
                log.warning("The sensor %s has sent nothing for a week, and is forgotten.", name)
                del self._sensors[name]
        self.health = {name: not self._problems.get(name) for name in self._sensors}
