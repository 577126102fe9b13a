"""The two randomized classifiers, in numpy: the closed form, and the only forward pass of a net.

Equations are those of Petrova et al., Discovering Imperfectly Observable Adversarial Actions using
Anomaly Detection.
"""

from dataclasses import dataclass

import numpy as np


def closed_form(reward: np.ndarray, value: float | np.ndarray) -> np.ndarray:
    """Eq. 6, with the trial value where the paper prints V*, and 0 where the reward is 0."""
    return 1 - np.divide(value, reward, out=np.ones(reward.shape), where=reward > value)


@dataclass(frozen=True)
class Net:
    """Reads asinh(x / scale). Half of each hidden layer is convex, and half concave."""

    scale: np.ndarray
    weights: tuple[np.ndarray, ...]  # Each is inputs by outputs.
    biases: tuple[np.ndarray, ...]
    skip: np.ndarray  # From the inputs straight to the logit.

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        """The probability of inspecting each row."""
        hidden = inputs = np.arcsinh(observations / self.scale)
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            hidden = hidden @ weight + bias
            convex, concave = np.hsplit(hidden, 2)
            np.maximum(convex, 0, out=convex)
            np.minimum(concave, 0, out=concave)
        logit = (hidden @ self.weights[-1] + self.biases[-1])[:, 0] + inputs @ self.skip
        return np.exp(-np.logaddexp(0, -logit))
