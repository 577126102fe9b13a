"""A response policy zone of the domains that analysts judged malicious."""

import logging
from collections.abc import Sequence

from dnsguard.outputs.text import key_text
from dnsguard.records import DOMAIN, labels_of
from dnsguard.store.incidents import Record

log = logging.getLogger(__name__)

_LONGEST_NAME = 190  # The zone's own name, of up to 60 bytes, comes after it.


def _is_safe(name: bytes) -> bool:
    """The attacker chose it. In a policy zone, `*.com` or a name in `rpz-ip` would block others."""
    labels = labels_of(name)
    is_special = b"*" in labels or any(label.startswith(b"rpz-") for label in labels[-1:])
    return len(labels) >= 2 and not is_special and len(name) <= _LONGEST_NAME


def zone(records: Sequence[Record], serial: int) -> str:
    """A domain's latest verdict decides."""
    judged = sorted((r for r in records if r.verdict), key=lambda r: r.judged or 0)
    lines = ["$TTL 300", f"@ SOA localhost. hostmaster.localhost. {serial} 3600 600 604800 300"]
    lines.append("@ NS localhost.")
    for key, record in sorted({record.key: record for record in judged}.items()):
        if key[0] != DOMAIN or record.verdict != "malicious":
            continue
        if _is_safe(key[1:]):
            name = key_text(key)
            lines += [f"{name} CNAME . ; incident {record.id}", f"*.{name} CNAME ."]
        else:
            log.warning("%s is left out: it could block more than itself.", key_text(key))
    return "\n".join(lines) + "\n"
