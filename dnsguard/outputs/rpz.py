"""A response policy zone that blocks some names and all below them."""

import logging
from collections.abc import Mapping

from dnsguard.core.names import labels_of, name_text, wire_name

log = logging.getLogger(__name__)

_LONGEST_NAME = 190  # The zone's own name, of up to 60 bytes, comes after it.


def _why_unsafe(name: bytes) -> str | None:
    """The attacker chose it. In a policy zone, `*.com` or a name in `rpz-ip` would block others."""
    labels = labels_of(name)
    if len(labels) < 2 or b"*" in labels or labels[-1].startswith(b"rpz-"):
        return "it could block more than itself"
    return "it is too long for a policy zone" if len(name) > _LONGEST_NAME else None


def zone(incident_ids: Mapping[bytes, str], serial: int) -> str:
    """`incident_ids` holds the names to block."""
    lines = ["$TTL 300", f"@ SOA localhost. hostmaster.localhost. {serial} 3600 600 604800 300"]
    lines.append("@ NS localhost.")
    written: set[bytes] = set()
    for name in sorted(incident_ids, key=lambda name: labels_of(name)[::-1]):
        labels, text, incident = labels_of(name), name_text(name) or ".", incident_ids[name]
        # A record below a wildcard would stop it from matching that branch (RFC 4592).
        if any(wire_name(labels[start:]) in written for start in range(len(labels))):
            continue
        if why := _why_unsafe(name):
            log.warning("%s is left out (incident %s): %s.", text, incident[:8], why)
        else:
            lines += [f"{text} CNAME . ; incident {incident}", f"*.{text} CNAME ."]
            written.add(name)
    return "\n".join(lines) + "\n"
