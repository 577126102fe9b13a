"""What an attacker who knows the model, but not the secret, can still move. See docs/bound.md."""

import math
from dataclasses import dataclass

import numpy as np

from dnsguard.core.health import Health
from dnsguard.core.keys import KEY_KINDS, KeyKind
from dnsguard.core.times import DAY_SECONDS
from dnsguard.core.windows import BYTES, FEATURES
from dnsguard.model.model import CERTAIN_MULTIPLE, Model, Rule

UNCHARGED_BYTES = 1  # In each window, by choosing when to stop.
_HARMLESS_EVICTION = 0.1  # As a share of what a domain may carry in a window.
_LISTED = 5


@dataclass(frozen=True)
class Bounds:
    """In bytes a day. None where no active view bounds it."""

    leak: float | None = None  # Through one domain with no baseline.
    view: str | None = None  # That gives it.
    certain: float | None = None
    certain_in_a_window: float | None = None
    certain_burst: float | None = None
    ramping: float | None = None
    median_cover: float | None = None
    widest_covers: tuple[tuple[bytes, float], ...] = ()
    new_client: float | None = None  # Through any number of domains with no baseline.
    ordinary_client: float | None = None  # Nine in ten of those with a baseline are within it.
    widest_clients: tuple[tuple[bytes, float], ...] = ()

    def is_degraded(self, health: Health) -> bool:
        in_a_window = (self.certain_in_a_window or math.inf) / CERTAIN_MULTIPLE
        is_evicting = health.largest_evicted_bytes > _HARMLESS_EVICTION * in_a_window
        return health.lost_packets > 0 or is_evicting


def _windows_a_day(rule: Rule) -> float:
    return DAY_SECONDS / rule.view.seconds


def _bounding_rules(model: Model, kind: KeyKind) -> dict[int, Rule]:
    return {
        index: rule
        for index, rule in enumerate(model.rules)
        if rule.view.key == kind and rule.view.reward == ("bytes",) and rule.value is not None
    }


def _under_cover(rule: Rule, allowances: np.ndarray) -> np.ndarray:
    """The most that amount times the chance of passing reaches, if the cover itself is silent.

    More traffic never lowers the probability, so on each step of a grid the larger amount with the
    smaller amount's chance is an upper limit.
    """
    assert rule.value and rule.cover_value
    if not rule.net:
        return allowances + rule.cover_value
    amounts = np.geomspace(rule.value, CERTAIN_MULTIPLE * rule.cover_value, 400)
    features = np.zeros((len(amounts), len(FEATURES)))
    features[:, BYTES] = amounts
    passing = 1 - rule.probability(features, 0 * features, np.ones(len(amounts), bool))
    most = allowances + rule.value
    for amount, chance in zip(amounts[1:], passing, strict=False):
        most = np.maximum(most, (allowances + amount) * chance)
    return most


def daily_bounds(model: Model, kind: KeyKind, rows: np.ndarray) -> np.ndarray:
    """For the keys in these rows of the baselines, where -1 is a key with none. It may be inf."""
    least = np.full(len(rows), np.inf)
    for index, rule in _bounding_rules(model, kind).items():
        covered = _under_cover(rule, model.baseline_limits(index, rows, BYTES))
        in_a_window = np.where(rows < 0, rule.value or 0, covered) + UNCHARGED_BYTES
        least = np.minimum(least, _windows_a_day(rule) * in_a_window)
    return least


def baselines_by_bound(model: Model, kind: KeyKind) -> tuple[np.ndarray, np.ndarray]:
    """The baseline rows of this kind of key, and their daily bounds."""
    rows = np.flatnonzero([key[0] == KEY_KINDS.index(kind) for key in model.keys])
    daily = daily_bounds(model, kind, rows)
    order = np.argsort(-daily, kind="stable")
    return rows[order], daily[order]


def _familiar(
    model: Model, kind: KeyKind, quantile: float
) -> tuple[float | None, tuple[tuple[bytes, float], ...]]:
    """The bound at a quantile of the keys with a baseline, and the widest of them."""
    rows, daily = baselines_by_bound(model, kind)
    if not len(rows) or not _bounding_rules(model, kind):
        return None, ()
    widest = tuple((model.keys[row], float(daily[i])) for i, row in enumerate(rows[:_LISTED]))
    return float(np.quantile(daily, quantile, method="inverted_cdf")), widest


def bounds_of(model: Model) -> Bounds:
    rules = _bounding_rules(model, "domain").values()
    if not rules:
        return Bounds()
    rule = min(rules, key=lambda rule: _windows_a_day(rule) * (rule.value or 0))
    windows, value, no_row = _windows_a_day(rule), rule.value or 0, np.array([-1])
    leak = float(daily_bounds(model, "domain", no_row)[0])
    new_client = float(daily_bounds(model, "client", no_row)[0])
    median_cover, widest_covers = _familiar(model, "domain", 0.5)
    ordinary_client, widest_clients = _familiar(model, "client", 0.9)
    bursts = [r.view.certain_burst for r in model.rules if r.view.key == "domain"]
    return Bounds(
        leak=leak,
        view=rule.view.name,
        certain=windows * CERTAIN_MULTIPLE * value,
        certain_in_a_window=CERTAIN_MULTIPLE * value,
        certain_burst=min(filter(None, bursts), default=None),
        # He keeps what he sends before his draw is beaten: the integral of V / x up to certainty.
        ramping=leak + value * math.log(CERTAIN_MULTIPLE),
        median_cover=median_cover,
        widest_covers=widest_covers,
        new_client=new_client if new_client < math.inf else None,
        ordinary_client=ordinary_client,
        widest_clients=widest_clients,
    )
