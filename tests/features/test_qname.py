import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from publicsuffixlist import PSLFILE

from dnsguard.core.keys import domain_key
from dnsguard.core.names import labels_of, name_text, wire_name
from dnsguard.core.suffix_rules import icann_rules, is_public_suffix
from dnsguard.evaluate.pcap_writer import Question
from dnsguard.features.qname import NameParser, hash_keys, hash_names, registered_domain
from dnsguard.jit.hashing import HashKey
from tests.helpers import reference
from tests.helpers.support import SECRET, batch_of
from tests.helpers.traffic import name, query

KEY = HashKey.from_secret(SECRET)
KNOWN = [
    b"com",
    b"co",
    b"UK",
    b"ck",
    b"www",
    b"arpa",
    b"in-addr",
    b"ip6",
    b"7",
    b"07",
    b"256",
    b"f",
]
NAMES = st.lists(st.sampled_from(KNOWN) | st.binary(min_size=1, max_size=63), max_size=8).filter(
    lambda labels: len(wire_name(labels)) <= 254
)


def describe(names, reader=NameParser(KEY)):  # noqa: B008
    packets = [query(0, "")._replace(question=Question(wire)) for wire in names]
    return reader.parse_names(batch_of(packets)).rows


def keys_of(names):
    sizes = describe(names)["key_length"].tolist()
    return [wire[len(wire) - size :].lower() for wire, size in zip(names, sizes, strict=True)]


@settings(max_examples=200)
@given(st.lists(NAMES, min_size=1, max_size=10))
def test_features_and_keys_agree_with_the_twin(names):
    names *= 2  # The second of each comes from the memo.
    keys = [wire_name(reference.key_labels(labels)) for labels in names]
    facts = describe([wire_name(labels) for labels in names])
    assert facts["entropy"].tolist() == pytest.approx(list(map(reference.entropy, names)), abs=1e-9)
    assert facts["special"].tolist() == list(map(reference.special_symbols, names))
    assert facts["key_length"].tolist() == list(map(len, keys))
    assert facts["key_hash"].tolist() == hash_names(KEY, keys).tolist()


def test_every_listed_suffix_agrees_with_the_library():
    with open(PSLFILE, encoding="utf-8") as file:  # noqa: PTH123
        rules = [line.strip("!\n") for line in file if line.strip() and line[0] != "/"]
    names = [name("a.b." + rule.replace("*", "any").encode("idna").decode()) for rule in rules]
    assert keys_of(names) == [wire_name(reference.key_labels(labels_of(wire))) for wire in names]


@pytest.mark.parametrize(
    ("text", "key", "has_suffix"),
    [
        ("News.BBC.co.uk", "bbc.co.uk", True),
        ("me.github.io", "github.io", True),  # A private suffix.
        ("a.b.c.ck", "b.c.ck", True),
        ("a.www.ck", "www.ck", True),
        ("co.uk", "co.uk", True),
        ("4.3.2.1.in-addr.arpa", "3.2.1.in-addr.arpa", True),
        ("x.secret.2.1.in-addr.arpa", "2.1.in-addr.arpa", True),
        ("a." * 32 + "ip6.arpa", "a." * 12 + "ip6.arpa", True),
        ("data.pirate.sea", "pirate.sea", False),
        ("wpad", "wpad", False),
    ],
)
def test_keys_by_hand(text, key, has_suffix):
    assert keys_of([name(text)]) == [name(key)]
    assert describe([name(text)])["has_suffix"][0] == has_suffix


def test_hashes_depend_on_the_secret():
    names = [name("example.com")]
    assert hash_names(KEY, names) != hash_names(HashKey.from_secret(b"another"), names)


@given(NAMES)
def test_a_name_as_text_agrees_with_the_twin(labels):
    assert name_text(wire_name(labels)) == reference.name_text(labels)


def test_the_keys_of_a_large_model_keep_their_own_hashes():
    names = [name(f"site{number}.com") for number in range(40_000)]
    assert (hash_keys(KEY, list(map(domain_key, names))) == hash_names(KEY, names)).all()


def test_a_name_is_a_public_suffix_if_each_name_below_it_has_a_key_of_its_own():
    rules = [rule.lstrip(b"!*.") for rule in icann_rules().split()]
    texts = [*rules, *(b"b." + rule for rule in rules), b"lan", b"10.in-addr.arpa"]
    names = [wire_name(text.split(b".")) for text in texts] + [wire_name([b"co.uk"])]
    unlisted = wire_name([b"lan"]), names[-1]
    for wire in names:
        has_own_keys = registered_domain(b"\1x" + wire).startswith(b"\1x") and wire not in unlisted
        assert is_public_suffix(wire) == has_own_keys, wire
    assert is_public_suffix(b"")
