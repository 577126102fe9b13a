import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import IP, TCP, UDP, IPOption_NOP
from scapy.layers.inet6 import (
    IPv6,
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
)
from scapy.layers.l2 import ARP, CookedLinux, CookedLinuxV2, Dot1AD, Dot1Q

from dnsguard.core.batch import GARBAGE, QUESTION, UNREAD
from dnsguard.core.names import labels_of
from dnsguard.core.times import SECOND
from tests.helpers import reference
from tests.helpers.frames import (
    ETHER,
    GOOD,
    IPV4,
    IPV6,
    WRAPPINGS,
    ask,
    block,
    damaged,
    interface,
    packet,
    pcap,
    raw,
    section,
    with_options,
)
from tests.helpers.support import ROOT, counts, questions, real_files, run
from tests.helpers.traffic import name


@pytest.mark.parametrize(
    "network",
    [
        IPV4,
        IPV6,
        IP(src=IPV4.src, dst=IPV4.dst, options=[IPOption_NOP()] * 4),
        IPV6 / IPv6ExtHdrDestOpt(),
    ],
)
@pytest.mark.parametrize(
    ("link", "wrap"),
    [
        (1, lambda ip: ETHER / ip),
        (1, lambda ip: bytes(ETHER / ip) + b"padding"),
        (1, lambda ip: ETHER / Dot1Q(vlan=5) / ip),
        (1, lambda ip: ETHER / Dot1AD(vlan=5) / Dot1Q(vlan=6) / ip),
        (0x1400_0001, lambda ip: ETHER / ip),  # Only the low 16 bits are the link type.
        (113, lambda ip: CookedLinux() / ip),
        (276, lambda ip: CookedLinuxV2() / ip),
        (101, bytes),
        (0, lambda ip: bytes(4) + bytes(ip)),
    ],
)
def test_each_link_and_network_layer(parse, link, wrap, network):
    batch, _ = parse(pcap([wrap(network / ask())], link))
    assert batch.names() == [name("www.Example.com")]
    assert batch.rows[["type", "port", "non_question_length", "unread_bytes"]].tolist() == [
        (16, 4000, 0, 0)
    ]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("magic", "fraction"), [(0xA1B2C3D4, 250_000), (0xA1B23C4D, 250_000_000)])
def test_pcap_byte_orders_and_clocks(parse, order, magic, fraction):
    batch, _ = parse(pcap([GOOD], order=order, magic=magic, fraction=fraction))
    assert batch.rows["time"].tolist() == [1000.25 * SECOND]


def test_pcapng_sections_interfaces_and_clocks(parse):
    binary_clock = struct.pack(">HHB3xHHq", 9, 1, 0x80 | 10, 14, 8, 2000)
    batch, stats = parse(
        section()
        + interface()
        + interface(101, struct.pack("<HHB3x", 9, 1, 9))
        + block(3, struct.pack("<I", len(GOOD)) + GOOD)
        + packet(GOOD, 1_000_500_000)
        + block(0x0BAD, b"unknown")
        + packet(GOOD[14:], 1_800_000_000 * SECOND + 7, number=1)
        + block(3, struct.pack("<I", len(GOOD)) + GOOD.replace(b"www", b"ftp"))
        + section(">")
        + interface(options=binary_clock, order=">")
        + packet(GOOD, 1536, order=">")
        + packet(GOOD, 0, number=1, order=">"),
        keeps_times=True,
    )
    assert batch.rows["time"].tolist() == [
        1000.5 * SECOND,
        1_800_000_000 * SECOND + 7,
        1_800_000_000 * SECOND + 7,  # A simple block has the time of the one before.
        2001.5 * SECOND,
    ]
    assert (stats.skipped()["no_time"], stats.skipped()["malformed"]) == (1, 1)


HEADER = struct.pack(">6H", 1, 0x100, 1, 0, 0, 0)


@pytest.mark.parametrize(
    ("frame", "reason", "charged"),
    [
        (ETHER / ARP(hwsrc=ETHER.src, psrc=IPV4.src), "other_traffic", None),
        (ETHER / IPV4 / UDP(sport=4000, dport=123), "other_traffic", None),
        (ETHER / IPV4 / UDP(sport=53, dport=4000) / HEADER, "response", None),
        (raw(b"\0\1\x81" + HEADER[3:], sport=53), "response", (GARBAGE, 12)),
        (raw(b"\0\1\x81" + HEADER[3:]), "response", (GARBAGE, 12)),
        (raw(b"short"), "malformed", (GARBAGE, 5)),
        (raw(HEADER + b"\xc0\x0c\0\1\0\1"), "malformed", (GARBAGE, 18)),
        (raw(HEADER + b"\x3fabc"), "malformed", (GARBAGE, 16)),
        (raw(HEADER + (b"\x3f" + bytes(63)) * 4 + bytes(5)), "malformed", (GARBAGE, 273)),
        (ETHER / IPV4 / ask(opcode=5), "not_a_query", (UNREAD, 33)),
        (GOOD[:-8], "cut_short", (UNREAD, 33)),
        (GOOD[:20], "cut_short", None),
        (ETHER / IPV4 / TCP(dport=53), "tcp_overhead", None),
        (bytes(ETHER / IPV4 / TCP(dport=53) / bytes(40))[:44], "cut_short", (UNREAD, 40)),
        (ETHER / IPV6 / IPv6ExtHdrFragment(offset=5, nh=17) / bytes(40), "fragment", None),
    ],
)
def test_what_gives_no_query_is_counted_and_still_charged(parse, frame, reason, charged):
    batch, stats = parse(pcap([GOOD, frame, GOOD]))
    assert (stats.read, stats.used, stats.skipped()[reason]) == (3, 2, 1)
    rows = batch.rows[["content", "unread_bytes"]].tolist()
    assert rows == [(QUESTION, 0), *filter(None, [charged]), (QUESTION, 0)]


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("network", [IPV4, IPV6])
def test_a_wrapped_query_is_the_inner_clients(parse, wrapping, network):
    batch, _ = parse(pcap([WRAPPINGS[wrapping](network / ask())]))
    assert questions(batch) == [(1000.25, network.src, "www.Example.com", 16)]
    assert batch.rows[["non_question_length", "unread_bytes"]].tolist() == [(0, 0)]


def test_no_depth_of_headers_hides_a_query(parse):
    options = (
        bytes([60, 0, *bytes(6)]) * 5000 + bytes([17, 0, *bytes(6)]) + bytes(IPV4 / ask())[20:]
    )
    batch, _ = parse(pcap([ETHER / IPv6(src=IPV6.src, dst=IPV6.dst, nh=60) / options]))
    assert batch.names() == [name("www.Example.com")]


def asking(count, rest):
    return (
        struct.pack(">6H", 1, 0x100, count, 0, 0, 0) + name("a.example.com") + b"\0\0\1\0\1" + rest
    )


SEVERAL = asking(3, b"\1b\xc0\x0e\0\x10\0\1" + name("c.org") + b"\0\0\x1c\0\1")


def test_every_question_of_a_message(parse):
    batch, stats = parse(pcap([raw(SEVERAL)]))
    found = [question[2:] for question in questions(batch)]
    assert found == [("a.example.com", 1), ("b.example.com", 16), ("c.org", 28)]
    assert counts(stats) == {"used": 3}


@pytest.mark.parametrize(
    ("count", "rest", "used"),
    [
        (2, b"\xc0\x1f\0\1\0\1", 1),  # It points at itself.
        (9, b"", 1),
        (301, b"".join(b"\xc0\x0c" + struct.pack(">2H", n, 1) for n in range(2, 302)), 257),
    ],
    ids=["loop", "lie", "limit"],
)
def test_questions_that_cannot_be_read_stay_in_the_envelope(parse, count, rest, used):
    batch, stats = parse(pcap([raw(asking(count, rest))]))
    assert (stats.used, batch.rows["non_question_length"][0]) == (used, 12 + len(rest))


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        (with_options((10, b"a" * 8)), with_options((10, b"b" * 8)), True),
        (with_options((10, b"a" * 9)), with_options((10, b"b" * 9)), False),
        (
            with_options((10, bytes(8)), (10, b"a" * 8)),
            with_options((10, bytes(8)), (10, b"b" * 8)),
            False,
        ),
        (
            with_options((12, bytes(82))),
            with_options((12, bytes(80)), text="abc.example.com"),
            True,
        ),
        (with_options((12, bytes(82))), with_options((12, bytes(81) + b"x")), False),
        (with_options((12, bytes(10))), with_options((12, bytes(11))), False),
        (with_options((65001, b"a")), with_options((65001, b"b")), False),
        (ETHER / IPV4 / ask() / b"a", ETHER / IPV4 / ask() / b"b", False),
        (GOOD, ETHER / IPV4 / ask(cd=1), False),
        (GOOD, ETHER / IPV4 / ask(id=99), True),
    ],
)
def test_the_envelope_keeps_all_but_ids_cookies_and_standard_padding(parse, one, other, is_same):
    batch, _ = parse(pcap([one, other]))
    first, second = (
        batch.text[row["start"] + row["name_length"] :][: row["non_question_length"]].tobytes()
        for row in batch.rows
    )
    assert (first == second) == is_same


SEEDS = [
    *(bytes(wrap(IPV4 / ask())) for wrap in WRAPPINGS.values()),
    bytes(ETHER / IPV4 / TCP(dport=53, flags="A") / ask().payload),
    bytes(raw(SEVERAL)),
    GOOD,
    bytes(with_options((10, bytes(8)), (12, bytes(70)))),
    bytes(ETHER / IPV6 / IPv6ExtHdrDestOpt() / ask()),
]


@settings(max_examples=150)
@given(frames=st.lists(damaged(SEEDS), max_size=20))
def test_damaged_packets_never_lose_their_batch(parse, frames):
    batch, stats = parse(pcap([GOOD, *frames, GOOD]))
    assert stats.read >= len(frames) + 2
    assert batch.names().count(name("www.Example.com")) >= 2
    assert (batch.rows["content"] == QUESTION).sum() == stats.used


@settings(max_examples=150)
@given(rest=damaged([section(">") + interface(order=">") + packet(GOOD, 5, order=">") * 2]))
def test_a_damaged_pcapng_gives_what_came_before(parse, rest):
    batch, _ = parse(section() + interface() + packet(GOOD, 0) + rest)
    assert batch.names()[0] == name("www.Example.com")


@pytest.mark.parametrize(
    "path",
    [
        *sorted(ROOT.glob("pcaps/*.pcap")),
        *real_files(
            *("formats/dnscap/dns.pcap*", "formats/dnscap/dns6.pcap", "formats/dnscap/vlan11.pcap"),
            *("formats/dnscap/edns.pcap", "formats/dnscap/sll2.pcap", "formats/zeek/ech.pcap"),
        ),
    ],
)
def test_queries_agree_with_scapy_and_dnslib(path):
    expected = [
        f"{seconds:.6f}\t{client}\t{reference.name_text(labels)}\t{query_type}"
        for seconds, client, labels, query_type in reference.questions(path)
    ]
    assert run("queries", path).stdout.splitlines() == expected != []


def test_a_capture_larger_than_any_buffer(parse):
    frames = [bytes(ETHER / IPV4 / ask(f"{'x' * size}.example.com")) for size in range(1, 60)]
    batch, _ = parse(pcap(frames * 1500))
    assert [len(labels_of(found)[0]) for found in batch.names()] == list(range(1, 60)) * 1500
