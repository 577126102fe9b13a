"""Train a model from the stored history: learn its baselines and calibrate its rules."""

import functools
import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dnsguard.config import Config
from dnsguard.core.keys import KeyKind
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS
from dnsguard.game import Sample
from dnsguard.model.model import STARTER_PATH, Model, Rule
from dnsguard.model.views import View
from dnsguard.store.feedback import FOREVER
from dnsguard.store.store import Store
from dnsguard.store.timeline import SHORT_BLOCK, Timeline, learning_state
from dnsguard.train import client_caps
from dnsguard.train.baselines import MIN_VALUES, Baselines
from dnsguard.train.calibration import calibrate
from dnsguard.train.dataset import Block, FeatureRows, HistoryReader
from dnsguard.train.false_positives import (
    SMOOTHED,
    UNSMOOTHED,
    CalibrationSet,
    FalsePositiveEstimator,
    HoldoutRows,
    may_be_flagged,
)

CLIENT_VIEWS_SHARE = 0.1  # The client views' share of the incident budget.
_DAYS_FOR_DAY_BLOCKS = 2.85
# A client is named in the model if it is past its cap by more than this share of the budget.
_MIN_REPORTED_EXCESS = 0.02


def learn(store: Store, config: Config) -> Model:
    return Trainer(store, config).model()


class Trainer:
    """Reads a history once, and calibrates models on its recent blocks.

    Each recent block is held out: it is scored against baselines learned from other blocks.
    """

    def __init__(
        self,
        store: Store,
        config: Config,
        reader: HistoryReader | None = None,
        until: int = FOREVER,
    ) -> None:
        self._config, self._reader = config, reader or HistoryReader(store, config.views)
        self.timeline = timeline = Timeline.from_store(store, config, until)
        self.views = [view for view in config.views if timeline.supports(view)]
        self.learning = replace(learning_state(timeline), settings_digest=self._settings_digest())
        self.holdout: list[Block] = []
        if not self.views:
            return
        self.has_days = timeline.hours >= 24 * _DAYS_FOR_DAY_BLOCKS or any(
            SHORT_BLOCK % view.seconds for view in self.views
        )
        self._read_blocks()
        self._baselines = Baselines(
            store, config, self._reader, self._training_blocks, timeline.end
        )
        self._shares = self._traffic_shares()
        self.step_up = (
            client_caps.last_step_up(self.holdout, self._shares) if self.has_days else None
        )
        kinds: list[KeyKind] = ["client", "domain"]
        self._benign = {
            kind: self._hold_out(own)
            for kind in kinds
            if (own := [view for view in self.views if view.key == kind])
        }

    def save_baseline_decay(self) -> None:
        """Store how far the baselines have decayed. Call it only once the model is promoted."""
        if self.views:
            self._baselines.save()

    def _settings_digest(self) -> str:
        parts = (
            self._config.training_settings(),
            [exclusion.id for exclusion in self._reader.exclusions],
        )
        text = re.sub(r"\.0\b", "", repr(parts))  # 5 and 5.0 are one setting.
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _read_blocks(self) -> None:
        """Read the training blocks, which give the baselines, and the recent held-out blocks."""
        timeline, config = self.timeline, self._config
        length = DAY_SECONDS if self.has_days else SHORT_BLOCK
        read = functools.partial(self._reader.block, warm_up_cutoff=timeline.warm_up_cutoff)
        starts = timeline.block_starts(length)
        # One extra day is read, to know which incidents were already open. Spans in which a flood
        # lost windows are cut out, or false incidents would seem rarer than they are.
        lost, first = sorted(timeline.losses.values()), timeline.recent_start - DAY_SECONDS
        recent = [read(s, s + length, lost) for s in starts if s >= first]
        # Traffic after the learning period must not feed a baseline, or the attacker could raise
        # the baseline step by step.
        end = timeline.learning_end
        self._training_blocks = [read(s, min(s + length, end)) for s in starts if s < end]
        if not config.defences.fixed_baselines:
            self._training_blocks += [block for block in recent if block.end > end]
        self._reader.keep_only([*recent, *self._training_blocks])
        if not config.baseline_multiple:
            self._training_blocks = []
        if self._training_blocks and self.has_days:
            # A day with less history before it would be scored against too few baselines.
            recent = [b for b in recent if timeline.seconds(0, b.start) >= 20 * HOUR_SECONDS]
        self.holdout = [b for b in recent if timeline.seconds(b.start, b.end)] or recent
        self.counted = np.array([block.start >= timeline.recent_start for block in self.holdout])

    def _traffic_shares(self) -> np.ndarray:
        """Return each client's share of the traffic in the training blocks.

        A client with a benign verdict gets its share of the recent days if that is larger. With no
        training traffic, every client gets its recent share.
        """
        clients = self._reader.clients
        training_blocks, recent = (
            client_caps.traffic_shares(blocks, len(clients), MIN_VALUES["domain"])
            for blocks in (self._training_blocks, self.holdout)
        )
        if not training_blocks.any():
            return recent
        judged_benign = [
            clients[k]
            for verdict_baseline in self._baselines.verdict_baselines
            if (k := verdict_baseline.key) in clients
        ]
        training_blocks[judged_benign] = np.maximum(training_blocks, recent)[judged_benign]
        return training_blocks

    def _training_blocks_for(self, block: Block) -> list[int]:
        """Return the indexes of the training blocks whose baselines a held-out block meets.

        These are the earlier days or, when blocks are shorter than a day, all the other blocks.
        """
        starts = enumerate(other.start for other in self._training_blocks)
        return [n for n, s in starts if (s < block.start if self.has_days else s != block.start)]

    def _with_baselines(self, view: View, number: int, rows: FeatureRows) -> HoldoutRows:
        """Return rows of the held-out block at index `number`, with their baseline limits."""
        block = self.holdout[number]
        own = self._baselines.for_rows(rows, view, self._training_blocks_for(block)).astype(float)
        return HoldoutRows(
            *(rows.features.astype(float), (self._config.baseline_multiple or 0) * own),
            *(own.sum(axis=1) > 0, rows.weights, rows.keys, np.full(len(own), number)),
            block.major_clients.for_keys(rows.keys),
        )

    def _hold_out(self, views: Sequence[View]) -> CalibrationSet:
        """Build the calibration set for the views of one kind of key."""
        config, holdout, kind = self._config, self.holdout, views[0].key
        least = MIN_VALUES[kind] if config.baseline_multiple else -1
        is_large = [
            np.logical_or.reduce(
                [may_be_flagged(v, block.peaks[v.name].features, least) for v in views]
            )
            for block in holdout
        ]
        peaks, windows = [], []
        for view in views:
            parts = [
                self._with_baselines(view, number, rows)
                for number, block in enumerate(holdout)
                for sample in [block.samples[view.name]]
                for rows in (
                    block.peaks[view.name][is_large[number]],
                    sample[may_be_flagged(view, sample.features, least)],
                )
            ]
            peaks.append(HoldoutRows.join(parts[::2]))
            windows.append(
                (rows := HoldoutRows.join(parts[1::2]))[may_be_flagged(view, rows.excess, least)]
            )
        matters = np.logical_or.reduce(
            [may_be_flagged(v, rows.excess, least) for v, rows in zip(views, peaks, strict=True)]
        )
        starts = [block.start for block in holdout]
        cap = config.defences.client_share if config.baseline_multiple else None
        return CalibrationSet(
            views,
            [rows[matters] for rows in peaks],
            windows,
            np.array([[block.samples[v.name].weights.sum() for block in holdout] for v in views]),
            np.array([self.timeline.seconds(b.start, b.end, kind) for b in holdout]),
            np.diff(starts, prepend=starts[0]) == DAY_SECONDS,
            client_caps.caps(self._shares, cap),
            self._cover,
        )

    def _cover(self, view: View) -> Sample:
        """Return the held-out windows that the attacker could hide among."""
        parts = []
        for block in self.holdout:
            rows = block.samples[view.name]
            if self._training_blocks:
                own = self._baselines.for_rows(rows, view, self._training_blocks_for(block))
                rows = rows[own.sum(axis=1) > 0]
            parts.append((rows.features[:, view.columns].astype(float), rows.weights))
        return Sample(*map(np.concatenate, zip(*parts, strict=True)))

    def _budget(self, kind: KeyKind, spent: float) -> float | None:
        """Return a kind of key's daily incident budget. The last kind gets all that is unspent."""
        if (budget := self._config.incidents_per_day) is None:
            return None
        return budget - spent if kind == list(self._benign)[-1] else CLIENT_VIEWS_SHARE * budget

    def since_step_up(self, blocks: np.ndarray) -> np.ndarray:
        """Return a mask of blocks without those from before the last sharp rise in traffic.

        The quieter days before the rise must not dilute the false incidents of the days since.
        """
        return blocks & (np.arange(len(blocks)) >= (self.step_up or 0))

    def model(self, blocks: np.ndarray | None = None) -> Model:
        """Return a model calibrated on a mask of the held-out blocks, by default `counted`.

        Return the starter if the history is too short for every view.
        """
        if not self.views:
            return replace(Model.load(STARTER_PATH), learning=self.learning)
        config, spent, beyond = self._config, 0.0, np.zeros(len(self._shares))
        periods = [self.counted if blocks is None else blocks]
        if self.step_up:
            periods.append(self.since_step_up(periods[0]))
        rules: dict[str, Rule] = {}
        smoothing = SMOOTHED if config.baseline_multiple else UNSMOOTHED
        for kind, benign in self._benign.items():
            budget = self._budget(kind, spent)
            estimators = [
                FalsePositiveEstimator(benign, period, config, budget, smoothing)
                for period in periods
            ]
            ratio = config.cover_ratio if kind == "domain" and config.baseline_multiple else 1.0
            least = MIN_VALUES[kind] if config.baseline_multiple else None
            solved = calibrate(benign, estimators, least, ratio)
            rules |= {rule.view.name: rule for rule in solved}
            spent += max(estimator.expected_false_positives(solved) for estimator in estimators)
            beyond += estimators[-1].beyond_caps(solved)
        clients, min_reported = (
            list(self._reader.clients),
            _MIN_REPORTED_EXCESS * (config.incidents_per_day or 0),
        )
        learning = replace(
            self.learning,
            expected_incidents_per_day=spent,
            capped_clients={
                clients[number].hex(): float(beyond[number])
                for number in np.argsort(-beyond)[:10]
                if beyond[number] > min_reported
            },
            to_review=self._baselines.to_review(self.views),
        )
        return Model(
            tuple(rules[view.name] for view in self.views),
            config.draw,
            config.baseline_multiple or 0.0,
            *self._baselines.for_model(self.views),
            learning,
        )

    def expected(self, model: Model, blocks: np.ndarray) -> tuple[float, float]:
        """Return a model's expected false incidents a day on some blocks, and the blocks' days."""
        rules, total = {rule.view.name: rule for rule in model.rules}, 0.0
        for kind, benign in self._benign.items():
            estimator = FalsePositiveEstimator(
                benign, blocks, self._config, self._budget(kind, 0), UNSMOOTHED
            )
            total += estimator.incidents([rules[view.name] for view in benign.views])
        return total, estimator.days
