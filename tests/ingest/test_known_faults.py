"""Twenty faults that users of similar tools have met, each on the smallest input that shows it."""

import os
import struct
import sys
from datetime import UTC, datetime

import pytest
from scapy.layers.inet import TCP, UDP, fragment
from scapy.layers.l2 import Dot1Q

from dnsguard.core.keys import domain_key
from dnsguard.core.times import SECOND
from dnsguard.evaluate.pcap_writer import write_capture
from dnsguard.ingest.order import merge
from dnsguard.ingest.order.merge import MergeInput, merge_by_time
from tests.helpers import log_writers
from tests.helpers.frames import ETHER, GOOD, IPV4, WRAPPINGS, ask, pcap
from tests.helpers.live_sources import Tap
from tests.helpers.log_writers import NOON, ONE
from tests.helpers.support import (
    batch_of,
    counts,
    json_lines,
    names,
    openings,
    questions,
    read,
    refusal,
    run,
    windows_of,
)
from tests.helpers.traffic import ANTIVIRUS, CLIENT, name, query, site, tunnel

LINE = f"{NOON:.6f}\t192.0.2.7\tK3.example.com\t16\n"
IN_UTC = os.environ | {"TZ": "UTC"}


@pytest.fixture
def saved(tmp_path):
    def save(content, file_name="input"):
        (tmp_path / file_name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return tmp_path / file_name

    return save


def test_an_unexpected_style_is_read_by_content_or_refused(saved):
    assert run("queries", saved(log_writers.zeek_json(ONE), "dns.pcap")).stdout == LINE
    assert "unknown format" in refusal("queries", saved("ts,client,name\n1,192.0.2.7,a.com\n"))


def test_other_logs_in_a_folder_get_one_note(saved, tmp_path):
    saved(log_writers.eve_3(ONE), "eve.json")
    saved('{"ts":1.5,"id.orig_h":"192.0.2.7","id.resp_p":53,"service":"dns"}\n', "conn.log")
    saved("Jan  5 12:00:00 host sshd[1]: Accepted publickey\n", "auth.log")
    saved(bytes(range(256)), "wtmp")
    done = run("queries", tmp_path)
    assert (done.stdout, done.stderr.count("Skipped")) == (LINE, 1)
    assert "3 unrelated files" in done.stderr


def test_an_upgrade_adds_a_field_or_reshapes_a_record(saved):
    added = log_writers.eve_3(ONE).replace('"dns":{', '"pkt_src":"wire","dns":{"new":{"type":[]},')
    reshaped = log_writers.eve_3(ONE).replace('"type":', '"kind":')
    done = run("queries", saved(added + reshaped))
    assert done.stdout == LINE
    assert "could not be read" in done.stderr


def test_a_host_name_in_the_prefix_moves_nothing(saved):
    with_host = log_writers.dnsmasq(ONE).replace(" dnsmasq", " pi.lan dnsmasq")
    first, second = questions(read(saved(log_writers.dnsmasq(ONE) + with_host))[0])
    assert first == second


def test_decembers_lines_read_in_january(saved):
    december = datetime(2025, 12, 31, 23, tzinfo=UTC).timestamp()
    os.utime(path := saved(log_writers.dnsmasq(ONE._replace(seconds=december))), (NOON, NOON))
    assert run("queries", path, env=IN_UTC).stdout.startswith(f"{december:.6f}")
    elsewhere = saved("timezone: Asia/Tokyo", "config")
    assert run("queries", path, "--config", elsewhere).stdout.startswith(f"{december - 9 * 3600}")


def test_a_row_older_than_the_last_is_charged_and_counted(saved):
    log = saved(
        "".join(log_writers.unbound(ONE._replace(seconds=NOON + n)) for n in (0, 10, -3600))
    )
    assert [window["queries"] for window in json_lines("windows", log)] == [3]
    assert "1 queries were out of order" in run("replay", log).stderr


def test_a_log_with_no_times_is_refused_even_beside_another(saved):
    log = saved(log_writers.coredns_message(ONE))
    assert "docker logs --timestamps" in refusal("replay", log, saved(pcap([GOOD]), "good"))


def test_a_cut_or_lying_message_is_counted(saved):
    lie = ETHER / IPV4 / UDP(sport=9, dport=53) / (ONE.message()[:12] + b"\xc0\xff\0\1\0\1")
    _, stats = read(saved(pcap([lie, GOOD[:-9], GOOD])))
    assert counts(stats) == {"used": 1, "malformed": 1, "cut_short": 1}


def test_checksums_are_ignored(saved):
    assert read(saved(pcap([GOOD[:24] + b"no" + GOOD[26:40] + b"no" + GOOD[42:]])))[1].used == 1


def test_tagged_and_untagged_frames_are_read_alike(saved):
    assert read(saved(pcap([GOOD, ETHER / Dot1Q(vlan=5) / IPV4 / ask()])))[1].used == 2


def test_a_mirror_of_queries_alone_gives_its_incident(tmp_path):
    write_capture(tmp_path / "input", tunnel("example.com", 100))
    assert len(openings(tmp_path / "input")) == 1


def test_a_connection_opened_before_the_capture(saved):
    data = b"rest of another" + struct.pack(">H", len(ONE.message())) + ONE.message()
    assert names(read(saved(pcap([ETHER / IPV4 / TCP(dport=53, flags="A") / data])))[0]) == [
        ONE.name
    ]


def test_mirrored_and_tunnelled_copies_count_once(saved):
    path = saved(pcap([GOOD, GOOD, WRAPPINGS["vxlan"](IPV4 / ask())], gap=0.001))
    assert "3 records read, 1 used, 2 skipped (2 duplicate)" in run("queries", path).stderr
    assert len(run("queries", path, "--keep-copies").stdout.splitlines()) == 3


def test_traffic_between_private_addresses_is_the_main_input(tmp_path):
    write_capture(
        tmp_path / "input", tunnel("example.com", 100, client="10.0.0.7", server="10.0.0.53")
    )
    assert json_lines("replay", tmp_path / "input")[0]["source"]["ip"] == "10.0.0.7"


def test_case_does_not_split_a_domain():
    batch = batch_of(query(0, text) for text in ("a.example.co.uk", "a.EXAMPLE.Co.uK"))
    found = {key: features["queries"] for _, key, features, _ in windows_of([batch])}
    assert found[domain_key(name("example.co.uk"))] == 2


def test_telemetry_gets_a_baseline_and_causes_no_look_up(trained_state, tmp_path):
    write_capture(tmp_path / "input", site(hours=6, start_hour=24))
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nsys.addaudithook(lambda event, _: 'socket.' in event and os._exit(9))"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    arguments = "replay", tmp_path / "input", "--state", trained_state, "--seed", 1
    assert ANTIVIRUS not in run(*arguments, env=os.environ | {"PYTHONPATH": path}).stdout


def test_an_event_names_its_client_its_domain_and_a_query(tmp_path):
    write_capture(tmp_path / "input", tunnel("example.com", 100))
    (event,) = openings(tmp_path / "input")
    question = event["dns"]["question"]
    assert (event["source"]["ip"], question["registered_domain"]) == (CLIENT, "example.com")
    assert question["name"] in names(read(tmp_path / "input")[0])


def test_a_huge_dnstap_frame_leaves_the_listener_up(tmp_path):
    tap = Tap(tmp_path / "s")
    with (
        tap.connect(log_writers.START + b"\xff" * 99),
        tap.connect(log_writers.START + log_writers.dnstap(ONE)),
    ):
        assert tap.names() == [ONE.name]
    list(tap.source.close())
    assert counts(tap.source.stats) == {"used": 1, "malformed": 1}


def test_rows_do_not_pile_up_behind_a_late_source(monkeypatch):
    monkeypatch.setattr(merge, "MAX_HELD_ROWS", 20)
    pieces = batch_of(tunnel("example.com", 100)).slices(10)
    next(merge_by_time([MergeInput(pieces, 0, 3600 * SECOND)]))
    assert len(list(pieces)) == 7


def test_the_end_of_a_file_is_flushed_and_counted(saved):
    first, *_ = fragment(IPV4 / ask() / bytes(100), 64)
    done = run("queries", saved(pcap([GOOD[:20], ETHER / first])))
    assert "www.Example.com" in done.stdout
    assert "2 records read, 1 used, 1 skipped (1 cut short)" in done.stderr
