"""Captures packets through a TPACKET_V3 AF_PACKET ring (packet(7), packet_mmap.rst)."""

import ctypes
import fcntl
import logging
import mmap
import socket
import struct
import time
from collections.abc import Iterator, Sequence

import numpy as np

from dnsguard.config import EVERY_INTERFACE
from dnsguard.core.batch import Batch
from dnsguard.core.times import NEVER, SECOND
from dnsguard.errors import InputError
from dnsguard.ingest.live.bpf import ETHERNET_HARDWARE, LOOPBACK_HARDWARE, dns_filter
from dnsguard.ingest.live.source import LiveSource
from dnsguard.ingest.packets.decode import FRAME, Frames, read_frames
from dnsguard.ingest.packets.protocols import BARE_IP_LINK, ETHERNET_LINK
from dnsguard.ingest.packets.reassembly import ReassemblyTable
from dnsguard.ingest.sink import begin_record
from dnsguard.ingest.stats import LOST
from dnsguard.jit import Bytes, kernel
from dnsguard.jit.primitives import load

log = logging.getLogger(__name__)

_ALL_PROTOCOLS, _SOL_PACKET, _SO_ATTACH_FILTER = 3, 263, 26
_ADD_MEMBERSHIP, _RX_RING, _STATISTICS, _VERSION = 1, 5, 6, 10
_PROMISCUOUS, _TPACKET_V3, _STATUS_USER = 1, 2, 1
_GET_FLAGS, _IS_UP, _IS_RUNNING = 0x8913, 0x1, 0x40  # netdevice(7).
_BLOCK, _FRAME, _STATUS_AT = 2**18, 2**11, 8
_BLOCK_TIMEOUT_MS = 50  # On a quiet link, the kernel delivers a packet within twice this time.
_DELIVERY_DELAY = SECOND // 2  # The kernel has delivered every packet that is this old.


@kernel
def _list_block(block: Bytes, frames: Frames) -> int:
    """Fill `frames` with the packets in one block of the ring, and return how many.

    The offsets are those of the kernel's `tpacket_block_desc`, `tpacket3_hdr` and `sockaddr_ll`.
    """
    at, count = load(block, 16, 4), load(block, 12, 4)
    for index in range(count):
        frame, start = frames[index], at + load(block, at + 24, 2)
        frame["time"] = load(block, at + 4, 4) * SECOND + load(block, at + 8, 4)
        frame["start"], frame["end"] = start, start + load(block, at + 12, 4)
        frame["link"] = ETHERNET_LINK
        if load(block, at + 56, 2) not in (ETHERNET_HARDWARE, LOOPBACK_HARDWARE):
            frame["start"], frame["link"] = at + load(block, at + 26, 2), BARE_IP_LINK
        at += load(block, at, 4)
    return count


def _packet_socket(protocol: int) -> socket.socket:
    try:
        return socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(protocol))
    except PermissionError:
        raise InputError(
            "Capturing needs the capability CAP_NET_RAW. Use systemd/dnsguard.service, or sudo."
        ) from None


def check_interface(interface: str) -> None:
    """Raise InputError if the interface does not exist or the process lacks CAP_NET_RAW."""
    names = [EVERY_INTERFACE, *(name for _, name in socket.if_nameindex())]
    if interface not in names:
        raise InputError(f"There is no interface {interface!r}. Give one of: {', '.join(names)}.")
    _packet_socket(0).close()


class PacketRing(LiveSource):
    """A live source that captures DNS traffic from one network interface, or from all."""

    is_in_order = True

    def __init__(self, interface: str, ports: Sequence[int], size_mib: int) -> None:
        super().__init__(interface, ports)
        self._frames, self._reassembly = np.empty(_BLOCK // 64, FRAME), ReassemblyTable.empty()

        # A socket for a single interface starts with protocol 0, so that it receives nothing until
        # the filter and the ring are ready.
        self._socket = _packet_socket(_ALL_PROTOCOLS if interface == EVERY_INTERFACE else 0)
        program = ctypes.create_string_buffer(code := dns_filter(ports))
        sock_fprog = struct.pack("HP", len(code) // 8, ctypes.addressof(program))
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, sock_fprog)
        self._socket.setsockopt(_SOL_PACKET, _VERSION, _TPACKET_V3)
        size = size_mib * 2**20
        request = (_BLOCK, size // _BLOCK, _FRAME, size // _FRAME, _BLOCK_TIMEOUT_MS, 0, 0)
        self._socket.setsockopt(_SOL_PACKET, _RX_RING, struct.pack("7I", *request))
        memory = np.frombuffer(mmap.mmap(self._socket.fileno(), size), np.uint8)
        self._blocks, self._next = memory.reshape(-1, _BLOCK), 0
        self._statuses = self._blocks.view(np.uint32)[:, _STATUS_AT // 4]
        self._index, self._problem = 0, ""
        self._check_link()

    def read(self) -> Iterator[Batch]:
        self._check_link()
        # The system clock was set back, so data that awaits reassembly would never time out.
        if time.time_ns() < self.watermark:
            self.watermark = time.time_ns() - _DELIVERY_DELAY
            yield from self._flush_reassembly()
        yield from self._drain()

    def close(self) -> Iterator[Batch]:
        with self._socket:
            time.sleep(3 * _BLOCK_TIMEOUT_MS / 1000)
            yield from self._drain()
        yield from self._flush_reassembly()
        yield self.with_corrected_times(self.sink.take())

    def _flush_reassembly(self) -> Iterator[Batch]:
        """Time out every incomplete TCP stream and fragmented datagram."""
        return self._read(self._blocks[0], self._frames[:0], NEVER)

    def _drain(self) -> Iterator[Batch]:
        """Yield the queries in the ring's ready blocks; advance the watermark and count drops."""
        # Go round the ring at most once, so that a flood cannot prevent a shutdown.
        for _ in range(len(self._blocks)):
            block, now = self._blocks[self._next], time.time_ns()
            if not self._statuses[self._next] & _STATUS_USER:
                self.watermark = now - _DELIVERY_DELAY
                yield from self._read(block, self._frames[:0], self.watermark)
                break
            frames = self._frames[: _list_block(block, self._frames)]
            yield from self._read(block, frames, 0)
            self.watermark = (
                min(int(frames["time"].max(initial=self.watermark + _DELIVERY_DELAY)), now)
                - _DELIVERY_DELAY
            )
            self._statuses[self._next], self._next = 0, (self._next + 1) % len(self._blocks)
        # Reading the statistics zeroes them.
        _, drops, _ = struct.unpack("3I", self._socket.getsockopt(_SOL_PACKET, _STATISTICS, 12))
        self.stats.counts[LOST] += drops
        yield self.with_corrected_times(self.sink.take())

    def _read(self, block: np.ndarray, frames: np.ndarray, expiry_time: int) -> Iterator[Batch]:
        """Decode frames, yielding a batch whenever the sink fills. The rest stays in the sink."""
        while True:
            frames = frames[
                read_frames(
                    block, frames, self.watermark, expiry_time, self.sink, self._reassembly
                ) :
            ]
            if begin_record(self.sink):
                return
            yield self.with_corrected_times(self.sink.take())

    def _check_link(self) -> None:
        """Update `is_up` from the interface's state, log changes, and count an outage as loss."""
        problem = "" if self.name == EVERY_INTERFACE else self._bind_and_diagnose()
        if problem and problem != self._problem:
            log.warning("%s %s. Capture resumes when it is back.", self.name, problem)
        elif self._problem and not problem:
            log.info("%s is back, and capture goes on.", self.name)
        if problem and self.is_up:
            # The number of lost queries is unknown, but any loss marks the bound as degraded.
            self.stats.counts[LOST] += 1
        self._problem, self.is_up = problem, not problem

    def _bind_and_diagnose(self) -> str:
        """Bind the socket to the named interface if needed; return the link's problem, or ""."""
        try:
            index = socket.if_nametoindex(self.name)
            # The kernel unbinds the socket when its interface is removed, and a new interface may
            # get the same index.
            if index != self._index or not self._socket.getsockname()[0]:
                self._socket.bind((self.name, _ALL_PROTOCOLS))
                membership = struct.pack("iHH8x", index, _PROMISCUOUS, 0)
                self._socket.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, membership)
                self._index = index
            reply = fcntl.ioctl(self._socket, _GET_FLAGS, struct.pack("40s", self.name.encode()))
        except OSError:
            return "is gone"
        (flags,) = struct.unpack_from("H", reply, 16)
        # SO_ERROR is set if the link went down at any time since the previous check.
        was_down = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if was_down or not flags & _IS_UP:
            return "is down"
        return "" if flags & _IS_RUNNING else "has no carrier"
