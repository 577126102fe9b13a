"""For each parser: sound records to start from, and the way to put records into an input."""

import bz2
import gzip
import json
import lzma
import random
import struct
from collections.abc import Callable
from typing import NamedTuple

from scapy.layers.dns import DNS, DNSQR, DNSRR, DNSRROPT, EDNS0TLV
from scapy.layers.inet import IP, UDP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrFragment, fragment6

from dnsguard.fleet.wire import Flags, body_of, build_message
from dnsguard.ingest.packets.protocols import LINK_TYPES
from dnsguard.ingest.stats import ParseStats
from dnsguard.ingest.stream import zstd
from tests.helpers import frames, log_writers
from tests.helpers.frames import ETHER, GOOD, IPV4, WRAPPINGS, ask
from tests.helpers.segments import DATAGRAM, STREAM, SYN, piece, segment
from tests.helpers.support import batch_of
from tests.helpers.traffic import MIDNIGHT, query, tunnel

LOOKUPS = [
    log_writers.Lookup(MIDNIGHT + 0.25, "192.0.2.7", "www.Example.com"),
    log_writers.Lookup(MIDNIGHT + 1, "2001:db8::7", "a\\066\\x41.b-c_d.example.co.uk", 16),
    log_writers.Lookup(MIDNIGHT + 2, "::ffff:10.0.0.1", ".".join(["x" * 62] * 4), 255),
    log_writers.Lookup(MIDNIGHT + 3, "10.0.0.1", "4.3.2.1.in-addr.arpa", 12),
]


class Format(NamedTuple):
    """With no `frame`, each seed is a whole input."""

    seeds: list[bytes]
    head: bytes = b""
    frame: Callable[[bytes], bytes] | None = None


def _packets():
    ipv6, opt = IPv6(src="2001:db8::1", dst="2001:db8::2"), DNSRROPT
    options = [EDNS0TLV(optcode=10, optdata=bytes(8)), EDNS0TLV(optcode=12, optdata=bytes(60))]
    two = DNS(qd=[DNSQR(qname="a.example.com"), DNSQR(qname="b.example.com")]).compress()
    answer = DNS(qr=1, qd=DNSQR(qname="a.example.com"), an=DNSRR(rdata="192.0.2.1"))
    nested = fragment(IP(src="10.9.0.1", dst="10.9.0.2") / fragment(IPV4 / ask(), 24)[0], 24)
    packets = [
        *(wrap(network / ask()) for wrap in WRAPPINGS.values() for network in (IPV4, ipv6)),
        *(ETHER / IPV4 / ask(ar=opt(rdata=options[:count])) for count in range(3)),
        *(ETHER / part for part in fragment6(ipv6 / IPv6ExtHdrFragment(id=1) / ask(), 72)),
        *(ETHER / part for part in nested),
        *(piece(at, at + 64) for at in range(0, len(DATAGRAM), 64)),
        *(segment(at, STREAM[at : at + 50]) for at in range(0, len(STREAM), 50)),
        *(SYN, segment(0, STREAM), segment(16_000, STREAM), GOOD),
        ETHER / IPV4 / UDP(sport=4000, dport=53) / two,
        ETHER / IPV4 / UDP(sport=53, dport=4000) / answer,
    ]
    return list(map(bytes, packets))


def _lines():
    prefixes = (
        "Jan  5 12:00:00 host tag[1]: {}",
        "Mon Jan  5 12:00:00 2026 daemon.info tag[1]: {}",
        '<30>1 2026-01-05T13:30:00+01:30 host tag - - [meta a="b c"] {}',
        "1767614400.000000 host tag[1]: {}",
    )
    messages = [
        *(
            write(q)
            for q in LOOKUPS
            for write in (log_writers.bind_message, log_writers.coredns_message)
        ),
        *(
            write(q)
            for q in LOOKUPS
            for write in (log_writers.unbound_message, log_writers.dnsmasq_message)
        ),
        "overflow: 12 log entries lost",
        "query[A] <name unprintable> from 192.0.2.7",
    ]
    return [prefix.format(message).encode() for prefix in prefixes for message in messages]


def _wrapped(lines):
    records = [{"log": line.decode(), "time": "2026-01-05T12:00:00Z"} for line in lines[::5]]
    records += [{"MESSAGE": list(lines[0]), "x": [{"y": [None, -1.5e3, "\u20ac\U0001f600"]}]}]
    return [json.dumps(record).encode() for record in records]


def _log(writer, head=""):
    lines = [line.encode() for q in LOOKUPS for line in writer(q).splitlines()]
    return Format(lines, head.encode() + lines[0] + b"\n", _line)


def _line(record):
    return record + b"\n"


def _pcap_record(frame):
    return struct.pack("<4I", MIDNIGHT, random.randrange(10**6), len(frame), len(frame)) + frame


def _capture(packets, link):
    return Format(packets, frames.pcap([], link), _pcap_record)


def formats():
    packets, lines = _packets(), _lines()
    taps = [log_writers.dnstap(q, kind)[4:] for q in LOOKUPS for kind in (1, 3, 5, 6)]
    found = {"ethernet": _capture(packets, 1)}
    for link in set(LINK_TYPES) - {1}:
        link_headers = (
            bytes(4),
            bytes(14) + b"\x08\0",
            b"\x08\0" + bytes(18),
            b"\xff\x03\0\x21",
            b"",
        )
        found[f"link {link}"] = _capture([head + GOOD[14:] for head in link_headers], link)
    blocks = [frames.packet(packet, MIDNIGHT * 10**6)[8:-4] for packet in packets]
    pcapng = frames.section() + frames.interface(options=struct.pack("<HHB3x", 9, 1, 6))
    found["pcapng"] = Format(blocks, pcapng, lambda body: frames.block(6, body))
    found["dnstap"] = Format(
        taps, log_writers.START, lambda body: struct.pack(">I", len(body) + 2) + body + b"x\1"
    )
    for writer in log_writers.LOGS:
        found[writer.__name__] = _log(
            writer, log_writers.ZEEK_HEADER * (writer is log_writers.zeek_tsv)
        )
    found["syslog"] = Format(lines, frame=_line)
    found["containers"] = Format(_wrapped(lines), frame=_line)

    files = [one.head + b"".join(map(one.frame, one.seeds[:3])) for one in found.values()]
    files += [
        frames.pcap([GOOD], order=">", magic=0xA1B23C4D),
        pcapng + frames.block(3, struct.pack("<I", len(GOOD)) + GOOD) + frames.section(">"),
        log_writers.READY + log_writers.START + log_writers.dnstap(LOOKUPS[0]) + log_writers.STOP,
    ]
    packers = gzip.compress, bz2.compress, lzma.compress, zstd.compress
    found["files"] = Format(files + [pack(files[0]) for pack in packers])
    queries = [*tunnel("example.com", 3), query(1, "a.b", "2001:db8::1", option=b"abc")] * 2
    bodies = [body_of(batch_of(queries[:count]), ParseStats()) for count in (1, 4, 8)]
    found["fleet rows"] = Format([b"".join(body) for body in bodies])
    found["fleet"] = Format([build_message(body, Flags.LIVE, 0) for body in bodies])
    return found
