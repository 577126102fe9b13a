"""Frames by scapy, and capture files built by hand."""

import struct

from scapy.layers.dns import DNS, DNSQR
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

ETHER = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
IPV4 = IP(src="192.168.0.200", dst="192.168.0.53")


def ask(name="www.Example.com", **header):
    return UDP(sport=4000, dport=53) / DNS(rd=1, qd=DNSQR(qname=name, qtype=16), **header)


GOOD = bytes(ETHER / IPV4 / ask())


def pcap(frames, link=1, order="<", magic=0xA1B2C3D4, fraction=250_000):
    records = (
        struct.pack(order + "4I", 1000, fraction, len(f), len(f)) + f for f in map(bytes, frames)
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
