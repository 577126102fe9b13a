"""Names as a person types them, or copies them from dnsguard's own output."""

import re

from dnsguard.records import MAX_LABEL, MAX_NAME, wire_name

_NAME = re.compile(r"(?:[^\\\s]|\\[01]\d\d|\\2[0-4]\d|\\25[0-5])+")
_NO_NAME = re.compile(
    r"://|^[\d.]+[/:]\d+$|^\[?[\da-fA-F]*:[\da-fA-F:./\]]*$"
)  # A URL, or addresses.


def name_from_text(text: str) -> bytes:
    """In lower case. `\\DDD` is a byte, and another script stands for its `xn--` form."""
    if (text := text.strip().removeprefix("*.")) == ".":
        return b""
    labels = [
        re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1])]), _ascii(label))
        for label in text.strip(".").split(".")
        if _NAME.fullmatch(text) and not _NO_NAME.search(text)
    ]
    if not labels or not all(0 < len(label) <= MAX_LABEL for label in labels):
        raise ValueError(f"{text!r} is no domain name and no single address")
    if len(name := wire_name(labels).lower()) > MAX_NAME:
        raise ValueError(f"{text!r} is too long for a domain name")
    return name


def _ascii(label: str) -> bytes:
    return label.encode("ascii" if label.isascii() else "idna")
