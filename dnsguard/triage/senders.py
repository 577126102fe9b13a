"""Which clients had a part in an incident, as against those that only asked for its domain."""

from dnsguard.core.keys import CLIENT
from dnsguard.detect.incident import Incident
from dnsguard.store.incidents import IncidentRecord

NOTABLE_BYTES = 500  # More than any one name is charged.
_NOTABLE_SHARE = 0.05


def is_notable(amount: float, total: float) -> bool:
    return amount >= min(NOTABLE_BYTES, _NOTABLE_SHARE * total)


def senders(record: IncidentRecord, incident: Incident) -> set[bytes]:
    """The addresses that its events named, and those with a notable part of its bytes."""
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
