"""The order in which baselines are offered for review."""

import numpy as np

from dnsguard.core.tiers import TOP_10K, UNLISTED
from dnsguard.core.windows import BYTES, FEATURES, LENGTH, QUERIES
from dnsguard.train.contexts import Histories
from dnsguard.train.review import most_anomalous_first


def histories(odd_tiers):
    """The first domains are small, but each query carries data. Those that follow are usual."""
    random, count = np.random.default_rng(0), 500
    baselines = np.zeros((count, len(FEATURES)))
    baselines[:, QUERIES] = random.lognormal(5, 0.7, count)
    baselines[:, BYTES] = baselines[:, QUERIES] * random.lognormal(0.7, 0.3, count)
    baselines[:, LENGTH] = baselines[:, QUERIES] * random.uniform(15, 30, count)
    baselines[: len(odd_tiers), [QUERIES, BYTES, LENGTH]] = 8, 250, 500
    tiers = np.append(odd_tiers, np.full(count - len(odd_tiers), UNLISTED))
    return Histories(baselines, baselines[:, BYTES] / 2, np.ones(count), tiers < 0, tiers)


def test_a_small_tunnel_comes_first_and_a_listed_twin_of_it_later():
    order = most_anomalous_first(histories([TOP_10K, UNLISTED]), b"secret").tolist()
    assert order[0] == 1
    assert 5 < order.index(0) < 25


def test_the_secret_decides_the_projection():
    first, again, other = (
        most_anomalous_first(histories([UNLISTED]), secret).tolist()
        for secret in (b"a", b"a", b"b")
    )
    assert first == again != other


def test_a_single_baseline_can_be_ranked():
    assert most_anomalous_first(histories([UNLISTED])[:1], b"secret").tolist() == [0]
