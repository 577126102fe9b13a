import csv
import io
import json
import os
import pty
import subprocess
from datetime import datetime

import pytest

from dnsguard.evaluate.pcap_writer import write_capture
from tests.helpers.lab import DNSGUARD
from tests.helpers.support import ROOT, VIEWS, json_lines, openings, real_files, refusal, run
from tests.helpers.traffic import ANTIVIRUS, query, site, tunnel

IODINE = ROOT / "pcaps" / "iodine.pcap"


def test_the_demo_shows_one_incident(tmp_path):
    done = run("demo", cwd=tmp_path)
    (row,) = done.stdout.splitlines()[2:]
    assert row.split()[2:4] == ["example.com", "10.53.0.1"]
    assert "records read" in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_an_event_is_in_the_common_schema():
    (event,) = openings(IODINE, "--seed", 1)
    assert datetime.fromisoformat(event["@timestamp"]).tzname() == "UTC"
    assert (event["event"]["kind"], event["ecs"]["version"]) == ("alert", "8.11.0")
    assert event["dns"]["question"]["name"].endswith(".t.example.com")
    assert "example.com" in event["message"]
    assert openings(IODINE, "--seed", 1) == [event]
    assert openings(IODINE, "--seed", 2)[0]["event"]["id"] != event["event"]["id"]


def test_hostile_names_stay_text(tmp_path):
    domain = '=[b]:x:\x1b[2j\n\t"<i>\xff.com'
    write_capture(tmp_path / "hostile", [*tunnel(domain, 100), query(10, domain)])
    escaped = r"\061[b]:x:\027[2j\010\009\034\060i\062\255.com"
    for command in ("replay", "queries", "windows"):
        assert escaped in (output := run(command, tmp_path / "hostile").stdout)
        assert not set(output) & set('\x1b"<')
    (event,) = openings(tmp_path / "hostile")
    assert event["dns"]["question"]["registered_domain"] == escaped


def test_windows_of_a_long_view_add_up_the_short_ones(site_day):
    def table(*options):
        return list(
            csv.DictReader(io.StringIO(run("windows", site_day, *options).stdout), delimiter="\t")
        )

    short = [float(row["bytes"]) for row in table() if row["domain"] == ANTIVIRUS]
    long = [
        row
        for row in json_lines("windows", site_day, "--view", "domain-6h")
        if row["domain"] == ANTIVIRUS
    ]
    assert [row["queries"] for row in long] == [360] * 4
    assert sum(row["bytes"] for row in long) == pytest.approx(sum(short), rel=1e-4)
    assert "domain-24h" in refusal("windows", site_day, "--view", "weekly")


def test_windows_flags_what_replay_reports(site_day, tmp_path):
    options = "--state", tmp_path / "state", "--config", ROOT / "configs" / "paper.yaml"
    run("train", site_day, *options)
    flagged = [row["domain"] for row in json_lines("windows", site_day, *options) if row["flagged"]]
    events = json_lines("replay", site_day, *options)
    assert flagged == [event["dns"]["question"]["registered_domain"] for event in events] != []
    assert len({event["event"]["id"] for event in events}) == len(events)


def test_a_trained_model_catches_a_slow_leak_that_the_starter_misses(trained_state, tmp_path):
    """It hides under a listed domain, to which the starter must give much room."""
    leak = tunnel(f"t.{ANTIVIRUS}", 4000, 86_400, gap=5, client="192.168.1.77")
    write_capture(tmp_path / "usual", usual := site(6, 24, seed=1, most_names=20))
    write_capture(tmp_path / "leaking", sorted([*usual, *leak]))

    def caught(capture, *options):
        events = json_lines("replay", tmp_path / capture, "--seed", 1, *options)
        return {(e["dns"]["question"].get("registered_domain"), e["source"]["ip"]) for e in events}

    assert caught("leaking") == set()
    assert (ANTIVIRUS, "192.168.1.77") in caught("leaking", "--state", trained_state)
    assert ANTIVIRUS not in dict(caught("usual", "--state", trained_state))


def test_model_show(trained_state):
    (facts,) = json_lines("model", "show", "--state", trained_state)
    assert (facts["incidents_per_day"], facts["learning"], facts["degraded"]) == (5, True, False)
    assert [view["name"] for view in facts["waiting_views"]] == ["domain-24h", "client-24h"]
    assert facts["widest_covers"][0]["domain"] == ANTIVIRUS
    sizes = [facts[f"{kind}_bytes_per_day"] for kind in ("leak_bound", "ramping", "certain")]
    assert sizes == sorted(sizes)
    assert facts["new_client_bytes_per_day"] <= facts["ordinary_client_bytes_per_day"]
    text = run("model", "show", "--state", trained_state).stdout
    assert "48 h of traffic from now" in " ".join(text.split())
    assert max(map(len, text.splitlines())) < 80


def test_model_show_says_that_the_starter_is_still_learning():
    (facts,) = json_lines("model", "show")
    assert (facts["starter"], facts["leak_bound_view"], len(facts["waiting_views"])) == (
        True,
        "domain-24h",
        len(VIEWS),
    )
    assert "Still learning" in run("model", "show").stdout


def test_a_terminal_gets_a_progress_bar_and_data_stays_clean():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    done = subprocess.run(
        [*DNSGUARD, "replay", IODINE, "--json"],
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=environment,
    )
    assert b"Reading" in os.read(ours, 2**16)
    assert json.loads(done.stdout.splitlines()[0])["event"]["kind"] == "alert"


def test_a_closed_pipe_ends_quietly(site_day):
    run("queries", IODINE)  # So that nothing is left to compile, with its message.
    with subprocess.Popen(
        [*DNSGUARD, "queries", site_day], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.mark.parametrize(
    "path", real_files("tunnels/korving/*", "tunnels/ndpi/*", "tunnels/elastic/*")
)
def test_the_starter_opens_one_incident_on_each_real_tunnel(path):
    (event,) = openings(path)
    domain = event["dns"]["question"].get("registered_domain")
    assert domain in ("example.attack", "pirate.sea", "skullseclabs.org", None)
    assert (domain is None) == (path.name == "dns_exfiltration.pcap")
