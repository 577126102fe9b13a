"""Cap each client's share of the incident budget, and its weight in the site's traffic level.

A block is a stretch of history that is read as one: a day, or six hours while the history is short.
"""

from collections.abc import Sequence

import numpy as np

from dnsguard.store.history import UNKNOWN_CLIENT
from dnsguard.train.dataset import Block

_SLACK = 2  # A client may use this many times its share of the traffic.
_MIN_LEVEL_CAP = 0.02  # The lowest cap on a client's share of the traffic level.
_STEP_UP_RATIO, _DAYS_BEFORE_A_STEP = 1.3, 3


def _queries(block: Block, clients: int) -> np.ndarray:
    return np.pad(block.queries, (0, clients - len(block.queries)))


def traffic_shares(blocks: Sequence[Block], clients: int, large_bytes: float) -> np.ndarray:
    """Return each client's share of the queries or of the large keys, whichever is greater.

    A key is large if it has over `large_bytes`, which is enough to spend the budget. It counts for
    each of its major clients.
    """
    queries, major_clients, keys = np.zeros(clients), np.zeros(clients), 0
    for block in blocks:
        queries += _queries(block, clients)
        large = block.major_clients.clients[block.major_clients.totals > large_bytes]
        major_clients += np.bincount(large[large != UNKNOWN_CLIENT], minlength=clients)
        keys += int(np.any(large != UNKNOWN_CLIENT, axis=1).sum())
    return np.maximum(queries / max(queries.sum(), 1), major_clients / max(keys, 1))


def caps(shares: np.ndarray, least: float | None) -> np.ndarray:
    """Return each client's cap: twice its share, and at least `least`. Infinity means no cap.

    A client that sends at least half of the traffic is not capped, because too little other traffic
    remains to calibrate on. No client is capped if `least` is None. An extra last entry, for
    UNKNOWN_CLIENT, has no cap.
    """
    capped = np.append(np.maximum(_SLACK * shares, least or 1), 1)
    return np.where(capped < 1, capped, np.inf)


def _level(block: Block, level_caps: np.ndarray) -> float:
    """Return a block's query count, with each client limited to its cap's share of the result."""
    queries = _queries(block, len(level_caps))
    level = float(queries.sum())
    for _ in range(100 if level else 0):
        level = max(float(np.minimum(queries, level_caps * level).sum()), 1)
    return level


def last_step_up(days: Sequence[Block], shares: np.ndarray) -> int | None:
    """Return the index of the latest day that was far busier than all before it, or None.

    Each client's queries are capped, so a few clients cannot fake such a rise.
    """
    levels = [_level(day, caps(shares, _MIN_LEVEL_CAP)[:-1]) for day in days]
    steps = range(_DAYS_BEFORE_A_STEP, len(days))
    return max((d for d in steps if levels[d] > _STEP_UP_RATIO * max(levels[:d]) > 0), default=None)
