"""Implements `dnsguard forget`, which removes every trace of a client or a name from a state."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from itertools import compress

import numpy as np

from dnsguard.core.keys import domain_key, pack_keys, unpack_keys
from dnsguard.detect.stored_incidents import load_incident, save_incident
from dnsguard.errors import InputError
from dnsguard.model.model import Model
from dnsguard.pipeline import Pipeline
from dnsguard.store import lock
from dnsguard.store.feedback import FOREVER
from dnsguard.store.history import UNKNOWN_CLIENT, Chunk
from dnsguard.store.store import Store
from dnsguard.triage.daemon_flush import flush_daemon
from dnsguard.triage.erase_target import EraseTarget

log = logging.getLogger(__name__)

_DAEMON_TIMEOUT_SECONDS = 60


def forget(store: Store, target: EraseTarget) -> None:
    """Erase the target from the checkpoint, history, models, incidents, feedback and events.

    A daemon or a retrain that has read the target could write it back, so this waits for both.
    """
    with lock.forgetting(store.folder):
        target = _with_keys_below(store, target)
        with ExitStack() as request:
            if store.has_writer():
                # The daemon rewrites the checkpoint, and runs no retrain until the request ends.
                command = store.commands.send(pack_keys([*target.keys]), _DAEMON_TIMEOUT_SECONDS)
                if not request.enter_context(command):
                    raise InputError(f"What writes to {store.folder} does not answer. Try again.")
            else:
                _erase_from_checkpoint(store, target)
            with lock.learning(store.folder):
                _erase_from_store(store, target)
        for draft in store.folder.rglob("*.draft"):
            if not lock.is_held(draft):
                draft.unlink(missing_ok=True)
        for damaged in store.folder.glob("*.damaged-*"):
            log.warning("%s cannot be read, so may still hold it. Delete that file.", damaged)
        if not store.purge():
            raise OSError("Another program is reading the state, so its log remains. Try again.")


def _with_keys_below(store: Store, target: EraseTarget) -> EraseTarget:
    """Return the target, extended with every key in the history that the target covers.

    A name such as `lan` has many keys below it, and only the history stores their full names.
    """
    flush_daemon(store)
    chunks_keys = (keys for _, keys in store.history.keys_by_hour(0, FOREVER))
    below = {key for keys in chunks_keys for key in keys if target.covers(key)}
    return EraseTarget(*target.keys, *below)


def _erase_from_checkpoint(store: Store, target: EraseTarget) -> None:
    if checkpoint := store.checkpoint():
        store.save_checkpoint(Pipeline.forget_in_checkpoint(checkpoint, store.secret, target))


def _erase_from_store(store: Store, target: EraseTarget) -> None:
    """Erase the target from everything in the state but the checkpoint."""
    store.history.rewrite(lambda chunk: _chunk_without(chunk, target))
    store.models.rewrite(lambda model: _model_without(model, target))
    if absences := store.arrays("absences"):
        keys = unpack_keys(absences["keys"].tobytes())
        rows = [row for row, key in enumerate(keys) if not target.covers(key)]
        packed = np.frombuffer(pack_keys([keys[row] for row in rows]), np.uint8)
        store.save_arrays(
            "absences", absences | {"keys": packed, "absences": absences["absences"][rows]}
        )
    with store.transaction():
        for record in store.incidents.all():
            if target.covers(record.key):
                store.incidents.delete(record.id)
        for record in store.incidents.all():
            if shares := store.incidents.subtrees(record.id):
                kept = {n: share for n, share in shares.items() if not target.covers(domain_key(n))}
                store.incidents.save_subtrees(record.id, kept)
            if state := store.incidents.evidence_json(record.id):
                target.erase_from_incident(incident := load_incident(store, record))
                if incident.to_json() != state:
                    save_incident(store, incident)
        store.feedback.forget(target.covers)
        store.outbox.delete_where(target.is_in_event)
        store.edit_notes(target.redacted)


def _chunk_without(chunk: Chunk, target: EraseTarget) -> Chunk | None:
    """Return the chunk without the target's windows, or None if the chunk needs no change.

    Where the target was the top client of another key's window, that client becomes unknown.
    """
    keys, clients = (
        np.array([*(not target.covers(key) for key in listed), True])
        for listed in (chunk.keys, chunk.clients)
    )
    if keys.all() and clients.all():
        return None
    rows = keys[chunk.windows["key"]]
    windows, top_clients = chunk.windows[rows], chunk.top_clients[rows]
    windows["key"] = (np.cumsum(keys) - 1)[windows["key"]]
    is_known = clients[top_clients] & (top_clients != UNKNOWN_CLIENT)
    top_clients = np.where(is_known, (np.cumsum(clients) - 1)[top_clients], UNKNOWN_CLIENT).astype(
        "<i4"
    )
    return replace(
        chunk,
        keys=list(compress(chunk.keys, keys)),
        windows=windows,
        clients=list(compress(chunk.clients, clients)),
        top_clients=top_clients,
    )


def _model_without(model: Model, target: EraseTarget) -> Model:
    def is_kept(key: str) -> bool:
        return not target.covers(bytes.fromhex(key))

    old = model.learning
    learning = replace(
        old,
        capped_clients={key: rate for key, rate in old.capped_clients.items() if is_kept(key)},
        to_review={k: list(filter(is_kept, by)) for k, by in old.to_review.items() if is_kept(k)},
    )
    return replace(model.without_keys(set(filter(target.covers, model.keys))), learning=learning)
