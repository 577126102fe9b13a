"""Lists the decisions about models, such as promotions and rollbacks, for `dnsguard model list`."""

import textwrap
from collections.abc import Sequence
from typing import Any

from dnsguard.core.formatting import bytes_text, time_text
from dnsguard.core.times import SECOND
from dnsguard.store.models import Models


def decision_facts(models: Models) -> list[dict[str, Any]]:
    """Return a JSON object for each decision about the starter or a model that is still stored."""
    kept, active = {0, *models.kept()}, models.active_decision()
    return [
        {
            "generation": decision.generation,
            "time": time_text(decision.seconds * SECOND, "seconds"),
            "action": decision.action,
            "reason": decision.reason,
            "leak_bound_bytes_per_day": decision.leak_bound,
            "in_force": decision == active,
        }
        for decision in models.decisions()
        if decision.generation in kept
    ]


def print_decisions(facts: Sequence[dict[str, Any]]) -> None:
    for row in facts:
        leak = row["leak_bound_bytes_per_day"]
        print(
            f"{'*' if row['in_force'] else ' '} Model {row['generation']:<4} {row['time']}  "
            f"{row['action']:<11}  {f'bound {bytes_text(leak)} a day' if leak else ''}".rstrip()
        )
        print(textwrap.fill(row["reason"], 79, initial_indent="    ", subsequent_indent="    "))
    print("* is active." if facts else "No model has been learned, so the starter is active.")
