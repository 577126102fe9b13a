"""pcap and pcapng files (draft-ietf-opsawg-pcap, draft-ietf-opsawg-pcapng)."""

import struct
from typing import Annotated

import numpy as np

from dnsguard.ingest.packet import LINK_TYPES, read_frame
from dnsguard.ingest.sink import MALFORMED, NO_TIME, Sink, has_room
from dnsguard.ingest.stream import MAX_RECORD, DamagedError, Stream
from dnsguard.kernels import Bytes, helper, kernel
from dnsguard.kernels.primitives import big_endian_16, big_endian_32, load
from dnsguard.records import SECOND

_PCAP_MAGICS = {0xA1B2C3D4: 1000, 0xA1B23C4D: 1}  # To the nanoseconds in a unit of time.
_SECTION, _INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _PACKET = 0x0A0D0D0A, 1, 2, 3, 6
_BYTE_ORDER_MAGIC = 0x1A2B3C4D
_TIME_RESOLUTION, _TIME_OFFSET = 9, 14
_MAX_INTERFACES = 2**12
_LAST_SECOND = 2**32

_INTERFACE_ROW = np.dtype([("link", "i8"), ("units_per_second", "i8"), ("offset_seconds", "i8")])
_Interfaces = Annotated[np.ndarray, _INTERFACE_ROW]


@helper
def _word(data: np.ndarray, at: int, is_big_endian: int) -> int:
    return big_endian_32(data, at) if is_big_endian else load(data, at, 4)


@kernel
def _scan_pcap(data: Bytes, is_big_endian: int, link: int, unit: int, sink: Sink) -> int:
    """Read whole records, and return how many bytes they took."""
    at = 0
    while at + 16 <= len(data) and has_room(sink):
        size = _word(data, at + 8, is_big_endian)
        end = at + 16 + size
        if end > len(data) or size > MAX_RECORD:
            break
        time = _word(data, at, is_big_endian) * SECOND + _word(data, at + 4, is_big_endian) * unit
        sink.counts[read_frame(data, at + 16, end, link, time, sink)] += 1
        at = end
    return at


@kernel
def _scan_pcapng(data: Bytes, is_big_endian: int, interfaces: _Interfaces, sink: Sink) -> int:
    """Read whole blocks up to one that describes the file, and return how many bytes they took."""
    at = 0
    while at + 12 <= len(data) and has_room(sink):
        kind, size = _word(data, at, is_big_endian), _word(data, at + 4, is_big_endian)
        if kind in (_SECTION, _INTERFACE) or size < 12 or size > min(MAX_RECORD, len(data) - at):
            break
        if _word(data, at + size - 4, is_big_endian) != size:
            break
        if kind == _SIMPLE_PACKET:
            sink.counts[NO_TIME] += 1
        elif kind in (_PACKET, _OLD_PACKET):
            sink.counts[_read_block(data, at, size, is_big_endian, interfaces, sink)] += 1
        at += size
    return at


@helper
def _read_block(
    data: np.ndarray, at: int, size: int, is_big_endian: int, interfaces: np.ndarray, sink: Sink
) -> int:
    if size < 32:
        return MALFORMED
    number, captured = _word(data, at + 8, is_big_endian), _word(data, at + 20, is_big_endian)
    if _word(data, at, is_big_endian) == _OLD_PACKET:
        number = big_endian_16(data, at + 8) if is_big_endian else load(data, at + 8, 2)
    if number >= len(interfaces) or captured > size - 32:
        return MALFORMED
    interface, high = interfaces[number], _word(data, at + 12, is_big_endian)
    if high >= 2**31:
        return NO_TIME
    units = high << 32 | _word(data, at + 16, is_big_endian)
    whole, part = divmod(units, interface["units_per_second"])
    seconds = whole + interface["offset_seconds"]
    if not 0 <= seconds < _LAST_SECOND:
        return NO_TIME
    time = seconds * SECOND + int(part * (SECOND / interface["units_per_second"]))
    return read_frame(data, at + 28, at + 28 + captured, interface["link"], time, sink)


class Pcap:
    @staticmethod
    def recognises(head: bytes) -> bool:
        return any(int.from_bytes(head[:4], order) in _PCAP_MAGICS for order in ("little", "big"))

    lateness = 0

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        header = stream.need(24)
        if len(header) < 24:
            raise DamagedError("it ends inside the file header")
        self.is_big_endian = header[0] == 0xA1
        magic, link = struct.unpack(">I16xI" if self.is_big_endian else "<I16xI", header)
        self.link, self.unit = link & 0xFFFF, _PCAP_MAGICS[magic]
        self.unknown_links = {self.link} - set(LINK_TYPES)
        stream.consume(24)

    def scan(self, sink: Sink) -> int:
        """Read what is at hand, and return how many bytes that took: 0 if it needs more."""
        data = self.stream.data
        taken = _scan_pcap(data, self.is_big_endian, self.link, self.unit, sink)
        if not taken and len(data) >= 16:
            _check_size(_word(data, 8, self.is_big_endian), 0)
        return taken


class Pcapng:
    @staticmethod
    def recognises(head: bytes) -> bool:
        return int.from_bytes(head[:4]) == _SECTION and _byte_order(head) is not None

    lateness = 0

    def __init__(self, stream: Stream) -> None:
        self.stream, self.unknown_links = stream, set[int]()
        self.order, self.interfaces = "<", np.zeros(0, _INTERFACE_ROW)

    def scan(self, sink: Sink) -> int:
        data = self.stream.data
        taken = _scan_pcapng(data, self.order == ">", self.interfaces, sink)
        if taken or len(data) < 12:
            return taken
        if load(data, 0, 4) == _SECTION:
            if (order := _byte_order(data[:12].tobytes())) is None:
                raise DamagedError("a section has no byte order")
            self.order, self.interfaces = order, self.interfaces[:0]
        kind, size = struct.unpack_from(self.order + "II", data.data)
        _check_size(size, 20 if kind == _INTERFACE else 12)
        if size > len(data):
            return 0
        if struct.unpack_from(self.order + "I", data.data, size - 4) != (size,):
            raise DamagedError("the two lengths of a block differ")
        if kind == _INTERFACE:
            self._add_interface(data[8 : size - 4].tobytes())
        return int(size)

    def _add_interface(self, body: bytes) -> None:
        (link,) = struct.unpack_from(self.order + "H", body)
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
            raise DamagedError("an interface has an impossible clock")
        if len(self.interfaces) == _MAX_INTERFACES:
            raise DamagedError(f"a section has more than {_MAX_INTERFACES:,} interfaces")
        row = np.array([(link, units_per_second, offset)], _INTERFACE_ROW)
        self.interfaces = np.concatenate([self.interfaces, row])
        self.unknown_links |= {link} - set(LINK_TYPES)


def _byte_order(section: bytes) -> str | None:
    orders = {struct.pack(order + "I", _BYTE_ORDER_MAGIC): order for order in "<>"}
    return orders.get(section[8:12])


def _check_size(size: int, least: int) -> None:
    if not least <= size <= MAX_RECORD:
        raise DamagedError(f"a record claims {size:,} bytes, and the limit is {MAX_RECORD:,}")
