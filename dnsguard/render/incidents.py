"""Formats incidents for a terminal of 80 columns. The HTML report reuses the phrases."""

import textwrap
from collections.abc import Sequence
from typing import Any

from dnsguard.core.addresses import address_text
from dnsguard.core.formatting import bytes_text, duration_text, time_text
from dnsguard.core.keys import CLIENT, key_text
from dnsguard.core.times import SECOND
from dnsguard.model.model import Draw
from dnsguard.outputs.ecs import Event, domains_text
from dnsguard.render.tables import print_table
from dnsguard.store.incidents import IncidentRecord

PART_NAMES = {"new_names": "new names", "edns": "EDNS", "other": "unread bytes"}
_BARS = " .:-=+*#"
_LABEL_WIDTH = 12
_DOMAINS_IN_TABLE = 10


def short_time_text(time: str) -> str:
    """Shorten an ISO 8601 timestamp to `YYYY-MM-DD HH:MM:SS`."""
    return time[:19].replace("T", " ")


def printable(text: str) -> str:
    """Return the text with control characters and a file name's undecodable bytes escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def total_charged(event: Event) -> float:
    """Return an incident's bytes charged: the most of its evidence, domains, window and burst.

    The evidence can hold less than the flagged window, because it may start after the window did.
    """
    custom = event["dnsguard"]
    in_evidence = custom["evidence"].get("bytes_charged", {}).get("total", 0)
    flagged = custom["features"]["bytes"], custom["features"]["burst"]
    return float(max(in_evidence, custom.get("domains_bytes_charged", 0), *flagged))


def total_text(event: Event, draw: Draw) -> str:
    """Format the total bytes charged, given an incident's last event.

    The text ends in "or more" if counting stopped when the incident opened.
    """
    is_counted = draw == "day" and "queries" in event["dnsguard"]["evidence"]
    return bytes_text(total_charged(event)) + ("" if is_counted else " or more")


def _domain_cell(event: Event) -> str:
    """Return an incident's first domains and how many more it has, for a table."""
    custom = event["dnsguard"]
    names = custom.get("domains", [])[:_DOMAINS_IN_TABLE]
    return domains_text(names, custom["domain_count"]) if names else "(any)"


def print_findings(closings: Sequence[Event], draw: Draw) -> None:
    """Print a table with a row for each incident, given each incident's last event."""
    rows = [
        (
            short_time_text(event["dnsguard"]["incident"]["opened"]),
            _domain_cell(event),
            event["source"]["ip"],
            total_text(event, draw),
            f"{event['dnsguard']['probability']:.0%}",
        )
        for event in closings
    ]
    _print_incidents(("Opened (UTC)", "Domain", "Client", ">Total charged", ">Chance"), rows)


def record_facts(record: IncidentRecord, children: Sequence[IncidentRecord] = ()) -> dict[str, Any]:
    """Return a stored incident as the JSON object that `incidents list` prints."""
    client = record.key[1:] if record.key[0] == CLIENT else record.client
    domains = [member for member in (record, *children) if member.key[0] != CLIENT]
    size = max(record.bytes or 0, sum(member.bytes or 0 for member in domains))
    return {
        "id": record.id,
        "opened": time_text(record.opened * SECOND, "seconds"),
        "closed": record.closed and time_text(record.closed * SECOND, "seconds"),
        "status": "open" if record.closed is None else "closed",
        "domain": key_text(domains[0].key) if domains else None,
        "domains": [key_text(member.key) for member in domains],
        "client": client and address_text(client),
        "bytes_charged": round(size, 1) if size else None,
        "verdict": record.verdict,
        "note": record.note,
    }


def print_records(facts: Sequence[dict[str, Any]]) -> None:
    """Print a table of stored incidents, given the `record_facts` of each."""
    rows = [
        (
            *(row["id"][:8], short_time_text(row["opened"])[:-3]),
            domains_text(row["domains"][:1], len(row["domains"])) or "(any)",
            row["client"] or "",
            bytes_text(row["bytes_charged"]) if row["bytes_charged"] else "",
            row["verdict"] or row["status"],
        )
        for row in facts
    ]
    _print_incidents(("Id", "Opened (UTC)", "Domain", "Client", ">Charged", "Status"), rows)


def _print_incidents(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print the rows as a table, or "No incidents." if there are none."""
    if rows:
        print_table(titles, rows)
    else:
        print("No incidents.")


def _shares_text(field: str, counts: list[dict[str, Any]]) -> str:
    """Format the counts of query types or rcodes as percentages, such as "A 80%, TXT 20%"."""
    total = sum(entry["count"] for entry in counts)
    return ", ".join(f"{entry[field]} {entry['count'] / total:.0%}" for entry in counts)


def client_text(client: dict[str, Any]) -> str:
    """Describe a client in the evidence: its address, role, volume and costliest query's time."""
    tags = [client["role"], client["shared"] and f"shared: {client['shared_because']}"]
    about = "".join(f" ({tag})" for tag in tags if tag)
    port = f", port {client['port']}" if client["port"] else ""
    return (
        f"{client['ip']}{about}: {bytes_text(client['bytes_charged'])} in "
        f"{client['queries']:,} queries; the costliest at {client['time']}{port}"
    )


def descriptions(event: Event) -> dict[str, str]:
    """Return an incident's details as readable text, keyed by label, such as "Status"."""
    custom, texts = event["dnsguard"], {}
    facts, incident = custom["evidence"], custom["incident"]
    texts["Status"] = (
        f"{incident.get('verdict') or incident['status']}; opened {incident['opened']}"
    )
    if incident.get("note"):
        texts["Note"] = printable(incident["note"])
    if "parent" in incident:
        texts["Part of"] = f"incident {incident['parent']}"
    if (count := custom.get("domain_count", 0)) > (incident["key"] == "domain"):
        texts["Domains"] = f"{count:,}: {domains_text(custom['domains'], count)}"
    if "view" in custom:
        chance = f"drawn, with a chance of {custom['probability']:.0%}"
        model = custom["model"]
        texts["Flagged by"] = (
            f"{custom['view']}, {'certain' if custom['decision'] == 'certain' else chance}; "
            f"model {model['generation']}{', still learning' * model['learning']}"
        )
    if "queries" not in facts:
        return texts
    (_, total), *parts = facts["bytes_charged"].items()
    split = [f"{PART_NAMES.get(part, part)} {bytes_text(x)}" for part, x in parts if x >= 0.5]
    texts["Charged"] = f"{bytes_text(total)}: {', '.join(split)}"
    baseline, span = custom["baseline"]["bytes"], duration_text(custom["window"]["seconds"])
    texts["Baseline"] = f"{bytes_text(baseline)} in {span}" if baseline else "none"
    texts["First seen"] = facts["first_seen"]
    if subtree := facts["subtree"]:
        texts["Subtree"] = f"{subtree['name']}, with {subtree['share']:.0%} of the bytes"
    about = "about " * facts["distinct_names_estimated"]
    texts["Queries"] = (
        f"{facts['queries']:,}, for {about}{facts['distinct_names']:,} distinct names"
    )
    texts["Types"] = _shares_text("type", facts["types"]) or "none"
    answers = facts["responses"]
    texts["Responses"] = (
        f"{answers['count']:,}: {_shares_text('code', answers['codes'])}; "
        f"{bytes_text(answers['mean_bytes'])} on average, "
        f"{bytes_text(answers['largest_bytes'])} at most"
        if answers
        else "not visible"
    )
    if facts.get("sensors"):
        texts["Sensors"] = ", ".join(facts["sensors"])
    return texts


def sample_names(facts: dict[str, Any]) -> list[tuple[str, str]]:
    """Return (label, name) rows for the evidence's first, costliest and later query names."""
    names = facts.get("names") or {"later": []}
    rows = [("First", names.get("first")), ("Costliest", names.get("costliest"))]
    rows += [("" if number else "Later", name) for number, name in enumerate(names["later"])]
    return [(label, name) for label, name in rows if name]


def _timeline(timeline: dict[str, Any]) -> list[tuple[str, str]]:
    """Return (label, text) rows that show the timeline as an ASCII sparkline and its scale."""
    sizes, step = timeline["bytes"], duration_text(timeline["step_seconds"])
    bars = "".join(_BARS[-(-size * (len(_BARS) - 1) // max(*sizes, 1))] for size in sizes)
    scale = f"from {timeline['start']}, {step} a mark; # is {bytes_text(max(sizes))}"
    return [("Timeline", f"|{bars}|"), ("", scale)]


def incident_text(event: Event) -> str:
    """Return the text that `incidents show` prints: the message, evidence and a tshark command."""
    facts, rows = event["dnsguard"]["evidence"], list(descriptions(event).items())
    if "queries" in facts:
        rows += [("" if n else "Clients", client_text(c)) for n, c in enumerate(facts["clients"])]
        rows += _timeline(facts["timeline"]) + sample_names(facts)
    for number, child in enumerate(event["dnsguard"].get("children", ())):
        key, size = child["domain"] or child["client"], bytes_text(child["bytes_charged"] or 0)
        rows.append(("" if number else "Children", f"{child['id'][:8]} {key}, {size}"))
    wrapper = textwrap.TextWrapper(
        79 - _LABEL_WIDTH, subsequent_indent="  ", break_on_hyphens=False
    )
    lines = [
        f"{'' if number else label:{_LABEL_WIDTH}}{line}"
        for label, text in rows
        for number, line in enumerate(wrapper.wrap(text))
    ]
    head = [f"Incident {event['dnsguard']['incident']['id']}", textwrap.fill(event["message"], 79)]
    command = facts["tshark_filter"] and f"tshark -r FILE -Y '{facts['tshark_filter']}'"
    return "\n".join([*head, "", *lines, *(["", command] if command else [])])
