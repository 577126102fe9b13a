"""A key's part in the incidents on record, and the domains that a client sent most under.

A client's own total shows neither, since it leaves out queries under domains with a baseline.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from dnsguard.core.keys import CLIENT, DOMAIN
from dnsguard.core.times import WINDOW_SECONDS
from dnsguard.core.windows import BYTES
from dnsguard.store.incidents import IncidentRecord
from dnsguard.store.store import Store
from dnsguard.triage.incident_io import load_incident
from dnsguard.triage.senders import NOTABLE_BYTES, senders


@dataclass(frozen=True)
class Involvement:
    """The amounts are over all of the incident's evidence, and None if that does not hold them."""

    record: IncidentRecord
    is_sender: bool  # Or else a client that only asked for the domain.
    bytes: float | None = None
    queries: int | None = None


def bytes_as_top_client(store: Store, client: bytes, start: int, end: int) -> dict[bytes, float]:
    """By domain, the bytes of the 20-second windows in which this client was charged most.

    Domains with only a few bytes are left out.
    """
    totals = defaultdict[bytes, float](float)
    for chunk in store.history.chunks(start, end):
        if client in chunk.clients:
            windows = chunk.windows[chunk.top_clients == chunk.clients.index(client)]
            windows = windows[(start <= windows["seconds"]) & (windows["seconds"] < end)]
            sums = np.bincount(windows["key"], windows["features"][:, BYTES])
            for number in np.flatnonzero(sums).tolist():
                totals[chunk.keys[number]] += float(sums[number])
    return {key: x for key, x in totals.items() if key[0] == DOMAIN and x >= NOTABLE_BYTES}


def involvements(
    store: Store, key: bytes, start: int, end: int, led: dict[bytes, float]
) -> list[Involvement]:
    """In all incidents opened before `end`, oldest first. `led` is of the time from `start`."""
    found = []
    for record in store.incidents.all() if key[0] == CLIENT else store.incidents.of_key(key):
        if record.opened - record.opened % WINDOW_SECONDS >= end:
            break
        is_near = record.key == key or record.key in led or record.client == key[1:]
        # Searching the evidence as text is many times quicker than loading it.
        if not is_near and key[1:].hex() not in (store.incidents.evidence_json(record.id) or ""):
            continue
        incident = load_incident(store, record)
        evidence, is_sender = incident.evidence, key[1:] in senders(record, incident)
        if record.key == key:
            found.append(Involvement(record, True, record.bytes, evidence.queries or None))
        elif record.key[0] == CLIENT:
            continue
        elif client := evidence.clients.get(key[1:].hex()):
            found.append(Involvement(record, is_sender, client.bytes, client.queries))
        # The evidence keeps only the clients charged most, and some incidents gather none.
        elif is_sender or (record.key in led and _led_while_open(store, key, record, start, end)):
            found.append(Involvement(record, True))
    return found


def _led_while_open(
    store: Store, client: bytes, record: IncidentRecord, start: int, end: int
) -> bool:
    start = max(start, record.opened - record.opened % WINDOW_SECONDS)
    return record.key in bytes_as_top_client(store, client, start, min(end, record.closed or end))
