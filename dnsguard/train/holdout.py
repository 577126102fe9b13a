"""Held-out traffic: each key's windows in a block, beside what other blocks say of the key.

A block is a stretch of history that is read as one: a day, or six hours while the history is short.
Each block is scored as if it were new, against histories learned without it. The reward is what the
attacker gains from a window, usually its bytes. A ceiling is an upper limit on what a key may send
unflagged, whatever its history.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dnsguard.config import Config
from dnsguard.core.windows import BURST
from dnsguard.game.context_eda import jittered
from dnsguard.model.context_net import Contexts
from dnsguard.model.model import Rule, with_verdict_rooms
from dnsguard.model.views import View
from dnsguard.train.contexts import MAX_UNLISTED_GAIN, Histories, min_room
from dnsguard.train.dataset import Block, FeatureRows

MAX_DEVIATIONS = 2**0.5  # No estimate jitters an amount further than this.

# Given a view, a held-out block and the numbers of some keys, this returns the keys' histories
# without that block, and the baselines that verdicts give them.
HistorySource = Callable[[View, Block, np.ndarray], tuple[Histories, np.ndarray]]


@dataclass(frozen=True)
class HoldoutRows:
    """Held-out windows, each with a baseline and a context that were learned without it."""

    features: np.ndarray
    baselines: np.ndarray  # From history or from a verdict, whichever is larger.
    baseline_limits: np.ndarray
    verdict_limits: np.ndarray  # The reward that a benign verdict allows, or -1 with no verdict.
    weights: np.ndarray
    keys: np.ndarray
    blocks: np.ndarray
    major_clients: np.ndarray
    contexts: Contexts

    @staticmethod
    def join(parts: Sequence["HoldoutRows"]) -> "HoldoutRows":
        *arrays, contexts = zip(*(vars(part).values() for part in parts), strict=True)
        columns: list[Any] = [*map(np.concatenate, arrays), Contexts.join(contexts)]
        return HoldoutRows(*columns)

    def __getitem__(self, which: np.ndarray) -> "HoldoutRows":
        return HoldoutRows(*(column[which] for column in vars(self).values()))

    def jittered(self, deviations: float) -> "HoldoutRows":
        return replace(self, features=jittered(self.features, self.baselines, deviations))

    def probability(self, rule: Rule) -> np.ndarray:
        rooms, has_baseline = None, np.asarray(self.baselines.any(axis=1))
        if rule.context_net:
            rooms = with_verdict_rooms(rule, rule.context_net(self.contexts), self.verdict_limits)
        return rule.probability(self.features, self.baseline_limits, has_baseline, rooms)


@dataclass(frozen=True)
class CalibrationSet:
    """Held-out traffic for the views of one kind of key, without rows that no rule can flag."""

    views: Sequence[View]
    # Each key's peaks in each block, by view. A row is the same key and block in every view.
    peaks: Sequence[HoldoutRows]
    windows: Sequence[HoldoutRows]  # A weighted sample of the windows, by view.
    window_counts: np.ndarray  # The number of all windows, by view and block.
    seconds: np.ndarray  # How long each block was observed.
    follows: np.ndarray  # Whether each block starts where the previous block ends.
    # The share of a budget that each client may use. The last entry is for UNKNOWN_CLIENT.
    caps: np.ndarray


def _may_be_flagged(
    view: View, config: Config, features: np.ndarray, baselines: np.ndarray
) -> np.ndarray:
    """Return which rows the tightest rule that a view may have could flag, after jitter."""
    if not config.baseline_multiple:
        return np.ones(len(features), bool)
    excess = np.maximum(jittered(features, baselines, MAX_DEVIATIONS) - baselines, 0)
    is_burst = excess[:, BURST] >= (view.certain_burst or np.inf)
    return is_burst | (view.reward_of(excess) > min_room(view))


def hold_out(
    views: Sequence[View],
    blocks: Sequence[Block],
    histories_of: HistorySource,
    config: Config,
    seconds: np.ndarray,
    caps: np.ndarray,
) -> CalibrationSet:
    """Build the calibration set for the views of one kind of key.

    `seconds` is how long each block was observed. `caps` is the share of the incident budget that
    each client may use, by the client's number, with a last entry for UNKNOWN_CLIENT.
    """
    multiple = config.baseline_multiple or 0

    def is_large(view: View, rows: FeatureRows) -> np.ndarray:
        return _may_be_flagged(view, config, rows.features, np.zeros(1, np.float32))

    def with_histories(view: View, number: int, rows: FeatureRows) -> HoldoutRows:
        histories, by_verdict = histories_of(view, blocks[number], rows.keys)
        baselines = np.maximum(histories.baselines, by_verdict).astype(float)
        verdict_limits = np.where(by_verdict.any(axis=1), multiple * view.reward_of(by_verdict), -1)
        return HoldoutRows(
            *(rows.features.astype(float), baselines, multiple * baselines, verdict_limits),
            *(rows.weights, rows.keys, np.full(len(baselines), number)),
            blocks[number].major_clients.for_keys(rows.keys),
            histories.contexts(view, config),
        )

    def matters(view: View, rows: HoldoutRows) -> np.ndarray:
        # A ceiling can hold a key below its baseline, unless an analyst judged the key benign.
        is_capped = (rows.contexts.limit <= MAX_UNLISTED_GAIN) & (rows.verdict_limits < 0)
        return _may_be_flagged(view, config, rows.features, rows.baselines * ~is_capped[:, None])

    large = [np.any([is_large(v, block.peaks[v.name]) for v in views], axis=0) for block in blocks]
    peaks, windows = [], []
    for view in views:
        parts = [
            with_histories(view, number, rows)
            for number, block in enumerate(blocks)
            for sample in [block.samples[view.name]]
            for rows in (block.peaks[view.name][large[number]], sample[is_large(view, sample)])
        ]
        peaks.append(HoldoutRows.join(parts[::2]))
        windows.append((rows := HoldoutRows.join(parts[1::2]))[matters(view, rows)])
    kept = np.any(list(map(matters, views, peaks)), axis=0)
    return CalibrationSet(
        views,
        [rows[kept] for rows in peaks],
        windows,
        np.array([[block.samples[v.name].weights.sum() for block in blocks] for v in views]),
        seconds,
        np.array([n > 0 and blocks[n - 1].end == block.start for n, block in enumerate(blocks)]),
        caps,
    )
