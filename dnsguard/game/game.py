"""The generalized classification game (section 3), checked as it is made."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from dnsguard.errors import InputError
from dnsguard.game.sample import Sample

Classifier = Callable[[np.ndarray], np.ndarray]  # Rows of observations to probabilities.
Reward = Callable[[np.ndarray], np.ndarray]  # Rows of actions to what each gains.
Observation = Callable[[np.ndarray, np.ndarray], np.ndarray]  # Of rows of actions and of cover.


class GameError(InputError, ValueError):
    """A game, or a request of a solver, that makes no sense."""


@dataclass(frozen=True)
class Solution:
    classifier: Classifier
    details: dict[str, Any] = field(default_factory=dict)  # What the solver found on the way.

    def __call__(self, observations: ArrayLike) -> np.ndarray:
        """The probability of inspecting each row."""
        return self.classifier(np.atleast_2d(np.asarray(observations, float)))


def _identity(actions: np.ndarray, _: np.ndarray) -> np.ndarray:
    return actions  # Eq. 3


_OBSERVATIONS: dict[str, Observation] = {"identity": _identity, "additive": np.add}  # Eq. 7


class Game:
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
        """The attacker picks an action between `lower` and `upper`.

        The defender sees `observation(action, row)` for a random row of `cover`, which is `benign`
        unless given, and may flag a share `phi` of benign rows. An observation whose reward
        reaches `certain_from` is inspected whatever the classifier says.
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
        self._take_samples(benign, cover)
        self._check_functions()

    def _take_samples(self, benign: ArrayLike | Sample, cover: ArrayLike | Sample | None) -> None:
        self.benign = self._sample("the benign sample", benign)
        sample = self.benign if cover is None else self._sample("the cover", cover)
        # In order of reward, so that a few evenly spaced rows stand for it well.
        self.cover = sample[np.argsort(self.observed_reward(sample.rows))]

    def _sample(self, what: str, given: ArrayLike | Sample) -> Sample:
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
        """The reward of the nearest action, since what is observed may lie outside the bounds."""
        return self.reward(observations.clip(self.lower, self.upper))

    def observe(self, actions: np.ndarray, cover: np.ndarray) -> np.ndarray:
        """Each action with each row of cover, action by action."""
        return self.observation(
            actions.repeat(len(cover), axis=0), np.tile(cover, (len(actions), 1))
        )

    def draw_cover(self, size: int, random: np.random.Generator) -> np.ndarray:
        return self.cover.stratified(1 if self.is_exact else size, random)

    def false_positive_rate(self, classifier: Classifier) -> float:
        return self.benign.mean(classifier(self.benign.rows))

    def on(self, benign: ArrayLike | Sample, phi: float | None = None) -> "Game":
        """The same game with other benign rows, which are its cover too: a test set, say."""
        other = copy.copy(self)
        other._take_samples(benign, None)
        other.phi = self.phi if phi is None else phi
        return other

    def split(self, random: np.random.Generator) -> tuple["Game", "Game"]:
        """Two thirds for training and one for validation, as in section 6."""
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
        """At phi = 1 all is inspected. At 0 nothing is, by a net that is never quite 0."""
        if 0 < self.phi < 1:
            return None
        return Solution(lambda rows: np.full(len(rows), self.phi))


def _finite(what: str, numbers: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(numbers, float)
    except (TypeError, ValueError) as error:
        raise GameError(f"Only numbers, in rows of one length, can be in {what}: {error}") from None
    if not np.isfinite(array).all():
        raise GameError(f"There is a NaN or an infinity in {what}. Remove or replace it.")
    return array
