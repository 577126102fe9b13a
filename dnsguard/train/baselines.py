"""Learn baselines: each key's largest window in the training blocks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dnsguard.config import Config
from dnsguard.core.keys import DOMAIN, KeyKind
from dnsguard.core.windows import BYTES, FEATURES
from dnsguard.model.views import View
from dnsguard.store.history import UNKNOWN_CLIENT
from dnsguard.store.store import Store
from dnsguard.train.dataset import Block, FeatureRows, HistoryReader
from dnsguard.train.decay import Absences
from dnsguard.train.screen import screened
from dnsguard.train.verdict_baselines import finalized

# The lowest value of a rule, in bytes. A quiet site's budget would allow less, but an incident over
# a few names would tell an analyst nothing.
MIN_VALUES: dict[KeyKind, float] = {"domain": 100.0, "client": 1000.0}
# The daemon holds every baseline in memory, so a flood must not add them without limit.
MAX_BASELINES = 2**19
_MAX_TO_REVIEW, _TOP_TWO_SHARE = 100, 0.9


class Baselines:
    def __init__(
        self,
        store: Store,
        config: Config,
        reader: HistoryReader,
        training_blocks: Sequence[Block],
        end: int,
    ) -> None:
        """Work out the baselines as they stand at `end`. Only `save` writes to the state."""
        self._store, self._reader, self._training_blocks = store, reader, training_blocks
        by_verdict = [finalized(store, each, end) for each in store.feedback.verdict_baselines()]
        self._verdict_keys = reader.keys.numbers_for([each.key for each in by_verdict])
        self._keys = list(reader.keys)
        self._peaks = {
            v.name: [block.peaks[v.name] for block in training_blocks] for v in config.views
        }
        if config.defences.screen and training_blocks:
            self._peaks = {
                view.name: screened(self._peaks[view.name], store.secret, MIN_VALUES[view.key])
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
        self._last: tuple[str, list[int], np.ndarray] = "", [], np.empty(0)

    def save(self) -> None:
        """Store the keys' absences, and the verdicts' baselines as they now stand."""
        self._absences.save()
        with self._store.transaction():
            for each in self.verdict_baselines:
                self._store.feedback.update_verdict_baseline(each)

    def _learned(self, view: View, blocks: list[int]) -> np.ndarray:
        """Return each key's maximum of each feature, in the training blocks at these indexes."""
        # Each held-out day asks for more blocks than the one before, so the last result is
        # extended.
        name, done, largest = self._last
        if name != view.name or blocks[: len(done)] != done:
            done, largest = [], np.zeros((len(self._keys), len(FEATURES)), np.float32)
        for number in blocks[len(done) :]:
            peaks = self._peaks[view.name][number]
            largest[peaks.keys] = np.maximum(largest[peaks.keys], peaks.features)
        self._last = view.name, blocks, largest
        return largest

    def for_rows(self, rows: FeatureRows, view: View, blocks: list[int]) -> np.ndarray:
        """Return the baselines of these rows' keys, from some training blocks and from verdicts."""
        own = self._learned(view, blocks)[rows.keys] * self._weights[rows.keys, None]
        for row in np.flatnonzero(np.isin(self._verdict_keys, rows.keys)):
            is_same_key = rows.keys == self._verdict_keys[row]
            own[is_same_key] = np.maximum(
                own[is_same_key], self.verdict_baselines[row].baseline(view)
            )
        return own

    def for_model(self, views: Sequence[View]) -> tuple[list[bytes], np.ndarray]:
        """Return the keys and baselines for a model, keeping the widest if there are too many.

        Baselines from verdicts are left out, because they are applied to whichever model is active.
        """
        known, every = np.flatnonzero(self._weights), list(range(len(self._training_blocks)))
        baselines = np.stack([self._learned(view, every)[known] for view in views], axis=1)
        baselines *= self._weights[known, None, None]
        kept = np.flatnonzero(baselines.any(axis=(1, 2)))
        widest = np.argsort(-baselines[kept, :, BYTES].max(axis=1), kind="stable")
        kept = np.sort(kept[widest[:MAX_BASELINES]])
        return [self._keys[number] for number in known[kept].tolist()], baselines[kept]

    def to_review(self, views: Sequence[View]) -> dict[str, list[str]]:
        """Return the widest domain baselines whose bytes came almost all from one or two clients.

        The result maps each domain's key to those clients' keys, all in hex.
        """
        longest = max(
            (v for v in views if v.key == "domain"), key=lambda v: v.seconds, default=None
        )
        if not longest or not self._training_blocks:
            return {}
        every = list(range(len(self._training_blocks)))
        sizes = self._learned(longest, every)[:, BYTES] * self._weights
        widest = np.argsort(-sizes, kind="stable")[: 50 * _MAX_TO_REVIEW]
        widest = widest[sizes[widest] > MIN_VALUES["domain"]]
        totals = dict.fromkeys(widest.tolist(), 0.0)
        amounts: dict[int, dict[int, float]] = {key: {} for key in totals}
        for major_clients in (block.major_clients for block in self._training_blocks):
            rows = np.flatnonzero(np.isin(major_clients.keys, widest))
            columns = (column[rows].tolist() for column in vars(major_clients).values())
            for key, total, clients, shares in zip(*columns, strict=True):
                totals[key] += total
                for client, share in zip(clients, shares, strict=True):
                    if client != UNKNOWN_CLIENT:
                        amounts[key][client] = amounts[key].get(client, 0) + share
        clients, found = list(self._reader.clients), {}
        for key, by_client in amounts.items():
            two = sorted(by_client, key=by_client.__getitem__, reverse=True)[:2]
            if self._keys[key][0] == DOMAIN and (
                sum(by_client[client] for client in two) >= _TOP_TWO_SHARE * totals[key]
            ):
                found[self._keys[key].hex()] = [clients[client].hex() for client in two]
        return dict(list(found.items())[:_MAX_TO_REVIEW])
