import codecs
import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnsguard.core.addresses import address_from_words
from dnsguard.core.names import labels_of
from dnsguard.core.times import SECOND
from dnsguard.errors import InputError
from tests.helpers.support import counts, questions, read, real_files
from tests.helpers.traffic import address, name

FIELDS = ["ts", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "query", "qtype"]
ROWS = [
    ["1000.250000", "192.0.2.7", "4000", "192.0.2.53", "53", "a.example.com", "1"],
    ["1001", "2001:db8::7", "4001", "2001:db8::53", "53", "b.example.com", "28"],
]


def log(rows=ROWS, fields=FIELDS):
    lines = ["#separator \\x09", "#unset_field\t-", "\t".join(["#fields", *fields])]
    return "".join(line + "\n" for line in [*lines, *map("\t".join, rows)]).encode()


def summary(batch):
    columns = batch.rows[["time", "client_hi", "client_lo", "port", "type"]].tolist()
    return [
        (time, address_from_words(head, tail), port, query_type, text)
        for (time, head, tail, port, query_type), text in zip(columns, batch.names(), strict=True)
    ]


@pytest.mark.parametrize(
    "content",
    [
        log(),
        log().replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + log(),
        b"\n" + log().replace(b"\n", b"\n \n"),
        log().rstrip(),
        log() + b"#close\t2026-01-01",
        log().replace(b"\n", b"\t\n"),
        log().replace(b"\t", b"|").replace(b"\\x09", b"\\x7c"),
        log([row[::-1] for row in ROWS], FIELDS[::-1]),
        log([["x", *row, ""] for row in ROWS], ["uid", *FIELDS, "label"]),
        log(ROWS[:1]) + log([ROWS[1][::-1]], FIELDS[::-1]),
        log(ROWS[::-1]),
    ],
)
def test_logs_as_people_save_them(parse, content):
    batch, stats = parse(content)
    assert summary(batch) == [
        (1000.25 * SECOND, address("192.0.2.7"), 4000, 1, name("a.example.com")),
        (1001 * SECOND, address("2001:db8::7"), 4001, 28, name("b.example.com")),
    ]
    assert stats.read == 2


def changed(**fields):
    return [
        fields.get(field.replace(".", "_"), old) for field, old in zip(FIELDS, ROWS[0], strict=True)
    ]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        (r"k3\xe9\x00.com", [b"k3\xe9\0", b"com"]),
        (r"a\\x41.com", [rb"a\x41", b"com"]),
        ("é.com.", ["é".encode(), b"com"]),
        ("a..b.com", [b"a", b".b", b"com"]),
        ("(empty)", []),
    ],
)
def test_escapes_are_undone(parse, text, labels):
    assert labels_of(parse(log([changed(query=text)]))[0].names()[0]) == labels


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (changed(id_resp_p="5353"), "other_traffic"),
        (changed(query="-"), "no_name"),
        (changed(ts="yesterday"), "no_time"),
        (changed(ts="1000,25"), "no_time"),
        (changed(id_orig_h="192.0.2.256"), "malformed"),
        (changed(qtype="70000"), "malformed"),
        (changed(query="x" * 64 + ".com"), "malformed"),
        (changed(query="x." * 130 + "com"), "malformed"),
        (ROWS[0][:-1], "malformed"),
        ([*ROWS[0], "more"], "malformed"),
    ],
)
def test_a_row_that_gives_no_query_is_counted(parse, row, reason):
    _, stats = parse(log([ROWS[0], row, ROWS[1]]))
    assert (stats.read, stats.used, stats.skipped()[reason]) == (3, 2, 1)


def test_the_original_case_an_unset_type_and_updates(parse):
    rows = [[*changed(qtype="-"), "A.Example.com", "0"], [*ROWS[0], "-", "5"]]
    batch, stats = parse(log(rows, [*FIELDS, "original_query", "opcode"]))
    assert [row[2:] for row in questions(batch)] == [("A.Example.com", 0)]
    assert stats.skipped()["not_a_query"] == 1


@given(
    text=st.ip_addresses().map(str)
    | st.ip_addresses(v=6).map(lambda found: found.exploded)
    | st.ip_addresses(v=4).map("::ffff:{}".format)
    | st.lists(
        st.sampled_from([":", ":", "::", "1", "ab", "12345", ".", "1.2.3.4"]), max_size=17
    ).map("".join)
)
def test_addresses_agree_with_the_standard_library(parse, text):
    batch, _ = parse(log([changed(id_orig_h=text), ROWS[1]]))
    try:
        expected = [address(str(ipaddress.ip_address(text)))]
    except ValueError:
        expected = []
    assert [row[1] for row in summary(batch)[:-1]] == expected


def test_another_zeek_log_is_named_as_such(parse):
    with pytest.raises(InputError, match="lacks query"):
        parse(log([], ["ts", "id.orig_h", "duration"]))


def test_lines_that_end_in_cr_alone_are_named(parse):
    with pytest.raises(InputError, match="CR alone"):
        parse(log().replace(b"\n", b"\r"))


@pytest.mark.parametrize("size", [2**20 + 1, 5_000_000])
def test_a_line_past_the_limit_is_skipped(parse, size):
    _, stats = parse(log() + b"x" * size + b"\n" + log())
    assert counts(stats) == {"used": 4, "too_long": 1}


@pytest.mark.parametrize("path", real_files("formats/zeek-logs/tsv/dns.log"))
def test_a_real_log(path):
    rows = [line.split("\t") for line in path.read_text().splitlines() if line[0] != "#"]
    expected = sorted(name(row[9]) for row in rows if row[5] == "53" and row[9] != "-")
    assert sorted(read(path)[0].names()) == expected != []
