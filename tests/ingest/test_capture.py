import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scapy.layers.inet import IP, TCP, UDP, IPOption_NOP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt, IPv6ExtHdrFragment
from scapy.layers.l2 import ARP, CookedLinux, CookedLinuxV2, Dot1AD, Dot1Q

from dnsguard.records import GARBAGE, QUESTION, SECOND, UNREAD, labels_of
from tests import naive
from tests.ingest.frames import ETHER, GOOD, IPV4, ask, block, interface, packet, pcap, section
from tests.support import ROOT, real_files, run
from tests.traffic import name

IPV6 = IPv6(src="2001:db8::c8", dst="2001:db8::53")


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
    assert batch.rows[["type", "port", "envelope_length", "unread_bytes"]].tolist() == [
        (16, 4000, 0, 0)
    ]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("magic", "fraction"), [(0xA1B2C3D4, 250_000), (0xA1B23C4D, 250_000_000)])
def test_pcap_byte_orders_and_clocks(parse, order, magic, fraction):
    batch, _ = parse(pcap([GOOD], order=order, magic=magic, fraction=fraction))
    assert batch.rows["time"].tolist() == [1000.25 * SECOND]


def test_pcapng_sections_interfaces_and_clocks(parse):
    binary_clock = struct.pack(">HHB3xHHq", 9, 1, 0x80 | 10, 14, 8, 2000)
    batch, tally = parse(
        section()
        + interface()
        + interface(101, struct.pack("<HHB3x", 9, 1, 9))
        + packet(GOOD, 1_000_500_000)
        + block(0x0BAD, b"unknown")
        + packet(GOOD[14:], 1_800_000_000 * SECOND + 7, number=1)
        + block(3, struct.pack("<I", len(GOOD)) + GOOD)
        + section(">")
        + interface(options=binary_clock, order=">")
        + packet(GOOD, 1536, order=">")
        + packet(GOOD, 0, number=1, order=">")
    )
    assert batch.rows["time"].tolist() == [
        1000.5 * SECOND,
        1_800_000_000 * SECOND + 7,
        2001.5 * SECOND,
    ]
    assert (tally.skipped()["no_time"], tally.skipped()["malformed"]) == (1, 1)


def raw(message, sport=4000):
    return ETHER / IPV4 / UDP(sport=sport, dport=53) / message


HEADER = struct.pack(">6H", 1, 0x100, 1, 0, 0, 0)


@pytest.mark.parametrize(
    ("frame", "reason", "charged"),
    [
        (ETHER / ARP(hwsrc=ETHER.src, psrc=IPV4.src), "other_traffic", None),
        (ETHER / IPV4 / UDP(sport=4000, dport=123), "other_traffic", None),
        (ETHER / IPV4 / UDP(sport=53, dport=4000) / HEADER, "response", None),
        (raw(b"\0\1\x81" + HEADER[3:], sport=53), "response", None),
        (raw(b"\0\1\x81" + HEADER[3:]), "response", (GARBAGE, 12)),
        (raw(b"short"), "malformed", (GARBAGE, 5)),
        (raw(HEADER + b"\xc0\x0c\0\1\0\1"), "malformed", (GARBAGE, 18)),
        (raw(HEADER + b"\x3fabc"), "malformed", (GARBAGE, 16)),
        (raw(HEADER + (b"\x3f" + bytes(63)) * 4 + bytes(5)), "malformed", (GARBAGE, 273)),
        (ETHER / IPV4 / ask(opcode=5), "not_a_query", (UNREAD, 33)),
        (GOOD[:-8], "cut_short", (UNREAD, 33)),
        (GOOD[:20], "cut_short", None),
        (ETHER / IPV4 / TCP(dport=53) / bytes(40), "dns_over_tcp", (UNREAD, 40)),
        (ETHER / IPV6 / IPv6ExtHdrFragment(offset=5, nh=17) / bytes(40), "later_fragment", None),
    ],
)
def test_what_gives_no_query_is_counted_and_still_charged(parse, frame, reason, charged):
    batch, tally = parse(pcap([GOOD, frame, GOOD]))
    assert (tally.read, tally.used, tally.skipped()[reason]) == (3, 2, 1)
    rows = batch.rows[["content", "unread_bytes"]].tolist()
    assert rows == [(QUESTION, 0), *filter(None, [charged]), (QUESTION, 0)]


def test_a_first_fragment_gives_its_question_and_is_charged_the_rest(parse):
    first, second = fragment(IPV4 / ask() / bytes(1000), 600)
    batch, _ = parse(pcap([ETHER / first, ETHER / second]))
    assert batch.names() == [name("www.Example.com")]
    assert batch.rows["unread_bytes"].tolist() == [len(second.payload)]


def with_options(*options, text="a.example.com"):
    data = b"".join(struct.pack(">HH", code, len(value)) + value for code, value in options)
    question = struct.pack(">6H", 1, 0x100, 1, 0, 0, 1) + name(text) + b"\0\0\1\0\1"
    return raw(question + struct.pack(">BHHIH", 0, 41, 1232, 0, len(data)) + data)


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
        batch.text[row["start"] + row["name_length"] :][: row["envelope_length"]].tobytes()
        for row in batch.rows
    )
    assert (first == second) == is_same


SEEDS = [
    GOOD,
    bytes(with_options((10, bytes(8)), (12, bytes(70)))),
    bytes(ETHER / IPV6 / IPv6ExtHdrDestOpt() / ask()),
]


@st.composite
def damaged(draw, seeds):
    data = bytearray(draw(st.sampled_from(seeds)))
    for place, value in draw(
        st.lists(st.tuples(st.integers(0, len(data) - 1), st.integers(0, 255)), max_size=6)
    ):
        data[place] = value
    return bytes(data[: len(data) - draw(st.just(0) | st.integers(0, len(data)))])


@settings(max_examples=150)
@given(frames=st.lists(damaged(SEEDS), max_size=20))
def test_damaged_packets_never_lose_their_batch(parse, frames):
    batch, tally = parse(pcap([GOOD, *frames, GOOD]))
    assert tally.read == len(frames) + 2
    assert batch.names()[0] == batch.names()[-1] == name("www.Example.com")
    assert (batch.rows["content"] == QUESTION).sum() == tally.used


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
        f"{seconds:.6f}\t{client}\t{naive.name_text(labels)}\t{query_type}"
        for seconds, client, labels, query_type in naive.questions(path)
    ]
    assert run("queries", path).stdout.splitlines() == expected != []


def test_a_capture_larger_than_any_buffer(parse):
    frames = [bytes(ETHER / IPV4 / ask(f"{'x' * size}.example.com")) for size in range(1, 60)]
    batch, _ = parse(pcap(frames * 1500))
    assert [len(labels_of(found)[0]) for found in batch.names()] == list(range(1, 60)) * 1500
