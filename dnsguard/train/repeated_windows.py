"""Windows that are in the history more than once, as after a crash or a second `train`."""

from typing import NamedTuple

import numpy as np

from dnsguard.core.keys import CLIENT, DOMAIN
from dnsguard.core.rows import rows_at
from dnsguard.core.windows import LENGTH, QUERIES


class StoredWindows(NamedTuple):
    """Windows, with a row for each in every array."""

    windows: np.ndarray
    top_clients: np.ndarray
    kinds: np.ndarray
    meter_starts: np.ndarray

    def at(self, rows: np.ndarray) -> "StoredWindows":
        return StoredWindows(rows_at(self.windows, rows), *(column[rows] for column in self[1:]))

    def places(self) -> np.ndarray:
        """A number for each key and second. A late part of a window has a second of its own."""
        return self.windows["key"].astype(np.int64) << 32 | self.windows["seconds"]


def run_starts(ordered: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(ordered, prepend=ordered[:1] - 1))


def deduplicated(stored: StoredWindows) -> StoredWindows:
    """In order of key and time. Of the windows that still share both, the largest counts."""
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
    """Which windows hold queries that a meter with an earlier start has charged too.

    The later meter knew fewer names, so charged too much. A domain's window is a copy if it has
    the same number and length of names. A client has windows only for what it is charged, so its
    own cannot be compared: they are copies when most of their meter's domains are at that moment.
    """
    firsts, starts = run_starts(stored.places()), stored.meter_starts
    originals = np.repeat(firsts, np.diff(firsts, append=len(starts)))
    names, is_domain = stored.windows["features"][:, [QUERIES, LENGTH]], stored.kinds == DOMAIN
    is_copy = is_domain & (starts > starts[originals]) & (names == names[originals]).all(axis=1)
    moments = starts.astype(np.int64) << 32 | stored.windows["seconds"]
    moments = np.unique(moments, return_inverse=True)[1]
    is_repeated = 2 * np.bincount(moments, is_copy) > np.bincount(moments, is_domain)
    return is_copy | ((stored.kinds == CLIENT) & is_repeated[moments])
