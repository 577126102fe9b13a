"""The two randomized classifiers, in numpy: the closed form, and a neural net's forward pass.

This is the only forward pass used for scoring. Equation numbers are those of Petrova et al.,
Discovering Imperfectly Observable Adversarial Actions using Anomaly Detection.

The reward is what the attacker gains from a window, usually its bytes.
"""

from dataclasses import dataclass

import numpy as np


def closed_form(reward: np.ndarray, value: float | np.ndarray) -> np.ndarray:
    """Return the probability of inspection, max(0, 1 - value / reward), or 0 for no reward.

    This is Eq. 6, with the candidate value where the paper prints V*.
    """
    return 1 - np.divide(value, reward, out=np.ones(reward.shape), where=reward > value)


@dataclass(frozen=True)
class Net:
    """A neural net whose inputs are asinh(x / scale).

    Half of each hidden layer has a convex activation, and half has a concave one.
    """

    scale: np.ndarray
    weights: tuple[np.ndarray, ...]  # Each matrix has the shape (inputs, outputs).
    biases: tuple[np.ndarray, ...]
    skip: np.ndarray  # The weights of a skip connection from the inputs to the logit.

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        """Return the probability of inspecting each row."""
        hidden = inputs = np.arcsinh(observations / self.scale)
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            hidden = hidden @ weight + bias
            convex, concave = np.hsplit(hidden, 2)
            np.maximum(convex, 0, out=convex)
            np.minimum(concave, 0, out=concave)
        logit = (hidden @ self.weights[-1] + self.biases[-1])[:, 0] + inputs @ self.skip
        return np.exp(-np.logaddexp(0, -logit))
