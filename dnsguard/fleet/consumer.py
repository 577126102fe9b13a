"""Fetches each message of the stream once and in order, as the detector's durable consumer."""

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

# The limit on bytes that are fetched but not yet merged. Above it, fetching pauses, and the merge
# stops waiting for sensors that are behind.
MAX_BYTES = 2**27
_MESSAGE_OVERHEAD = 2**10  # The memory overhead that is counted for each message.
_MAX_FETCH, _FETCH_SECONDS = 32, 0.25
_LAST_ACK_SECONDS = 2


class StreamPosition(NamedTuple):
    """A message's sequence number in the stream, and the time at which it was stored.

    Neither is enough alone: numbers start again in a new stream, and a clock may be set back.
    """

    number: int = 0
    stored: int = 0  # In nanoseconds, by the server's clock.

    def covers(self, other: "StreamPosition") -> bool:
        """Return whether `other` is at or before this position, in both number and time."""
        return other.number <= self.number and other.stored <= self.stored


class StreamMessage(NamedTuple):
    sensor: str
    content: bytes
    position: StreamPosition
    previous: StreamPosition  # The position of the message fetched before this one.

    @property
    def size(self) -> int:
        return len(self.content) + _MESSAGE_OVERHEAD


class Consumer(Connection):
    """A connection that fetches into `messages`, and acknowledges only what is checkpointed."""

    def __init__(self, settings: Fleet, name: str, saved: StreamPosition | None) -> None:
        """Resume after `saved`, or if that is None, after the last acknowledged message."""
        super().__init__(settings, name)
        self.messages, self.is_behind, self.gaps = deque[StreamMessage](), True, 0
        self.start_position, self._saved, self._fetched = saved, saved, saved or StreamPosition()
        self._name, self._fetched_bytes, self._freed_bytes = name, 0, 0
        self._all_acknowledged = threading.Event()

    @property
    def is_full(self) -> bool:
        """Whether the messages that are fetched but not yet freed exceed MAX_BYTES."""
        return self._fetched_bytes - self._freed_bytes > MAX_BYTES

    def free(self, stream_message: StreamMessage) -> None:
        """Stop counting a merged or discarded message towards MAX_BYTES."""
        self._freed_bytes += stream_message.size

    def acknowledge(self, saved: StreamPosition) -> None:
        """Let the connection's thread acknowledge all messages up to a checkpointed position."""
        self._saved = saved

    def stop(self) -> None:
        """Wait briefly for the last acknowledgement to reach the server, then disconnect."""
        if self.is_up:
            self._all_acknowledged.clear()
            self._all_acknowledged.wait(_LAST_ACK_SECONDS)
        super().stop()

    async def work(self, stream: StreamInfo, jetstream: JetStreamContext) -> None:
        """Fetch messages into the queue, and acknowledge each once the saved position covers it.

        This returns only to start over, when the stream no longer matches the saved position.
        """
        start = await self._start_consumer(stream, jetstream)
        consumer = await jetstream.pull_subscribe_bind(self._name, STREAM)
        self.is_behind = stream.state.messages > 0 and stream.state.last_seq >= start
        count = await self._fetch_size()
        self.note_success()
        await self.client.subscribe(FULL_SUBJECT, cb=Purger(jetstream, self._name).make_room)
        delivered, unacknowledged = 0, deque[tuple[StreamPosition, Msg]]()
        while True:
            for message in await self._fetch(consumer, count):
                metadata, delivered = message.metadata, delivered + 1
                if metadata.sequence.consumer != delivered:
                    raise ConnectionError("a message went missing on its way")
                position = StreamPosition(
                    metadata.sequence.stream, round(metadata.timestamp.timestamp() * 1e6) * 1000
                )
                if (
                    self._saved
                    and position.number == self._saved.number
                    and not self._saved.covers(position)
                ):
                    self._start_over()
                    return
                self._enqueue(message, position)
                self.is_behind &= (
                    metadata.num_pending > 0 and position.number < stream.state.last_seq
                )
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
        """Recreate the durable consumer at the checkpoint, and return its first sequence number.

        The old consumer would redeliver unacknowledged messages late and out of order. Delivery
        starts at the last checkpointed message, whose timestamp shows whether the stream has been
        replaced.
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
        """Count a gap and forget the saved position, as the stream was replaced or truncated."""
        log.warning("The stream at %s has been replaced, or has lost its end.", self.address)
        stored = self._fetched.stored % NEVER
        self._saved, self._fetched, self.gaps = (
            StreamPosition(),
            StreamPosition(self._fetched.number, stored),
            self.gaps + 1,
        )

    async def _fetch_size(self) -> int:
        """Return how many messages to fetch at once, within the server's `max_batch`.

        A fetch above that limit just looks empty, and nats-py does not expose the limit.
        """
        subject = f"$JS.API.CONSUMER.INFO.{STREAM}.{self._name}"
        reply = await self.client.request(subject, timeout=REPLY_SECONDS)
        return min(int(json.loads(reply.data)["config"].get("max_batch") or _MAX_FETCH), _MAX_FETCH)

    async def _fetch(self, consumer: JetStreamContext.PullSubscription, count: int) -> list[Msg]:
        """Return up to `count` messages: none if the buffer is full or the fetch times out."""
        if self.is_full:
            await asyncio.sleep(_FETCH_SECONDS)
            return []
        try:
            return await consumer.fetch(count, _FETCH_SECONDS)
        except TimeoutError:
            self.is_behind &= bool((await consumer.consumer_info()).num_pending)
            return []

    def _enqueue(self, message: Msg, position: StreamPosition) -> None:
        """Queue a message unless it is a redelivery. Count skipped sequence numbers as gaps."""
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
