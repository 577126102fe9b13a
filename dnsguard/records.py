"""The batch, the window and the incident: what the stages hand to one another.

A name is always in wire form without the root's zero byte: each label follows its length. An
address is 16 bytes, with IPv4 mapped into IPv6, held as two little-endian words.
"""

import ipaddress
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

import numpy as np

from dnsguard.kernels import Bytes, helper, kernel
from dnsguard.kernels.primitives import BLOCK, append_bytes, wide

SECOND = 10**9  # Times are nanoseconds since the epoch, unless their name says otherwise.
NEVER = 2**63 - 1
WINDOW_SECONDS, HOUR_SECONDS, DAY_SECONDS = 20, 3600, 86400
MAX_NAME, MAX_LABEL = 254, 63
IPV4_MAPPED = 0xFFFF0000  # The second word of an address, below its IPv4 part.

# What a row of a batch holds: a question; bytes for a DNS port that gave none; a resolver's copy
# of a client's question; or a response, which is never charged, and whose client is who asked.
QUESTION, UNREAD, GARBAGE, FORWARDED, ANSWER = range(5)

# A row's flags.
HAS_ID, HAS_RCODE = 1, 2  # The field of that name is known.
TO_RESOLVER = 4  # The server is known to be one of the site's resolvers.
CLAIMS_RESPONSE = 8  # The bytes went from one DNS port to another, with the response bit set.
SEQUENCED = 16  # TCP sequence numbers show that the row is not a mirrored copy.
LATE = 32  # The row is part of a backlog, and is judged at its own time instead of the current one.

QUERY = np.dtype(
    [
        ("time", "i8"),
        ("client_head", "i8"),
        ("client_tail", "i8"),
        ("server_head", "i8"),
        ("server_tail", "i8"),
        ("start", "i8"),  # In the batch's text: the name, the envelope, then the cookie.
        ("envelope_length", "i4"),  # The rest of the message; 0 if it is the plainest possible.
        ("unread_bytes", "i4"),  # Sent, but not captured or not understood.
        ("port", "u2"),
        ("type", "u2"),
        ("id", "u2"),
        ("rcode", "u2"),
        ("answer_bytes", "u2"),  # The response's size; from Zeek and EVE, that of its data as text.
        ("name_length", "u1"),
        ("cookie_bytes", "u1"),
        ("unknown_bytes", "u1"),  # Of the question: the log shows that they were there, no more.
        ("content", "u1"),
        ("flags", "u1"),
        ("sensor", "u1"),  # Which one of a fleet saw it; 0 without a fleet.
    ],
    align=True,
)
Queries = Annotated[np.ndarray, QUERY]

KeyKind = Literal["domain", "client"]
KEY_KINDS: tuple[KeyKind, ...] = get_args(KeyKind)
DOMAIN, CLIENT = range(2)

# `burst` is a peak; the others add up.
Feature = Literal["queries", "length", "entropy", "special", "bytes", "burst"]
FEATURES: tuple[Feature, ...] = get_args(Feature)
QUERIES, LENGTH, ENTROPY, SPECIAL, BYTES, BURST = range(len(FEATURES))

METER_VERSION = 1  # Raise it with any change to what a query is charged: that voids baselines.

WINDOW = np.dtype(
    [
        ("features", "f8", len(FEATURES)),
        ("time", "i8"),  # Of its latest query.
        ("key_hash", "i8"),
        ("client_head", "i8"),  # The client charged most.
        ("client_tail", "i8"),
        ("client_tags", "i4", 4),  # The four charged most, by hash, with that one first.
        ("client_bytes", "f4", 4),
        ("start", "i4"),  # In the text: the costliest name, which ends with a domain's key.
        ("slot", "i4"),  # In the key table.
        ("baseline_row", "i4"),  # In the model's baselines; -1 if the key has none.
        ("name_length", "u1"),
        ("key_length", "u1"),
        ("kind", "u1"),
        ("is_late", "u1"),  # Whether its queries came as a backlog.
    ],
    align=True,
)
WindowRows = Annotated[np.ndarray, WINDOW]
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

Checkpoint = dict[str, np.ndarray]
# One that holds only changes has these slots' rows, and the id of the whole one that it follows.
CHANGED_SLOTS, CHECKPOINT_ID = "changed_slots", "checkpoint_id"


def is_by_slot(name: str) -> bool:
    """Whether this array of a checkpoint has a row for each slot of the key table."""
    return name in ("keys", "spellers") or name.startswith("totals-")


@helper
def text_size(row: np.void) -> int:
    return wide(row["name_length"]) + wide(row["envelope_length"]) + wide(row["cookie_bytes"])


@kernel
def _add_text_sizes(rows: Queries) -> int:
    total = 0
    for index in range(len(rows)):
        total += text_size(rows[index])
    return total


@kernel
def _pack_text(rows: Queries, text: Bytes, packed: Bytes) -> int:
    at = 0
    for index in range(len(rows)):
        row = rows[index]
        size = text_size(row)
        append_bytes(text, row["start"], size, packed, at)
        row["start"] = at
        at += size
    return at


@dataclass(frozen=True)
class Batch:
    """Queries, as rows that point into one text."""

    rows: np.ndarray
    text: np.ndarray
    until: int = 0  # A live source's promise that nothing earlier is still to come.
    positions: Checkpoint | None = None  # Where live sources resume, if stopped just after this.
    replayed_from: int = 0  # For a fleet's files or its first backlog: time may go back to this.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | np.ndarray) -> "Batch":
        """Some rows, by slice, mask or index, that share this batch's text."""
        return Batch(np.ascontiguousarray(rows_at(self.rows, which)), self.text)

    @staticmethod
    def join(batches: Sequence["Batch"]) -> "Batch":
        """The batches end to end, with only the text that their rows use."""
        rows = np.empty(sum(map(len, batches)), QUERY)
        text = np.empty(sum(batch.text_bytes() for batch in batches) + BLOCK, np.uint8)
        row = at = 0
        for batch in batches:
            part = rows[row : row + len(batch)]
            part.view(np.uint8)[:] = batch.rows.view(np.uint8)
            used = _pack_text(part, batch.text, text[at:])
            part["start"] += at
            row, at = row + len(batch), at + used
        return Batch(rows, text[:at])

    def text_bytes(self) -> int:
        """How much text the rows use."""
        return _add_text_sizes(self.rows)

    def pieces(self, size: int) -> Iterator["Batch"]:
        return (self[start : start + size] for start in range(0, len(self), size))

    def by_time(self) -> "Batch":
        return self[np.argsort(self.rows["time"], kind="stable")]

    def names(self) -> list[bytes]:
        return _slices(self.text, self.rows["start"], self.rows["name_length"])

    def is_late(self) -> np.ndarray:
        return self.rows["flags"] & LATE != 0

    def answered(self) -> np.ndarray:
        """Which rows tell of a response: its own, or a query's that was logged with it."""
        return self.rows["flags"] & HAS_RCODE != 0


@dataclass(frozen=True)
class Windows:
    """Windows, or looks at windows that are still growing, as rows that point into one text."""

    rows: np.ndarray
    text: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | np.ndarray) -> "Windows":
        return Windows(rows_at(self.rows, which), self.text)

    def names(self) -> list[bytes]:
        return _slices(self.text, self.rows["start"], self.rows["name_length"])

    def clients(self) -> list[bytes]:
        words = np.column_stack([self.rows["client_head"], self.rows["client_tail"]])
        return list(words.view("V16")[:, 0].tolist())

    def keys(self) -> list[bytes]:
        """Each key: a byte for its kind, then a domain's lower-cased name or a client's address."""
        rows = self.rows
        starts = rows["start"] + rows["name_length"] - rows["key_length"]
        keys = [domain_key(name) for name in _slices(self.text, starts, rows["key_length"])]
        clients = np.flatnonzero(rows["kind"] == CLIENT)
        for index, address in zip(clients, self[clients].clients(), strict=True):
            keys[index] = client_key(address)
        return keys

    def seconds(self) -> np.ndarray:
        """When each row's 20-second window began."""
        return self.rows["time"] // (WINDOW_SECONDS * SECOND) * WINDOW_SECONDS


@dataclass(frozen=True)
class Health:
    """What weakened the leak bound over some span of time."""

    lost_packets: int = 0
    largest_evicted_bytes: float = 0.0
    case_randomisers: int = 0
    queries: int = 0  # Only the daemon counts these two.
    unparsed: int = 0


def rows_at(rows: np.ndarray, which: slice | np.ndarray) -> np.ndarray:
    """`rows[which]`. numpy copies opaque rows several times faster than rows with fields."""
    if isinstance(which, slice):
        return rows[which]
    opaque = rows.view(f"V{rows.itemsize}")
    picked = opaque.compress(which, 0) if which.dtype == bool else opaque.take(which, 0)
    return picked.view(rows.dtype)


def joined_rows(parts: Sequence[np.ndarray]) -> np.ndarray:
    """`np.concatenate`, by way of opaque rows too."""
    return np.concatenate([part.view(f"V{part.itemsize}") for part in parts]).view(parts[0].dtype)


def _slices(text: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> list[bytes]:
    view = text.data
    pairs = zip(starts.tolist(), lengths.tolist(), strict=True)
    return [bytes(view[start : start + length]) for start, length in pairs]


def domain_key(name: bytes) -> bytes:
    return b"\0" + name.lower()  # No length byte is a letter.


def client_key(address: bytes) -> bytes:
    return b"\1" + address


def pack_keys(keys: Sequence[bytes]) -> bytes:
    """Keys as a file holds them: a count, each length, then each key."""
    return struct.pack("<I", len(keys)) + bytes(map(len, keys)) + b"".join(keys)


def unpack_keys(packed: bytes) -> list[bytes]:
    (count,) = struct.unpack_from("<I", packed)
    ends = itertools.accumulate(packed[4 : 4 + count], initial=4 + count)
    return [packed[start:end] for start, end in itertools.pairwise(ends)]


def address_from_words(head: int, tail: int) -> bytes:
    return struct.pack("<qq", head, tail)


def address_words(text: str) -> tuple[int, int]:
    address = ipaddress.ip_address(text)
    return struct.unpack("<qq", (bytes(10) + b"\xff\xff" + address.packed)[-16:])


def address_text(address: bytes) -> str:
    parsed = ipaddress.IPv6Address(address)
    return str(parsed.ipv4_mapped or parsed)


def wire_name(labels: Sequence[bytes]) -> bytes:
    return b"".join(bytes([len(label)]) + label for label in labels)


def labels_of(name: bytes) -> list[bytes]:
    labels, at = [], 0
    while at < len(name):
        labels.append(name[at + 1 : at + 1 + name[at]])
        at += 1 + name[at]
    return labels
