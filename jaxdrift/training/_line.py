"""A game in one dimension as a table of its potential, for two classes."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.everywhere import CLEAR, has_known_tails, last_bend
from jaxdrift._core.plan import Batch
from jaxdrift._core.problem import lower
from jaxdrift._core.solution import Solution
from jaxdrift._core.solver import Solver
from jaxdrift._numerics.arrays import Scalar
from jaxdrift.games._continuous import Game
from jaxdrift.games._discrete import DiscreteGame
from jaxdrift.losses._base import Loss
from jaxdrift.solvers._solve import solve
from jaxdrift.training._potentials import Labels, Losses, Potential, Scores, Times, between_rows, change_of_loss

_POSITIONS, _TIMES = 769, 65
# In deviations, for a discrete game or a loss whose tails are not known.
_REGION = 8.0


class LineTable(Potential):
    """The `potentials` at evenly spaced positions from `ends[0]` to `ends[1]`, and at times to go evenly spaced
    in their square roots."""

    potentials: Float[Array, "times positions"]
    ends: Float[Array, " 2"]
    loss: Loss

    def __call__(self, behind: Scores, is_label: Labels, times: Times) -> Losses:
        table, ends = self.potentials.astype(behind.dtype), self.ends.astype(behind.dtype)
        last = table.shape[1] - 1
        margins, spacing = behind.sum(0), (ends[1] - ends[0]) / last
        nearest = jnp.clip(margins, ends[0] + spacing, ends[1] - spacing)
        inside = jnp.maximum((nearest - ends[0]) / spacing, 1)
        cell = jnp.minimum(jax.lax.stop_gradient(inside).astype(jnp.int32), last - 2)
        before, left, right, after = (between_rows(table, times, cell + offset) for offset in (-1, 0, 1, 2))
        # Catmull and Rom's cubic has continuous slopes, which are the gradients that train.
        u, slopes, rise = inside - cell.astype(inside.dtype), ((right - before) / 2, (after - left) / 2), right - left
        cubic = left + u * (rise + (1 - u) * ((1 - u) * (slopes[0] - rise) - u * (slopes[1] - rise)))
        return cubic + change_of_loss(self.loss, margins[:, None], nearest[:, None], margins != nearest)


def on_line(game: Game | DiscreteGame, solver: Solver | None) -> LineTable:
    times = 1 - np.linspace(0, 1, _TIMES) ** 2
    if isinstance(game, DiscreteGame):
        times = np.round(times * game.rounds)
    problem = lower(game)
    has_tails = problem.rounds is None and has_known_tails(problem)
    region = last_bend(problem, Batch.of(problem)) + CLEAR if has_tails else _REGION
    solution = solve(game, solver, times=times if isinstance(game, DiscreteGame) else "all", region=region)
    potentials, ends = _table_and_ends(solution, jnp.asarray(times, float))
    return LineTable(2, potentials, ends, game.loss)


@jax.jit
def _table_and_ends(
    solution: Solution, times: Float[Array, " times"]
) -> tuple[Float[Array, "times positions"], Float[Array, " 2"]]:
    problem, ends = solution._solved.problem, jax.lax.stop_gradient(solution._solved.extent()[:, 0])
    if problem.rounds is None:
        positions = jnp.linspace(ends[0], ends[1], _POSITIONS)
        return jax.lax.map(jax.checkpoint(lambda time: solution.potential(positions, time)), times), ends
    cell = abs(problem.noise.frame.basis).reshape(())
    ends += np.array([1, -1.0]) * jax.lax.stop_gradient(jnp.minimum(2 * cell, (ends[1] - ends[0]) / 4))
    positions = jnp.linspace(ends[0], ends[1], _POSITIONS)

    def on_lattice(time: Scalar) -> Float[Array, " positions"]:
        """In straight lines between the round's points."""
        below = jax.vmap(solution._solved.nearest, (0, None))(positions[:, None] - cell / 2, time)[:, 0]
        low, high = solution.potential(jnp.stack([below, below + cell]), time)
        return low + (positions - below) / cell * (high - low)

    return jax.lax.map(on_lattice, times), ends
