"""The ICANN part of the Public Suffix List, as a table of hashed names.

The private part is left out, since anyone can get a suffix listed there.
"""

from typing import Annotated

import numpy as np

from dnsguard.core.suffix_rules import icann_rules
from dnsguard.jit import Bytes, inline, kernel
from dnsguard.jit.hashing import NAME_SEED, HashKey, avalanche, hash_bytes
from dnsguard.jit.primitives import byte

# The flags of a name in the table. HAS_LONGER means that a longer rule ends with the name.
IS_SUFFIX, HAS_WILDCARD, IS_EXCEPTION, IS_IPV4_REVERSE, IS_IPV6_REVERSE, HAS_LONGER = (
    1 << bit for bit in range(6)
)

SUFFIX = np.dtype([("hash", "i8"), ("flags", "i8")])
Suffixes = Annotated[np.ndarray, SUFFIX]

REVERSE_ZONES = {b"in-addr.arpa": IS_IPV4_REVERSE, b"ip6.arpa": IS_IPV6_REVERSE}
_NEWLINE, _DOT, _STAR, _BANG = b"\n.*!"


@inline
def suffix_slot(suffixes: np.ndarray, path: int) -> int:
    """Return the slot that holds the name hashed as `path`, or the empty slot it would take."""
    slot = avalanche(path) & len(suffixes) - 1
    while suffixes[slot]["hash"] != path and suffixes[slot]["hash"] != 0:
        slot = slot + 1 & len(suffixes) - 1
    return slot


@kernel
def _add_rules(rules: Bytes, key: HashKey, plain_flag: int, suffixes: Suffixes) -> int:
    """Add suffix rules, each preceded by a newline, to the table.

    The text is read backwards, because a name is hashed from its last label to its first.
    """
    end, path, slot, flag = len(rules), NAME_SEED, 0, plain_flag
    for at in range(len(rules) - 1, -1, -1):
        value = byte(rules, at)
        if value not in (_NEWLINE, _DOT, _STAR, _BANG):
            continue
        if end > at + 1:
            if path != NAME_SEED:
                suffixes[slot]["flags"] |= HAS_LONGER
            path = hash_bytes(key, path, rules, at + 1, end - at - 1)
            slot = suffix_slot(suffixes, path)
            suffixes[slot]["hash"] = path
        end = at
        if value == _NEWLINE:
            suffixes[slot]["flags"] |= flag
            path, flag = NAME_SEED, plain_flag
        elif value != _DOT:
            flag = HAS_WILDCARD if value == _STAR else IS_EXCEPTION
    return 0


def suffix_table(key: HashKey) -> np.ndarray:
    """Return the hash table of the public suffixes and the reverse zones."""
    rules = icann_rules()
    suffixes = np.zeros(2 ** (2 * (rules.count(b"\n") + rules.count(b"."))).bit_length(), SUFFIX)
    reverse_zones = ((b"\n" + zone, flag) for zone, flag in REVERSE_ZONES.items())
    for text, flag in ((rules, IS_SUFFIX), *reverse_zones):
        _add_rules(np.frombuffer(text, np.uint8), key, flag, suffixes)
    return suffixes
