"""The ICANN part of the Public Suffix List, as a table of hashed names.

The private part is left out, since anyone can get a suffix listed there.
"""

import functools
from pathlib import Path
from typing import Annotated

import numpy as np
from publicsuffixlist import PSLFILE

from dnsguard.records import wire_name

# What a name in the table is. A name with no flag only lies on the way to a longer one.
IS_SUFFIX, HAS_WILDCARD, IS_EXCEPTION, IS_IPV4_REVERSE, IS_IPV6_REVERSE = 1, 2, 4, 8, 16

SUFFIX = np.dtype([("hash", "i8"), ("flags", "i8")])
Suffixes = Annotated[np.ndarray, SUFFIX]


def _ascii_label(label: str) -> bytes:
    return label.encode() if label.isascii() else b"xn--" + label.encode("punycode")


@functools.cache
def suffix_rules() -> dict[bytes, int]:
    """Each listed name and each of its parents, with its flags."""
    icann = Path(PSLFILE).read_text("utf-8").partition("===END ICANN DOMAINS===")[0]
    rules = {b"\x07in-addr\x04arpa": IS_IPV4_REVERSE, b"\x03ip6\x04arpa": IS_IPV6_REVERSE}
    for rule in icann.splitlines():
        if not rule or rule.startswith("//"):
            continue
        flag = {"!": IS_EXCEPTION, "*": HAS_WILDCARD}.get(rule[0], IS_SUFFIX)
        name = wire_name([_ascii_label(label) for label in rule.strip("!*. ").split(".")])
        rules[name] = rules.get(name, 0) | flag
        while (name := name[1 + name[0] :]) and name not in rules:
            rules[name] = 0
    return rules
