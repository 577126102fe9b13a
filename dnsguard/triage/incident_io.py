"""Incidents into the state, and out of it."""

import logging

from dnsguard.core.times import SECOND
from dnsguard.detect.incident import Incident
from dnsguard.store.incidents import Record
from dnsguard.store.store import Store

log = logging.getLogger(__name__)

_DAEMONS_DELAY_SECONDS = 5


def save_incident(store: Store, incident: Incident, closed: int | None = None) -> None:
    client = bytes.fromhex(incident.client) if incident.client else None
    amount = incident.dossier.total or (incident.flag and incident.flag.features["bytes"]) or None
    times = incident.opened // SECOND, incident.last_flagged, closed
    store.incidents.save(
        Record(incident.id, incident.key, *times, client, amount), incident.state()
    )


def load_incident(store: Store, record: Record) -> Incident:
    if state := store.incidents.state(record.id):
        try:
            return Incident.of(state)
        except (ValueError, KeyError, TypeError):
            log.error("The evidence of incident %s is damaged.", record.id)
    return Incident(record.id, record.key, record.opened * SECOND, record.last_alert)


def catch_up(store: Store) -> None:
    """Have a running daemon store the windows and the evidence that it holds."""
    if store.has_writer():
        with store.requests.asking(None, _DAEMONS_DELAY_SECONDS):
            pass
