"""The generalized classification game (section 3), with validation of its inputs.

The reward is what the attacker gains from an action that is not inspected. Cover is the benign
traffic that the defender sees mixed with the attacker's action.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from dnsguard.errors import InputError
from dnsguard.game.sample import Sample

Classifier = Callable[[np.ndarray], np.ndarray]  # Maps observations to inspection probabilities.
Reward = Callable[[np.ndarray], np.ndarray]  # Maps actions to the attacker's reward for each.
# Maps rows of actions and rows of cover traffic to the rows that the defender sees.
Observation = Callable[[np.ndarray, np.ndarray], np.ndarray]


class GameError(InputError, ValueError):
    """A game or a solver's options are invalid, or a solver failed."""


@dataclass(frozen=True)
class Solution:
    """A solver's result, which can be called as a classifier."""

    classifier: Classifier
    details: dict[str, Any] = field(default_factory=dict)  # Diagnostics, which vary by solver.

    def __call__(self, observations: ArrayLike) -> np.ndarray:
        """Return the probability of inspecting each row."""
        return self.classifier(np.atleast_2d(np.asarray(observations, float)))


def _identity(actions: np.ndarray, _: np.ndarray) -> np.ndarray:
    return actions  # Eq. 3


_OBSERVATIONS: dict[str, Observation] = {"identity": _identity, "additive": np.add}  # Eq. 7


class Game:
    """A defender inspects observations within a false-positive budget; an attacker evades."""

    def __init__(
        self,
        lower: ArrayLike,
        upper: ArrayLike,
        reward: Reward,
        benign: ArrayLike | Sample,
        phi: float,
        observation: Literal["identity", "additive"] | Observation = "identity",
        *,
        cover: ArrayLike | Sample | None = None,
        certain_from: float = np.inf,
    ) -> None:
        """Define a game in which the attacker picks an action between `lower` and `upper`.

        The defender sees `observation(action, row)` for a random row of `cover`, the traffic that
        the attacker hides in, which defaults to `benign`. The defender may flag a share `phi` of
        benign rows. An observation whose reward reaches `certain_from` is inspected whatever the
        classifier says.
        """
        self.lower, self.upper = (np.atleast_1d(_finite("the bounds", x)) for x in (lower, upper))
        if self.lower.ndim != 1 or self.lower.shape != self.upper.shape or not len(self.lower):
            raise GameError("lower and upper must each have one number for each feature.")
        if np.any(self.lower >= self.upper):
            raise GameError("Each lower bound must be below its upper bound.")
        if not 0 <= phi <= 1:
            raise GameError(f"phi is a share of benign rows, so must be from 0 to 1, not {phi}.")
        if isinstance(observation, str) and observation not in _OBSERVATIONS:
            raise GameError(
                f"observation is 'identity', 'additive' or a function, not {observation!r}."
            )
        self.observation = (
            _OBSERVATIONS[observation] if isinstance(observation, str) else observation
        )
        self.phi, self.certain_from, self._reward = float(phi), certain_from, reward
        self._set_samples(benign, cover)
        self._check_functions()

    def _set_samples(self, benign: ArrayLike | Sample, cover: ArrayLike | Sample | None) -> None:
        self.benign = self._sample("the benign sample", benign)
        sample = self.benign if cover is None else self._sample("the cover", cover)
        # The cover is sorted by reward, so that a few evenly spaced rows represent it well.
        self.cover = sample[np.argsort(self.observed_reward(sample.rows))]

    def _sample(self, what: str, given: ArrayLike | Sample) -> Sample:
        """Validate `given` and return it as a `Sample`. `what` names it in error messages."""
        rows = _finite(what, given.rows if isinstance(given, Sample) else given)
        if not rows.size:
            raise GameError(f"There are no rows in {what}.")
        rows = rows[:, None] if rows.ndim == 1 and self.dimensions == 1 else rows
        if rows.shape[1:] != self.lower.shape:
            raise GameError(
                f"The bounds have {self.dimensions} features, but {what} has shape {rows.shape}."
            )
        weights = _finite(what, given.weights) if isinstance(given, Sample) else np.ones(len(rows))
        if weights.shape != (len(rows),) or np.any(weights <= 0):
            raise GameError(f"Each row of {what} needs one positive weight.")
        return Sample(rows, weights)

    def _check_functions(self) -> None:
        """Try the reward and observation functions on many actions, so that a bad one fails now."""
        shares = np.random.default_rng(0).uniform(-0.3, 1.3, (1000, self.dimensions)).clip(0, 1)
        actions = self.lower + (self.upper - self.lower) * np.vstack(
            [shares, 0 * shares[0], 0 * shares[0] + 1]
        )
        self.reward(actions)
        covers = self.cover.stratified(len(actions), np.random.default_rng(0))
        if _finite("the observations", self.observation(actions, covers)).shape != actions.shape:
            raise GameError("observation must give one row of features for each action.")

    @property
    def dimensions(self) -> int:
        return len(self.lower)

    @property
    def is_exact(self) -> bool:
        """Whether the defender observes the action itself, with no cover traffic mixed in."""
        return self.observation is _identity

    def reward(self, actions: np.ndarray) -> np.ndarray:
        rewards = _finite("the rewards", self._reward(actions))
        if rewards.shape != (len(actions),):
            raise GameError(f"reward must give one number for each row, not shape {rewards.shape}.")
        if np.any(rewards < 0):
            worst = rewards.argmin()
            raise GameError(
                f"The reward at {actions[worst]} is {rewards[worst]:g}; none may be negative."
            )
        return rewards

    def observed_reward(self, observations: np.ndarray) -> np.ndarray:
        """Return the reward of each observation, first clipped to the bounds of the actions."""
        return self.reward(observations.clip(self.lower, self.upper))

    def observe(self, actions: np.ndarray, cover: np.ndarray) -> np.ndarray:
        """Return the observation of each action with each row of `cover`, grouped by action."""
        return self.observation(
            actions.repeat(len(cover), axis=0), np.tile(cover, (len(actions), 1))
        )

    def draw_cover(self, size: int, random: np.random.Generator) -> np.ndarray:
        """Return `size` representative rows of cover, or one row if observation is exact."""
        return self.cover.stratified(1 if self.is_exact else size, random)

    def false_positive_rate(self, classifier: Classifier) -> float:
        return self.benign.mean(classifier(self.benign.rows))

    def on(self, benign: ArrayLike | Sample, phi: float | None = None) -> "Game":
        """Return a copy of this game with other benign rows, such as a test set.

        The new rows are also the cover of the copy.
        """
        other = copy.copy(self)
        other._set_samples(benign, None)
        other.phi = self.phi if phi is None else phi
        return other

    def split(self, random: np.random.Generator) -> tuple["Game", "Game"]:
        """Return games on two thirds (training) and one third (validation) of the benign rows.

        The proportions are those of section 6. Both games keep the whole cover.
        """
        if len(self.benign) < 3:
            raise GameError(
                "This solver keeps a third of the benign rows apart, so needs 3 or more."
            )
        order, third = random.permutation(len(self.benign)), len(self.benign) // 3
        training, validation = (
            self.on(self.benign[order[third:]]),
            self.on(self.benign[order[:third]]),
        )
        training.cover = validation.cover = self.cover
        return training, validation

    def trivial_solution(self) -> Solution | None:
        """Return a classifier that inspects all if phi is 1 or nothing if phi is 0, else None.

        A net's output is never exactly 0 or 1, so these two budgets cannot be trained for.
        """
        if 0 < self.phi < 1:
            return None
        return Solution(lambda rows: np.full(len(rows), self.phi))


def _finite(what: str, numbers: ArrayLike) -> np.ndarray:
    """Return `numbers` as a float array. Raise `GameError` unless all are finite numbers."""
    try:
        array = np.asarray(numbers, float)
    except (TypeError, ValueError) as error:
        raise GameError(f"Only numbers, in rows of one length, can be in {what}: {error}") from None
    if not np.isfinite(array).all():
        raise GameError(f"There is a NaN or an infinity in {what}. Remove or replace it.")
    return array
