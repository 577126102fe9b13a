"""Solve the game by exploitability descent exactly as the paper prints it in Algorithm 2.

The output and the stopping rules are those of section 5.3. The paper gives no learning rates. Here
the rates of the net and of the Lagrange multiplier both decay as powers of the iteration, with sums
that diverge and sums of squares that converge. The multiplier's rate decays faster, so that the
multiplier changes more slowly than the net.
"""

import numpy as np
import torch
from torch.nn import functional

from dnsguard.game.game import Game, GameError, Solution
from dnsguard.game.network import Network
from dnsguard.game.pareto import Candidate, Frontier
from dnsguard.game.responses import best_response, utilities
from dnsguard.game.space import Space

# The paper's K and L, and how near to 0 or 1 a false-positive rate must be to count as stuck.
PATIENCE, STUCK_ITERATIONS, STUCK_DISTANCE = 50, 500, 0.01
_NET_RATE, _NET_DECAY = 0.02, 0.55
_MULTIPLIER_RATE, _MULTIPLIER_DECAY = 1.0, 0.6
_DECAY_ITERATIONS = 200
_CLIMBS, _COVER_ROWS = 6, 32
_MAX_RESTARTS = 10


def _inspect_nothing(observations: np.ndarray) -> np.ndarray:
    return np.zeros(len(observations))


def _climbed_best_response(
    game: Game, net: Network, cover: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Return the best action and its utility (Algorithm 2, line 4).

    The search samples 256 actions for each feature, and improves each action by hill climbing.
    """
    space, (low, high) = net.space, net.space.ends
    points = random.uniform(low, high, (256 * game.dimensions, game.dimensions))
    found = utilities(game, net.probabilities, space.actions(points), cover)
    for size in np.geomspace(0.1, 0.01, _CLIMBS):
        trials = np.clip(points + size * (high - low) * random.normal(size=points.shape), low, high)
        tried = utilities(game, net.probabilities, space.actions(trials), cover)
        points, found = np.where((tried > found)[:, None], trials, points), np.maximum(tried, found)
    return space.actions(points[found.argmax(), None]), float(found.max())


def _descend(
    game: Game, net: Network, rates: float, most_iterations: int, random: np.random.Generator
) -> Solution | None:
    """Train `net`, with both learning rates multiplied by `rates`.

    Return None if the false-positive rate gets stuck near 0 or 1, or is NaN, so that training must
    start again.
    """
    rows, shares = (
        net.read(game.benign.rows),
        net.tensor(game.benign.weights / game.benign.weights.sum()),
    )
    parameters = [parameter for parameter in net.parameters() if parameter.requires_grad]
    cover, frontier = game.draw_cover(_COVER_ROWS, random), Frontier()
    multiplier, unchanged, stuck, trace = 1.0, 0, 0, []  # Line 2
    for iteration in range(most_iterations):
        action, utility = _climbed_best_response(game, net, cover, random)
        rate_tensor = shares @ net(rows).sigmoid()  # Line 5
        rate = rate_tensor.item()
        trace.append((multiplier, rate, utility))
        unchanged += 1
        if frontier.is_undominated(rate, utility):
            frontier.add(Candidate(net.export(), rate, utility))
            unchanged = 0
        is_extreme = min(rate, 1 - rate) < min(STUCK_DISTANCE, game.phi / 5, (1 - game.phi) / 5)
        stuck = stuck + 1 if is_extreme else 0
        if stuck >= STUCK_ITERATIONS or not np.isfinite(rate):
            return None
        # K is below L, so without `not is_extreme` a stuck run would stop before it could restart.
        if unchanged >= PATIENCE and not is_extreme and frontier.best_within(game.phi):
            break

        caught = functional.logsigmoid(net(net.read(game.observe(action, cover)))).mean()
        lagrangian = -caught + multiplier * (rate_tensor - game.phi)  # Line 6, Eq. 15
        slowing = 1 + iteration / _DECAY_ITERATIONS
        with torch.no_grad():
            for parameter, slope in zip(
                parameters, torch.autograd.grad(lagrangian, parameters), strict=True
            ):
                parameter.sub_(rates * _NET_RATE * slowing**-_NET_DECAY * slope)  # Line 7
        step = rates * _MULTIPLIER_RATE * slowing**-_MULTIPLIER_DECAY
        multiplier = max(0.0, multiplier + step * (rate - game.phi))  # Line 8
    # If no iterate was within the budget, mix one with the classifier that inspects nothing.
    if not frontier.best_within(game.phi):
        frontier.add(
            Candidate(
                _inspect_nothing, 0.0, best_response(game, _inspect_nothing, covers=1).utility
            )
        )
    best = frontier.best_within(game.phi)
    assert best
    details = {"trace": np.array(trace), "has_converged": len(trace) < most_iterations}
    return Solution(best.classifier, details | {"value": best.utility, "iterations": len(trace)})


def solve(
    game: Game, *, seed: int = 0, most_iterations: int = 20_000, device: str | None = None
) -> Solution:
    """Train nets, and return the best one or mix of two within the false-positive budget.

    `details["trace"]` has each iteration's multiplier, false-positive rate and best utility.
    """
    if trivial := game.trivial_solution():
        return trivial
    random, space, extra = np.random.default_rng(seed), Space.from_game(game), 2 * game.dimensions
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    for restarts in range(_MAX_RESTARTS):
        widths = 32 + extra, 32 + extra, 16 + extra
        net = Network(space, widths, seed + restarts, has_skip=False, device=device)  # Line 1
        if solution := _descend(game, net, 0.9**restarts, most_iterations, random):
            return Solution(solution.classifier, solution.details | {"restarts": restarts})
    raise GameError(f"The printed EDA got stuck {_MAX_RESTARTS} times. Use the solver 'eda'.")
