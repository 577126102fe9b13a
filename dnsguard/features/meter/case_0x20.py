"""Recognises a client that randomises the letter case of all its queries (DNS 0x20).

Such a client mixes case in the registered domain too, and under many domains. A tunnel that uses
capitals does neither.
"""

import numpy as np

from dnsguard.features.meter.key_table import KeyRows
from dnsguard.jit import inline, kernel
from dnsguard.jit.primitives import to_i64

_ENOUGH_LETTERS = 5  # With fewer letters, random case is too often all lower case.
_RECOGNISED_SCORE, _TOP_SCORE, _PENALTY = 16, 64, 4
_ENOUGH_DOMAINS = 4


@inline
def observe_case(client: np.void, name: np.void) -> None:
    """Raise a client's 0x20 score if a name's domain has mixed case; lower it for no capitals."""
    if 0 < name["key_capitals"] < name["key_letters"]:
        client["case_score"] = min(client["case_score"] + 1, _TOP_SCORE)
        client["case_domains"] |= 1 << (name["key_hash"] >> 8 & 31)
    elif client["case_score"] and not name["capitals"] and name["letters"] >= _ENOUGH_LETTERS:
        client["case_score"] = max(to_i64(client["case_score"]) - _PENALTY, 0)
        if not client["case_score"]:
            client["case_domains"] = 0


@inline
def randomises_case(client: np.void) -> bool:
    """Return whether a client has sent mixed case often enough and under enough domains."""
    if client["case_score"] < _RECOGNISED_SCORE:
        return False
    domains = client["case_domains"]
    for _ in range(_ENOUGH_DOMAINS - 1):
        domains &= domains - 1
    return bool(domains)


def count_randomisers(keys: np.ndarray) -> int:
    """Return how many rows of the key table are clients that randomise case."""
    return _count_randomisers(keys) if keys["case_score"].any() else 0


@kernel
def _count_randomisers(keys: KeyRows) -> int:
    count = 0
    for slot in range(len(keys)):
        count += randomises_case(keys[slot])
    return count
