"""A solved game in one dimension as a table, so that a learner's loop runs no JAX."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.solution import Solution
from jaxdrift.games._common import AbstractGame, as_game
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.solvers._solve import solve

PerSheep = Float[np.ndarray, " sheep"]

_POSITIONS = 1281
_TIMES = 33
# In standard deviations. Sheep beyond it count as at its edge.
_REGION = 8
# The weights of a loss with a jump shrink to a spike at the deadline, so the clock stops short of it.
_LAST_TIME = 0.95


@dataclasses.dataclass(frozen=True)
class Table:
    """φ and w = −φ′ at evenly spaced `positions`, for evenly spaced readings of a clock that runs from 0 to 1."""

    positions: Float[np.ndarray, " positions"]
    potentials: Float[np.ndarray, "times positions"]
    weights: Float[np.ndarray, "times positions"]

    @property
    def start(self) -> float:
        return float(self.positions[len(self.positions) // 2])

    @property
    def value(self) -> float:
        return float(self.potentials[0, len(self.positions) // 2])

    def locate(self, moves: PerSheep) -> tuple[Int[np.ndarray, " sheep"], PerSheep]:
        """The cell of each sheep that has moved this far from the start, and how far along the cell it is."""
        last = len(self.positions) - 1
        place = np.clip(moves * (1 / (self.positions[1] - self.positions[0])) + last // 2, 0, last)
        cell = np.minimum(place.astype(np.intp), last - 1)
        return cell, place - cell

    def mean_potentials(self, cell: Int[np.ndarray, " sheep"], along: PerSheep, sample_weights: PerSheep) -> np.ndarray:
        """The sheep's mean potential at every time of the table."""
        mass, ahead = (
            np.bincount(cell, part, len(self.positions)) for part in (sample_weights, sample_weights * along)
        )
        # A matrix product would wake a second pool of threads beside LightGBM's.
        return np.einsum("tp,p->t", self.potentials, mass - ahead + np.roll(ahead, 1)) / mass.sum()

    def weights_at(self, clock: float) -> Float[np.ndarray, " positions"]:
        place = clock * (len(self.weights) - 1)
        row = min(int(place), len(self.weights) - 2)
        return self.weights[row] + (place - row) * (self.weights[row + 1] - self.weights[row])


def read(column: Float[np.ndarray, " positions"], cell: Int[np.ndarray, " sheep"], along: PerSheep) -> PerSheep:
    return column.take(cell) + along * np.diff(column).take(cell)


def advance(clock: float, means: Float[np.ndarray, " times"], level: float) -> tuple[float, float]:
    """The clock, moved on for as long as the mean potential stays within the level; and that mean."""
    readings = np.linspace(0, 1, len(means))
    now = float(np.interp(clock, readings, means))
    beyond = np.flatnonzero((readings > clock) & (means > level))
    if now > level:
        return clock, now
    if not len(beyond):
        return 1.0, float(means[-1])
    late = beyond[0]
    crossing = readings[late] - (means[late] - level) / (means[late] - means[late - 1]) * readings[1]
    return max(clock, float(crossing)), level


def tabulate(game: AbstractGame, last_time: float = _LAST_TIME) -> Table:
    """The clock reads 1 at `last_time`, which is a share of a discrete game's rounds."""
    with jax.enable_x64(True):
        game = as_game(game)._in_unit_time()
        if game.dimension != 1:
            raise ValueError(f"a learner needs a game in one dimension, not d={game.dimension}")
        times = np.linspace(0, last_time, _TIMES)
        if isinstance(game, DiscreteGame):
            times = np.floor(times * game.rounds)
        solution = solve(game, times=times if isinstance(game, DiscreteGame) else "all", region=_REGION)
        positions, *columns = map(np.asarray, _columns(solution, times))
    if not np.isfinite(columns).all():
        raise ValueError(f"the potential of the loss {game.loss!r} is not finite near the start")
    return Table(positions, *columns)


@jax.jit
def _columns(solution: Solution, times: Float[Array, " times"]) -> tuple[Array, Array, Array]:
    # The margin keeps a lattice's nearest point inside the region.
    low, high = solution._solved.extent()[:, 0]
    positions = (low + high) / 2 + 0.8 * (high - low) / 2 * jnp.linspace(-1, 1, _POSITIONS)

    def at(time: Array) -> tuple[Array, Array]:
        points = jax.vmap(solution._solved.nearest, (0, None))(positions[:, None], time)[:, 0]
        return solution.potential(points, time), solution.weights(points, time)

    return positions, *jax.lax.map(at, times)
