"""Decay the baselines of keys that have been absent for longer than a holiday.

The decay is permanent. Otherwise whoever registered a lapsed domain would get its baseline back
with one query.
"""

from collections.abc import Sequence

import numpy as np

from dnsguard.core.keys import pack_keys, unpack_keys
from dnsguard.core.times import HOUR_SECONDS
from dnsguard.errors import InputError
from dnsguard.store.recovery import arrays_or_quarantine
from dnsguard.store.store import Store

GRACE_DAYS, HALVING_DAYS, GONE_DAYS = 21, 7, 49
_VERDICT_ID = "lesson"  # The name that released files give to this field.
# The current and the longest absence, in hours during which the site had traffic. A baseline from a
# verdict has an entry of its own.
_ABSENCE = np.dtype([(_VERDICT_ID, "<i8"), ("hours", "<i4"), ("longest", "<i4")])
_FILE = "absences"


class Absences:
    """How long each key has been absent, up to some time. Only `save` writes to the state."""

    def __init__(self, store: Store, keys: Sequence[bytes], verdicts: np.ndarray, end: int) -> None:
        """`verdicts` holds the id of each baseline that comes from a verdict, and otherwise 0."""
        self._store, self._keys, self._is_damaged = store, keys, False
        try:
            saved = store.arrays(_FILE)
        except InputError:
            saved, self._is_damaged = None, True
        self._rows, self._end = _updated_absences(store, saved, keys, verdicts, end)

    def weights(self) -> np.ndarray:
        """Return the share of each baseline that is left after decay."""
        days = np.maximum(self._rows["longest"], self._rows["hours"]) / 24
        return 0.5 ** (np.maximum(days - GRACE_DAYS, 0) / HALVING_DAYS) * (days < GONE_DAYS)

    def save(self) -> None:
        if self._is_damaged:
            arrays_or_quarantine(self._store, _FILE)
        keys = np.frombuffer(pack_keys(self._keys), np.uint8)
        arrays = {"keys": keys, "absences": self._rows, "end": np.array(self._end)}
        self._store.save_arrays(_FILE, arrays)


def _updated_absences(
    store: Store, saved: dict | None, keys: Sequence[bytes], verdicts: np.ndarray, end: int
) -> tuple[np.ndarray, int]:
    """Return the saved absences updated with the later history, and the time that they reach."""
    absences, start = np.zeros(len(keys), _ABSENCE), 0
    absences[_VERDICT_ID] = verdicts
    is_counted = np.ones(len(keys), bool)
    if saved:
        start, before = min(int(saved["end"]), end), saved["absences"]
        known = zip(unpack_keys(saved["keys"].tobytes()), before[_VERDICT_ID].tolist(), strict=True)
        places = dict(zip(known, range(len(before)), strict=True))
        entries = zip(keys, verdicts.tolist(), strict=True)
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
    return absences, end
