"""Laying the latest changes over a whole checkpoint. They are small, so can be saved often."""

import numpy as np

from dnsguard.records import CHANGED_SLOTS, CHECKPOINT_ID, Checkpoint, is_by_slot


def with_changes(whole: Checkpoint | None, changes: Checkpoint | None) -> Checkpoint | None:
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
    spent = "ways", "changed_ways", CHANGED_SLOTS
    return merged | {
        n: array for n, array in changes.items() if not is_by_slot(n) and n not in spent
    }
