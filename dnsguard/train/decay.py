"""Baselines outlast a holiday, and fade for good once a key has gone away.

For good, or whoever registers a lapsed domain would get its baseline back with one query.
"""

from collections.abc import Sequence

import numpy as np

from dnsguard.core.keys import pack_keys, unpack_keys
from dnsguard.core.times import HOUR_SECONDS
from dnsguard.store.recovery import arrays_or_quarantine
from dnsguard.store.store import Store

GRACE_DAYS, HALVING_DAYS, GONE_DAYS = 21, 7, 49
_VERDICT_ID = "lesson"  # The name that released files give to this field.
# Hours are counted only while there was traffic. A verdict's baseline has an entry of its own.
_ABSENCE = np.dtype([(_VERDICT_ID, "<i8"), ("hours", "<i4"), ("longest", "<i4")])
_FILE = "absences"


def decay_weights(
    store: Store, keys: Sequence[bytes], verdict_baselines: np.ndarray, end: int
) -> np.ndarray:
    """Bring each key's record up to `end`, and return the share of its baseline that is left.

    `verdict_baselines` has the id of the lesson that each baseline comes from, or 0.
    """
    absences, start = np.zeros(len(keys), _ABSENCE), 0
    absences[_VERDICT_ID] = verdict_baselines
    is_counted = np.ones(len(keys), bool)
    if saved := arrays_or_quarantine(store, _FILE):
        start, before = min(int(saved["end"]), end), saved["absences"]
        known = zip(unpack_keys(saved["keys"].tobytes()), before[_VERDICT_ID].tolist(), strict=True)
        places = dict(zip(known, range(len(before)), strict=True))
        entries = zip(keys, verdict_baselines.tolist(), strict=True)
        rows = np.array([places.get(entry, -1) for entry in entries], np.int64)
        is_counted = rows >= 0
        absences[is_counted] = before[rows[is_counted]]

    numbers = {key: number for number, key in enumerate(keys)}
    own, hour = np.array([numbers[key] for key in keys], np.int64), None
    end = max(start, end - HOUR_SECONDS)  # The last hour may yet grow.
    for chunk_hour, seen in store.history.keys_by_hour(start, end):
        if chunk_hour != hour:
            hour = chunk_hour
            np.maximum(absences["longest"], absences["hours"], out=absences["longest"])
            absences["hours"] += is_counted
        is_seen = np.zeros(len(keys) + 1, bool)
        is_seen[[numbers.get(key, -1) for key in seen]] = True
        absences["hours"][is_seen[own]] = 0

    packed = np.frombuffer(pack_keys(keys), np.uint8)
    store.save_arrays(_FILE, {"keys": packed, "absences": absences, "end": np.array(end)})
    days = np.maximum(absences["longest"], absences["hours"]) / 24
    return 0.5 ** (np.maximum(days - GRACE_DAYS, 0) / HALVING_DAYS) * (days < GONE_DAYS)
