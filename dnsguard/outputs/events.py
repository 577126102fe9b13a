"""Alerts as lines of JSON in the Elastic Common Schema, and as a table for people."""

import json
from collections.abc import Sequence
from typing import Any

from dnsguard.outputs.decisions import decision_message
from dnsguard.outputs.tables import print_table
from dnsguard.outputs.text import bytes_text, duration_text, key_text, name_text, time_text
from dnsguard.records import CLIENT, KEY_KINDS, SECOND, Alert, address_text
from dnsguard.store.models import Decision

ECS_VERSION = "8.11.0"


def _amount(alert: Alert) -> tuple[str, str]:
    """The feature that tells most, and its span. A burst outlasts the window that it crosses in."""
    if alert.features["burst"] > alert.features["bytes"]:
        return "burst", "in a burst"
    return "bytes", f"in {duration_text(alert.window_seconds)}"


def message(alert: Alert) -> str:
    feature, span = _amount(alert)
    amount, usual = bytes_text(alert.features[feature]), alert.baseline[feature]
    against = f"its baseline is {bytes_text(usual)}" if usual else "it has no baseline"
    if alert.key[0] == CLIENT:
        subject = f"Queries from {key_text(alert.key)}"
    else:
        subject = (
            f"Queries under {key_text(alert.key)}, most of all from {address_text(alert.client)},"
        )
    return f"{subject} were charged {amount} {span}; {against}."


def event(alert: Alert) -> dict[str, Any]:
    question = {"name": name_text(alert.name)} if alert.name else {}
    if alert.key[0] != CLIENT:
        question["registered_domain"] = key_text(alert.key)
    start = alert.time - alert.time % (alert.window_seconds * SECOND)
    return {
        "@timestamp": time_text(alert.time),
        "ecs": {"version": ECS_VERSION},
        "event": {
            "kind": "alert",
            "id": alert.id,
            "category": ["intrusion_detection", "network"],
            "type": ["info"],
            "action": "incident-opened" if alert.opens else "incident-continued",
            "module": "dnsguard",
        },
        "message": message(alert),
        **({"dns": {"question": question}} if question else {}),
        "source": {"ip": address_text(alert.client)},
        "dnsguard": {
            "incident": {"id": alert.incident_id, "key": KEY_KINDS[alert.key[0]]},
            "view": alert.view,
            "window": {"start": time_text(start), "seconds": alert.window_seconds},
            "features": {name: round(value, 3) for name, value in alert.features.items()},
            "baseline": {name: round(value, 3) for name, value in alert.baseline.items()},
            "probability": round(alert.probability, 6),
            "model": {"generation": alert.generation},
        },
    }


def decision_event(decision: Decision, event_id: str) -> dict[str, Any]:
    return {
        "@timestamp": time_text(decision.seconds * SECOND),
        "ecs": {"version": ECS_VERSION},
        "event": {
            "kind": "event",
            "id": event_id,
            "category": ["configuration"],
            "type": ["info" if decision.action == "refused" else "change"],
            "action": f"model-{decision.action}",
            "reason": decision.reason,
            "module": "dnsguard",
        },
        "message": decision_message(decision),
        "dnsguard": {
            "model": {
                "generation": decision.generation,
                "leak_bound_bytes_per_day": decision.leak_bound,
            }
        },
    }


def event_line(alert: Alert) -> str:
    return json.dumps(event(alert), separators=(",", ":")) + "\n"


def print_incidents(openings: Sequence[Alert]) -> None:
    """A row for each incident, as it opened."""
    rows = [
        (
            time_text(alert.time, "seconds").replace("T", " ")[:-1],
            "(any)" if alert.key[0] == CLIENT else key_text(alert.key),
            address_text(alert.client),
            f"{bytes_text(alert.features[feature])} {span}",
            f"{alert.probability:.0%}",
        )
        for alert in openings
        for feature, span in [_amount(alert)]
    ]
    if rows:
        print_table(("Opened (UTC)", "Domain", "Client", "Charged", ">Chance"), rows)
    else:
        print("No incidents.")
