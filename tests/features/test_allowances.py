import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnsguard.config import Config
from dnsguard.config.allowances import MAX_ALLOWANCES, Allowance
from dnsguard.core.keys import DOMAIN
from dnsguard.features import qname
from dnsguard.features.allowances import Allowances
from dnsguard.features.qname import NameParser
from dnsguard.jit.hashing import HashKey
from tests.helpers.support import batch_of, pipeline, windows_of
from tests.helpers.traffic import CLIENT, query

KEY = HashKey.from_secret(b"")


def reverse(address):
    return ipaddress.ip_address(address).reverse_pointer


@pytest.mark.parametrize(
    ("suffix", "inside", "outside"),
    [
        # A private reverse zone is never charged, so these are of public addresses.
        ("169.192.in-addr.arpa", reverse("192.169.7.9"), reverse("192.170.7.9")),
        ("11.in-addr.arpa", reverse("11.1.2.3"), reverse("111.1.2.3")),
        ("in-addr.arpa", reverse("11.1.2.3"), reverse("2001:db9::1")),
        ("9.b.d.0.1.0.0.2.ip6.arpa", reverse("2001:db9:7::1"), reverse("2001:dba::1")),
        ("ip6.arpa", reverse("2001:db9::1"), reverse("11.1.2.3")),
        ("uk", "www.example.co.uk", "www.example.com"),
        ("corp", "pc.office.corp", "pc.office.megacorp"),
    ],
)
def test_an_allowance_covers_every_key_below_its_suffix(suffix, inside, outside):
    config = Config(allowances=(Allowance(suffix, "1 MB", "Ours."),))
    windows = windows_of([batch_of([query(0, inside), query(60, outside)])], config=config)
    charged = [features["bytes"] > 0 for _, key, features, _ in windows if key[0] == DOMAIN]
    assert charged == [False, True]


labels = st.lists(st.sampled_from(["a", "A", "b", "ab", "1", "arpa", "in-addr"]), max_size=4)
terms = st.tuples(labels, st.sampled_from([(), (CLIENT,), ("10.0.0.0/8",)]), st.booleans())


@given(st.lists(terms, min_size=1, max_size=12), st.lists(labels, min_size=1, max_size=12))
def test_the_longest_suffix_that_applies_is_chosen_and_then_the_first(listed, asked):
    allowances = [
        Allowance(".".join(suffix) or ".", number + 1, "Ours.", clients, "2001-01-01" * is_expired)
        for number, (suffix, clients, is_expired) in enumerate(listed)
    ]
    allowed = Allowances([(a, Config().networks_of(a.clients)) for a in allowances], KEY)
    batch = batch_of([query(second, ".".join(name)) for second, name in enumerate(asked)])
    for name, row in zip(
        asked, allowed.matches(batch, NameParser(KEY).parse_names(batch).rows), strict=True
    ):
        fitting = [
            (-len(suffix), number + 1)
            for number, (suffix, clients, is_expired) in enumerate(listed)
            if list(map(str.lower, name[::-1][: len(suffix)])) == list(map(str.lower, suffix[::-1]))
            and clients != ("10.0.0.0/8",)
            and not is_expired
        ]
        assert (allowed.usage["limit"][row] if row >= 0 else 0) == min(fitting, default=(0, 0))[1]


def test_a_reload_does_not_build_the_suffix_table_for_each_allowance(monkeypatch):
    running, built, build = pipeline(), [], qname.suffix_table
    monkeypatch.setattr(qname, "suffix_table", lambda key: built.append(key) or build(key))
    allowances = tuple(Allowance(f"av.site{n}.com", 1000, "Ours.") for n in range(MAX_ALLOWANCES))
    running.reconfigure(Config(allowances=allowances), running.model)
    assert len(built) == 1  # The name parser needs it.
