"""The checkpoint: the pipeline's tables as named arrays, saved whole or as the latest changes."""

import numpy as np

Checkpoint = dict[str, np.ndarray]
# One that holds only changes has these slots' rows, and the id of the whole one that it follows.
CHANGED_SLOTS, CHECKPOINT_ID = "changed_slots", "checkpoint_id"
STORED_CHAR_MODELS = "spellers"  # The name that released checkpoints give to this array.


def is_by_slot(name: str) -> bool:
    """Whether this array of a checkpoint has a row for each slot of the key table."""
    return name in ("keys", STORED_CHAR_MODELS) or name.startswith("totals-")


def without_open_windows(checkpoint: Checkpoint) -> Checkpoint:
    return {name: array for name, array in checkpoint.items() if not name.startswith("open_")}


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
