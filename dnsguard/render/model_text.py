"""Turns the result of `model_facts.summary` into plain sentences."""

import textwrap
from collections.abc import Sequence
from typing import Any

from dnsguard.core.formatting import bytes_text, duration_text
from dnsguard.core.times import HOUR_SECONDS
from dnsguard.render.status import NO_RANKING_NOTE, case_randomisation_note, tier_bounds_text

_LISTED_FOR_REVIEW = 10


def sections(facts: dict[str, Any]) -> dict[str, list[str]]:
    """Return the summary's paragraphs, keyed by section title. Empty sections are left out."""
    found = {
        f"Model {facts['generation']}{', pinned' * facts['pinned']}": _about_model(facts),
        "Views": _about_views(facts),
        "What can leak": _about_bounds(facts),
        "Allowances": facts["allowances"],
        "Baselines to review": _about_review(facts["baselines_to_review"]),
        "Left out of learning": [
            *_about_withheld(facts["withheld_keys"]),
            *facts["exclusions"],
            *_about_caps(facts["capped_clients"]),
        ],
        "Health": _about_health(facts),
    }
    return {title: lines for title, lines in found.items() if lines}


def summary_text(facts: dict[str, Any]) -> str:
    wrapper = textwrap.TextWrapper(79, "  ", "    ", break_long_words=False, break_on_hyphens=False)
    return "\n\n".join(
        "\n".join([title, *map(wrapper.fill, lines)]) for title, lines in sections(facts).items()
    )


def _hours(hours: float) -> str:
    return duration_text(hours * HOUR_SECONDS)


def _about_model(facts: dict[str, Any]) -> list[str]:
    """State how much history the model has, whether it is still learning, and its budget."""
    history = f"{_hours(facts['history_hours'])} of history"
    if facts["starter"]:
        return [f"Still learning: the starter's rules are active, with {history} so far."]
    lines = [f"Learned from {history}, up to {facts['history_end']}."]
    if facts["learning_hours"]:
        count, period = f"{facts['baselines']:,} baselines", _hours(facts["learning_hours"])
        lines.append(
            f"Still learning: its {count} may grow until there is {period} of history."
            if facts["learning"]
            else f"The learning period of {period} is over, and its {count} grow only by a verdict."
        )
    if provisional := facts["provisional_baselines"]:
        lines.append(
            f"Provisional baselines: {provisional:,}. Their domains came after the learning "
            "period, and get only a little more room than a new one."
        )
    budget = f"at most {facts['phi'] * 100:g}% of windows flagged"
    if facts["incidents_per_day"] is not None:
        budget = f"{facts['incidents_per_day']:g} false incidents a day, and {budget}"
    expected = facts["expected_incidents_per_day"]
    return [*lines, f"Budget: {budget}. Its history gives {expected:,.1f} a day."]


def _about_views(facts: dict[str, Any]) -> list[str]:
    active = ", ".join(view["name"] for view in facts["views"])
    return [f"Active: {active}."] + [
        f"{view['name']} is learned at the first retrain with {_hours(needed)} of history, "
        f"{_hours(max(needed - facts['history_hours'], 0))} of traffic from now."
        for view in facts["waiting_views"]
        for needed in [view["history_hours_needed"]]
    ]


def _about_bounds(facts: dict[str, Any]) -> list[str]:
    """State the leak bounds for one domain, for many domains and for known domains."""
    if facts["leak_bound_bytes_per_day"] is None:
        return ["No bound: no active view holds the meter's bytes to a value."]

    def size(key: str) -> str:
        return bytes_text(facts[key])

    def listed(key: str, name: str) -> str:
        return ", ".join(f"{row[name]} ({bytes_text(row['bytes_per_day'])})" for row in facts[key])

    burst, has_ranking = facts["certain_burst_bytes"], facts["popular_domains"] is not None
    tiers = tier_bounds_text(facts["listed_bounds_bytes_per_day"])
    lines = [
        f"Leak bound: {size('leak_bound_bytes_per_day')} a day. An attacker who knows this model "
        f"can expect to move that much through one {'unlisted ' * has_ranking}domain with no "
        "baseline, and no incident.",
        *([] if has_ranking else [NO_RANKING_NOTE]),
        f"An incident is certain at {size('certain_bytes_per_window')} in one window of "
        f"{facts['leak_bound_view']}, so at {size('certain_bytes_per_day')} a day"
        + (f", or at a burst of {bytes_text(burst)}." if burst else "."),
        *_about_new_names(facts),
        f"Ramping up until caught, the attacker moves {size('ramping_bytes_per_day')} in a day.",
        f"Through another domain with no baseline, a day: {tiers}.",
    ]
    if facts["new_client_bytes_per_day"] is None:
        lines.append(
            "Over many domains: no bound until a client view of bytes is learned. "
            "N domains carry N times the leak bound."
        )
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
            f"Under a typical known domain: {size('median_cover_bytes_per_day')} a day.",
            f"Under the widest covers, a day: {listed('widest_covers', 'domain')}.",
        ]
    return [*lines, "Not covered: timing, ports, ids, answers and encrypted DNS."]


def _about_new_names(facts: dict[str, Any]) -> list[str]:
    """State the amounts at which a short theft is caught."""
    return [
        f"{subject} is certain to be caught at {bytes_text(facts[key])} of new names within about "
        f"an hour, {where}."
        for key, subject, where in (
            ("certain_new_name_bytes", "A short theft", "under one such domain"),
            ("certain_rotation_bytes", "Rotation", "from a new client over several such domains"),
        )
        if facts[key]
    ]


def _about_withheld(count: int) -> list[str]:
    text = (
        f"Domains and clients that await a verdict: {count:,}. Their flagged traffic is not "
        "learned until it is judged benign: see `dnsguard incidents list`."
    )
    return [text] if count else []


def _about_review(rows: Sequence[dict[str, Any]]) -> list[str]:
    """List the baselines that an analyst should review, up to _LISTED_FOR_REVIEW of them."""
    lines = [
        f"{row['domain']}: {bytes_text(row['bytes_per_day'])} a day, "
        + ("by a verdict." if row["by_verdict"] else f"from {' and '.join(row['clients'])}.")
        for row in rows[:_LISTED_FOR_REVIEW]
    ]
    more = f" --json lists {len(rows)}." if len(rows) > len(lines) else ""
    return lines and [
        "These rest on one or two clients, as a tunnel's would, or on a verdict. The most "
        "anomalous come first. Remove one with "
        f"`dnsguard model exclude DOMAIN`.{more}",
        *lines,
    ]


def _about_caps(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Describe each client that exceeds its share of the false-incident budget."""
    return [
        f"{row['client']} is past its share of the budget, by "
        f"{row['incidents_per_day_beyond_cap']:.1f} incidents a day. Expect those on top."
        for row in rows
    ]


def _about_health(facts: dict[str, Any]) -> list[str]:
    """State whether losses weakened the bound, and note lost history and case randomisation."""
    health = facts["health"]
    lines = [
        f"The bound is {'DEGRADED' if facts['degraded'] else 'not degraded'}: "
        f"{health['lost_packets']:,} packets were lost, and the largest total evicted was "
        f"{bytes_text(health['largest_evicted_bytes'])}."
    ]
    if lost := facts["lost_history_hours"]:
        lines.append(f"{_hours(lost)} of the history lost windows, and does not count.")
    if health["case_randomisers"]:
        lines.append(case_randomisation_note(health["case_randomisers"]))
    return lines
