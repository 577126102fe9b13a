"""Every threshold that follows from a model's rules and baselines.

Kernels get the thresholds as tables. A table has an entry for a key with no baseline of each kind
and tier, and then one for each row of the model's baselines. `threshold_of` finds a key's entry.

A tier is a domain's class of popularity: unlisted, top million, top 10,000 or reverse zone. The
reward is what the attacker gains from a window, usually its bytes. A key's room is the most bytes
that an attacker can expect to move through it undetected in one window of a view.
"""

import numpy as np

from dnsguard.core.keys import KEY_KINDS
from dnsguard.core.tiers import NO_BASELINE_ROWS, TIERS
from dnsguard.core.windows import BURST
from dnsguard.jit import inline
from dnsguard.jit.primitives import pick, to_i64
from dnsguard.model.model import Model

_TIER_COUNT = len(TIERS)
_FIRST_BASELINE = len(KEY_KINDS) * _TIER_COUNT
_NEAR_SHARE = 0.25  # A key is near its threshold past its baseline plus this share of its room.


@inline
def threshold_of(table: np.ndarray, kind: int, baseline_row: int) -> float:
    """Return a key's entry in a threshold table. A key with no baseline has the row -1 - tier."""
    by_tier = to_i64(kind) * _TIER_COUNT - 1 - baseline_row
    return table[pick(baseline_row >= 0, _FIRST_BASELINE + baseline_row, by_tier)]


def _entries_for(model: Model, rule: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the entries of a table that a rule applies to, and the baseline row of each."""
    kind = KEY_KINDS.index(model.rules[rule].view.key)
    known = np.flatnonzero(model.key_kinds == kind)
    entries = np.append(kind * _TIER_COUNT + np.arange(_TIER_COUNT), _FIRST_BASELINE + known)
    return entries, np.append(NO_BASELINE_ROWS, known)


def constant_thresholds(model: Model, threshold: float) -> np.ndarray:
    """Return a threshold table that has one value for every key."""
    return np.full(_FIRST_BASELINE + len(model.keys), threshold, float)


def _flagging_starts(model: Model, index: int, rows: np.ndarray) -> np.ndarray:
    """Return the reward past which a rule that bounds bytes may flag each key."""
    offsets, values = model.rooms_at(index, rows).T
    rule = model.rules[index]
    return offsets + (rule.value or 0 if rule.net else values)


def scoring_thresholds(model: Model, rule: int) -> np.ndarray:
    """Return the table of the reward up to which a total is not worth scoring by a rule."""
    table = constant_thresholds(model, -1)
    if model.rules[rule].value is not None and model.rules[rule].view.reward_column is not None:
        entries, rows = _entries_for(model, rule)
        table[entries] = _flagging_starts(model, rule, rows)
    return table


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

    For each kind of key, the longest view decides, or the view of new names if that is tighter.
    """
    table = constant_thresholds(model, np.inf)
    in_order = sorted(
        enumerate(model.rules), key=lambda r: (r[1].view.is_of_new_names, r[1].view.seconds)
    )
    for index, rule in in_order:
        if rule.value and (column := rule.view.reward_column) is not None:
            entries, rows = _entries_for(model, index)
            usual = model.baselines_at(index, rows, column)
            near = usual + _NEAR_SHARE * np.maximum(_flagging_starts(model, index, rows) - usual, 0)
            if rule.view.is_of_new_names:  # A known key's usual bytes are mostly of old names.
                near = np.where(rows < 0, np.minimum(near, table[entries]), table[entries])
            table[entries] = near
    return table


def escalation_burst(model: Model) -> float:
    """Return the margin by which a burst must stand out for an open incident to escalate."""
    return min((rule.view.certain_burst or np.inf for rule in model.rules), default=np.inf)


def thresholds_of_key(model: Model, index: int, row: int) -> tuple[float | None, float | None]:
    """Return the bytes past which rule `index` may flag a key, and the burst at which it must."""
    rule, rows = model.rules[index], np.array([row])
    burst = float(rule.burst_threshold(model.baseline_limits(index, rows, BURST))[0])
    return rule.value and _flagging_starts(model, index, rows)[0], rule.view.certain_burst and burst
