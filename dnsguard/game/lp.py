"""Solve the game as a linear program on a grid (section 5.1, Eq. 8 to 11).

HiGHS takes the place of the paper's Gurobi.

The reward is what the attacker gains from an action that is not inspected.
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
from scipy import optimize, sparse, special

from dnsguard.game.game import Game, GameError, Solution

PAPER_STEPS = {1: 1000, 2: 80, 3: 12, 4: 5, 5: 4}  # Grid steps by dimensions (Table 1).
_MAX_CELLS = 2**17
_MAX_ENTRIES = 50_000_000  # A constraint matrix of this size takes about 2 GB to build.
_COVER_ROWS = 2000
# The range of bandwidths to search is in standard deviations of each feature.
_BANDWIDTHS, _SEARCH_STEPS = (0.003, 1.0), 6
_CONSTRAINTS_PER_ROUND = 150


@dataclass(frozen=True)
class _Grid:
    """A regular grid over the actions and the benign rows. Observations outside are inspected."""

    lower: np.ndarray
    upper: np.ndarray
    steps: int

    @property
    def size(self) -> int:
        return int(self.steps ** len(self.lower))

    def step_indexes(self, rows: np.ndarray) -> np.ndarray:
        """Return each row's step index along each feature. An edge belongs to the step above."""
        step_indexes = ((rows - self.lower) / (self.upper - self.lower) * self.steps).astype(int)
        return step_indexes.clip(0, self.steps - 1)

    def cells(self, rows: np.ndarray) -> np.ndarray:
        """Return each row's cell number, or `size` for a row outside the grid."""
        cells = np.ravel_multi_index(
            tuple(self.step_indexes(rows).T), (self.steps,) * len(self.lower)
        )
        return np.where(((rows < self.lower) | (rows > self.upper)).any(axis=1), self.size, cells)

    @property
    def edges(self) -> np.ndarray:
        """The cell boundaries, with one row per boundary and one column per feature."""
        return np.linspace(self.lower, self.upper, self.steps + 1)


def _best_corners(game: Game, grid: _Grid) -> np.ndarray:
    """Return the highest-reward corner of each cell that the attacker can reach (Eq. 9)."""
    spans = zip(
        grid.edges.T, grid.step_indexes(game.lower), grid.step_indexes(game.upper), strict=True
    )
    reached = [edges[first : last + 1] for edges, first, last in spans]
    starts = np.stack(np.meshgrid(*reached, indexing="ij"), -1).reshape(-1, game.dimensions)
    width = (grid.upper - grid.lower) / grid.steps
    best, rewards = starts, np.full(len(starts), -1.0)
    # Each corner is taken just inside its cell, so that it is not counted in a neighbour.
    for corner in itertools.product((1e-9, 1 - 1e-9), repeat=game.dimensions):
        actions = (starts + width * corner).clip(game.lower, game.upper)
        found = game.reward(actions)
        best, rewards = (
            np.where((found > rewards)[:, None], actions, best),
            np.maximum(found, rewards),
        )
    return best


def _passing_matrix(game: Game, grid: _Grid, cover: np.ndarray) -> sparse.csr_array:
    """Return, by action and cell, the reward times the chance of being observed in that cell.

    Observations that are certain to be inspected are left out.
    """
    actions, blocks = _best_corners(game, grid), []
    for part in np.array_split(actions, -(-len(actions) * len(cover) // 2**19)):
        observed = game.observe(part, cover)
        cells, rows = grid.cells(observed), np.arange(len(part)).repeat(len(cover))
        passes = (cells < grid.size) & (game.observed_reward(observed) < game.certain_from)
        gains = game.reward(part)[rows[passes]] / len(cover)
        blocks.append(
            sparse.csr_array((gains, (rows[passes], cells[passes])), (len(part), grid.size))
        )
    return sparse.vstack(blocks, format="csr")


def _densities(game: Game, grid: _Grid, bandwidth: float) -> np.ndarray:
    """Return each cell's share of a Gaussian kernel density estimate of the benign rows.

    The shares are normalized to sum to 1 over the grid.
    """
    rows, total = game.benign.rows, np.zeros(grid.size)
    widths = bandwidth * np.maximum(rows.std(axis=0), 1e-6 * (grid.upper - grid.lower))
    for part in np.array_split(np.arange(len(rows)), -(-len(rows) * grid.size // 2**22)):
        below = special.ndtr((grid.edges - rows[part, None]) / widths)
        shares = functools.reduce(
            lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1),
            np.diff(below, axis=1).transpose(2, 0, 1),
        )
        total += game.benign.weights[part] @ shares
    return total / total.sum()


def _solve_lp(
    passing: sparse.csr_array, densities: np.ndarray, phi: float, active: np.ndarray
) -> tuple[np.ndarray, float]:
    """Solve the LP, and return each cell's inspection probability and the value of the game.

    `active` marks the actions whose constraints are in the LP. Violated constraints are added to
    `active` in place, and the LP is solved again, until none is violated.
    """
    cost = np.append(np.zeros(len(densities)), 1)  # Eq. 8
    limits = [(0, 1)] * len(densities) + [(0, None)]  # Eq. 11
    uninspected = passing.sum(axis=1)
    while True:
        rows = np.flatnonzero(active)
        responses = sparse.hstack([-passing[rows], -np.ones((len(rows), 1))])  # Eq. 9
        # The last row is the false-positive budget (Eq. 10).
        matrix = sparse.vstack([responses, sparse.csr_array(np.append(densities, 0)[None])])
        result = optimize.linprog(cost, matrix, np.append(-uninspected[rows], phi), bounds=limits)
        if not result.success:
            raise GameError(f"HiGHS could not solve the LP: {result.message}")
        chances, value = result.x[:-1].clip(0, 1), float(result.x[-1])
        excess = np.where(active, 0, uninspected - passing @ chances - value * (1 + 1e-4))
        if not len(violated := np.flatnonzero(excess > 1e-9 * uninspected.max())):
            return chances, value
        violated = violated[np.argsort(-excess[violated])]
        active[violated[:: -(-len(violated) // _CONSTRAINTS_PER_ROUND)]] = True


def checked_steps(game: Game, steps: int | None) -> int:
    """Return the grid steps per feature, by default the paper's. Raise if the LP is too large."""
    steps = PAPER_STEPS.get(game.dimensions, 3) if steps is None else steps
    cells = steps**game.dimensions
    entries = cells * max(2**game.dimensions, 1 if game.is_exact else min(cells, _COVER_ROWS))
    if steps < 1:
        raise GameError("steps must be at least 1.")
    if entries > _MAX_ENTRIES or cells > _MAX_CELLS:
        raise GameError(
            f"An LP of {steps} steps in {game.dimensions} dimensions has {cells:,} cells and up "
            f"to {entries:,} entries; the limits are {_MAX_CELLS:,} and {_MAX_ENTRIES:,}. Give "
            "fewer steps, or use the solver 'eda'."
        )
    return steps


def solve(
    game: Game, *, seed: int = 0, steps: int | None = None, bandwidth: float | None = None
) -> Solution:
    """Return a classifier that has one inspection probability for each cell of a grid.

    With no `bandwidth`, search for the kernel bandwidth whose false-positive rate is nearest to phi
    on a held-out third of the benign rows.
    """
    steps = checked_steps(game, steps)
    if bandwidth is not None and not bandwidth > 0:
        raise GameError("bandwidth must be above 0.")
    random, rows = np.random.default_rng(seed), game.benign.rows
    training, validation = (game, game) if bandwidth else game.split(random)
    grid = _Grid(np.minimum(game.lower, rows.min(0)), np.maximum(game.upper, rows.max(0)), steps)
    passing = _passing_matrix(game, grid, game.draw_cover(_COVER_ROWS, random))
    active = np.full(passing.shape[0], game.is_exact)

    def solve_at(width: float) -> Solution:
        chances, value = _solve_lp(passing, _densities(training, grid, width), game.phi, active)
        table = np.append(chances, 1)
        details = {"value": value, "bandwidth": width, "steps": steps}
        return Solution(lambda observations: table[grid.cells(observations)], details)

    if bandwidth:
        return solve_at(bandwidth)
    (low, high), tried = _BANDWIDTHS, []
    for _ in range(_SEARCH_STEPS):
        solution = solve_at(middle := (low * high) ** 0.5)
        rate = validation.false_positive_rate(solution)
        tried.append((abs(rate - game.phi), -middle, solution))
        low, high = (middle, high) if rate > game.phi else (low, middle)
    return min(tried, key=lambda trial: trial[:2])[2]
