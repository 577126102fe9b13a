from dataclasses import replace

import pytest

from dnsguard.config import Config
from dnsguard.core.batch import Batch
from dnsguard.core.tiers import TOP_10K, TOP_MILLION, UNLISTED
from dnsguard.evaluate.poisoning.ablation import CONFIGURED, UNDEFENDED, print_results, run_ablation
from dnsguard.evaluate.poisoning.attackers import ATTACKERS
from dnsguard.evaluate.poisoning.days import SyntheticDays, keeping_tiers
from dnsguard.evaluate.poisoning.simulation import _Campaign
from dnsguard.features.qname import NameParser
from dnsguard.ingest.files.inputs import Inputs
from dnsguard.jit.hashing import HashKey
from dnsguard.model.bounds import bounds_of
from dnsguard.model.model import STARTER_PATH, Model
from dnsguard.store.store import Store
from dnsguard.train.withheld import withheld_traffic
from tests.helpers.support import batch_of, run
from tests.helpers.traffic import MIDNIGHT, query

BY_NAME = {attacker.name: attacker for attacker in ATTACKERS}
START = MIDNIGHT * 10**9


def test_a_renamed_domain_keeps_its_tier(tmp_path):
    tiers = {"top": TOP_10K, "middle": TOP_MILLION, "obscure": UNLISTED}
    # Each domain is seen once, so half are renamed each day. A name's length tells its tier.
    names = [f"{word}{hour:02}.com" for hour in range(24) for word in tiers]
    real = batch_of([query(1200 * number, text) for number, text in enumerate(names)])
    lines = [f"5,{text}" for text in names[::3]] + [f"50000,{text}" for text in names[1::3]]
    (tmp_path / "ranking").write_text("\n".join(lines))
    days = SyntheticDays(real, 1)
    with keeping_tiers(Config(popular_domains=str(tmp_path / "ranking")), 3, days) as config:
        made = Batch.join([days.day(number) for number in range(3)])
        found = NameParser(HashKey(1, 2), config.popular_domains).parse_names(made).rows["tier"]
    by_length = {len(word) + 2: tier for word, tier in tiers.items()}
    assert found.tolist() == [by_length[each[0]] for each in made.names()]
    assert len(set(made.names()) - set(real.names())) > 50


@pytest.mark.parametrize(("attacker", "is_flagged"), [("there", False), ("tunnel", True)])
def test_an_attackers_incidents_are_stored(attacker, is_flagged, tmp_path):
    with Store(tmp_path, access="write") as store:
        campaign = _Campaign(BY_NAME[f"{attacker} from the start"], Config(), store)
        campaign.day(Model.load(STARTER_PATH), -1, START)
        keys = [each.key for each in withheld_traffic(store)]
    assert (b"\0\x10red-team-groomed\x03com" in keys) == is_flagged


def test_a_groomer_repeats_names_where_new_ones_would_be_flagged():
    starter = Model.load(STARTER_PATH)
    rules = [r if r.view.is_of_new_names else r.scaled(12) for r in starter.rules]
    model, groomer = replace(starter, rules=tuple(rules)), BY_NAME["grooms one domain"]
    assert [groomer.plan(each, 0)[0].repeats_names for each in (starter, model)] == [False, True]
    campaign = _Campaign(groomer, Config())
    moved = [campaign.day(model, day, START + day * 86_400 * 10**9) for day in range(2)]
    assert 0.7 < moved[1] / bounds_of(model).leak <= 1


def test_thirty_domains_are_fed_once():
    feeder, starter = BY_NAME["feeds 30 domains"], Model.load(STARTER_PATH)
    noise = [flow for flow in feeder.plan(starter, 0) if not flow.carries_data]
    assert (len(noise), len({flow.client for flow in noise}), noise[0].hours) == (30, 3, 3)
    assert [flow.carries_data for flow in feeder.plan(starter, 1)] == [True]


def test_too_few_days_are_refused(site_day):
    assert "--days 10" in run("evaluate", site_day, "--poisoning", "--days", 9, status=2).stderr


def test_poisoning_pays_only_without_the_defences(site_day, capsys):
    config = Config(learning_hours=48, history_days=3, incidents_per_day=10)
    attackers = [BY_NAME["burns the budget"], BY_NAME["tunnel from the start"]]
    traffic = Batch.join(list(Inputs([site_day])))
    results = list(run_ablation(traffic, config, 5, False, attackers))
    found = {(result.defences, result.attacker): result for result in results}
    loosened = [
        found[name, "burns the budget"].bound_times_clean for name in (CONFIGURED, UNDEFENDED)
    ]
    assert loosened[0] <= 2 < loosened[1]
    assert found[CONFIGURED, "tunnel from the start"].kept_times_new_domain <= 5
    print_results(results)
    assert capsys.readouterr().out.count("tunnel from the start") == 2
