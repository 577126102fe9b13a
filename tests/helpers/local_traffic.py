"""Traffic that a site's own resolver answers."""

import ipaddress
import random

from tests.helpers.traffic import query

PTR, SRV, TKEY = 12, 33, 249
IPV6_NETWORK, IPV6_ZONE = "3fff:0:1::", "1.0.0.0.0.0.0.0.f.f.f.3.ip6.arpa"


def look_ups(addresses, gap=0.03, **options):
    return [
        query(n * gap, ipaddress.ip_address(each).reverse_pointer, type=PTR, **options)
        for n, each in enumerate(addresses)
    ]


def ipv6_look_ups(**options):
    """A host looks up the temporary addresses of 230 clients."""
    source, first = random.Random(0), ipaddress.ip_address(IPV6_NETWORK)
    return look_ups([first + source.getrandbits(64) for _ in range(230)], **options)


def controller_look_ups(zone, clients=3, **options):
    name = f"_ldap._tcp.dc._msdcs.{zone}"
    return [query(n, name, f"10.0.1.{n + 1}", type=SRV, **options) for n in range(clients)]
