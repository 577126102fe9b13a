"""Collects closed windows into chunks of history, with hourly limits that bound a flood's size."""

from collections.abc import Callable

import numpy as np

from dnsguard.core.keys import client_key
from dnsguard.core.times import HOUR_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.core.windows import BYTES, Windows
from dnsguard.store.history import STORED_WINDOW, Chunk, Span, covering_span, span_of

# Once an hour passes half of either limit, small windows of keys with no baseline are dropped. At
# the full limit, their large windows are dropped too. Keys with baselines are recorded until the
# hour has twice the limit on windows.
MAX_KEYS_AN_HOUR, MAX_WINDOWS_AN_HOUR = 2**18, 2**21
_SMALL_BYTES = 100
_CHUNK_ROWS = 2**17
_OPEN_HOURS = 8  # Several hours stay open, because late traffic is mixed with current traffic.
_NO_HASHES = np.empty(0, np.int64)


def _stored_seconds(windows: Windows) -> np.ndarray:
    """Return the time in seconds under which to store each window.

    A late window never gets a multiple of 20, so it is not mistaken for a duplicate of the window
    that closed on time.
    """
    own = windows.rows["time"] // SECOND
    return np.where(windows.rows["is_late"], own + (own % WINDOW_SECONDS == 0), windows.seconds())


class _Numbering:
    """Gives keys consecutive numbers by their hashes, so that only a new key's bytes are built."""

    def __init__(self) -> None:
        self.keys: list[bytes] = []
        self._numbers: dict[int, int] = {}

    def numbers_for(
        self, hashes: np.ndarray, keys_at: Callable[[np.ndarray], list[bytes]]
    ) -> np.ndarray:
        """Return each hash's number. `keys_at` returns the keys at given positions in `hashes`."""
        distinct, firsts, inverse = np.unique(hashes, True, True)
        known = self._numbers
        numbers = np.array([known.setdefault(h, len(known)) for h in distinct.tolist()], "<i4")
        self.keys += keys_at(firsts[numbers >= len(self.keys)])
        return numbers[inverse]


class _Hour:
    """One hour's unsaved windows, and the counts that the hourly limits apply to."""

    def __init__(self) -> None:
        self._window_count, self._key_hashes = 0, _NO_HASHES  # The hashes are kept sorted.
        self._start_chunk()

    def _start_chunk(self) -> None:
        self._keys, self._clients = _Numbering(), _Numbering()
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []
        self._lost: Span | None = None

    def add(self, windows: Windows) -> int:
        """Buffer the windows that the hourly limits allow, and return how many were kept."""
        windows_share = self._window_count / MAX_WINDOWS_AN_HOUR
        if (share := max(len(self._key_hashes) / MAX_KEYS_AN_HOUR, windows_share)) > 0.5:
            rows = windows.rows
            is_known = rows["baseline_row"] >= 0
            is_large = rows["features"][:, BYTES] > _SMALL_BYTES
            is_kept = np.where(is_known, windows_share < 2, is_large & (share < 1))
            if not is_kept.all():
                self._lost = covering_span(span_of(windows.seconds()[~is_kept]), self._lost)
            windows = windows[is_kept]
        if len(windows):
            self._keep(windows)
        return len(windows)

    def _keep(self, windows: Windows) -> None:
        """Buffer windows in their stored form, and number any new keys and top clients."""
        part, rows = np.empty(len(windows), STORED_WINDOW), windows.rows

        def register_new_keys(new: np.ndarray) -> list[bytes]:
            self._count_keys(rows["key_hash"][new])
            return windows[new].keys()

        part["key"] = self._keys.numbers_for(rows["key_hash"], register_new_keys)
        part["seconds"], part["features"] = _stored_seconds(windows), rows["features"]
        top_clients = self._clients.numbers_for(
            rows["client_tags"][:, 0], lambda new: list(map(client_key, windows[new].clients()))
        )
        self._parts.append((part, top_clients))
        self._window_count += len(part)

    def _count_keys(self, hashes: np.ndarray) -> None:
        """Add key hashes to the hour's set of distinct keys, unless the set is full."""
        if len(hashes) and len(self._key_hashes) < MAX_KEYS_AN_HOUR:
            both = np.sort(np.append(self._key_hashes, hashes), kind="stable")
            self._key_hashes = both[np.append(True, both[1:] != both[:-1])]

    def take_chunk(self) -> Chunk | None:
        """Empty the buffer into a chunk. Return None if no window was kept or lost."""
        keys, clients, parts, lost = self._keys.keys, self._clients.keys, self._parts, self._lost
        self._start_chunk()
        if not parts and not lost:
            return None
        empty_part = np.empty(0, STORED_WINDOW), np.empty(0, "<i4")
        windows, top_clients = map(np.concatenate, zip(empty_part, *parts, strict=True))
        return Chunk(keys, windows, clients, top_clients, lost=lost)


class HistoryRecorder:
    """Buffers closed windows by hour, and passes them to `save` in chunks."""

    def __init__(self, save: Callable[[Chunk], None]) -> None:
        self._save = save
        self._hours: dict[int, _Hour] = {}  # The least recently used hour comes first.
        self._unsaved = self.skipped = 0

    def add(self, windows: Windows) -> None:
        """Buffer windows within each hour's limits, and save a chunk when the buffer is full."""
        numbers = windows.seconds() // HOUR_SECONDS
        for number in np.unique(numbers).tolist():
            if self._unsaved >= _CHUNK_ROWS:
                self.flush()
            hour = self._hours[number] = (
                self._hours.pop(number) if number in self._hours else _Hour()
            )
            kept = hour.add(own := windows[numbers == number])
            self._unsaved += kept
            self.skipped += len(own) - kept
            if len(self._hours) > _OPEN_HOURS:
                self._flush(self._hours.pop(next(iter(self._hours))))

    def _flush(self, hour: _Hour) -> None:
        if chunk := hour.take_chunk():
            self._unsaved -= len(chunk.windows)
            self._save(chunk)

    def flush(self) -> None:
        for number in sorted(self._hours):
            self._flush(self._hours[number])
