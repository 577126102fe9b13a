"""Prints the result of `dnsguard explain` for a terminal of 80 columns."""

import textwrap
from collections.abc import Sequence
from typing import Any

from dnsguard.core.formatting import bytes_text
from dnsguard.render.incidents import short_time_text
from dnsguard.render.tables import print_table

_VIEW_SIZES = "bytes", "baseline_bytes", "line_bytes", "burst", "line_burst"


def _size(amount: float | None) -> str:
    return "" if amount is None else bytes_text(amount)


def _print_section(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        print()
        print_table(titles, rows)


def print_explanation(facts: dict[str, Any]) -> None:
    """Print the report of `dnsguard explain`: the answer, then its incidents, domains and views."""
    print(f"{facts.get('domain') or facts['client']} at {facts['at']}: {facts['answer']}")
    model = f"The thresholds are model {facts['model']['generation']}'s. {facts['model']['note']}"
    for line in (facts["message"], *facts["allowances"], facts["health_message"], model):
        print(textwrap.fill(line, 79, break_on_hyphens=False))
    _print_section(
        ("Incident", "Opened (UTC)", "Domain", ">Its part", ">Of", "Status"),
        [
            (
                *(part["id"][:8], short_time_text(part["opened"])[:-3], part["domain"] or "(any)"),
                *(_size(part["bytes_charged"]), _size(part["incident_bytes_charged"])),
                part["verdict"] or part["status"],
            )
            for part in facts["incidents"]
        ],
    )
    _print_section(
        ("Domain", ">Charged where it sent most"),
        [(row["domain"], _size(row["bytes_charged"])) for row in facts["domains"]],
    )
    _print_section(
        ("View", ">Most charged", ">Baseline", ">Threshold", ">Burst", ">Threshold", ">Chance"),
        [
            (view["name"], *(_size(view[x]) for x in _VIEW_SIZES), f"{view['probability']:.0%}")
            for view in facts["views"]
        ],
    )
    if any(view["of_new_names"] for view in facts["views"]):
        print("\nA view of new names counts only those, and forgets them in about an hour.")
