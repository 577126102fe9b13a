"""Builds events in the Elastic Common Schema (ECS), and formats them as lines of JSON."""

import itertools
import json
import uuid
from typing import Any

from dnsguard.core.addresses import address_text
from dnsguard.core.formatting import bytes_text, duration_text, time_text
from dnsguard.core.keys import CLIENT, DOMAIN, KEY_KINDS, key_text
from dnsguard.core.names import name_text
from dnsguard.core.times import SECOND
from dnsguard.detect.incident import Alert, Incident, Trigger
from dnsguard.outputs.ecs_evidence import evidence_fields
from dnsguard.store.incidents import IncidentRecord
from dnsguard.store.models import Decision

ECS_VERSION = "8.11.0"
# An event lists this many domains at most, in this many characters, and its message names a few.
_LISTED_DOMAINS, _LISTED_CHARACTERS, _NAMED_DOMAINS = 100, 3000, 3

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


def trigger_amount(trigger: Trigger) -> tuple[str, str]:
    """Return the feature that best shows why a key was flagged, and a phrase for what it covers.

    A burst can be larger than the bytes, as it may have begun before the window that was flagged.
    """
    if trigger.is_of_new_names:
        return "new_bytes", "for new names in about an hour"
    if trigger.features["burst"] > trigger.features["bytes"]:
        return "burst", "in a burst"
    return "bytes", f"in {duration_text(trigger.window_seconds)}"


def _subject(incident: Incident) -> str:
    """Return the subject of an incident's message, such as "Queries under example.com"."""
    if incident.key[0] == CLIENT:
        return f"Queries from {key_text(incident.key)}"
    client = incident.client and address_text(bytes.fromhex(incident.client))
    return f"Queries under {key_text(incident.key)}" + (
        f", most of all from {client}," if client else ""
    )


def _domain_members(incident: Incident) -> list[Incident]:
    """Return the members that are domains: the parent first, and then the most charged."""
    children = sorted(incident.children, key=lambda child: (-round(child.bytes_charged), child.key))
    return [member for member in (incident, *children) if member.key[0] == DOMAIN]


def _domain_facts(incident: Incident) -> Event:
    """Return the fields under `dnsguard` that list an incident's domains, if it has any."""
    if not (members := _domain_members(incident)):
        return {}
    names = [key_text(member.key) for member in members[:_LISTED_DOMAINS]]
    ends = itertools.accumulate(map(len, names))
    return {
        "domains": [n for n, end in zip(names, ends, strict=True) if end <= _LISTED_CHARACTERS],
        "domain_count": incident.domain_count,
        "domains_bytes_charged": round(sum(member.bytes_charged for member in members), 1),
    }


def domains_text(names: list[str], count: int) -> str:
    """Return some of `count` domains as text, such as "a.com, b.com and 5 more"."""
    return ", ".join(names) + (f" and {count - len(names):,} more" if count > len(names) else "")


def _domains_sentence(incident: Incident) -> str:
    """Return a sentence, after a space, that names the domains of an incident with children."""
    if not incident.children or not (facts := _domain_facts(incident)):
        return ""
    count, size = facts["domain_count"], bytes_text(facts["domains_bytes_charged"])
    names = domains_text(facts["domains"][:_NAMED_DOMAINS], count)
    if count > 1:
        return f" The incident has {count:,} domains, charged {size} in all: {names}."
    return f" The incident's domain is {names}."


def incident_message(incident: Incident, *, at_trigger: bool) -> str:
    """Return a sentence on an incident's own key, and one on its domains if it has children."""
    return _key_sentence(incident, at_trigger=at_trigger) + _domains_sentence(incident)


def _key_sentence(incident: Incident, *, at_trigger: bool, why: str = "") -> str:
    """Return a sentence with an incident's domain or client, its bytes charged and its baseline.

    The bytes are those of the flagged window if `at_trigger` is set or the evidence has no queries,
    and otherwise those of all the evidence. The clause `why` ends the sentence.
    """
    trigger, evidence = incident.trigger, incident.evidence
    if trigger is None:
        return f"{_subject(incident)} opened an incident whose evidence is not kept{why}."
    feature, span = trigger_amount(trigger)
    usual = trigger.baseline[feature]
    against = f"its baseline is {bytes_text(usual)} {span}" if usual else "it has no baseline"
    amount = f"{bytes_text(trigger.features[feature])} {span}"
    # A client's own total can be less than the new names that it was flagged for.
    is_short = trigger.is_of_new_names and evidence.total < trigger.features[feature]
    if evidence.queries and not at_trigger and not (is_short and incident.key[0] == CLIENT):
        seconds = max((evidence.last_time - evidence.first_time) / SECOND, 1)
        amount = f"{bytes_text(evidence.total)} in {duration_text(seconds)}"
    return f"{_subject(incident)} were charged {amount}, and {against}{why}."


def _reason_clause(alert: Alert, record: IncidentRecord | None) -> str:
    """Return the clause that says why an incident was updated or closed, or an empty string."""
    if alert.reason == "client":
        member = alert.child or alert.incident
        if member.key[0] == CLIENT:
            return "; this client has been flagged too"
        clients = [address_text(bytes.fromhex(client)) for client in member.reported_clients[-1:]]
        return f"; {clients[0] if clients else 'another client'} has joined in"
    if alert.reason == "domain":
        return "; this domain has joined the incident" if alert.child else "; more domains joined"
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
    # A client's incident is shown under its first domain, which stays the same as others join.
    domains = [child for child in incident.children if child.key[0] == DOMAIN]
    lead = incident
    if incident.key[0] == CLIENT and domains:
        lead = min(domains, key=lambda child: (child.opened // SECOND, child.id))
    name = lead.trigger and lead.trigger.name
    question = {"name": name_text(bytes.fromhex(name))} if name else {}
    if lead.key[0] != CLIENT:
        question["registered_domain"] = key_text(lead.key)
    client = incident.key[1:].hex() if incident.key[0] == CLIENT else incident.client
    custom: Event = {
        "incident": {
            "id": incident.id,
            "key": KEY_KINDS[incident.key[0]],
            "opened": time_text(incident.opened),
            "status": "open" if is_open else "closed",
            **({"verdict": verdict, "note": record.note} if record and verdict else {}),
            **({"parent": incident.parent} if incident.parent else {}),
        },
        **_domain_facts(incident),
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
    subject, why = alert.child or alert.incident, _reason_clause(alert, record)
    text = _key_sentence(subject, at_trigger=not alert.reason, why=why)
    text += _domains_sentence(alert.incident)
    action, is_open = f"incident-{alert.action}", alert.action != "closed"
    common = _common_fields(alert.time, "alert", alert.id, action, text, reason=alert.reason)
    event = common | incident_facts(alert.incident, record, is_open)
    if alert.child:
        event["dnsguard"]["incident"]["child"] = alert.child.id
    return event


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
