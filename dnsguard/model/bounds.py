"""Computes how much an attacker who knows the model, but not the secret, can leak undetected.

See docs/bound.md.

A cover is a domain or client that the attacker sends data through. Here it is a domain with a
baseline. A key's room is the most bytes that an attacker can expect to move through it undetected
in one window of a view. A tier is a domain's class of popularity: unlisted, top million, top 10,000
or reverse zone.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from dnsguard.core.health import Health
from dnsguard.core.keys import KEY_KINDS, KeyKind
from dnsguard.core.tiers import NO_BASELINE_ROWS, TIERS, UNLISTED
from dnsguard.core.times import DAY_SECONDS
from dnsguard.core.windows import BYTES, FEATURES
from dnsguard.model.context_net import CERTAIN_MULTIPLE
from dnsguard.model.model import Model, Rule

UNCHARGED_BYTES = 1  # The attacker can signal this much in each window by choosing when to stop.
_HARMLESS_EVICTION = 0.1  # Evictions up to this share of a domain's bound per window are harmless.
_LISTED_KEYS = 5


@dataclass(frozen=True)
class Bounds:
    """A model's leak bounds, in bytes a day unless noted. None means that no view gives one."""

    leak: float | None = None  # The expected leak through one new, unlisted domain.
    view: str | None = None  # The name of the view that gives `leak`.
    certain: float | None = None  # The rate at which an incident is certain.
    certain_in_a_window: float | None = None  # `certain`, in bytes for one window of the view.
    certain_burst: float | None = None  # The burst, in bytes, at which an incident is certain.
    ramping: float | None = None  # The leak of an attacker who speeds up until caught.
    in_a_window: float | None = None  # `leak`, in bytes for one window of the view.
    # The bound of a domain with no baseline, for each tier but the unlisted one.
    tiers: dict[str, float] = field(default_factory=dict)
    # The `new_bytes` at which an incident is certain, for a new, unlisted domain and a new client.
    certain_new_names: float | None = None
    certain_rotation: float | None = None
    median_cover: float | None = None  # The median bound of the domains with a baseline.
    widest_covers: tuple[tuple[bytes, float], ...] = ()  # The domains with the largest bounds.
    # The bound of a client with no baseline, through any number of domains with no baseline.
    new_client: float | None = None
    ordinary_client: float | None = None  # The 90th percentile bound of clients with a baseline.
    widest_clients: tuple[tuple[bytes, float], ...] = ()  # The clients with the largest bounds.

    def is_degraded(self, health: Health) -> bool:
        """Return whether lost packets or the eviction of a large total weakened the bounds."""
        harmless = _HARMLESS_EVICTION * (self.in_a_window or math.inf)
        is_evicting = health.largest_evicted_bytes > harmless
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


def _bound_under_net(rule: Rule, limits: np.ndarray) -> np.ndarray:
    """Return the most bytes that an attacker can expect to leak under a net, by baseline limit.

    The worst case is assumed: the key has no benign traffic, so the attacker has the whole limit.
    More traffic never lowers the chance of detection, so on each step of a grid the larger amount
    times the smaller amount's chance of passing is an upper limit.
    """
    assert rule.value and rule.cover_value
    amounts = np.geomspace(rule.value, CERTAIN_MULTIPLE * rule.cover_value, 400)
    features = np.zeros((len(amounts), len(FEATURES)))
    features[:, BYTES] = amounts
    passing = 1 - rule.probability(features, 0 * features, np.ones(len(amounts), bool))
    most = limits + rule.value
    for amount, chance in zip(amounts[1:], passing, strict=False):
        most = np.maximum(most, (limits + amount) * chance)
    return most


def daily_bounds(model: Model, kind: KeyKind, rows: np.ndarray) -> np.ndarray:
    """Return the daily leak bound, possibly infinite, for each baseline row."""
    least = np.full(len(rows), np.inf)
    for index, rule in _bounding_rules(model, kind).items():
        offsets, values = model.rooms_at(index, rows).T
        rooms = offsets + values
        if rule.net:
            rooms = np.where(rows < 0, rooms, _bound_under_net(rule, offsets))
        least = np.minimum(least, _windows_a_day(rule) * (rooms + UNCHARGED_BYTES))
    return least


def baselines_by_bound(model: Model, kind: KeyKind) -> tuple[np.ndarray, np.ndarray]:
    """Return the baseline rows of one kind of key and their daily bounds, largest bound first."""
    rows = np.flatnonzero(model.key_kinds == KEY_KINDS.index(kind))
    daily = daily_bounds(model, kind, rows)
    order = np.argsort(-daily, kind="stable")
    return rows[order], daily[order]


def _known_key_bounds(
    model: Model, kind: KeyKind, quantile: float
) -> tuple[float | None, tuple[tuple[bytes, float], ...]]:
    """Return a quantile of the leak bounds of keys with a baseline, and the five largest bounds.

    Bounds are in bytes a day, and each of the five comes after its key. With no such key, or no
    rule that bounds this kind of key, the result is None and an empty tuple.
    """
    rows, daily = baselines_by_bound(model, kind)
    if not len(rows) or not _bounding_rules(model, kind):
        return None, ()
    widest = tuple((model.keys[row], float(daily[i])) for i, row in enumerate(rows[:_LISTED_KEYS]))
    return float(np.quantile(daily, quantile, method="inverted_cdf")), widest


def _certain_new_bytes(model: Model, kind: KeyKind) -> float | None:
    """Return the `new_bytes` at which an incident is certain for a new, unlisted key."""
    for index, rule in enumerate(model.rules):
        if rule.view.key == kind and rule.view.is_of_new_names and rule.value:
            ((offset, value),) = model.rooms_at(index, NO_BASELINE_ROWS[:1]).tolist()
            return float(offset + CERTAIN_MULTIPLE * value)
    return None


def bounds_of(model: Model) -> Bounds:
    """Return a model's leak bounds, which are all empty if no rule bounds a domain's bytes."""
    rules = _bounding_rules(model, "domain")
    if not rules:
        return Bounds()
    index, rule = min(rules.items(), key=lambda r: _windows_a_day(r[1]) * (r[1].value or 0))
    windows, no_row = _windows_a_day(rule), NO_BASELINE_ROWS[:1]
    ((offset, value),) = model.rooms_at(index, no_row).tolist()
    by_tier = dict(
        zip(TIERS, daily_bounds(model, "domain", NO_BASELINE_ROWS).tolist(), strict=True)
    )
    leak, certain = by_tier.pop(TIERS[UNLISTED]), offset + CERTAIN_MULTIPLE * value
    new_client = float(daily_bounds(model, "client", no_row)[0])
    median_cover, widest_covers = _known_key_bounds(model, "domain", 0.5)
    ordinary_client, widest_clients = _known_key_bounds(model, "client", 0.9)
    bursts = [r.view.certain_burst for r in model.rules if r.view.key == "domain"]
    return Bounds(
        leak=leak,
        view=rule.view.name,
        certain=windows * certain,
        certain_in_a_window=certain,
        in_a_window=offset + value,
        tiers=by_tier,
        certain_new_names=_certain_new_bytes(model, "domain"),
        certain_rotation=_certain_new_bytes(model, "client"),
        certain_burst=min(filter(None, bursts), default=None),
        # The attacker keeps all that is sent before detection, which adds the integral of V / x
        # over the excess x beyond the offset, from the value V up to where an incident is certain.
        ramping=leak + value * math.log(CERTAIN_MULTIPLE),
        median_cover=median_cover,
        widest_covers=widest_covers,
        new_client=new_client if new_client < math.inf else None,
        ordinary_client=ordinary_client,
        widest_clients=widest_clients,
    )
