"""Saves the detector's incidents to the store, and loads them back."""

import logging

from dnsguard.core.times import SECOND
from dnsguard.detect.incident import Incident
from dnsguard.store.incidents import IncidentRecord
from dnsguard.store.store import Store

log = logging.getLogger(__name__)

_DAEMON_TIMEOUT_SECONDS = 5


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
    """Return the record's incident, with no evidence if that has expired or is damaged."""
    if state := store.incidents.evidence_json(record.id):
        try:
            return Incident.from_json(state)
        except (ValueError, KeyError, TypeError):
            log.error("The evidence of incident %s is damaged.", record.id)
    return Incident(record.id, record.key, record.opened * SECOND, record.last_alert)


def flush_daemon(store: Store) -> None:
    """Ask a running daemon to store its buffered windows and evidence, and wait a few seconds."""
    if store.has_writer():
        with store.commands.send(None, _DAEMON_TIMEOUT_SECONDS):
            pass
