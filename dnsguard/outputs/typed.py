"""Names and keys from text that a person typed, or copied from dnsguard's own output."""

import ipaddress
import re

import numpy as np

from dnsguard.features.hashing import HashKey
from dnsguard.features.names import NameReader
from dnsguard.records import (
    MAX_LABEL,
    MAX_NAME,
    QUERY,
    Batch,
    address_from_words,
    address_words,
    client_key,
    domain_key,
    wire_name,
)

_NAME = re.compile(r"(?:[^\\\s/:*]|\\[01]\d\d|\\2[0-4]\d|\\25[0-5])+")


def name_from_text(text: str) -> bytes:
    """In lower case. `\\DDD` is a byte, and another script stands for its `xn--` form."""
    if (text := text.strip().removeprefix("*.")) == ".":
        return b""
    labels = [
        re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1])]), _ascii(label))
        for label in text.strip(".").split(".")
        if _NAME.fullmatch(text)
    ]
    if not labels or not all(0 < len(label) <= MAX_LABEL for label in labels):
        raise ValueError(f"{text!r} is no domain name and no single address")
    if len(name := wire_name(labels).lower()) > MAX_NAME:
        raise ValueError(f"{text!r} is too long for a domain name")
    return name


def _ascii(label: str) -> bytes:
    return label.encode("ascii" if label.isascii() else "idna")


def registered_domain(name: bytes) -> bytes:
    rows = np.zeros(1, QUERY)
    rows["name_length"] = len(name)
    batch = Batch(rows, np.frombuffer(name + bytes(8), np.uint8))
    facts = NameReader(HashKey.from_secret(b"")).describe(batch).rows
    return name[len(name) - int(facts["key_length"][0]) :]


def key_from_text(text: str) -> bytes:
    try:
        ipaddress.ip_address(text := text.strip())
    except ValueError:
        return domain_key(registered_domain(name_from_text(text)))
    return client_key(address_from_words(*address_words(text)))
