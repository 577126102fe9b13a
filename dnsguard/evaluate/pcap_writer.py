"""Write DNS queries as a pcap file, so that synthetic traffic goes through the real parser."""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from dnsguard.core.times import SECOND

_FILE_HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)
_ETHERNET = bytes.fromhex("020000000002 020000000001")
_IPV4_PREFIX = bytes(10) + b"\xff\xff"
_LOCAL_OPTION = 65001
_OPT_BEFORE_VALUE = 15  # The bytes of the OPT record that come before the option's value.


class Question(NamedTuple):
    name: bytes  # In DNS wire format, without the final zero byte.
    type: int = 1
    option: bytes = b""  # The value of a private EDNS option.


class Packet(NamedTuple):
    time: int
    client: bytes  # Both addresses are 16 bytes, with IPv4 mapped into IPv6.
    server: bytes
    question: Question
    port: int = 40000
    has_response_bit: bool = False


def option_of(non_question: bytes) -> bytes:
    """Return the EDNS option's value, from the non-question bytes that the parser stores."""
    return non_question[12 + _OPT_BEFORE_VALUE - 2 :]


def _frame(packet: Packet, transaction: int) -> bytes:
    """Return the packet as an Ethernet frame, with `transaction` as its DNS message ID."""
    name, query_type, option = packet.question
    flags = 0x8100 if packet.has_response_bit else 0x0100
    message = struct.pack(">6H", transaction, flags, 1, 0, 0, bool(option))
    message += name + struct.pack(">BHH", 0, query_type, 1)
    if option:
        record = 0, 41, 1232, 0, 4 + len(option), _LOCAL_OPTION, len(option)
        message += struct.pack(">BHHIHHH", *record) + option
    udp = struct.pack(">4H", packet.port, 53, 8 + len(message), 0) + message
    if packet.client.startswith(_IPV4_PREFIX) and packet.server.startswith(_IPV4_PREFIX):
        header = struct.pack(">HBxH4xBB2x", 0x0800, 0x45, 20 + len(udp), 64, 17)
        return _ETHERNET + header + packet.client[12:] + packet.server[12:] + udp
    header = struct.pack(">HIHBB", 0x86DD, 6 << 28, len(udp), 17, 64)
    return _ETHERNET + header + packet.client + packet.server + udp


def write_capture(path: Path, packets: Iterable[Packet]) -> None:
    with path.open("wb") as file:
        file.write(_FILE_HEADER)
        # Message IDs differ, or repeated queries would be taken for duplicates from a mirror port.
        for number, packet in enumerate(packets):
            frame, (seconds, rest) = _frame(packet, number % 2**16), divmod(packet.time, SECOND)
            file.write(struct.pack("<4I", seconds, rest // 1000, len(frame), len(frame)) + frame)
