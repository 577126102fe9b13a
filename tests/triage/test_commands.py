"""The analyst's commands, beside a running daemon."""

import shutil
import subprocess
import time
from contextlib import closing
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from dnsguard.config import Config
from dnsguard.core.keys import domain_key
from dnsguard.core.names import wire_name
from dnsguard.core.times import DAY_SECONDS
from dnsguard.daemon.retention import enforce_retention
from dnsguard.detect.draws import Draws
from dnsguard.evaluate.pcap_writer import Question, write_capture
from dnsguard.model.bounds import bounds_of
from dnsguard.model.model import STARTER_PATH, Model
from dnsguard.outputs.rpz import zone
from dnsguard.store.store import Store
from dnsguard.train.recording import record_history
from tests.helpers.lab import wait_for
from tests.helpers.support import ROOT, batch_of, json_lines, refusal, run
from tests.helpers.traffic import ANTIVIRUS, CLIENT, MIDNIGHT, address, name, site, tunnel

OTHER = "192.168.1.77"
HOSTILE = [
    b"<script>alert(1)</script>",
    b"\x1b]0;x\x07\x1b[2J",
    b"[red]x[/]",
    b"a\nb\r\"'\\",
    b"\xff\xfe;$(",
]


def hostile_tunnel(owner):
    for number, packet in enumerate(tunnel("", 100, client=f"10.0.0.{HOSTILE.index(owner)}")):
        labels = wire_name([HOSTILE[number % len(HOSTILE)], owner, b"com"])
        yield packet._replace(question=Question(packet.question.name + labels))


def is_plain(text):
    return text.replace("─", "").isascii() and text.replace("\n", "").isprintable()


def test_verdicts_are_given_while_it_runs_and_outlast_a_restart(following):
    following.start().send([*tunnel("a.com", 80), *tunnel("b-tunnel.com", 80, client=OTHER)])
    first, second = sorted(following.json("incidents", "list"), key=lambda row: row["domain"])
    assert (first["status"], first["client"]) == ("open", CLIENT)
    (shown,) = following.json("incidents", "show", first["id"][:6])
    assert shown["dnsguard"]["evidence"]["queries"] == 80
    assert following.json("explain", "x.a.com")[0]["incident"] == first["id"]

    told = following.command("incidents", "close", first["id"], "--as", "benign", "--note", "Ours.")
    assert "as cover for" in told.stderr
    following.command("incidents", "close", second["id"], "--as", "malicious")
    closed = wait_for(lambda: (found := following.events("incident-closed"))[1:] and found)
    assert [e["dnsguard"]["incident"]["verdict"] for e in closed] == ["benign", "malicious"]
    assert following.json("incidents", "list", "--open") == []

    following.stop()
    following.start().send(
        [*tunnel("a.com", 80, seed=1), *tunnel("b-tunnel.com", 80, seed=1, client=OTHER)]
    )
    assert following.opened() == ["a.com", "b-tunnel.com", "b-tunnel.com"]
    assert len({e["dnsguard"]["incident"]["id"] for e in following.events("incident-opened")}) == 3

    following.stop()
    following.command("incidents", "close", first["id"], "--as", "exercise")
    following.start().send(tunnel("a.com", 80, seed=2))
    assert following.opened()[-1] == "a.com"
    policy = following.command("incidents", "rpz").stdout
    assert ("*.b-tunnel.com CNAME ." in policy, "a.com" in policy) == (True, False)
    for command in (["list"], ["show", first["id"]]):
        lines = following.command("incidents", *command).stdout.splitlines()
        assert max(map(len, lines)) < 80
    assert "No incident" in refusal("incidents", "show", "zz", "--config", following.config)


def test_an_allowance_applies_on_reload_with_no_retrain(following):
    following.start()
    (following.folder / "allowed.yaml").write_text(
        "allowances:\n- {suffix: av.a.com, bytes_per_day: 50 kB, expires: 2099-01-01, reason: Ours}"
    )
    following.reload(allowances="allowed.yaml")
    assert "av.a.com adds 50.0 kB a day" in following.log()
    following.send(tunnel("av.a.com", 1000))
    (facts,) = following.json("explain", "a.com")
    assert (facts["answer"], facts["queries"], facts["bytes_charged"]) == ("allowed", 1000, 0)
    assert facts["health"]["queries"] == 1000
    assert following.events() == []

    following.stop()
    following.start().send(tunnel("av.a.com", 1000, seed=1))
    assert following.opened() == ["a.com"]


def test_explain_tells_each_reason(tmp_path):
    """The state's own draws decide which of the domains that are over the line got through."""
    state, capture = tmp_path / "state", tmp_path / "day.pcap"
    over = [  # These are too small and slow for the starter, so `train` opens no incident.
        packet
        for n in range(40)
        for packet in tunnel(f"over{n}.com", 30, 4 * DAY_SECONDS + n, 1000, client=f"10.0.0.{n}")
    ]
    usual = site(5 * 24, most_names=20)
    write_capture(capture, sorted([*usual, *over], key=lambda packet: packet.time))
    settings = "learning_hours: 72\nincidents_per_day: 9\ndefences: {client_share: null}"
    (tmp_path / "config").write_text(settings)
    run("train", capture, "--state", state, "--config", tmp_path / "config")

    def explained(key, *at):
        return json_lines("explain", key, *at, "--state", state)[0]

    assert explained("nowhere.com")["answer"] == "not seen"
    assert "No traffic at all" in explained("site1.com", "--at", "2020-01-01")["message"]
    assert explained("over1.com", "--at", "2026-01-08T23:59:00Z")["answer"] == "not seen"
    usual = explained("www.site1.com", "--at", "2026-01-08T12:00+02:00")
    assert (usual["answer"], usual["at"]) == ("below the line", "2026-01-08T10:00:00Z")
    assert all(view["bytes"] < view["line_bytes"] for view in usual["views"])
    assert explained("192.168.1.12")["answer"] == "below the line"

    draws, day = Draws((state / "secret").read_bytes()), (MIDNIGHT + 4 * DAY_SECONDS, DAY_SECONDS)
    by_draw = sorted(range(40), key=lambda n: draws.draw(domain_key(name(f"over{n}.com")), day))
    caught, lucky = (explained(f"over{by_draw[place]}.com") for place in (0, -1))
    assert (caught["answer"], lucky["answer"]) == ("not watched", "lost the draw")
    assert 0 < max(view["probability"] for view in lucky["views"]) < 1
    assert max(map(len, run("explain", "over1.com", "--state", state).stdout.splitlines())) < 80


def traces(state, *needles):
    files = [path for path in state.rglob("*") if path.is_file()]
    return {(p.name, n) for p in files for n in needles if n in p.read_bytes().lower()}


@pytest.mark.parametrize("is_running", [True, False])
def test_forget_leaves_no_trace_in_any_file(following, trained_state, is_running):
    trained_state.rename(following.state)
    following.command("model", "exclude", "x.com", "--reason", f"For {CLIENT}.")
    following.start().send([*tunnel("secret-host.kept.com", 400), *tunnel(ANTIVIRUS, 3000)])
    following.send(tunnel("other.kept.com", 400, client="192.168.1.100"))
    following.command("explain", "kept.com")
    if not is_running:
        following.kill()
    label = ANTIVIRUS.partition(".")[0].encode()
    spellings = {
        CLIENT: [
            address(CLIENT),
            address(CLIENT).hex().encode(),
            f'{CLIENT}"'.encode(),
            f"{CLIENT}.".encode(),
        ],
        ANTIVIRUS: [label, label.hex().encode()],
        "Secret-Host.kept.com": [b"secret-host", b"secret-host".hex().encode()],
    }
    for subject, needles in spellings.items():
        assert traces(following.state, *needles)
        following.command("forget", subject)
        assert traces(following.state, *needles) == set()
    if is_running:
        following.stop()
        assert (
            traces(following.state, *(n for needles in spellings.values() for n in needles))
            == set()
        )
    (kept,) = (row for row in following.json("incidents", "list") if row["domain"] == "kept.com")
    assert "192.168.1.100" in following.command("incidents", "show", kept["id"]).stdout
    following.command("model", "include", 1)
    assert following.json("explain", "site1.com", "--at", "2026-01-05T23:00")[0]["queries"] > 1000
    assert "spans many" in refusal("forget", "co.uk", "--config", following.config)


def test_a_state_with_pseudonyms_holds_no_address_and_still_answers_to_one(
    following, trained_state
):
    following.configure(pseudonyms=True)
    following.start().send(tunnel("a.com", 100))
    following.stop()
    assert (
        traces(following.state, address(CLIENT), address(CLIENT).hex().encode(), CLIENT.encode())
        == set()
    )
    (facts,) = json_lines("explain", CLIENT, "--state", following.state)
    assert (facts["answer"], facts["client"]) == ("incident", following.events()[0]["source"]["ip"])
    sample = ROOT / "pcaps" / "iodine.pcap"
    assert "new state" in refusal(
        "train", sample, "--config", following.config, "--state", trained_state
    )


def test_evidence_expires_apart_from_verdicts_and_the_state_keeps_its_cap(following):
    following.start().send([*tunnel("a.com", 80), *tunnel("b.com", 80, client=OTHER)])
    following.stop()
    with closing(Store(following.state, access="write")) as store:
        judged, unjudged = store.incidents.all()
        now = int(time.time())
        store.incidents.save_verdict(replace(judged, closed=now, verdict="malicious"))
        store.incidents.save_verdict(replace(unjudged, closed=now))
        assert enforce_retention(store, Config(), now + 400 * DAY_SECONDS)  # A clock that leapt.
        assert len(store.incidents.all()) == 2

        later = (now - MIDNIGHT) // 3600 + 31 * 24
        quiet_days = batch_of(site(72, later, most_names=20))
        record_history([quiet_days], store, config := Config(learning_hours=24))
        assert enforce_retention(store, config, now + 34 * DAY_SECONDS)
        # An incident from the learning period keeps its record even with no verdict.
        kept = [(record.id, record.client) for record in store.incidents.all()]
        assert kept == [(judged.id, None), (unjudged.id, None)]
        assert (store.incidents.evidence_json(judged.id), store.outbox.count_after(0)) == (None, 0)

        cap = (store.size() - 2**19) / 2**20
        assert enforce_retention(store, replace(config, state_mib=cap), now + 34 * DAY_SECONDS)
        assert store.size() <= cap * 2**20
        assert 24 < len(store.history.spans()) < 72
        assert not enforce_retention(store, replace(config, state_mib=1), now + 34 * DAY_SECONDS)
    assert "evidence is not kept" in following.command("incidents", "show", judged.id).stdout


class _Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_hostile_names_stay_text_everywhere(following):
    packets = [packet for owner in HOSTILE for packet in hostile_tunnel(owner)]
    following.start().send(packets)
    rows = following.json("incidents", "list")
    assert len(rows) == len(HOSTILE)
    texts = [
        (following.folder / "events").read_text(),
        following.command("incidents", "list").stdout,
    ]
    for row in rows:
        texts.append(following.command("incidents", "show", row["id"]).stdout)
        texts.append(following.command("explain", row["domain"]).stdout)
        assert row["id"] in texts[-1]
    assert "[red]x[/].com" in texts[1]
    following.command("incidents", "close", rows[0]["id"], "--as", "benign", "--note", "\x1b[2J")
    texts += following.command("incidents", "show", rows[0]["id"]).stdout, following.log()
    assert all(is_plain(text) and "<script" not in text for text in texts)

    write_capture(capture := following.folder / "hostile.pcap", packets)
    assert is_plain(run("replay", capture, "--report", following.folder / "page.html").stdout)
    page = _Page((following.folder / "page.html").read_text())
    assert {"svg", "rect"} <= page.tags
    assert "script" not in page.tags
    assert all(link.startswith("#") for link in page.links)
    assert all(row["domain"] in page.text for row in rows)
    assert f"Leak bound: {bounds_of(Model.load(STARTER_PATH)).leak / 1000:.2f} kB" in page.text


@pytest.mark.skipif(not shutil.which("named-checkzone"), reason="needs named-checkzone")
def test_bind_reads_the_zone_and_no_name_blocks_another(tmp_path):
    safe = [wire_name([owner, b"com"]) for owner in (*HOSTILE, b"@", b"$include", b"a b.c")]
    unsafe = [name("*.com"), name("com"), b"", name("0.rpz-ip"), name("com.rpz-nsdname")]
    covered = b"\1a\1b" + safe[0]
    (tmp_path / "zone").write_text(zone(dict.fromkeys((covered, *safe, *unsafe), "id"), 1))
    command = "named-checkzone", "-D", "-i", "none", "-k", "fail", "rpz.test", tmp_path / "zone"
    dump = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    owners = [line.split()[0] for line in dump.splitlines() if "CNAME" in line]
    assert len(owners) == 2 * len(safe)
    assert all(owner.endswith(".com.rpz.test.") and owner != "*.com.rpz.test." for owner in owners)
