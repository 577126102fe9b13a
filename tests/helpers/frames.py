"""Frames by scapy, and capture files built by hand."""

import struct

from hypothesis import strategies as st
from scapy.contrib.erspan import ERSPAN_II, ERSPAN_III, ERSPAN_PlatformSpecific
from scapy.contrib.geneve import GENEVE
from scapy.contrib.gtp import GTP_U_Header, GTPPDUSessionContainer
from scapy.contrib.mpls import MPLS
from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import (
    IPv6,
    IPv6ExtHdrHopByHop,
    IPv6ExtHdrRouting,
)
from scapy.layers.ipsec import AH
from scapy.layers.l2 import GRE, LLC, SNAP, Dot1AD, Dot1Q, Ether
from scapy.layers.ppp import PPP, PPPoE
from scapy.layers.vxlan import VXLAN

from tests.helpers.traffic import name

ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
IPV4 = IP(src="192.168.0.200", dst="192.168.0.53")


def ask(name="www.Example.com", **header):
    return UDP(sport=4000, dport=53) / DNS(rd=1, qd=DNSQR(qname=name, qtype=16), **header)


GOOD = bytes(ETHER / IPV4 / ask())


def pcap(frames, link=1, order="<", magic=0xA1B2C3D4, fraction=250_000, gap=0.02):
    """By default the frames are too far apart to be a mirror's copies."""
    records = []
    for step, frame in enumerate(map(bytes, frames)):
        seconds, part = divmod(
            round(step * gap * 1e6) + fraction, 10**6 if magic & 0x8000 else 10**9
        )
        records.append(
            struct.pack(order + "4I", 1000 + seconds, part, len(frame), len(frame)) + frame
        )
    return struct.pack(order + "IHHiIII", magic, 2, 4, 0, 0, 65535, link) + b"".join(records)


def block(kind, body, order="<"):
    body += bytes(-len(body) % 4)
    size = struct.pack(order + "I", len(body) + 12)
    return struct.pack(order + "I", kind) + size + body + size


def section(order="<"):
    return block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1), order)


def interface(link=1, options=b"", order="<"):
    return block(1, struct.pack(order + "HHI", link, 0, 0) + options, order)


def packet(frame, units, number=0, order="<"):
    header = struct.pack(order + "5I", number, *divmod(units, 2**32), len(frame), len(frame))
    return block(6, header + frame, order)


@st.composite
def damaged(draw, seeds):
    data = bytearray(draw(st.sampled_from(seeds)))
    for place, value in draw(
        st.lists(st.tuples(st.integers(0, len(data) - 1), st.integers(0, 255)), max_size=6)
    ):
        data[place] = value
    return bytes(data[: len(data) - draw(st.just(0) | st.integers(0, len(data)))])


IPV6 = IPv6(src="2001:db8::c8", dst="2001:db8::53")


def raw(message, sport=4000):
    return ETHER / IPV4 / UDP(sport=sport, dport=53) / message


OUTER = ETHER / IP(src="10.9.0.1", dst="10.9.0.2")
WRAPPINGS = {
    "three tags": lambda ip: ETHER / Dot1AD() / Dot1Q() / Dot1Q() / ip,
    "snap": lambda ip: bytes(ETHER)[:12] + b"\0\x60" + bytes(LLC() / SNAP() / ip),
    "mpls": lambda ip: ETHER / Dot1Q(type=0x8847) / MPLS(s=0) / MPLS(s=1) / ip,
    "pseudowire": lambda ip: ETHER / MPLS(label=99) / bytes(4) / bytes(ETHER / ip),
    "bare pseudowire": lambda ip: ETHER / MPLS(label=98) / bytes(ETHER / ip),
    "pppoe": lambda ip: ETHER / PPPoE() / b"\0\x21" / ip,
    "gre": lambda ip: OUTER / GRE(chksum_present=1, key_present=1, seqnum_present=1) / ip,
    "nvgre": lambda ip: OUTER / GRE(key_present=1, proto=0x6558) / ETHER / ip,
    "ppp in gre": lambda ip: OUTER / GRE(proto=0x880B) / PPP(proto=0x21) / ip,
    "erspan 1": lambda ip: OUTER / GRE(proto=0x88BE) / bytes(ETHER / ip),
    "erspan 2": lambda ip: OUTER / GRE(seqnum_present=1) / ERSPAN_II() / ETHER / ip,
    "erspan 3": lambda ip: OUTER / GRE() / ERSPAN_III(o=1) / ERSPAN_PlatformSpecific() / ETHER / ip,
    "vxlan": lambda ip: OUTER / UDP(sport=9, dport=4789) / VXLAN() / ETHER / ip,
    "geneve": lambda ip: (
        OUTER / UDP(sport=9) / GENEVE(optionlen=2, proto=0x6558) / bytes(8) / ETHER / ip
    ),
    "gtp": lambda ip: OUTER / UDP() / GTP_U_Header(gtp_type=255) / ip,
    "gtp in 5g": lambda ip: (
        OUTER / UDP() / GTP_U_Header(gtp_type=255) / GTPPDUSessionContainer() / ip
    ),
    "ip in ip": lambda ip: OUTER / IPV6 / IPv6ExtHdrHopByHop() / IPv6ExtHdrRouting() / ip,
    "authenticated": lambda ip: OUTER / AH(nh=4, payloadlen=4, icv=bytes(12)) / ip,
}


def with_options(*options, text="a.example.com"):
    data = b"".join(struct.pack(">HH", code, len(value)) + value for code, value in options)
    question = struct.pack(">6H", 1, 0x100, 1, 0, 0, 1) + name(text) + b"\0\0\1\0\1"
    return raw(question + struct.pack(">BHHIH", 0, 41, 1232, 0, len(data)) + data)
