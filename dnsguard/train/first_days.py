"""A daily rule for domains, in the days before there is enough history to learn one.

Shorter windows alone would let the attacker use a new domain's room afresh in each of them. The
benign keys that set that room were each seen in only one block, so one block's room is enough for
their whole day. A new, unlisted domain therefore gets that room for a day.

A key's room is the most bytes that an attacker can expect to move through it undetected in one
window of a view. A block is six hours of history.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from dnsguard.core.keys import DOMAIN
from dnsguard.core.tiers import UNLISTED
from dnsguard.core.windows import SUMS
from dnsguard.model.model import Model, Rule
from dnsguard.model.views import View
from dnsguard.store.timeline import SHORT_BLOCK
from dnsguard.train.contexts import MAX_UNLISTED_GAIN, Histories


def with_waiting_views(
    model: Model, views: Sequence[View], histories_in: Callable[[View], Histories]
) -> Model:
    """Return the model with a rule for each longer domain view that it is still waiting for.

    `histories_in` returns the histories of the model's keys in a view.
    """
    rules = {rule.view.measure: index for index, rule in enumerate(model.rules)}
    index = rules.get(("domain", SHORT_BLOCK, False))
    if index is None or (rooms := model.rules[index].tier_rooms) is None:
        return model
    short = model.rules[index]
    histories = histories_in(short.view)
    is_unlisted = (histories.tiers == UNLISTED) & (model.key_kinds == DOMAIN)
    # A known key's day gets one block's room for each block, less the share by which the key's
    # quietest block fell short of its busiest.
    largest = np.maximum(short.view.reward_of(histories.baselines), 1)
    shortfall = 1 - (histories.presence == 1) * histories.smallest / largest
    for view in views:
        is_longer = view.key == "domain" and view.seconds > SHORT_BLOCK
        if not is_longer or view.measure in rules:
            continue
        windows = -(-view.seconds // SHORT_BLOCK)
        factors = np.maximum(windows - shortfall, 1).astype(np.float32)[:, None]
        tier_rooms, key_rooms = windows * rooms, factors * model.rooms[:, index]
        tier_rooms[UNLISTED] = rooms[UNLISTED]
        ceiling = MAX_UNLISTED_GAIN * rooms[UNLISTED].sum()
        unlisted_rooms = key_rooms[is_unlisted].sum(axis=1, keepdims=True)
        key_rooms[is_unlisted] *= np.minimum(ceiling / unlisted_rooms, 1)
        baselines = model.baselines[:, index].copy()
        baselines[:, SUMS] *= factors
        rule = Rule(view, short.value, short.cover_value, tier_rooms=tier_rooms)
        model = replace(
            model,
            rules=(*model.rules, rule),
            baselines=np.concatenate([model.baselines, baselines[:, None]], axis=1),
            rooms=np.concatenate([model.rooms, key_rooms[:, None]], axis=1),
        )
    return model
