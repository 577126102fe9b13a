"""Windows: the features of one key's queries, added up over a span of time."""

from dataclasses import dataclass
from typing import Annotated, Literal, get_args

import numpy as np

from dnsguard.core.keys import CLIENT, client_key, domain_key
from dnsguard.core.rows import rows_at, text_slices
from dnsguard.core.times import SECOND, WINDOW_SECONDS

# The features before `burst` are sums over a window's queries. The rest are maximums.
Feature = Literal["queries", "length", "entropy", "special", "bytes", "burst", "new_bytes"]
FEATURES: tuple[Feature, ...] = get_args(Feature)
QUERIES, LENGTH, ENTROPY, SPECIAL, BYTES, BURST, NEW_BYTES = range(len(FEATURES))
SUMS, PEAKS = slice(BURST), slice(BURST, None)
# One domain adds at most this much to a client's `new_bytes`, so that passing it takes several.
CLIENT_NEW_BYTES_A_DOMAIN = 250.0

# Raise this version with any change to what a query is charged, as that invalidates baselines.
METER_VERSION = 1

WINDOW = np.dtype(
    [
        ("features", "f8", len(FEATURES)),
        ("time", "i8"),  # The time of the window's latest query.
        ("key_hash", "i8"),
        ("client_hi", "i8"),  # The address of the client charged most.
        ("client_lo", "i8"),
        ("client_tags", "i4", 4),  # Hashes of the four clients charged most, the top client first.
        ("client_bytes", "f4", 4),
        ("start", "i4"),  # The text offset of the costliest name, which ends with a domain's key.
        ("slot", "i4"),  # The key's slot in the key table.
        (
            "baseline_row",
            "i4",
        ),  # The key's row in the model's baselines. If it has none, -1 - tier.
        ("name_length", "u1"),
        ("key_length", "u1"),
        ("kind", "u1"),
        ("is_late", "u1"),  # Whether the window's queries came as a backlog.
        ("tier", "u1"),
    ],
    align=True,
)
WindowRows = Annotated[np.ndarray, WINDOW]


def with_all_features(features: np.ndarray) -> np.ndarray:
    """Return stored features, whose last axis lacks `new_bytes` if version 0.2 wrote them.

    The burst stands in for it, as both measure new names.
    """
    if features.shape[-1] != NEW_BYTES:
        return features
    return np.concatenate([features, features[..., BURST:]], axis=-1)


@dataclass(frozen=True)
class Windows:
    """Closed windows, or snapshots of growing ones, as rows that point into one text."""

    rows: np.ndarray
    text: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: slice | np.ndarray) -> "Windows":
        return Windows(rows_at(self.rows, which), self.text)

    def names(self) -> list[bytes]:
        """Return the costliest name of each window."""
        return text_slices(self.text, self.rows["start"], self.rows["name_length"])

    def clients(self) -> list[bytes]:
        """Return the address of the client charged most in each window."""
        words = np.column_stack([self.rows["client_hi"], self.rows["client_lo"]])
        return list(words.view("V16")[:, 0].tolist())

    def keys(self) -> list[bytes]:
        """Return each window's key: a byte for its kind, then a lower-cased name or an address."""
        rows = self.rows
        starts = rows["start"] + rows["name_length"] - rows["key_length"]
        keys = [domain_key(name) for name in text_slices(self.text, starts, rows["key_length"])]
        clients = np.flatnonzero(rows["kind"] == CLIENT)
        for index, address in zip(clients, self[clients].clients(), strict=True):
            keys[index] = client_key(address)
        return keys

    def seconds(self) -> np.ndarray:
        """Return the start of each row's 20-second window, in epoch seconds."""
        return self.rows["time"] // (WINDOW_SECONDS * SECOND) * WINDOW_SECONDS
