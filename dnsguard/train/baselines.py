"""Learn each key's history, and from it the baseline: its largest window in training.

A block is a stretch of history that is read as one: a day, or six hours while the history is short.
The reward is what the attacker gains from a window, usually its bytes. A provisional baseline is
one that a domain earns after the learning period, by being seen unflagged on several days. Withheld
traffic was flagged and has no verdict yet, so it gives no baseline.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dnsguard.config import Config
from dnsguard.core.windows import BYTES, FEATURES
from dnsguard.features.qname import tiers_of
from dnsguard.model.views import View
from dnsguard.store.feedback import FOREVER
from dnsguard.store.store import Store
from dnsguard.train.contexts import MIN_ROOMS, Histories, min_room
from dnsguard.train.dataset import Block, HistoryReader
from dnsguard.train.decay import Absences
from dnsguard.train.review import MAX_TO_REVIEW, from_few_clients, most_anomalous_first
from dnsguard.train.screen import screened
from dnsguard.train.verdict_baselines import finalized

# The daemon holds every baseline in memory, so a flood must not add them without limit.
MAX_BASELINES = 2**18
# A domain that first comes after the learning period gets a provisional baseline once it has been
# seen on so many of the recent days without being flagged.
_MIN_PROVISIONAL_DAYS = 3
_SMALLEST, _BLOCKS = len(FEATURES), len(FEATURES) + 1  # The further columns of a summary.


class Baselines:
    def __init__(
        self,
        store: Store,
        config: Config,
        reader: HistoryReader,
        training_blocks: Sequence[Block],
        later_days: Sequence[Block],
        end: int,
    ) -> None:
        """Work out the baselines as they stand at `end`. Only `save` writes to the state.

        `later_days` are the recent days after the learning period, without withheld traffic.
        """
        self._later_days = later_days
        self._store, self._reader, self._training_blocks = store, reader, training_blocks
        by_verdict = [finalized(store, each, end) for each in store.feedback.verdict_baselines()]
        self._verdict_keys = reader.keys.numbers_for([each.key for each in by_verdict])
        self._keys = list(reader.keys)
        self._tiers = tiers_of(self._keys, config.popular_domains)
        self._peaks = {
            v.name: [block.peaks[v.name] for block in training_blocks] for v in config.views
        }
        if config.defences.screen and training_blocks:
            self._peaks = {
                view.name: screened(self._peaks[view.name], store.secret, min_room(view))
                for view in config.views
            }
        self._weights = np.zeros(len(self._keys), np.float32)
        for block in training_blocks:
            self._weights[block.major_clients.keys] = 1
        known = np.flatnonzero(self._weights)
        self._absences = Absences(
            store,
            [self._keys[number] for number in (*known.tolist(), *self._verdict_keys)],
            np.array([0] * len(known) + [each.id for each in by_verdict], np.int64),
            end,
        )
        self._weights[known], left = np.split(self._absences.weights(), [len(known)])
        self.verdict_baselines = [
            replace(each, weight=weight)
            for each, weight in zip(by_verdict, left.tolist(), strict=True)
        ]
        self._summaries: dict[bool, tuple[str, list[int], np.ndarray]] = {}

    def save(self) -> None:
        """Store the keys' absences, and the verdicts' baselines as they now stand."""
        self._absences.save()
        with self._store.transaction():
            for each in self.verdict_baselines:
                self._store.feedback.update_verdict_baseline(each)

    def _summary(self, view: View, blocks: list[int], *, is_later: bool = False) -> np.ndarray:
        """Return a row for each key, from the training blocks or later days at these indexes.

        A row has the maximum of each feature, the smallest reward, and the number of blocks.
        """
        # Each held-out day asks for more blocks than the one before, so the last result is
        # extended.
        name, done, summary = self._summaries.get(is_later, ("", [], np.empty(0)))
        if name != view.name or blocks[: len(done)] != done:
            done, summary = [], np.zeros((len(self._keys), _BLOCKS + 1), np.float32)
        for number in blocks[len(done) :]:
            peaks = (
                self._later_days[number].peaks[view.name]
                if is_later
                else self._peaks[view.name][number]
            )
            rows, rewards = summary[peaks.keys], view.reward_of(peaks.features)
            rows[:, :_SMALLEST] = np.maximum(rows[:, :_SMALLEST], peaks.features)
            least = np.minimum(rows[:, _SMALLEST], rewards)
            rows[:, _SMALLEST] = np.where(rows[:, _BLOCKS], least, rewards)
            rows[:, _BLOCKS] += 1
            summary[peaks.keys] = rows
        self._summaries[is_later] = view.name, blocks, summary
        return summary

    def histories(
        self, view: View, keys: np.ndarray, blocks: list[int] | None = None, until: int = FOREVER
    ) -> Histories:
        """Return some keys' histories in the training blocks at these indexes, by default in all.

        A domain that has none there may have a provisional one, from the later days up to `until`.
        """
        blocks = list(range(len(self._training_blocks))) if blocks is None else blocks
        rows = self._summary(view, blocks)[keys]
        rows[:, :_BLOCKS] *= self._weights[keys, None]
        rows[:, _BLOCKS] *= (self._weights[keys] > 0) / np.float32(max(len(blocks), 1))
        days = [number for number, day in enumerate(self._later_days) if day.end <= until]
        is_provisional = np.zeros(len(keys), bool)
        if view.key == "domain" and len(days) >= _MIN_PROVISIONAL_DAYS:
            later = self._summary(view, days, is_later=True)[keys]
            is_provisional = (rows[:, _BLOCKS] == 0) & (later[:, _BLOCKS] >= _MIN_PROVISIONAL_DAYS)
            # Later traffic must not raise the baseline that a verdict gave.
            is_provisional &= ~np.isin(keys, self._verdict_keys)
            later[:, _BLOCKS] /= len(days)
            rows[is_provisional] = later[is_provisional]
        return Histories(
            rows[:, :_SMALLEST],
            rows[:, _SMALLEST],
            rows[:, _BLOCKS],
            is_provisional,
            self._tiers[keys],
        )

    def by_verdict(self, view: View, keys: np.ndarray) -> np.ndarray:
        """Return the baselines that benign verdicts give some keys, with zeros for the others."""
        baselines = np.zeros((len(keys), len(FEATURES)))
        for row in np.flatnonzero(np.isin(self._verdict_keys, keys)):
            is_same_key, own = keys == self._verdict_keys[row], self.verdict_baselines[row]
            baselines[is_same_key] = np.maximum(baselines[is_same_key], own.baseline(view))
        return baselines

    def known_keys(self, views: Sequence[View]) -> np.ndarray:
        """Return the numbers of the keys that a model holds: the widest, if there are too many.

        Baselines from verdicts are left out, because they are applied to whichever model is active.
        """
        every = np.arange(len(self._keys))
        is_known, sizes = np.zeros(len(every), bool), np.zeros(len(every))
        for view in {view.key: view for view in sorted(views, key=lambda v: v.seconds)}.values():
            baselines = self.histories(view, every).baselines
            is_known |= baselines.any(axis=1)
            sizes = np.maximum(sizes, baselines[:, BYTES])
        known = np.flatnonzero(is_known)
        return np.sort(known[np.argsort(-sizes[known], kind="stable")[:MAX_BASELINES]])

    def to_review(self, views: Sequence[View]) -> dict[str, list[str]]:
        """Return the most anomalous domain baselines whose bytes came from one or two clients.

        The result maps each domain's key to those clients' keys, all in hex, most anomalous first.
        """
        longest = max(
            (v for v in views if v.key == "domain"), key=lambda v: v.seconds, default=None
        )
        if not longest or not self._training_blocks:
            return {}
        histories = self.histories(longest, np.arange(len(self._keys)), until=0)
        totals = np.zeros(len(self._keys))
        for block in self._training_blocks:
            totals[block.major_clients.keys] += block.major_clients.totals
        large = np.flatnonzero(histories.has_history & (totals > MIN_ROOMS["domain"]))
        if not len(large):
            return {}
        ranked = large[most_anomalous_first(histories[large], self._store.secret)]
        found = from_few_clients(ranked[: 50 * MAX_TO_REVIEW], self._training_blocks)
        clients = list(self._reader.clients)
        return {
            self._keys[key].hex(): [clients[client].hex() for client in found[key]]
            for key in list(found)[:MAX_TO_REVIEW]
        }
