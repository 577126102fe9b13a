"""The feature `new_bytes`: what a run of new names has cost, decaying with a time constant of 1 h.

Most clients ask a domain for a new name or two and stop, whereas a theft takes several. So a
client's new names under a domain count only from the third on, and then all of them do. They count
for the domain, and if the domain is unlisted and has no baseline, for the client too. That shows
malware that rotates over many domains as one thing.
"""

import math
from typing import Annotated

import numpy as np

from dnsguard.core.checkpoint import Checkpoint
from dnsguard.core.times import HOUR_SECONDS, SECOND
from dnsguard.core.windows import CLIENT_NEW_BYTES_A_DOMAIN
from dnsguard.jit import inline
from dnsguard.jit.hashing import avalanche
from dnsguard.jit.set_associative import set_start

# An entry is for a domain, for a client, or for the pair of both.
NEW_NAMES = np.dtype(
    [
        ("hash", "i8"),
        ("seconds", "u4"),  # The time to which the other fields have decayed.
        ("bytes", "f4"),
        ("rank", "f4"),  # The higher this is, the more bytes the entry has now.
        # Only a pair has the remaining fields.
        ("names", "f4"),
        ("given_to_domain", "f4"),
        ("given_to_client", "f4"),
    ],
    align=True,
)
NewNames = Annotated[np.ndarray, NEW_NAMES]
NEW_NAME_ENTRIES, _WAYS = 2**16, 4
_MIN_NAMES = 2.5  # Three names reach this even after some decay.
_KEPT_SECONDS = 12 * HOUR_SECONDS
_LATE = 0x5BD1E995  # A backlog has entries of its own, under hashes that differ by these bits.


@inline
def _entry(table: np.ndarray, entry_hash: int, seconds: int) -> np.void:
    """Return a hash's entry, decayed to a time. A full set evicts its entry with fewest bytes."""
    first = set_start(avalanche(entry_hash), len(table), _WAYS)
    way = first
    for other in range(first, first + _WAYS):
        if table[other]["hash"] == entry_hash:
            way = other
            break
        way = other if table[other]["rank"] < table[way]["rank"] else way
    entry, decay = table[way], 0.0
    if entry["hash"] == entry_hash:
        decay = math.exp(-abs(seconds - float(entry["seconds"])) / HOUR_SECONDS)
    entry["hash"], entry["seconds"] = entry_hash, seconds
    entry["bytes"] *= decay
    entry["names"] *= decay
    entry["given_to_domain"] *= decay
    entry["given_to_client"] *= decay
    return entry


@inline
def _add_bytes(entry: np.void, amount: float) -> float:
    entry["bytes"] += max(amount, 0.0)
    entry["rank"] = math.log1p(entry["bytes"]) + entry["seconds"] / HOUR_SECONDS
    return float(entry["bytes"])


@inline
def add_new_name(
    table: np.ndarray,
    domain: int,
    client: int,
    time: int,
    is_late: bool,
    amount: float,
    counts_for_client: bool,
) -> tuple[float, float]:
    """Add a new name's bytes, and return the `new_bytes` of its domain and of its client.

    `domain` and `client` are hashes. A key to which the name adds nothing gets 0.
    """
    seconds, late = time // SECOND, _LATE * is_late
    pair = _entry(table, avalanche(domain) ^ client ^ late, seconds)
    pair["names"] += 1
    total = _add_bytes(pair, amount)
    if pair["names"] < _MIN_NAMES:
        return 0.0, 0.0
    capped = min(total, CLIENT_NEW_BYTES_A_DOMAIN) * counts_for_client
    for_domain, for_client = total - pair["given_to_domain"], capped - pair["given_to_client"]
    pair["given_to_domain"], pair["given_to_client"] = total, capped
    of_domain = _add_bytes(_entry(table, domain ^ late, seconds), for_domain)
    if not counts_for_client:
        return of_domain, 0.0
    return of_domain, _add_bytes(_entry(table, client ^ late, seconds), for_client)


def reset_new_names(table: np.ndarray, key_hash: int) -> None:
    """Set a domain's or a client's `new_bytes` to zero."""
    table[np.isin(table["hash"], [key_hash, key_hash ^ _LATE])] = np.zeros(1, NEW_NAMES)


def saved_new_names(table: np.ndarray, now: int) -> Checkpoint:
    """Return the entries that have not decayed to nothing, which are few, for a checkpoint."""
    places = np.flatnonzero(table["seconds"] > max(now // SECOND - _KEPT_SECONDS, 0))
    return {"new_name_places": places, "new_names": table[places]}


def restore_new_names(table: np.ndarray, checkpoint: Checkpoint) -> None:
    if "new_names" in checkpoint:
        table[checkpoint["new_name_places"]] = checkpoint["new_names"]
