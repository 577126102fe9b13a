"""The rules in the ICANN part of the Public Suffix List, and what they say of a name."""

import functools
import re
from pathlib import Path

from dnsguard.core.names import labels_of

_REVERSE_ZONES = b"in-addr.arpa", b"ip6.arpa"
# Nobody can register a domain under these, but a resolver may pass their names on to the root.
PRIVATE_SUFFIXES = ("local", "localdomain", "lan", "home", "corp", "internal", "home.arpa")


def _in_ascii(rule: str) -> str:
    """Return a rule with its non-ASCII labels in Punycode."""
    labels = re.split("([.!])", rule)
    return "".join(x if x.isascii() else "xn--" + x.encode("punycode").decode() for x in labels)


@functools.cache
def icann_rules() -> bytes:
    """Return the ICANN rules in ASCII, each preceded by a newline."""
    from publicsuffixlist import PSLFILE

    icann = Path(PSLFILE).read_text("utf-8").partition("===END ICANN DOMAINS===")[0]
    rules = re.findall(r"\n([^/\s]\S*)", icann)
    return "\n".join(["", *(x if x.isascii() else _in_ascii(x) for x in rules)]).encode()


def is_public_suffix(name: bytes) -> bool:
    """Return whether anyone can register a domain directly below a lower-cased name.

    A bare host name is not a public suffix, and neither is a reverse zone.
    """
    labels, rules = labels_of(name), icann_rules() + b"\n"
    if any(b"." in label or b"\n" in label for label in labels):
        return False
    own, parent = b".".join(labels), b".".join(labels[1:])
    is_listed, has_wildcard, is_under_wildcard, is_exception = (
        b"\n%s\n" % rule in rules for rule in (own, b"*." + own, b"*." + parent, b"!" + own)
    )
    is_public = not name or is_listed or has_wildcard or (is_under_wildcard and not is_exception)
    return is_public and own not in _REVERSE_ZONES


def has_many_owners(name: bytes) -> bool:
    """Return whether a lower-cased name is a public suffix, above one, or a reverse root."""
    text = b".".join(labels_of(name))
    if text.decode("latin-1") in PRIVATE_SUFFIXES:
        return False
    is_above_a_rule = b".%s\n" % text in icann_rules() + b"\n"
    return is_public_suffix(name) or is_above_a_rule or text in _REVERSE_ZONES
