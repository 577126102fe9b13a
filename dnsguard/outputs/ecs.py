"""Builds events in the Elastic Common Schema (ECS), and formats them as lines of JSON."""

import json
import uuid
from typing import Any

from dnsguard.core.addresses import address_text
from dnsguard.core.formatting import bytes_text, duration_text, time_text
from dnsguard.core.keys import CLIENT, KEY_KINDS, key_text
from dnsguard.core.names import name_text
from dnsguard.core.times import SECOND
from dnsguard.detect.incident import Alert, Incident
from dnsguard.outputs.ecs_evidence import evidence_fields
from dnsguard.store.incidents import IncidentRecord
from dnsguard.store.models import Decision

ECS_VERSION = "8.11.0"

Event = dict[str, Any]


def _common_fields(
    time: int, kind: str, event_id: str, action: str, message: str, **more: Any
) -> Event:
    """Return the ECS fields that every event has. Non-empty values of `more` go under `event`."""
    return {
        "@timestamp": time_text(time),
        "ecs": {"version": ECS_VERSION},
        "event": {"kind": kind, "id": event_id, "action": action, "module": "dnsguard"}
        | {"category": ["intrusion_detection", "network"], "type": ["info"]}
        | {name: value for name, value in more.items() if value},
        "message": message,
    }


def trigger_amount(features: dict[str, float], seconds: int) -> tuple[str, str]:
    """Return the larger feature, "burst" or "bytes", and a phrase for the time that it covers.

    A burst can be the larger because it may have begun before the window in which it was flagged.
    """
    if features["burst"] > features["bytes"]:
        return "burst", "in a burst"
    return "bytes", f"in {duration_text(seconds)}"


def _subject(incident: Incident) -> str:
    """Return the subject of an incident's message, such as "Queries under example.com"."""
    if incident.key[0] == CLIENT:
        return f"Queries from {key_text(incident.key)}"
    client = incident.client and address_text(bytes.fromhex(incident.client))
    return f"Queries under {key_text(incident.key)}" + (
        f", most of all from {client}," if client else ""
    )


def incident_message(incident: Incident, *, at_trigger: bool, why: str = "") -> str:
    """Return a sentence with an incident's domain or client, its bytes charged and its baseline.

    The bytes are those of the flagged window if `at_trigger` is set or the evidence has no queries,
    and otherwise those of all the evidence. The clause `why` ends the sentence.
    """
    trigger, evidence = incident.trigger, incident.evidence
    if trigger is None:
        return f"{_subject(incident)} opened an incident whose evidence is not kept{why}."
    feature, span = trigger_amount(trigger.features, trigger.window_seconds)
    usual = trigger.baseline[feature]
    against = f"its baseline is {bytes_text(usual)} {span}" if usual else "it has no baseline"
    amount = f"{bytes_text(trigger.features[feature])} {span}"
    if evidence.queries and not at_trigger:
        seconds = max((evidence.last_time - evidence.first_time) / SECOND, 1)
        amount = f"{bytes_text(evidence.total)} in {duration_text(seconds)}"
    return f"{_subject(incident)} were charged {amount}, and {against}{why}."


def _reason_clause(alert: Alert, record: IncidentRecord | None) -> str:
    """Return the clause that says why an incident was updated or closed, or an empty string."""
    if alert.reason == "client":
        return f"; {address_text(bytes.fromhex(alert.incident.reported_clients[-1]))} has joined in"
    return {
        None: "",
        "volume": "; that is ten times as much as when last told, or more",
        "burst": "; a burst far above its earlier ones has come",
        "quiet": "; it is closed after a whole day with no flag",
        "verdict": f"; it is closed as {record and record.verdict}",
        "overflow": "; it is closed because too many are open",
        "end of input": "",
    }[alert.reason]


def incident_facts(incident: Incident, record: IncidentRecord | None, is_open: bool) -> Event:
    """Return the ECS fields that an incident's events and `incidents show` share."""
    trigger, verdict = incident.trigger, record and record.verdict
    question = {"name": name_text(bytes.fromhex(trigger.name))} if trigger and trigger.name else {}
    if incident.key[0] != CLIENT:
        question["registered_domain"] = key_text(incident.key)
    client = incident.key[1:].hex() if incident.key[0] == CLIENT else incident.client
    custom: Event = {
        "incident": {
            "id": incident.id,
            "key": KEY_KINDS[incident.key[0]],
            "opened": time_text(incident.opened),
            "status": "open" if is_open else "closed",
            **({"verdict": verdict, "note": record.note} if record and verdict else {}),
        }
    }
    if trigger:
        start = trigger.time - trigger.time % (trigger.window_seconds * SECOND)
        custom |= {
            "view": trigger.view,
            "window": {"start": time_text(start), "seconds": trigger.window_seconds},
            "features": {name: round(value, 3) for name, value in trigger.features.items()},
            "baseline": {name: round(value, 3) for name, value in trigger.baseline.items()},
            "probability": round(trigger.probability, 6),
            "decision": "certain" if trigger.probability >= 1 else "drawn",
            "model": {"generation": trigger.generation, "learning": trigger.is_learning},
        }
    return {
        **({"dns": {"question": question}} if question else {}),
        **({"source": {"ip": address_text(bytes.fromhex(client))}} if client else {}),
        "dnsguard": custom | {"evidence": evidence_fields(incident.key, incident.evidence)},
    }


def incident_event(alert: Alert, record: IncidentRecord | None = None) -> Event:
    """Return the ECS event for an alert. Pass `record` when a verdict closes the incident."""
    text = incident_message(
        alert.incident, at_trigger=not alert.reason, why=_reason_clause(alert, record)
    )
    action, is_open = f"incident-{alert.action}", alert.action != "closed"
    common = _common_fields(alert.time, "alert", alert.id, action, text, reason=alert.reason)
    return common | incident_facts(alert.incident, record, is_open)


def decision_event(decision: Decision, event_id: str) -> Event:
    """Return the ECS event for a decision about a model, such as a promotion or a rollback."""
    model = {"generation": decision.generation, "leak_bound_bytes_per_day": decision.leak_bound}
    return _common_fields(
        *(decision.seconds * SECOND, "event", event_id, f"model-{decision.action}"),
        decision_message(decision),
        category=["configuration"],
        type=["info" if decision.action == "refused" else "change"],
        reason=decision.reason,
    ) | {"dnsguard": {"model": model}}


def test_event(time: int) -> Event:
    """Return the event that `dnsguard check` sends to test each output."""
    text = "This is a test event from `dnsguard check`. Nothing was detected."
    common = _common_fields(time, "event", str(uuid.uuid4()), "test", text)
    return common | {"tags": ["test"], "dnsguard": {"test": True}}


def event_line(event: Event) -> str:
    return json.dumps(event, separators=(",", ":")) + "\n"


def decision_message(decision: Decision) -> str:
    done = "made active again" if decision.action == "rolled-back" else decision.action
    return f"Model {decision.generation} was {done}. {decision.reason}"
