"""Solve the game by a fast form of exploitability descent (EDA, section 5.2).

This solver departs from Algorithm 2 in four ways:
1. One population of attacks persists across steps and improves by gradient ascent. The weakest
   attacks are resampled.
2. The net minimizes a soft maximum of the attacks' log utilities, which sharpens during training.
3. The output bias is solved for the false-positive budget at each step, so every iterate is
   feasible and no Lagrange multiplier has to converge.
4. The tail of the benign rows is kept whole, the bulk is sampled with weights, and the net's
   input is asinh(x).

The reward is what the attacker gains from an action that is not inspected. CFS is the closed-form
based search.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dnsguard.game.game import Game, Solution
from dnsguard.game.network import Network, to_array
from dnsguard.game.sample import thin
from dnsguard.game.space import Space

_WIDTHS = (32, 32)
_COVER_ROWS, _BENIGN_ROWS = 32, 4096
_ATTACKS_WITH_COVER, _EXACT_ATTACKS = 192, 512
# Each pair is the first and the last value of a geometric schedule over the training steps.
_SHARPNESS = (100.0, 3000.0)
_NET_RATE, _ATTACK_RATE = (0.005, 0.0001), (0.2, 0.02)
_NUDGE = 1e-4


def budget_bias(logits: Tensor, shares: Tensor, phi: float, guess: float = 0.0) -> Tensor:
    """Return the output bias at which the weighted false-positive rate is exactly `phi`.

    The result carries a gradient with respect to `logits`, so that training takes into account how
    the bias must move to keep that rate.
    """

    def newton_step(at: Tensor) -> Tensor:
        chances = torch.sigmoid(at)
        rate, slope = shares @ chances, shares @ (chances * (1 - chances))
        # The step is taken on the log of the rate, which is nearly linear in the bias.
        return (math.log(phi) - rate.log()) * (rate / slope.clamp(min=1e-30)).detach()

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
    game: Game, net: Network, bias: Tensor, attacks: np.ndarray, cover: np.ndarray
) -> tuple[Tensor, np.ndarray]:
    """Return each attack's log utility (Eq. 1), and its gradient with respect to the attack.

    The game's functions are plain numpy, so their part of the gradient is a finite difference.
    """
    space, actions = net.space, net.space.actions(attacks)
    observed = game.observe(actions, cover)
    seen = space.points(observed)
    points = net.tensor(seen).requires_grad_()
    passes = functional.logsigmoid(-(net(points) + bias))
    if game.certain_from < np.inf:
        passes = passes - net.tensor(30.0 * (game.observed_reward(observed) >= game.certain_from))
    log_passing = passes.view(len(attacks), -1).logsumexp(dim=1) - math.log(len(cover))
    (point_gradient,) = map(
        to_array, torch.autograd.grad(log_passing.sum(), points, retain_graph=True)
    )

    def log_reward(rows: np.ndarray) -> np.ndarray:
        return np.log(game.reward(rows) + 1e-12)

    # Each finite difference steps towards the middle of the range, to stay within the bounds.
    nudges, log_rewards = (
        _NUDGE * np.where(attacks > sum(space.ends) / 2, -1, 1),
        log_reward(actions),
    )
    nudged = space.actions(attacks + nudges)
    slopes = np.empty_like(attacks)
    for feature in range(game.dimensions):
        moved = actions.copy()
        moved[:, feature] = nudged[:, feature]
        slopes[:, feature] = (log_reward(moved) - log_rewards) / nudges[:, feature]
        if game.is_exact:
            slopes[:, feature] += point_gradient[:, feature]
        else:
            shift = (space.points(game.observe(moved, cover)) - seen) * point_gradient
            slopes[:, feature] += shift.reshape(len(attacks), -1).sum(axis=1) / nudges[:, feature]
    return net.tensor(log_rewards) + log_passing, slopes


def _is_reward_monotone(game: Game, space: Space, random: np.random.Generator) -> bool:
    """Return whether raising one feature never lowers the reward, in 2,000 random trials."""
    actions, others = (space.actions(space.scatter(2000, random)) for _ in range(2))
    is_raised = np.arange(game.dimensions) == random.integers(game.dimensions, size=(2000, 1))
    raised = np.where(is_raised, np.maximum(actions, others), actions)
    return bool(np.all(game.reward(raised) >= game.reward(actions)))


def solve(
    game: Game, *, seed: int = 0, is_monotone: bool | None = None, steps: int = 2500
) -> Solution:
    """Train a net as the classifier, and return it.

    With `is_monotone`, raising a feature never lowers the inspection probability. By default the
    net is monotone if the reward is monotone and actions are observed exactly, because the optimal
    classifier (CFS) is then monotone too.
    """
    if trivial := game.trivial_solution():
        return trivial
    random, space = np.random.default_rng(seed), Space.from_game(game)
    if is_monotone is None:
        is_monotone = game.is_exact and _is_reward_monotone(game, space, random)
    net = Network(space, _WIDTHS, seed, has_skip=True, is_monotone=is_monotone)
    count = _EXACT_ATTACKS if game.is_exact else _ATTACKS_WITH_COVER
    benign = game.benign
    kept, weights = thin(game.observed_reward(benign.rows), benign.weights, _BENIGN_ROWS, random)
    rows, shares = net.read(benign.rows[kept]), net.tensor(weights / weights.sum())

    attacks, bias = space.scatter(count, random), torch.tensor(0.0)
    optimizer = torch.optim.Adam(net.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = (np.geomspace(*ends, steps) for ends in (_SHARPNESS, _NET_RATE, _ATTACK_RATE))
    for step, (sharpness, net_rate, attack_rate) in enumerate(zip(*schedule, strict=True)):
        bias = budget_bias(net(rows), shares, game.phi, bias.item())
        log_utilities, slopes = _log_utilities(
            game, net, bias, attacks, game.draw_cover(_COVER_ROWS, random)
        )
        optimizer.param_groups[0]["lr"] = float(net_rate)
        optimizer.zero_grad()
        ((sharpness * log_utilities).logsumexp(dim=0) / sharpness).backward(
            inputs=list(net.parameters())
        )
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        net.constrain()

        strides = attack_rate * random.exponential(size=(count, 1))
        attacks = np.clip(attacks + strides * space.uphill(attacks, slopes), *space.ends)
        if step % 4 == 0:
            attacks[to_array(log_utilities).argsort()[: count // 4]] = space.scatter(
                count // 4, random
            )

    with torch.no_grad():
        logits, shares = net(net.read(benign.rows)).double(), torch.tensor(benign.weights)
        bias = budget_bias(logits, shares / shares.sum(), game.phi, bias.item())
    return Solution(net.export(bias.item()))
