"""Derive random draws and ids from the secret, so that a restart or a replay repeats them."""

import hashlib
import uuid

from dnsguard.core.times import DAY_SECONDS
from dnsguard.model.model import Model


def secret_from_seed(seed: int) -> bytes:
    return hashlib.sha256(b"dnsguard seed %d" % seed).digest()


class Draws:
    def __init__(self, secret: bytes) -> None:
        self._hashes = {
            purpose: hashlib.blake2b(key=secret, person=purpose, digest_size=16)
            for purpose in (b"draw", b"event", b"incident")
        }

    def _digest(self, purpose: bytes, subject: bytes) -> bytes:
        digest = self._hashes[purpose].copy()
        digest.update(subject)
        return digest.digest()

    def draw(self, key: bytes, period: tuple[int, int]) -> float:
        """Return a key's secret number, uniform on [0, 1), for a period's start and length."""
        return (int.from_bytes(self._digest(b"draw", b"%d %d %s" % (*period, key))) >> 75) / 2**53

    def event_id(self, subject: str) -> str:
        return str(uuid.UUID(bytes=self._digest(b"event", subject.encode()), version=4))

    def incident_id(self, key: bytes, time: int) -> str:
        return self._digest(b"incident", b"%d %s" % (time, key))[:8].hex()


def period_of(model: Model, window_seconds: int, seconds: int) -> tuple[int, int]:
    """Return the start and length of the period that shares one draw: a UTC day or one window."""
    length = DAY_SECONDS if model.draw == "day" else window_seconds
    return seconds - seconds % length, length
