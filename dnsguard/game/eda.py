"""Exploitability descent (section 5.2), in a fast form. It departs from Algorithm 2 in four ways.

1. One population of attacks lives across steps and climbs by gradient; the worst are resampled.
2. The net descends on a soft maximum of their log utilities, which sharpens as training goes on.
3. The output bias is solved for the budget at each step, so every iterate is feasible and there
   is no multiplier to wait for.
4. The benign tail is kept whole, the bulk is sampled with weights, and the net reads asinh(x).
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dnsguard.classifier import Net
from dnsguard.game.cfs import game_value
from dnsguard.game.game import Game, Sample, thin

_WIDTH = 32
_ATTACKS, _RESAMPLED, _COVERS, _BENIGN_ROWS = 192, 16, 24, 4096
_SHARPNESS = (4.0, 200.0)
_NET_RATE, _ATTACK_RATE = (0.02, 0.001), (0.2, 0.01)


class _TrainedNet(nn.Module):
    """`Net`, as torch trains it. Non-negative weights make it monotone."""

    def __init__(self, scale: np.ndarray, is_monotone: bool, random: torch.Generator) -> None:
        super().__init__()
        self.scale, self.is_monotone = _tensor(scale), is_monotone
        shapes = [(len(scale), _WIDTH), (_WIDTH, _WIDTH), (_WIDTH, 1)]
        self.weights = nn.ParameterList(
            torch.rand(shape, generator=random) * 2 / shape[0] for shape in shapes
        )
        self.biases = nn.ParameterList(
            torch.randn(outputs, generator=random) * 0.5 for _, outputs in shapes
        )
        self.skip = nn.Parameter(torch.ones(len(scale)))
        self.centre = math.asinh(1)

    def forward(self, observations: Tensor) -> Tensor:
        hidden = inputs = torch.asinh(observations / self.scale) - self.centre
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            convex, concave = torch.addmm(bias, hidden, weight).chunk(2, dim=1)
            hidden = torch.cat([convex.relu(), concave.clamp(max=0)], dim=1)
        return (hidden @ self.weights[-1])[:, 0] + inputs @ self.skip

    @torch.no_grad()
    def constrain(self) -> None:
        if self.is_monotone:
            for weight in (*self.weights, self.skip):
                weight.clamp_(min=0)

    def export(self, output_bias: float) -> Net:
        weights, biases = ([_array(p) for p in part] for part in (self.weights, self.biases))
        skip = _array(self.skip)
        biases[0] -= self.centre * weights[0].sum(axis=0)
        biases[-1] = np.array([output_bias - self.centre * skip.sum()])
        return Net(_array(self.scale), tuple(weights), tuple(biases), skip)


def _tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(np.ascontiguousarray(array), dtype=torch.float32)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().double().numpy().copy()


def _budget_bias(logits: Tensor, shares: Tensor, phi: float, guess: float) -> Tensor:
    """The bias that spends exactly `phi`, with the gradient that holds it there."""

    def newton_step(at: Tensor) -> Tensor:
        chances = torch.sigmoid(at)
        spent, slope = shares @ chances, shares @ (chances * (1 - chances))
        # On a log scale, where the spending is nearly linear in the bias.
        return (math.log(phi) - spent.log()) * (spent / slope.clamp(min=1e-30)).detach()

    with torch.no_grad():
        low, high = -float(logits.max()) - 60, -float(logits.min()) + 60
        for _ in range(60):
            step = float(newton_step(logits + guess))
            if abs(step) < 1e-4:
                break
            low, high = (low, guess) if step < 0 else (guess, high)
            guess = guess + step if low < guess + step < high else (low + high) / 2
    return guess + newton_step(logits + guess)


def _log_utilities(
    game: Game, net: _TrainedNet, bias: Tensor, actions: Tensor, cover: Tensor
) -> Tensor:
    """The logarithm of Eq. 1."""
    observed = (actions[:, None] + cover).flatten(end_dim=1)
    passes = functional.logsigmoid(-(net(observed) + bias))
    passes = passes - 30 * (game.reward(observed) >= game.certain_from)
    log_passing = passes.view(len(actions), -1).logsumexp(dim=1) - math.log(len(cover))
    return game.reward(actions).clamp(min=1e-12).log() + log_passing


def _in_order(game: Game, sample: Sample, most: int, random: np.random.Generator) -> Sample:
    kept, weights = thin(game.reward(sample.rows), sample.weights, most, random)
    return Sample(sample.rows[kept], weights)


def solve(game: Game, *, is_monotone: bool, steps: int = 600, seed: int = 0) -> Net:
    """A net that spends `game.phi` on the benign sample, and leaves the attacker the least."""
    random, torch_random = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    benign = _in_order(game, game.benign, _BENIGN_ROWS, random)
    game = replace(game, cover=game.cover and _in_order(game, game.cover, _BENIGN_ROWS, random))
    scale = game.scale(game_value(game.reward(benign.rows), game.phi, benign.weights))
    rows, shares = _tensor(benign.rows), _tensor(benign.weights / benign.weights.sum())
    net = _TrainedNet(scale, is_monotone, torch_random)

    # Attacks move in the net's input space, where a step means as much at any size.
    low, high = _tensor(np.arcsinh(game.lower / scale)), _tensor(np.arcsinh(game.upper / scale))

    def fresh_attacks(count: int) -> Tensor:
        return low + (high - low) * torch.rand(count, len(low), generator=torch_random) ** 2

    attacks = nn.Parameter(fresh_attacks(_ATTACKS))
    descent = torch.optim.Adam(net.parameters(), betas=(0.9, 0.99))
    ascent = torch.optim.Adam([attacks], betas=(0.5, 0.9), maximize=True)
    bias = torch.tensor(0.0)
    schedule = (
        np.geomspace(*ends, steps).tolist() for ends in (_SHARPNESS, _NET_RATE, _ATTACK_RATE)
    )
    for step, (sharpness, net_rate, attack_rate) in enumerate(zip(*schedule, strict=True)):
        descent.param_groups[0]["lr"], ascent.param_groups[0]["lr"] = net_rate, attack_rate
        bias = _budget_bias(net(rows), shares, game.phi, bias.item())
        cover = _tensor(game.stratified_cover(_COVERS, random))
        gains = _log_utilities(game, net, bias, net.scale * attacks.sinh(), cover)
        (attacks.grad,) = torch.autograd.grad(gains.sum(), attacks, retain_graph=True)
        descent.zero_grad()
        ((sharpness * gains).logsumexp(dim=0) / sharpness).backward(inputs=list(net.parameters()))
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        descent.step()
        ascent.step()
        net.constrain()
        with torch.no_grad():
            attacks.clamp_(low, high)
            if step % 4 == 0:
                attacks[gains.argsort()[:_RESAMPLED]] = fresh_attacks(_RESAMPLED)

    with torch.no_grad():
        logits, weights = net(_tensor(game.benign.rows)).double(), game.benign.weights
        bias = _budget_bias(logits, torch.tensor(weights / weights.sum()), game.phi, bias.item())
    return net.export(bias.item())
