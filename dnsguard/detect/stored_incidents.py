"""Saves the detector's incidents to the store, and loads them back."""

import logging

from dnsguard.core.times import SECOND
from dnsguard.detect.incident import Incident
from dnsguard.store.incidents import IncidentRecord
from dnsguard.store.store import Store

log = logging.getLogger(__name__)


def save_incident(store: Store, incident: Incident, closed: int | None = None) -> None:
    trigger = incident.trigger
    record = IncidentRecord(
        incident.id,
        incident.key,
        incident.opened // SECOND,
        incident.last_triggered,
        closed,
        client=bytes.fromhex(incident.client) if incident.client else None,
        bytes=incident.evidence.total or (trigger and trigger.features["bytes"]) or None,
        is_of_new_names=bool(trigger and trigger.is_of_new_names),
    )
    store.incidents.save(record, incident.to_json())


def load_incident(store: Store, record: IncidentRecord) -> Incident:
    """Return the record's incident, with no evidence if that has expired or is damaged."""
    if state := store.incidents.evidence_json(record.id):
        try:
            return Incident.from_json(state)
        except (ValueError, KeyError, TypeError):
            log.error("The evidence of incident %s is damaged.", record.id)
    return Incident(record.id, record.key, record.opened * SECOND, record.last_alert)


def load_open_incidents(store: Store) -> list[Incident]:
    return [load_incident(store, record) for record in store.incidents.still_open()]
