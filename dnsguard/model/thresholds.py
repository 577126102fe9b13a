"""Every threshold that follows from a model's rules and baselines.

Kernels get the thresholds as tables. A table has an entry for each kind of key with no baseline,
and then one for each row of the model's baselines. `threshold_of` finds a key's entry.
"""

import numpy as np

from dnsguard.core.keys import KEY_KINDS
from dnsguard.core.windows import BURST, BYTES
from dnsguard.jit import inline
from dnsguard.jit.primitives import pick
from dnsguard.model.model import Model

# A key is near its threshold once its bytes pass the sum of these multiples of its baseline and of
# the rule's value.
_NEAR_BASELINES, _NEAR_VALUES = 1.5, 0.25


@inline
def threshold_of(table: np.ndarray, kind: int, baseline_row: int) -> float:
    """Return a key's entry in a threshold table. A key with no baseline has the row -1."""
    return table[pick(baseline_row >= 0, len(KEY_KINDS) + baseline_row, kind)]


def _entries_for(model: Model, rule: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the entries of a table that a rule applies to, and the baseline row of each."""
    kinds = np.array([*range(len(KEY_KINDS)), *(key[0] for key in model.keys)])
    entries = np.flatnonzero(kinds == KEY_KINDS.index(model.rules[rule].view.key))
    return entries, np.maximum(entries - len(KEY_KINDS), -1)


def constant_thresholds(model: Model, threshold: float) -> np.ndarray:
    """Return a threshold table that has one value for every key."""
    return np.full(len(KEY_KINDS) + len(model.keys), threshold, float)


def scoring_thresholds(model: Model, rule: int) -> np.ndarray:
    """Return the table of the bytes up to which a total is not worth scoring by a rule."""
    value = model.rules[rule].value
    if value is None or model.rules[rule].view.reward != ("bytes",):
        return constant_thresholds(model, -1)
    rows = np.maximum(np.arange(-len(KEY_KINDS), len(model.keys)), -1)
    return model.baseline_limits(rule, rows, BYTES) + value


def burst_thresholds(model: Model) -> np.ndarray:
    """Return the table of the bursts at which an incident is certain."""
    table = constant_thresholds(model, np.inf)
    for index, rule in enumerate(model.rules):
        if rule.view.certain_burst:
            entries, rows = _entries_for(model, index)
            own = rule.burst_threshold(model.baseline_limits(index, rows, BURST))
            table[entries] = np.minimum(table[entries], own)
    return table


def lookback_thresholds(model: Model) -> np.ndarray:
    """Return the table of the day's bytes past which a key's queries are kept for evidence.

    For each kind of key, the longest view decides.
    """
    table = constant_thresholds(model, np.inf)
    for index, rule in sorted(enumerate(model.rules), key=lambda pair: pair[1].view.seconds):
        if rule.value and rule.view.reward == ("bytes",):
            entries, rows = _entries_for(model, index)
            usual = model.baselines_at(index, rows, BYTES)
            table[entries] = _NEAR_BASELINES * usual + _NEAR_VALUES * rule.value
    return table


def escalation_burst(model: Model) -> float:
    """Return the margin by which a burst must stand out for an open incident to escalate."""
    return min((rule.view.certain_burst or np.inf for rule in model.rules), default=np.inf)


def thresholds_of_key(model: Model, index: int, row: int) -> tuple[float | None, float | None]:
    """Return the bytes past which rule `index` may flag a key, and the burst at which it must."""
    rule, limits = model.rules[index], model.baseline_limits(index, np.array([row]))
    value = rule.cover_value if row >= 0 and not rule.net else rule.value
    burst = rule.view.certain_burst and float(rule.burst_threshold(limits[:, BURST])[0])
    return value and limits[0, BYTES] + value, burst
