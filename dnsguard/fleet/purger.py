"""Making room in a full store, by deleting the batches that detectors have saved."""

import logging
import math
import time

from nats.aio.msg import Msg
from nats.errors import Error
from nats.js import JetStreamContext
from nats.js.api import ConsumerInfo

from dnsguard.fleet.connection import REPLY_SECONDS, STREAM

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 120  # For another detector. One that runs saves several times meanwhile.


class Purger:
    """Only a sensor learns that the store is full. It may not purge, so it asks the detector."""

    def __init__(self, jetstream: JetStreamContext, consumer: str) -> None:
        self._jetstream, self._consumer = jetstream, consumer
        self._asked_at = self._full_since = -math.inf
        self._has_failed = False

    async def make_room(self, _: Msg) -> None:
        now = time.monotonic()
        if now - self._asked_at > REPLY_SECONDS:  # A sensor that is refused keeps asking.
            self._full_since = now
        self._asked_at = now
        try:
            if await self._purge(waits_for_others=now - self._full_since < PATIENCE_SECONDS):
                self._full_since, self._has_failed = now, False
        except Error as error:
            if not self._has_failed:
                log.error("The NATS store is full, and %s cannot be purged (%s).", STREAM, error)
            self._has_failed = True

    async def _purge(self, *, waits_for_others: bool) -> bool:
        """The last saved batch stays, as it shows after a restart that the stream is the same."""
        consumers = await self._jetstream.consumers_info(STREAM)
        heeded = [one for one in consumers if waits_for_others or one.name == self._consumer]
        saved = min(map(_last_acknowledged, heeded), default=0)
        if saved <= (await self._jetstream.stream_info(STREAM)).state.first_seq:
            return False
        await self._jetstream.purge_stream(STREAM, seq=saved)
        log.warning("The NATS store was full, so the batches before #%d were deleted.", saved)
        return True


def _last_acknowledged(consumer: ConsumerInfo) -> int:
    floor = consumer.ack_floor
    return floor.stream_seq if floor and floor.consumer_seq else 0
