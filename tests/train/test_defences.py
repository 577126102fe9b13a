"""Each defence, beside the same history with that defence off."""

import functools
from dataclasses import replace

import pytest

from dnsguard.config import Config
from dnsguard.config.defences import Defences
from dnsguard.core.keys import client_key, domain_key
from dnsguard.core.times import DAY_SECONDS
from dnsguard.model.bounds import bounds_of, daily_bounds
from dnsguard.store.feedback import FOREVER
from dnsguard.store.timeline import Timeline, delete_unused_history
from dnsguard.train.promotion import PromotionTest, retrain
from dnsguard.train.recording import record_history
from dnsguard.train.trainer import learn
from dnsguard.train.verdict_baselines import learn_from_verdict
from tests.helpers.support import baseline_of, batch_of, pipeline
from tests.helpers.traffic import (
    ANTIVIRUS,
    CLIENT,
    LISTED,
    MIDNIGHT,
    address,
    name,
    query,
    site,
    tunnel,
)

DAY = DAY_SECONDS
SHORT = Config(learning_hours=72, history_days=4)
HOSTILE = ["192.168.9.1", "192.168.9.2", "192.168.9.3"]


@functools.cache
def days(first, count, seed=0):
    return [p for day in range(first, first + count) for p in site(24, 24 * day, 100 * seed + day)]


def record(store, *parts, config=SHORT):
    record_history([batch_of([p for part in parts for p in part]).sorted_by_time()], store, config)


def without(**defences):
    return replace(SHORT, defences=Defences(**defences))


def leak(store, config=SHORT):
    return bounds_of(learn(store, config)).leak


def baseline(model, domain):
    """Of a day."""
    return baseline_of(model, domain_key(name(domain)), "domain-24h")


def incidents(store, packets, config=SHORT):
    run = pipeline(store.model(), config, store.secret)
    alerts = list(run.run([batch_of(packets).sorted_by_time()], store.checkpoint()))
    return run.stats().expected_alerts, {alert.key for alert in alerts}


def junk(day, count, queries, clients=HOSTILE, size=30):
    return [
        packet
        for n in range(count)
        for packet in tunnel(
            f"junk-{day}-{n}.com",
            queries,
            day * DAY + n,
            600,
            size,
            client=clients[n % len(clients)],
        )
    ]


def test_baselines_stop_growing_with_the_periods_last_hour(store):
    record(store, days(0, 3))
    before = learn(store, SHORT)
    grooming = [*tunnel(ANTIVIRUS, 9000, 3 * DAY, 60), *tunnel(LISTED, 9000, 3 * DAY, 60)]
    record(store, days(3, 8), grooming)
    delete_unused_history(store, SHORT)
    after, undefended = learn(store, SHORT), learn(store, without(fixed_baselines=False))
    assert not before.learning.is_learning
    assert baseline(after, ANTIVIRUS) == baseline(before, ANTIVIRUS) > 20_000
    late = domain_key(name(LISTED))
    assert (late in after.provisional, late in undefended.provisional) == (True, False)
    assert baseline(undefended, LISTED) > 40_000
    (bound,) = daily_bounds(after, "domain", after.rows_of([late]))
    assert bound <= 1.501 * bounds_of(after).tiers["top-10k"]
    assert Timeline.from_store(store, SHORT).seconds(MIDNIGHT + 3 * DAY, MIDNIGHT + 5 * DAY) == 0


def test_baselines_outlast_a_holiday_and_fade_for_good(store):
    def live(first, last, *domains):
        hours = range(24 * first, 24 * last)
        record(store, [query(h * 3600 + 9, f"www.{d}") for h in hours for d in ("a.com", *domains)])
        retrain(store, SHORT, 0, is_asked=True)
        model = store.model()
        delete_unused_history(store, SHORT)
        return baseline(model, "gone.com") / baseline(model, "a.com")

    assert live(0, 3, "gone.com") == 1
    assert live(3, 20) == 1
    assert live(20, 22, "gone.com") == 1
    assert live(200, 210) == 1  # The sensor was off, not the domain.
    assert live(210, 228) == pytest.approx(0.5, abs=0.01)
    assert live(228, 232, "gone.com") == pytest.approx(0.5, abs=0.01)
    assert live(232, 282) == 0
    assert live(282, 284, "gone.com") == 0
    live(284, 290, "gone.com")  # It now earns only what any later domain would.
    assert store.model().provisional == {domain_key(name("gone.com"))}


def test_three_clients_cannot_burn_the_budget(store):
    record(store, days(0, 8))
    clean = leak(store)
    record(store, *(junk(day, 100, 100) for day in range(4, 8)))
    model = learn(store, SHORT)
    assert bounds_of(model).leak < 2 * clean
    assert leak(store, without(client_share=None)) > 8 * clean
    capped = list(model.learning.capped_clients)[:3]
    assert set(capped) == {client_key(address(client)).hex() for client in HOSTILE}


def test_nor_can_they_under_other_clients_domains(store):
    record(store, days(0, 8))
    clean = leak(store)
    record(
        store,
        *(
            tunnel(
                f"site{100 * (day % 2) + n}.com", 120, day * DAY + 20 * c, 700, 39, c, client=client
            )
            for day in range(4, 8)
            for n in range(30)
            for c, client in enumerate(HOSTILE)
        ),
    )
    assert leak(store) < 2 * clean < leak(store, without(client_share=None))


def test_a_gateway_may_spend_what_it_sends(store):
    gateway = address("192.168.1.1")
    record(store, [p if p.client[-1] == 29 else p._replace(client=gateway) for p in days(0, 8)])
    assert leak(store) == pytest.approx(leak(store, without(client_share=None)), rel=0.05)


@pytest.mark.parametrize(
    ("is_tested", "least", "most"),
    [(True, 0.7, 2), pytest.param(False, 3, 100, marks=pytest.mark.slow)],
)
def test_traffic_under_the_line_cannot_ratchet_it_up(store, is_tested, least, most):
    """With no cap, as behind a gateway."""
    config = without(client_share=None, promotion_test=is_tested)
    record(store, days(0, 6))
    clean = retrain(store, config, 0).leak_bound
    for day in range(6, 13):
        queries = int(bounds_of(store.model()).leak * 0.9 / 12.5)
        under = [
            p for n in range(300) for p in tunnel(f"j{day}-{n}.com", queries, day * DAY, 20, 10)
        ]
        record(store, days(day, 1), under)
        last = retrain(store, config, 0)
    assert least < bounds_of(store.model()).leak / clean < most
    assert (last.action, "for no need" in last.reason) == ("refused", True) or not is_tested


@pytest.mark.parametrize(
    ("new", "old", "is_passed"),
    [(6, 5, True), (12, 5, False), (12, 30, True), (0, 4, False), (0, 30, True), (30, 30, False)],
)
def test_a_candidate_wins_within_the_tolerance_or_nearer(new, old, is_passed):
    assert PromotionTest(new, old, budget=5, days=1).is_passed == is_passed


def test_growth_is_followed_at_the_next_retrain_but_cannot_be_staged(store):
    record(store, days(0, 6))
    before = retrain(store, SHORT, 0).leak_bound
    flood = [query(6 * DAY + n, "www.site1.com", HOSTILE[n % 3]) for n in range(80_000)]
    record(store, days(6, 1), flood)
    assert "On a later day" in retrain(store, SHORT, 0).reason

    record(store, *(days(7, 1, seed) for seed in range(3)))
    decision = retrain(store, SHORT, 0)
    assert (decision.action, "grew sharply" in decision.reason) == ("promoted", True)
    assert decision.leak_bound > 1.5 * before
    later = [packet for seed in range(3) for packet in days(8, 3, seed)]
    assert incidents(store, later)[0] / 3 < 1.3 * SHORT.incidents_per_day


def test_a_verdict_holds_until_the_volume_changes(store):
    record(store, days(0, 4))
    retrain(store, SHORT, 0)
    key = domain_key(name("new-av.com"))

    def antivirus(start, seconds, gap=30):
        return tunnel("new-av.com", int(seconds / gap), start, gap, seed=start)

    assert key in incidents(store, antivirus(4 * DAY, 3600))[1]
    record(store, antivirus(4 * DAY, 3600))
    learn_from_verdict(store, key, MIDNIGHT + 4 * DAY, MIDNIGHT + 4 * DAY + 3600)
    assert incidents(store, antivirus(5 * DAY, 2 * DAY)) == (0, set())
    assert key in incidents(store, antivirus(5 * DAY, DAY, gap=5))[1]


def test_the_days_after_a_verdict_can_lower_its_baseline_but_not_raise_it(store):
    record(store, days(0, 4), *(tunnel(d, 20, 4 * DAY - 600, 30) for d in ("once.com", "more.com")))
    for domain in ("once.com", "more.com"):
        learn_from_verdict(store, domain_key(name(domain)), MIDNIGHT, MIDNIGHT + 4 * DAY)
    retrain(store, SHORT, 0)
    estimate = baseline(store.model(), "more.com")
    record(store, days(4, 4), tunnel("more.com", 30_000, 4 * DAY, 10))
    retrain(store, SHORT, 0)
    assert baseline(store.model(), "more.com") == estimate > 80_000
    assert 600 < baseline(store.model(), "once.com") < 1000


def pin(store, action="pinned"):
    store.models.decide(store.models.load(1), action, "A test.", 0)


def test_a_refused_candidate_leaves_only_its_decision_and_its_file(store):
    def stored():
        (verdict,) = store.feedback.verdict_baselines()
        files = {p.name: p.read_bytes() for p in store.folder.glob("*.npz")}
        return verdict.is_final, verdict.peaks.tobytes(), files

    record(store, days(0, 4), tunnel("once.com", 20, 4 * DAY - 600, 30))
    learn_from_verdict(store, domain_key(name("once.com")), MIDNIGHT, MIDNIGHT + 4 * DAY)
    retrain(store, SHORT, 0)
    pin(store)
    record(store, days(4, 4))
    before = stored()
    assert retrain(store, SHORT, 0).action == "refused"
    assert (stored(), store.models.kept()) == (before, [1, 2])
    pin(store, "unpinned")
    assert retrain(store, SHORT, 0, is_asked=True).action == "promoted"
    is_final, _, files = stored()
    assert is_final
    assert files["absences.npz"] != before[2]["absences.npz"]


def test_a_verdicts_baseline_outlasts_a_long_time_with_no_promotion(store):
    record(store, days(0, 4), tunnel("av.com", 20, 4 * DAY - 600, 30))
    learn_from_verdict(store, domain_key(name("av.com")), MIDNIGHT, MIDNIGHT + 4 * DAY)
    record(store, days(9, 4), tunnel("av.com", 2800, 9 * DAY, 120))  # Days 4 to 8 are deleted.
    retrain(store, SHORT, 0)
    assert store.feedback.verdict_baselines()[0].is_final
    assert baseline(store.model(), "av.com") > 20_000


@pytest.mark.parametrize("what", ["domain", "client", "time"])
def test_an_exercise_can_be_excluded_afterwards(store, what):
    """It is slow and under a listed domain, so the starter lets it be learned."""
    record(store, days(0, 4), tunnel(LISTED, 3000, DAY + 3600, 6, client="192.168.1.11"))
    taught = learn(store, SHORT)
    assert domain_key(name(LISTED)).hex() in list(taught.learning.to_review)[:10]
    key = {"domain": domain_key(name(LISTED)), "client": client_key(address("192.168.1.11"))}
    span = (MIDNIGHT + DAY + 3600, MIDNIGHT + DAY + 6 * 3600) if what == "time" else (0, FOREVER)
    store.feedback.exclude(key.get(what), *span, "")
    model = learn(store, SHORT)
    assert baseline(model, LISTED) == 0 < baseline(taught, LISTED)
    own = [baseline_of(m, key["client"], "client-24h") for m in (model, taught)]
    assert own[0] < 1000 < 50_000 < own[1]
    assert baseline(model, ANTIVIRUS) > 20_000


def test_later_hours_make_up_for_excluded_ones(store):
    record(store, days(0, 5), tunnel(LISTED, 100, 3 * DAY + 60, 60))
    assert baseline(learn(store, SHORT), LISTED) == 0
    store.feedback.exclude(None, 0, MIDNIGHT + DAY, "")
    assert baseline(learn(store, SHORT), LISTED) > 3000


def test_the_screen_keeps_an_outlier_from_its_baseline(store):
    usual = [p for n in range(1500) for p in tunnel(f"usual{n}.com", 5 + n % 20, n * 100, 300)]
    record(store, days(0, 3), usual, tunnel(LISTED, 12_000, DAY, 7, size=39, client=CLIENT))
    plain, screened = learn(store, SHORT), learn(store, without(screen=True))
    assert baseline(screened, LISTED) == 0 < baseline(plain, LISTED)
    assert baseline(screened, "site50.com") == baseline(plain, "site50.com") > 0
