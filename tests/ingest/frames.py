"""Frames by scapy, and capture files built by hand."""

import struct

from hypothesis import strategies as st
from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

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
