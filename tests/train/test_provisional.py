"""The baselines that domains earn by age, after the learning period."""

from dataclasses import replace

import pytest

from dnsguard.config import Config
from dnsguard.core.keys import client_key, domain_key
from dnsguard.core.times import DAY_SECONDS
from dnsguard.model.bounds import bounds_of, daily_bounds
from dnsguard.store.store import Store
from dnsguard.train.recording import record_history
from dnsguard.train.trainer import learn
from dnsguard.train.verdict_baselines import learn_from_verdict
from tests.helpers.support import baseline_of, batch_of, total
from tests.helpers.traffic import CLIENT, MIDNIGHT, address, name, site, tunnel

CONFIG = Config(learning_hours=72, history_days=4)
# Each domain's days, and the seconds between its 30 new names on each. Learning ends with day 2.
DOMAINS = {
    "from-the-start.com": (range(7), 2400),
    "three-days.com": (range(4, 7), 2400),
    "two-days.com": (range(5, 7), 2400),
    "flagged-daily.com": (range(3, 7), 1),
}


def key_of(domain):
    return domain_key(name(domain))


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    packets = site(7 * 24)
    for number, (domain, (days, gap)) in enumerate(DOMAINS.items()):
        for day in days:
            packets += tunnel(
                domain, 30, day * DAY_SECONDS, gap, 15, day, client=f"10.0.0.{number}"
            )
    with Store(tmp_path_factory.mktemp("week"), access="write") as store:
        record_history([batch_of(packets).sorted_by_time()], store, CONFIG)
        store.models.add(learn(store, CONFIG), "promoted", "A test.", 0)
        yield store


def test_a_later_domain_earns_one_by_three_days_without_a_flag(week):
    model = week.model()
    found = {d: (key_of(d) in model.keys, key_of(d) in model.provisional) for d in DOMAINS}
    assert found == {
        "from-the-start.com": (True, False),
        "three-days.com": (True, True),
        "two-days.com": (False, False),
        "flagged-daily.com": (False, False),
    }
    assert 30 * 15 < baseline_of(model, key_of("three-days.com"), "domain-24h") < 30 * 25


def test_it_gives_at_most_half_as_much_room_again(week):
    model = week.model()
    (bound,) = daily_bounds(model, "domain", model.rows_of([key_of("three-days.com")]))
    assert bound <= 1.5 * bounds_of(model).leak * (1 + 1e-6)


def test_its_traffic_still_counts_against_the_client(week):
    def charged(domain, model):
        return total(tunnel(domain, 100), client_key(address(CLIENT)), model=model)

    model = week.model()
    assert charged("from-the-start.com", model) == 0
    assert charged("three-days.com", model) > 100 * 30
    assert charged("three-days.com", replace(model, provisional=frozenset())) == 0


def test_a_benign_verdict_makes_it_an_ordinary_baseline(week):
    key, start = key_of("three-days.com"), MIDNIGHT + 6 * DAY_SECONDS
    verdict_baseline = learn_from_verdict(week, key, start, start + DAY_SECONDS)
    model = week.model()
    week.feedback.delete_verdict_baseline(verdict_baseline)
    assert (key in model.keys, key in model.provisional) == (True, False)
