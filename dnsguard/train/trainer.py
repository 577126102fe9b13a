"""Train a model from the stored history: learn its baselines and calibrate its rules.

A block is a stretch of history that is read as one: a day, or six hours while the history is short.
Withheld traffic was flagged and has no verdict yet, so it gives no baseline. A key's room is the
most bytes that an attacker can expect to move through it undetected in one window of a view.
"""

import functools
import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dnsguard.config import Config
from dnsguard.core.keys import KEY_KINDS, KeyKind
from dnsguard.core.times import DAY_SECONDS, HOUR_SECONDS
from dnsguard.core.windows import FEATURES
from dnsguard.game import Sample
from dnsguard.model.context_net import Contexts
from dnsguard.model.model import STARTER_PATH, Model, Rule
from dnsguard.model.views import View
from dnsguard.store.feedback import FOREVER
from dnsguard.store.store import Store
from dnsguard.store.timeline import SHORT_BLOCK, Timeline, learning_state
from dnsguard.train import client_caps
from dnsguard.train.baselines import Baselines
from dnsguard.train.calibration import Calibration, has_context
from dnsguard.train.contexts import MIN_ROOMS, Histories
from dnsguard.train.covers import covers
from dnsguard.train.dataset import Block, HistoryReader
from dnsguard.train.false_positives import SMOOTHED, UNSMOOTHED, FalsePositiveEstimator
from dnsguard.train.first_days import with_waiting_views
from dnsguard.train.holdout import CalibrationSet, hold_out
from dnsguard.train.withheld import Withheld, withheld_traffic

CLIENT_VIEWS_SHARE = 0.1  # The client views' share of the incident budget.
_DAYS_FOR_DAY_BLOCKS = 2.85
# A client is named in the model if it is past its cap by more than this share of the budget.
_MIN_REPORTED_EXCESS = 0.02
_KEYS_AT_ONCE = 2**16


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
        withheld = withheld_traffic(store) if config.baseline_multiple else []
        later_days = self._read_blocks(withheld)
        self._baselines = Baselines(
            store, config, self._reader, self._training_blocks, later_days, timeline.end
        )
        # Within a day, a flagged key that goes on as before is one incident, and no sign that more
        # will come. So short blocks are scored against histories with nothing withheld.
        self._holdout_baselines = self._baselines
        if withheld and not self.has_days:
            spans = [(block.start, block.end) for block in self._training_blocks]
            whole = [self._reader.block(*span, (), timeline.warm_up_cutoff) for span in spans]
            self._holdout_baselines = Baselines(
                store, config, self._reader, whole, [], timeline.end
            )
        self._known = self._baselines.known_keys(self.views)
        self._keys = list(self._reader.keys)
        self._shares = self._traffic_shares()
        self.step_up = (
            client_caps.last_step_up(self.holdout, self._shares) if self.has_days else None
        )
        kinds: list[KeyKind] = ["client", "domain"]
        self.benign = {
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

    def _read_blocks(self, withheld: Sequence[Withheld]) -> list[Block]:
        """Read the training and held-out blocks. Return the days that give provisional baselines.

        Withheld traffic stays in the held-out blocks, because a model that never saw its own false
        incidents would grow tighter with every retrain.
        """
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
        self._training_blocks, later = [], []
        if config.baseline_multiple:
            self._training_blocks = [
                read(s, min(s + length, end), withheld=withheld) for s in starts if s < end
            ]
            later = [block for block in recent if block.end > end]
        if not config.defences.fixed_baselines:
            self._training_blocks += [read(b.start, b.end, lost, withheld=withheld) for b in later]
        self._reader.keep_only([*recent, *self._training_blocks])
        if self._training_blocks and self.has_days:
            # A day with less history before it would be scored against too few baselines.
            recent = [b for b in recent if timeline.seconds(0, b.start) >= 20 * HOUR_SECONDS]
        self.holdout = [b for b in recent if timeline.seconds(b.start, b.end)] or recent
        self.counted = np.array([block.start >= timeline.recent_start for block in self.holdout])
        gives_age = self.has_days and config.defences.fixed_baselines
        if not gives_age or not has_context(self.views, config):
            return []
        return [self._reader.without(block, withheld) for block in later if block.start >= end]

    def _traffic_shares(self) -> np.ndarray:
        """Return each client's share of the traffic in the training blocks.

        A client with a benign verdict gets its share of the recent days if that is larger. With no
        training traffic, every client gets its recent share.
        """
        clients = self._reader.clients
        learned, recent = (
            client_caps.traffic_shares(blocks, len(clients), MIN_ROOMS["domain"])
            for blocks in (self._training_blocks, self.holdout)
        )
        if not learned.any():
            return recent
        judged_benign = [
            clients[k]
            for verdict_baseline in self._baselines.verdict_baselines
            if (k := verdict_baseline.key) in clients
        ]
        learned[judged_benign] = np.maximum(learned, recent)[judged_benign]
        return learned

    def _training_blocks_for(self, block: Block) -> list[int]:
        """Return the indexes of the training blocks whose baselines a held-out block meets.

        These are the earlier days or, when blocks are shorter than a day, all the other blocks.
        """
        starts = enumerate(other.start for other in self._training_blocks)
        return [n for n, s in starts if (s < block.start if self.has_days else s != block.start)]

    def _histories(
        self, view: View, block: Block, keys: np.ndarray
    ) -> tuple[Histories, np.ndarray]:
        """Return keys' histories without a held-out block, and their verdicts' baselines."""
        histories = self._holdout_baselines.histories(
            view, keys, self._training_blocks_for(block), block.start
        )
        return histories, self._baselines.by_verdict(view, keys)

    def _hold_out(self, views: Sequence[View]) -> CalibrationSet:
        config = self._config
        seconds = [self.timeline.seconds(b.start, b.end, views[0].key) for b in self.holdout]
        cap = config.defences.client_share if config.baseline_multiple else None
        caps = client_caps.caps(self._shares, cap)
        return hold_out(views, self.holdout, self._histories, config, np.array(seconds), caps)

    def _windows_of(self, view: View) -> Sample:
        """Return the held-out windows, which the paper's attacker hides among."""
        samples = [block.samples[view.name] for block in self.holdout]
        parts = [(rows.features[:, view.columns].astype(float), rows.weights) for rows in samples]
        return Sample(*map(np.concatenate, zip(*parts, strict=True)))

    def known_histories(self, view: View) -> Histories:
        histories = self._baselines.histories(view, self._known)
        return histories[histories.has_history]

    def covers(self, view: View) -> tuple[Contexts, np.ndarray]:
        """Return the contexts that the game's attacker may choose from, with their weights."""
        return covers(view, self.known_histories(view), self._config)

    def _solve(self, calibration: Calibration, views: Sequence[View]) -> list[Rule]:
        """Return the rules for the views of one kind of key, by the solver that suits them."""
        if has_context(views, self._config):
            return calibration.with_context(self.covers, Model.load(STARTER_PATH))
        if self._config.baseline_multiple:
            return calibration.by_formula()
        return calibration.as_in_paper(self._windows_of)

    def _with_keys(self, model: Model) -> Model:
        """Return the model with the known keys, their baselines and their rooms."""
        keys, shape = [self._keys[n] for n in self._known], (len(self._known), len(model.rules))
        baselines, rooms = (np.zeros((*shape, size), np.float32) for size in (len(FEATURES), 2))
        kinds, provisional = np.array([key[0] for key in keys], int), set[bytes]()
        for index, rule in enumerate(model.rules):
            own = np.flatnonzero(kinds == KEY_KINDS.index(rule.view.key))
            for rows in np.array_split(own, len(own) // _KEYS_AT_ONCE + 1):
                histories = self._baselines.histories(rule.view, self._known[rows])
                baselines[rows, index] = histories.baselines
                provisional.update(keys[row] for row in rows[histories.is_provisional])
                if rule.context_net:
                    rooms[rows, index] = rule.context_net(
                        histories.contexts(rule.view, self._config)
                    )
        return replace(
            model, keys=keys, baselines=baselines, rooms=rooms, provisional=frozenset(provisional)
        )

    def _budget(self, kind: KeyKind, spent: float) -> float | None:
        """Return a kind of key's daily incident budget. The last kind gets all that is unspent."""
        if (budget := self._config.incidents_per_day) is None:
            return None
        return budget - spent if kind == list(self.benign)[-1] else CLIENT_VIEWS_SHARE * budget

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
        for kind, benign in self.benign.items():
            budget = self._budget(kind, spent)
            estimators = [
                FalsePositiveEstimator(benign, period, config, budget, smoothing)
                for period in periods
            ]
            solved = self._solve(Calibration(benign, estimators, config), benign.views)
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
        in_order = tuple(rules[view.name] for view in self.views)
        model = Model(in_order, config.draw, config.baseline_multiple or 0.0, learning=learning)
        histories_in = functools.partial(self._baselines.histories, keys=self._known)
        model = with_waiting_views(self._with_keys(model), config.views, histories_in)
        return model.for_ranking(config.popular_domains)

    def expected(self, model: Model, blocks: np.ndarray) -> tuple[float, float]:
        """Return a model's expected false incidents a day on some blocks, and the blocks' days."""
        rules, total = {rule.view.name: rule for rule in model.rules}, 0.0
        for kind, benign in self.benign.items():
            estimator = FalsePositiveEstimator(
                benign, blocks, self._config, self._budget(kind, 0), UNSMOOTHED
            )
            total += estimator.incidents([rules[view.name] for view in benign.views])
        return total, estimator.days
