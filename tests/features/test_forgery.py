"""Nothing that a sender can forge makes a byte free."""

import random

import pytest

from dnsguard.core.keys import client_key, domain_key
from dnsguard.ingest.order.dedup import MAX_FORWARDS
from dnsguard.model.model import Model, Rule
from tests.helpers.support import VIEWS, batch_of, pipeline, total
from tests.helpers.traffic import CLIENT, RESOLVER, address, name, query, tunnel

EXAMPLE, THE_CLIENT = domain_key(name("example.com")), client_key(address(CLIENT))
OUTSIDE, FORGED = "203.0.113.53", "192.168.1.99"


def opened(packets, model=None):
    return [alert for alert in pipeline(model).run([batch_of(packets)]) if alert.opens]


def test_a_loop_of_forwarded_copies_pays_for_every_choice_of_name():
    source, packets = random.Random(0), []
    for step in range(2000):
        text = f"host{source.randrange(16)}.example.com"
        ends = (CLIENT, RESOLVER), (RESOLVER, FORGED), (FORGED, CLIENT)
        packets += [query(step / 200, text, *pair) for pair in ends]
    assert total(packets, EXAMPLE) >= 2000 * 4 / 8


def test_a_loop_cannot_spare_a_client_its_choice_of_domain_for_ever():
    source, packets = random.Random(0), []
    for step in range(2000):
        text = f"www.domain{source.randrange(16)}.com"
        ends = (CLIENT, OUTSIDE), (OUTSIDE, FORGED), (FORGED, CLIENT)
        packets += [query(step / 200, text, *pair) for pair in ends]
    senders = [client_key(address(sender)) for sender in (CLIENT, OUTSIDE, FORGED)]
    assert sum(total(packets, sender) for sender in senders) >= 2000 * 4 / 8 / (1 + MAX_FORWARDS)


def test_reordered_copies_of_cheap_forged_queries_pay_for_their_order():
    senders = [(f"host{n // 32}.example.com", f"10.1.{n // 32}.{n % 32}") for n in range(512)]
    forged = [query(0, text, FORGED, sender) for text, sender in senders]
    random.Random(0).shuffle(senders)
    real = [query(1, text, sender, RESOLVER) for text, sender in senders]
    assert total(forged + real, EXAMPLE) - total(forged, EXAMPLE) >= 0.9 * 512 * 4 / 8


def test_a_plain_copy_is_no_second_query_in_the_evidence():
    packets = []
    for packet in tunnel("example.com", 100):
        packets += packet, packet._replace(client=address(RESOLVER), server=address(OUTSIDE))
    detecting = pipeline()
    (opening,) = detecting.run([batch_of(packets)])
    (closing,) = detecting.close_incidents()
    assert opening.incident.evidence.queries == opening.incident.trigger.features["queries"]
    assert closing.incident.evidence.queries == 100
    assert list(closing.incident.evidence.clients) == [address(CLIENT).hex()]
    assert closing.incident.evidence.total == pytest.approx(total(packets, EXAMPLE))


@pytest.mark.parametrize(("server", "is_charged"), [(OUTSIDE, True), (RESOLVER, False)])
def test_a_response_between_two_ports_53_is_charged_if_it_can_leave(server, is_charged):
    packets = [
        packet._replace(port=53, has_response_bit=True)
        for packet in tunnel("example.com", 100, server=server)
    ]
    assert (total(packets, THE_CLIENT) >= 100 * 30) == is_charged
    assert [alert.key for alert in opened(packets)] == [THE_CLIENT] * is_charged


def test_an_open_incident_excuses_a_client_only_for_what_the_domain_is_charged():
    client_rule = Rule(VIEWS["client-6h"], 1000, 1000)
    model = Model((Rule(VIEWS["domain-20s"]), client_rule), baseline_multiple=3)
    names = list(tunnel("example.com", 2000, server=OUTSIDE))
    assert [alert.key for alert in opened(names, model)] == [EXAMPLE]
    source = random.Random(0)
    options = [
        query(300 + step, "www.example.com", server=OUTSIDE, option=source.randbytes(20))
        for step in range(1000)
    ]
    alerts = list(pipeline(model).run([batch_of(names + options)]))
    assert [alert.key for alert in alerts if alert.opens] == [EXAMPLE]
    assert [alert.child.key for alert in alerts if alert.reason == "client"] == [THE_CLIENT]
