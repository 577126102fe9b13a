"""Running totals by key over a view's span, updated each time that a 20-second window closes."""

from typing import Annotated

import numpy as np

from dnsguard.core.times import SECOND, WINDOW_SECONDS
from dnsguard.core.windows import BURST, BYTES, FEATURES, WINDOW, WindowRows, Windows
from dnsguard.features.top_clients import add_to_top_clients
from dnsguard.jit import Floats, inline, kernel
from dnsguard.jit.memory import aligned
from dnsguard.jit.primitives import prefetch
from dnsguard.model.thresholds import threshold_of

_PREFETCH_DISTANCE, _ROW_BYTES, _FEATURE_COUNT = 8, WINDOW.itemsize, len(FEATURES)

# A key's totals for this many finished spans are kept, so that a backlog adds to the traffic that
# arrived on time.
EARLIER_SPANS = 4
_EARLIER = np.dtype([("tag", "i4"), ("features", "f4", len(FEATURES))])
_EarlierTotals = Annotated[np.ndarray, _EARLIER]


@inline
def _earlier_entry(earlier: np.ndarray, window: np.void, span: int) -> np.void:
    """Return the entry for a window's key and span, clearing any other total that it held."""
    number = window["time"] // span
    entry = earlier[EARLIER_SPANS * window["slot"] + number % EARLIER_SPANS]
    tag = window["key_hash"] + number & 0x7FFFFFFF
    if entry["tag"] != tag:
        entry["tag"] = tag
        for feature in range(_FEATURE_COUNT):
            entry["features"][feature] = 0
    return entry


@inline
def _add_features(features: np.ndarray, added: np.ndarray) -> None:
    """Add `added` to `features` in place. A feature that is a peak takes the maximum."""
    for feature in range(BURST):
        features[feature] += added[feature]
    for feature in range(BURST, _FEATURE_COUNT):
        features[feature] = max(features[feature], added[feature])


@inline
def _accumulate(total: np.void, window: np.void) -> None:
    _add_features(total["features"], window["features"])
    tag, amount = window["client_tags"][0], window["client_bytes"][0]
    add_to_top_clients(total, tag, window["client_hi"], window["client_lo"], amount)
    total["time"], total["baseline_row"] = window["time"], window["baseline_row"]
    total["start"], total["name_length"] = window["start"], window["name_length"]
    total["key_length"], total["is_late"] = window["key_length"], window["is_late"]


@kernel
def _add_to_totals(
    windows: WindowRows,
    kind: int,
    span: int,
    totals: WindowRows,
    earlier: _EarlierTotals,
    feature: int,
    thresholds: Floats,
    above_threshold: WindowRows,
) -> int:
    """Add windows to the totals, and return the number of totals then past their thresholds.

    Those totals are copied to `above_threshold`.
    """
    count = start = 0
    for index in range(len(windows)):
        window = windows[index]
        if window["kind"] != kind:
            continue
        total = window
        if len(totals):
            prefetch(
                totals,
                windows[min(index + _PREFETCH_DISTANCE, len(windows) - 1)]["slot"],
                _ROW_BYTES,
            )
            if not start <= window["time"] < start + span:
                start = window["time"] - window["time"] % span
            total = totals[window["slot"]]
            is_same_key = total["key_hash"] == window["key_hash"]
            if is_same_key and window["is_late"] and total["time"] >= start + span and len(earlier):
                entry = _earlier_entry(earlier, window, span)
                _add_features(entry["features"], window["features"])
                above_threshold[count] = window
                total = above_threshold[count]
                for column in range(_FEATURE_COUNT):
                    total["features"][column] = entry["features"][column]
            elif is_same_key and total["time"] >= start:
                _accumulate(total, window)
            else:
                if is_same_key and len(earlier):
                    entry = _earlier_entry(earlier, total, span)
                    _add_features(entry["features"], total["features"])
                totals[window["slot"]] = window
        if total["features"][feature] > threshold_of(thresholds, kind, window["baseline_row"]):
            above_threshold[count] = total
            count += 1
    return count


class Totals:
    """The running total of each key of one kind, over fixed spans of `seconds`."""

    def __init__(self, kind: int, seconds: int, slots: int, *, keeps_earlier: bool = False) -> None:
        self.kind, self.seconds = kind, seconds
        self.rows = aligned(slots if seconds > WINDOW_SECONDS else 0, WINDOW)
        self._earlier = np.zeros(EARLIER_SPANS * len(self.rows) * keeps_earlier, _EARLIER)
        self._above_threshold = np.empty(0, WINDOW)

    def clear(self, slots: np.ndarray) -> None:
        for table in filter(len, (self.rows, self._earlier.reshape(-1, EARLIER_SPANS))):
            table[slots] = np.zeros(1, table.dtype)

    def add(self, windows: Windows, thresholds: np.ndarray, feature: int = BYTES) -> Windows:
        """Add closed windows to the totals, and return those whose feature passes its threshold."""
        if len(self._above_threshold) < len(windows):
            self._above_threshold = np.empty(2 * len(windows), WINDOW)
        span = self.seconds * SECOND
        count = _add_to_totals(
            windows.rows,
            self.kind,
            span,
            self.rows,
            self._earlier,
            feature,
            thresholds,
            self._above_threshold,
        )
        return Windows(self._above_threshold[:count].copy(), windows.text)
