"""Live capture through an AF_PACKET ring of version TPACKET_V3 (packet(7), packet_mmap.rst)."""

import ctypes
import errno
import logging
import mmap
import socket
import struct
import time
from collections.abc import Iterator, Sequence

import numpy as np

from dnsguard.errors import InputError
from dnsguard.ingest.filter import ETHERNET_HARDWARE, LOOPBACK_HARDWARE, dns_filter
from dnsguard.ingest.packet import BARE_IP, ETHERNET, read_frame
from dnsguard.ingest.sink import BATCH_ROWS, ROWS, TEXT, Sink, Tally, port_table
from dnsguard.kernels import Bytes, kernel
from dnsguard.kernels.primitives import load
from dnsguard.records import SECOND, Batch

log = logging.getLogger(__name__)

EVERY_INTERFACE = "any"
_ALL_PROTOCOLS, _SOL_PACKET, _SO_ATTACH_FILTER = 3, 263, 26
_ADD_MEMBERSHIP, _RX_RING, _STATISTICS, _VERSION = 1, 5, 6, 10
_PROMISCUOUS, _TPACKET_V3, _STATUS_USER = 1, 2, 1
_BLOCK, _FRAME, _STATUS_AT = 2**18, 2**11, 8
_BLOCK_TIMEOUT_MS = 50  # A quiet link's packets are handed over after at most twice this.
_PAUSE_SECONDS = 0.05
_SETTLED = SECOND // 2  # A packet this old has left the kernel.


@kernel
def _scan_block(block: Bytes, sink: Sink) -> int:
    """Read a `tpacket_block_desc`, and each `tpacket3_hdr` and `sockaddr_ll` that it leads to."""
    at = load(block, 16, 4)
    for _ in range(load(block, 12, 4)):
        time = load(block, at + 4, 4) * SECOND + load(block, at + 8, 4)
        start, link = at + load(block, at + 24, 2), ETHERNET
        end = start + load(block, at + 12, 4)
        if load(block, at + 56, 2) not in (ETHERNET_HARDWARE, LOOPBACK_HARDWARE):
            start, link = at + load(block, at + 26, 2), BARE_IP
        sink.counts[read_frame(block, start, end, link, time, sink)] += 1
        at += load(block, at, 4)
    return 0


def _packet_socket(protocol: int) -> socket.socket:
    try:
        return socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(protocol))
    except PermissionError:
        raise InputError(
            "Capturing needs the capability CAP_NET_RAW. Use systemd/dnsguard.service, or sudo."
        ) from None


def check_interface(interface: str) -> None:
    """Refuse at once what `Ring` would refuse."""
    names = [EVERY_INTERFACE, *(name for _, name in socket.if_nameindex())]
    if interface not in names:
        raise InputError(f"There is no interface {interface!r}. Give one of: {', '.join(names)}.")
    _packet_socket(0).close()


class Ring:
    def __init__(self, interface: str, ports: Sequence[int], size_mib: int) -> None:
        self.interface, self.tally, self.dropped = interface, Tally(), 0
        self._ports, self._is_stopping = port_table(ports), False

        # Bound to one interface, it takes no protocol until the filter and the ring are ready.
        self._socket = _packet_socket(_ALL_PROTOCOLS if interface == EVERY_INTERFACE else 0)
        program = ctypes.create_string_buffer(code := dns_filter(ports))
        described = struct.pack("HP", len(code) // 8, ctypes.addressof(program))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, described)
        self._socket.setsockopt(_SOL_PACKET, _VERSION, _TPACKET_V3)
        size = size_mib * 2**20
        request = (_BLOCK, size // _BLOCK, _FRAME, size // _FRAME, _BLOCK_TIMEOUT_MS, 0, 0)
        self._socket.setsockopt(_SOL_PACKET, _RX_RING, struct.pack("7I", *request))
        memory = np.frombuffer(mmap.mmap(self._socket.fileno(), size), np.uint8)
        self._blocks, self._next = memory.reshape(-1, _BLOCK), 0
        self._statuses = self._blocks.view(np.uint32)[:, _STATUS_AT // 4]
        if interface != EVERY_INTERFACE:
            self._socket.bind((interface, _ALL_PROTOCOLS))
            membership = struct.pack("iHH8x", socket.if_nametoindex(interface), _PROMISCUOUS, 0)
            self._socket.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, membership)

    def stop(self) -> None:
        """End the batches once all that was captured is read. A signal handler may call it."""
        self._is_stopping = True

    def __iter__(self) -> Iterator[Batch]:
        """A batch about 20 times a second, even an empty one, so that time moves on."""
        with self._socket:
            while not self._is_stopping:
                time.sleep(_PAUSE_SECONDS)  # Larger batches cost less than waking for each block.
                yield from self._drain()
                self._check_link()
            time.sleep(3 * _BLOCK_TIMEOUT_MS / 1000)
            yield from self._drain()

    def _drain(self) -> Iterator[Batch]:
        sink, until = Sink.empty(self.tally, self._ports), 0
        for _ in range(len(self._blocks)):  # One lap at most, so that a flood cannot bar a stop.
            now = time.time_ns()
            if not self._statuses[self._next] & _STATUS_USER:
                until = now - _SETTLED
                break
            _scan_block(self._blocks[self._next], sink)
            self._statuses[self._next], self._next = 0, (self._next + 1) % len(self._blocks)
            # A block holds under 4,096 frames, and yields less text than its own size.
            if sink.filled[ROWS] > BATCH_ROWS - 4096 or sink.filled[TEXT] > len(sink.text) - _BLOCK:
                yield sink.batch()
                sink = Sink.empty(self.tally, self._ports)
        # Reading the statistics zeroes them.
        _, drops, _ = struct.unpack("3I", self._socket.getsockopt(_SOL_PACKET, _STATISTICS, 12))
        self.dropped += drops
        yield sink.batch(until)

    def _check_link(self) -> None:
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ENETDOWN:
            log.warning("%s is down. Capture resumes when it is up.", self.interface)
        if self.interface != EVERY_INTERFACE and not self._socket.getsockname()[0]:
            raise OSError(errno.ENODEV, f"The interface {self.interface} is gone")
