"""Converts an incident's evidence to the fields that events, reports and `incidents show` use."""

import re
from typing import Any

from dnsguard.core.addresses import address_text
from dnsguard.core.formatting import time_text
from dnsguard.core.keys import CLIENT
from dnsguard.core.names import labels_of, name_text
from dnsguard.core.suffix_rules import is_public_suffix
from dnsguard.core.times import SECOND
from dnsguard.detect.evidence import SHOWN_CLIENTS, Evidence
from dnsguard.features.pseudonyms import is_pseudonym

_SHOWN_CODES = 8
_TYPES = {
    **{1: "A", 2: "NS", 5: "CNAME", 6: "SOA", 10: "NULL", 12: "PTR", 13: "HINFO", 15: "MX"},
    **{16: "TXT", 25: "KEY", 28: "AAAA", 33: "SRV", 35: "NAPTR", 43: "DS", 46: "RRSIG"},
    **{48: "DNSKEY", 52: "TLSA", 64: "SVCB", 65: "HTTPS", 99: "SPF", 255: "ANY", 257: "CAA"},
}
_RCODES = dict(enumerate(("NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED")))


def _hex_name_text(hex_name: str | None) -> str | None:
    """Return the text of a wire-format name that is stored in hex, or None for no name."""
    return None if hex_name is None else name_text(bytes.fromhex(hex_name)) or "."


def _top_codes(
    field: str, counts: dict[str, float], known: dict[int, str], unknown: str, total: int
) -> list[dict[str, Any]]:
    """Return the counts of the top query types or rcodes, and the rest of `total` as "other".

    `counts` must have the most frequent code first. The result is a list, not an object keyed by
    code, because the attacker chooses the codes and a SIEM indexes a limited number of fields.
    """
    named = [(known.get(int(code), unknown + code), int(count)) for code, count in counts.items()]
    shown = named[:_SHOWN_CODES]
    if rest := total - sum(count for _, count in shown):
        shown.append(("other", rest))
    return [{field: name, "count": count} for name, count in shown]


def _timeline(evidence: Evidence) -> dict[str, Any]:
    """Return the queries and bytes charged in each time step, with zeros for the empty steps."""
    steps = {int(start): (int(count), round(size)) for start, count, size in evidence.timeline}
    starts = range(min(steps), max(steps) + 1, evidence.step_seconds)
    counts, sizes = zip(*(steps.get(start, (0, 0)) for start in starts), strict=True)
    start = time_text(starts[0] * SECOND, "seconds")
    return {
        "start": start,
        "step_seconds": evidence.step_seconds,
        "queries": counts,
        "bytes": sizes,
    }


def _tshark_filter(key: bytes) -> str | None:
    """Return a tshark display filter for a key's DNS traffic, or None for a pseudonymous client.

    The filter contains no single quote, so it can be pasted between single quotes in a shell.
    """
    if key[0] == CLIENT:
        address = address_text(key[1:])
        family = "ipv6" if ":" in address else "ip"
        return None if is_pseudonym(key[1:]) else f"dns && {family}.addr == {address}"
    if not (labels := labels_of(domain := key[1:])):
        return 'dns.qry.name == "<Root>"'
    if all(re.fullmatch(rb"[\w-]+", label) for label in labels):
        # Below a public suffix or a bare host name, each name has a key of its own.
        start = "^" if len(labels) < 2 or is_public_suffix(domain) else "(^|[.])"
        return f'dns.qry.name matches "(?i){start}{b"[.]".join(labels).decode()}$"'
    # tshark escapes or replaces unusual bytes in a name's text, so match the wire format instead.
    wire = re.sub(rb"\W", lambda odd: rb"\\x%02x" % ord(odd[0]), domain + b"\0")
    return f'dns matches "(?i){wire.decode()}"'


def evidence_fields(key: bytes, evidence: Evidence) -> dict[str, Any]:
    """Return the value of an event's `dnsguard.evidence` field."""
    facts: dict[str, Any] = {"tshark_filter": _tshark_filter(key)}
    if evidence.sensors:
        facts["sensors"] = evidence.sensors
    if not evidence.queries:
        return facts
    subtree, answers = evidence.dominant_subtree(), int(sum(evidence.rcodes.values()))
    shown = {evidence.first_name, evidence.costliest_name}
    return {
        "since": time_text(evidence.first_time),
        "until": time_text(evidence.last_time),
        "first_seen": time_text(evidence.first_seen * SECOND, "seconds"),
        "queries": evidence.queries,
        "distinct_names": evidence.distinct_names,
        "distinct_names_estimated": evidence.is_estimated,
        "bytes_charged": {
            part: round(amount, 1)
            for part, amount in {"total": evidence.total, **evidence.parts}.items()
        },
        "subtree": subtree and {"name": name_text(subtree[0]), "share": round(subtree[1], 3)},
        "clients": [
            {
                "ip": address_text(bytes.fromhex(address)),
                "bytes_charged": round(client.bytes, 1),
                "queries": client.queries,
                "shared": bool(client.shared),
                "shared_because": client.shared,
                "role": client.role,
                "port": client.port or None,
                "time": time_text(client.time, "microseconds"),
            }
            for address, client in list(evidence.clients.items())[:SHOWN_CLIENTS]
        ],
        "types": _top_codes("type", evidence.types, _TYPES, "TYPE", evidence.named_queries),
        "timeline": _timeline(evidence),
        "names": {
            "first": _hex_name_text(evidence.first_name),
            "costliest": _hex_name_text(evidence.costliest_name),
            "later": [_hex_name_text(name) for name in evidence.later_names if name not in shown],
        },
        "responses": {
            "count": answers,
            "codes": _top_codes("code", evidence.rcodes, _RCODES, "RCODE", answers),
            "mean_bytes": round(evidence.answer_bytes / answers, 1),
            "largest_bytes": evidence.largest_answer,
        }
        if answers
        else None,
    } | facts
