"""Turn a key's history and popularity into the context that a view's net reads.

A key's room is the most bytes that an attacker can expect to move through it undetected in one
window of a view. A ceiling is an upper limit on a room, set relative to the room of a key with no
history. A tier is a domain's class of popularity: unlisted, top million, top 10,000 or reverse
zone. A block is a stretch of history that is read as one: a day, or six hours while the history is
short. The reward is what the attacker gains from a window, usually its bytes. A provisional
baseline is one that a domain earns after the learning period, by being seen unflagged on several
days.
"""

from dataclasses import dataclass

import numpy as np

from dnsguard.config import Config
from dnsguard.core.keys import KeyKind
from dnsguard.core.tiers import TIERS, TOP_10K, UNLISTED
from dnsguard.core.windows import (
    BURST,
    CLIENT_NEW_BYTES_A_DOMAIN,
    ENTROPY,
    FEATURES,
    LENGTH,
    NEW_BYTES,
    QUERIES,
    SPECIAL,
)
from dnsguard.model.context_net import Contexts
from dnsguard.model.model import Model
from dnsguard.model.views import View

# The least room of a key, in bytes. A quiet site's budget would allow less, but an incident over a
# few names would tell an analyst nothing.
MIN_ROOMS: dict[KeyKind, float] = {"domain": 100.0, "client": 1000.0}
MIN_NEW_NAMES_ROOM = CLIENT_NEW_BYTES_A_DOMAIN + 50
# An attacker can give an unlisted domain any history, so history multiplies its room by at most
# the first of these. A provisional history multiplies any domain's room by at most the second.
MAX_UNLISTED_GAIN, MAX_PROVISIONAL_GAIN = 4.0, 1.5
_NO_LIMIT = 1e30


def min_room(view: View) -> float:
    return MIN_NEW_NAMES_ROOM if view.is_of_new_names else MIN_ROOMS[view.key]


def cover_ratio(view: View, config: Config) -> float:
    """Return how many times a new key's room a known key may have, beyond its baseline limit."""
    applies = config.baseline_multiple and (view.key == "domain" or view.is_of_new_names)
    return config.cover_ratio if applies else 1.0


@dataclass(frozen=True)
class Histories:
    """What some blocks of history say of some keys in one view, with a row for each key."""

    baselines: np.ndarray  # The largest of each feature, or zeros if the key has no history.
    smallest: np.ndarray  # The smallest of the blocks' largest rewards.
    presence: np.ndarray  # The share of the blocks in which the key was seen.
    is_provisional: np.ndarray  # Whether the history is from after the learning period.
    tiers: np.ndarray

    @staticmethod
    def empty(tiers: np.ndarray) -> "Histories":
        zeros = np.zeros(len(tiers))
        return Histories(np.zeros((len(tiers), len(FEATURES))), zeros, zeros, zeros > 0, tiers)

    def __getitem__(self, which: np.ndarray | slice) -> "Histories":
        return Histories(*(column[which] for column in vars(self).values()))

    @property
    def has_history(self) -> np.ndarray:
        return np.asarray(self.baselines.any(axis=1))

    def inputs(self, view: View) -> np.ndarray:
        """Return the net's inputs. Each is about 0 to 2, and a key with no history has zeros."""
        largest = self.baselines.astype(float)
        queries, has_history = np.maximum(largest[:, QUERIES], 1), self.has_history
        sizes = view.reward_of(largest), self.smallest, *largest.T[[QUERIES, BURST, NEW_BYTES]]
        is_in_tier = self.tiers[:, None] == np.arange(1, len(TIERS))
        return np.column_stack(
            [
                is_in_tier * ~has_history[:, None],
                is_in_tier * has_history[:, None],
                *(has_history, self.is_provisional, self.presence),
                *(np.log1p(size) / 5 for size in sizes),
                np.log1p(largest[:, LENGTH] / queries) / 4,
                largest[:, ENTROPY] / queries / 4,
                np.log1p(largest[:, SPECIAL] / queries),
            ]
        )

    def contexts(self, view: View, config: Config) -> Contexts:
        """Return the keys' contexts, with the ceilings that the configuration puts on a room."""
        usual, has_history = (
            view.reward_of(self.baselines.astype(float)),
            self.has_history,
        )
        is_unlisted = (self.tiers == UNLISTED) & (view.key == "domain")
        limits = np.select(
            [~has_history, self.is_provisional, is_unlisted],
            [1.0, MAX_PROVISIONAL_GAIN, MAX_UNLISTED_GAIN],
            _NO_LIMIT,
        )
        extra = (config.baseline_multiple or 0) * usual
        ratios = np.full(len(usual), cover_ratio(view, config), float)
        # `cover_ratio` is a multiple of the room that gives the leak bound, whatever the tier.
        is_established = has_history & ~self.is_provisional
        references = np.where(is_established, UNLISTED, self.tiers)
        if config.popular_domains is None and view.key == "domain":
            references[is_established] = TOP_10K
        return Contexts(self.inputs(view), usual, references, extra, ratios, limits)


def prior_from(starter: Model, view: View) -> np.ndarray:
    """Return the prior of a view's net: the starter's rooms by tier, relative to the unlisted one.

    A site sees few new domains that are listed, too few to learn their rooms from nothing.
    """
    references = new_key_inputs(view)
    for rule in starter.rules:
        if rule.tier_rooms is not None and (rule.view.key, rule.view.reward) == (
            view.key,
            view.reward,
        ):
            rooms = rule.tier_rooms.sum(axis=1)
            return np.log(rooms / rooms[UNLISTED]) @ references
    return np.zeros(references.shape[1])


def new_key_inputs(view: View) -> np.ndarray:
    """Return the net's inputs for a key with no history, in each tier."""
    return Histories.empty(np.arange(len(TIERS))).inputs(view)
