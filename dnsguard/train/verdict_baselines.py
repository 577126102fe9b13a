"""Learn one key's baseline from the traffic that an analyst's verdict called benign."""

from dataclasses import replace

import numpy as np

from dnsguard.core.times import DAY_SECONDS
from dnsguard.core.windows import FEATURES, PEAKS, SUMS
from dnsguard.store.feedback import VERDICT_BASELINE_SPANS, VerdictBaseline
from dnsguard.store.store import Store

_MIN_WATCHED_SECONDS = 600
# A verdict's baseline becomes final after this long, which is longer than a weekend.
_SETTLING_SECONDS = 3 * DAY_SECONDS


def _peaks(windows: np.ndarray) -> np.ndarray:
    """Return the largest total of each feature over each of `VERDICT_BASELINE_SPANS`.

    The spans slide over every start, because tomorrow's traffic will not line up with window
    boundaries as today's did.
    """
    peaks, seconds = (
        np.zeros((len(VERDICT_BASELINE_SPANS), len(FEATURES))),
        windows["seconds"].astype(int),
    )
    if len(windows):
        sums = np.cumsum(np.vstack([peaks[0], windows["features"]]), axis=0)
        for row, span in enumerate(VERDICT_BASELINE_SPANS):
            peaks[row] = (sums[np.searchsorted(seconds, seconds + span)] - sums[:-1]).max(axis=0)
        peaks[:, PEAKS] = windows["features"][:, PEAKS].max(axis=0)
    return peaks


def learn_from_verdict(store: Store, key: bytes, first: int, last: int) -> int | None:
    """Store a baseline from a key's traffic between two times, and return the baseline's id.

    Return None if the history has none of that traffic. Spans longer than the judged traffic are
    extrapolated from its rate, or a verdict given at noon would hold for only a few hours.
    """
    if not len(windows := store.history.windows_of(key, first, last)):
        return None
    first = int(windows["seconds"][0])
    peaks, watched = _peaks(windows), max(last - first, _MIN_WATCHED_SECONDS)
    peaks[:, SUMS] *= np.maximum(VERDICT_BASELINE_SPANS / watched, 1)[:, None]
    return store.feedback.add_verdict_baseline(key, first, last, peaks)


def finalized(store: Store, estimate: VerdictBaseline, end: int) -> VerdictBaseline:
    """Return a verdict's baseline, lowered to the traffic of the next days once they have passed.

    Those days cannot raise the baseline. If they were deleted before any model was promoted, the
    oldest days that remain are used instead.
    """
    if estimate.is_final:
        return estimate
    later = (first for first, last in store.history.spans() if last > estimate.last)
    if end < (until := max(estimate.last, next(later, end)) + _SETTLING_SECONDS):
        return estimate
    seen = _peaks(store.history.windows_of(estimate.key, estimate.first, until))
    seen = np.maximum(seen, estimate.peaks[0])  # The judged traffic may be deleted by now.
    return replace(estimate, peaks=np.minimum(estimate.peaks, seen), is_final=True)
