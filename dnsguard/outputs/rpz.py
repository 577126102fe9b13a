"""Builds a response policy zone (RPZ) that blocks given names and their subdomains."""

import logging
from collections.abc import Mapping

from dnsguard.core.names import labels_of, name_text, wire_name

log = logging.getLogger(__name__)

_LONGEST_NAME = 190  # Leaves room for the zone's own name, of up to 60 bytes, as a suffix.


def _why_unsafe(name: bytes) -> str | None:
    """Return why a name must be left out of the zone, or None if the name is safe to list.

    The attacker chose the name, and in a policy zone `*.com` or a name under `rpz-ip` would block
    unrelated names.
    """
    labels = labels_of(name)
    if len(labels) < 2 or b"*" in labels or labels[-1].startswith(b"rpz-"):
        return "it could block more than itself"
    return "it is too long for a policy zone" if len(name) > _LONGEST_NAME else None


def zone(incident_ids: Mapping[bytes, str], serial: int) -> str:
    """Return the zone file's text. `incident_ids` maps each name to block to its incident's id.

    A name is left out if a listed parent covers it, or, with a warning, if it is unsafe to list.
    """
    lines = ["$TTL 300", f"@ SOA localhost. hostmaster.localhost. {serial} 3600 600 604800 300"]
    lines.append("@ NS localhost.")
    written: set[bytes] = set()
    for name in sorted(incident_ids, key=lambda name: labels_of(name)[::-1]):
        labels, text, incident = labels_of(name), name_text(name) or ".", incident_ids[name]
        # A record below a wildcard would stop the wildcard matching that branch (RFC 4592).
        if any(wire_name(labels[start:]) in written for start in range(len(labels))):
            continue
        if why := _why_unsafe(name):
            log.warning("%s is left out (incident %s): %s.", text, incident[:8], why)
        else:
            lines += [f"{text} CNAME . ; incident {incident}", f"*.{text} CNAME ."]
            written.add(name)
    return "\n".join(lines) + "\n"
