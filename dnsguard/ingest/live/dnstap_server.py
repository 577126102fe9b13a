"""Listens on a socket for dnstap from many resolvers.

A sender that breaks the protocol loses only its own connection.
"""

import errno
import logging
import os
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dnsguard.core.batch import Batch
from dnsguard.errors import InputError
from dnsguard.ingest.dnstap import FrameStream
from dnsguard.ingest.live.source import WRITING_DELAY, LiveSource
from dnsguard.ingest.reader import fallback_notes
from dnsguard.ingest.sink import begin_record
from dnsguard.ingest.stats import CUT_SHORT, MALFORMED
from dnsguard.ingest.stream import CorruptInputError

log = logging.getLogger(__name__)

MAX_SENDERS = 256
HANDSHAKE_SECONDS = 10
_READ_BYTES = 2**18
_MAX_READ_SECONDS = 0.1  # One call of `read` keeps receiving for about this long at most.
# How long `read` waits for more data. A socket's buffer is small, so a busy sender must be read
# often.
_REFILL_SECONDS = 0.002
_WARNING_SECONDS = 10
# Warnings about a new sender wait this long. A resolver queries the root servers before any client
# queries it, so at first it seems to log only its own queries.
_STARTING_SECONDS = 60


@dataclass
class _Sender:
    name: str
    frames: FrameStream = field(default_factory=FrameStream)
    connected_at: float = field(default_factory=time.monotonic)
    unread: bytes = b""  # The start of a frame that has not fully arrived.


class DnstapServer(LiveSource):
    """A live source that accepts dnstap connections on a Unix or TCP socket."""

    is_log = True

    def __init__(self, address: Path | tuple[str, int]) -> None:
        super().__init__(str(address) if isinstance(address, Path) else "{}:{}".format(*address))
        try:
            self._server = _listen(address)
        except OSError as error:
            raise InputError(
                f"Cannot listen for dnstap at {self.name}: {error.strerror or error}. "
                "Give another --dnstap."
            ) from None
        self._server.setblocking(False)
        self._address, self._senders = address, dict[socket.socket, _Sender]()
        self._selector, self._warned_at = selectors.DefaultSelector(), -np.inf
        self._selector.register(self._server, selectors.EVENT_READ)

    def notes(self) -> list[str]:
        cutoff = time.monotonic() - _STARTING_SECONDS
        senders = (sender for sender in self._senders.values() if sender.connected_at < cutoff)
        return [note for sender in senders for note in fallback_notes(sender.frames.best)]

    def read(self) -> Iterator[Batch]:
        """Accept senders, yield their queries, and drop any that are slow to start their stream."""
        started, timeout = time.monotonic(), 0.0
        self.watermark = time.time_ns() - WRITING_DELAY
        while time.monotonic() < started + _MAX_READ_SECONDS:
            if not (ready := [key.fileobj for key, _ in self._selector.select(timeout)]):
                break
            for connection in [one for one in self._senders if one in ready]:
                yield from self._receive(connection)
            if self._server in ready:
                self._accept()
            timeout = _REFILL_SECONDS
        for connection, sender in list(self._senders.items()):
            if not sender.frames.has_started and sender.connected_at < started - HANDSHAKE_SECONDS:
                self._drop(connection, f"it sent no START in {HANDSHAKE_SECONDS} s")
        yield self.with_corrected_times(self.sink.take())

    def close(self) -> Iterator[Batch]:
        yield from self.read()
        self._selector.close()
        for connection in (*self._senders, self._server):
            connection.close()
        if isinstance(self._address, Path):
            self._address.unlink(missing_ok=True)

    def _accept(self) -> None:
        """Accept one waiting connection, and drop it at once if that passes MAX_SENDERS."""
        with suppress(BlockingIOError, ConnectionError):
            connection, peer = self._server.accept()
            connection.setblocking(False)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            self._senders[connection] = _Sender(peer[0] if isinstance(peer, tuple) else "this host")
            self._selector.register(connection, selectors.EVENT_READ)
            if len(self._senders) > MAX_SENDERS:
                self._drop(connection, f"the limit is {MAX_SENDERS} senders")

    def _receive(self, connection: socket.socket) -> Iterator[Batch]:
        """Parse what one sender has sent, and answer its handshake. Drop the sender on an error."""
        sender = self._senders[connection]
        try:
            if not (received := connection.recv(_READ_BYTES)):
                raise ConnectionResetError
            data = np.frombuffer(sender.unread + received, np.uint8)
            while taken := sender.frames.scan(data, time.time_ns(), self.sink):
                data = data[taken:]
                if not begin_record(self.sink):
                    yield self.with_corrected_times(self.sink.take())
            sender.unread, replies, sender.frames.replies = (
                data.tobytes(),
                sender.frames.replies,
                b"",
            )
            if replies:
                connection.sendall(replies)
        except CorruptInputError as error:
            self.stats.counts[MALFORMED] += 1
            self._drop(connection, str(error))
        except OSError:
            self.stats.counts[CUT_SHORT] += bool(sender.unread)
            self._drop(connection)

    def _drop(self, connection: socket.socket, fault: str = "") -> None:
        """Close a sender's connection, and log the fault, if any, with a rate limit."""
        sender = self._senders.pop(connection)
        self._selector.unregister(connection)
        connection.close()
        if fault and time.monotonic() > self._warned_at + _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("Closed a dnstap connection from %s: %s.", sender.name, fault)


def _listen(address: Path | tuple[str, int]) -> socket.socket:
    """Return a listening TCP or Unix socket, replacing a stale Unix socket file."""
    if not isinstance(address, Path):
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        return socket.create_server(address, family=family)
    if address.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            # Nothing listens, so the socket file is left over from a crash.
            if probe.connect_ex(os.fspath(address)) == errno.ECONNREFUSED:
                address.unlink()
    server = socket.socket(socket.AF_UNIX)
    try:
        server.bind(os.fspath(address))
        address.chmod(0o660)  # Anyone who can write to the socket can forge queries.
        server.listen()
    except OSError:
        server.close()
        raise
    return server
