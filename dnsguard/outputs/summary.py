"""The model in force, its budget and its bounds: as JSON, and in plain words."""

import textwrap
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from dnsguard.bounds import bounds_of, daily_bounds
from dnsguard.config import Config
from dnsguard.config.allowances import Allowance
from dnsguard.model import STARTER_PATH, Learning, Model
from dnsguard.outputs.text import bytes_text, duration_text, key_text, name_text, time_text
from dnsguard.records import DOMAIN, HOUR_SECONDS, SECOND, Health
from dnsguard.retrain.timeline import Timeline, learning_state
from dnsguard.store import Store
from dnsguard.store.guidance import FOREVER, Exclusion, Lesson

_LISTED_FOR_REVIEW = 10


def _learning(model: Model, timeline: Timeline) -> Learning:
    if model.generation:
        return model.learning
    waiting = learning_state(Timeline([], timeline.config)).waiting  # The starter knows no site.
    return replace(learning_state(timeline), waiting=waiting, is_starter=True, is_learning=True)


def _to_review(model: Model, lessons: Sequence[Lesson]) -> list[dict[str, Any]]:
    """Baselines that an attacker could have earned: from one or two clients, or by a verdict."""
    sources = {bytes.fromhex(key): clients for key, clients in model.learning.to_review.items()}
    vouched = {lesson.key for lesson in lessons if lesson.key[0] == DOMAIN}
    rows = model.rows_of(keys := list(dict.fromkeys([*sources, *sorted(vouched)])))
    sizes = daily_bounds(model, "domain", rows)
    return [
        {
            "domain": key_text(keys[index]),
            "bytes_per_day": float(sizes[index]),
            "clients": [key_text(bytes.fromhex(key)) for key in sources.get(keys[index], [])],
            "by_verdict": keys[index] in vouched,
        }
        for index in np.argsort(-sizes, kind="stable")
        if rows[index] >= 0 and np.isfinite(sizes[index])
    ]


def allowance_text(allowance: Allowance) -> str:
    """With its cost to the bound."""
    suffix = name_text(allowance.name()) or "any domain"
    if allowance.ends_at() <= time.time():
        return f"The allowance for {suffix} expired with {allowance.expires}, and costs nothing."
    return (
        f"The allowance for {suffix} adds {bytes_text(allowance.daily_bytes())} a day to what can "
        f"leak under it, from {', '.join(allowance.clients) or 'any client'}"
        f"{f', until {allowance.expires}' if allowance.expires else ''}: {allowance.reason!a}."
    )


def exclusion_text(exclusion: Exclusion) -> str:
    parts = [
        f"Exclusion {exclusion.id}: {key_text(exclusion.key) if exclusion.key else 'all traffic'}",
        exclusion.first and f"from {time_text(exclusion.first * SECOND, 'seconds')}",
        exclusion.last < FOREVER and f"until {time_text(exclusion.last * SECOND, 'seconds')}",
        exclusion.reason and f"({exclusion.reason})",
    ]
    return " ".join(map(str, filter(None, parts))) + "."


def summary(store: Store | None, config: Config, health: Health | None = None) -> dict[str, Any]:
    """Of the starter, if there is no state. The health is the state's, unless one is given."""
    model = store.model() if store else Model.load(STARTER_PATH)
    learning = _learning(model, Timeline.of(store, config) if store else Timeline([], config))
    bounds, health = bounds_of(model), health or (store.health.last_day() if store else Health())
    return {
        "generation": model.generation,
        "pinned": bool(store and store.models.is_pinned),
        "starter": learning.is_starter,
        "learning": learning.is_learning,
        "learning_hours": learning.learning_hours,
        "history_hours": round(learning.history_hours, 3),
        "history_end": learning.history_end and time_text(learning.history_end * SECOND, "seconds"),
        "phi": learning.phi,
        "incidents_per_day": learning.incidents_per_day,
        "expected_incidents_per_day": learning.expected_incidents_per_day,
        "draw": model.draw,
        "baselines": len(model.keys),
        "views": [
            asdict(rule.view)
            | {
                "value": rule.value,
                "cover_value": rule.cover_value,
                "solver": "eda" if rule.net else "cfs" if rule.value else "none",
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
        "baselines_to_review": _to_review(model, store.guidance.lessons() if store else []),
        "capped_clients": [
            {"client": key_text(bytes.fromhex(key)), "incidents_per_day_beyond_cap": beyond}
            for key, beyond in learning.capped_clients.items()
        ],
        "allowances": list(map(allowance_text, config.allowances)),
        "exclusions": list(map(exclusion_text, store.guidance.exclusions() if store else [])),
        "degraded": bounds.is_degraded(health),
        "health": asdict(health),
    }


def sections(facts: dict[str, Any]) -> dict[str, list[str]]:
    found = {
        f"Model {facts['generation']}{', pinned' * facts['pinned']}": _about_model(facts),
        "Views": _about_views(facts),
        "What can leak": _about_bounds(facts),
        "Allowances": facts["allowances"],
        "Baselines to review": _about_review(facts["baselines_to_review"]),
        "Left out of learning": facts["exclusions"] + _about_caps(facts["capped_clients"]),
        "Health": _about_health(facts),
    }
    return {title: lines for title, lines in found.items() if lines}


def summary_text(facts: dict[str, Any]) -> str:
    wrapper = textwrap.TextWrapper(79, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    return "\n\n".join(
        "\n".join([title, *map(wrapper.fill, lines)]) for title, lines in sections(facts).items()
    )


def status_line(model: Model) -> str:
    name = (
        "The starter's rules are" if model.learning.is_starter else f"Model {model.generation} is"
    )
    leak = bounds_of(model).leak
    bound = f"a leak bound of {bytes_text(leak)} a day" if leak else "no leak bound"
    learning = ", still learning" if model.learning.is_learning else ""
    return f"{name} in force{learning}, with {bound} (see `dnsguard model show`)."


def _hours(hours: float) -> str:
    return duration_text(hours * HOUR_SECONDS)


def _about_model(facts: dict[str, Any]) -> list[str]:
    history = f"{_hours(facts['history_hours'])} of history"
    if facts["starter"]:
        return [f"Still learning: the starter's rules are in force, with {history} so far."]
    lines = [f"Learned from {history}, up to {facts['history_end']}."]
    if facts["learning_hours"]:
        count, period = f"{facts['baselines']:,} baselines", _hours(facts["learning_hours"])
        lines.append(
            f"Still learning: its {count} may grow until there is {period} of history."
            if facts["learning"]
            else f"The learning period of {period} is over, and its {count} grow only by a verdict."
        )
    budget = f"at most {facts['phi'] * 100:g}% of windows flagged"
    if facts["incidents_per_day"] is not None:
        budget = f"{facts['incidents_per_day']:g} false incidents a day, and {budget}"
    expected = facts["expected_incidents_per_day"]
    return [*lines, f"Budget: {budget}. Its history gives {expected:,.1f} a day."]


def _about_views(facts: dict[str, Any]) -> list[str]:
    in_force = ", ".join(view["name"] for view in facts["views"])
    return [f"In force: {in_force}."] + [
        f"{view['name']} is learned at the first retrain with {_hours(needed)} of history, "
        f"{_hours(max(needed - facts['history_hours'], 0))} of traffic from now."
        for view in facts["waiting_views"]
        for needed in [view["history_hours_needed"]]
    ]


def _about_bounds(facts: dict[str, Any]) -> list[str]:
    if facts["leak_bound_bytes_per_day"] is None:
        return ["No bound: no view in force holds the meter's bytes to a value."]

    def size(key: str) -> str:
        return bytes_text(facts[key])

    def listed(key: str, name: str) -> str:
        return ", ".join(f"{row[name]} ({bytes_text(row['bytes_per_day'])})" for row in facts[key])

    burst = facts["certain_burst_bytes"]
    lines = [
        f"Leak bound: {size('leak_bound_bytes_per_day')} a day. An attacker who knows this model "
        "can expect to move that much through one domain with no baseline, and no incident.",
        f"An incident is certain at {size('certain_bytes_per_window')} in one window of "
        f"{facts['leak_bound_view']}, so at {size('certain_bytes_per_day')} a day"
        + (f", or at a burst of {bytes_text(burst)}." if burst else "."),
        f"Ramping up until he is caught, he moves {size('ramping_bytes_per_day')} in a day.",
    ]
    if facts["new_client_bytes_per_day"] is None:
        lines.append("Over many domains: no bound until a client view is learned.")
    else:
        lines.append(
            f"Over many domains, from a new client: {size('new_client_bytes_per_day')} a day."
        )
    if facts["widest_clients"]:
        lines += [
            f"From nine clients in ten: {size('ordinary_client_bytes_per_day')} a day.",
            f"From a shared client, a day: {listed('widest_clients', 'client')}.",
        ]
    if facts["widest_covers"]:
        lines += [
            f"Under a typical familiar domain: {size('median_cover_bytes_per_day')} a day.",
            f"Under the widest covers, a day: {listed('widest_covers', 'domain')}.",
        ]
    return [*lines, "Not covered: timing, ports, ids, answers and encrypted DNS."]


def _about_review(rows: Sequence[dict[str, Any]]) -> list[str]:
    lines = [
        f"{row['domain']}: {bytes_text(row['bytes_per_day'])} a day, "
        + ("by a verdict." if row["by_verdict"] else f"from {' and '.join(row['clients'])}.")
        for row in rows[:_LISTED_FOR_REVIEW]
    ]
    more = f" --json lists {len(rows)}." if len(rows) > len(lines) else ""
    return lines and [
        "These rest on one or two clients, as a tunnel's would, or on a verdict. Remove one with "
        f"`dnsguard model exclude DOMAIN`.{more}",
        *lines,
    ]


def _about_caps(rows: Sequence[dict[str, Any]]) -> list[str]:
    return [
        f"{row['client']} is past its share of the budget, by "
        f"{row['incidents_per_day_beyond_cap']:.1f} incidents a day. Expect those on top."
        for row in rows
    ]


def _about_health(facts: dict[str, Any]) -> list[str]:
    health = facts["health"]
    lines = [
        f"The bound is {'DEGRADED' if facts['degraded'] else 'not degraded'}: "
        f"{health['lost_packets']:,} packets were lost, and the largest total evicted was "
        f"{bytes_text(health['largest_evicted_bytes'])}."
    ]
    if health["case_randomisers"]:
        lines.append(case_note(health["case_randomisers"]))
    return lines


def case_note(sources: int) -> str:
    return (
        f"Sources that randomise letter case (0x20): {sources:,}. Their case "
        "counts towards their own bound as clients, not towards any domain's."
    )
