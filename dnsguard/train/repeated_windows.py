"""Deduplicate windows that were stored more than once, as after a crash or a second `train`."""

from typing import NamedTuple

import numpy as np

from dnsguard.core.keys import CLIENT, DOMAIN
from dnsguard.core.rows import rows_at
from dnsguard.core.windows import LENGTH, QUERIES


class StoredWindows(NamedTuple):
    """Parallel arrays, with one row in each for every stored window."""

    windows: np.ndarray
    top_clients: np.ndarray
    kinds: np.ndarray
    meter_starts: np.ndarray

    def at(self, rows: np.ndarray) -> "StoredWindows":
        return StoredWindows(rows_at(self.windows, rows), *(column[rows] for column in self[1:]))

    def places(self) -> np.ndarray:
        """Return a sort key for each window, made of its key and its second.

        A part of a window that arrived late has a second of its own.
        """
        return self.windows["key"].astype(np.int64) << 32 | self.windows["seconds"]


def run_starts(ordered: np.ndarray) -> np.ndarray:
    """Return the index at which each run of equal values starts."""
    return np.flatnonzero(np.diff(ordered, prepend=ordered[:1] - 1))


def deduplicated(stored: StoredWindows) -> StoredWindows:
    """Return the windows without repeats, sorted by key and time.

    Copies from a meter that started later are dropped. Windows that still share a key and a time
    are merged by taking the maximum of each feature.
    """
    if np.any(stored.meter_starts != stored.meter_starts[:1]):
        stored = stored.at(np.lexsort((stored.meter_starts, stored.places())))
        stored = stored.at(np.flatnonzero(~_is_metered_again(stored)))
    else:
        stored = stored.at(np.argsort(stored.places()))
    if len(firsts := run_starts(stored.places())) == len(stored.windows):
        return stored
    unique = stored.at(firsts)
    unique.windows["features"] = np.maximum.reduceat(stored.windows["features"], firsts)
    return unique._replace(top_clients=np.maximum.reduceat(stored.top_clients, firsts))


def _is_metered_again(stored: StoredWindows) -> np.ndarray:
    """Return which windows hold queries that a meter with an earlier start has also charged.

    The later meter knew fewer names, so it charged too much. A domain's window is a copy if it has
    the same number and total length of names as the earliest meter's window. A client has windows
    only for what it is charged, so client windows cannot be compared. They count as copies when
    most of their meter's domain windows at that time are copies.
    """
    firsts, starts = run_starts(stored.places()), stored.meter_starts
    originals = np.repeat(firsts, np.diff(firsts, append=len(starts)))
    names, is_domain = stored.windows["features"][:, [QUERIES, LENGTH]], stored.kinds == DOMAIN
    is_copy = is_domain & (starts > starts[originals]) & (names == names[originals]).all(axis=1)
    moments = starts.astype(np.int64) << 32 | stored.windows["seconds"]
    moments = np.unique(moments, return_inverse=True)[1]
    is_repeated = 2 * np.bincount(moments, is_copy) > np.bincount(moments, is_domain)
    return is_copy | ((stored.kinds == CLIENT) & is_repeated[moments])
