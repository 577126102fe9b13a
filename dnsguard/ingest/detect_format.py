"""Detect an input's format from its content, and choose the reader for that format.

Each reader is imported only when it is needed, so that unused parsers are not compiled.
"""

import codecs
from datetime import tzinfo

from dnsguard.ingest import magic
from dnsguard.ingest.reader import FormatReader, UnsupportedLogError
from dnsguard.ingest.stream import Stream

HEAD_BYTES = 4096
_MIN_HOLE = 16  # A hole has at least this many zero bytes. A dnstap file starts with fewer.


def skip_hole(stream: Stream) -> None:
    """Skip the leading zero bytes of a log that was truncated while its writer kept it open."""
    if stream.need(_MIN_HOLE) == bytes(_MIN_HOLE):
        while stream.need(1) == b"\0":
            data = stream.data
            stream.consume(int((data != 0).argmax()) or len(data))


def reader_for(
    stream: Stream, zone: tzinfo | None, written: float | None, earlier_header: bytes = b""
) -> FormatReader:
    """Return the reader for a stream's format, or raise UnsupportedLogError.

    `written` is the input's modification time in epoch seconds, or None if the input is being
    tailed. `earlier_header` is the header of the tailed log's previous file.
    """
    skip_hole(stream)
    head = stream.need(HEAD_BYTES)
    if magic.is_pcap(head) or magic.is_pcapng(head):
        from dnsguard.ingest.packets.pcap import Pcap, Pcapng

        return Pcap(stream) if magic.is_pcap(head) else Pcapng(stream)
    if magic.is_frame_stream(head):
        from dnsguard.ingest.dnstap import DnstapFile

        return DnstapFile(stream)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UnsupportedLogError("is in UTF-16. Save it as UTF-8")
    if b"\0" in head.lstrip(b"\0")[:64]:
        raise UnsupportedLogError("is in an unknown format")
    if b"\r" in head.rstrip() and b"\n" not in head:
        raise UnsupportedLogError("has lines that end in CR alone. Save it with LF or CRLF")
    has_header = magic.is_zeek_table(head)
    header = b"" if has_header else magic.missing_zeek_header(head, earlier_header)
    if has_header or header:
        from dnsguard.ingest.logs.zeek_tsv import ZeekTsvReader

        return ZeekTsvReader(stream, header)
    from dnsguard.ingest.logs.lines import LineLogReader

    return LineLogReader(stream, zone, written)
