"""Recognise input formats by their first bytes."""

import codecs
import re
import struct

# Each pcap magic number maps to the nanoseconds per timestamp unit and the size of a record header.
# The last entry is the "modified" format of some old Linux systems and of AVM's routers.
PCAP_MAGICS = {0xA1B2C3D4: (1000, 16), 0xA1B23C4D: (1, 16), 0xA1B2CD34: (1000, 24)}
PCAPNG_SECTION = 0x0A0D0D0A
_BYTE_ORDER_MAGIC = 0x1A2B3C4D
_FRAME_STREAM_START = 2

# The leading columns of a standard Zeek dns.log, and a pattern that matches a row of such a log.
_ZEEK_FIELDS_LINE = (
    b"#fields ts uid id.orig_h id.orig_p id.resp_h id.resp_p proto trans_id rtt query qclass "
    b"qclass_name qtype qtype_name rcode rcode_name AA TC RD RA Z answers TTLs rejected"
).replace(b" ", b"\t")
_ZEEK_ROW = re.compile(
    rb"[\d.]+\t\w+(\t[\da-f.:]+\t\d+){2}\t(udp|tcp)\t(\d+|-)\t([\d.]+|-)\t[^\t]*"
    rb"(\t(\d+|-)\t[^\t]*){3}(\t[TF]){4}(\t[^\t]*){4}"
)


def is_pcap(head: bytes) -> bool:
    return any(int.from_bytes(head[:4], order) in PCAP_MAGICS for order in ("little", "big"))


def pcapng_byte_order(section: bytes) -> str | None:
    """Return the `struct` byte order of a pcapng section header, or None if it is invalid."""
    orders = {struct.pack(order + "I", _BYTE_ORDER_MAGIC): order for order in "<>"}
    return orders.get(section[8:12])


def is_pcapng(head: bytes) -> bool:
    return int.from_bytes(head[:4]) == PCAPNG_SECTION and pcapng_byte_order(head) is not None


def is_frame_stream(head: bytes) -> bool:
    return head[:6] == bytes(6) and head[8:12] == _FRAME_STREAM_START.to_bytes(4)


def is_zeek_table(head: bytes) -> bool:
    """Return whether a file's first bytes hold a header line of Zeek's tab-separated format."""
    lines = head.removeprefix(codecs.BOM_UTF8).splitlines()
    return any(line.startswith((b"#separator", b"#fields")) for line in lines)


def missing_zeek_header(head: bytes, earlier_header: bytes) -> bytes:
    """Return a header for Zeek rows that lack one, or b"" if `head` does not hold Zeek rows.

    Zeek writes no new header after logrotate's `copytruncate`. The header of the log's earlier file
    is tried first, and then Zeek's standard columns. Two lines are examined, because the first may
    be truncated.
    """
    rows = head.splitlines()[:2]
    if fields := re.search(rb"(?m)^#fields(.)(.*)", earlier_header):
        separator, columns = fields.groups()
        if any(row.count(separator) == columns.count(separator) for row in rows):
            return earlier_header
    for row in filter(_ZEEK_ROW.match, rows):
        extra_columns = row.count(b"\t") + 1 - _ZEEK_FIELDS_LINE.count(b"\t")
        return _ZEEK_FIELDS_LINE + b"\tunknown" * extra_columns
    return b""
