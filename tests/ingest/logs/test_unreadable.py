"""A log that can no longer be read says so, and what is plainly a query is never free."""

import gzip
import json
import struct
import time
from datetime import UTC

import pytest

from dnsguard.core.names import MAX_NAME
from dnsguard.ingest.files.inputs import Inputs
from tests.helpers import log_writers
from tests.helpers.frames import GOOD, pcap
from tests.helpers.lab import wait_for
from tests.helpers.live_sources import Site
from tests.helpers.log_writers import Lookup
from tests.helpers.support import counts, openings, questions, read
from tests.helpers.traffic import tunnel

UNBOUND = "[1767225600] unbound[812:0] info: {} {} TXT IN\n"
BIND = "client @0x7f 192.0.2.7#4000 (a.example.com): query: a.example.com IN A +E(0) (192.0.2.53)"
SYSLOG = "2026-01-01T00:00:00Z host "


def parsed(tmp_path, text):
    (tmp_path / "log").write_text(text)
    return read(tmp_path / "log")


def labels(count):
    return [packet.question.name[1:61].decode() for packet in tunnel("x", count, size=38)]


def test_unbounds_names_of_full_length_are_charged(tmp_path):
    names = [f"{x}.{x[::-1]}.{x[1:]}a.{x[2:]}.example.&" for x in labels(300)]
    assert len(names[0].replace("&", "com")) == 253
    batch, stats = parsed(tmp_path, "".join(UNBOUND.format("192.0.2.7", x) for x in names))
    assert counts(stats) == {"used": 300}
    assert set(batch.rows["unknown_bytes"]) == {len("com")}
    assert openings(tmp_path / "log")[0]["source"]["ip"] == "192.0.2.7"


@pytest.mark.parametrize("extra", ["", "57 192.0.2.7/40001 "])
def test_dnsmasqs_type_0_is_a_query(tmp_path, extra):
    lines = ["query a.example.com from 192.0.2.7", "query . from 192.0.2.7", "query limit reached"]
    batch, stats = parsed(tmp_path, "".join(f"{SYSLOG}dnsmasq[1]: {extra}{x}\n" for x in lines))
    assert [row[2:] for row in questions(batch)] == [("a.example.com", 0), ("", 0)]
    assert counts(stats) == {"used": 2, "other_line": 1}


ZEEK = {"ts": 1767225600.5, "id.orig_h": "192.0.2.7", "trans_id": 7}
EVE = {"timestamp": "2026-01-01T00:00:00+0000", "event_type": "dns", "src_ip": "192.0.2.7"}


@pytest.mark.parametrize(
    "line",
    [
        UNBOUND.format("192.0.2.7", "a.example.#").strip(),
        SYSLOG + "named[1]: client @0x7f 192.0.2.7#4000 (a.example.com): query: a.example",
        SYSLOG + 'coredns[1]: [INFO] 192.0.2.7:4000 - 7 "TXT IN a.example',
        json.dumps(ZEEK | {"qtype": 16}),
        json.dumps(EVE | {"dns": {"type": "query", "id": 7}}),
    ],
)
def test_a_query_whose_name_cannot_be_read_is_charged_to_its_client(tmp_path, line):
    batch, _ = parsed(tmp_path, UNBOUND.format("192.0.2.8", "a.com.") + line + "\n")
    assert batch.rows["unread_bytes"].tolist() == [0, MAX_NAME]
    assert batch.rows["client_lo"][1] >> 56 == 7


@pytest.mark.parametrize(
    "record",
    [
        ZEEK | {"opcode": 5, "query": "a.example.com"},
        EVE | {"dns": {"type": "query", "opcode": 5, "rrname": "a.example.com"}},
    ],
)
def test_another_opcode_does_not_make_a_name_free(tmp_path, record):
    batch, _ = parsed(tmp_path, UNBOUND.format("192.0.2.8", "a.com.") + json.dumps(record) + "\n")
    assert batch.rows["unread_bytes"].sum() == len("a.example.com")


def test_infobloxs_response_lines_count_only_where_there_are_no_queries(tmp_path):
    response = "client 192.0.2.7#4000 UDP: query: a.example.com IN A response: NXDOMAIN +ED"
    both = "".join(f"{SYSLOG}named[8]: {line}\n" for line in (response, BIND, response))
    assert counts(parsed(tmp_path, both)[1]) == {"used": 1, "response": 2}
    batch, _ = parsed(tmp_path, f"{SYSLOG}named[8]: {response}\n")
    assert (questions(batch)[0][2], batch.rows["rcode"][0]) == ("a.example.com", 3)


@pytest.mark.parametrize(
    "prefix",
    [
        "2022-07-07T16:34:13Z host named[1234]: info ",
        "2022-07-07T16:34:13Z host named[1234]: queries: NOTICE ",
        "7-Jul-2022 16:34:13.000 queries: info: ",
    ],
)
def test_a_severity_word_and_a_day_of_one_digit(tmp_path, prefix):
    (tmp_path / "log").write_text(prefix + BIND + "\n")
    batch, _ = read(tmp_path / "log", zone=UTC)
    assert questions(batch) == [(1657211653.0, "192.0.2.7", "a.example.com", 1)]


def test_types_as_suricata_and_zeek_spell_them(tmp_path):
    records = [
        *(
            EVE | {"dns": {"type": "query", "rrname": "a", "rrtype": x}}
            for x in ("NSAPPT", "CDSNKEY")
        ),
        *(ZEEK | {"query": "a", "qtype_name": x} for x in ("TXT", "*", "query-65399")),
    ]
    batch, _ = parsed(tmp_path, "".join(json.dumps(record) + "\n" for record in records))
    assert batch.rows["type"].tolist() == [23, 60, 16, 255, 65399]
    table = "#fields\tts\tid.orig_h\tquery\tqtype_name\n1767225600.0\t192.0.2.7\ta.com\tNULL\n"
    assert parsed(tmp_path, table)[0].rows["type"].tolist() == [10]


def test_a_modified_pcap(tmp_path):
    plain = pcap([GOOD])
    modified = struct.pack("<I", 0xA1B2CD34) + plain[4:40] + bytes(8) + plain[40:]
    (tmp_path / "plain").write_bytes(plain)
    (tmp_path / "modified").write_bytes(modified + modified[24:])
    expected = questions(read(tmp_path / "plain")[0])
    assert questions(read(tmp_path / "modified", keeps_duplicates=True)[0]) == 2 * expected


@pytest.mark.parametrize("leaves_hole", [False, True])
@pytest.mark.parametrize("is_stopped", [False, True])
def test_zeek_writes_no_new_header_after_copytruncate(tmp_path, is_stopped, leaves_hole):
    site = Site(tmp_path, log_writers.zeek_tsv)
    for size in (3_000_000, 3_001_000):
        site.write()
        site.poll(3)
        if is_stopped:
            site.stop()
        site.copy_and_truncate()
        with site.path.open("r+") as file:
            file.seek(size * leaves_hole)  # A writer that does not append goes on where it was.
            file.write(site.line() + site.line())
        if is_stopped:
            site.start()
        site.poll(6)
    site.finish()


def test_zeeks_standard_columns_need_no_header(tmp_path):
    row = (
        "1767225600.25 Cab1 192.0.2.7 4000 192.0.2.53 53 udp 7 - a.example.com 1 C_INTERNET 16 TXT "
    )
    row += "0 NOERROR F F T T 0 - - F\n"
    batch, _ = parsed(tmp_path, "\0" * 100 + row.replace(" ", "\t"))
    assert questions(batch) == [(1767225600.25, "192.0.2.7", "a.example.com", 16)]


@pytest.mark.parametrize(
    ("log", "rotated"),
    [
        ("dns.log", "dns.2027-01-04-1{}-00-00.log"),
        ("dns.log", "dns-27-01-04_1{}.00.00.log"),
        ("dns.log", "dns__2027-01-04-1{0}-00-00__2027-01-04-1{0}-59-59__.log"),
        ("json_streaming_dns.log", "json_streaming_dns.{}.log"),
        ("logs/current/dns.log", "logs/2027-01-04/dns.1{0}:00:00-1{0}:59:59.log.gz"),
        ("spool/zeek/dns.log", "logs/2027-01-0{0}/dns.1{0}:00:00-1{0}:59:59.log.gz"),
    ],
)
def test_logs_that_zeek_rotated_during_a_stop(tmp_path, log, rotated):
    for folder in ("spool/zeek", "logs"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "logs/current").symlink_to(tmp_path / "spool/zeek")
    site = Site((tmp_path / log).parent, log_writers.zeek_tsv, (tmp_path / log).name)
    site.stop()
    for number in (1, 2, 3):
        site.write()
        (target := tmp_path / rotated.format(number)).parent.mkdir(exist_ok=True)
        content = site.path.read_bytes()
        target.write_bytes(gzip.compress(content) if target.suffix == ".gz" else content)
        site.touch(target)
        site.path.unlink()
    site.write()
    site.finish()


def test_a_file_and_the_archive_that_is_being_made_of_it_count_once(tmp_path):
    site = Site(tmp_path, log_writers.zeek_tsv)
    site.stop()
    for number in (1, 2):
        site.write()
        site.path.rename(rotated := tmp_path / f"dns.2027-01-04-1{number}-00-00.log")
    rotated.with_suffix(".log.gz").write_bytes(gzip.compress(rotated.read_bytes()))
    site.touch(rotated.with_suffix(".log.gz"))
    site.write()
    site.finish()


def test_a_file_whose_queries_turn_unreadable_is_named(tmp_path):
    good = [log_writers.unbound(Lookup(1767225600 + n, "192.0.2.7", "a.com")) for n in range(50)]
    other = SYSLOG + "cron[1]: session opened\n"
    (tmp_path / "mixed").write_text("".join(line + 30 * other for line in good) + 1000 * other)
    (tmp_path / "changed").write_text("".join(good) + 2000 * "a.com was asked by 192.0.2.7\n")
    list(mixed := Inputs([tmp_path / "mixed"])), list(changed := Inputs([tmp_path / "changed"]))
    assert (mixed.stats.lost, mixed.stats.unparsed, mixed.unread) == (0, 0, {})
    assert (changed.stats.lost, changed.stats.unparsed) == (2000, 1901)
    assert "queries stopped" in changed.unread[str(tmp_path / "changed")]


@pytest.mark.parametrize("line", ["a.com was asked by 192.0.2.7\n", "1\t2\t3\n"])
def test_a_followed_log_that_turns_unreadable_warns_and_degrades_the_bound(following, line):
    following.start().send(tunnel("example.org", 3))
    assert following.metrics()["dnsguard_leak_bound_degraded"] == 0
    if "\t" not in line:
        (following.folder / "dns.log").rename(following.folder / "dns.log.1")
        time.sleep(0.2)
    with (following.folder / "dns.log").open("a") as log:
        log.write(500 * line)
    wait_for(lambda: following.metrics()["dnsguard_leak_bound_degraded"])
    assert following.metrics()["dnsguard_records_unparsed_total"] >= 400
    assert "queries stopped" in following.log()
