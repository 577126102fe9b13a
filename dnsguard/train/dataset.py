"""The stored windows, cut into blocks of time and reduced to what learning needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from dnsguard.core.keys import CLIENT, DOMAIN, KEY_KINDS
from dnsguard.core.rows import rows_at
from dnsguard.core.times import WINDOW_SECONDS
from dnsguard.core.windows import BURST, BYTES, QUERIES
from dnsguard.game.sample import thin
from dnsguard.model.views import View
from dnsguard.store.history import STORED_WINDOW, UNKNOWN_CLIENT, Chunk, Span
from dnsguard.store.store import Store
from dnsguard.store.timeline import clients_usable_from
from dnsguard.train.repeated_windows import StoredWindows, deduplicated, run_starts

# A client is party to a key's block if it led more than a fifth of the bytes. To push a familiar
# domain past three times its baseline, one of three hostile clients has to.
MAX_MAJOR_CLIENTS = 4
_SAMPLED_WINDOWS = 2**16


@dataclass(frozen=True)
class FeatureRows:
    keys: np.ndarray  # Numbers in `HistoryReader.keys`.
    features: np.ndarray
    weights: np.ndarray

    def __getitem__(self, which: np.ndarray) -> "FeatureRows":
        return FeatureRows(self.keys[which], self.features[which], self.weights[which])


@dataclass(frozen=True)
class MajorClients:
    keys: np.ndarray  # In order.
    totals: np.ndarray  # Each key's bytes.
    clients: np.ndarray  # For each key, numbers in `HistoryReader.clients`, filled up with UNKNOWN.
    amounts: np.ndarray  # The bytes that each of those led.

    def for_keys(self, keys: np.ndarray) -> np.ndarray:
        return self.clients[np.searchsorted(self.keys, keys)]


@dataclass(frozen=True)
class Block:
    start: int
    end: int
    peaks: dict[str, FeatureRows]  # By view: for each key, in order, the largest of each feature.
    samples: dict[str, FeatureRows]  # By view: windows, thinned.
    major_clients: MajorClients
    queries: np.ndarray  # By client.


class _Numbers(dict[bytes, int]):
    def __missing__(self, key: bytes) -> int:
        self[key] = number = len(self)
        return number

    def numbers_for(self, keys: Sequence[bytes]) -> np.ndarray:
        return np.fromiter(map(self.__getitem__, keys), np.int32, len(keys))


class HistoryReader:
    """It leaves out what is excluded, and remembers blocks: the past must not change under it."""

    def __init__(self, store: Store, views: Sequence[View]) -> None:
        self._history, self._views = store.history, views
        self.exclusions = store.feedback.exclusions()
        self.keys, self.clients = _Numbers(), _Numbers()
        self._blocks: dict[tuple[int, int, int, tuple[Span, ...]], Block] = {}

    def block(
        self, start: int, end: int, lost: Sequence[Span] = (), last_new_meter: int = 0
    ) -> Block:
        """Without the times in `lost`, which are in order. See `Timeline.last_new_meter`."""
        place = start, end, last_new_meter, tuple(s for s in lost if start <= s[0] < end)
        if place not in self._blocks:
            self._blocks[place] = self._read(*place)
        return self._blocks[place]

    def keep_only(self, blocks: Sequence[Block]) -> None:
        spans = {(block.start, block.end) for block in blocks}
        self._blocks = {place: b for place, b in self._blocks.items() if place[:2] in spans}

    def _read(self, start: int, end: int, last_new_meter: int, lost: Sequence[Span]) -> Block:
        stored = self._windows(start, end)
        # Before losses are cut out, or the day after a flood would look like a rise in traffic.
        is_led = (stored.kinds == DOMAIN) & (stored.top_clients != UNKNOWN_CLIENT)
        queries = np.bincount(
            stored.top_clients[is_led], stored.windows["features"][:, QUERIES][is_led]
        )
        if lost:
            edges_passed = np.searchsorted(np.ravel(lost), stored.windows["seconds"], "right")
            stored = stored.at(np.flatnonzero(edges_passed % 2 == 0))
        windows, top_clients, kinds, meter_starts = stored
        usable_from = clients_usable_from(np.minimum(meter_starts, np.int64(last_new_meter)))
        kinds[(kinds == CLIENT) & (windows["seconds"] < usable_from)] = len(KEY_KINDS)
        random, peaks, samples = np.random.default_rng(0), {}, {}
        for kind, name in enumerate(KEY_KINDS):
            own = rows_at(windows, np.flatnonzero(kinds == kind))
            all_features = np.ascontiguousarray(own["features"].T)
            for view in (view for view in self._views if view.key == name):
                periods = (own["seconds"].astype(np.int64) - end) // view.seconds
                keys, features = roll_up(own["key"], periods, all_features)
                firsts = run_starts(keys)
                peak = np.maximum.reduceat(features, firsts, 1) if len(keys) else features
                peaks[view.name] = FeatureRows(keys[firsts], peak.T.copy(), np.ones(len(firsts)))
                kept, weights = thin(
                    view.reward_of(features.T), np.ones(len(keys)), _SAMPLED_WINDOWS, random
                )
                samples[view.name] = FeatureRows(keys[kept], features.T[kept], weights)
        return Block(start, end, peaks, samples, _major_clients(windows, top_clients), queries)

    def _windows(self, start: int, end: int) -> StoredWindows:
        parts = [
            StoredWindows(*(np.empty(0, t) for t in (STORED_WINDOW, np.int32, np.uint8, np.uint32)))
        ]
        parts += map(self._numbered, self._history.chunks(start, end))
        return deduplicated(StoredWindows(*map(np.concatenate, zip(*parts, strict=True))))

    def _numbered(self, chunk: Chunk) -> StoredWindows:
        rows = np.flatnonzero(~self._is_excluded(chunk))
        windows = rows_at(chunk.windows, rows)
        kinds = np.array([key[0] for key in chunk.keys], np.uint8)[windows["key"]]
        windows["key"] = self.keys.numbers_for(chunk.keys)[windows["key"]]
        top_clients = np.append(self.clients.numbers_for(chunk.clients), np.int32(UNKNOWN_CLIENT))
        meter_starts = np.full(len(rows), chunk.meter_started, np.uint32)
        return StoredWindows(windows, top_clients[chunk.top_clients[rows]], kinds, meter_starts)

    def _is_excluded(self, chunk: Chunk) -> np.ndarray:
        """A client takes along the windows that it led, and a domain its leaders' own."""
        seconds, excluded = chunk.windows["seconds"], np.zeros(len(chunk.windows), bool)
        seconds = seconds - seconds % WINDOW_SECONDS
        present = {*chunk.keys, *chunk.clients} if self.exclusions else set()
        for exclusion in self.exclusions:
            if (key := exclusion.key) is not None and key not in present:
                continue
            chosen = (exclusion.first - WINDOW_SECONDS < seconds) & (seconds < exclusion.last)
            if key is not None:
                is_own = np.array([other == key for other in chunk.keys])[chunk.windows["key"]]
                is_led = np.array([*(other == key for other in chunk.clients), False])
                chosen &= is_own | is_led[chunk.top_clients]
                moments = chunk.top_clients.astype(np.int64) << 32 | seconds
                is_client = np.array([k[0] == CLIENT for k in chunk.keys])[chunk.windows["key"]]
                chosen |= is_client & np.isin(
                    moments, moments[chosen & (chunk.top_clients != UNKNOWN_CLIENT)]
                )
            excluded |= chosen
        return excluded


def roll_up(
    keys: np.ndarray, periods: np.ndarray, features: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add up ordered windows by key and period. `features` has a column for each window."""
    firsts = run_starts((keys.astype(np.int64) << 32) + periods)
    if len(firsts) == len(keys):
        return keys, features
    totals = np.add.reduceat(features, firsts, 1, np.float64).astype(np.float32)
    totals[BURST] = np.maximum.reduceat(features[BURST], firsts)
    return keys[firsts], totals


def _major_clients(windows: np.ndarray, top_clients: np.ndarray) -> MajorClients:
    firsts, amounts = run_starts(windows["key"]), windows["features"][:, BYTES].astype(float)
    shape = len(firsts), top_clients.max(initial=0) + 2
    led = sparse.csr_array(
        (amounts, top_clients - UNKNOWN_CLIENT, np.append(firsts, len(windows))), shape
    )
    led.sum_duplicates()
    pairs, totals = led.tocoo(), led.sum(axis=1)
    is_party = pairs.data > totals[pairs.row] * 1.000001 / (MAX_MAJOR_CLIENTS + 1)
    rows = pairs.row[is_party]
    places = rows, np.arange(len(rows)) - np.searchsorted(rows, rows)
    clients = np.full((len(firsts), MAX_MAJOR_CLIENTS), UNKNOWN_CLIENT, np.int32)
    shares = np.zeros(clients.shape, np.float32)
    clients[places], shares[places] = pairs.col[is_party] + UNKNOWN_CLIENT, pairs.data[is_party]
    return MajorClients(windows["key"][firsts], totals, clients, shares)
