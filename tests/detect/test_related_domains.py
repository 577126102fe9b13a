"""One host's related domains make one incident, in the pipeline and in a state."""

import base64
import random
from collections import Counter
from dataclasses import replace

import pytest

from dnsguard.config import Config
from dnsguard.core.keys import client_key, domain_key, key_text
from dnsguard.core.names import name_text
from dnsguard.daemon.persistence import Persistence
from dnsguard.detect import tracker
from dnsguard.detect.kinship import kinship_marks
from dnsguard.evaluate.pcap_writer import write_capture
from dnsguard.model.model import Model, Rule
from dnsguard.model.views import View
from dnsguard.outputs.ecs import event_line, incident_event
from dnsguard.pipeline import Pipeline
from dnsguard.store.recorder import HistoryRecorder
from dnsguard.store.store import Store
from dnsguard.train.recording import record_history
from dnsguard.train.withheld import withheld_traffic
from dnsguard.triage.blocking import blocked_names
from dnsguard.triage.erase import forget
from dnsguard.triage.erase_target import EraseTarget
from dnsguard.triage.verdicts import give_verdict
from tests.helpers.support import batch_of, json_lines, pipeline, run
from tests.helpers.traffic import CLIENT, MIDNIGHT, RESOLVER, address, name, query, tunnel

OTHER, DAY = "192.168.1.77", 86_400
ROBIN = [f"robin-{letter}-relay.com" for letter in "abcdefgh"]
SAITAMA = [f"saitama-{letter}-relay.com" for letter in "abc"]


def rogue_robin(count=120, start=0, domains=ROBIN, session="k7f3q9xw", **options):
    """A name each 5 s under the next domain. Every other name is the last label again."""
    source = random.Random(session)
    for step in range(count):
        if step % 2 == 0:
            data = base64.urlsafe_b64encode(source.randbytes(21)).decode()
        label = f"{session}-{step // 2}-{data}"
        yield query(start + 5 * step, f"{label}.{domains[step % len(domains)]}", **options)


def saitama(domains=SAITAMA):
    """44 names in 40 minutes, which have nothing in common."""
    source = random.Random(1)
    for step in range(44):
        label = "".join(source.choices("abcdefghijklmnopqrstuvwxyz0123456789", k=9 + step * 7 % 24))
        yield query(55 * step, f"{label}.{source.choice(domains)}")


def browsing(count):
    """What makes an address look like a gateway: 300 domains in every five minutes."""
    return [query(n / 20 + n // 300 * 285 - 15, f"www.shop-{n % 300}-x.com") for n in range(count)]


def sweep(zones):
    return [
        query(n / 50, f"{n % 256}.{n // 256}.34.93.in-addr.arpa", type=12)
        for n in range(256 * zones)
    ]


def storm(domains):
    return [p for n in range(domains) for p in tunnel(f"storm-{n}-x.com", 25, n, gap=0.5)]


def events(packets, size=10**6, **options):
    batch, detector = batch_of(packets).sorted_by_time(), pipeline(**options)
    alerts = *detector.run(batch.slices(size)), *detector.close_incidents()
    return [incident_event(alert) for alert in alerts]


def story(found):
    return [(e["event"]["action"][9:], e["event"].get("reason")) for e in found]


def domains_by_incident(found):
    """The sorted domains of each incident, as of its closing."""
    closings = [e for e in found if e["event"]["action"] == "incident-closed"]
    assert len(closings) == story(found).count(("opened", None))
    return sorted(sorted(e["dnsguard"].get("domains", [])) for e in closings)


@pytest.mark.parametrize(("traffic", "domains"), [(rogue_robin, ROBIN), (saitama, SAITAMA)])
def test_malware_that_rotates_is_one_incident_with_all_its_domains(traffic, domains):
    site = [query(n, f"{host}.small-bakery-x.com") for n, host in enumerate(("www", "img", "api"))]
    found = events([*traffic(), *site])
    assert domains_by_incident(found) == [domains]
    assert len({e["dnsguard"]["incident"]["id"] for e in found}) == 1
    last = found[-1]
    assert last["dns"]["question"]["registered_domain"] in domains
    assert last["dns"]["question"]["name"].endswith(last["dns"]["question"]["registered_domain"])
    assert last["source"]["ip"] == CLIENT
    assert f"{len(domains)} domains" in last["message"]


def test_a_forwarded_leg_adds_no_incident():
    own = list(rogue_robin())
    outside = rogue_robin(start=0.002, client=RESOLVER, server="198.51.100.9")
    found = events([*own, *outside])
    assert domains_by_incident(found) == [ROBIN]
    assert {e["source"]["ip"] for e in found} == {CLIENT}


def test_a_later_domain_escalates_and_keeps_the_incident_open():
    found = events([
        *tunnel("first-x.com", 60),
        *tunnel("second-x.com", 60, 7200),
        *tunnel("second-x.com", 60, DAY + 7200, seed=1),
        query(4 * DAY, "www.example.com", OTHER),
    ])  # fmt: skip
    assert found[0]["dnsguard"]["domains"] == ["first-x.com"]
    (joined,) = (e for e in found if e["event"].get("reason") == "domain")
    assert joined["dnsguard"]["domains"] == ["first-x.com", "second-x.com"]
    assert joined["message"].startswith("Queries under second-x.com")
    assert joined["@timestamp"].startswith("2026-01-05T02:00:0")
    assert (story(found)[-1], found[-1]["@timestamp"][:10]) == (("closed", "quiet"), "2026-01-08")


def test_a_childs_escalation_is_its_parents():
    found = events([
        *tunnel("first-x.com", 60),
        *tunnel("second-x.com", 60, 100),
        *tunnel("second-x.com", 900, 200, seed=1),
    ])  # fmt: skip
    assert domains_by_incident(found) == [["first-x.com", "second-x.com"]]
    grown = [e["message"] for e in found if e["event"].get("reason") == "volume"]
    assert any(message.startswith("Queries under second-x.com") for message in grown)


def test_two_hosts_are_two_incidents():
    found = events([*tunnel("first-x.com", 60), *tunnel("second-x.com", 60, 100, client=OTHER)])
    assert domains_by_incident(found) == [["first-x.com"], ["second-x.com"]]


@pytest.mark.parametrize("gap", [0.1, 5])
def test_a_gateways_unrelated_tunnels_stay_apart(gap):
    tunnels = [*tunnel("first-x.com", 60, 30, gap), *tunnel("second-x.com", 60, 32, gap)]
    found = domains_by_incident(events([*browsing(900), *tunnels]))
    assert [domains for domains in found if domains] == [["first-x.com"], ["second-x.com"]]


def test_behind_a_gateway_only_kin_are_merged():
    found = events([*browsing(900), *rogue_robin(start=30), *tunnel("other-x.com", 60, 32, 5)])
    assert domains_by_incident(found) == [["other-x.com"], ROBIN]


@pytest.mark.parametrize(
    ("first", "second", "are_kin"),
    [
        ("k7f3q9xw-1-aaaaaa.a.com", "K7F3Q9XW-2-bbbbbb.b.com", True),
        ("1.mzxw6ytboi2gk3tf.a.com", "22.mzxw6ytboi2gk3tf.b.com", True),
        ("autodiscover.a.com", "autodiscover.b.com", False),
        ("000000001-abcdefg.a.com", "000000002-hijklmn.b.com", False),
    ],
)
def test_kinship(first, second, are_kin):
    marks = set(kinship_marks(name("a.com"), name(first)))
    assert bool(marks & {*kinship_marks(name("b.com"), name(second))}) == are_kin


@pytest.mark.parametrize("background", [[], browsing(300)], ids=["host", "gateway"])
def test_a_reverse_sweep_is_one_incident(background):
    strict = Model((Rule(View("domain-24h", "domain", DAY), 10, 10),))  # It flags every zone.
    found = events([*background, *sweep(256)], model=strict)
    (closed,) = (e for e in found if e["event"]["action"] == "incident-closed")
    assert closed["dnsguard"]["domain_count"] == 256
    assert len(found) < 40


def test_a_storm_is_one_incident_with_few_and_small_events():
    found = events([*storm(300), query(2000, "www.example.com", OTHER)])
    assert [len(domains) for domains in domains_by_incident(found)] == [100]
    assert len(found) < 30
    assert max(len(event_line(event)) for event in found) < 7900
    counts = [e["dnsguard"]["domain_count"] for e in found if e["event"].get("reason") == "domain"]
    assert counts[-1] == 300  # The last ones are reported after ten minutes, with no new cause.


def test_a_storm_leaves_room_for_other_evidence(monkeypatch):
    monkeypatch.setattr(tracker, "MAX_COLLECTING", 8)
    monkeypatch.setattr(tracker, "MAX_CHILDREN", 20)
    batch = batch_of([*storm(60), *tunnel("real-x.com", 60, 200, client=OTHER)]).sorted_by_time()
    list((detector := pipeline()).run([batch]))
    flood, *_, real = (a.incident for a in detector.close_incidents() if a.action == "closed")
    assert (len(flood.children), flood.domain_count) == (20, 60)
    assert real.evidence.queries == 60


def test_the_events_do_not_depend_on_the_batches():
    others = [*tunnel("a-x.com", 90, 50, client=OTHER), *tunnel("b-x.com", 90, 55, client=OTHER)]
    packets = [*rogue_robin(), *saitama(), *storm(30), *others, query(4000, "example.com", OTHER)]
    whole = events(packets)
    assert ("escalated", "domain") in story(whole)
    for size in (1, 7, 200):
        assert events(packets, size) == whole


def test_the_papers_detector_never_merges():

    model = replace(pipeline().model, draw="window")
    found = events([*tunnel("first-x.com", 60), *tunnel("second-x.com", 60, 100)], model=model)
    assert [d for d in domains_by_incident(found) if d] == [["first-x.com"], ["second-x.com"]]


@pytest.mark.parametrize("domains", [SAITAMA, SAITAMA[:1]], ids=["three", "one"])
def test_a_slow_incidents_evidence_starts_with_its_first_query(domains):
    packets = list(saitama(domains))
    list((detector := pipeline()).run([batch_of(packets)]))
    (incident,) = (a.incident for a in detector.close_incidents() if a.action == "closed")
    sent = Counter(name_text(p.question.name).split(".", 1)[1] for p in packets)
    held = {key_text(member.key): member.evidence.queries for member in incident.members}
    # A query that costs its client nothing is only in its domain's evidence.
    assert held.pop(CLIENT, len(packets)) >= len(packets) - 3
    assert held == sent
    assert incident.evidence.first_time == packets[0].time


class Session:
    """What the daemon does with a state between a start and a stop."""

    def __init__(self, store):
        self.persistence = Persistence(store, Config())
        self.recorder = HistoryRecorder(store.history.add)
        arguments = Config(), store.model(), store.secret, self.recorder.add
        self.pipeline = Pipeline(*arguments, incidents=self.persistence.open_incidents(), seed=1)

    def watch(self, packets):
        alerts = list(self.pipeline.run([batch_of(packets).sorted_by_time()]))
        self.persistence.report(alerts)
        self.save()
        return [incident_event(alert) for alert in alerts]

    def save(self):
        self.recorder.flush()
        self.persistence.save(self.pipeline.take_changed_incidents())


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "state", access="write") as store:
        yield store


def parents(store):
    return [record for record in store.incidents.all() if not record.parent]


def judge(store, record, verdict):
    give_verdict(store, Config(), record, verdict, "", MIDNIGHT + 700)


def test_children_outlive_a_restart_and_close_with_their_parent(store):
    Session(store).watch(rogue_robin())
    (parent,) = parents(store)
    session = Session(store)
    assert session.pipeline.stats().open_incidents == 1
    found = session.watch([*tunnel("later-x.com", 60, 900), query(3 * DAY, "example.com", OTHER)])
    assert {e["dnsguard"]["incident"]["id"] for e in found} == {parent.id}
    assert sorted(found[-1]["dnsguard"]["domains"]) == ["later-x.com", *ROBIN]
    assert {record.closed for record in store.incidents.all()} == {MIDNIGHT + 2 * DAY}


def test_a_verdict_on_a_child_is_for_all_members(store):
    (session := Session(store)).watch(rogue_robin())
    (parent,) = parents(store)
    judge(store, store.incidents.children_of(parent.id)[-1], "malicious")
    assert blocked_names(store, Config()) == {name(domain): parent.id for domain in ROBIN}
    before = store.outbox.count_after(0)
    session.persistence.apply_commands(session.pipeline, session.save)
    assert store.outbox.count_after(0) == before + 1
    assert (session.pipeline.stats().open_incidents, store.incidents.pending()) == (0, [])

    judge(store, parent, "benign")
    assert (blocked_names(store, Config()), store.feedback.exclusions()) == ({}, [])
    assert {key_text(b.key) for b in store.feedback.verdict_baselines()} >= set(ROBIN)


def test_a_domain_that_joins_after_the_verdict_gets_its_own_incident(store):
    (session := Session(store)).watch(tunnel("first-x.com", 60))
    judge(store, parents(store)[0], "benign")
    session.watch(tunnel("second-x.com", 60, 100))
    session.persistence.apply_commands(session.pipeline, session.save)
    found = session.watch([query(200, "example.com", OTHER)])
    assert [(e["event"]["action"], e["dnsguard"]["domains"]) for e in found] == [
        ("incident-opened", ["second-x.com"])
    ]
    assert [record.verdict for record in parents(store)] == ["benign", None]


@pytest.mark.parametrize("key", [domain_key(name(ROBIN[2])), client_key(address(CLIENT))])
def test_forget_removes_one_member_and_keeps_the_others_together(tmp_path, key):
    with Store(tmp_path, access="write") as store:
        (session := Session(store)).watch(rogue_robin())
    with Store(tmp_path, access="edit") as store:
        forget(store, EraseTarget(key))
        (parent,) = parents(store)
        members = {record.key for record in store.incidents.members(parent)}
    assert {key_text(k) for k in members} - {CLIENT} == set(ROBIN) - {key_text(key)}
    assert key not in members
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("state.db*"))
    for trace in (key[1:], key[1:].hex().encode(), key_text(key).encode()):
        assert trace not in stored

    session.pipeline.forget(EraseTarget(key))
    (closing,) = (a for a in session.pipeline.close_incidents() if a.action == "closed")
    assert (closing.incident.id, {m.key for m in closing.incident.members}) == (parent.id, members)


def test_training_stores_and_withholds_every_domain_once(store):
    for _ in range(2):
        record_history([batch_of(rogue_robin(200))], store, Config())
        assert len(parents(store)) == 1
        withheld = sorted(key_text(each.key) for each in withheld_traffic(store))
        assert [text for text in withheld if text != CLIENT] == ROBIN


def test_the_commands_name_the_domains(tmp_path):
    with Store(state := tmp_path / "state", access="write") as store:
        Session(store).watch(rogue_robin())
    (listed,) = json_lines("incidents", "list", "--state", state)
    assert sorted(listed["domains"]) == ROBIN
    shown = run("incidents", "show", listed["id"], "--state", state).stdout
    write_capture(capture := tmp_path / "robin.pcap", rogue_robin())
    table = run("replay", capture, "--report", report := tmp_path / "report.html")
    assert "Incidents: 1." in table.stderr
    for text in (shown, table.stdout, report.read_text()):
        assert all(domain in text for domain in ROBIN)
