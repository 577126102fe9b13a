"""Estimate the false incidents and flagged windows that rules would give on held-out traffic.

A block is a stretch of history that is read as one: a day, or six hours while the history is short.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dnsguard.config import Config
from dnsguard.core.times import DAY_SECONDS
from dnsguard.model.model import Rule
from dnsguard.train.holdout import MAX_DEVIATIONS, CalibrationSet, HoldoutRows

# Pairs of a jitter, in standard deviations, and a weight. The three stand in for the log-normal
# jitter that the nets are trained on: a key also counts at half and at twice its excess.
SMOOTHED = ((-MAX_DEVIATIONS, 0.25), (0.0, 0.5), (MAX_DEVIATIONS, 0.25))
UNSMOOTHED = ((0.0, 1.0),)
# A few clients pass their caps by chance alone, so the value may be up to this many times the value
# that the capped count would give.
_LEEWAY = 1.3
_FAR_PAST_CAP = 20  # As a multiple of the cap.
_ROUNDING = 1e-6
# With fewer days of history than this the caps are widened, because one incident would be more than
# a client's share.
_MIN_CAP_DAYS = 3


class FalsePositiveEstimator:
    def __init__(
        self,
        benign: CalibrationSet,
        blocks: np.ndarray,
        config: Config,
        per_day: float | None,
        smoothing: Sequence[tuple[float, float]],
    ) -> None:
        """`blocks` is a mask of the blocks to count, and `per_day` is the daily incident budget."""
        self._phi, self._per_day = config.phi, per_day
        self._is_per_key, self._sizes = config.draw == "day", len(smoothing)
        self.days = max(benign.seconds[blocks].sum(), 1) / DAY_SECONDS
        caps = benign.caps * max(_MIN_CAP_DAYS * DAY_SECONDS / max(benign.seconds.sum(), 1), 1)
        self._caps = np.where(caps < 1, caps, np.inf)
        self._window_counts = benign.window_counts[:, blocks].sum(axis=1)
        self.windows = [rows[blocks[rows.blocks]] for rows in benign.windows]
        self.peaks = [
            HoldoutRows.join(
                [
                    replace(rows.jittered(deviations), weights=share * blocks[rows.blocks])
                    for deviations, share in smoothing
                ]
            )
            for rows in benign.peaks
        ]
        rows = benign.peaks[0]
        self._is_counted, self._major_clients = blocks[rows.blocks], rows.major_clients
        # A key that was flagged in the block before has its incident already. One that is flagged
        # in the first block and again in the second was there before the history began.
        is_first = (rows.blocks == 0) & np.append(benign.follows, False)[1]
        places = rows.blocks.astype(np.int64) << 32 | rows.keys  # They are in ascending order.
        wanted = places + np.where(is_first, 2**32, -(2**32))
        self._neighbours = np.minimum(np.searchsorted(places, wanted), len(places) - 1)
        self._has_neighbour = (benign.follows[rows.blocks] | is_first) & (
            places[self._neighbours] == wanted
        )

    def budget_shares(self, chances: np.ndarray) -> np.ndarray:
        """Return the share of the budget that flagging each peak costs, given their chances."""
        budget = (self._per_day or np.inf) * self.days
        costs = self._is_counted * (1 - self._has_neighbour * chances[self._neighbours])
        factors = self._cap_factors(costs * chances, self._major_clients, budget)
        # A client far past its cap costs its share whatever the rooms are, so must not steer them.
        return costs * factors * np.minimum(_FAR_PAST_CAP * factors, 1) / budget

    def _openings(self, rules: Sequence[Rule]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return pairs of arrays: each row's expected new incidents, and its major clients."""
        if not self._is_per_key:
            return self._flagged(rules)
        chances = np.max(list(map(HoldoutRows.probability, self.peaks, rules)), axis=0)
        chances = chances.reshape(self._sizes, -1)
        chances = chances * (1 - self._has_neighbour * chances[:, self._neighbours])
        return [(chances.ravel() * self.peaks[0].weights, self.peaks[0].major_clients)]

    def _flagged(self, rules: Sequence[Rule]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return for each view each row's expected flagged windows, and its major clients."""
        pairs = zip(self.windows, rules, strict=True)
        return [(rows.probability(rule) * rows.weights, rows.major_clients) for rows, rule in pairs]

    def _by_client(self, costs: np.ndarray, major_clients: np.ndarray) -> np.ndarray:
        """Return each client's sum of the costs of the rows in which it is a major client."""
        weights = np.repeat(costs, major_clients.shape[1])
        return np.bincount(major_clients.ravel() % len(self._caps), weights, len(self._caps))

    def _cap_factors(
        self, costs: np.ndarray, major_clients: np.ndarray, budget: float
    ) -> np.ndarray:
        """Return each row's factor that keeps all of its major clients within their caps."""
        with np.errstate(divide="ignore"):
            factors = self._caps * budget / self._by_client(costs, major_clients)
        return np.minimum(factors[major_clients].min(axis=1), 1)

    def _capped_total(self, costs: np.ndarray, major_clients: np.ndarray, budget: float) -> float:
        """Return the sum of the costs, with no client counted past its cap's share of `budget`."""
        major_clients, costs = major_clients[costs > 0], costs[costs > 0]
        return float(costs @ self._cap_factors(costs, major_clients, budget))

    def incidents(self, rules: Sequence[Rule]) -> float:
        """Return the expected false incidents a day, with no client counted past its cap."""
        budget = (self._per_day or np.inf) * self.days
        return sum(self._capped_total(*part, budget) for part in self._openings(rules)) / self.days

    def expected_false_positives(self, rules: Sequence[Rule]) -> float:
        """Return the expected false incidents a day, capping clients only if over budget."""
        total = float(sum(costs.sum() for costs, _ in self._openings(rules)) / self.days)
        return (
            total if total <= (self._per_day or np.inf) * (1 + _ROUNDING) else self.incidents(rules)
        )

    def beyond_caps(self, rules: Sequence[Rule]) -> np.ndarray:
        """Return each client's false incidents a day beyond its cap.

        All are 0 if the budget holds with no caps.
        """
        spent = sum(self._by_client(*part) for part in self._openings(rules)) / self.days
        beyond = np.maximum(spent - self._caps * (self._per_day or np.inf), 0)[:-1]
        return beyond * (self.expected_false_positives(rules) == self.incidents(rules))

    def is_within_budget(self, rules: Sequence[Rule], share: float = 1.0) -> bool:
        """Return whether the rules keep within `share` of the incident budget and of phi.

        Rules pass if they do so with no client capped, or if rules that are `_LEEWAY` times tighter
        do so with the caps.
        """
        if self._is_within(rules, share, np.inf):
            return True
        tighter = [rule.scaled(1 / _LEEWAY) for rule in rules]
        return bool(np.isfinite(self._caps).any()) and self._is_within(tighter, share, 1)

    def _is_within(self, rules: Sequence[Rule], share: float, cap_scale: float) -> bool:
        """Return whether the rules keep both budgets. An infinite `cap_scale` lifts the caps."""
        if self._per_day is not None:
            budget = share * self._per_day * self.days
            if (
                sum(self._capped_total(*part, cap_scale * budget) for part in self._openings(rules))
                > budget
            ):
                return False
        budgets = share * self._phi * self._window_counts
        return all(
            self._capped_total(*part, cap_scale * budget) <= budget
            for part, budget in zip(self._flagged(rules), budgets, strict=True)
            if budget
        )

    def budgeted_rows(self, view: int) -> HoldoutRows:
        """Return a view's rows that the budget counts: peaks if by key and day, else windows."""
        is_by_keys = self._per_day is not None and self._is_per_key
        rows = (self.peaks if is_by_keys else self.windows)[view]
        return rows[rows.weights > 0]
