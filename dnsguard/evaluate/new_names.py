"""How much an attacker can send in new names before a view of new names may flag it."""

import numpy as np

from dnsguard.core.keys import KeyKind
from dnsguard.model.model import Model


def new_names_per_day(
    model: Model, kind: KeyKind, rows: np.ndarray, name_bytes: float
) -> np.ndarray:
    """Return, by baseline row, the daily bytes of evenly paced new names that are never flagged.

    `new_bytes` decays with a time constant of an hour. So it settles at an hour's bytes, and each
    name of `name_bytes` lifts it above that for a while.
    """
    rooms = np.full(len(rows), np.inf)
    for index, rule in enumerate(model.rules):
        if rule.view.key == kind and rule.view.is_of_new_names and rule.value:
            rooms = np.minimum(rooms, model.rooms_at(index, rows).sum(axis=1))
    return 24 * np.maximum(rooms - name_bytes, 0)
