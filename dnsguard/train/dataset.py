"""Read the stored windows in blocks of time, and reduce each block to what training needs.

A block is a stretch of history that is read as one: a day, or six hours while the history is short.
Withheld traffic was flagged and has no verdict yet, so it gives no baseline.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from dnsguard.core.keys import CLIENT, DOMAIN, KEY_KINDS
from dnsguard.core.rows import rows_at
from dnsguard.core.times import WINDOW_SECONDS
from dnsguard.core.windows import BYTES, NEW_BYTES, PEAKS, QUERIES
from dnsguard.game.sample import thin
from dnsguard.model.views import View
from dnsguard.store.feedback import Exclusion
from dnsguard.store.history import STORED_WINDOW, UNKNOWN_CLIENT, Chunk, Span
from dnsguard.store.store import Store
from dnsguard.store.timeline import clients_usable_from
from dnsguard.train.contexts import MIN_NEW_NAMES_ROOM
from dnsguard.train.repeated_windows import StoredWindows, deduplicated, run_starts
from dnsguard.train.withheld import Withheld

# A client is a major client of a key in a block if the windows in which it was the top client hold
# over a fifth of the key's bytes. If three hostile clients push a known domain past three times its
# baseline, at least one of them must be a major client.
MAX_MAJOR_CLIENTS = 4
_SAMPLED_WINDOWS = 2**16
_LARGE_PART = 0.25


@dataclass(frozen=True)
class FeatureRows:
    keys: np.ndarray  # Each row's key, as its number in `HistoryReader.keys`.
    features: np.ndarray
    weights: np.ndarray

    def __getitem__(self, which: np.ndarray) -> "FeatureRows":
        return FeatureRows(self.keys[which], self.features[which], self.weights[which])


@dataclass(frozen=True)
class MajorClients:
    """For each key in a block, the clients that account for over a fifth of its bytes."""

    keys: np.ndarray  # Key numbers, sorted.
    totals: np.ndarray  # Each key's bytes.
    # For each key, its major clients' numbers in `HistoryReader.clients`, padded with
    # UNKNOWN_CLIENT.
    clients: np.ndarray
    # The key's bytes in the windows where each major client was the top client.
    amounts: np.ndarray

    def for_keys(self, keys: np.ndarray) -> np.ndarray:
        return self.clients[np.searchsorted(self.keys, keys)]


@dataclass(frozen=True)
class Block:
    """A summary of the history between two times."""

    start: int
    end: int
    # By view name: each key's maximum of each feature, sorted by key.
    peaks: dict[str, FeatureRows]
    samples: dict[str, FeatureRows]  # By view name: a weighted sample of the windows.
    major_clients: MajorClients
    # The queries of domain windows, summed by the number of each window's top client.
    queries: np.ndarray


class _Numbers(dict[bytes, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: bytes) -> int:
        self[key] = number = len(self)
        return number

    def numbers_for(self, keys: Sequence[bytes]) -> np.ndarray:
        return np.fromiter(map(self.__getitem__, keys), np.int32, len(keys))


class HistoryReader:
    """Reads blocks of history, leaving out the analyst's exclusions.

    Blocks are cached, so the stored history of a block must not change once it has been read.
    """

    def __init__(self, store: Store, views: Sequence[View]) -> None:
        self._history, self._views = store.history, views
        self.exclusions = store.feedback.exclusions()
        self.keys, self.clients = _Numbers(), _Numbers()
        self._blocks: dict[tuple, Block] = {}

    def block(
        self,
        start: int,
        end: int,
        lost: Sequence[Span] = (),
        warm_up_cutoff: int = 0,
        withheld: Sequence[Withheld] = (),
    ) -> Block:
        """Return the block between two times, without the windows in the sorted spans of `lost`.

        Client windows from a meter's first hours are left out, if the meter started by
        `warm_up_cutoff`. See `Timeline.warm_up_cutoff`. The `withheld` traffic is left out too.
        """
        lost = tuple(span for span in lost if start <= span[0] < end)
        withheld = tuple(
            each._replace(first=max(each.first, start), last=min(each.last, end))
            for each in withheld
            if each.first < end and start < each.last
        )
        place = start, end, warm_up_cutoff, lost, withheld
        if place not in self._blocks:
            self._blocks[place] = self._read(*place)
        return self._blocks[place]

    def without(self, block: Block, withheld: Sequence[Withheld]) -> Block:
        """Return a block without the peaks of the keys that were withheld at any time in it."""
        keys = [w.key for w in withheld if w.first < block.end and block.start < w.last]
        numbers = [self.keys[key] for key in keys if key in self.keys]
        peaks = {name: rows[~np.isin(rows.keys, numbers)] for name, rows in block.peaks.items()}
        return replace(block, peaks=peaks)

    def keep_only(self, blocks: Sequence[Block]) -> None:
        """Drop every cached block but these."""
        kept = set(map(id, blocks))
        self._blocks = {place: b for place, b in self._blocks.items() if id(b) in kept}

    def _read(
        self,
        start: int,
        end: int,
        warm_up_cutoff: int,
        lost: Sequence[Span],
        withheld: Sequence[Withheld],
    ) -> Block:
        """Read a block, and reduce it to each view's peaks by key and a sample of its windows."""
        stored = self._windows(start, end, withheld)
        # Queries are counted before the lost spans are cut out, or the day after a flood would look
        # like a rise in traffic.
        has_top_client = (stored.kinds == DOMAIN) & (stored.top_clients != UNKNOWN_CLIENT)
        queries = np.bincount(
            stored.top_clients[has_top_client],
            stored.windows["features"][:, QUERIES][has_top_client],
        )
        if lost:
            edges_passed = np.searchsorted(np.ravel(lost), stored.windows["seconds"], "right")
            stored = stored.at(np.flatnonzero(edges_passed % 2 == 0))
        windows, top_clients, kinds, meter_starts = stored
        usable_from = clients_usable_from(np.minimum(meter_starts, np.int64(warm_up_cutoff)))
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

    def _windows(self, start: int, end: int, withheld: Sequence[Withheld]) -> StoredWindows:
        parts = [
            StoredWindows(*(np.empty(0, t) for t in (STORED_WINDOW, np.int32, np.uint8, np.uint32)))
        ]
        parts += [self._numbered(chunk, withheld) for chunk in self._history.chunks(start, end)]
        return deduplicated(StoredWindows(*map(np.concatenate, zip(*parts, strict=True))))

    def _numbered(self, chunk: Chunk, withheld: Sequence[Withheld]) -> StoredWindows:
        """Return a chunk's non-excluded windows, with this reader's key and client numbers."""
        wholly = [each for each in withheld if not each.is_only_new_bytes]
        rows = np.flatnonzero(~_is_left_out(chunk, self.exclusions, wholly))
        windows = rows_at(chunk.windows, rows)
        if partly := [each for each in withheld if each.is_only_new_bytes]:
            is_rotating = _is_covered(chunk, chunk.keys, chunk.windows["key"], partly)
            new_bytes = windows["features"][:, NEW_BYTES]
            np.minimum(new_bytes, MIN_NEW_NAMES_ROOM, out=new_bytes, where=is_rotating[rows])
        kinds = np.array([key[0] for key in chunk.keys], np.uint8)[windows["key"]]
        windows["key"] = self.keys.numbers_for(chunk.keys)[windows["key"]]
        top_clients = np.append(self.clients.numbers_for(chunk.clients), np.int32(UNKNOWN_CLIENT))
        meter_starts = np.full(len(rows), chunk.meter_started, np.uint32)
        return StoredWindows(windows, top_clients[chunk.top_clients[rows]], kinds, meter_starts)


def _is_covered(
    chunk: Chunk, keys: Sequence[bytes], indexes: np.ndarray, spans: Sequence[Exclusion | Withheld]
) -> np.ndarray:
    """Return which windows lie in a span for their key, which is `keys[indexes]`."""
    seconds = chunk.windows["seconds"] - chunk.windows["seconds"] % WINDOW_SECONDS
    covered, is_whole = np.zeros(len(seconds), bool), np.zeros(len(keys) + 1, bool)
    if not spans or not len(seconds):
        return covered
    places, earliest, latest = {key: n for n, key in enumerate(keys)}, seconds.min(), seconds.max()
    for span in spans:
        if span.key is not None and span.key not in places:
            continue
        if span.key is not None and span.first <= earliest and latest < span.last:
            is_whole[places[span.key]] = True
        elif span.first - WINDOW_SECONDS < latest and earliest < span.last:
            is_during = (span.first - WINDOW_SECONDS < seconds) & (seconds < span.last)
            covered |= is_during if span.key is None else is_during & (indexes == places[span.key])
    return covered | is_whole[indexes]


def _is_left_out(
    chunk: Chunk, exclusions: Sequence[Exclusion], withheld: Sequence[Withheld]
) -> np.ndarray:
    """Return which of a chunk's windows are excluded or withheld.

    Excluding a client also leaves out the windows in which it was the top client. A domain's window
    that is left out takes along its top client's own window of the same time. If the domain is only
    withheld, it must be a large part of that window. Otherwise one flagged domain with little
    traffic would keep all of a busy client's windows out of learning.
    """
    excluded = _is_covered(chunk, chunk.keys, chunk.windows["key"], exclusions)
    excluded |= _is_covered(chunk, chunk.clients, chunk.top_clients, exclusions)
    left_out = excluded | _is_covered(chunk, chunk.keys, chunk.windows["key"], withheld)
    rows = np.flatnonzero(left_out & (chunk.top_clients != UNKNOWN_CLIENT))
    if not len(rows):
        return left_out
    moments = chunk.top_clients.astype(np.int64) << 32 | chunk.windows["seconds"] // WINDOW_SECONDS
    amounts = chunk.windows["features"][:, BYTES]
    taken, places = np.unique_inverse(moments[rows])
    totals = np.bincount(places, np.where(excluded[rows], np.inf, amounts[rows]))
    nearest = np.minimum(np.searchsorted(taken, moments), len(taken) - 1)
    is_large_part = (taken[nearest] == moments) & (totals[nearest] >= _LARGE_PART * amounts)
    is_client = np.array([key[0] == CLIENT for key in chunk.keys])[chunk.windows["key"]]
    return left_out | is_client & is_large_part


def roll_up(
    keys: np.ndarray, periods: np.ndarray, features: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sum sorted windows by key and period, and return the keys and the totals.

    `features` has a column for each window. A peak takes its maximum instead of its sum.
    """
    firsts = run_starts((keys.astype(np.int64) << 32) + periods)
    if len(firsts) == len(keys):
        return keys, features
    totals = np.add.reduceat(features, firsts, 1, np.float64).astype(np.float32)
    totals[PEAKS] = np.maximum.reduceat(features[PEAKS], firsts, 1)
    return keys[firsts], totals


def _major_clients(windows: np.ndarray, top_clients: np.ndarray) -> MajorClients:
    """Return each key's total bytes and its major clients. `windows` must be sorted by key."""
    firsts, amounts = run_starts(windows["key"]), windows["features"][:, BYTES].astype(float)
    shape = len(firsts), top_clients.max(initial=0) + 2
    by_client = sparse.csr_array(
        (amounts, top_clients - UNKNOWN_CLIENT, np.append(firsts, len(windows))), shape
    )
    by_client.sum_duplicates()
    pairs, totals = by_client.tocoo(), by_client.sum(axis=1)
    is_major = pairs.data > totals[pairs.row] * 1.000001 / (MAX_MAJOR_CLIENTS + 1)
    rows = pairs.row[is_major]
    places = rows, np.arange(len(rows)) - np.searchsorted(rows, rows)
    clients = np.full((len(firsts), MAX_MAJOR_CLIENTS), UNKNOWN_CLIENT, np.int32)
    shares = np.zeros(clients.shape, np.float32)
    clients[places], shares[places] = pairs.col[is_major] + UNKNOWN_CLIENT, pairs.data[is_major]
    return MajorClients(windows["key"][firsts], totals, clients, shares)
