"""Implements `dnsguard forward`: spools batches, and publishes them to JetStream one at a time."""

import asyncio
import base64
import hashlib
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from nats.js import JetStreamContext
from nats.js.api import StreamInfo
from nats.js.errors import APIError

from dnsguard.config.fleet import Fleet
from dnsguard.core.batch import Batch
from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.paths import default_state_folder
from dnsguard.errors import InputError
from dnsguard.fleet.columns import MAX_ROWS
from dnsguard.fleet.connection import (
    FULL_SUBJECT,
    SUBJECT,
    Connection,
    SmallLimitError,
    is_store_full,
)
from dnsguard.fleet.spool import Spool, SpooledMessage
from dnsguard.fleet.wire import Flags, header_of, pack, unpack, with_clock
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.ingest.live.feed import Feed
from dnsguard.ingest.stats import LOST, ParseStats

log = logging.getLogger(__name__)

# How often a live sensor sends a batch. A longer interval compresses better. An empty batch serves
# as a heartbeat.
BATCH_SECONDS = 2
_POLL_SECONDS = 0.02
_DRAIN_SECONDS = 5  # How long publishing continues after a stop. Unsent messages stay in the spool.
_HEADER_BYTES = 128  # A message's NATS header counts towards the server's limit too.


class _Publisher(Connection):
    """A connection that publishes spooled messages in order, and removes the acknowledged ones."""

    def __init__(self, settings: Fleet, sensor: str, spool: Spool) -> None:
        # Each sensor has its own inbox prefix. With the default prefix, a NATS user that may
        # subscribe to its own replies could also read the detector's.
        super().__init__(settings, f"dnsguard forward {sensor}", f"_INBOX_{sensor}")
        self._subject, self._spool = SUBJECT + sensor, spool
        self.sent_bytes = self.known_records = 0

    async def work(self, stream: StreamInfo, jetstream: JetStreamContext) -> None:
        """Publish the spool's messages, oldest first, and remove each once the server has it.

        A message that is too large for the server is split first.
        """
        limit = self.client.max_payload
        if (streams_limit := stream.config.max_msg_size or 0) > 0:
            limit = min(limit, streams_limit)
        while True:
            if not (oldest := self._spool.oldest()):
                await asyncio.sleep(_POLL_SECONDS)
                continue
            number, message = oldest
            if len(message.content) + _HEADER_BYTES > limit:
                self._spool.replace_oldest(number, _split_message(message, limit))
                continue
            try:
                reply = await jetstream.publish(
                    self._subject,
                    with_clock(message.content, time.time_ns()),
                    headers={"Nats-Msg-Id": message.id} if message.id else None,
                )
            except APIError as error:
                if is_store_full(error):
                    await self.client.publish(FULL_SUBJECT)
                    await self.client.flush()
                raise
            self.note_success()
            self.sent_bytes += len(message.content)
            self.known_records += message.records if reply.duplicate else 0
            self._spool.remove(number)


def _split_message(message: SpooledMessage, limit: int) -> list[SpooledMessage]:
    """Split a message that exceeds the server's size limit into halves.

    A single row that is too large is dropped and counted as lost, because it would block all later
    messages. Raise SmallLimitError if the message has no rows.
    """
    (flags, watermark, _), (batch, stats) = header_of(message.content), unpack(message.content, 0)
    if half := len(batch) // 2:
        middle = min(watermark, int(batch.rows["time"][half]))
        parts = [
            *pack(batch[:half], ParseStats(), flags, middle),
            *pack(batch[half:], stats, flags, watermark),
        ]
    elif len(batch):
        log.warning("A query is too large for the %d bytes that NATS takes, and is lost.", limit)
        stats.counts[LOST] += 1
        parts = [*pack(Batch.join([]), stats, flags, watermark)]
    else:
        raise SmallLimitError(f"it takes no message of over {limit} bytes")
    return [
        SpooledMessage(message.id and f"{message.id}{index}", records, content)
        for index, (content, records) in enumerate(parts)
    ]


class Forwarder:
    """Sends one sensor's queries to JetStream through a spool. Use it as a context manager."""

    def __init__(self, settings: Fleet, sensor: str) -> None:
        self._sensor, self._reported_stats, self._hash_chain = sensor, ParseStats(), b""
        self._was_full = False
        self.spool = Spool(_spool_folder(settings, sensor), settings.spool_mib * 2**20)
        self.connection = _Publisher(settings, sensor, self.spool)

    def __enter__(self) -> "Forwarder":
        self.connection.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.stop()
        if self.spool.oldest() and self.connection.has_worked:
            log.warning("What is not sent yet waits in %s for the next start.", self.spool.folder)
        self.spool.close()

    def _messages(
        self, batch: Batch, stats: ParseStats, flags: Flags, watermark: int
    ) -> Iterator[SpooledMessage]:
        """Yield a batch as messages, with the record counts that are new since the last call.

        Each id is a hash chained over all messages so far, so forwarding the same files again gives
        the same ids, and the server discards the duplicates.
        """
        new_stats, self._reported_stats = (
            ParseStats(stats.counts - self._reported_stats.counts),
            stats,
        )
        for content, records in pack(batch, new_stats, flags, watermark):
            hashed = self._hash_chain + self._sensor.encode() + content
            self._hash_chain = hashlib.blake2b(hashed, digest_size=12).digest()
            yield SpooledMessage(base64.b64encode(self._hash_chain).decode(), records, content)

    def _announce(self, flags: Flags) -> None:
        """Spool an empty message that only carries flags, without an id for deduplication."""
        ((content, _),) = pack(Batch.join([]), ParseStats(), flags, 0)
        self.spool.add([SpooledMessage(None, 0, content)])

    def _wait_while(self, condition: Callable[[], object]) -> None:
        """Block while the condition holds. Raise InputError if NATS has proved to be unusable."""
        while condition():
            try:
                self.connection.check()
            except InputError as error:
                raise InputError(f"{error} What was read waits in {self.spool.folder}.") from None
            time.sleep(_POLL_SECONDS)

    def _end_files(self, stats: ParseStats) -> None:
        """Send the final counts and the ENDED flag, and wait until the spool is empty."""
        self.spool.add(self._messages(Batch.join([]), stats, Flags(0), 0))
        self._announce(Flags.ENDED)
        self._wait_while(self.spool.oldest)

    def send_files(self, inputs: Inputs, batches: Iterator[Batch]) -> None:
        """Forward batches read from files, and return once the server has acknowledged them all.

        When the spool is full, reading pauses and nothing is dropped.
        """
        self._announce(Flags(0))
        try:
            for batch in batches:
                self._wait_while(self.spool.is_full)
                watermark = int(batch.rows["time"][-1])
                self.spool.add(list(self._messages(batch, inputs.stats, Flags(0), watermark)))
        # Announce the end anyway, or the detector would report this sensor as silent.
        except InputError:
            self._end_files(inputs.stats)
            raise
        self._end_files(inputs.stats)
        log.info("%s bytes went to %s.", f"{self.connection.sent_bytes:,}", self.connection.address)
        if known := self.connection.known_records:
            log.info("It had %s of these records already, and they count once.", f"{known:,}")

    def send_live(self, feed: Feed, notify: Callable[[str], None]) -> None:
        """Forward a live feed until it is stopped. `notify` receives systemd's status messages."""
        self._hash_chain = secrets.token_bytes(16)
        waiting, rows, watermark, sent_at = list[Batch](), 0, 0, -math.inf
        # Save the starting positions now, or a restart after a crash would skip log lines.
        self._spool_live(feed, Batch.join([]), 0, feed.positions())
        log.info("Forwarding %s to %s.", feed.source_names(), self.connection.address)
        notify("READY=1")
        for batch in feed:
            self.connection.check(math.inf)
            waiting.append(batch)
            rows, watermark = rows + len(batch), batch.watermark or watermark
            if batch.positions is not None:
                self._spool_live(feed, Batch.join(waiting), watermark, batch.positions)
                notify("WATCHDOG=1")
                waiting, rows, sent_at = [], 0, time.monotonic()
            elif rows >= MAX_ROWS or time.monotonic() - sent_at >= BATCH_SECONDS:
                feed.request_positions()
        deadline = time.monotonic() + _DRAIN_SECONDS
        self._wait_while(
            lambda: self.connection.is_up and time.monotonic() < deadline and self.spool.oldest()
        )

    def _spool_live(self, feed: Feed, batch: Batch, watermark: int, positions: Checkpoint) -> None:
        """Spool a live batch with the feed's positions, and report earlier drops as lost.

        An empty heartbeat is left out while older messages are still waiting to be sent.
        """
        flags = Flags.LIVE if all(feed.source_status().values()) else Flags.LIVE | Flags.SOURCE_DOWN
        self._reported_stats.counts[LOST] -= self.spool.dropped()
        is_idle = (
            not len(batch) and feed.stats.lost == self._reported_stats.lost and self.spool.oldest()
        )
        messages = [] if is_idle else list(self._messages(batch, feed.stats, flags, watermark))
        is_full = bool(self.spool.add_live(messages, positions))
        if is_full and not self._was_full:
            log.warning(
                "The spool is full, so its oldest queries are dropped, and counted as lost."
            )
        self._was_full = is_full or (self._was_full and not self.connection.is_up)


def _spool_folder(settings: Fleet, sensor: str) -> Path:
    """Return the configured spool folder, or a default named after the sensor and the server.

    The default ensures that messages spooled for one server are never sent to another.
    """
    if settings.spool:
        return Path(settings.spool).expanduser()
    server = settings.redacted_servers().split(",")[0].partition("//")[2]
    return default_state_folder().with_name("dnsguard-spool") / f"{sensor}@{server}"
