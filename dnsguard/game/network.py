"""The neural net that both EDA solvers train: a torch version of the numpy `Net`.

EDA is the exploitability descent algorithm, which trains a net against the attacker's best
response.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dnsguard.game.space import Space
from dnsguard.model.classifier import Net


class Network(nn.Module):
    """A net that maps points of a `Space` to logits of the inspection probability.

    Half of the hidden units are ReLUs, and half are concave: min(x, 0). With free weights this is
    equivalent to a plain ReLU net. With non-negative weights the net is monotone, yet can still be
    convex or concave.
    """

    def __init__(
        self,
        space: Space,
        widths: Sequence[int],
        seed: int,
        *,
        has_skip: bool,
        is_monotone: bool = False,
        device: str = "cpu",
    ) -> None:
        super().__init__()
        self.space, self.is_monotone, self.device = space, is_monotone, device
        random = np.random.default_rng(seed)
        shapes = list(itertools.pairwise([len(space.scale), *widths, 1]))
        self.weights = nn.ParameterList(
            self.tensor(
                random.uniform(0, 2 / shape[0], shape)
                if is_monotone
                else random.uniform(-1, 1, shape) * math.sqrt(3 / shape[0])
            )
            for shape in shapes
        )
        self.biases = nn.ParameterList(
            self.tensor(random.normal(0, 0.5, width)) for width in [*widths, 1]
        )
        start = np.full(len(space.scale), float(has_skip and is_monotone) / len(space.scale) ** 0.5)
        self.skip = nn.Parameter(self.tensor(start), requires_grad=has_skip)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32, device=self.device)

    def read(self, observations: np.ndarray) -> Tensor:
        """Convert observations to the net's input tensor."""
        return self.tensor(self.space.points(observations))

    def forward(self, points: Tensor) -> Tensor:
        hidden = points
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            convex, concave = torch.addmm(bias, hidden, weight).chunk(2, dim=1)
            hidden = torch.cat([convex.relu(), concave.clamp(max=0)], dim=1)
        return torch.addmm(self.biases[-1], hidden, self.weights[-1])[:, 0] + points @ self.skip

    @torch.no_grad()
    def probabilities(self, observations: np.ndarray) -> np.ndarray:
        """Return each observation's inspection probability, computed on this net's device."""
        return to_array(self(self.read(observations)).sigmoid())

    @torch.no_grad()
    def constrain(self) -> None:
        """Clamp negative weights to 0, if the net must be monotone."""
        if self.is_monotone:
            for weight in (*self.weights, self.skip):
                weight.clamp_(min=0)

    def export(self, extra_bias: float = 0.0) -> Net:
        """Return an equivalent numpy `Net`, with `extra_bias` added to the output logit."""
        weights, biases = ([to_array(p) for p in part] for part in (self.weights, self.biases))
        weights[0] /= self.space.spread[:, None]
        skip = to_array(self.skip) / self.space.spread
        biases[0] -= self.space.centre @ weights[0]
        biases[-1] += extra_bias - self.space.centre @ skip
        return Net(self.space.scale, tuple(weights), tuple(biases), skip)


def to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy().copy()
