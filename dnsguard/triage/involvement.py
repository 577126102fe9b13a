"""Finds the stored incidents that involve a key, and the domains that a client sent most to.

A client's own totals show neither, since they leave out queries under domains with a baseline.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from dnsguard.core.keys import CLIENT, DOMAIN
from dnsguard.core.times import WINDOW_SECONDS
from dnsguard.core.windows import BYTES
from dnsguard.detect.stored_incidents import load_incident
from dnsguard.store.incidents import IncidentRecord
from dnsguard.store.store import Store
from dnsguard.triage.senders import NOTABLE_BYTES, senders


@dataclass(frozen=True)
class Involvement:
    """A key's part in one incident.

    `bytes` and `queries` cover the whole incident, and are None if the evidence lacks them.
    """

    record: IncidentRecord
    is_sender: bool  # False for a client that merely looked the domain up.
    bytes: float | None = None
    queries: int | None = None


def bytes_as_top_client(store: Store, client: bytes, start: int, end: int) -> dict[bytes, float]:
    """Return, by domain, the bytes of the windows in which this client was charged most.

    Domains with less than NOTABLE_BYTES are left out.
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
    store: Store, key: bytes, start: int, end: int, bytes_by_domain: dict[bytes, float]
) -> list[Involvement]:
    """Return the key's part in each incident that opened before `end`, oldest first.

    `bytes_by_domain` is the result of `bytes_as_top_client` from `start` to `end`.
    """
    found = []
    for record in store.incidents.all() if key[0] == CLIENT else store.incidents.of_key(key):
        if record.opened - record.opened % WINDOW_SECONDS >= end:
            break
        is_candidate = (
            record.key == key or record.key in bytes_by_domain or record.client == key[1:]
        )
        # Searching the evidence as text is many times quicker than parsing its JSON.
        if not is_candidate and key[1:].hex() not in (
            store.incidents.evidence_json(record.id) or ""
        ):
            continue
        incident = load_incident(store, record)
        evidence, is_sender = incident.evidence, key[1:] in senders(record, incident)
        if record.key == key:
            found.append(Involvement(record, True, record.bytes, evidence.queries or None))
        elif record.key[0] == CLIENT:
            continue
        elif client := evidence.clients.get(key[1:].hex()):
            found.append(Involvement(record, is_sender, client.bytes, client.queries))
        # Evidence lists only the clients charged most, and some incidents collect no evidence.
        elif is_sender or (
            record.key in bytes_by_domain
            and _was_top_client_while_open(store, key, record, start, end)
        ):
            found.append(Involvement(record, True))
    return found


def _was_top_client_while_open(
    store: Store, client: bytes, record: IncidentRecord, start: int, end: int
) -> bool:
    """Return whether the client sent notable bytes as the domain's top client in the incident."""
    start = max(start, record.opened - record.opened % WINDOW_SECONDS)
    return record.key in bytes_as_top_client(store, client, start, min(end, record.closed or end))
