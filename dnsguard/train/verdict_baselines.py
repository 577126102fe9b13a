"""What a benign verdict teaches: one key's baseline, from the traffic that was judged."""

from dataclasses import replace

import numpy as np

from dnsguard.core.times import DAY_SECONDS
from dnsguard.core.windows import BURST, FEATURES
from dnsguard.store.feedback import VERDICT_BASELINE_SPANS, VerdictBaseline
from dnsguard.store.store import Store

_MIN_WATCHED_SECONDS = 600
_SETTLING_SECONDS = 3 * DAY_SECONDS  # Longer than a weekend.


def _peaks(windows: np.ndarray) -> np.ndarray:
    """Over every start of a span, since tomorrow's traffic will not fall as today's did."""
    peaks, seconds = (
        np.zeros((len(VERDICT_BASELINE_SPANS), len(FEATURES))),
        windows["seconds"].astype(int),
    )
    if len(windows):
        sums = np.cumsum(np.vstack([peaks[0], windows["features"]]), axis=0)
        for row, span in enumerate(VERDICT_BASELINE_SPANS):
            peaks[row] = (sums[np.searchsorted(seconds, seconds + span)] - sums[:-1]).max(axis=0)
        peaks[:, BURST] = windows["features"][:, BURST].max()
    return peaks


def learn_from_verdict(store: Store, key: bytes, first: int, last: int) -> int | None:
    """Take the key's traffic between two times as normal. None if the history has none of it.

    A day's worth is estimated from the rate so far, or a verdict at noon would last only hours.
    """
    if not len(windows := store.history.windows_of(key, first, last)):
        return None
    first = int(windows["seconds"][0])
    peaks, watched = _peaks(windows), max(last - first, _MIN_WATCHED_SECONDS)
    peaks[:, :BURST] *= np.maximum(VERDICT_BASELINE_SPANS / watched, 1)[:, None]
    return store.feedback.add_verdict_baseline(key, first, last, peaks)


def finalized(store: Store, estimate: VerdictBaseline, end: int) -> VerdictBaseline:
    """Lower a verdict's baseline to what the next days bore out. They cannot raise it.

    If no model was promoted before those days were deleted, the oldest days that remain serve.
    """
    if estimate.is_final:
        return estimate
    later = (first for first, last in store.history.spans() if last > estimate.last)
    if end < (until := max(estimate.last, next(later, end)) + _SETTLING_SECONDS):
        return estimate
    seen = _peaks(store.history.windows_of(estimate.key, estimate.first, until))
    seen = np.maximum(seen, estimate.peaks[0])  # The judged traffic may be deleted by now.
    return replace(estimate, peaks=np.minimum(estimate.peaks, seen), is_final=True)
