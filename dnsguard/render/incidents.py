"""Incidents for a terminal of 80 columns, and the phrases that the report shares."""

import textwrap
from collections.abc import Sequence
from typing import Any

from dnsguard.core.addresses import address_text
from dnsguard.core.formatting import bytes_text, duration_text, time_text
from dnsguard.core.keys import CLIENT, key_text
from dnsguard.core.times import SECOND
from dnsguard.model.model import Draw
from dnsguard.outputs.ecs import Event
from dnsguard.render.tables import print_table
from dnsguard.store.incidents import IncidentRecord

PART_NAMES = {"new_names": "new names", "edns": "EDNS", "other": "unread bytes"}
_BARS = " .:-=+*#"
_LABEL = 12


def moment_text(time: str) -> str:
    return time[:19].replace("T", " ")


def printable(text: str) -> str:
    """With control characters, and the undecodable bytes of a file's name, as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def total_charged(event: Event) -> float:
    """The evidence may start after the flagged window did, so the larger of the two counts."""
    own = event["dnsguard"]
    gathered = own["evidence"].get("bytes_charged", {}).get("total", 0)
    return float(max(gathered, own["features"]["bytes"], own["features"]["burst"]))


def total_text(event: Event, draw: Draw) -> str:
    """For an incident's last event. It says so if the count stopped when the incident opened."""
    is_counted = draw == "day" and "queries" in event["dnsguard"]["evidence"]
    return bytes_text(total_charged(event)) + ("" if is_counted else " or more")


def print_findings(closings: Sequence[Event], draw: Draw) -> None:
    """A row for each incident, from its last event."""
    rows = [
        (
            moment_text(event["dnsguard"]["incident"]["opened"]),
            event.get("dns", {}).get("question", {}).get("registered_domain", "(any)"),
            event["source"]["ip"],
            total_text(event, draw),
            f"{event['dnsguard']['probability']:.0%}",
        )
        for event in closings
    ]
    _print(("Opened (UTC)", "Domain", "Client", ">Total charged", ">Chance"), rows)


def record_facts(record: IncidentRecord) -> dict[str, Any]:
    client = record.key[1:] if record.key[0] == CLIENT else record.client
    return {
        "id": record.id,
        "opened": time_text(record.opened * SECOND, "seconds"),
        "closed": record.closed and time_text(record.closed * SECOND, "seconds"),
        "status": "open" if record.closed is None else "closed",
        "domain": None if record.key[0] == CLIENT else key_text(record.key),
        "client": client and address_text(client),
        "bytes_charged": record.bytes and round(record.bytes, 1),
        "verdict": record.verdict,
        "note": record.note,
    }


def print_records(records: Sequence[IncidentRecord]) -> None:
    rows = [
        (
            *(row["id"][:8], moment_text(row["opened"])[:-3], row["domain"] or "(any)"),
            row["client"] or "",
            bytes_text(row["bytes_charged"]) if row["bytes_charged"] else "",
            row["verdict"] or row["status"],
        )
        for row in map(record_facts, records)
    ]
    _print(("Id", "Opened (UTC)", "Domain", "Client", ">Charged", "Status"), rows)


def _print(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        print_table(titles, rows)
    else:
        print("No incidents.")


def _mix(field: str, counts: list[dict[str, Any]]) -> str:
    total = sum(entry["count"] for entry in counts)
    return ", ".join(f"{entry[field]} {entry['count'] / total:.0%}" for entry in counts)


def client_text(client: dict[str, Any]) -> str:
    tags = [client["role"], client["shared"] and f"shared: {client['shared_because']}"]
    about = "".join(f" ({tag})" for tag in tags if tag)
    port = f", port {client['port']}" if client["port"] else ""
    return (
        f"{client['ip']}{about}: {bytes_text(client['bytes_charged'])} in "
        f"{client['queries']:,} queries; the costliest at {client['time']}{port}"
    )


def descriptions(event: Event) -> dict[str, str]:
    """An incident's facts in words, by label."""
    own, found = event["dnsguard"], {}
    facts, incident = own["evidence"], own["incident"]
    found["Status"] = (
        f"{incident.get('verdict') or incident['status']}; opened {incident['opened']}"
    )
    if incident.get("note"):
        found["Note"] = printable(incident["note"])
    if "view" in own:
        chance = f"drawn, with a chance of {own['probability']:.0%}"
        model = own["model"]
        found["Flagged by"] = (
            f"{own['view']}, {'certain' if own['decision'] == 'certain' else chance}; "
            f"model {model['generation']}{', still learning' * model['learning']}"
        )
    if "queries" not in facts:
        return found
    (_, total), *parts = facts["bytes_charged"].items()
    split = [f"{PART_NAMES.get(part, part)} {bytes_text(x)}" for part, x in parts if x >= 0.5]
    found["Charged"] = f"{bytes_text(total)}: {', '.join(split)}"
    usual, span = own["baseline"]["bytes"], duration_text(own["window"]["seconds"])
    found["Baseline"] = f"{bytes_text(usual)} in {span}" if usual else "none"
    found["First seen"] = facts["first_seen"]
    if subtree := facts["subtree"]:
        found["Subtree"] = f"{subtree['name']}, with {subtree['share']:.0%} of the bytes"
    about = "about " * facts["distinct_names_estimated"]
    found["Queries"] = (
        f"{facts['queries']:,}, for {about}{facts['distinct_names']:,} distinct names"
    )
    found["Types"] = _mix("type", facts["types"]) or "none"
    answers = facts["responses"]
    found["Responses"] = (
        f"{answers['count']:,}: {_mix('code', answers['codes'])}; "
        f"{bytes_text(answers['mean_bytes'])} on average, "
        f"{bytes_text(answers['largest_bytes'])} at most"
        if answers
        else "not visible"
    )
    if facts.get("sensors"):
        found["Sensors"] = ", ".join(facts["sensors"])
    return found


def sample_names(facts: dict[str, Any]) -> list[tuple[str, str]]:
    names = facts.get("names") or {"later": []}
    rows = [("First", names.get("first")), ("Costliest", names.get("costliest"))]
    rows += [("" if number else "Later", name) for number, name in enumerate(names["later"])]
    return [(label, name) for label, name in rows if name]


def _timeline(timeline: dict[str, Any]) -> list[tuple[str, str]]:
    sizes, step = timeline["bytes"], duration_text(timeline["step_seconds"])
    bars = "".join(_BARS[-(-size * (len(_BARS) - 1) // max(*sizes, 1))] for size in sizes)
    scale = f"from {timeline['start']}, {step} a mark; # is {bytes_text(max(sizes))}"
    return [("Timeline", f"|{bars}|"), ("", scale)]


def incident_text(event: Event) -> str:
    facts, rows = event["dnsguard"]["evidence"], list(descriptions(event).items())
    if "queries" in facts:
        rows += [("" if n else "Clients", client_text(c)) for n, c in enumerate(facts["clients"])]
        rows += _timeline(facts["timeline"]) + sample_names(facts)
    wrapper = textwrap.TextWrapper(79 - _LABEL, subsequent_indent="  ", break_on_hyphens=False)
    lines = [
        f"{'' if number else label:{_LABEL}}{line}"
        for label, text in rows
        for number, line in enumerate(wrapper.wrap(text))
    ]
    head = [f"Incident {event['dnsguard']['incident']['id']}", textwrap.fill(event["message"], 79)]
    command = facts["tshark_filter"] and f"tshark -r FILE -Y '{facts['tshark_filter']}'"
    return "\n".join([*head, "", *lines, *(["", command] if command else [])])
