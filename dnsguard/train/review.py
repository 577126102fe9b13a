"""Choose the baselines that an analyst should review, because an attacker may have earned them."""

from collections.abc import Sequence

import numpy as np

from dnsguard.core.tiers import UNLISTED
from dnsguard.core.windows import BURST, BYTES, ENTROPY, LENGTH, NEW_BYTES, QUERIES, SPECIAL
from dnsguard.store.history import UNKNOWN_CLIENT
from dnsguard.train.anomaly import margins
from dnsguard.train.contexts import Histories
from dnsguard.train.dataset import Block

MAX_TO_REVIEW = 100
_TOP_TWO_SHARE = 0.9
# With so large a share outside the boundary, the margins order all the rows and not just a few.
_NU = 0.5
# An attacker's own domain is almost always unlisted, so any other's rank is multiplied by this.
_LISTED_RANK_FACTOR = 10


def most_anomalous_first(histories: Histories, secret: bytes) -> np.ndarray:
    """Return the indexes of some domains' histories, in the order in which to review them."""
    largest = histories.baselines
    per_query = largest[:, [BYTES, LENGTH, ENTROPY, SPECIAL]] / np.maximum(largest[:, [QUERIES]], 1)
    sizes = largest[:, [BYTES, QUERIES, BURST, NEW_BYTES]]
    features = np.column_stack([per_query, sizes, histories.smallest])
    ranks = 1 + np.argsort(np.argsort(margins(features, secret, _NU), kind="stable"))
    factors = np.where(histories.tiers == UNLISTED, 1, _LISTED_RANK_FACTOR)
    return np.argsort(ranks * factors, kind="stable")


def from_few_clients(keys: np.ndarray, blocks: Sequence[Block]) -> dict[int, list[int]]:
    """Return the keys whose bytes came almost all from one or two clients, with those clients.

    Keys and clients are the history reader's numbers, and the keys keep their order.
    """
    totals = dict.fromkeys(keys.tolist(), 0.0)
    amounts: dict[int, dict[int, float]] = {key: {} for key in totals}
    for major_clients in (block.major_clients for block in blocks):
        rows = np.flatnonzero(np.isin(major_clients.keys, keys))
        columns = (column[rows].tolist() for column in vars(major_clients).values())
        for key, total, clients, shares in zip(*columns, strict=True):
            totals[key] += total
            for client, share in zip(clients, shares, strict=True):
                if client != UNKNOWN_CLIENT:
                    amounts[key][client] = amounts[key].get(client, 0) + share
    found = {}
    for key, by_client in amounts.items():
        two = sorted(by_client, key=by_client.__getitem__, reverse=True)[:2]
        if sum(by_client[client] for client in two) >= _TOP_TWO_SHARE * totals[key]:
            found[key] = two
    return found
