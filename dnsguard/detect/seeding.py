"""Derive the secret of a stateless replay from the start of its input, so that runs repeat.

The attacker writes some of that input, but cannot foresee the other hosts' queries or the sensor's
timestamps. So a flood must not be able to push those out of the sample, and no chosen query may be
able to reset the hash.
"""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from dnsguard.core.batch import QUERY, Batch
from dnsguard.core.times import SECOND

# The sample ends once it has both this many rows and this much time.
MIN_ROWS, MIN_SECONDS = 2**16, 60
MAX_ROWS = 2**20  # The sample is capped, because its rows wait in memory for the secret.
_HASHED = ["time", "client_hi", "client_lo", "port", "id", "type", "name_length"]
_UNPADDED = np.dtype([(field, QUERY[field]) for field in _HASHED])
_SEED_BYTES = 6  # Few enough digits to stay exact in a spreadsheet or in JSON.


def secret_from_input(batches: Iterable[Batch]) -> tuple[bytes, Iterator[Batch]]:
    """Return the secret, and an iterator over all the batches from the first one.

    The secret does not depend on how the input is cut into batches.
    """
    rest, buffered = iter(batches), deque[Batch]()
    fields, text = hashlib.sha256(), hashlib.sha256()
    count = 0
    for batch in rest:
        buffered.append(batch)
        numbers, times = count + np.arange(len(batch)), batch.rows["time"]
        is_past_min_time = times >= buffered[0].rows["time"][0] + MIN_SECONDS * SECOND
        past = np.flatnonzero((is_past_min_time & (numbers >= MIN_ROWS)) | (numbers >= MAX_ROWS))
        sample = Batch.join([batch[: past[0]] if len(past) else batch])
        fields.update(sample.rows[_HASHED].astype(_UNPADDED).tobytes())
        text.update(sample.text.data)
        count += len(batch)
        if len(past):
            break

    def all_batches() -> Iterator[Batch]:
        while buffered:
            yield buffered.popleft()
        yield from rest

    return hashlib.sha256(fields.digest() + text.digest()).digest(), all_batches()


def seed_from_secret(secret: bytes) -> int:
    """Return a seed that is safe to print: a one-way hash of the secret.

    The secret itself must stay hidden, because it also keys the pseudonyms.
    """
    digest = hashlib.blake2b(key=secret, person=b"seed", digest_size=_SEED_BYTES).digest()
    return int.from_bytes(digest)
