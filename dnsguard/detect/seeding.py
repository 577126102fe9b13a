"""A secret for a replay with no state, taken from the start of its input so that a run repeats.

The attacker writes some of that input. What the attacker cannot foresee are the other hosts'
queries and the sensor's timestamps, so the sample must be one that a flood cannot keep those out
of, and the hash one that no chosen query can reset.
"""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from dnsguard.core.batch import QUERY, Batch
from dnsguard.core.times import SECOND

# The sample ends once it has both this many rows and this much time.
MIN_ROWS, MIN_SECONDS = 2**16, 60
MAX_ROWS = 2**20  # They wait in memory until the secret is known.
_HASHED = ["time", "client_hi", "client_lo", "port", "id", "type", "name_length"]
_UNPADDED = np.dtype([(field, QUERY[field]) for field in _HASHED])
_SEED_BYTES = 6  # Few enough digits to stay exact in a spreadsheet or in JSON.


def secret_from_input(batches: Iterable[Batch]) -> tuple[bytes, Iterator[Batch]]:
    """Return the secret, and the batches from their start. How they are cut does not matter."""
    rest, held = iter(batches), deque[Batch]()
    fields, text = hashlib.sha256(), hashlib.sha256()
    count = 0
    for batch in rest:
        held.append(batch)
        numbers, times = count + np.arange(len(batch)), batch.rows["time"]
        is_late = times >= held[0].rows["time"][0] + MIN_SECONDS * SECOND
        past = np.flatnonzero((is_late & (numbers >= MIN_ROWS)) | (numbers >= MAX_ROWS))
        sample = Batch.join([batch[: past[0]] if len(past) else batch])
        fields.update(sample.rows[_HASHED].astype(_UNPADDED).tobytes())
        text.update(sample.text.data)
        count += len(batch)
        if len(past):
            break

    def all_batches() -> Iterator[Batch]:
        while held:
            yield held.popleft()
        yield from rest

    return hashlib.sha256(fields.digest() + text.digest()).digest(), all_batches()


def seed_from_secret(secret: bytes) -> int:
    """It is printed, so it must not give away the secret, which also keys the pseudonyms."""
    digest = hashlib.blake2b(key=secret, person=b"seed", digest_size=_SEED_BYTES).digest()
    return int.from_bytes(digest)
