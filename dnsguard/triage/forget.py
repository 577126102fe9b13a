"""Removing every trace of a client or a name from a state."""

import logging
import re
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from dnsguard.detect.incident import Incident
from dnsguard.errors import InputError
from dnsguard.features.tables import Tables
from dnsguard.model import Model
from dnsguard.outputs.text import key_text
from dnsguard.records import CLIENT, labels_of, pack_keys, unpack_keys
from dnsguard.store import Store
from dnsguard.store.history import UNKNOWN, Chunk
from dnsguard.triage.records import load_incident, save_incident

log = logging.getLogger(__name__)

_DAEMONS_DELAY_SECONDS = 60


@dataclass(frozen=True)
class Subject:
    """A client, or a name with all that is below it. It is spelled as a key is."""

    key: bytes

    def covers(self, key: bytes) -> bool:
        if self.key[0] == CLIENT or key[0] == CLIENT:
            return key == self.key
        return self.covers_name(key[1:])

    def covers_name(self, name: bytes) -> bool:
        if self.key[0] == CLIENT or not name.lower().endswith(self.key[1:]):
            return False
        own = labels_of(self.key[1:])
        return labels_of(name.lower())[-len(own) :] == own

    def _pattern(self) -> str:
        text = re.escape(key_text(self.key)).replace("\\\\", "\\\\+")  # JSON doubles a backslash.
        return rf"(?i)(?<![\w-]){text}(?![\w-]|[.:]\w)"

    def is_in(self, text: str) -> bool:
        return bool(re.search(self._pattern(), text))

    def struck_from(self, text: str) -> str:
        return re.sub(self._pattern(), "(forgotten)", text)

    def strike_from(self, incident: Incident) -> None:
        """For an incident of another key."""
        dossier, address = incident.dossier, self.key[1:].hex() * (self.key[0] == CLIENT)

        def kept(name: str | None) -> str | None:
            return None if name is None or self.covers_name(bytes.fromhex(name)) else name

        dossier.clients.pop(address, None)
        incident.day_clients.pop(address, None)
        incident.told_clients = [client for client in incident.told_clients if client != address]
        dossier.first_name, dossier.costliest_name = map(
            kept, (dossier.first_name, dossier.costliest_name)
        )
        dossier.later_names = list(filter(kept, dossier.later_names))
        dossier.subtrees = {name: size for name, size in dossier.subtrees.items() if kept(name)}
        if flag := incident.flag:
            client = "" if flag.client == address else flag.client
            incident.flag = replace(flag, client=client, name=kept(flag.name) or "")


def forget(store: Store, subject: Subject) -> None:
    if not store.has_writer():
        if checkpoint := store.checkpoint():
            tables = Tables(store.secret)
            tables.resume(checkpoint, 2**62)
            tables.forget(subject.key)
            kept = {name: a for name, a in checkpoint.items() if not name.startswith("open_")}
            store.save_checkpoint(kept | tables.arrays())
        _strike(store, subject)
    else:  # The daemon rewrites the checkpoint, and starts no retrain while the request stands.
        with store.requests.asking(subject.key, _DAEMONS_DELAY_SECONDS) as is_heard:
            if not is_heard:
                raise InputError(f"What writes to {store.folder} does not answer. Try again.")
            _strike(store, subject)
    for draft in store.folder.rglob("*.draft"):
        draft.unlink(missing_ok=True)
    for damaged in store.folder.glob("*.damaged-*"):
        log.warning("%s cannot be read, so may still hold it. Delete that file.", damaged)
    if not store.purge():
        raise OSError("Another program is reading the state, so its log remains. Try again.")


def _strike(store: Store, subject: Subject) -> None:
    store.history.rewrite(lambda chunk: _chunk_without(chunk, subject))
    store.models.rewrite(lambda model: _model_without(model, subject))
    if absences := store.arrays("absences"):
        keys = unpack_keys(absences["keys"].tobytes())
        rows = [row for row, key in enumerate(keys) if not subject.covers(key)]
        packed = np.frombuffer(pack_keys([keys[row] for row in rows]), np.uint8)
        store.save_arrays(
            "absences", absences | {"keys": packed, "absences": absences["absences"][rows]}
        )
    with store.transaction():
        for record in store.incidents.listed():
            if subject.covers(record.key):
                store.incidents.delete(record.id)
            elif state := store.incidents.state(record.id):
                subject.strike_from(incident := load_incident(store, record))
                if incident.state() != state:
                    save_incident(store, incident)
        store.guidance.forget(subject.covers)
        store.outbox.delete_where(subject.is_in)
        store.edit_notes(subject.struck_from)


def _chunk_without(chunk: Chunk, subject: Subject) -> Chunk | None:
    """The windows of other keys stay, with no client if it was this one."""
    keys, clients = (
        np.array([*(not subject.covers(key) for key in listed), True])
        for listed in (chunk.keys, chunk.clients)
    )
    if keys.all() and clients.all():
        return None
    rows = keys[chunk.windows["key"]]
    windows, leaders = chunk.windows[rows], chunk.leaders[rows]
    windows["key"] = (np.cumsum(keys) - 1)[windows["key"]]
    is_known = clients[leaders] & (leaders != UNKNOWN)
    leaders = np.where(is_known, (np.cumsum(clients) - 1)[leaders], UNKNOWN).astype("<i4")
    return replace(
        chunk,
        keys=list(compress(chunk.keys, keys)),
        windows=windows,
        clients=list(compress(chunk.clients, clients)),
        leaders=leaders,
    )


def _model_without(model: Model, subject: Subject) -> Model:
    def is_kept(key: str) -> bool:
        return not subject.covers(bytes.fromhex(key))

    old = model.learning
    learning = replace(
        old,
        capped_clients={key: rate for key, rate in old.capped_clients.items() if is_kept(key)},
        to_review={k: list(filter(is_kept, by)) for k, by in old.to_review.items() if is_kept(k)},
    )
    return replace(model.without(set(filter(subject.covers, model.keys))), learning=learning)
