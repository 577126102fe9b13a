"""Each output, against a real receiver on loopback."""

import json
import random
import shutil
import subprocess

import pytest

from dnsguard.config import Outputs
from dnsguard.core.names import wire_name
from dnsguard.evaluate.pcap_writer import Question, write_capture
from dnsguard.outputs.destinations import destinations
from tests.helpers.following import free_port
from tests.helpers.lab import wait_for
from tests.helpers.receivers import RSYSLOGD, rsyslog, webhook
from tests.helpers.support import ROOT, run
from tests.helpers.traffic import query, tunnel

OTHER = "192.168.1.77"


def test_a_dead_webhook_holds_up_nothing_and_gets_all_when_it_returns(following):
    port = free_port()
    hook = {
        "webhook": f"http://127.0.0.1:{port}/in?token=t0ken",
        "webhook_headers": {"Authorization": "k3y"},
    }
    following.configure(outputs=hook | {"file": str(following.folder / "file")})
    following.start().send(tunnel("a.com", 80))
    assert following.opened() == ["a.com"]
    assert following.metrics()['dnsguard_output_waiting_events{output="webhook"}'] == 1
    following.kill()
    following.start().send(tunnel("b.com", 80, client=OTHER))
    with webhook(port, [503, 302]) as accepted:
        wait_for(lambda: len(accepted) == 2, 40)
    assert accepted == [("/in?token=t0ken", "k3y", event) for event in following.events()]
    assert (following.folder / "file").read_text() == (following.folder / "events").read_text()
    assert "t0ken" not in following.log() + str(following.metrics())


def test_an_event_that_is_rejected_blocks_no_other(following):
    following.configure(outputs={"webhook": f"http://127.0.0.1:{(port := free_port())}"})
    with webhook(port, [400]) as accepted:
        following.start().send([*tunnel("a.com", 80), *tunnel("b.com", 80, client=OTHER)])
        assert wait_for(lambda: accepted)[0][2] == following.events()[1]
    assert following.metrics()['dnsguard_output_dropped_total{output="webhook"}'] == 1


def test_a_blocked_standard_output_stalls_no_capture(following):
    following.start(stdout=subprocess.PIPE)
    for part in range(2):
        tunnels = (tunnel(f"d{part}-{n}.com", 60, client=f"10.0.{part}.{n}") for n in range(100))
        following.send(packet for packets in tunnels for packet in packets)
    wait_for(lambda: following.metrics()["dnsguard_incidents_total"] == 200)
    assert following.metrics()['dnsguard_output_waiting_events{output="stdout"}'] > 100
    events = [json.loads(following.process.stdout.readline()) for _ in range(200)]
    assert len({event["event"]["id"] for event in events}) == 200
    following.send(tunnel("last.com", 60))
    _, *rows = following.command("incidents", "list").stdout.splitlines()
    assert (len(rows), len(set(map(len, rows))), rows[0].split()[-1]) == (201, 1, "open")


def test_the_file_rotates_and_keeps_whole_lines(tmp_path):
    outputs = Outputs(stdout=False, file=str(tmp_path / "events"), file_mib=0.001, files_kept=2)
    (file,) = destinations(outputs)
    lines = [f"{number:0499}\n" for number in range(9)]
    for line in lines:
        file.send(line)
    kept = [(tmp_path / name).read_text() for name in ("events.2", "events.1", "events")]
    assert (len(list(tmp_path.iterdir())), "".join(kept)) == (3, "".join(lines[4:]))


@pytest.mark.skipif(not RSYSLOGD, reason="needs rsyslog")
@pytest.mark.parametrize(
    "address", ["tcp://127.0.0.1:{port}", "udp://127.0.0.1:{port}", "{folder}/socket"]
)
def test_rsyslog_gets_whole_events_from_before_it_started(following, address):
    port = free_port()
    following.configure(outputs={"syslog": address.format(port=port, folder=following.folder)})
    longest = wire_name([b"\n" * 63] * 2 + [b"\xff" * 63, b"b", b"com"])
    odd = [
        p._replace(question=Question(p.question.name[:-6] + longest))
        for p in tunnel("a.com", 80, client=OTHER)
    ]
    following.start().send([*tunnel("a.com", 80), *odd])
    with rsyslog(following.folder, port) as received:
        rows = wait_for(lambda: len(received()) >= 2 and received(), 30)
    assert [row[:2] for row in rows] == [["dnsguard", "daemon.warning"]] * 2
    plain, shortened = (json.loads(row[2]) for row in rows)
    assert plain == following.events()[0]
    assert shortened["dnsguard"]["shortened"]
    assert shortened["message"] == following.events()[1]["message"]


def findings(*arguments, status):
    lines = map(json.loads, run("check", *arguments, "--json", status=status).stdout.splitlines())
    return [(line["level"], line["check"], line["message"]) for line in lines if "level" in line]


def test_check_sends_a_marked_event_through_every_output(following):
    file, port = following.folder / "file", free_port()
    following.configure(outputs={"file": str(file), "webhook": f"http://127.0.0.1:{port}"})
    arguments = ROOT / "pcaps" / "ordinary.pcap", "--config", following.config
    with webhook(port) as accepted:
        found = findings(*arguments, status=0)
    assert [check for _, check, _ in found].count("output") == 3
    assert accepted[0][2] == json.loads(file.read_text())
    assert (accepted[0][2]["tags"], accepted[0][2]["event"]["kind"]) == (["test"], "event")
    assert findings(*arguments, status=1)[-1][:2] == ("fail", "output")
    assert not following.state.exists()


def test_check_tells_what_the_tap_sees(following, trained_state):
    source, packets = random.Random(1), []
    for n in range(400):
        asked = query(n, text := f"www.somewhere{n}.com", f"192.168.1.{n % 5 + 1}")
        recased = "".join(source.choice([c, c.upper()]) for c in text)
        packets += asked, query(n + 0.001, recased, "192.168.1.53", "198.51.100.1")
    write_capture(tap := following.folder / "tap.pcap", packets)
    (trained_state / "secret").chmod(0o644)
    found = findings(tap, shutil.copy(tap, f"{tap}.mirrored"), "--state", trained_state, status=1)
    said = {check: message for _, check, message in found}
    assert [check for level, check, _ in found if level == "fail"] == ["secrecy"]
    assert said["clients"].startswith("5 seen")
    assert said["forwarders"].startswith("192.168.1.53")
    assert said["duplicates"].startswith("50%")
    assert "(0x20): 1" in said["case"]
    silent = findings("--config", following.config, "--seconds", 0.2, status=1)
    assert any("No query was seen" in message for *_, message in silent)
