"""The covers that the game's attacker chooses from, and how much each matters.

A cover is a domain or client that the attacker sends data through. A key's room is the most bytes
that an attacker can expect to move through it undetected in one window of a view. A tier is a
domain's class of popularity: unlisted, top million, top 10,000 or reverse zone.
"""

from collections.abc import Sequence

import numpy as np

from dnsguard.config import Config
from dnsguard.core.tiers import TIERS, TOP_10K, UNLISTED
from dnsguard.model.context_net import Contexts
from dnsguard.model.views import View
from dnsguard.train.contexts import Histories

# Anyone can register an unlisted domain, whereas a listed one must be bought or broken into.
# These are the weights of a key with no history, by tier.
_NEW_KEY_WEIGHTS = (0.05, 0.003, 0.003, 0.001)
# Known keys count in three ways: evenly, in proportion to their size, and the widest evenly.
_EVEN_WEIGHT, _SIZE_WEIGHT, _WIDEST_WEIGHT = 0.09, 0.15, 0.6
_SAMPLED, _WIDEST = 128, 100
# The longest view gives the bound, and has a weight of 1.
_SHORTER_VIEW_WEIGHT, _NEW_NAMES_WEIGHT = 0.02, 0.03
# Real malware makes its short thefts through new, unlisted domains, so in a view of new names that
# cover's weight is multiplied by this factor.
_THEFT_WEIGHT = 100


def view_weight(view: View, views: Sequence[View]) -> float:
    """Return how much a view's rooms matter, among the views of its kind of key."""
    if view.is_of_new_names:
        return _NEW_NAMES_WEIGHT
    return 1.0 if view.seconds == max(v.seconds for v in views) else _SHORTER_VIEW_WEIGHT


def covers(
    view: View,
    known: Histories,
    config: Config,
    new_key_weights: Sequence[float] = _NEW_KEY_WEIGHTS,
) -> tuple[Contexts, np.ndarray]:
    """Return the contexts of new keys and of a sample of the known ones, with their weights."""
    weights = np.array(new_key_weights)
    weights[UNLISTED] *= _THEFT_WEIGHT if view.is_of_new_names else 1
    if view.key == "client":
        weights[UNLISTED + 1 :] = 0
    elif config.popular_domains is None:  # Every domain is then in the top tier.
        weights[TOP_10K] = weights[UNLISTED]
    new = Histories.empty(np.arange(len(TIERS))).contexts(view, config)
    if not len(sizes := view.reward_of(known.baselines.astype(float))):
        return new, weights
    order, quantiles = np.argsort(-sizes, kind="stable"), (np.arange(_SAMPLED) + 0.5) / _SAMPLED
    size_shares = np.cumsum(sizes[order] + 1) / (sizes + 1).sum()
    groups = (
        (order[(quantiles * len(order)).astype(int)], _EVEN_WEIGHT),
        (order[np.searchsorted(size_shares, quantiles)], _SIZE_WEIGHT),
        (order[:_WIDEST], _WIDEST_WEIGHT),
    )
    chosen, places = np.unique(np.concatenate([rows for rows, _ in groups]), return_inverse=True)
    shares = np.concatenate([np.full(len(rows), weight / len(rows)) for rows, weight in groups])
    return (
        Contexts.join([new, known[chosen].contexts(view, config)]),
        np.append(weights, np.bincount(places, shares)),
    )
