"""Tiers: what the world knows of a domain, apart from its history at the site.

A key with no baseline has the baseline row `-1 - tier`. Every client is in the first tier.

A tier is a class of popularity: unlisted, top million, top 10,000 or reverse zone.
"""

from typing import Literal, get_args

import numpy as np

Tier = Literal["unlisted", "top-million", "top-10k", "reverse"]
TIERS: tuple[Tier, ...] = get_args(Tier)
UNLISTED, TOP_MILLION, TOP_10K, REVERSE = range(len(TIERS))
NO_BASELINE_ROWS = -1 - np.arange(len(TIERS))  # The row of a key with no baseline, by tier.
