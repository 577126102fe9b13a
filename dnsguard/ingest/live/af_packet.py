"""Live capture through an AF_PACKET ring of version TPACKET_V3 (packet(7), packet_mmap.rst)."""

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
from dnsguard.ingest.sink import has_room_for_record
from dnsguard.ingest.stats import LOST
from dnsguard.jit import Bytes, kernel
from dnsguard.jit.primitives import load

log = logging.getLogger(__name__)

_ALL_PROTOCOLS, _SOL_PACKET, _SO_ATTACH_FILTER = 3, 263, 26
_ADD_MEMBERSHIP, _RX_RING, _STATISTICS, _VERSION = 1, 5, 6, 10
_PROMISCUOUS, _TPACKET_V3, _STATUS_USER = 1, 2, 1
_GET_FLAGS, _IS_UP, _IS_RUNNING = 0x8913, 0x1, 0x40  # netdevice(7).
_BLOCK, _FRAME, _STATUS_AT = 2**18, 2**11, 8
_BLOCK_TIMEOUT_MS = 50  # A quiet link's packets are handed over after at most twice this.
_SETTLED = SECOND // 2  # A packet this old has left the kernel.


@kernel
def _list_block(block: Bytes, frames: Frames) -> int:
    """Read a `tpacket_block_desc`, and each `tpacket3_hdr` and `sockaddr_ll` that it leads to."""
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
    """Refuse at once what `PacketRing` would refuse."""
    names = [EVERY_INTERFACE, *(name for _, name in socket.if_nameindex())]
    if interface not in names:
        raise InputError(f"There is no interface {interface!r}. Give one of: {', '.join(names)}.")
    _packet_socket(0).close()


class PacketRing(LiveSource):
    is_in_order = True

    def __init__(self, interface: str, ports: Sequence[int], size_mib: int) -> None:
        super().__init__(interface, ports)
        self._frames, self._reassembly = np.empty(_BLOCK // 64, FRAME), ReassemblyTable.empty()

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
        self._index, self._trouble = 0, ""
        self._follow_link()

    def read(self) -> Iterator[Batch]:
        self._follow_link()
        if time.time_ns() < self.watermark:  # The clock went back, so no piece would ever time out.
            self.watermark = time.time_ns() - _SETTLED
            yield from self._give_up_pieces()
        yield from self._drain()

    def close(self) -> Iterator[Batch]:
        with self._socket:
            time.sleep(3 * _BLOCK_TIMEOUT_MS / 1000)
            yield from self._drain()
        yield from self._give_up_pieces()
        yield self.with_corrected_times(self.sink.take())

    def _give_up_pieces(self) -> Iterator[Batch]:
        return self._read(self._blocks[0], self._frames[:0], NEVER)

    def _drain(self) -> Iterator[Batch]:
        for _ in range(len(self._blocks)):  # One lap at most, so that a flood cannot bar a stop.
            block, now = self._blocks[self._next], time.time_ns()
            if not self._statuses[self._next] & _STATUS_USER:
                self.watermark = now - _SETTLED
                yield from self._read(block, self._frames[:0], self.watermark)
                break
            frames = self._frames[: _list_block(block, self._frames)]
            yield from self._read(block, frames, 0)
            self.watermark = (
                min(int(frames["time"].max(initial=self.watermark + _SETTLED)), now) - _SETTLED
            )
            self._statuses[self._next], self._next = 0, (self._next + 1) % len(self._blocks)
        # Reading the statistics zeroes them.
        _, drops, _ = struct.unpack("3I", self._socket.getsockopt(_SOL_PACKET, _STATISTICS, 12))
        self.stats.counts[LOST] += drops
        yield self.with_corrected_times(self.sink.take())

    def _read(self, block: np.ndarray, frames: np.ndarray, settled: int) -> Iterator[Batch]:
        while True:
            frames = frames[
                read_frames(block, frames, self.watermark, settled, self.sink, self._reassembly) :
            ]
            if has_room_for_record(self.sink):
                return
            yield self.with_corrected_times(self.sink.take())

    def _follow_link(self) -> None:
        trouble = "" if self.name == EVERY_INTERFACE else self._link_trouble()
        if trouble and trouble != self._trouble:
            log.warning("%s %s. Capture resumes when it is back.", self.name, trouble)
        elif self._trouble and not trouble:
            log.info("%s is back, and capture goes on.", self.name)
        if trouble and self.is_up:
            self.stats.counts[LOST] += 1  # How many is unknown, but the bound is degraded.
        self._trouble, self.is_up = trouble, not trouble

    def _link_trouble(self) -> str:
        """What is wrong, if anything, once the socket is bound to what now has the name."""
        try:
            index = socket.if_nametoindex(self.name)
            # The kernel unbinds the socket from an interface that goes, whose index may return.
            if index != self._index or not self._socket.getsockname()[0]:
                self._socket.bind((self.name, _ALL_PROTOCOLS))
                membership = struct.pack("iHH8x", index, _PROMISCUOUS, 0)
                self._socket.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, membership)
                self._index = index
            reply = fcntl.ioctl(self._socket, _GET_FLAGS, struct.pack("40s", self.name.encode()))
        except OSError:
            return "is gone"
        (flags,) = struct.unpack_from("H", reply, 16)
        was_down = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)  # Since last asked.
        if was_down or not flags & _IS_UP:
            return "is down"
        return "" if flags & _IS_RUNNING else "has no carrier"
