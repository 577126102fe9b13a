"""The reader for some content. Each is imported when it is needed, so only then compiled."""

import codecs
from datetime import tzinfo

from dnsguard.ingest import magic
from dnsguard.ingest.reader import OtherLogError, Reader
from dnsguard.ingest.stream import Stream

HEAD_BYTES = 4096


def reader_for(stream: Stream, zone: tzinfo | None, written: float | None) -> Reader:
    """`written` is when the input was last written, in seconds; None if it is being followed."""
    head = stream.need(HEAD_BYTES)
    if magic.is_pcap(head) or magic.is_pcapng(head):
        from dnsguard.ingest.capture import Pcap, Pcapng

        return Pcap(stream) if magic.is_pcap(head) else Pcapng(stream)
    if magic.is_frame_stream(head):
        from dnsguard.ingest.dnstap import DnstapFile

        return DnstapFile(stream)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise OtherLogError("is in UTF-16. Save it as UTF-8")
    if b"\0" in head.lstrip(b"\0")[:64]:  # A log that was emptied under its writer starts with 0s.
        raise OtherLogError("is in an unknown format")
    if b"\r" in head.rstrip() and b"\n" not in head:
        raise OtherLogError("has lines that end in CR alone. Save it with LF or CRLF")
    if magic.is_zeek_table(head):
        from dnsguard.ingest.zeek import ZeekTable

        return ZeekTable(stream)
    from dnsguard.ingest.lines import LineLog

    return LineLog(stream, zone, written)
