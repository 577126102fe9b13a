"""A classifier whose threshold depends on context: facts that an attacker cannot change.

A small net gives each context an offset o and a value V. An amount x is flagged with probability
1 - V / (x - o), and for certain from o + 8 V. Whatever the net has learned, an attacker can then
expect to move at most o + V undetected. That sum is called the context's room.

A ceiling is an upper limit on a room, set relative to the room of a key with no history.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dnsguard.model.classifier import closed_form

CERTAIN_MULTIPLE = 8  # An incident is certain at this many times the value.
MAX_OFFSET_SHARE = 0.98  # Some value is always left, so that the decision stays a random one.
OUTPUTS = 3
_MAX_EXPONENT = 40


def flag_probability(amounts: np.ndarray, offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the probability of flagging each amount."""
    excess = amounts - offsets
    return np.where(excess >= CERTAIN_MULTIPLE * values, 1.0, closed_form(excess, values))


@dataclass(frozen=True)
class Contexts:
    """What is known of some keys, with a row for each key in every array."""

    inputs: np.ndarray  # What the net reads.
    usual: np.ndarray  # The largest amount in the key's history, or 0 if it has no history.
    # Each key is compared with one of the net's reference contexts, which have no history. Its room
    # is at most `extra + ratio * reference room`, and at most `limit * reference room`.
    reference: np.ndarray
    extra: np.ndarray
    ratio: np.ndarray
    limit: np.ndarray

    @staticmethod
    def without_history(inputs: np.ndarray, reference: np.ndarray) -> "Contexts":
        zeros, ones = np.zeros(len(inputs)), np.ones(len(inputs))
        return Contexts(inputs, zeros, reference, zeros, ones, ones)

    @staticmethod
    def join(parts: Sequence["Contexts"]) -> "Contexts":
        return Contexts(*map(np.concatenate, zip(*(vars(p).values() for p in parts), strict=True)))

    @property
    def is_reference(self) -> np.ndarray:
        """Return which keys have no history, and so have the room of their reference context."""
        return np.asarray(self.limit == 1)

    def __len__(self) -> int:
        return len(self.usual)

    def __getitem__(self, which: np.ndarray | slice) -> "Contexts":
        return Contexts(*(column[which] for column in vars(self).values()))


class Pass(NamedTuple):
    """The steps of a forward pass. The rows of the reference contexts come first."""

    inputs: np.ndarray
    hidden: np.ndarray
    added: np.ndarray  # The two learned parts of each room: a constant, and a share of `usual`.
    rooms: np.ndarray
    offset_shares: np.ndarray
    # By how much a room grows with its reference room if a ceiling holds it down, and otherwise 0.
    ceiling_slopes: np.ndarray


@dataclass(frozen=True)
class ContextNet:
    """One tanh layer with a linear skip connection."""

    hidden_weights: np.ndarray
    hidden_biases: np.ndarray
    output_weights: np.ndarray
    skip_weights: np.ndarray
    output_biases: np.ndarray
    references: np.ndarray  # The inputs of each context that has no history.
    floor: float  # Every key has room for this much beyond its usual amount, ceilings permitting.
    scale: float = 1.0  # A factor on every room, which is set last, to spend the budget exactly.

    def reference_contexts(self) -> Contexts:
        return Contexts.without_history(self.references, np.arange(len(self.references)))

    def forward(self, contexts: Contexts) -> Pass:
        """Run the net on its references and then `contexts`, keeping what a gradient needs."""
        every = Contexts.join([self.reference_contexts(), contexts])
        hidden = np.tanh(every.inputs @ self.hidden_weights + self.hidden_biases)
        outputs = hidden @ self.output_weights + every.inputs @ self.skip_weights
        added = np.exp(np.clip(outputs + self.output_biases, -_MAX_EXPONENT, _MAX_EXPONENT))
        shares = MAX_OFFSET_SHARE * added[:, 2] / (1 + added[:, 2])
        added = added[:, :2] * np.column_stack([np.ones(len(every)), every.usual])
        least = self.floor + every.usual
        rooms = np.maximum(self.scale * (least + added.sum(axis=1)), least)
        reference = rooms[every.reference]
        by_history, by_limit = every.extra + every.ratio * reference, every.limit * reference
        ceilings = np.minimum(by_history, by_limit)
        slopes = np.where(by_history < by_limit, every.ratio, every.limit)
        slopes *= (rooms > ceilings) & ~every.is_reference
        return Pass(every.inputs, hidden, added, np.minimum(rooms, ceilings), shares, slopes)

    def __call__(self, contexts: Contexts) -> np.ndarray:
        """Return each context's offset and value, as two columns."""
        result, skipped = self.forward(contexts), len(self.references)
        rooms, shares = result.rooms[skipped:], result.offset_shares[skipped:]
        return np.column_stack([rooms * shares, rooms * (1 - shares)])
