"""TCP segments and IP fragments of a few known queries."""

import struct

from scapy.layers.inet import TCP

from tests.helpers.frames import ETHER, GOOD, IPV4, ask
from tests.helpers.log_writers import Lookup

TEXTS = [f"{'x' * size}.example.com" for size in (1, 30, 5, 63)]
START = 2**32 - 50  # So that sequence numbers wrap.
HEADERS = bytes(ETHER / IPV4 / TCP(dport=53, flags="A"))


def framed(text, trailer=b"", flags=0x0100):
    message = Lookup(0, "", text).message(flags) + trailer
    return struct.pack(">H", len(message)) + message


STREAM = b"".join(map(framed, TEXTS))


def segment(place, data, port=4000, flags=0x10):
    """By hand, since scapy would take most of these tests' time."""
    frame = bytearray(HEADERS + data)
    struct.pack_into(">H", frame, 16, 40 + len(data))
    struct.pack_into(">HHI5xB", frame, 34, port, 53, (START + place) % 2**32, flags)
    frame[46] = 0x50
    return bytes(frame)


SYN = segment(-1, b"", flags=2)


def unread(batch):
    return int(batch.rows["unread_bytes"].sum())


DATAGRAM = bytes(IPV4 / ask(TEXTS[3]) / bytes(range(100)))[20:]


def piece(start, stop, number=1, datagram=DATAGRAM):
    frame = bytearray(GOOD[:34] + datagram[start:stop])
    flags = (stop < len(datagram)) << 13 | start // 8
    struct.pack_into(">3H", frame, 16, len(frame) - 14, number, flags)
    return bytes(frame)
