"""All that the features remember between queries, and its form as a checkpoint."""

from typing import cast

import numpy as np

from dnsguard.features.case import count_randomisers
from dnsguard.features.charges import CLOCK
from dnsguard.features.hashing import HashKey
from dnsguard.features.keys import EVICTIONS, LARGEST_EVICTED, USED_SLOTS, Keys
from dnsguard.features.meter import Meter
from dnsguard.features.spelling import SPELLER
from dnsguard.features.totals import Totals
from dnsguard.features.tree import Tree
from dnsguard.records import KEY_KINDS, METER_VERSION, SECOND, Checkpoint, Health, KeyKind

KEY_SLOTS, NODE_SLOTS = 2**18, 2**20
_OVERLAP = 120 * SECOND  # One log may start a little before the last one ended.


class Tables:
    def __init__(self, secret: bytes, key_slots: int = KEY_SLOTS, node_slots: int = NODE_SLOTS):
        spellers = np.zeros(key_slots + 1, SPELLER)
        self.meter = Meter(
            HashKey.from_secret(secret), Keys.empty(key_slots), Tree.empty(node_slots), spellers
        )
        self.clock = np.zeros(1, CLOCK)
        self._totals: dict[str, Totals] = {}

    def totals(self, key: KeyKind, seconds: int) -> Totals:
        if (name := f"totals-{key}-{seconds}") not in self._totals:
            self._totals[name] = Totals(KEY_KINDS.index(key), seconds, len(self.meter.keys.rows))
        return self._totals[name]

    @property
    def now(self) -> int:
        return int(self.clock["now"][0])

    @property
    def key_count(self) -> int:
        return int(self.meter.keys.counters[USED_SLOTS])

    @property
    def evictions(self) -> int:
        return int(self.meter.keys.counters[EVICTIONS])

    def take_health(self, lost_packets: int = 0) -> Health:
        """The health since this was last called."""
        keys = self.meter.keys
        evicted, keys.counters[LARGEST_EVICTED] = float(keys.counters[LARGEST_EVICTED]), 0
        return Health(lost_packets, evicted, count_randomisers(keys.rows[: self.key_count + 1]))

    def arrays(self) -> Checkpoint:
        """Views of the parts in use, by name."""
        return self._arrays(self.key_count + 1) | {"meter_version": np.array([METER_VERSION])}

    def _arrays(self, slots: int) -> Checkpoint:
        keys, tree = self.meter.keys, self.meter.tree
        return {
            "clock": self.clock,
            "keys": keys.rows[:slots],
            "ways": keys.ways,
            "counters": keys.counters,
            "spellers": self.meter.spellers[:slots],
            "nodes": tree.nodes,
            "serial": tree.serial,
        } | {name: totals.rows[:slots] for name, totals in self._totals.items()}

    def resume(self, checkpoint: Checkpoint, time: int) -> bool:
        """Take up a checkpoint if traffic from `time` follows it.

        Earlier traffic starts afresh: a meter that has seen a tunnel's names would let them by.
        """
        is_earlier = time < checkpoint["clock"]["now"][0] - _OVERLAP
        if is_earlier or checkpoint["meter_version"][0] != METER_VERSION:
            return False
        for kind, seconds in (name.split("-")[1:] for name in checkpoint if "totals-" in name):
            self.totals(cast(KeyKind, kind), int(seconds))
        for name, array in self._arrays(len(checkpoint["keys"])).items():
            if name in checkpoint:
                array.view(np.uint8)[:] = checkpoint[name].view(np.uint8)
        self.meter.keys.counters[[EVICTIONS, LARGEST_EVICTED]] = 0
        return True
