import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.inet import IP, UDP

from dnsguard.core.batch import ANSWER, FORWARDED, QUESTION, Batch
from dnsguard.core.keys import client_key, domain_key
from dnsguard.ingest.order.dedup import Deduplicator
from tests.helpers import reference
from tests.helpers.frames import ETHER, GOOD, IPV4, ask, pcap, with_options
from tests.helpers.log_writers import Lookup
from tests.helpers.support import (
    ROOT,
    batch_of,
    counts,
    in_random_case,
    pipeline,
    questions,
    read,
    real_files,
    total,
    windows_of,
)
from tests.helpers.traffic import CLIENT, RESOLVER, address, name, query, tunnel

UPSTREAM = "203.0.113.9"
EXAMPLE, THE_RESOLVER = domain_key(name("example.com")), client_key(address(RESOLVER))


@pytest.mark.parametrize(
    ("one", "other", "used"),
    [
        (GOOD, ETHER / IP(src=IPV4.src, dst=IPV4.dst, ttl=3) / ask(), 1),
        (GOOD, ETHER / IPV4 / ask(id=1), 2),
        (GOOD, ETHER / IPV4 / ask("www.example.com"), 2),
        (GOOD, ETHER / IPV4 / ask(cd=1), 2),
        (GOOD, ETHER / IP(src=IPV4.src, dst="192.168.0.54") / ask(), 2),
        (with_options((10, b"a" * 8)), with_options((10, b"a" * 8)), 1),
        (with_options((10, b"a" * 8)), with_options((10, b"b" * 8)), 2),
        (ETHER / IPV4 / ask() / b"a", ETHER / IPV4 / ask() / b"b", 2),
    ],
)
def test_only_the_very_same_message_is_a_mirrors_copy(parse, one, other, used):
    _, stats = parse(pcap([one, other], gap=0.001))
    assert (stats.used, stats.skipped()["duplicate"]) == (used, 2 - used)


def test_what_a_copy_may_hold_unseen_is_still_charged(parse):
    batch, stats = parse(pcap([bytes(ETHER / IPV4 / ask() / bytes(100))[:-90]] * 2, gap=0))
    assert (stats.used, batch.rows["unread_bytes"].tolist()) == (1, [90, 90])


def test_a_flood_of_copies_is_not_free(parse):
    assert counts(parse(pcap([GOOD] * 80, gap=0))[1]) == {"used": 10, "duplicate": 70}


@pytest.mark.parametrize("size", [1, 70, 1000])
def test_copies_are_found_when_two_taps_are_written_in_turns(size):
    """As in a pcapng of two interfaces, a copy may come seconds of traffic after its original."""
    turns = [batch_of(tunnel("example.com", 30, 3 * n, seed=n)) for n in range(10)]
    batch = Batch.join([turn for turn in turns for _ in range(2)])
    assert (
        Batch.join(list(map(Deduplicator().deduplicate, batch.slices(size)))).names()
        == Batch.join(turns).names()
    )


HOSTS = ["10.0.0.1", "10.0.0.2", "10.0.0.3"]


@given(
    steps=st.lists(
        st.tuples(
            st.sampled_from([0, 0.004, 0.7]),
            st.permutations(HOSTS),
            st.sampled_from(["a.example.com", "A.example.com", "@.example.com", "`.example.com"]),
        ),
        min_size=1,
        max_size=40,
    ),
    size=st.integers(1, 9),
)
def test_copies_agree_with_the_twin_however_the_batches_fall(steps, size):
    times = np.cumsum([step[0] for step in steps])
    sent = [
        query(when, text, *hosts[:2]) for when, (_, hosts, text) in zip(times, steps, strict=True)
    ]
    batch = Batch.join([batch_of([packet]) for packet in sent])  # So each has the id 0.
    found = Batch.join(list(map(Deduplicator().deduplicate, batch.slices(size))))
    is_forwarded = (found.rows["content"] == FORWARDED).tolist()
    assert list(zip(found.names(), is_forwarded, strict=True)) == reference.without_copies(sent)


def passed_on(packets, change=lambda question: question):
    for packet in packets:
        yield packet
        ends = {"client": address(RESOLVER), "server": address(UPSTREAM)}
        yield packet._replace(time=packet.time + 10**6, question=change(packet.question), **ends)


def test_a_forwarded_tunnel_costs_about_what_it_would_alone_and_blames_the_client():
    packets = list(tunnel("example.com", 100))
    assert 1 <= (total(passed_on(packets), EXAMPLE) - total(packets, EXAMPLE)) * 8 / 100 <= 3
    assert total(passed_on(packets), THE_RESOLVER) == 0
    assert [
        bytes.fromhex(alert.incident.client)
        for alert in pipeline().run([batch_of(passed_on(packets))])
    ] == [address(CLIENT)]


def test_the_resolvers_leg_counts_when_it_is_all_that_is_seen():
    packets = list(passed_on(tunnel("example.com", 100)))[1::2]
    assert [
        bytes.fromhex(alert.incident.client) for alert in pipeline().run([batch_of(packets)])
    ] == [address(RESOLVER)]


def test_all_that_a_forwarder_adds_is_charged():
    source, packets = random.Random(0), [query(n, "x" * 54 + ".example.com") for n in range(100)]

    def recased(question):
        return question._replace(name=name(in_random_case("x" * 54 + ".example.com", source)))

    def stuffed(question):
        return question._replace(option=source.randbytes(30))

    assert total(passed_on(packets, recased), EXAMPLE) >= 100 * 64 / 8
    assert total(passed_on(packets, stuffed), THE_RESOLVER) >= 100 * 30


@pytest.mark.parametrize("path", real_files("tunnels/korving/*"))
def test_real_tunnels_at_a_resolver_are_the_clients(path):
    found = [question for question in questions(read(path)[0]) if "attack" in question[2].lower()]
    assert sum(question[1] == "192.168.0.10" for question in found) <= 0.05 * len(found)


def test_responses_change_no_window():
    batch = read(ROOT / "pcaps" / "iodine.pcap")[0]
    answers = batch.rows["content"] == ANSWER
    assert answers.any() and (batch.has_response() == answers).all()
    assert windows_of([batch]) == windows_of([batch[~answers]])


def test_a_response_has_its_client_name_code_and_size(parse):
    message = Lookup(0, "", "www.Example.com").message(0x8183) + bytes(50)
    back = ETHER / IP(src=IPV4.dst, dst=IPV4.src) / UDP(sport=53, dport=4000) / message
    batch, stats = parse(pcap([GOOD, back]))
    asked, answered = batch.rows[["client_lo", "port", "content", "rcode", "answer_bytes"]].tolist()
    assert (asked[2], answered) == (QUESTION, (*asked[:2], ANSWER, 3, len(message)))
    assert (len(set(batch.names())), counts(stats)) == (1, {"used": 1, "response": 1})
