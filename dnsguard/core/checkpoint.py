"""The checkpoint: the pipeline's tables as named arrays, saved whole or as the latest changes."""

import numpy as np

from dnsguard.core.keys import DOMAIN
from dnsguard.core.tiers import TOP_10K, UNLISTED
from dnsguard.core.windows import NEW_BYTES, WINDOW

Checkpoint = dict[str, np.ndarray]
# An incremental checkpoint lists the slots that changed, and has the id of the full checkpoint that
# it follows.
CHANGED_SLOTS, CHECKPOINT_ID = "changed_slots", "checkpoint_id"
REPORTED_KEYS = "reported_keys"  # The keys whose totals a replay does not take over.
STORED_CHAR_MODELS = "spellers"  # The name that released checkpoints give the character models.


def is_by_slot(name: str) -> bool:
    """Return whether a checkpoint's array has a row for each slot of the key table."""
    return name in ("keys", STORED_CHAR_MODELS) or name.startswith("totals-")


def without_open_windows(checkpoint: Checkpoint) -> Checkpoint:
    return {name: array for name, array in checkpoint.items() if not name.startswith("open_")}


def upgraded(checkpoint: Checkpoint) -> Checkpoint:
    """Return a checkpoint of any release, with its windows and totals in today's layout."""
    return {name: _upgraded_windows(array) for name, array in checkpoint.items()}


def _upgraded_windows(saved: np.ndarray) -> np.ndarray:
    fields = saved.dtype.names or ()
    if "features" not in fields or "tier" in fields:
        return saved
    windows = np.zeros(len(saved), WINDOW)
    windows["features"][:, :NEW_BYTES] = saved["features"]
    # Released versions named some fields differently, but had them in the same order.
    for field, saved_field in zip((WINDOW.names or ())[1:], fields[1:], strict=False):
        windows[field] = saved[saved_field]
    # An open window of a busy domain must not pass for that of an unlisted one.
    windows["tier"] = np.where(windows["kind"] == DOMAIN, TOP_10K, UNLISTED)
    return windows


def with_changes(whole: Checkpoint | None, changes: Checkpoint | None) -> Checkpoint | None:
    """Return a full checkpoint with an incremental one applied, if their ids match.

    Otherwise `whole` is returned as it is. Applying the changes modifies its array `ways`.
    """
    if not whole or not changes or changes[CHECKPOINT_ID] != whole.get(CHECKPOINT_ID):
        return whole
    slots, merged = changes[CHANGED_SLOTS], dict(whole)
    size = max(len(whole["keys"]), int(slots.max(initial=0)) + 1)
    for name in filter(is_by_slot, {*whole, *changes}):
        merged[name] = np.zeros(size, (whole | changes)[name].dtype)
        if name in whole:
            merged[name][: len(whole[name])] = whole[name]
        if name in changes:
            merged[name][slots] = changes[name]
    merged["ways"][changes["changed_ways"]] = changes["ways"]
    applied = "ways", "changed_ways", CHANGED_SLOTS
    return merged | {
        n: array for n, array in changes.items() if not is_by_slot(n) and n not in applied
    }
