import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.inet import IP, TCP, UDP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrFragment, fragment6
from scapy.layers.vxlan import VXLAN

from dnsguard.core.batch import ANSWER
from dnsguard.ingest.packets.reassembly import MAX_DATAGRAMS, MAX_STREAMS
from tests.helpers.frames import ETHER, GOOD, IPV4, ask, damaged, pcap
from tests.helpers.log_writers import Lookup
from tests.helpers.segments import DATAGRAM, STREAM, SYN, TEXTS, framed, piece, segment, unread
from tests.helpers.support import counts, names


@st.composite
def shuffled_pieces(draw, size, unit=1):
    """Ranges that cover `size` bytes, with some repeated or overlapping, in any order."""
    places = st.integers(1, (size - 1) // unit).map(lambda place: place * unit)
    cuts = [0, *sorted(draw(st.sets(places, max_size=12))), size]
    extra = draw(st.lists(st.tuples(*[st.sampled_from(cuts)] * 2), max_size=4))
    return draw(st.permutations([*itertools.pairwise(cuts), *((a, b) for a, b in extra if a < b)]))


@given(pieces=shuffled_pieces(len(STREAM)), has_handshake=st.booleans())
def test_a_stream_in_any_segments_gives_each_query_once(parse, pieces, has_handshake):
    frames = [SYN] * has_handshake + [segment(start, STREAM[start:stop]) for start, stop in pieces]
    batch, _ = parse(pcap(frames))
    assert (sorted(names(batch)), unread(batch)) == (sorted(TEXTS), 0)


@pytest.mark.parametrize("start", [1, 9, 20])
def test_joining_in_mid_message_charges_only_that_part(parse, start):
    batch, _ = parse(pcap([segment(start, STREAM[start:])]))
    assert (names(batch), unread(batch)) == (TEXTS[1:], len(framed(TEXTS[0])) - start)


def test_a_gap_costs_only_its_own_message(parse):
    batch, _ = parse(pcap([SYN, segment(0, STREAM[:40]), segment(50, STREAM[50:])]))
    assert (names(batch), unread(batch)) == ([TEXTS[0], *TEXTS[2:]], len(framed(TEXTS[1])) - 10)


def test_pipelined_repeats_are_no_copies_but_a_retransmission_is(parse):
    _, stats = parse(pcap([segment(0, framed("a.com") * 3)] * 2, gap=0))
    assert counts(stats) == {"used": 3, "duplicate": 1}


def test_a_retransmission_that_differs_is_read_too(parse):
    batch, _ = parse(pcap([SYN, segment(0, framed("a.com")), segment(0, framed("b.com"))]))
    assert names(batch) == ["a.com", "b.com"]


def test_data_in_the_handshake_and_a_port_used_again(parse):
    again = segment(999, framed("b.com"), flags=2)
    assert names(parse(pcap([segment(-1, framed("a.com"), flags=2), again]))[0]) == [
        "a.com",
        "b.com",
    ]


def test_a_message_past_the_limit_gives_its_question_and_is_charged_the_rest(parse):
    stream = framed("a.com", b"\xff" * 60_000) + STREAM
    batch, _ = parse(
        pcap(segment(at, stream[at : at + 1400]) for at in range(0, len(stream), 1400))
    )
    assert names(batch) == ["a.com", *TEXTS]
    assert unread(batch) + batch.rows["non_question_length"][0] == 12 + 60_000


def test_a_segment_cut_by_the_snap_length_gives_a_whole_question(parse):
    batch, _ = parse(pcap([segment(0, framed("a.com", bytes(500)))[:-400]]))
    assert (names(batch), unread(batch)) == (["a.com"], 400)


@pytest.mark.parametrize("gap", [0, 0.02, 40])
@pytest.mark.parametrize("streams", [1, 3 * MAX_STREAMS])
def test_all_that_makes_no_message_is_charged(parse, streams, gap):
    count = 3 * MAX_STREAMS
    frames = [segment(n // streams * 50, b"\xff" * 50, 2000 + n % streams) for n in range(count)]
    assert unread(parse(pcap([GOOD, *frames], gap=gap))[0]) == 50 * count


@pytest.mark.parametrize("places", [range(3000, 0, -1), range(0, 3000 * 15_999, 15_999)])
def test_bytes_sent_backwards_or_far_apart_are_charged(parse, places):
    assert unread(parse(pcap([GOOD, *(segment(at, b"\xff") for at in places)], gap=0))[0]) == 3000


def test_a_long_message_a_byte_at_a_time(parse):
    stream = framed("a.com", b"\xff" * 5000)
    batch, _ = parse(pcap(segment(at, stream[at : at + 1]) for at in range(len(stream))))
    assert (names(batch), unread(batch)) == (["a.com"], 0)


def test_a_segment_of_the_smallest_messages_fits_any_batch(parse):
    data = (b"\0\x11" + Lookup(0, "", "").message()) * 3400
    frames = [segment(step * len(data), data) for step in range(12)]
    assert counts(parse(pcap(frames))[1]) == {"used": 12 * 3400}


def test_a_long_response_is_one_row_and_no_charge(parse):
    stream, back = framed("a.com", bytes(3000), 0x8182), ETHER / IP(src=IPV4.dst, dst=IPV4.src)
    frames = [back / TCP(sport=53, flags="A", seq=at) / stream[at : at + 900] for at in (0, 900)]
    batch, _ = parse(pcap([GOOD, *frames]))
    fields = ["content", "rcode", "answer_bytes", "unread_bytes", "client_lo"]
    assert batch.rows[fields].tolist()[1:] == [(ANSWER, 2, 3023, 0, batch.rows["client_lo"][0])]


@given(pieces=shuffled_pieces(len(DATAGRAM), 8))
def test_fragments_in_any_order_give_the_whole_datagram(parse, pieces):
    batch, stats = parse(pcap([piece(*ends) for ends in pieces], gap=0))
    assert (names(batch), unread(batch)) == (TEXTS[3:], 0)
    assert (batch.rows["non_question_length"].tolist(), stats.read) == ([112], len(pieces))


def test_fragments_of_ipv6_of_tcp_and_within_fragments(parse):
    ipv6 = IPv6(src="2001:db8::1", dst="2001:db8::2") / IPv6ExtHdrFragment(id=5)
    tunnel = IP(src="10.9.0.1", dst="10.9.0.2") / UDP(sport=9, dport=4789) / VXLAN() / ETHER
    packets = [
        *fragment6(ipv6 / ask(TEXTS[3]), 80),
        *fragment(IPV4 / TCP(dport=53) / framed(TEXTS[0]), 16),
        *(
            part
            for inner in fragment(IPV4 / ask(TEXTS[1]), 32)
            for part in fragment(tunnel / inner, 24)
        ),
    ]
    batch, stats = parse(pcap(ETHER / packet for packet in packets))
    assert (names(batch), stats.read) == ([TEXTS[3], *TEXTS[:2]], len(packets))


def test_one_id_for_two_datagrams_that_begin_alike(parse):
    other = DATAGRAM.replace(b"xxx", b"yyy")
    frames = [piece(*ends, 1, data) for data in (DATAGRAM, other) for ends in ((0, 16), (16, 999))]
    assert [text[0] for text in names(parse(pcap(frames))[0])] == ["x", "y"]


@pytest.mark.parametrize("count", [1, 3 * MAX_DATAGRAMS])
def test_a_first_fragment_alone_gives_its_question_and_is_charged_the_rest(parse, count):
    batch, _ = parse(pcap([piece(0, 112, number) for number in range(count)], gap=0.1))
    assert (len(names(batch)), unread(batch)) == (count, count * (len(DATAGRAM) - 112))


def test_a_datagram_past_the_limit_is_charged_in_full(parse):
    batch, _ = parse(pcap(ETHER / part for part in fragment(IPV4 / ask() / bytes(40_000), 1400)))
    assert names(batch) == ["www.Example.com"]
    assert unread(batch) + batch.rows["non_question_length"][0] == 12 + 40_000


@given(
    frames=st.lists(
        damaged(
            [SYN, segment(0, STREAM[:70]), segment(70, STREAM[70:]), piece(0, 64), piece(64, 999)]
        ),
        max_size=30,
    )
)
def test_damaged_pieces_never_lose_their_batch(parse, frames):
    batch, stats = parse(pcap([*frames, GOOD], gap=3))
    assert "www.Example.com" in names(batch)
    assert stats.read > len(frames)
    assert batch.rows["unread_bytes"].min() >= 0
