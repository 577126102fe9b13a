"""Converts domain names between wire format and text.

The attacker writes the names, so the text is plain ASCII. As in a zone file, a byte that could be
misinterpreted is written `\\DDD`, in decimal: spaces, control and high bytes, quotes, any of
`<>&;()`, a backslash, a dot inside a label, and a first character that would start a
formula in a spreadsheet.
"""

import re
from collections.abc import Sequence

import numpy as np

_NAME = re.compile(r"(?:[^\\\s]|\\[01]\d\d|\\2[0-4]\d|\\25[0-5])+")
# This matches text that is not a name: a URL, a network, an address and port, or an IPv6 address.
_URL_OR_ADDRESS = re.compile(r"://|^[\d.]+[/:]\d+$|^\[?[\da-fA-F]*:[\da-fA-F:./\]]*$")


ESCAPED_ALWAYS, _ESCAPED_IF_FIRST = 2, 1
ESCAPING = np.zeros(256, np.int64)  # For each byte, when it is escaped.
ESCAPING[[*range(33), *range(127, 256), *b".\\\"'`<>&;()"]] = ESCAPED_ALWAYS
ESCAPING[[*b"=+-@$"]] = _ESCAPED_IF_FIRST
_BYTE_TEXT = [f"\\{c:03}" if ESCAPING[c] == ESCAPED_ALWAYS else chr(c) for c in range(256)]


def name_text(name: bytes) -> str:
    text = ".".join(label.decode("latin-1").translate(_BYTE_TEXT) for label in labels_of(name))
    return f"\\{name[1]:03}{text[1:]}" if name and ESCAPING[name[1]] == _ESCAPED_IF_FIRST else text


def name_from_text(text: str) -> bytes:
    """Return a name in lower-cased wire format, or raise ValueError if the text is no name.

    `\\DDD` stands for a byte, and a non-ASCII label is converted to its `xn--` form.
    """
    if (text := text.strip().removeprefix("*.")) == ".":
        return b""
    labels = [
        re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1])]), _ascii(label))
        for label in text.strip(".").split(".")
        if _NAME.fullmatch(text) and not _URL_OR_ADDRESS.search(text)
    ]
    if not labels or not all(0 < len(label) <= MAX_LABEL for label in labels):
        raise ValueError(f"{text!r} is no domain name and no single address")
    if len(name := wire_name(labels).lower()) > MAX_NAME:
        raise ValueError(f"{text!r} is too long for a domain name")
    return name


def _ascii(label: str) -> bytes:
    return label.encode("ascii" if label.isascii() else "idna")


MAX_NAME, MAX_LABEL = 254, 63


def wire_name(labels: Sequence[bytes]) -> bytes:
    return b"".join(bytes([len(label)]) + label for label in labels)


def labels_of(name: bytes) -> list[bytes]:
    labels, at = [], 0
    while at < len(name):
        labels.append(name[at + 1 : at + 1 + name[at]])
        at += 1 + name[at]
    return labels
