"""Reads pcap and pcapng files (draft-ietf-opsawg-pcap, draft-ietf-opsawg-pcapng)."""

import struct
from typing import Annotated

import numpy as np

from dnsguard.core.times import NEVER, SECOND
from dnsguard.ingest.magic import PCAP_MAGICS, PCAPNG_SECTION, pcapng_byte_order
from dnsguard.ingest.packets.decode import FRAME, Frames, read_frames
from dnsguard.ingest.packets.protocols import LINK_TYPES
from dnsguard.ingest.packets.reassembly import ReassemblyTable
from dnsguard.ingest.reader import FormatReader
from dnsguard.ingest.sink import BATCH_ROWS, Sink
from dnsguard.ingest.stats import MALFORMED, NO_TIME
from dnsguard.ingest.stream import MAX_RECORD, CorruptInputError, Stream
from dnsguard.jit import Bytes, inline, kernel
from dnsguard.jit.primitives import big_endian_16, big_endian_32, load

_INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _PACKET = 1, 2, 3, 6
_TIME_RESOLUTION, _TIME_OFFSET = 9, 14
MAX_INTERFACES = 2**12
_LAST_SECOND = 2**32

_INTERFACE_ROW = np.dtype(
    [("link", "i8"), ("snap_length", "i8"), ("units_per_second", "i8"), ("offset_seconds", "i8")]
)
_Interfaces = Annotated[np.ndarray, _INTERFACE_ROW]


@inline
def _read_u32(data: np.ndarray, at: int, is_big_endian: int) -> int:
    """Return the unsigned 32-bit integer at `at`, in the file's byte order."""
    return big_endian_32(data, at) if is_big_endian else load(data, at, 4)


@kernel
def _list_pcap(
    data: Bytes, is_big_endian: int, link: int, unit: int, header: int, frames: Frames
) -> int:
    """Fill `frames` with the complete pcap records at the start of `data`; return how many.

    `unit` is the nanoseconds in a timestamp's fractional unit, and `header` is the size of a
    record's header.
    """
    at = count = 0
    while at + header <= len(data) and count < len(frames):
        size = _read_u32(data, at + 8, is_big_endian)
        end = at + header + size
        if end > len(data) or size > MAX_RECORD:
            break
        time = (
            _read_u32(data, at, is_big_endian) * SECOND
            + _read_u32(data, at + 4, is_big_endian) * unit
        )
        frame = frames[count]
        frame["time"], frame["start"], frame["link"] = time, at + header, link
        frame["end"] = frame["next"] = at = end
        count += 1
    return count


@kernel
def _list_pcapng(
    data: Bytes, is_big_endian: int, interfaces: _Interfaces, time: int, frames: Frames
) -> int:
    """Fill `frames` with the complete packet blocks at the start of `data`; return how many.

    Listing stops at a block of another type. `time` is the previous packet's timestamp, or -1.
    """
    at = count = 0
    while at + 12 <= len(data) and count < len(frames):
        kind, size = _read_u32(data, at, is_big_endian), _read_u32(data, at + 4, is_big_endian)
        is_whole = 12 <= size <= min(MAX_RECORD, len(data) - at)
        if kind not in (_PACKET, _SIMPLE_PACKET, _OLD_PACKET) or not is_whole:
            break
        if _read_u32(data, at + size - 4, is_big_endian) != size:
            break
        frame = frames[count]
        frame["time"], frame["next"] = time, at + size
        frame["link"] = _describe_block(data, at, size, is_big_endian, interfaces, frame)
        at, count, time = at + size, count + 1, frame["time"]
    return count


@inline
def _describe_block(
    data: np.ndarray, at: int, size: int, is_big_endian: int, interfaces: np.ndarray, frame: np.void
) -> int:
    """Set a frame's bounds and time from a pcapng packet block, and return its link type.

    For a block that cannot be used, return -MALFORMED or -NO_TIME.
    """
    kind = _read_u32(data, at, is_big_endian)
    if size < (16 if kind == _SIMPLE_PACKET else 32) or not len(interfaces):
        return -MALFORMED
    # A Simple Packet Block has no timestamp, so the frame keeps the previous packet's time.
    if kind == _SIMPLE_PACKET:
        captured = min(
            _read_u32(data, at + 8, is_big_endian), size - 16, interfaces[0]["snap_length"]
        )
        frame["start"], frame["end"] = at + 12, at + 12 + captured
        return int(interfaces[0]["link"]) if frame["time"] >= 0 else -NO_TIME
    number, captured = (
        _read_u32(data, at + 8, is_big_endian),
        _read_u32(data, at + 20, is_big_endian),
    )
    if kind == _OLD_PACKET:
        number = big_endian_16(data, at + 8) if is_big_endian else load(data, at + 8, 2)
    if number >= len(interfaces) or captured > size - 32:
        return -MALFORMED
    interface, high = interfaces[number], _read_u32(data, at + 12, is_big_endian)
    if high >= 2**31:
        return -NO_TIME
    units = high << 32 | _read_u32(data, at + 16, is_big_endian)
    whole, part = divmod(units, interface["units_per_second"])
    seconds = whole + interface["offset_seconds"]
    if not 0 <= seconds < _LAST_SECOND:
        return -NO_TIME
    frame["time"] = seconds * SECOND + int(part * (SECOND / interface["units_per_second"]))
    frame["start"], frame["end"] = at + 28, at + 28 + captured
    return int(interface["link"])


class _Capture(FormatReader):
    """The base of both capture readers: decodes frames, and reassembles fragments and TCP."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.links, self.time = set[int](), -1
        self.frames, self._reassembly = np.empty(BATCH_ROWS, FRAME), ReassemblyTable.empty()

    def read_listed(self, count: int, sink: Sink) -> int:
        """Decode up to `count` of `self.frames`, and return how many input bytes they covered."""
        done = read_frames(self.stream.data, self.frames[:count], 0, 0, sink, self._reassembly)
        if not done:
            return 0
        self.time = int(self.frames[done - 1]["time"])
        return int(self.frames[done - 1]["next"])

    def flush(self, sink: Sink) -> None:
        """Time out all incomplete streams and datagrams, because the input has ended."""
        read_frames(self.stream.data, self.frames[:0], self.time, NEVER, sink, self._reassembly)

    def notes(self) -> list[str]:
        unknown = ", ".join(map(str, sorted(self.links - set(LINK_TYPES))))
        return [f"Link type {unknown} is not supported."] if unknown else []


class Pcap(_Capture):
    """A reader of classic pcap files."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        header = stream.need(24)
        if len(header) < 24:
            raise CorruptInputError("it ends inside the file header")
        self.is_big_endian = header[0] == 0xA1
        magic, link = struct.unpack(">I16xI" if self.is_big_endian else "<I16xI", header)
        self.link, self._record_format = link & 0xFFFF, PCAP_MAGICS[magic]
        self.links.add(self.link)
        stream.consume(24)

    def scan(self, sink: Sink) -> int:
        data = self.stream.data
        count = _list_pcap(data, self.is_big_endian, self.link, *self._record_format, self.frames)
        if count:
            return self.read_listed(count, sink)
        if len(data) >= 16:
            _check_size(_read_u32(data, 8, self.is_big_endian), 0)
        return 0


class Pcapng(_Capture):
    """A reader of pcapng files."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.order, self.interfaces = "<", np.zeros(0, _INTERFACE_ROW)

    def scan(self, sink: Sink) -> int:
        """Parse a run of packet blocks or one other block. Return the bytes used, or 0 for none."""
        data = self.stream.data
        if count := _list_pcapng(data, self.order == ">", self.interfaces, self.time, self.frames):
            return self.read_listed(count, sink)
        if len(data) < 12:
            return 0
        if load(data, 0, 4) == PCAPNG_SECTION:
            if (order := pcapng_byte_order(data[:12].tobytes())) is None:
                raise CorruptInputError("a section has no byte order")
            self.order, self.interfaces = order, self.interfaces[:0]
        kind, size = struct.unpack_from(self.order + "II", data.data)
        _check_size(size, 20 if kind == _INTERFACE else 12)
        if size > len(data):
            return 0
        if struct.unpack_from(self.order + "I", data.data, size - 4) != (size,):
            raise CorruptInputError("the two lengths of a block differ")
        if kind == _INTERFACE:
            self._add_interface(data[8 : size - 4].tobytes())
        return int(size)

    def _add_interface(self, body: bytes) -> None:
        """Record the link type, snap length and clock of an Interface Description Block."""
        link, snap_length = struct.unpack_from(self.order + "H2xI", body)
        units_per_second, offset, at = 10**6, 0, 8
        while at + 4 <= len(body):
            code, length = struct.unpack_from(self.order + "HH", body, at)
            value = body[at + 4 : at + 4 + length]
            if code == _TIME_RESOLUTION and len(value) == 1:
                units_per_second = (2 if value[0] & 0x80 else 10) ** (value[0] & 0x7F)
            elif code == _TIME_OFFSET and len(value) == 8:
                (offset,) = struct.unpack(self.order + "q", value)
            at += 4 + length + -length % 4
        if units_per_second >= 2**63 or abs(offset) >= _LAST_SECOND:
            raise CorruptInputError("an interface has an impossible clock")
        if len(self.interfaces) == MAX_INTERFACES:
            raise CorruptInputError(f"a section has more than {MAX_INTERFACES:,} interfaces")
        row = np.array(
            [(link, snap_length or MAX_RECORD, units_per_second, offset)], _INTERFACE_ROW
        )
        self.interfaces = np.concatenate([self.interfaces, row])
        self.links.add(link)


def _check_size(size: int, minimum: int) -> None:
    """Raise CorruptInputError unless a record's size is between `minimum` and MAX_RECORD."""
    if not minimum <= size <= MAX_RECORD:
        raise CorruptInputError(f"a record claims {size:,} bytes, and the limit is {MAX_RECORD:,}")
