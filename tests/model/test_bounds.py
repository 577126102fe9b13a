import math

import numpy as np
import pytest

from dnsguard.core.health import Health
from dnsguard.core.keys import client_key, domain_key
from dnsguard.core.windows import BYTES, FEATURES
from dnsguard.model.bounds import bounds_of, daily_bounds
from dnsguard.model.classifier import Net
from dnsguard.model.model import STARTER_PATH, Model, Rule
from dnsguard.model.views import DEFAULT_VIEWS
from dnsguard.train.starter import starter_model
from tests.helpers.traffic import address, name

_, SIX_HOURS, DAY, _, CLIENT_SIX_HOURS, _ = DEFAULT_VIEWS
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


def test_the_shipped_starter_is_what_its_command_builds():
    shipped, built = Model.load(STARTER_PATH), starter_model()
    assert (shipped.rules, shipped.learning, shipped.keys) == (built.rules, built.learning, [])
