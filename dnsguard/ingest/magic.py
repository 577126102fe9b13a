"""How each format begins."""

import codecs
import struct

PCAP_MAGICS = {0xA1B2C3D4: 1000, 0xA1B23C4D: 1}  # To the nanoseconds in a unit of time.
PCAPNG_SECTION = 0x0A0D0D0A
_BYTE_ORDER_MAGIC = 0x1A2B3C4D
_FRAME_STREAM_START = 2


def is_pcap(head: bytes) -> bool:
    return any(int.from_bytes(head[:4], order) in PCAP_MAGICS for order in ("little", "big"))


def pcapng_byte_order(section: bytes) -> str | None:
    orders = {struct.pack(order + "I", _BYTE_ORDER_MAGIC): order for order in "<>"}
    return orders.get(section[8:12])


def is_pcapng(head: bytes) -> bool:
    return int.from_bytes(head[:4]) == PCAPNG_SECTION and pcapng_byte_order(head) is not None


def is_frame_stream(head: bytes) -> bool:
    return head[:6] == bytes(6) and head[8:12] == _FRAME_STREAM_START.to_bytes(4)


def is_zeek_table(head: bytes) -> bool:
    lines = head.removeprefix(codecs.BOM_UTF8).splitlines()
    return any(line.startswith((b"#separator", b"#fields")) for line in lines)
