"""`explain`, where a client's own total or a learned baseline would mislead."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest

from dnsguard.core.keys import domain_key
from dnsguard.core.tiers import TIERS
from dnsguard.core.windows import BYTES, FEATURES
from dnsguard.evaluate.pcap_writer import write_capture
from dnsguard.model.model import STARTER_PATH, Model
from dnsguard.store.store import Store
from tests.helpers.stored import watch
from tests.helpers.support import json_lines, run
from tests.helpers.traffic import CLIENT, name, query, site, tunnel

DAY, OTHER, BYSTANDER = 86_400, "192.168.1.77", "192.168.1.88"
SENDER, AT = "192.168.1.66", ("--at", "2026-01-05T23:00")


def explained(state, key, *at):
    return json_lines("explain", key, *at, "--state", state)[0]


@pytest.mark.parametrize("verdict", [None, "malicious"])
def test_a_client_is_told_with_all_its_incidents_and_what_it_sent_in_each(trained_state, verdict):
    """The domains have baselines, so the client's own total has almost none of it."""
    packets = [
        *tunnel("t.site1.com", 500, 2 * DAY, client=SENDER),
        *tunnel("t.site1.com", 900, 2 * DAY, seed=1, client=OTHER),
        *tunnel("t.site2.com", 200, 2 * DAY + 100, client=SENDER),
        query(2 * DAY + 30, "www.site1.com", BYSTANDER),
    ]
    ids = watch(trained_state, packets, verdict)
    at = "--at", "2026-01-07T00:30"
    facts = explained(trained_state, SENDER, *at)
    assert (facts["answer"], facts["incident"]) == ("incident", ids[0])
    assert [(part["id"], part["domain"], part["queries"]) for part in facts["incidents"]] == [
        (ids[0], "site1.com", 500),
        (ids[1], "site2.com", 200),
    ]
    assert all(30 < part["bytes_charged"] / part["queries"] < 36 for part in facts["incidents"])
    text = " ".join(
        (printed := run("explain", SENDER, *at, "--state", trained_state).stdout).split()
    )
    assert re.search(rf"{ids[0]}, with 1\d\.\d kB under site1.com; and of incident {ids[1]}", text)
    assert max(map(len, printed.splitlines())) < 80

    bystander = explained(trained_state, BYSTANDER, *at)
    assert bystander["answer"] == "below the line"
    assert [(part["id"], part["queries"]) for part in bystander["incidents"]] == [(ids[0], 1)]
    assert explained(trained_state, SENDER, "--at", "2026-01-06T12:00")["incidents"] == []


def test_a_client_that_the_evidence_has_no_room_for_is_still_part_of_the_incident(tmp_path):
    crowd = [p for n in range(200) for p in tunnel("a.com", 60, n, seed=n, client=f"10.0.0.{n}")]
    (incident,) = watch(state := tmp_path / "state", [*crowd, *tunnel("a.com", 20, 1000, seed=-1)])
    facts = explained(state, CLIENT)
    assert (facts["answer"], facts["incident"]) == ("incident", incident)
    assert facts["domains"][0]["bytes_charged"] > 20 * 30


def views_of(facts):
    return {view["name"]: view for view in facts["views"]}


def test_a_new_domain_meets_the_thresholds_of_its_tier(tmp_path):
    packets = [*tunnel("wikipedia.org", 20), *tunnel("example.com", 2)]
    state = tmp_path / "state"
    assert watch(state, packets) == []
    (rule,) = (r for r in Model.load(STARTER_PATH).rules if r.view.name == "domain-24h")
    for domain, tier, said in (
        ("www.wikipedia.org", "top-10k", "is in the top 10,000"),
        ("example.com", "unlisted", "is unlisted"),
    ):
        facts = explained(state, domain)
        assert (facts["answer"], facts["tier"]) == ("below the line", tier)
        assert said in facts["message"]
        line = rule.tier_rooms[TIERS.index(tier)].sum()
        assert views_of(facts)["domain-24h"]["line_bytes"] == pytest.approx(line, abs=0.1)


def test_a_view_of_new_names_shows_their_peak_and_not_the_bytes_of_a_window(tmp_path):
    packets = list(tunnel("wikipedia.org", 10, gap=60))
    watch(state := tmp_path / "state", packets)
    views = views_of(explained(state, "wikipedia.org"))
    day, new_names = views["domain-24h"]["bytes"], views["domain-new-names"]["bytes"]
    assert day > 300
    assert new_names == pytest.approx(day * math.exp(-270 / 3600), rel=0.02)


def test_a_later_day_points_to_the_last_hour_in_which_a_key_was_seen(tmp_path):
    watch(state := tmp_path / "state", [query(0, "www.example.com"), query(DAY, "example.org")])
    assert "--at 2026-01-05T00:59:59Z" in explained(state, "example.com")["message"]


def test_a_name_in_a_local_zone_is_not_charged(tmp_path):
    watch(state := tmp_path / "state", [query(0, "www.example.com"), *tunnel("example.org", 99)])
    (tmp_path / "config").write_text("local_zones: [ad.example.com, example.org]")
    config = "--config", tmp_path / "config"
    for text, answer, zone in (
        ("4.3.2.10.in-addr.arpa", "not charged", "10.in-addr.arpa"),
        ("PC1.ad.example.com", "not charged", "ad.example.com"),
        ("www.example.com", "below the line", None),
        ("example.org", "incident", "example.org"),  # It came before the zone was listed.
    ):
        facts = explained(state, text, *config)
        assert (facts["answer"], facts["local_zone"]) == (answer, zone)
        assert ("so it is not charged" in facts["message"]) == bool(zone)


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """A state that was trained on a loud tunnel and a quiet one."""
    folder = tmp_path_factory.mktemp("poisoned")
    packets = [
        *site(30),
        *tunnel("t.example.com", 700, 10 * 3600, client=OTHER),
        *tunnel("t.example.org", 25, gap=3400),
    ]
    write_capture(folder / "capture", sorted(packets))
    (folder / "top.csv").write_text("1,antivirus.net")
    (folder / "config").write_text("popular_domains: top.csv")
    options = "--state", folder / "state", "--config", folder / "config"
    run("train", folder / "capture", *options)
    return lambda *command: json_lines(*command, *options)[0]


def test_a_tunnel_that_training_flagged_is_an_incident_with_no_baseline(poisoned):
    loud, client = (poisoned("explain", key, *AT) for key in ("example.com", OTHER))
    assert (loud["answer"], loud["views"][0]["baseline_bytes"]) == ("incident", 0)
    assert (client["answer"], client["domains"][0]["domain"]) == ("incident", "example.com")


def test_a_baseline_is_doubted_only_if_it_is_large_for_the_domains_tier(tmp_path):
    """Both have the same baseline, which is over the starter's threshold for an unlisted domain."""
    starter, domains = Model.load(STARTER_PATH), ("example.org", "wikipedia.org")
    baselines = np.zeros((2, len(starter.rules), len(FEATURES)), np.float32)
    for index, rule in enumerate(starter.rules):
        if rule.view.name == "domain-24h":
            baselines[:, index, BYTES] = 1.1 * rule.value
    keys, rooms = [domain_key(name(text)) for text in domains], np.ones((*baselines.shape[:2], 2))
    with Store(state := tmp_path / "state", access="write") as store:
        model = replace(starter, keys=keys, baselines=baselines, rooms=rooms)
        store.models.add(model, "imported", "", 0)
    unlisted, listed = (explained(state, domain)["message"] for domain in domains)
    assert "which is over the starter's threshold" in unlisted
    assert "model exclude" not in listed


def test_a_quiet_tunnel_that_was_learned_is_offered_for_review(poisoned):
    assert poisoned("explain", "example.org", *AT)["answer"] == "below the line"
    offered = poisoned("model", "show")["baselines_to_review"]
    assert "example.org" in [row["domain"] for row in offered[:5]]
    assert len(offered) > 10
