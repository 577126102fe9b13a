import pytest

from dnsguard.config import Config, load_config
from dnsguard.core.keys import domain_key
from dnsguard.model.bounds import bounds_of
from dnsguard.model.model import Model
from dnsguard.train import baselines
from dnsguard.train.recording import record_history
from dnsguard.train.trainer import learn
from tests.helpers.support import ROOT, VIEWS, batch_of, pipeline
from tests.helpers.traffic import ANTIVIRUS, LISTED, name, site, tunnel


def taught(store, packets, config):
    record_history([batch_of(packets).sorted_by_time()], store, config)
    return learn(store, config)


def false_alerts(store, model, config, packets):
    run = pipeline(model, config, store.secret)
    list(run.run([batch_of(packets)], store.checkpoint()))
    return run.stats().expected_alerts, run.stats().domain_windows


@pytest.mark.parametrize(
    ("hours", "start_hour", "waiting"),
    [
        (10, 0, list(VIEWS)),
        (18, 0, ["domain-24h", "client-24h"]),
        (18, 16, ["domain-24h", "client-24h"]),
        (72, 5, []),
    ],
)
def test_views_come_into_force_as_history_builds(store, hours, start_hour, waiting):
    model = taught(store, site(hours, start_hour), Config())
    assert list(model.learning.waiting) == waiting
    assert model.learning.is_starter == (hours < 18)
    assert model.learning.history_hours == pytest.approx(hours, abs=0.1)
    assert bool(model.keys) == (hours >= 18)
    assert bounds_of(model).leak < 10_000


def test_a_gap_is_no_history(store):
    model = taught(store, [*site(6), *site(6, start_hour=100)], Config())
    assert model.learning.history_hours == pytest.approx(12, abs=0.1)
    assert model.learning.is_starter


@pytest.mark.parametrize("budget", [2, 10])
def test_the_budget_holds_on_later_days_and_is_not_wasted(store, budget):
    config = Config(incidents_per_day=budget)
    model = taught(store, site(7 * 24), config)
    alerts, _ = false_alerts(store, model, config, site(10 * 24, 7 * 24, seed=1))
    assert 0.4 * budget <= alerts / 10 <= 1.3 * budget
    assert bounds_of(model).view == "domain-24h"


def test_the_papers_configuration_flags_phi_of_later_windows(store, tmp_path):
    config = load_config(ROOT / "configs" / "paper.yaml")
    with (tmp_path / "model").open("wb") as file:
        taught(store, site(18), config).save(file)
    model = Model.load(tmp_path / "model")
    alerts, windows = false_alerts(store, model, config, site(18, 18, seed=1))
    assert alerts / windows == pytest.approx(0.05, abs=0.01)
    assert bounds_of(model).leak is None


def test_the_same_hours_twice_are_learned_once(store):
    once, twice = (taught(store, site(18), Config()) for _ in range(2))
    assert (twice.keys, twice.baselines.tolist()) == (once.keys, once.baselines.tolist())
    assert bounds_of(twice).leak == pytest.approx(bounds_of(once).leak)


def test_a_burst_line_rises_if_it_alone_would_break_the_budget(store):
    bursts = [
        packet
        for hour in range(18)
        for packet in tunnel(f"busy{hour}.com", 60, hour * 3600, client=f"192.168.1.{10 + hour}")
    ]
    model = taught(store, [*site(18), *bursts], Config())
    assert model.rules[0].view.certain_burst > 1900
    assert model.learning.expected_incidents_per_day <= 5


def test_a_site_with_one_name_an_hour(store):
    model = taught(store, tunnel(LISTED, 80, gap=3600), Config())
    assert bounds_of(model).leak == pytest.approx(101)


def test_only_the_widest_baselines_are_kept(store, monkeypatch):
    monkeypatch.setattr(baselines, "MAX_BASELINES", 50)
    model = taught(store, site(18), Config())
    assert (len(model.keys), domain_key(name(ANTIVIRUS)) in model.keys) == (50, True)
