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


def finalized(store: Store, verdict_baseline: VerdictBaseline, end: int) -> VerdictBaseline:
    """Lowered to what the next days bore out. They cannot raise it."""
    if verdict_baseline.is_final or end < (until := verdict_baseline.last + _SETTLING_SECONDS):
        return verdict_baseline
    seen = _peaks(store.history.windows_of(verdict_baseline.key, verdict_baseline.first, until))
    seen = np.maximum(
        seen, verdict_baseline.peaks[0]
    )  # The judged traffic may be forgotten by now.
    return replace(verdict_baseline, peaks=np.minimum(verdict_baseline.peaks, seen), is_final=True)
