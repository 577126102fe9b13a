"""The tiers of domains, from the packaged ranking or from a site's own."""

import json
import random

import pytest

from dnsguard.core.keys import client_key, domain_key
from dnsguard.core.tiers import TIERS
from dnsguard.errors import InputError
from dnsguard.features import popularity
from dnsguard.features.qname import tiers_of
from dnsguard.jit import cache
from tests.helpers.traffic import address, name


def tiers(source, *domains):
    keys = [domain_key(name(domain)) for domain in domains]
    return [TIERS[tier] for tier in tiers_of(keys, source and str(source))]


@pytest.fixture
def ranking(tmp_path, monkeypatch):
    """The path for a site's file, whose table is cached in the test's own folder."""
    tiers(None, "a.com"), tiers("tranco", "a.com")  # Load the kernels from the usual cache.
    monkeypatch.setattr(cache, "root", lambda: tmp_path)
    return tmp_path / "ranking.csv"


def test_the_packaged_ranking_agrees_with_its_lists():
    def listed(which):
        return json.loads(popularity._packaged_list(which).read_bytes())["list"]

    top, providers = set(listed("tranco10k")), set(popularity.dynamic_dns_providers())
    plain = [d for d in listed("tranco")[::40] if d.count(".") == 1 and d.endswith(".com")]
    plain = [d for d in plain if d not in providers and d != "example.com"]
    expected = ["top-10k" if domain in top else "top-million" for domain in plain]
    assert expected.count("top-10k") > 20 < expected.count("top-million")
    assert tiers("tranco", *plain) == expected
    assert set(tiers("tranco", *(f"x9q{domain}" for domain in plain))) == {"unlisted"}


def test_example_domains_and_dynamic_dns_are_unlisted_whatever_their_rank(ranking):
    domains = "google.com", "example.com", "example.org", "duckdns.org"
    ranking.write_text("".join(f"{rank},{domain}\n" for rank, domain in enumerate(domains, 1)))
    for source in ("tranco", ranking):
        assert tiers(source, *domains) == ["top-10k", "unlisted", "unlisted", "unlisted"]


def test_a_sites_file_agrees_with_a_dictionary(ranking):
    source = random.Random(0)
    domains = [f"d{n}.{source.choice(['com', 'co.uk', 'org'])}" for n in range(6000)]
    ranks = {d: source.choice([1, 10**4, 10**4 + 1, 10**6, 10**6 + 1]) for d in domains[:4000]}
    ranking.write_text("".join(f"{rank},{domain}\n" for domain, rank in ranks.items()))
    expected = [
        "top-10k" if rank <= 10**4 else "top-million" if rank <= 10**6 else "unlisted"
        for rank in (ranks.get(domain, 10**7) for domain in domains)
    ]
    assert tiers(ranking, *domains) == expected
    assert tiers(ranking, *(f"WWW.{domain}" for domain in domains)) == expected
    assert tiers(ranking, "google.com") == ["unlisted"]


def test_with_no_ranking_every_domain_is_in_the_top_tier():
    assert tiers(None, "x9q7.com", "example.com", "2.0.192.in-addr.arpa") == [
        *("top-10k", "top-10k", "reverse")
    ]
    assert tiers_of([client_key(address("10.0.0.1"))], None).tolist() == [0]


def test_a_name_that_nobody_can_register_has_the_middle_tier():
    assert set(tiers("tranco", "printer", "nas.lan", "nas.home.arpa", "10.0.0.1")) == {
        "top-million"
    }
    assert tiers("tranco", "x9q7.notatld") == ["unlisted"]


@pytest.mark.parametrize(
    "text",
    [
        "1,a.com\n10001,xn--mnchen-3ya.de",
        "\ufeffrank,domain\r\n1,A.COM.\r\n\r\n10001,münchen.de\r\n,\r\n",
        'sep=;\nTop sites of tranco-list.eu\n\n"Rank";"Domain"\n"1";"a.com";x\n10001.0;münchen.de',
        "# Ours\n20000\ta.com\n1\ta.com\n10001 \t münchen.de\n",
    ],
)
def test_files_as_people_save_them(ranking, text):
    ranking.write_bytes(text.encode())
    assert tiers(ranking, "a.com", "xn--mnchen-3ya.de") == ["top-10k", "top-million"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "no `rank,domain` line"),
        (b"1,a.com\n10,001,b.com\n", "line 2 is '10,001,b.com'"),
        (b"n/a,a.com\n2,b.com\n", "line 1 is 'n/a,a.com'"),
        (b"domain,rank\na.com,1\n", "line 2 is 'a.com,1'"),
        (b"a.com\nb.com\n", "line 1 is 'a.com'"),
        ("1,a.com".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(ranking, content, cause):
    if content is not None:
        ranking.write_bytes(content)
    with pytest.raises(InputError, match=f"ranking.csv as popular_domains: .*{cause}"):
        tiers(ranking, "a.com")


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped"])
def test_a_damaged_cache_is_built_again(ranking, damage):
    ranking.write_text("1,a.com")
    tiers(ranking, "a.com")
    (table,) = ranking.parent.glob("popularity-*/table.npz")
    whole = table.read_bytes()
    half = len(whole) // 2
    flipped = whole[:half] + bytes([whole[half] ^ 1]) + whole[half + 1 :]
    table.write_bytes(damaged := {"empty": b"", "cut": whole[:half], "flipped": flipped}[damage])
    popularity._cached_table.cache_clear()
    assert tiers(ranking, "a.com", "b.com") == ["top-10k", "unlisted"]
    assert table.read_bytes() != damaged


def test_a_changed_file_is_read_again(ranking):
    ranking.write_text("1,a.com")
    assert tiers(ranking, "a.com") == ["top-10k"]
    ranking.write_text("20000,a.com")
    assert tiers(ranking, "a.com") == ["top-million"]
