import ipaddress
import math
import random

import pytest

from dnsguard.config import Config
from dnsguard.core.keys import CLIENT as CLIENT_KIND
from dnsguard.core.keys import client_key, domain_key
from dnsguard.core.names import labels_of
from dnsguard.features import windows
from dnsguard.features.tables import FeatureTables
from tests.helpers import reference
from tests.helpers.frames import pcap, with_options
from tests.helpers.support import (
    ROOT,
    batch_of,
    in_random_case,
    pipeline,
    read,
    real_files,
    total,
    windows_of,
)
from tests.helpers.traffic import CLIENT, MIDNIGHT, address, name, query, tunnel


@pytest.mark.parametrize(
    "path",
    [
        *sorted(ROOT.glob("pcaps/*.pcap")),
        *real_files("tunnels/*/*.pcap", "tunnels/*/*_private-raw_*"),
    ],
)
def test_the_papers_features_agree_with_scapy_and_dnslib(path):
    found = {
        (start, tuple(labels_of(key[1:]))): [features[f] for f in ("length", "entropy", "special")]
        for start, key, features, _ in windows_of([read(path, keeps_duplicates=True)[0]])
        if key[0] != CLIENT_KIND
    }
    expected = reference.paper_windows(path)
    assert found.keys() == expected.keys()
    assert all(found[window] == pytest.approx(expected[window], rel=1e-9) for window in found)


EXAMPLE, ME = domain_key(name("example.com")), client_key(address(CLIENT))
# A day of one look-up an hour makes example.com familiar.
PRELUDE = [query(3600 * hour, "www.example.com", "192.168.1.99") for hour in range(-24, 0)]


def test_a_late_query_counts_in_the_open_window():
    batch = batch_of(query(seconds, "example.com") for seconds in (19.999, 20, 45, 5))
    found = [
        (start - MIDNIGHT, f["queries"])
        for start, key, f, _ in windows_of([batch])
        if key == EXAMPLE
    ]
    assert found == [(0, 1), (20, 1), (40, 2)]


def test_burst_decays_and_leaves_out_repeats():
    first, second = tunnel("example.com", 2, gap=120)
    one, both = total([first], EXAMPLE), total([first, second], EXAMPLE)
    assert total([first, second], EXAMPLE, "burst") == pytest.approx(one / math.e + both - one)
    assert total([first] * 500, EXAMPLE, "burst") == pytest.approx(one)


@pytest.mark.parametrize("seed", range(5))
def test_the_client_charged_most_needs_no_majority(seed):
    shares = {"10.0.0.1": 27, "10.0.0.2": 33, "10.0.0.3": 20, "2001:db8::4": 20}
    packets = [
        p for ip, n in shares.items() for p in tunnel("example.com", n, gap=0, seed=ip, client=ip)
    ]
    random.Random(seed).shuffle(packets)
    top_clients = [
        client for _, key, _, client in windows_of([batch_of(packets)]) if key == EXAMPLE
    ]
    assert top_clients == [address("10.0.0.2")]


@pytest.mark.parametrize(
    ("packets", "is_charged"),
    [
        (tunnel("example.com", 100), False),
        (tunnel("unfamiliar.com", 100), True),
        (tunnel("example.com", 100, server="203.0.113.9"), True),
        (tunnel("example.com", 100, server="2001:db8::53"), True),
        (tunnel("no.suffix", 100), True),
        (tunnel("", 100), True),
        (
            (
                query(0, "www.example.com", option=random.Random(n).randbytes(30))
                for n in range(100)
            ),
            True,
        ),
    ],
)
def test_what_a_client_is_charged(packets, is_charged):
    charged = total([*PRELUDE, *packets], ME)
    assert charged >= 100 * 30 if is_charged else charged == 0


@pytest.mark.parametrize("network", ["203.0.113.0/24", "203.0.113.9", "0.0.0.0/0"])
def test_a_listed_resolver_is_not_passed_by(network):
    packets = [*PRELUDE, *tunnel("example.com", 100, server="203.0.113.9")]
    assert total(packets, ME, config=Config(resolvers=(network,))) == 0
    assert total(packets, ME, config=Config(resolvers=("203.0.112.0/24", "2001:db8::/32"))) > 3000


def test_cookies_cost_nothing_unless_they_leave_the_site(tmp_path):
    cookies = (with_options((10, random.Random(n).randbytes(40))) for n in range(100))
    (tmp_path / "cookies").write_bytes(pcap(cookies))
    batch, key = read(tmp_path / "cookies")[0], client_key(address("192.168.0.200"))
    assert total(batch, key) < 100
    assert total(batch, key, config=Config(resolvers=("10.0.0.1",))) > 4000


def test_a_source_that_randomises_case_pays_for_it_as_a_client():
    source = random.Random(0)
    names = [
        f"www.{source.choice(['example', 'python', 'debian', 'kernel', 'apache', 'gentoo'])}.com"
        for _ in range(3000)
    ]
    plain = total((query(0, text) for text in names), EXAMPLE)
    mixed = batch_of(query(0, in_random_case(text, source)) for text in names)
    assert total(mixed, EXAMPLE) < plain + 30
    assert total(mixed, ME) > 3000 * 12 / 8
    run = pipeline()
    list(run.run([mixed]))
    assert run.health().case_randomisers == 1


def test_a_tunnel_in_case_alone_is_no_such_source():
    source = random.Random(0)
    packets = [query(0, in_random_case("x" * 50 + ".example.com", source)) for _ in range(500)]
    assert total(packets, EXAMPLE) > 500 * 60 / 8


def test_a_full_table_evicts_small_totals_and_keeps_the_tunnel(monkeypatch):
    monkeypatch.setattr(
        "dnsguard.pipeline.FeatureTables", lambda secret, **_: FeatureTables(secret, 64, 1024)
    )
    flood = [
        query(step / 100, f"junk{step}.com", str(ipaddress.ip_address(10 << 24 | step)))
        for step in range(6000)
    ]
    run = pipeline()
    alerts = list(
        run.run([batch_of([*flood, *tunnel("example.com", 120, gap=0.5)]).sorted_by_time()])
    )
    assert [(a.key, a.incident.client) for a in alerts] == [(EXAMPLE, address(CLIENT).hex())]
    assert run.stats().evictions > 10_000
    assert 0 < run.health().largest_evicted_bytes < 10


def test_more_keys_than_open_windows_lose_nothing():
    count = windows.MAX_OPEN_WINDOWS + 30_000
    found = windows_of([batch_of(query(1, f"junk{step}.com") for step in range(count))])
    assert sum(features["queries"] for _, key, features, _ in found if key != ME) == count
