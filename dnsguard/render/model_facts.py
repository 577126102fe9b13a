"""Summarises the active model, its false-positive budget and its leak bounds as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from dnsguard.config import Config
from dnsguard.core.formatting import time_text
from dnsguard.core.health import Health
from dnsguard.core.keys import DOMAIN, key_text
from dnsguard.core.times import SECOND
from dnsguard.model.bounds import daily_bounds
from dnsguard.model.model import STARTER_PATH, Learning, Model
from dnsguard.render.status import allowance_text, site_bounds
from dnsguard.store.feedback import FOREVER, Exclusion, VerdictBaseline
from dnsguard.store.store import Store
from dnsguard.store.timeline import Timeline, learning_state
from dnsguard.train.withheld import withheld_traffic


def _learning(model: Model, timeline: Timeline) -> Learning:
    """Return a learned model's stored learning state. For the starter, use the site's history."""
    if model.generation:
        return model.learning
    # The starter has learned nothing from this site, so every view counts as waiting.
    waiting = learning_state(Timeline([], timeline.config)).waiting
    return replace(learning_state(timeline), waiting=waiting, is_starter=True, is_learning=True)


def _baselines_to_review(
    model: Model, verdict_baselines: Sequence[VerdictBaseline]
) -> list[dict[str, Any]]:
    """Return the domain baselines that an attacker could have created.

    Those from only one or two clients come first, most anomalous first. Those from an analyst's
    verdict follow, largest daily bound first.
    """
    sources = {bytes.fromhex(key): clients for key, clients in model.learning.to_review.items()}
    by_verdict = {
        verdict_baseline.key
        for verdict_baseline in verdict_baselines
        if verdict_baseline.key[0] == DOMAIN
    }
    rows = model.rows_of(keys := list(dict.fromkeys([*sources, *sorted(by_verdict)])))
    sizes = daily_bounds(model, "domain", rows)
    by_size = len(sources) + np.argsort(-sizes[len(sources) :], kind="stable")
    return [
        {
            "domain": key_text(keys[index]),
            "bytes_per_day": float(sizes[index]),
            "clients": [key_text(bytes.fromhex(key)) for key in sources.get(keys[index], [])],
            "by_verdict": keys[index] in by_verdict,
        }
        for index in (*range(len(sources)), *by_size)
        if rows[index] >= 0 and np.isfinite(sizes[index])
    ]


def exclusion_text(exclusion: Exclusion) -> str:
    """Describe an exclusion from learning: its key, time span and reason."""
    parts = [
        f"Exclusion {exclusion.id}: {key_text(exclusion.key) if exclusion.key else 'all traffic'}",
        exclusion.first and f"from {time_text(exclusion.first * SECOND, 'seconds')}",
        exclusion.last < FOREVER and f"until {time_text(exclusion.last * SECOND, 'seconds')}",
        exclusion.reason and f"({exclusion.reason})",
    ]
    return " ".join(map(str, filter(None, parts))) + "."


def summary(store: Store | None, config: Config, health: Health | None = None) -> dict[str, Any]:
    """Return what `model show` reports on the active model, or on the starter if `store` is None.

    `health` defaults to the store's record of the last day.
    """
    model = store.model() if store else Model.load(STARTER_PATH)
    model = model.for_ranking(config.popular_domains)
    timeline = Timeline.from_store(store, config) if store else Timeline([], config)
    learning = _learning(model, timeline)
    bounds = site_bounds(model, config)
    health = health or (store.health.last_day() if store else Health())
    withheld = withheld_traffic(store) if store and config.baseline_multiple else []
    return {
        "generation": model.generation,
        "pinned": bool(store and store.models.is_pinned),
        "starter": learning.is_starter,
        "learning": learning.is_learning,
        "learning_hours": learning.learning_hours,
        "history_hours": round(learning.history_hours, 3),
        "lost_history_hours": round(timeline.lost_hours, 3),
        "history_end": learning.history_end and time_text(learning.history_end * SECOND, "seconds"),
        "phi": learning.phi,
        "incidents_per_day": learning.incidents_per_day,
        "expected_incidents_per_day": learning.expected_incidents_per_day,
        "draw": model.draw,
        "baselines": len(model.keys),
        "provisional_baselines": len(model.provisional),
        "withheld_keys": len({each.key for each in withheld}),
        "popular_domains": config.popular_domains,
        "views": [
            asdict(rule.view)
            | {
                "value": rule.value,
                "cover_value": rule.cover_value,
                "solver": "eda"
                if rule.net or rule.tier_rooms is not None
                else "cfs"
                if rule.value
                else "none",
                "eda_gain_under_cover": rule.net_gain,
            }
            for rule in model.rules
        ],
        "waiting_views": [
            {"name": name, "history_hours_needed": hours}
            for name, hours in learning.waiting.items()
        ],
        "leak_bound_bytes_per_day": bounds.leak,
        "leak_bound_view": bounds.view,
        "listed_bounds_bytes_per_day": bounds.tiers,
        "certain_new_name_bytes": bounds.certain_new_names,
        "certain_rotation_bytes": bounds.certain_rotation,
        "certain_bytes_per_day": bounds.certain,
        "certain_bytes_per_window": bounds.certain_in_a_window,
        "certain_burst_bytes": bounds.certain_burst,
        "ramping_bytes_per_day": bounds.ramping,
        "new_client_bytes_per_day": bounds.new_client,
        "ordinary_client_bytes_per_day": bounds.ordinary_client,
        "shared_client_bytes_per_day": bounds.widest_clients[0][1]
        if bounds.widest_clients
        else None,
        "widest_clients": [
            {"client": key_text(key), "bytes_per_day": size} for key, size in bounds.widest_clients
        ],
        "median_cover_bytes_per_day": bounds.median_cover,
        "widest_covers": [
            {"domain": key_text(key), "bytes_per_day": size} for key, size in bounds.widest_covers
        ],
        "baselines_to_review": _baselines_to_review(
            model, store.feedback.verdict_baselines() if store else []
        ),
        "capped_clients": [
            {"client": key_text(bytes.fromhex(key)), "incidents_per_day_beyond_cap": beyond}
            for key, beyond in learning.capped_clients.items()
        ],
        "allowances": list(map(allowance_text, config.allowances)),
        "exclusions": list(map(exclusion_text, store.feedback.exclusions() if store else [])),
        "degraded": bounds.is_degraded(health),
        "health": asdict(health),
    }
