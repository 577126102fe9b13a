"""Closed windows to chunks of history, within limits that a flood cannot pass."""

from collections.abc import Callable

import numpy as np

from dnsguard.records import BYTES, HOUR_SECONDS, Windows, client_key
from dnsguard.store.history import PAST_WINDOW, Chunk

MOST_KEYS_AN_HOUR, MOST_WINDOWS_AN_HOUR = 2**18, 2**21
_SMALL_BYTES = 100
_CHUNK_ROWS = 2**17


class _Numbering:
    """Numbers keys as they come, by their hashes, so that only a new one is spelled out."""

    def __init__(self) -> None:
        self.keys: list[bytes] = []
        self._numbers: dict[int, int] = {}

    def of(self, hashes: np.ndarray, keys_at: Callable[[np.ndarray], list[bytes]]) -> np.ndarray:
        distinct, firsts, inverse = np.unique(hashes, True, True)
        known = self._numbers
        numbers = np.array([known.setdefault(h, len(known)) for h in distinct.tolist()], "<i4")
        self.keys += keys_at(firsts[numbers >= len(self.keys)])
        return numbers[inverse]


class Recorder:
    def __init__(self, save: Callable[[Chunk], None]) -> None:
        self._save, self.skipped = save, 0
        self._hour, self._hours_windows, self._hours_keys = -1, 0, set[int]()
        self._start()

    def _start(self) -> None:
        self._size = 0
        self._keys, self._clients = _Numbering(), _Numbering()
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, windows: Windows) -> None:
        hours = windows.seconds() // HOUR_SECONDS
        for hour in np.unique(hours):
            if hour != self._hour or self._size >= _CHUNK_ROWS:
                self.flush()
            if hour != self._hour:
                self._hour, self._hours_windows, self._hours_keys = hour, 0, set()
            if len(kept := self._within_limits(windows[hours == hour])):
                self._add_within_hour(kept)

    def _within_limits(self, windows: Windows) -> Windows:
        """A flood must not fill the disk, or the retrain's memory. Small strangers go first."""
        rows, keys = windows.rows, self._hours_keys
        fullness = max(len(keys) / MOST_KEYS_AN_HOUR, self._hours_windows / MOST_WINDOWS_AN_HOUR)
        if fullness > 0.5:
            matters = (rows["baseline_row"] >= 0) | (rows["features"][:, BYTES] > _SMALL_BYTES)
            windows = windows[matters & (fullness < 1)]
            self.skipped += len(rows) - len(windows)
        self._hours_windows += len(windows)
        return windows

    def _add_within_hour(self, windows: Windows) -> None:
        part, rows = np.empty(len(windows), PAST_WINDOW), windows.rows

        def spell(new: np.ndarray) -> list[bytes]:
            self._hours_keys.update(rows["key_hash"][new].tolist())
            return windows[new].keys()

        part["key"] = self._keys.of(rows["key_hash"], spell)
        part["seconds"], part["features"] = windows.seconds(), rows["features"]
        leaders = self._clients.of(
            rows["client_tags"][:, 0], lambda new: list(map(client_key, windows[new].clients()))
        )
        self._parts.append((part, leaders))
        self._size += len(part)

    def flush(self) -> None:
        keys, clients, parts = self._keys.keys, self._clients.keys, self._parts
        self._start()
        if parts:
            windows, leaders = map(np.concatenate, zip(*parts, strict=True))
            self._save(Chunk(keys, windows, clients, leaders))
