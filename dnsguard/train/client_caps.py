"""How much say each client has: in the budget, and in how busy the site seems."""

from collections.abc import Sequence

import numpy as np

from dnsguard.store.history import UNKNOWN_CLIENT
from dnsguard.train.dataset import Block

_SLACK = 2  # A client may use this many times its share of the traffic.
_MIN_SAY = 0.02  # In the level of traffic.
_STEP, _DAYS_BEFORE_A_STEP = 1.3, 3


def _queries(block: Block, clients: int) -> np.ndarray:
    return np.pad(block.queries, (0, clients - len(block.queries)))


def traffic_shares(blocks: Sequence[Block], clients: int, large_bytes: float) -> np.ndarray:
    """Of the queries, or of the keys large enough to spend the budget, whichever is more."""
    queries, major_clients, keys = np.zeros(clients), np.zeros(clients), 0
    for block in blocks:
        queries += _queries(block, clients)
        large = block.major_clients.clients[block.major_clients.totals > large_bytes]
        major_clients += np.bincount(large[large != UNKNOWN_CLIENT], minlength=clients)
        keys += int(np.any(large != UNKNOWN_CLIENT, axis=1).sum())
    return np.maximum(queries / max(queries.sum(), 1), major_clients / max(keys, 1))


def caps(shares: np.ndarray, least: float | None) -> np.ndarray:
    """With one more for UNKNOWN. Half of a site or more has none: there is no rest to go by."""
    capped = np.append(np.maximum(_SLACK * shares, least or 1), 1)
    return np.where(capped < 1, capped, np.inf)


def _level(block: Block, say: np.ndarray) -> float:
    """Its queries, with no client's counted past its say in the result."""
    queries = _queries(block, len(say))
    level = float(queries.sum())
    for _ in range(100 if level else 0):
        level = max(float(np.minimum(queries, say * level).sum()), 1)
    return level


def last_step_up(days: Sequence[Block], shares: np.ndarray) -> int | None:
    """The latest day that was far busier than all before it. A few clients cannot stage one."""
    levels = [_level(day, caps(shares, _MIN_SAY)[:-1]) for day in days]
    steps = range(_DAYS_BEFORE_A_STEP, len(days))
    return max((d for d in steps if levels[d] > _STEP * max(levels[:d]) > 0), default=None)
