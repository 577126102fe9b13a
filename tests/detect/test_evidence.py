"""What an incident says, and when it speaks, through the pipeline."""

import random
import shutil
import subprocess

import numpy as np
import pytest

from dnsguard.config import Config
from dnsguard.config.allowances import Allowance
from dnsguard.core.batch import HAS_RCODE
from dnsguard.core.names import wire_name
from dnsguard.core.windows import FEATURES
from dnsguard.detect import tracker
from dnsguard.evaluate.pcap_writer import Question, write_capture
from dnsguard.model.model import Model, Rule
from dnsguard.model.views import View
from dnsguard.outputs.ecs import event_line, incident_event
from tests.helpers.support import ROOT, batch_of, json_lines, pipeline
from tests.helpers.traffic import CLIENT, RESOLVER, name, query, site, tunnel

OTHER, DAY = "192.168.1.77", 86_400


def events(packets, size=10**6, **options):
    batch, run = batch_of(packets).sorted_by_time(), pipeline(**options)
    return [incident_event(a) for a in (*run.run(batch.slices(size)), *run.close_incidents())]


def story(found):
    return [(e["event"]["action"][9:], e["event"].get("reason")) for e in found]


def evidence(event):
    return event["dnsguard"]["evidence"]


def certain_at(domain_bytes, client_bytes=1e9):
    rules = (
        Rule(View(f"{key}-24h", key, DAY), size / 8, size / 8)
        for key, size in (("domain", domain_bytes), ("client", client_bytes))
    )
    baselines = np.ones((1, 2, len(FEATURES)), "f4")
    return Model(tuple(rules), keys=[b"\0" + name("known.com")], baselines=baselines)


def test_the_evidence_is_that_of_the_queries():
    own = list(tunnel("t.Example.com", 300, 100, 1, type=16))
    beside = [query(50 + n, "www.example.com", OTHER) for n in range(0, 300, 10)]
    found = events([*own, *beside, *site(1)])
    (opened, *_, closed) = (e for e in found if "example.com" in e["message"])
    facts = evidence(closed)
    assert (facts["queries"], facts["distinct_names"]) == (330, 301)
    assert facts["types"] == [{"type": "TXT", "count": 300}, {"type": "A", "count": 30}]
    assert facts["subtree"]["name"] == "t.example.com"
    assert 0.99 < facts["subtree"]["share"] < 1
    assert [(c["ip"], c["queries"], c["shared"]) for c in facts["clients"]] == [
        (CLIENT, 300, False),
        (OTHER, 30, False),
    ]
    assert (facts["first_seen"], facts["names"]["first"]) == (
        "2026-01-05T00:00:50Z",
        "www.example.com",
    )
    assert facts["names"]["later"][-1].endswith(".t.Example.com")
    assert name(facts["names"]["later"][-1]) == own[-1].question.name
    assert sum(facts["timeline"]["queries"]) == 330
    total, *parts = facts["bytes_charged"].values()
    assert total == pytest.approx(sum(parts), abs=0.5)
    assert total == pytest.approx(sum(facts["timeline"]["bytes"]), abs=20)
    assert facts["bytes_charged"]["new_names"] > 300 * 30
    assert evidence(opened)["until"] == opened["@timestamp"]
    assert (opened["dnsguard"]["decision"], opened["dnsguard"]["model"]["learning"]) == (
        "certain",
        True,
    )
    assert "exfiltrat" not in str(found)


def test_the_heavy_stand_out_of_crowds_of_clients_subtrees_and_types():
    crowd = [
        query(n / 10, f"a.s{n}.example.com", f"10.1.{n // 250}.{n % 250}", type=1000 + n)
        for n in range(3000)
    ]
    facts = evidence(events([*crowd, *tunnel("t.example.com", 1000, 100, type=16)])[-1])
    assert facts["queries"] == facts["distinct_names"] == 4000
    assert facts["clients"][0]["ip"] == CLIENT
    assert 990 <= facts["clients"][0]["queries"] <= 1000
    types = {entry["type"]: entry["count"] for entry in facts["types"]}
    assert 990 <= types["TXT"] <= 1000
    assert sum(types.values()) == 4000
    assert facts["subtree"]["name"] == "t.example.com"


@pytest.mark.parametrize("size", [50, 10**6])
def test_many_incidents_that_come_and_go_each_keep_their_own_evidence(size):
    counts = {f"d{n}.com": 300 + n for n in range(12)}
    packets = [
        packet
        for n, (domain, count) in enumerate(counts.items())
        for packet in (
            *tunnel(domain, 60, n * DAY // 2, client=f"10.0.0.{n}"),
            *tunnel(domain, count - 60, n * DAY // 2 + 9, 60, seed=1, client=f"10.0.0.{n}"),
        )
    ]
    closed = [e for e in events(packets, size) if e["event"]["action"] == "incident-closed"]
    assert {e["event"]["reason"] for e in closed} == {"quiet", "end of input"}
    for event in closed:
        count, facts = counts.pop(event["dns"]["question"]["registered_domain"]), evidence(event)
        assert (
            facts["queries"]
            == facts["distinct_names"]
            == sum(facts["timeline"]["queries"])
            == count
        )
    assert not counts


@pytest.mark.parametrize("part", ["repeats", "type", "case", "edns"])
def test_the_split_names_the_channel(part):
    source = random.Random(1)
    label = "abcdefghijklmnopqrstuvwxyz"
    make = {
        "repeats": lambda n: query(n, f"h{source.randrange(16)}.example.com"),
        "type": lambda n: query(n, "example.com", type=source.randrange(300, 60_000)),
        "case": lambda n: query(
            n, "".join(source.choice([c, c.upper()]) for c in label) + ".example.com"
        ),
        "edns": lambda n: query(n, "example.com", option=source.randbytes(20)),
    }[part]
    charged = evidence(events(map(make, range(3000)), model=certain_at(1000, 20_000))[-1])[
        "bytes_charged"
    ]
    assert charged[part] > 0.8 * charged["total"]


def test_a_slow_leak_has_evidence_from_hours_before_it_opened():
    leak = list(tunnel("slow.com", 100, 0, 600))
    opened = next(
        e
        for e in events([*leak, *site(20)], 500, model=certain_at(3000))
        if "slow.com" in e["message"]
    )
    assert (
        evidence(opened)["bytes_charged"]["total"] > 0.75 * opened["dnsguard"]["features"]["bytes"]
    )


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_other_batches_give_the_same_events(size):
    packets = [
        *tunnel("a.com", 500, 0, 0),
        *tunnel("a.com", 200, 900, 1, seed=1, client=OTHER),
        *tunnel("b.com", 150, 3, 700),
        query(4 * DAY, "c.com"),
    ]
    options = {"model": certain_at(2000, 3000)}
    assert events(packets, size, **options) == events(packets, **options)


def test_it_opens_escalates_tenfold_and_closes_after_a_quiet_day():
    found = events([*tunnel("a.com", 8000, 0, 1), query(3 * DAY, "b.com")])
    assert story(found) == [("opened", None), *[("escalated", "volume")] * 2, ("closed", "quiet")]
    assert found[-1]["@timestamp"] == "2026-01-07T00:00:00.000Z"
    assert len({e["dnsguard"]["incident"]["id"] for e in found}) == 1
    assert len({e["event"]["id"] for e in found}) == 4
    assert evidence(found[-1])["distinct_names"] == pytest.approx(8000, rel=0.05)


@pytest.mark.parametrize(("client", "reason"), [(OTHER, "client"), (CLIENT, "burst")])
def test_an_open_false_incident_hides_no_real_one(client, reason):
    false = [*tunnel("av.a.com", 60, 0, 0.1), *tunnel("av.a.com", 100, 10, 60)]
    assert story(events(false)) == [("opened", None), ("closed", "end of input")]
    real = tunnel("t.a.com", 100 if reason == "client" else 280, 2000, 0.01, client=client)
    (escalated,) = events([*false, *real])[1:-1]
    assert escalated["event"]["reason"] == reason
    assert (evidence(escalated)["subtree"]["name"], client in escalated["message"]) == (
        "t.a.com",
        True,
    )


def test_one_tunnel_is_one_incident_and_excuses_nothing_else():
    clients = [f"192.168.2.{host}" for host in range(8)]
    loud = [p for c in clients for p in tunnel("a.com", 500, 0, 1, seed=c, client=c)]
    spread = [p for n in range(400) for p in tunnel(f"d{n}.com", 1, 100 + n, client=clients[0])]
    for packets, keys in ((loud, ["domain"]), (loud + spread, ["domain", "client"])):
        found = events(packets, model=certain_at(1000, 8000))
        opened = [e for e in found if e["event"]["action"] == "incident-opened"]
        assert [e["dnsguard"]["incident"]["key"] for e in opened] == keys


def test_a_shared_address_is_flagged_with_its_port_and_time():
    nat = [query(n, f"site{n}.com") for n in range(250)]
    asked = [query(1, "x.com", OTHER, server=CLIENT)]
    roles = Config(roles={"nat": ("192.168.1.0/28",)})
    leak = [p._replace(port=4321) for p in tunnel("a.com", 100, 300)]
    for beside, config, why in (
        (nat, None, "many domains"),
        (asked, None, "forwarder"),
        ([], roles, "role"),
    ):
        (client,) = evidence(events([*beside, *leak], config=config)[0])["clients"]
        assert (client["shared"], client["shared_because"], client["port"]) == (True, why, 4321)
        assert client["time"].startswith("2026-01-05T00:05:0")


@pytest.mark.parametrize(
    ("change", "is_allowed"),
    [
        ({}, True),
        ({"suffix": "com", "clients": ("office",)}, True),
        ({"suffix": "v.example.com"}, False),
        ({"clients": ("192.168.2.0/24",)}, False),
        ({"bytes_per_day": "20 kB"}, False),
        ({"expires": "2026-01-04"}, False),
    ],
)
def test_an_allowance_covers_what_it_names_and_no_more(change, is_allowed):
    usual = {"suffix": "AV.example.com.", "bytes_per_day": 40_000, "expires": "2026-01-06"}
    allowance = Allowance(**usual | change, reason="An antivirus.")
    config = Config(allowances=(allowance,), roles={"office": ("192.168.1.0/24",)})
    two_days = [p for day in (0, 1) for p in tunnel("av.Example.com", 1000, day * DAY, seed=day)]
    assert (events(two_days, config=config) == []) == is_allowed


def test_pseudonyms_replace_every_client_and_keep_roles():
    config = Config(pseudonyms=True, roles={"office": (CLIENT,)})
    packets = [
        *tunnel("a.com", 100),
        *(query(n, "a.com", server=RESOLVER, option=bytes([n]) * 200) for n in range(30)),
    ]
    found = events(packets, config=config)
    assert ("escalated", "client") in story(found)
    assert "192.168" not in "".join(map(event_line, found))
    assert len({e["source"]["ip"] for e in found}) == 1
    assert evidence(found[0])["clients"][0]["role"] == "office"


def test_too_many_open_incidents_close_the_oldest_without_evidence(monkeypatch):
    monkeypatch.setattr(tracker, "MAX_COLLECTING", 2)
    monkeypatch.setattr(tracker, "MAX_OPEN", 4)
    found = events(
        p for n in range(6) for p in tunnel(f"d{n}.com", 60, 10 * n, client=f"10.0.0.{n}")
    )
    overflow = [
        e["dns"]["question"]["registered_domain"]
        for e in found
        if e["event"].get("reason") == "overflow"
    ]
    assert overflow == ["d2.com", "d3.com"]
    assert story(found).count(("opened", None)) == 6


def field_names(value, path=""):
    """As Elasticsearch maps them: the items of a list share their fields."""
    if isinstance(value, dict):
        return set().union(*(field_names(inner, f"{path}.{key}") for key, inner in value.items()))
    if isinstance(value, list | tuple):
        return set().union(*(field_names(inner, path) for inner in value))
    return {path}


def test_traffic_chooses_no_field_name():
    def fields(count):
        """Each incident has a domain, a client, a role, a type and a response code of its own."""
        packets = [
            packet
            for n in range(count)
            for packet in tunnel(f"t{n}.d{n}.com", 60, n, client=f"10.0.0.{n}", type=1000 + n)
        ]
        batch = batch_of(packets).sorted_by_time()
        batch.rows["rcode"] = batch.rows["type"] % 16
        batch.rows["flags"] |= HAS_RCODE
        run = pipeline(config=Config(roles={f"r{n}": (f"10.0.0.{n}",) for n in range(count)}))
        found = [incident_event(a) for a in (*run.run([batch]), *run.close_incidents())]
        assert len(found) == 2 * count
        return field_names(found)

    assert fields(40) == fields(1) > {".dnsguard.evidence.responses.codes.code"}


def tshark(path, condition, *fields):
    command = ["tshark", "-r", path, "-Y", condition, "-Tfields", *(f"-e{f}" for f in fields)]
    return subprocess.run(command, capture_output=True, check=True).stdout.decode().splitlines()


@pytest.mark.skipif(not shutil.which("tshark"), reason="needs tshark")
@pytest.mark.parametrize("path", [ROOT / "pcaps" / "iodine.pcap", ROOT / "pcaps" / "dns2tcp.pcap"])
def test_tshark_finds_the_same_queries_and_responses_by_the_filter(path):
    facts = evidence(json_lines("replay", path, "--seed", 1)[-1])
    rows = [
        row.split("\t")
        for row in tshark(path, facts["tshark_filter"], "dns.flags.response", "udp.length")
    ]
    answers = [int(size) - 8 for is_response, size in rows if is_response in ("1", "True")]
    assert facts["queries"] == len(rows) - len(answers)
    assert (facts["responses"]["count"], facts["responses"]["largest_bytes"]) == (
        len(answers),
        max(answers),
    )
    assert facts["responses"]["codes"] == [{"code": "NOERROR", "count": len(answers)}]


@pytest.mark.skipif(not shutil.which("tshark"), reason="needs tshark")
def test_each_filter_matches_the_queries_of_its_incident_and_no_others(tmp_path):
    odd = [b"a.b", b"a\nb\r\"'\\", b"\xff\xfe", b"a\0b", "é".encode(), b"* (", b"\x01" * 63]
    domains = [[label, b"com"] for label in (b"Plain", b"x" * 48, *odd)]
    suffixes = [[], [b"com"], [b"co", b"uk"], [b"a\tb"]]
    below = [[b"\xff" * 63, b"a\n"], [b"Www"], []]
    groups = [[[*labels, *domain] for labels in below] for domain in domains]
    groups += [[labels] for labels in suffixes]
    source, packets = random.Random(0), []
    for number, group in enumerate(groups):
        for step in range(1200):  # The types carry the data, so a key needs no names below it.
            question = Question(wire_name(group[step % len(group)]), source.randrange(300, 60_000))
            packet = query(number * 10 + step / 1000, "", f"10.0.0.{number}")
            packets.append(packet._replace(question=question))
    bystanders = "other.com", "notplain.com", "a.b.com", "other.co.uk"
    packets += [query(500, text, OTHER) for text in bystanders]
    write_capture(capture := tmp_path / "odd.pcap", packets)
    filters = {
        event["source"]["ip"]: evidence(event)["tshark_filter"]
        for event in json_lines("replay", capture)
        if event["dnsguard"]["incident"]["key"] == "domain"
    }
    assert len(filters) == len(groups)
    for client, condition in filters.items():
        assert "'" not in condition
        assert tshark(capture, condition, "ip.src") == [client] * 1200, condition
