"""A view's running totals. Each 20-second window that closes is a look at its key's total."""

import numpy as np

from dnsguard.features.leaders import credit
from dnsguard.kernels import Floats, helper, kernel
from dnsguard.kernels.memory import aligned
from dnsguard.kernels.primitives import prefetch
from dnsguard.records import BURST, BYTES, SECOND, WINDOW, WINDOW_SECONDS, WindowRows, Windows

_AHEAD, _ROW = 8, WINDOW.itemsize


@helper
def _accumulate(total: np.void, window: np.void) -> None:
    features, added = total["features"], window["features"]
    for feature in range(BURST):
        features[feature] += added[feature]
    features[BURST] = max(features[BURST], added[BURST])
    tag, amount = window["client_tags"][0], window["client_bytes"][0]
    credit(total, tag, window["client_head"], window["client_tail"], amount)
    total["time"], total["baseline_row"] = window["time"], window["baseline_row"]
    total["start"], total["name_length"] = window["start"], window["name_length"]
    total["key_length"] = window["key_length"]


@kernel
def _look(
    windows: WindowRows, kind: int, span: int, totals: WindowRows, lines: Floats, looks: WindowRows
) -> int:
    """Add the windows to the totals, and copy each total that is above its line to `looks`."""
    count = start = 0
    for index in range(len(windows)):
        window = windows[index]
        if window["kind"] != kind:
            continue
        total = window
        if len(totals):
            prefetch(totals, windows[min(index + _AHEAD, len(windows) - 1)]["slot"], _ROW)
            if not start <= window["time"] < start + span:
                start = window["time"] - window["time"] % span
            total = totals[window["slot"]]
            if total["key_hash"] == window["key_hash"] and total["time"] >= start:
                _accumulate(total, window)
            else:
                totals[window["slot"]] = window
        if total["features"][BYTES] > lines[window["baseline_row"] + 1]:
            looks[count] = total
            count += 1
    return count


class Totals:
    def __init__(self, kind: int, seconds: int, slots: int) -> None:
        self.kind, self.seconds = kind, seconds
        self.rows = aligned(slots if seconds > WINDOW_SECONDS else 0, WINDOW)
        self._looks = np.empty(0, WINDOW)

    def add(self, windows: Windows, lines: np.ndarray) -> Windows:
        """`lines` has the bytes worth a look: with no baseline, then by baseline row."""
        if len(self._looks) < len(windows):
            self._looks = np.empty(2 * len(windows), WINDOW)
        span = self.seconds * SECOND
        count = _look(windows.rows, self.kind, span, self.rows, lines, self._looks)
        return Windows(self._looks[:count], windows.text)
