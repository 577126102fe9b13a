"""Derives the names to block from malicious verdicts, and logs every name that is left out."""

import logging

from dnsguard.config import Config
from dnsguard.core.keys import CLIENT, key_text
from dnsguard.core.names import name_text
from dnsguard.detect.incident import Incident
from dnsguard.detect.stored_incidents import load_incident
from dnsguard.store.incidents import IncidentRecord
from dnsguard.store.store import Store
from dnsguard.triage.shared_names import SharedNames
from dnsguard.triage.subtrees import is_below, tunnel_subtrees

log = logging.getLogger(__name__)


def blocked_names(store: Store, config: Config) -> dict[bytes, str]:
    """Return each name to block, with the id of its incident.

    A name's latest verdict decides. For a domain that others use too, only the tunnel's subtrees
    are blocked.
    """
    malicious = [record for record in store.incidents.all() if record.verdict == "malicious"]
    with_domains = {record.parent or record.id for record in malicious if record.key[0] != CLIENT}
    for record in malicious:
        if (record.parent or record.id) not in with_domains:
            why = "its incident is of no one domain"
            _log_left_out(record, f"Client {key_text(record.key)}", why)
    incidents = {
        key: [(record, load_incident(store, record)) for record in store.incidents.of_key(key)]
        for key in sorted({record.key for record in malicious if record.key[0] != CLIENT})
    }
    shared, model = SharedNames(store, config, incidents), store.model()
    found: dict[bytes, str] = {}
    for key, key_incidents in incidents.items():
        why_shared, blocked = shared.why(key[1:]), dict[bytes, IncidentRecord]()
        for record, incident in sorted(key_incidents, key=lambda pair: pair[0].judged or 0):
            shares = {key[1:]: 1.0}
            if why_shared:
                shares = store.incidents.subtrees(record.id) or tunnel_subtrees(incident, model)
            if record.verdict == "malicious":
                if why_shared:
                    shares = _without_shared(record, shares, shared)
                    _log_left_out(
                        record,
                        key_text(key),
                        f"{why_shared}. {_replacement_text(incident, shares)}",
                    )
                blocked |= dict.fromkeys(shares, record)
            elif record.verdict:
                for name in [n for n in blocked if any(n == x or is_below(x, n) for x in shares)]:
                    why = f"the later incident {record.id[:8]} was closed as {record.verdict}"
                    _log_left_out(blocked.pop(name), name_text(name), why)
        found |= {name: record.parent or record.id for name, record in blocked.items()}
    return found


def _without_shared(
    record: IncidentRecord, shares: dict[bytes, float], shared: SharedNames
) -> dict[bytes, float]:
    """Return the subtrees in `shares` that only the attacker uses, and log the others."""
    kept = {}
    for name, share in shares.items():
        if why := shared.why(name):
            _log_left_out(record, name_text(name), why)
        else:
            kept[name] = share
    return kept


def _replacement_text(incident: Incident, shares: dict[bytes, float]) -> str:
    """Return a sentence that says what is blocked in place of a shared domain."""
    if shares:
        names = ", ".join(map(name_text, shares))
        return f"In its place: {names}, with {sum(shares.values()):.0%} of the bytes"
    if not incident.evidence.queries:
        return "Nothing is blocked in its place, as the evidence of the subtree is not kept"
    return "Nothing is blocked in its place, as no subtree is clearly the attacker's alone"


def _log_left_out(record: IncidentRecord, subject: str, why: str) -> None:
    """Warn that a name or a client from a malicious incident is not in the block list, and why."""
    log.warning("%s is left out (incident %s): %s.", subject, record.id[:8], why)
