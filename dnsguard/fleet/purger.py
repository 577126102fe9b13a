"""Frees space in a full JetStream store by deleting batches that detectors have checkpointed."""

import logging
import math
import time

from nats.aio.msg import Msg
from nats.errors import Error
from nats.js import JetStreamContext
from nats.js.api import ConsumerInfo

from dnsguard.fleet.connection import REPLY_SECONDS, STREAM

log = logging.getLogger(__name__)

# How long to wait for other detectors before purging batches that they have not acknowledged. A
# running detector saves several checkpoints in this time.
OTHER_CONSUMER_WAIT_SECONDS = 120


class Purger:
    """Purges the stream, on the detector, when a sensor reports that the store is full.

    Only a sensor learns that the store is full, but a sensor has no permission to purge.
    """

    def __init__(self, jetstream: JetStreamContext, consumer: str) -> None:
        self._jetstream, self._consumer = jetstream, consumer
        self._asked_at = self._full_since = -math.inf
        self._has_failed = False

    async def make_room(self, _: Msg) -> None:
        """Handle a sensor's report of a full store by purging acknowledged batches."""
        now = time.monotonic()
        # A refused sensor keeps reporting, so a report after a pause means that the store has
        # filled up anew.
        if now - self._asked_at > REPLY_SECONDS:
            self._full_since = now
        self._asked_at = now
        try:
            if await self._purge(
                waits_for_others=now - self._full_since < OTHER_CONSUMER_WAIT_SECONDS
            ):
                self._full_since, self._has_failed = now, False
        except Error as error:
            if not self._has_failed:
                log.error("The NATS store is full, and %s cannot be purged (%s).", STREAM, error)
            self._has_failed = True

    async def _purge(self, *, waits_for_others: bool) -> bool:
        """Delete the acknowledged batches, and return whether there were any to delete.

        With `waits_for_others`, every consumer must have acknowledged a batch, not only this
        detector's. The last acknowledged batch stays, because it shows after a restart that the
        stream has not been replaced.
        """
        consumers = await self._jetstream.consumers_info(STREAM)
        relevant = [one for one in consumers if waits_for_others or one.name == self._consumer]
        saved = min(map(_last_acknowledged, relevant), default=0)
        if saved <= (await self._jetstream.stream_info(STREAM)).state.first_seq:
            return False
        await self._jetstream.purge_stream(STREAM, seq=saved)
        log.warning("The NATS store was full, so the batches before #%d were deleted.", saved)
        return True


def _last_acknowledged(consumer: ConsumerInfo) -> int:
    """Return the stream sequence number up to which a consumer has acknowledged, or 0."""
    floor = consumer.ack_floor
    return floor.stream_seq if floor and floor.consumer_seq else 0
