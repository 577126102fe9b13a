import json
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from dnslib import QTYPE
from hypothesis import given, settings
from hypothesis import strategies as st

from dnsguard.core.batch import ANSWER, GARBAGE, QUESTION
from dnsguard.core.keys import domain_key
from dnsguard.core.names import labels_of
from dnsguard.ingest.files.inputs import Inputs
from tests.helpers import log_writers
from tests.helpers.frames import damaged
from tests.helpers.log_writers import LOOKUPS, NOON, ONE
from tests.helpers.support import counts, names, questions, total
from tests.helpers.traffic import name

EXPECTED = [lookup[:4] for lookup in LOOKUPS]
MESSAGES = (
    log_writers.bind_message,
    log_writers.unbound_message,
    log_writers.dnsmasq_message,
    log_writers.coredns_message,
)


@pytest.mark.parametrize("writer", log_writers.LOGS)
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: b"\n" + text.replace(b"\n", b"\n \n"),
        bytes.rstrip,
    ],
    ids=["clean", "crlf", "bom", "blank lines", "no last newline"],
)
def test_each_log_as_people_save_it(parse, tmp_path, writer, save):
    clean = log_writers.write(tmp_path / "clean", writer, LOOKUPS).read_bytes()
    batch, stats = parse(save(clean), written=NOON + 60)
    assert questions(batch) == EXPECTED
    assert counts(stats) == counts(parse(clean)[1])


@pytest.mark.parametrize("writer", [log_writers.zeek_json, log_writers.eve_2, log_writers.eve_3])
def test_json_in_any_order_and_spacing_with_more_fields(parse, writer):
    extra = {"tags": [{"query": "}\\", "ts": 1}, [[]]], "note": '"query":"x"', "opcode": None}
    records = (json.loads(writer(lookup)) | extra for lookup in LOOKUPS)
    text = "".join(json.dumps(record, sort_keys=True) + "\n" for record in records)
    assert questions(parse(text)[0]) == EXPECTED


def wrapped(**fields):
    return lambda message: json.dumps({k: message if v is None else v for k, v in fields.items()})


@pytest.mark.parametrize("message", [*MESSAGES, log_writers.eve_3, log_writers.zeek_json])
@pytest.mark.parametrize(
    "prefix",
    [
        "Jan  5 12:00:00 tag[1]: {}".format,
        "Jan 5 12:00:00 client tag: {}".format,
        "<30>Jan 05 12:00:00.000000 192.0.2.1 tag[1]: {}".format,
        "2026-01-05T13:30:00+01:30 host tag[1]: {}".format,
        "2026-01-05T07:00:00-0500 host tag[1]: Mar  1 00:00:00 inner[2]: {}".format,
        "Mon 2026-01-05 12:00:00 UTC host tag[1]: {}".format,
        "Mon Jan  5 12:00:00 2026 daemon.info tag[1]: {}".format,
        "1767614400.000000 host tag[1]: {}".format,
        "<30>1 2026-01-05T12:00:00Z host tag 1 - - \ufeff{}".format,
        '<30>1 2026-01-05T12:00:00Z host tag - - [meta a="b c"][x@1 y="z"] {}'.format,
        "dns-1  | 2026-01-05T12:00:00.000000000Z {}".format,
        wrapped(MESSAGE=None, __REALTIME_TIMESTAMP="1767614400000000"),
        wrapped(log=None, stream="stdout", time="2026-01-05T12:00:00Z"),
        lambda text: wrapped(MESSAGE=None, __REALTIME_TIMESTAMP="1767614400000000")(
            list(text.encode())
        ),
    ],
)
def test_each_message_behind_each_prefix(parse, prefix, message):
    assert questions(parse(prefix(message(ONE).rstrip()), written=NOON + 60)[0]) == EXPECTED[:1]


AT_NOON = "2026-01-05T12:00:00.000 "


@pytest.mark.parametrize(
    "line",
    [
        "client 192.0.2.7#1: query: K3.example.com IN TXT +",
        "queries: client 192.0.2.7#1/key k (k): view a b: query: K3.example.com IN TYPE16 -",
        "unbound[1:0] query: 192.0.2.7 K3.example.com. TXT IN",
        "dnsmasq[1]: 57 192.0.2.7/40001 query[type=16] K3.example.com from 192.0.2.7",
        "dnsmasq[1]: UDP 57 192.0.2.7/40001 query[TXT] K3.example.com from 192.0.2.7",
        '[INFO] 192.0.2.7:1 - 7 "TXT IN K3.example.com. udp 45 false 512" - - 0 2s "0"',
    ],
)
def test_the_variants_of_a_query_line(parse, line):
    assert questions(parse(AT_NOON + line)[0]) == EXPECTED[:1]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("client @0x1 192.0.2.7#1 (a.com): query failed (REFUSED) for a.com/IN/A", "other_line"),
        ("client @0x1 192.0.2.7#1 (a.com): response: a.com IN A NOERROR 1 0 0 +", "other_line"),
        ("client @0x1 192.0.2.7#1 (a.com): query: a.co", "malformed"),
        ("unbound[1:0] info: resolving a.com. A IN", "other_line"),
        ("unbound[1:0] info: 192.0.2.7 a.com. A IN NOERROR 0.000000 1 45", "response"),
        ("unbound[1:0] reply: 192.0.2.7 a.com. A IN NOERROR 0.000000 1 45", "response"),
        ("dnsmasq[1]: reply a.com is query[A] framed.com from 192.0.2.66", "other_line"),
        (
            "dnsmasq[1]: forwarded client 192.0.2.66#1: query: b.com IN A + to 192.0.2.9",
            "other_line",
        ),
        ("dnsmasq[1]: query[A] a.com fr", "malformed"),
        ("dnsmasq[1]: query[A] " + "x" * 64 + ".com from 192.0.2.7", "malformed"),
        ("[ERROR] plugin/errors: 2 a.com. A: read udp 192.0.2.7:1: i/o timeout", "other_line"),
        (
            log_writers.eve(ONE, {"type": "query", "rrname": "a.com"}, event_type="alert"),
            "other_line",
        ),
        (log_writers.eve_3(ONE)[:-9], "malformed"),
        (log_writers.zeek_json(ONE).replace(":53,", ":5353,"), "other_traffic"),
        (log_writers.eve_2(ONE).replace('"opcode":0', '"opcode":5'), "not_a_query"),
        pytest.param("x" * 2**20, "too_long", id="long"),
    ],
)
def test_a_line_that_gives_no_query_is_counted(parse, line, reason):
    _, stats = parse(f"{log_writers.unbound(ONE)}{AT_NOON}{line}\n")
    assert counts(stats) == {"used": 1, reason: 1}


@pytest.mark.parametrize(
    ("writer", "text", "labels"),
    [
        (log_writers.bind, r"a\.b\233\032\\\(.com", [b"a.b\xe9 \\(", b"com"]),
        (log_writers.bind, r"com\.", [b"com."]),
        (log_writers.bind, ".", []),
        (log_writers.coredns, r"a\ b\"\009.com", [b'a b"\t', b"com"]),
        (log_writers.unbound, "", []),
        (log_writers.dnsmasq, r"a from 10.0 \065.com", [b"a from 10", rb"0 \065", b"com"]),
        (log_writers.zeek_json, 'é"\\xe9\\x41\\\\.com', ['é"'.encode() + b"\xe9\\x41\\\\", b"com"]),
        (log_writers.eve_3, "\0\n€😀\\xff.com", ["\0\n€😀".encode() + b"\xff", b"com"]),
        (log_writers.eve_2, "", []),
    ],
)
def test_escapes_are_undone(parse, writer, text, labels):
    assert labels_of(parse(writer(ONE._replace(name=text)))[0].names()[0]) == labels


def test_type_names_agree_with_dnslib(parse):
    kinds = [*set(QTYPE.forward) - {53}, 65399]  # dnslib has HIP there too, and IANA does not.
    batch, _ = parse("".join(log_writers.bind(ONE._replace(type=kind)) for kind in kinds))
    assert batch.rows["type"].tolist() == kinds


def test_unbounds_question_marks_cost_a_byte_each_even_in_a_repeat(parse):
    batch, _ = parse(log_writers.unbound(ONE._replace(name="?" * 40 + ".example.com")) * 50)
    assert total(batch, domain_key(name("example.com")), "burst") >= 40 * 50


def test_a_name_that_dnsmasq_withholds_is_charged_and_lost_lines_are_counted(parse):
    lost = "Jan  5 12:00:00 dnsmasq[640]: overflow: 12 log entries lost\n"
    text = (
        log_writers.dnsmasq(ONE)
        + log_writers.dnsmasq(ONE._replace(name="<name unprintable>"))
        + lost
    )
    batch, stats = parse(text)
    assert batch.rows[["content", "unread_bytes"]].tolist() == [(QUESTION, 0), (GARBAGE, 254)]
    assert (stats.skipped()["no_name"], stats.lost) == (1, 12)


QUESTIONS = [{"rrname": "a.com", "rrtype": "65399"}, {"rrname": "b.com", "rrtype": "A"}]
ANSWERED = {"rcode": "NXDOMAIN", "answers": [{"rrname": "c.com", "rdata": "x" * 20}] * 2}
RESPONSES = [
    log_writers.eve(ONE, {"version": 2, "type": "answer"} | QUESTIONS[0] | ANSWERED),
    log_writers.eve(
        ONE, {"type": "response", "queries": QUESTIONS[:1]} | ANSWERED, is_reversed=True
    ),
]


@pytest.mark.parametrize("response", RESPONSES, ids=["2", "3"])
def test_eve_responses_stand_in_only_where_there_are_no_requests(parse, tmp_path, response):
    batch, stats = parse(response + log_writers.eve(ONE, {"type": "request", "queries": QUESTIONS}))
    assert (names(batch), counts(stats)) == (["a.com", "b.com"], {"used": 2, "response": 1})
    assert batch.rows[["content", "rcode", "answer_bytes"]].tolist()[0] == (ANSWER, 3, 40)
    assert questions(parse(response)[0]) == [(NOON, ONE.client, "a.com", 65399)]
    list(inputs := Inputs([tmp_path / "input"]))
    assert "Only responses" in inputs.notes[0]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (log_writers.ZEEK_HEADER + log_writers.zeek_tsv(ONE), 9),
        (log_writers.zeek_json(ONE), 13),
        (log_writers.coredns(ONE), 90),
    ],
    ids=["tsv", "json", "coredns"],
)
def test_a_logged_response_is_on_its_querys_row(parse, text, size):
    batch, _ = parse(text)
    assert batch[batch.has_response()].rows[["rcode", "answer_bytes"]].tolist() == [(3, size)]


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(29.5, 29.5), (29500, 29.5), (1767614400250, NOON + 0.25), (1767614400, NOON)],
)
def test_zeeks_numbers_for_a_time(parse, value, seconds):
    assert (
        questions(parse(json.dumps(log_writers.zeek_record(ONE) | {"ts": value}))[0])[0][0]
        == seconds
    )


def times_of(parse, stamps, **options):
    text = "".join(f"{stamp} dnsmasq[1]: {log_writers.dnsmasq_message(ONE)}\n" for stamp in stamps)
    return [question[0] for question in questions(parse(text, **options)[0])]


@given(moment=st.datetimes(datetime(1971, 1, 1), datetime(2100, 1, 1), timezones=st.just(UTC)))
def test_dates_agree_with_the_standard_library(parse, moment):
    stamps = [moment.isoformat(), moment.strftime("%d-%b-%Y %T.%f"), moment.strftime("%b %e %T.%f")]
    assert times_of(parse, stamps, written=moment.timestamp()) == [moment.timestamp()] * 3


@pytest.mark.parametrize(
    ("stamps", "written", "expected"),
    [
        (
            ["Dec 31 23:59:59", "Jan  1 00:00:01"],
            "2026-01-01",
            ["2025-12-31T23:59:59", "2026-01-01T00:00:01"],
        ),
        (
            ["Dec 31 23:59:59", "Jan  9 00:00:00"],
            "2026-01-02",
            ["2025-12-31T23:59:59", "2026-01-09"],
        ),
        (["Feb 29 00:00:00"], "2027-06-01", ["2024-02-29"]),
        (
            ["Oct 25 02:50:00", "Oct 25 02:05:00", "Oct 25 02:35:00"],
            "2026-11-01",
            ["2026-10-25T00:50Z", "2026-10-25T01:05Z", "2026-10-25T01:35Z"],
        ),
    ],
)
def test_the_year_and_the_zone_are_inferred(parse, stamps, written, expected):
    zone = ZoneInfo("Europe/Prague")
    moments = map(datetime.fromisoformat, [written, *expected])
    written, *expected = (m.replace(tzinfo=m.tzinfo or zone).timestamp() for m in moments)
    assert times_of(parse, stamps, zone=zone, written=written) == expected


SEEDS = [line.encode() for line in (*(writer(ONE) for writer in log_writers.LOGS[1:]), *RESPONSES)]


@settings(max_examples=200)
@given(lines=st.lists(damaged(SEEDS), max_size=30))
def test_damaged_lines_never_lose_their_batch(parse, lines):
    good = log_writers.eve_3(ONE._replace(name="good.com")).encode()
    batch, stats = parse(b"\n".join([good, *lines, good]), keeps_duplicates=True)
    assert names(batch).count("good.com") == 2
    assert len(names(batch)) == stats.used
