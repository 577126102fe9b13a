"""The state that feature extraction keeps between queries, and its checkpoints."""

import secrets
from collections.abc import Iterable
from typing import cast

import numpy as np

from dnsguard.core.checkpoint import (
    CHANGED_SLOTS,
    CHECKPOINT_ID,
    STORED_CHAR_MODELS,
    Checkpoint,
    is_by_slot,
)
from dnsguard.core.health import Health
from dnsguard.core.keys import CLIENT, DOMAIN, KEY_KINDS, KeyKind, domain_key
from dnsguard.core.times import SECOND, WINDOW_SECONDS
from dnsguard.core.windows import METER_VERSION
from dnsguard.features.meter.case_0x20 import count_randomisers
from dnsguard.features.meter.char_model import CHAR_MODEL
from dnsguard.features.meter.charge import CLOCK
from dnsguard.features.meter.cost import Meter
from dnsguard.features.meter.key_table import EVICTIONS, LARGEST_EVICTED, USED_SLOTS, KeyTable
from dnsguard.features.meter.label_tree import LabelTree
from dnsguard.features.meter.new_names import (
    NEW_NAME_ENTRIES,
    NEW_NAMES,
    reset_new_names,
    restore_new_names,
    saved_new_names,
)
from dnsguard.features.qname import hash_keys, registered_domain
from dnsguard.features.totals import Totals
from dnsguard.jit.hashing import HashKey
from dnsguard.jit.memory import aligned

KEY_SLOTS, NODE_SLOTS = 2**18, 2**20
_OVERLAP = 120 * SECOND  # One log may start a little before the last one ended.


class FeatureTables:
    def __init__(
        self,
        secret: bytes,
        key_slots: int = KEY_SLOTS,
        node_slots: int = NODE_SLOTS,
        *,
        is_live: bool = False,
    ) -> None:
        """`is_live` keeps the totals of earlier spans, as only live traffic can have a backlog."""
        self._is_live = is_live
        char_models = aligned(key_slots + 1, CHAR_MODEL)
        self.meter = Meter(
            HashKey.from_secret(secret),
            KeyTable.empty(key_slots),
            LabelTree.empty(node_slots),
            char_models,
            aligned(NEW_NAME_ENTRIES, NEW_NAMES),
        )
        self.clock = np.zeros(1, CLOCK)
        self._totals: dict[str, Totals] = {}
        # The time and id of the last full checkpoint. A time of 0 means that one is due.
        self._full_checkpoint_time = self._full_checkpoint_id = 0

    def totals(self, key: KeyKind, seconds: int) -> Totals:
        """Return the running totals for a kind of key and a span, creating them on first use."""
        if (name := f"totals-{key}-{seconds}") not in self._totals:
            kind, slots = KEY_KINDS.index(key), len(self.meter.keys.rows)
            self._totals[name] = Totals(kind, seconds, slots, keeps_earlier=self._is_live)
        return self._totals[name]

    @property
    def started(self) -> int:
        return int(self.clock["started"][0])

    @property
    def now(self) -> int:
        return int(self.clock["now"][0])

    @property
    def key_count(self) -> int:
        return int(self.meter.keys.counters[USED_SLOTS])

    @property
    def evictions(self) -> int:
        return int(self.meter.keys.counters[EVICTIONS])

    def health(self, lost_packets: int = 0, *, resets: bool = False) -> Health:
        """Return the capture's health since the last call with `resets`."""
        keys = self.meter.keys
        largest_evicted = float(keys.counters[LARGEST_EVICTED])
        if resets:
            keys.counters[LARGEST_EVICTED] = 0
        randomisers = count_randomisers(keys.rows[: self.key_count + 1])
        return Health(lost_packets, largest_evicted, randomisers)

    def checkpoint(self, *, only_changes: bool = False) -> Checkpoint:
        """Return the used parts of the tables by name. A full checkpoint holds views, not copies.

        With `only_changes`, if few keys changed since the last full checkpoint, return only those
        keys and leave out the label tree. Losing part of the tree only makes some names cost again
        what they cost when new.
        """
        arrays, keys = self._arrays(self.key_count + 1), self.meter.keys
        is_changed = arrays["keys"]["last_time"] >= self._full_checkpoint_time
        if only_changes and self._full_checkpoint_time and is_changed.mean() < 0.25:
            slots, ways = np.flatnonzero(is_changed), np.flatnonzero(is_changed[keys.ways["slot"]])
            arrays = {name: array[slots] for name, array in arrays.items() if is_by_slot(name)}
            arrays |= {CHANGED_SLOTS: slots, "changed_ways": ways, "ways": keys.ways[ways]}
            arrays |= {"clock": self.clock, "counters": keys.counters}
        else:  # The totals of a window that is open now will change when it closes.
            self._full_checkpoint_time = max(self.now - self.now % (WINDOW_SECONDS * SECOND), 1)
            self._full_checkpoint_id = secrets.randbits(63)
        return arrays | {
            "meter_version": np.array([METER_VERSION]),
            CHECKPOINT_ID: np.array(self._full_checkpoint_id),
            **saved_new_names(self.meter.new_names, self.now),
        }

    def reset_key(self, key_hash: int) -> None:
        """Set a key's totals, its burst and its `new_bytes` to zero."""
        keys, self._full_checkpoint_time = self.meter.keys.rows[: self.key_count + 1], 0
        slots = np.flatnonzero(keys["hash"] == key_hash)
        keys["day_bytes"][slots] = keys["burst"][slots] = 0
        self.meter.keys.floors[:] = self.meter.keys.late_bursts["burst"][slots] = 0
        reset_new_names(self.meter.new_names, key_hash)
        for totals in self._totals.values():
            totals.clear(slots)

    def forget(self, topmost_keys: Iterable[bytes], all_keys: Iterable[bytes]) -> None:
        """Erase some clients, and some names with their subdomains. Only keyed hashes remain.

        The meter keeps each key's last labels, so `all_keys` must list the keys below the names.
        """
        for key in topmost_keys:
            self._forget_key(key)
        hashes = hash_keys(self.meter.hash_key, [key for key in all_keys if key[0] == DOMAIN])
        slots = np.flatnonzero(np.isin(self.meter.keys.rows["hash"], hashes))
        self.meter.char_models[slots] = np.zeros(1, CHAR_MODEL)

    def _forget_key(self, key: bytes) -> None:
        """Erase one client or one name. The name may be a subdomain of a registered domain."""
        keys = self.meter.keys.rows[: self.key_count + 1]
        table_key = key if key[0] == CLIENT else domain_key(registered_domain(key[1:]))
        (key_hash,), self._full_checkpoint_time = hash_keys(self.meter.hash_key, [table_key]), 0
        # A character model holds its key's last labels. A client's model holds labels of names with
        # no public suffix, so every client's model is cleared too.
        is_stale = (
            (keys["hash"] == key_hash) | (keys["kind"] == CLIENT) | ~keys["is_char_model_ready"]
        )
        self.meter.char_models[np.flatnonzero(is_stale)] = np.zeros(1, CHAR_MODEL)
        if table_key == key:
            self.reset_key(key_hash)
        for totals in self._long_totals() if key[0] == CLIENT else ():
            hi, lo = np.frombuffer(key[1:], "<i8")
            as_top_client = np.flatnonzero(
                (totals["client_hi"] == hi) & (totals["client_lo"] == lo)
            )
            totals["client_hi"][as_top_client] = totals["client_lo"][as_top_client] = 0

    def rewind(self, time: int) -> None:
        """Cap every stored time at `time` after the clock was set back. All totals are kept."""
        keys, self._full_checkpoint_time = self.meter.keys.rows[: self.key_count + 1], 0
        columns = keys["last_time"], keys["burst_time"], self.clock["now"], self.clock["started"]
        for column in (*columns, *(totals["time"] for totals in self._long_totals())):
            np.minimum(column, time, out=column)
        np.minimum(keys["first_seconds"], time // SECOND, out=keys["first_seconds"])
        self.meter.new_names["rank"] = 0
        np.minimum(seconds := self.meter.new_names["seconds"], time // SECOND, out=seconds)
        self.meter.keys.floors[:] = 0

    def _long_totals(self) -> list[np.ndarray]:
        """Return the used rows of the totals whose span is longer than one window."""
        return [t.rows[: self.key_count + 1] for t in self._totals.values() if len(t.rows)]

    def _arrays(self, slots: int) -> Checkpoint:
        keys, tree = self.meter.keys, self.meter.tree
        return {
            "clock": self.clock,
            "keys": keys.rows[:slots],
            "ways": keys.ways,
            "counters": keys.counters,
            STORED_CHAR_MODELS: self.meter.char_models[:slots],
            "nodes": tree.nodes,
            "serial": tree.serial,
        } | {name: totals.rows[:slots] for name, totals in self._totals.items() if len(totals.rows)}

    def resume(self, checkpoint: Checkpoint, time: int) -> bool:
        """Load a checkpoint if traffic from `time` follows it, and return whether it was loaded.

        Earlier traffic starts afresh, as a meter that has seen a tunnel's names would charge little
        for them. A checkpoint from another version of the meter is not loaded either.
        """
        is_earlier = time < checkpoint["clock"]["now"][0] - _OVERLAP
        if is_earlier or checkpoint["meter_version"][0] != METER_VERSION:
            return False
        for kind, seconds in (
            name.split("-")[1:] for name in checkpoint if name.startswith("totals-")
        ):
            self.totals(cast(KeyKind, kind), int(seconds))
        for name, array in self._arrays(len(checkpoint["keys"])).items():
            if name in checkpoint:
                array.view(np.uint8)[:] = checkpoint[name].view(np.uint8)
        restore_new_names(self.meter.new_names, checkpoint)
        self.meter.keys.counters[[EVICTIONS, LARGEST_EVICTED]] = 0
        return True
