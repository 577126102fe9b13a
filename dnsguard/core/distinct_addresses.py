"""Finds the distinct client or server addresses of a batch."""

import secrets
from typing import Literal

import numpy as np

from dnsguard.core.batch import Batch, Queries
from dnsguard.jit import Ints, kernel
from dnsguard.jit.hashing import HashKey, hash_client

_KEY = HashKey.from_secret(secrets.token_bytes())


@kernel
def _number_addresses(
    rows: Queries, is_server: int, key: HashKey, table: Ints, words: Ints, out: Ints
) -> int:
    """Number the distinct addresses, and return how many there are.

    The addresses go to `words`, and each row's address number goes to `out`. `table` is an
    open-addressing hash table that holds each number plus 1.
    """
    count = 0
    for index in range(len(rows)):
        row = rows[index]
        hi = row["server_hi"] if is_server else row["client_hi"]
        lo = row["server_lo"] if is_server else row["client_lo"]
        place = hash_client(key, hi, lo) & len(table) - 1
        while table[place] and (
            words[2 * table[place] - 2] != hi or words[2 * table[place] - 1] != lo
        ):
            place = place + 1 & len(table) - 1
        if not table[place]:
            words[2 * count], words[2 * count + 1] = hi, lo
            count = table[place] = count + 1
        out[index] = table[place] - 1
    return count


def distinct_addresses(
    batch: Batch, end: Literal["client", "server"]
) -> tuple[list[bytes], np.ndarray]:
    """Return the distinct addresses in order of appearance, and each row's index among them."""
    table = np.zeros(2 << len(batch).bit_length(), np.int64)
    words, places = np.empty(2 * len(batch), np.int64), np.empty(len(batch), np.int64)
    count = _number_addresses(batch.rows, end == "server", _KEY, table, words, places)
    return words[: 2 * count].view("V16").tolist(), places
