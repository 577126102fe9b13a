"""Ways for an attacker to encode bits in a DNS query, each with its decoder.

The name of a `Question` here is only the subdomain part. An attack appends the domain.
"""

import base64
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from dnsguard.core.names import labels_of, wire_name
from dnsguard.evaluate.pcap_writer import Question

_LABEL_LENGTH = 60
_HOST = wire_name([b"www"])
_HIGH_TYPES = 2**15
_WORDS = [
    "".join(parts).encode()
    for parts in itertools.product(
        ("mail", "cdn", "api", "img", "shop", "news", "auth", "data"),
        ("east", "west", "edge", "core", "live", "beta", "prod", "test"),
        ("", "1", "2", "s"),
    )
]
_WORD_NUMBERS = {word: number for number, word in enumerate(_WORDS)}


@dataclass(frozen=True)
class Encoding:
    """A mapping between symbols, which are integers of `bits` bits, and DNS questions."""

    name: str
    bits: int  # Payload bits in each query.
    encode: Callable[[int], Question]
    decode: Callable[[Question], int]
    uses_new_names: bool = True  # Whether the data is in names that have not been sent before.


def split_into_labels(text: bytes) -> list[bytes]:
    return [text[at : at + _LABEL_LENGTH] for at in range(0, len(text), _LABEL_LENGTH)]


def _labels(text: bytes) -> Question:
    """Return a question whose name is `text`, split into labels."""
    return Question(wire_name(split_into_labels(text)))


def _text(question: Question) -> bytes:
    """Return the labels of the question's name, joined without dots."""
    return b"".join(labels_of(question.name))


def _name_encoding(
    name: str, size: int, write: Callable[[bytes], bytes], read: Callable[[bytes], bytes]
) -> Encoding:
    """Return an encoding that carries `size` bytes in the name, converted to text by `write`."""
    return Encoding(
        name,
        8 * size,
        lambda symbol: _labels(write(symbol.to_bytes(size))),
        lambda question: int.from_bytes(read(_text(question))),
    )


def _base32(name: str, size: int) -> Encoding:
    def read(text: bytes) -> bytes:
        return base64.b32decode(text, casefold=True)

    return _name_encoding(name, size, lambda data: base64.b32encode(data).lower(), read)


_BITS_TO_CASE, _CASE_TO_BITS = bytes.maketrans(b"01", b"aA"), bytes.maketrans(b"aA", b"01")

BASE32, SHORT_BASE32 = _base32("base32", 110), _base32("base32, short", 30)
REPEATS = Encoding(
    "16 repeated names",
    4,
    lambda symbol: Question(wire_name([_WORDS[symbol]])),
    lambda question: _WORD_NUMBERS[_text(question)],
    uses_new_names=False,
)
REPEATS_AND_TYPES = Encoding(
    "repeats and types",
    8,
    lambda symbol: Question(wire_name([_WORDS[symbol >> 4]]), 1 + (symbol & 15)),
    lambda question: _WORD_NUMBERS[_text(question)] << 4 | question.type - 1,
    uses_new_names=False,
)
CASE = Encoding(
    "letter case",
    180,
    lambda symbol: _labels(f"{symbol:0180b}".encode().translate(_BITS_TO_CASE)),
    lambda question: int(_text(question).translate(_CASE_TO_BITS), 2),
    uses_new_names=False,
)
EDNS = Encoding(
    "EDNS option",
    256,
    lambda symbol: Question(_HOST, option=symbol.to_bytes(32)),
    lambda question: int.from_bytes(question.option),
    uses_new_names=False,
)
ENCODINGS = (
    BASE32,
    SHORT_BASE32,
    _name_encoding(
        "hex", 90, lambda data: data.hex().encode(), lambda text: bytes.fromhex(text.decode())
    ),
    _name_encoding("raw bytes", 180, bytes, bytes),
    Encoding(
        "word codebook",
        24,
        lambda symbol: Question(wire_name([_WORDS[part] for part in symbol.to_bytes(3)])),
        lambda question: int.from_bytes(map(_WORD_NUMBERS.__getitem__, labels_of(question.name))),
    ),
    REPEATS,
    REPEATS_AND_TYPES,
    Encoding(
        "query type",
        15,
        lambda symbol: Question(_HOST, _HIGH_TYPES + symbol),
        lambda question: question.type - _HIGH_TYPES,
        uses_new_names=False,
    ),
    CASE,
    EDNS,
)
