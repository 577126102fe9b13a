"""Closed windows to chunks of history, within limits that a flood cannot pass."""

from collections.abc import Callable

import numpy as np

from dnsguard.core.keys import client_key
from dnsguard.core.times import HOUR_SECONDS, SECOND, WINDOW_SECONDS
from dnsguard.core.windows import BYTES, Windows
from dnsguard.store.history import STORED_WINDOW, Chunk, Span, covering_span, span_of

# Past half of either limit, an hour takes no small window of a key with no baseline, and past the
# whole of it no large one. Keys with baselines may go on to twice the limit on windows.
MAX_KEYS_AN_HOUR, MAX_WINDOWS_AN_HOUR = 2**18, 2**21
_SMALL_BYTES = 100
_CHUNK_ROWS = 2**17
_OPEN_HOURS = 8  # Late traffic comes in between that of the current hour.
_NO_HASHES = np.empty(0, np.int64)


def _stored_seconds(windows: Windows) -> np.ndarray:
    """A late window never gets a multiple of 20, so it is not taken for a copy of the first."""
    own = windows.rows["time"] // SECOND
    return np.where(windows.rows["is_late"], own + (own % WINDOW_SECONDS == 0), windows.seconds())


class _Numbering:
    """Numbers keys as they come, by their hashes, so that only a new one is spelled out."""

    def __init__(self) -> None:
        self.keys: list[bytes] = []
        self._numbers: dict[int, int] = {}

    def numbers_for(
        self, hashes: np.ndarray, keys_at: Callable[[np.ndarray], list[bytes]]
    ) -> np.ndarray:
        distinct, firsts, inverse = np.unique(hashes, True, True)
        known = self._numbers
        numbers = np.array([known.setdefault(h, len(known)) for h in distinct.tolist()], "<i4")
        self.keys += keys_at(firsts[numbers >= len(self.keys)])
        return numbers[inverse]


class _Hour:
    """How much of its limits one hour has used, and its windows that are not saved yet."""

    def __init__(self) -> None:
        self._window_count, self._key_hashes = 0, _NO_HASHES  # The hashes are in order.
        self._start_chunk()

    def _start_chunk(self) -> None:
        self._keys, self._clients = _Numbering(), _Numbering()
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []
        self._lost: Span | None = None

    def add(self, windows: Windows, known_hashes: np.ndarray) -> int:
        """Return how many are kept."""
        windows_share = self._window_count / MAX_WINDOWS_AN_HOUR
        if (share := max(len(self._key_hashes) / MAX_KEYS_AN_HOUR, windows_share)) > 0.5:
            rows = windows.rows
            is_known = (rows["baseline_row"] >= 0) | np.isin(rows["key_hash"], known_hashes)
            is_large = rows["features"][:, BYTES] > _SMALL_BYTES
            is_kept = np.where(is_known, windows_share < 2, is_large & (share < 1))
            if not is_kept.all():
                self._lost = covering_span(span_of(windows.seconds()[~is_kept]), self._lost)
            windows = windows[is_kept]
        if len(windows):
            self._keep(windows)
        return len(windows)

    def _keep(self, windows: Windows) -> None:
        part, rows = np.empty(len(windows), STORED_WINDOW), windows.rows

        def spell(new: np.ndarray) -> list[bytes]:
            self._count_keys(rows["key_hash"][new])
            return windows[new].keys()

        part["key"] = self._keys.numbers_for(rows["key_hash"], spell)
        part["seconds"], part["features"] = _stored_seconds(windows), rows["features"]
        top_clients = self._clients.numbers_for(
            rows["client_tags"][:, 0], lambda new: list(map(client_key, windows[new].clients()))
        )
        self._parts.append((part, top_clients))
        self._window_count += len(part)

    def _count_keys(self, hashes: np.ndarray) -> None:
        if len(hashes) and len(self._key_hashes) < MAX_KEYS_AN_HOUR:
            both = np.sort(np.append(self._key_hashes, hashes), kind="stable")
            self._key_hashes = both[np.append(True, both[1:] != both[:-1])]

    def take_chunk(self) -> Chunk | None:
        keys, clients, parts, lost = self._keys.keys, self._clients.keys, self._parts, self._lost
        self._start_chunk()
        if not parts and not lost:
            return None
        nothing = np.empty(0, STORED_WINDOW), np.empty(0, "<i4")
        windows, top_clients = map(np.concatenate, zip(nothing, *parts, strict=True))
        return Chunk(keys, windows, clients, top_clients, lost=lost)


class HistoryRecorder:
    def __init__(
        self, save: Callable[[Chunk], None], known_hashes: np.ndarray = _NO_HASHES
    ) -> None:
        """`known_hashes` are of keys that have baselines, though not in the pipeline's model."""
        self._save, self._known_hashes = save, known_hashes
        self._hours: dict[int, _Hour] = {}  # The one that was added to last comes last.
        self._unsaved = self.skipped = 0

    def add(self, windows: Windows) -> None:
        numbers = windows.seconds() // HOUR_SECONDS
        for number in np.unique(numbers).tolist():
            if self._unsaved >= _CHUNK_ROWS:
                self.flush()
            hour = self._hours[number] = (
                self._hours.pop(number) if number in self._hours else _Hour()
            )
            kept = hour.add(own := windows[numbers == number], self._known_hashes)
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
