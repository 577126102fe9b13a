"""The detector's durable consumer: each message of the stream once, in the stream's order."""

import asyncio
import json
import logging
import threading
from collections import deque
from typing import NamedTuple

from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy, StreamInfo
from nats.js.errors import NotFoundError

from dnsguard.config.fleet import Fleet
from dnsguard.core.times import NEVER
from dnsguard.fleet.connection import (
    FULL_SUBJECT,
    KEPT_SECONDS,
    REPLY_SECONDS,
    STREAM,
    SUBJECT,
    Connection,
)
from dnsguard.fleet.purger import Purger

log = logging.getLogger(__name__)

MAX_BYTES = 2**27  # Fetched and not yet merged. Past it, nobody waits for a sensor that is behind.
_BYTES_EACH = 2**10
_FETCHED, _FETCH_SECONDS = 32, 0.25
_LAST_ACK_SECONDS = 2


class StreamPosition(NamedTuple):
    """A message's place. Numbers start again in a new stream, and a clock may be set back."""

    number: int = 0
    stored: int = 0  # The server's time.

    def covers(self, other: "StreamPosition") -> bool:
        return other.number <= self.number and other.stored <= self.stored


class StreamMessage(NamedTuple):
    sensor: str
    content: bytes
    position: StreamPosition
    previous: StreamPosition

    @property
    def size(self) -> int:
        return len(self.content) + _BYTES_EACH


class Consumer(Connection):
    def __init__(self, settings: Fleet, name: str, saved: StreamPosition | None) -> None:
        """With no mark from a checkpoint, it goes on from what was last acknowledged."""
        super().__init__(settings, name)
        self.messages, self.is_behind, self.gaps = deque[StreamMessage](), True, 0
        self.start_position, self._saved, self._fetched = saved, saved, saved or StreamPosition()
        self._name, self._fetched_bytes, self._freed_bytes = name, 0, 0
        self._all_acknowledged = threading.Event()

    @property
    def is_full(self) -> bool:
        return self._fetched_bytes - self._freed_bytes > MAX_BYTES

    def free(self, stream_message: StreamMessage) -> None:
        self._freed_bytes += stream_message.size

    def acknowledge(self, saved: StreamPosition) -> None:
        self._saved = saved

    def stop(self) -> None:
        if self.is_up:
            self._all_acknowledged.clear()
            self._all_acknowledged.wait(_LAST_ACK_SECONDS)
        super().stop()

    async def work(self, stream: StreamInfo, jetstream: JetStreamContext) -> None:
        start = await self._start_consumer(stream, jetstream)
        consumer = await jetstream.pull_subscribe_bind(self._name, STREAM)
        self.is_behind = stream.state.messages > 0 and stream.state.last_seq >= start
        count = await self._most_in_a_fetch()
        self.note_success()
        await self.client.subscribe(FULL_SUBJECT, cb=Purger(jetstream, self._name).make_room)
        delivered, unacknowledged = 0, deque[tuple[StreamPosition, Msg]]()
        while True:
            for message in await self._fetch(consumer, count):
                facts, delivered = message.metadata, delivered + 1
                if facts.sequence.consumer != delivered:
                    raise ConnectionError("a message went missing on its way")
                position = StreamPosition(
                    facts.sequence.stream, round(facts.timestamp.timestamp() * 1e6) * 1000
                )
                if (
                    self._saved
                    and position.number == self._saved.number
                    and not self._saved.covers(position)
                ):
                    self._start_over()
                    return
                self._take(message, position)
                self.is_behind &= facts.num_pending > 0 and position.number < stream.state.last_seq
                message.data = b""
                unacknowledged.append((position, message))
            saved, last = self._saved, None
            while saved and unacknowledged and saved.covers(unacknowledged[0][0]):
                _, last = unacknowledged.popleft()
            if last:
                await last.ack_sync()
            if saved == self._saved:
                self._all_acknowledged.set()

    async def _start_consumer(self, stream: StreamInfo, jetstream: JetStreamContext) -> int:
        """Made anew at the checkpoint, or what is unacknowledged would come late and out of order.

        Return the number that it starts at: the last saved, which shows if the stream is the same.
        """
        try:
            old = await jetstream.consumer_info(STREAM, self._name)
            if self._saved is None and old.ack_floor:
                self.start_position = self._saved = self._fetched = StreamPosition(
                    old.ack_floor.stream_seq, NEVER
                )
            await jetstream.delete_consumer(STREAM, self._name)
        except NotFoundError:
            pass
        saved = self._saved or StreamPosition()
        if saved.number and stream.state.last_seq < max(saved.number, self._fetched.number):
            self._start_over()
        start = max(self._saved.number if self._saved else 0, 1)
        config = ConsumerConfig(
            durable_name=self._name,
            deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=start,
            ack_policy=AckPolicy.ALL,
            ack_wait=KEPT_SECONDS,
            max_ack_pending=-1,
            inactive_threshold=KEPT_SECONDS,
        )
        await jetstream.add_consumer(STREAM, config)
        return start

    def _start_over(self) -> None:
        log.warning("The stream at %s has been replaced, or has lost its end.", self.address)
        stored = self._fetched.stored % NEVER
        self._saved, self._fetched, self.gaps = (
            StreamPosition(),
            StreamPosition(self._fetched.number, stored),
            self.gaps + 1,
        )

    async def _most_in_a_fetch(self) -> int:
        """A fetch past the server's limit seems merely empty, and nats-py hides that limit."""
        subject = f"$JS.API.CONSUMER.INFO.{STREAM}.{self._name}"
        reply = await self.client.request(subject, timeout=REPLY_SECONDS)
        return min(int(json.loads(reply.data)["config"].get("max_batch") or _FETCHED), _FETCHED)

    async def _fetch(self, consumer: JetStreamContext.PullSubscription, count: int) -> list[Msg]:
        if self.is_full:
            await asyncio.sleep(_FETCH_SECONDS)
            return []
        try:
            return await consumer.fetch(count, _FETCH_SECONDS)
        except TimeoutError:
            self.is_behind &= bool((await consumer.consumer_info()).num_pending)
            return []

    def _take(self, message: Msg, position: StreamPosition) -> None:
        if self._fetched.covers(position):
            return
        if self._fetched.number and (missed := position.number - self._fetched.number - 1) > 0:
            log.warning("%d batches left the stream before they were read.", missed)
            self.gaps += missed
        stream_message = StreamMessage(
            message.subject.removeprefix(SUBJECT), message.data, position, self._fetched
        )
        self._fetched, self._fetched_bytes = position, self._fetched_bytes + stream_message.size
        self.messages.append(stream_message)
