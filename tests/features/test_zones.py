"""What ends at the site's resolver is free, and nothing else is."""

import ipaddress
import random
import string

import pytest

from dnsguard.config import Config
from dnsguard.core.keys import domain_key, key_text
from dnsguard.features.zones import local_zone_names, zone_holding
from tests.helpers.local_traffic import IPV6_ZONE, TKEY, ipv6_look_ups, look_ups
from tests.helpers.support import batch_of, pipeline, total, windows_of
from tests.helpers.traffic import CLIENT, name, query, tunnel

OUTSIDE = "198.51.100.1"


def flagged(packets, *zones):
    alerts = pipeline(config=Config(local_zones=zones)).run([batch_of(packets)])
    return {key_text(alert.incident.key) for alert in alerts}


def key_exchanges(**options):
    """Ten Windows PCs, each with one Kerberos ticket of 3 kB."""
    source = random.Random(0)
    return [
        query(
            *(60 * n, f"1128-ms-7.{n}-5f3a.{source.randbytes(16).hex()}", f"10.0.1.{n}"),
            **{"type": TKEY, "option": source.randbytes(3000)} | options,
        )
        for n in range(1, 11)
    ]


def test_the_private_reverse_zones_hold_the_private_addresses_and_not_their_neighbours():
    def is_local(text):
        return bool(zone_holding(name(ipaddress.ip_address(text).reverse_pointer), zones))

    zones = set(local_zone_names([]))
    for text in (
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "169.254.0.0/16"),
        *("127.0.0.0/8", "fd00::/8", "fe80::/10", "2001:db8::/32"),
    ):
        first, last = (network := ipaddress.ip_network(text))[0], network[-1]
        assert list(map(is_local, (first - 1, first, last, last + 1))) == [False, True, True, False]


def test_a_sweep_of_a_private_network_is_not_charged():
    sweep = look_ups(ipaddress.ip_network("172.20.0.0/16"), gap=0.001)
    assert windows_of([batch_of(sweep)]) == []


def test_look_ups_of_the_sites_own_ipv6_clients_are_free_once_their_zone_is_listed():
    assert flagged(ipv6_look_ups()) == {IPV6_ZONE}
    assert flagged(ipv6_look_ups(), IPV6_ZONE) == set()


@pytest.mark.parametrize("zone", ["ad.example.com", "10.in-addr.arpa"])
def test_a_local_zone_is_free_only_when_it_is_asked_of_a_resolver(zone):
    options = {"config": Config(local_zones=("AD.example.com.",))}
    key = domain_key(name(zone.removeprefix("ad.")))
    assert total(tunnel(zone.upper(), 100), key, **options) == 0
    assert total(tunnel(zone, 100, server=OUTSIDE), key, **options) > 100 * 30


@pytest.mark.parametrize(
    "parent", ["example.com", "bad.example.com", "ad.example.com.example.com", "ad.x.example.com"]
)
def test_a_name_beside_a_local_zone_is_charged(parent):
    assert flagged(tunnel(parent, 100), "ad.example.com") == {"example.com"}


def test_a_key_exchange_is_free_only_with_a_resolver():
    assert windows_of([batch_of(key_exchanges())]) == []
    assert flagged(key_exchanges(server=OUTSIDE)) >= {f"10.0.1.{n}" for n in range(1, 11)}


def test_the_type_tkey_does_not_excuse_a_name_that_has_an_owner():
    assert flagged(tunnel("example.com", 100, type=TKEY)) == {"example.com"}


def test_a_stager_that_only_counts_is_caught_untrained():
    def counter(n):
        return "".join(string.ascii_lowercase[n // 26**place % 26] for place in range(3))

    names = (f"{counter(n)}.stage.12345678.ns.example.net" for n in range(1100))
    assert flagged([query(n / 20, text, CLIENT, type=16) for n, text in enumerate(names)]) == {
        "example.net"
    }
