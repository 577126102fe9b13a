"""Windows: the features of one key's queries, added up over a span of time."""

from dataclasses import dataclass
from typing import Annotated, Literal, get_args

import numpy as np

from dnsguard.core.keys import CLIENT, client_key, domain_key
from dnsguard.core.rows import rows_at, text_slices
from dnsguard.core.times import SECOND, WINDOW_SECONDS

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
        ("client_hi", "i8"),  # The client charged most.
        ("client_lo", "i8"),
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
        return text_slices(self.text, self.rows["start"], self.rows["name_length"])

    def clients(self) -> list[bytes]:
        words = np.column_stack([self.rows["client_hi"], self.rows["client_lo"]])
        return list(words.view("V16")[:, 0].tolist())

    def keys(self) -> list[bytes]:
        """Each key: a byte for its kind, then a domain's lower-cased name or a client's address."""
        rows = self.rows
        starts = rows["start"] + rows["name_length"] - rows["key_length"]
        keys = [domain_key(name) for name in text_slices(self.text, starts, rows["key_length"])]
        clients = np.flatnonzero(rows["kind"] == CLIENT)
        for index, address in zip(clients, self[clients].clients(), strict=True):
            keys[index] = client_key(address)
        return keys

    def seconds(self) -> np.ndarray:
        """When each row's 20-second window began."""
        return self.rows["time"] // (WINDOW_SECONDS * SECOND) * WINDOW_SECONDS
