"""Computes how much an attacker who knows the model, but not the secret, can leak undetected.

See docs/bound.md.
"""

import math
from dataclasses import dataclass

import numpy as np

from dnsguard.core.health import Health
from dnsguard.core.keys import KEY_KINDS, KeyKind
from dnsguard.core.times import DAY_SECONDS
from dnsguard.core.windows import BYTES, FEATURES
from dnsguard.model.model import CERTAIN_MULTIPLE, Model, Rule

UNCHARGED_BYTES = 1  # The attacker can signal this much in each window by choosing when to stop.
_HARMLESS_EVICTION = 0.1  # Evictions up to this share of a domain's bound per window are harmless.
_LISTED_KEYS = 5


@dataclass(frozen=True)
class Bounds:
    """A model's leak bounds, in bytes a day unless noted. None means that no view gives one."""

    leak: float | None = None  # The expected leak through one domain with no baseline.
    view: str | None = None  # The name of the view that gives `leak`.
    certain: float | None = None  # The rate at which an incident is certain.
    certain_in_a_window: float | None = None  # `certain`, in bytes for one window of the view.
    certain_burst: float | None = None  # The burst, in bytes, at which an incident is certain.
    ramping: float | None = None  # The leak of an attacker who speeds up until caught.
    median_cover: float | None = None  # The median bound of the domains with a baseline.
    widest_covers: tuple[tuple[bytes, float], ...] = ()  # The domains with the largest bounds.
    # The bound of a client with no baseline, through any number of domains with no baseline.
    new_client: float | None = None
    ordinary_client: float | None = None  # The 90th percentile bound of clients with a baseline.
    widest_clients: tuple[tuple[bytes, float], ...] = ()  # The clients with the largest bounds.

    def is_degraded(self, health: Health) -> bool:
        """Return whether lost packets or the eviction of a large total weakened the bounds."""
        in_a_window = (self.certain_in_a_window or math.inf) / CERTAIN_MULTIPLE
        is_evicting = health.largest_evicted_bytes > _HARMLESS_EVICTION * in_a_window
        return health.lost_packets > 0 or is_evicting


def _windows_a_day(rule: Rule) -> float:
    return DAY_SECONDS / rule.view.seconds


def _bounding_rules(model: Model, kind: KeyKind) -> dict[int, Rule]:
    """Return, by index, the rules that bound the bytes of one kind of key."""
    return {
        index: rule
        for index, rule in enumerate(model.rules)
        if rule.view.key == kind and rule.view.reward == ("bytes",) and rule.value is not None
    }


def _bound_with_baseline(rule: Rule, limits: np.ndarray) -> np.ndarray:
    """Return the most bytes that an attacker can expect to leak in a window, by baseline limit.

    The worst case is assumed: the key has no benign traffic, so the attacker has the whole limit.
    More traffic never lowers the chance of detection, so on each step of a grid the larger amount
    times the smaller amount's chance of passing is an upper limit.
    """
    assert rule.value and rule.cover_value
    if not rule.net:
        return limits + rule.cover_value
    amounts = np.geomspace(rule.value, CERTAIN_MULTIPLE * rule.cover_value, 400)
    features = np.zeros((len(amounts), len(FEATURES)))
    features[:, BYTES] = amounts
    passing = 1 - rule.probability(features, 0 * features, np.ones(len(amounts), bool))
    most = limits + rule.value
    for amount, chance in zip(amounts[1:], passing, strict=False):
        most = np.maximum(most, (limits + amount) * chance)
    return most


def daily_bounds(model: Model, kind: KeyKind, rows: np.ndarray) -> np.ndarray:
    """Return the daily leak bound, possibly infinite, for each baseline row (-1 for none)."""
    least = np.full(len(rows), np.inf)
    for index, rule in _bounding_rules(model, kind).items():
        covered = _bound_with_baseline(rule, model.baseline_limits(index, rows, BYTES))
        in_a_window = np.where(rows < 0, rule.value or 0, covered) + UNCHARGED_BYTES
        least = np.minimum(least, _windows_a_day(rule) * in_a_window)
    return least


def baselines_by_bound(model: Model, kind: KeyKind) -> tuple[np.ndarray, np.ndarray]:
    """Return the baseline rows of one kind of key and their daily bounds, largest bound first."""
    rows = np.flatnonzero([key[0] == KEY_KINDS.index(kind) for key in model.keys])
    daily = daily_bounds(model, kind, rows)
    order = np.argsort(-daily, kind="stable")
    return rows[order], daily[order]


def _known_key_bounds(
    model: Model, kind: KeyKind, quantile: float
) -> tuple[float | None, tuple[tuple[bytes, float], ...]]:
    """Return a quantile of the bounds of keys with a baseline, and the keys with the largest."""
    rows, daily = baselines_by_bound(model, kind)
    if not len(rows) or not _bounding_rules(model, kind):
        return None, ()
    widest = tuple((model.keys[row], float(daily[i])) for i, row in enumerate(rows[:_LISTED_KEYS]))
    return float(np.quantile(daily, quantile, method="inverted_cdf")), widest


def bounds_of(model: Model) -> Bounds:
    rules = _bounding_rules(model, "domain").values()
    if not rules:
        return Bounds()
    rule = min(rules, key=lambda rule: _windows_a_day(rule) * (rule.value or 0))
    windows, value, no_row = _windows_a_day(rule), rule.value or 0, np.array([-1])
    leak = float(daily_bounds(model, "domain", no_row)[0])
    new_client = float(daily_bounds(model, "client", no_row)[0])
    median_cover, widest_covers = _known_key_bounds(model, "domain", 0.5)
    ordinary_client, widest_clients = _known_key_bounds(model, "client", 0.9)
    bursts = [r.view.certain_burst for r in model.rules if r.view.key == "domain"]
    return Bounds(
        leak=leak,
        view=rule.view.name,
        certain=windows * CERTAIN_MULTIPLE * value,
        certain_in_a_window=CERTAIN_MULTIPLE * value,
        certain_burst=min(filter(None, bursts), default=None),
        # The attacker keeps all that is sent before detection, which adds the integral of V / x
        # from the rule's value V up to the amount at which an incident is certain.
        ramping=leak + value * math.log(CERTAIN_MULTIPLE),
        median_cover=median_cover,
        widest_covers=widest_covers,
        new_client=new_client if new_client < math.inf else None,
        ordinary_client=ordinary_client,
        widest_clients=widest_clients,
    )
