"""EDA for a game with context: the attacker picks a cover, and then an amount.

This is exploitability descent (Petrova et al., section 5) on the classifier of `ContextNet`. For
that classifier the best response is known exactly: under a silent cover, the attacker's utility is
the cover's room. So each step descends on the mean logarithm of the rooms, while a Lagrange
multiplier holds the false positives at their budget. The nets are small enough for numpy.

A cover is a domain or client that the attacker sends data through. It is silent if it has no benign
traffic. A key's room is the most bytes that an attacker can expect to move through it undetected in
one window of a view. A ceiling is an upper limit on a room, set relative to the room of a key with
no history.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dnsguard.model.context_net import (
    CERTAIN_MULTIPLE,
    MAX_OFFSET_SHARE,
    OUTPUTS,
    ContextNet,
    Contexts,
    Pass,
    flag_probability,
)

# A few keys decide the tail, and tomorrow's will differ in size. So each benign amount is jittered
# by a log-normal factor, which plays the part of the paper's kernel density estimate. These are the
# deviations for the part of an amount that is usual for its key, and for the rest.
USUAL_DEVIATION, EXCESS_DEVIATION = 0.15, 0.5
_INPUT_NOISE = 0.15  # Keeps the net from learning single keys by heart.
_WEIGHT_DECAY, _SKIP_DECAY = 0.02, 0.002
_LEARNING_RATE, _MULTIPLIER_RATE, _MULTIPLIER_RANGE = 0.05, 0.05, (1e-3, 30.0)
_MAX_SPENT = 3.0  # As a multiple of the budget.
_STEPS_BETWEEN_SELECTIONS = 20
_MAX_DOUBLINGS = 40
_MAX_ROWS, _JITTERED_AMOUNTS = 1024, 8192  # For each step.
_WEIGHTS = "hidden_weights", "hidden_biases", "output_weights", "skip_weights", "output_biases"


@dataclass(frozen=True)
class Signal:
    """One amount that is measured for each benign sample. Each signal gets a net of its own."""

    amounts: np.ndarray
    contexts: Contexts  # The context of each benign sample.
    references: np.ndarray  # The inputs of each context that has no history.
    covers: Contexts  # The contexts that the attacker may choose from.
    cover_weights: np.ndarray  # How much each cover matters, compared with all signals' covers.
    floor: float
    # At 0 the attacker's utility is the expected undetected amount. At 1 it is the largest amount
    # that can ever pass, which suits an attacker who needs only one success.
    certainty_weight: float = 0.0
    # For each input, the logarithm of the factor on a room that is expected before any learning.
    prior: np.ndarray | float = 0.0


@dataclass(frozen=True)
class ContextGame:
    """A sample is flagged with the highest probability that any of its signals gives."""

    signals: Sequence[Signal]
    # Given each sample's probability of being flagged, this returns the share of the budget that
    # flagging each would cost. The costs may depend on the probabilities, as when a cap applies.
    costs: Callable[[np.ndarray], np.ndarray]
    least_probabilities: np.ndarray  # What other rules give each sample, whatever the nets do.


def jittered(amounts: np.ndarray, usual: np.ndarray, deviations: np.ndarray | float) -> np.ndarray:
    """Return the amounts as they would be at so many standard deviations from what was seen."""
    within = np.minimum(amounts, usual)
    return within * np.exp(USUAL_DEVIATION * deviations) + (amounts - within) * np.exp(
        EXCESS_DEVIATION * deviations
    )


def _prior_skip_weights(signal: Signal) -> np.ndarray:
    weights = np.zeros((signal.references.shape[1], OUTPUTS))
    weights[:, 0] = signal.prior
    return weights


def _initial_net(signal: Signal, hidden_units: int, random: np.random.Generator) -> ContextNet:
    """Return a net that gives roughly three times the floor, plus twice the usual amount."""
    inputs = signal.references.shape[1]
    return ContextNet(
        random.normal(0, inputs**-0.5, (inputs, hidden_units)),
        np.zeros(hidden_units),
        np.zeros((hidden_units, OUTPUTS)),
        _prior_skip_weights(signal),
        np.array([np.log(2 * signal.floor), 0.0, 6 * signal.certainty_weight - 3]),
        signal.references,
        signal.floor,
    )


def _gradients(
    signal: Signal,
    net: ContextNet,
    result: Pass,
    references: np.ndarray,
    by_room: np.ndarray,
    by_share: np.ndarray,
) -> list[np.ndarray]:
    """Return the loss's gradient for each array of weights, from those for rooms and shares."""
    count, shares = len(net.references), result.offset_shares
    through_ceilings = (by_room * result.ceiling_slopes)[count:]
    # A room that is above its ceiling is still pushed down, or it could never come back.
    by_room = np.where(result.ceiling_slopes > 0, np.maximum(by_room, 0), by_room)
    by_room[:count] += np.bincount(references, through_ceilings, count)
    by_output = np.column_stack(
        [by_room[:, None] * result.added, by_share * shares * (1 - shares / MAX_OFFSET_SHARE)]
    )
    by_hidden = by_output @ net.output_weights.T * (1 - result.hidden**2)
    return [
        result.inputs.T @ by_hidden + _WEIGHT_DECAY * net.hidden_weights,
        by_hidden.sum(axis=0),
        result.hidden.T @ by_output + _WEIGHT_DECAY * net.output_weights,
        result.inputs.T @ by_output
        + _SKIP_DECAY * (net.skip_weights - _prior_skip_weights(signal)),
        by_output.sum(axis=0),
    ]


class _Adam:
    def __init__(self, net: ContextNet) -> None:
        self._weights = [getattr(net, name) for name in _WEIGHTS]
        self._moments = [np.zeros((2, *weights.shape)) for weights in self._weights]
        self._steps = 0

    def step(self, gradients: Sequence[np.ndarray], rate: float) -> None:
        """Change the net's weights in place."""
        self._steps += 1
        rate *= (1 - 0.99**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        for weights, (mean, square), gradient in zip(
            self._weights, self._moments, gradients, strict=True
        ):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            weights -= rate * mean / (np.sqrt(square) + 1e-8)


@dataclass(frozen=True)
class _Selection:
    """The benign samples that some steps learn from."""

    rows: np.ndarray
    costs: np.ndarray
    contexts: list[Contexts]  # For each signal: its covers, and then the samples.


def _probabilities(
    game: ContextGame, nets: Sequence[ContextNet], deviations: float = 0.0
) -> np.ndarray:
    """Return each benign sample's probability of being flagged, after a fixed jitter."""
    pairs = zip(game.signals, nets, strict=True)
    by_signal = [
        flag_probability(
            jittered(signal.amounts, signal.contexts.usual, deviations), *net(signal.contexts).T
        )
        for signal, net in pairs
    ]
    return np.max([game.least_probabilities, *by_signal], axis=0)


def _widened_to_budget(game: ContextGame, nets: Sequence[ContextNet]) -> list[ContextNet]:
    """Return the nets with their constant parts doubled until they nearly keep the budget.

    A sample that is far past its room has almost no gradient, so descent must not start there.
    """
    doubling = np.array([np.log(2), 0, 0])
    for _ in range(_MAX_DOUBLINGS):
        probabilities = _probabilities(game, nets)
        if game.costs(probabilities) @ probabilities <= _MAX_SPENT:
            break
        nets = [replace(net, output_biases=net.output_biases + doubling) for net in nets]
    return list(nets)


def _select(
    game: ContextGame, nets: Sequence[ContextNet], random: np.random.Generator
) -> _Selection:
    """Draw the samples that jitter might get flagged, and weight them to stand for all of those."""
    nearness = np.zeros(len(game.least_probabilities))
    for signal, net in zip(game.signals, nets, strict=True):
        far_out = jittered(signal.amounts, signal.contexts.usual, 3.0)
        nearness = np.maximum(nearness, far_out / net(signal.contexts).sum(axis=1))
    # A sample just under its room is flagged only through jitter, and the costs must see that too.
    costs = game.costs(np.mean([_probabilities(game, nets, d) for d in (-1.2, 0.0, 1.2)], axis=0))
    # A sample that is further past its room is more likely to be drawn.
    importance = np.clip(nearness - 0.8, 0, 3) ** 2 + (game.least_probabilities > 0)
    importance *= costs / max(costs.max(initial=0), 1e-300)
    chances = np.minimum(importance * _MAX_ROWS / max(importance.sum(), 1e-9), 1)
    rows = np.flatnonzero(random.random(len(chances)) < chances)
    contexts = [Contexts.join([signal.covers, signal.contexts[rows]]) for signal in game.signals]
    return _Selection(rows, costs[rows] / chances[rows], contexts)


def _with_noise(contexts: Contexts, random: np.random.Generator) -> Contexts:
    noise = _INPUT_NOISE * random.standard_normal(contexts.inputs.shape)
    return replace(contexts, inputs=contexts.inputs * (1 + noise * ~contexts.is_reference[:, None]))


def _descend(
    game: ContextGame,
    nets: Sequence[ContextNet],
    selection: _Selection,
    multiplier: float,
    random: np.random.Generator,
) -> tuple[list[list[np.ndarray]], float]:
    """Return each net's gradients of the Lagrangian, and the share of the budget that is spent."""
    rows = selection.rows
    draws = int(np.clip(_JITTERED_AMOUNTS // max(len(rows), 1), 4, 64))
    deviations = random.standard_normal((len(rows), draws))
    highest = game.least_probabilities[rows, None] + 0 * deviations
    passes = []
    for signal, net, contexts in zip(game.signals, nets, selection.contexts, strict=True):
        result = net.forward(_with_noise(contexts, random))
        first = len(result.rooms) - len(rows)
        room, share = result.rooms[first:, None], result.offset_shares[first:, None]
        usual = signal.contexts.usual[rows, None]
        amounts = np.maximum(jittered(signal.amounts[rows, None], usual, deviations), room)
        probability = flag_probability(amounts, room * share, room * (1 - share)) * (amounts > room)
        highest = np.maximum(highest, probability)
        passes.append((result, first, amounts, probability))
    spent = float(selection.costs @ highest.mean(axis=1))
    multiplier *= min(spent, _MAX_SPENT)  # As in an augmented Lagrangian, this damps oscillation.
    gradients = []
    for signal, net, contexts, (result, first, amounts, probability) in zip(
        game.signals, nets, selection.contexts, passes, strict=True
    ):
        by_room, by_share = np.zeros((2, len(result.rooms)))
        # The attacker's utility: a blend of the logarithms of the room and of o + 8 V.
        covers, slack = slice(len(net.references), first), CERTAIN_MULTIPLE - 1
        by_room[covers] = signal.cover_weights / result.rooms[covers]
        by_share[covers] = -signal.certainty_weight * signal.cover_weights * slack
        by_share[covers] /= CERTAIN_MULTIPLE - slack * result.offset_shares[covers]
        # The false positives: only the signal that decides a sample has a gradient there.
        room, share = result.rooms[first:, None], result.offset_shares[first:, None]
        decides = (probability > 0) & (probability == highest)
        slopes = decides * (multiplier * selection.costs[:, None]) / (amounts - room * share) ** 2
        by_room[first:] = -(slopes * (1 - share) * amounts).mean(axis=1)
        by_share[first:] = (slopes * room * (amounts - room)).mean(axis=1)
        gradients.append(_gradients(signal, net, result, contexts.reference, by_room, by_share))
    return gradients, spent


def solve_with_context(
    game: ContextGame, *, seed: int = 0, steps: int = 300, hidden_units: int = 16
) -> list[ContextNet]:
    """Return a net for each signal. They spend about the budget; `scale` can make that exact."""
    random = np.random.default_rng(seed)
    nets = [_initial_net(signal, hidden_units, random) for signal in game.signals]
    nets = _widened_to_budget(game, nets)
    optimisers, multiplier = list(map(_Adam, nets)), 1.0
    for step in range(steps):
        if step % _STEPS_BETWEEN_SELECTIONS == 0:
            selection = _select(game, nets, random)
        gradients, spent = _descend(game, nets, selection, multiplier, random)
        rate = _LEARNING_RATE * min(1.0, 2.02 - 2 * step / steps)
        for optimiser, own in zip(optimisers, gradients, strict=True):
            optimiser.step(own, rate)
        growth = np.exp(_MULTIPLIER_RATE * min(spent - 1, 1.0))
        multiplier = float(np.clip(multiplier * growth, *_MULTIPLIER_RANGE))
    return nets
