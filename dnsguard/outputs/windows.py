"""Prints one view's windows, with their features and whether each is flagged, as TSV or JSON."""

import json
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from dnsguard.core.keys import KEY_KINDS, key_text
from dnsguard.core.times import WINDOW_SECONDS
from dnsguard.core.windows import FEATURES, NEW_BYTES, Windows
from dnsguard.features.tables import KEY_SLOTS
from dnsguard.features.totals import Totals
from dnsguard.model.thresholds import constant_thresholds
from dnsguard.model.views import View
from dnsguard.pipeline import Pipeline

_MAX_KEY_TEXTS = 2**19
_DECIMALS = (0, 0, 6, 0, 3, 3, 3)  # The decimal places of each of FEATURES.
_ROW = np.dtype(
    [
        ("start", "i8"),
        ("hash", "i8"),
        ("features", "f8", len(FEATURES)),
        ("probability", "f8"),
    ]
)


def _numbers_text(numbers: np.ndarray, decimals: int) -> np.ndarray:
    """Format non-negative numbers. Most values repeat, so each is formatted only once."""
    scale = 10**decimals
    scaled, places = np.unique_inverse((numbers * scale + 0.5).astype(np.int64))
    pairs = (divmod(number, scale) for number in scaled.tolist())
    texts = [f"{whole}.{part:0{decimals}}" if part else str(whole) for whole, part in pairs]
    return np.array(texts, object)[places]


class WindowPrinter:
    """Prints a row for each key in each of a view's windows, once that window is complete.

    Pass the pipeline's closed 20-second windows to `add`, and call `flush` at the end of the input.
    """

    def __init__(self, pipeline: Pipeline, view: View, out: BinaryIO, as_json: bool) -> None:
        self._pipeline, self._view, self._out = pipeline, view, out
        self._totals = Totals(KEY_KINDS.index(view.key), view.seconds, KEY_SLOTS + 1)
        self._thresholds = constant_thresholds(pipeline.model, -1)  # Every total passes.
        spans = [rule.view.measure for rule in pipeline.model.rules]
        self._rule = spans.index(view.measure) if view.measure in spans else None
        self._pending = [np.empty(0, _ROW)]  # Running totals in the view's current window.

        columns = ["start", view.key, *FEATURES[:NEW_BYTES], "probability", "flagged", "new_bytes"]
        self._header = "" if as_json else "\t".join(columns) + "\n"
        self._separators = ["", *"\t" * (len(columns) - 1), "\n"]
        if as_json:
            self._separators = ['{"start":', *(f',"{name}":' for name in columns[1:]), "}\n"]
        self._flag_texts = np.array(["false", "true"] if as_json else ["0", "1"], object)
        self._quote: Callable[[str], str] = json.dumps if as_json else str
        self._key_texts: dict[int, tuple[bytes, str]] = {}  # Each key and its text, by hash.

    def add(self, closed: Windows) -> None:
        """Add closed 20-second windows to the view's totals, and print the completed totals."""
        totals = self._totals.add(closed, self._thresholds)
        rows = np.zeros(len(totals), _ROW)
        rows["start"] = totals.seconds() // self._view.seconds * self._view.seconds
        rows["hash"], rows["features"] = totals.rows["key_hash"], totals.rows["features"]
        self._cache_key_texts(totals)
        if self._rule is not None:
            rows["probability"] = self._pipeline.probabilities(self._rule, totals)
        if self._view.seconds == WINDOW_SECONDS:
            self._print(rows)
            return
        for start in np.unique(rows["start"]):
            if len(self._pending[-1]) and start > self._pending[-1]["start"][0]:
                self.flush()
            self._pending.append(rows[rows["start"] == start])
            if sum(map(len, self._pending[1:])) > len(self._pending[0]):
                self._pending = [self._latest_totals()]

    def _cache_key_texts(self, totals: Windows) -> None:
        """Cache the text of each new key. A full cache keeps only the keys of pending rows."""
        if len(self._key_texts) > _MAX_KEY_TEXTS + sum(map(len, self._pending)):
            waiting = np.concatenate(self._pending)["hash"].tolist()
            self._key_texts = {key_hash: self._key_texts[key_hash] for key_hash in waiting}
        rows = dict(zip(totals.rows["key_hash"].tolist(), range(len(totals)), strict=True))
        new = [key_hash for key_hash in rows if key_hash not in self._key_texts]
        keys = totals[np.fromiter(map(rows.__getitem__, new), np.int64)].keys()
        for key_hash, key in zip(new, keys, strict=True):
            self._key_texts[key_hash] = key, self._quote(key_text(key))

    def _latest_totals(self) -> np.ndarray:
        """Return each key's last pending row, which holds the key's total so far."""
        backwards = np.concatenate(self._pending)[::-1]
        return backwards[np.sort(np.unique(backwards["hash"], return_index=True)[1])[::-1]]

    def flush(self) -> None:
        """Print each key's total for the view's current window."""
        self._print(self._latest_totals())
        self._pending = [np.empty(0, _ROW)]

    def _print(self, rows: np.ndarray) -> None:
        """Write a line for each finished total: its features, its probability and its flag."""
        is_flagged = np.zeros(len(rows), int)
        for index in np.flatnonzero(rows["probability"]).tolist():
            start, key_hash, _, probability = rows[index].item()
            key, _ = self._key_texts[key_hash]
            seconds = self._view.seconds
            is_flagged[index] = self._pipeline.is_flagged(key, seconds, start, probability)
        features = list(map(_numbers_text, rows["features"].T, _DECIMALS))
        columns = (
            _numbers_text(rows["start"], 0),
            [self._key_texts[key_hash][1] for key_hash in rows["hash"].tolist()],
            *features[:NEW_BYTES],
            _numbers_text(rows["probability"], 9),
            self._flag_texts[is_flagged],
            features[NEW_BYTES],  # It comes last, so that the other columns keep their places.
        )
        cells = np.empty((len(rows), 2 * len(columns) + 1), object)
        cells[:, ::2], cells[:, 1::2].T[:] = self._separators, columns
        self._out.write((self._header + "".join(cells.ravel().tolist())).encode())
        self._header = ""
