"""Tells the clients that sent an incident's data from those that merely looked up its domain."""

from dnsguard.core.keys import CLIENT
from dnsguard.detect.incident import Incident
from dnsguard.store.incidents import IncidentRecord

NOTABLE_BYTES = 500  # No single query name is charged this much.
_NOTABLE_SHARE = 0.05


def is_notable(amount: float, total: float) -> bool:
    """Return whether `amount` bytes reach NOTABLE_BYTES, or 5% of an incident's `total`."""
    return amount >= min(NOTABLE_BYTES, _NOTABLE_SHARE * total)


def senders(record: IncidentRecord, incident: Incident) -> set[bytes]:
    """Return the addresses that the incident's events named, or that sent notable bytes in it."""
    if record.key[0] == CLIENT:
        return {record.key[1:]}
    evidence = incident.evidence
    named = [
        *(
            ip
            for ip, client in evidence.clients.items()
            if is_notable(client.bytes, evidence.total)
        ),
        *incident.reported_clients,
        incident.trigger and incident.trigger.client,
        record.client and record.client.hex(),
    ]
    return {bytes.fromhex(ip) for ip in named if isinstance(ip, str) and ip}
