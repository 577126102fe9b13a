import math
from dataclasses import replace

import numpy as np
import pytest

from dnsguard.config import Config
from dnsguard.core.health import Health
from dnsguard.core.keys import client_key, domain_key
from dnsguard.core.tiers import NO_BASELINE_ROWS, TIERS, TOP_10K, UNLISTED
from dnsguard.core.windows import BYTES, FEATURES
from dnsguard.model.bounds import bounds_of, daily_bounds
from dnsguard.model.classifier import Net
from dnsguard.model.context_net import OUTPUTS, ContextNet
from dnsguard.model.model import Model, Rule
from dnsguard.model.thresholds import thresholds_of_key
from dnsguard.train.contexts import Histories, min_room, new_key_inputs
from tests.helpers.support import VIEWS
from tests.helpers.traffic import address, name

SIX_HOURS, DAY, CLIENT_SIX_HOURS = (VIEWS[v] for v in ("domain-6h", "domain-24h", "client-6h"))
KEYS = [domain_key(name("small.com")), domain_key(name("big.com")), client_key(address("10.0.0.1"))]


def model(*rules):
    baselines = np.zeros((len(KEYS), len(rules), len(FEATURES)), np.float32)
    baselines[..., BYTES] = [[10], [10_000], [500]]
    return Model(rules, "day", 3, KEYS, baselines)


def test_bounds_by_hand():
    bounds = bounds_of(
        model(
            Rule(SIX_HOURS, 100, 1000), Rule(DAY, 500, 50_000), Rule(CLIENT_SIX_HOURS, 2000, 2000)
        )
    )
    assert (bounds.leak, bounds.view, bounds.certain) == (4 * 101, "domain-6h", 4 * 800)
    assert bounds.ramping == pytest.approx(404 + 100 * math.log(8))
    assert bounds.widest_covers == ((KEYS[1], 30_000 + 50_001), (KEYS[0], 4 * 1031))
    assert (bounds.new_client, bounds.ordinary_client) == (4 * 2001, 4 * 3501)
    assert [bounds.is_degraded(Health(*h)) for h in ((0, 9), (0, 11), (1, 0))] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("bias", [-30, -2, 5])
@pytest.mark.parametrize("row", [-1, 0, 1])
def test_no_amount_beats_the_bound_whatever_the_net_learned(bias, row):
    net = Net(
        np.array([1000.0]),
        (np.ones((1, 2)), np.ones((2, 1))),
        (np.zeros(2), np.array([bias])),
        np.ones(1),
    )
    learned = model(Rule(SIX_HOURS, 100, 1000, net))
    features = np.zeros((20_000, len(FEATURES)))
    features[:, BYTES] = np.geomspace(1, 1e6, len(features))
    best = np.max(
        features[:, BYTES] * (1 - learned.probability(0, features, np.full(len(features), row)))
    )
    bound = daily_bounds(learned, "domain", np.array([row]))[0] / 4
    assert 0.95 * bound <= best <= bound


def random_net(view, seed):
    """Return a net that no solver made. Higher seeds give wilder ones."""
    random, references = np.random.default_rng(seed), new_key_inputs(view)
    inputs, units = references.shape[1], 5
    shapes = (inputs, units), units, (units, OUTPUTS), (inputs, OUTPUTS), OUTPUTS
    parts = [random.normal(0, 0.3 + seed / 4, shape) for shape in shapes]
    parts[-1][0] += 6
    return ContextNet(*parts, references, min_room(view), scale=random.uniform(0.5, 3))


def random_histories(seed, count=60):
    random = np.random.default_rng(seed)
    baselines = 10 ** random.uniform(0, 6, (count, len(FEATURES)))
    smallest, presence = baselines[:, BYTES] * random.random(count), random.random(count)
    tiers = np.arange(count) % len(TIERS)
    return Histories(baselines, smallest, presence, random.random(count) < 0.3, tiers)


def with_context(net, histories, config):
    """Return a model of one six-hour rule, as training would make it of a net."""
    keys = [domain_key(name(f"known{n}.com")) for n in range(len(histories.tiers))]
    return Model(
        (Rule(SIX_HOURS).with_net(net, config.cover_ratio),),
        "day",
        config.baseline_multiple,
        keys,
        histories.baselines[:, None].astype(np.float32),
        rooms=net(histories.contexts(SIX_HOURS, config))[:, None].astype(np.float32),
    ).check()


def best_leak(learned, row):
    """Return the most that an attacker can expect in a day, by trying amounts of every size."""
    features = np.zeros((8000, len(FEATURES)))
    features[:, BYTES] = np.geomspace(1, 1e26, len(features))
    passing = 1 - learned.probability(0, features, np.full(len(features), row))
    return 4 * np.max(features[:, BYTES] * passing)


@pytest.mark.parametrize("seed", range(12))
def test_no_amount_beats_the_bound_under_any_context_net(seed, tmp_path):
    with (tmp_path / "model").open("wb") as file:
        with_context(random_net(SIX_HOURS, seed), random_histories(seed), Config()).save(file)
    learned = Model.load(tmp_path / "model")
    rows = np.append(NO_BASELINE_ROWS, np.arange(len(learned.keys)))
    best = np.array([best_leak(learned, row) for row in rows])
    daily = daily_bounds(learned, "domain", rows)
    assert (0.97 * daily < best).all()
    assert (best <= daily * (1 + 1e-9)).all()

    bounds = bounds_of(learned)
    stated = [bounds.leak, *(bounds.tiers[tier] for tier in TIERS[1:])]
    assert stated == daily[: len(TIERS)].tolist()
    assert bounds.widest_covers[0][1] == daily[len(TIERS) :].max()


@pytest.mark.parametrize("seed", range(4))
def test_flagging_starts_at_the_threshold_and_is_certain_where_stated(seed):
    learned = with_context(random_net(SIX_HOURS, seed), random_histories(seed), Config())

    def chance(amount, row):
        features = np.zeros((1, len(FEATURES)))
        features[0, BYTES] = amount
        return learned.probability(0, features, np.array([row]))[0]

    for row in range(-len(TIERS), len(learned.keys)):
        threshold, _ = thresholds_of_key(learned, 0, row)
        assert chance(0.999 * threshold, row) == 0 < chance(1.001 * threshold, row)
    certain = bounds_of(learned).certain_in_a_window
    assert chance(0.999 * certain, -1) < 1 == chance(1.001 * certain, -1)


@pytest.mark.parametrize("seed", range(4))
def test_with_no_ranking_the_stated_bound_is_that_of_the_top_tier(seed):
    ranked = with_context(random_net(SIX_HOURS, seed), random_histories(seed), Config())
    unranked = ranked.for_ranking(None)
    assert bounds_of(unranked).leak == bounds_of(ranked).tiers["top-10k"]
    assert best_leak(unranked, -1 - TOP_10K) <= bounds_of(unranked).leak


def rooms_and_references(net, histories, config):
    """Return each key's room, and the room of the new domain that it is measured against.

    That domain is unlisted, or is in the key's own tier if the key's history is provisional.
    """
    rooms = net(histories.contexts(SIX_HOURS, config)).sum(axis=1)
    tiers = np.where(histories.is_provisional, histories.tiers, UNLISTED)
    return rooms, net(net.reference_contexts()).sum(axis=1)[tiers]


def generous_net():
    """Return a net that would give any key with a history far more than any ceiling."""
    net = random_net(SIX_HOURS, 0)
    return replace(net, output_biases=net.output_biases + np.array([0, 30, 0]))


@pytest.mark.parametrize(("multiple", "ratio"), [(3, 10), (1, 1), (1.5, 40)])
def test_baseline_multiple_and_cover_ratio_are_ceilings(multiple, ratio):
    config, histories = Config(baseline_multiple=multiple, cover_ratio=ratio), random_histories(0)
    is_listed = (histories.tiers != UNLISTED) & ~histories.is_provisional
    for net in (*(random_net(SIX_HOURS, seed) for seed in range(12)), generous_net()):
        rooms, new = rooms_and_references(net, histories, config)
        ceilings = multiple * histories.baselines[:, BYTES] + ratio * new
        assert (rooms <= ceilings * (1 + 1e-9)).all()
    assert rooms[is_listed] == pytest.approx(ceilings[is_listed])


def test_a_history_that_an_attacker_can_make_gives_a_limited_gain():
    histories = random_histories(0)
    is_unlisted = (histories.tiers == UNLISTED) & ~histories.is_provisional
    for net in (*(random_net(SIX_HOURS, seed) for seed in range(12)), generous_net()):
        gains = np.divide(*rooms_and_references(net, histories, Config()))
        assert gains[is_unlisted].max() <= 4 + 1e-9
        assert gains[histories.is_provisional].max() <= 1.5 + 1e-9
    assert gains[is_unlisted] == pytest.approx(4)
    assert gains[histories.is_provisional] == pytest.approx(1.5)
