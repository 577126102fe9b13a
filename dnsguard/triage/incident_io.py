"""Incidents into the state, and out of it."""

import logging

from dnsguard.core.times import SECOND
from dnsguard.detect.incident import Incident
from dnsguard.store.incidents import IncidentRecord
from dnsguard.store.store import Store

log = logging.getLogger(__name__)

_DAEMONS_DELAY_SECONDS = 5


def save_incident(store: Store, incident: Incident, closed: int | None = None) -> None:
    client = bytes.fromhex(incident.client) if incident.client else None
    amount = (
        incident.evidence.total or (incident.trigger and incident.trigger.features["bytes"]) or None
    )
    times = incident.opened // SECOND, incident.last_triggered, closed
    store.incidents.save(
        IncidentRecord(incident.id, incident.key, *times, client, amount), incident.to_json()
    )


def load_incident(store: Store, record: IncidentRecord) -> Incident:
    if state := store.incidents.evidence_json(record.id):
        try:
            return Incident.from_json(state)
        except (ValueError, KeyError, TypeError):
            log.error("The evidence of incident %s is damaged.", record.id)
    return Incident(record.id, record.key, record.opened * SECOND, record.last_alert)


def flush_daemon(store: Store) -> None:
    """Have a running daemon store the windows and the evidence that it holds."""
    if store.has_writer():
        with store.commands.send(None, _DAEMONS_DELAY_SECONDS):
            pass
