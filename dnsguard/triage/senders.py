"""Which clients had a part in an incident, as against those that only asked for its domain."""

from dnsguard.core.keys import CLIENT
from dnsguard.detect.incident import Incident
from dnsguard.store.incidents import Record

NOTABLE_BYTES = 500  # More than any one name is charged.
_NOTABLE_SHARE = 0.05


def is_notable(amount: float, total: float) -> bool:
    return amount >= min(NOTABLE_BYTES, _NOTABLE_SHARE * total)


def senders(record: Record, incident: Incident) -> set[bytes]:
    """The addresses that its events named, and those with a notable part of its bytes."""
    if record.key[0] == CLIENT:
        return {record.key[1:]}
    dossier = incident.dossier
    named = [
        *(ip for ip, client in dossier.clients.items() if is_notable(client.bytes, dossier.total)),
        *incident.told_clients,
        incident.flag and incident.flag.client,
        record.client and record.client.hex(),
    ]
    return {bytes.fromhex(ip) for ip in named if isinstance(ip, str) and ip}
