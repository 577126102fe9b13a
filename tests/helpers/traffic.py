"""Synthetic traffic: single queries, tunnels, and a small site's days."""

import base64
import itertools
import random

from dnsguard.core.addresses import address_from_words, address_words
from dnsguard.core.names import wire_name
from dnsguard.core.times import SECOND
from dnsguard.evaluate.pcap_writer import Packet, Question

MIDNIGHT = 1_767_571_200  # 2026-01-05, UTC.
CLIENT, RESOLVER = "192.168.1.10", "192.168.1.53"
# The packaged ranking has these among its top 10,000, so the starter lets them be chatty.
LISTED, ANTIVIRUS = "wikipedia.org", "sophosxl.net"


def address(text):
    return address_from_words(*address_words(text))


def name(text):
    return wire_name([label for label in text.encode("latin-1").split(b".") if label])


def query(seconds, text, client=CLIENT, server=RESOLVER, type=1, option=b""):
    time = MIDNIGHT * SECOND + round(seconds * 1e6) * 1000
    return Packet(time, address(client), address(server), Question(name(text), type, option))


def tunnel(domain, count, start=0.0, gap=0.1, size=30, seed=0, **options):
    """`count` queries that carry `size` random bytes each."""
    source = random.Random(f"{domain} {seed}")
    for step in range(count):
        label = base64.b32encode(source.randbytes(size)).decode().lower().rstrip("=")
        yield query(start + step * gap, f"{label}.{domain}", **options)


def site(hours, start_hour=0, seed=0, antivirus=ANTIVIRUS, most_names=300):
    """Popular domains, a long tail, an antivirus, and new domains of heavy-tailed sizes.

    The starter flags the largest new domains, a few a day, unless `most_names` is 20 or fewer.
    """
    source, packets = random.Random(seed), []
    clients = [f"192.168.1.{host}" for host in range(10, 30)]
    popularity = list(itertools.accumulate(1 / rank for rank in range(1, 401)))
    for hour in range(start_hour, start_hour + hours):
        start = hour * 3600
        for rank in source.choices(range(400), cum_weights=popularity, k=900):
            host = source.choice(["www", "api", "cdn", "img"])
            when = start + source.uniform(0, 3600)
            packets.append(query(when, f"{host}.site{rank}.com", source.choice(clients)))
        packets += tunnel(f"av.{antivirus}", 60, start, gap=60, size=20, seed=hour)
        for number in range(8):
            count = min(int(2 * source.paretovariate(1.1)), most_names)
            domain, when = f"new-{seed}-{hour}-{number}.org", start + source.uniform(0, 1800)
            packets += tunnel(domain, count, when, gap=5, size=5, client=source.choice(clients))
    return sorted(packets, key=lambda packet: packet.time)
