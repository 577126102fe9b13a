"""What `model show`, the status line and the daemon's metrics say of tiers and of learning."""

import signal
from dataclasses import replace

import pytest

from dnsguard.config import Config
from dnsguard.core.formatting import bytes_text
from dnsguard.core.keys import domain_key
from dnsguard.core.tiers import TIERS
from dnsguard.model.model import STARTER_PATH, Model
from dnsguard.render.model_facts import summary
from dnsguard.render.model_text import summary_text
from dnsguard.render.status import status_line
from dnsguard.store.store import Store
from dnsguard.triage.verdicts import give_verdict
from tests.helpers.lab import wait_for
from tests.helpers.stored import watch
from tests.helpers.traffic import name, tunnel

STARTER = Model.load(STARTER_PATH)
RULES = {rule.view.name: rule for rule in STARTER.rules}
DAILY = dict(zip(TIERS, RULES["domain-24h"].tier_rooms.sum(axis=1) + 1, strict=True))


def shown(store=None, **settings):
    facts = summary(store, Config(**settings))
    return facts, " ".join(summary_text(facts).split())


def test_the_starter_states_each_tier_and_its_certain_points():
    (facts, text), line = shown(), status_line(STARTER, Config())
    stated = {"unlisted": facts["leak_bound_bytes_per_day"]} | facts["listed_bounds_bytes_per_day"]
    assert stated == pytest.approx(DAILY)
    for said in (text, line):
        assert "unlisted domain" in said
        assert f"{bytes_text(DAILY['top-million'])} in the top million" in said
        assert f"{bytes_text(DAILY['top-10k'])} in the top 10,000" in said
    for subject, view in (("theft", "domain-new-names"), ("Rotation", "client-new-names")):
        certain = bytes_text(RULES[view].tier_rooms[0] @ [1, 8])
        assert f"{subject} is certain to be caught at {certain} of new names" in text
    assert "N domains carry N times the leak bound" in text


def test_with_no_ranking_the_bound_is_that_of_the_top_tier():
    facts, text = shown(popular_domains=None)
    assert facts["leak_bound_bytes_per_day"] == pytest.approx(DAILY["top-10k"])
    assert list(facts["listed_bounds_bytes_per_day"]) == ["reverse"]
    assert facts["certain_rotation_bytes"] is None
    for said in (text, status_line(STARTER, Config(popular_domains=None))):
        assert f"{bytes_text(DAILY['top-10k'])} a day" in said
        assert "`popular_domains` is null" in said
        assert "unlisted" not in said


def test_withheld_keys_are_counted_until_their_verdicts(tmp_path):
    packets = [*tunnel("example.com", 99), *tunnel("example.org", 99, 9000, client="10.0.0.2")]
    first, _ = watch(tmp_path / "state", packets)
    with Store(tmp_path / "state", access="write") as store:
        assert "await a verdict: 2." in shown(store)[1]
        give_verdict(store, Config(), store.incidents.by_id_prefix(first), "benign", "", 0)
        assert shown(store)[0]["withheld_keys"] == 1


def test_provisional_baselines_are_counted_and_the_review_keeps_its_order(trained_state):
    domains = ["site300.com", "site1.com", "site5.com"]
    keys = [domain_key(name(domain)) for domain in domains]
    with Store(trained_state, access="write") as store:
        learning = replace(store.model().learning, to_review={key.hex(): [] for key in keys})
        model = replace(store.model(), learning=learning, provisional=frozenset(keys[:2]))
        store.models.add(model, "imported", "", 0)
        facts, text = shown(store)
    assert "Provisional baselines: 2." in text
    assert [row["domain"] for row in facts["baselines_to_review"]] == domains


def test_the_daemon_outlives_a_ranking_that_goes_bad(following, trained_state):
    """It keeps the table that it read, through a reload and through a change of model."""
    (ranking := following.folder / "top.csv").write_text("1,a.com")
    trained_state.rename(following.state)
    following.configure(popular_domains="top.csv")
    following.start()
    ranking.write_text("a.com,1")
    following.configure(popular_domains="top.csv", incidents_per_day=1)
    following.process.send_signal(signal.SIGHUP)
    wait_for(lambda: following.metrics()['dnsguard_reloads_total{outcome="refused"}'])
    assert "not like 10001,example.com. The old configuration stays" in following.log()

    following.command("model", "rollback", 0)
    wait_for(lambda: "The starter's rules are active" in following.log())
    metrics = following.metrics()
    assert metrics["dnsguard_incident_budget_per_day"] == 5
    assert (metrics["dnsguard_model_generation"], metrics["dnsguard_state_healthy"]) == (0, 1)
    listed = metrics['dnsguard_listed_leak_bound_bytes_per_day{tier="top-10k"}']
    assert listed == pytest.approx(DAILY["top-10k"])
    following.send([*tunnel("a.com", 20), *tunnel("b.com", 60)])
    assert wait_for(following.opened) == ["b.com"]

    for source, tier in ((None, "top-10k"), ("tranco", "unlisted")):
        following.reload(popular_domains=source)
        leak = following.metrics()["dnsguard_leak_bound_bytes_per_day"]
        assert leak == pytest.approx(DAILY[tier])
