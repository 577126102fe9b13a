"""Saves the detector's incidents to the store, and loads them back."""

import logging
from dataclasses import replace

from dnsguard.core.times import SECOND
from dnsguard.detect.incident import Incident
from dnsguard.store.incidents import IncidentRecord
from dnsguard.store.store import Store

log = logging.getLogger(__name__)


def save_incident(store: Store, incident: Incident, closed: int | None = None) -> None:
    """Store an incident and its children."""
    with store.transaction():
        for member in incident.members:
            store.incidents.save(_record_of(member, closed), member.to_json())


def _record_of(incident: Incident, closed: int | None) -> IncidentRecord:
    """Return an incident's row for the store. `closed` is in epoch seconds, or None if open."""
    return IncidentRecord(
        incident.id,
        incident.key,
        incident.opened // SECOND,
        incident.last_triggered,
        closed,
        client=bytes.fromhex(incident.client) if incident.client else None,
        bytes=incident.bytes_charged or None,
        is_of_new_names=incident.is_of_new_names,
        parent=incident.parent,
    )


def load_incident(store: Store, record: IncidentRecord) -> Incident:
    """Return the record's incident, with no evidence if that has expired or is damaged."""
    if state := store.incidents.evidence_json(record.id):
        try:
            return replace(Incident.from_json(state), parent=record.parent)
        except (ValueError, KeyError, TypeError):
            log.error("The evidence of incident %s is damaged.", record.id)
    opened = record.opened * SECOND
    return Incident(record.id, record.key, opened, record.last_alert, parent=record.parent)


def load_with_children(store: Store, record: IncidentRecord) -> Incident:
    children = [load_incident(store, child) for child in store.incidents.children_of(record.id)]
    return replace(load_incident(store, record), children=children)


def load_open_incidents(store: Store) -> list[Incident]:
    """Return the open incidents and their children as one flat list."""
    return [load_incident(store, record) for record in store.incidents.still_open()]
