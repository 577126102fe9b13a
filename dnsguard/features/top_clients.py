"""Tracks the client charged most in a window, with the Space-Saving algorithm.

The result is exact for a window with up to four clients.
"""

import numpy as np

from dnsguard.jit import inline


@inline
def add_to_top_clients(window: np.void, tag: int, hi: int, lo: int, amount: float) -> None:
    """Add bytes to a client's count in a window, and keep the top client and its address first."""
    tags, totals = window["client_tags"], window["client_bytes"]
    if tags[0] == tag:
        totals[0] += amount
        return
    place = 0
    for other in range(1, len(tags)):
        place = other if totals[other] < totals[place] else place
    for other in range(1, len(tags)):
        place = other if tags[other] == tag else place
    total = totals[place] + amount
    if total > totals[0]:
        tags[place], totals[place], place = tags[0], totals[0], 0
        window["client_hi"], window["client_lo"] = hi, lo
    tags[place], totals[place] = tag, total
