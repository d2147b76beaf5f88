"""Any limit of many classes, read off the finest of its grids."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrift._games.symmetric import Multiclass
from jaxdrift._schemes.solver import Solver
from jaxdrift._solving.driver import solve
from jaxdrift._symmetric.limit_field import Level, SortedGridField
from jaxdrift.training._potentials import Labels, Losses, Potential, Scores, Times, between_rows


class SortedGrid(Potential):
    """It is linear on the simplices into which the order of the scores cuts a cell, so it reads one node for each
    class. Beyond the grid it is flat."""

    level: Level

    def __call__(self, behind: Scores, is_label: Labels, times: Times) -> Losses:
        snapshots, most = self.level.snapshots.astype(behind.dtype), self.level.states.largest - 1
        # The first class takes the label's place among the rivals.
        rivals = -jnp.where(is_label, behind[:1], behind)[1:] / jnp.asarray(self.level.spacing, behind.dtype)
        best = rivals.max(0, keepdims=True)
        rivals = jnp.clip(best, -most, most) + jnp.maximum(rivals - best, -most)
        below = jnp.floor(jax.lax.stop_gradient(rivals))
        order = jnp.argsort(below - rivals, 0)
        fractions = jnp.take_along_axis(rivals - below, order, 0)
        weights = -jnp.diff(jnp.pad(jnp.pad(fractions, ((1, 0), (0, 0)), constant_values=1), ((0, 1), (0, 0))), axis=0)
        is_raised = jnp.argsort(order, 0)[:, None] < np.arange(len(behind))[None, :, None]
        nodes = below.astype(jnp.int32)[:, None] + is_raised.astype(jnp.int32)
        entries = self.level.entries([0 * nodes[0], *nodes])
        table = snapshots.reshape(len(snapshots), -1)
        return (weights * between_rows(table, times.reshape(1, -1), entries)).sum(0)


def on_sorted_grid(game: Multiclass, solver: Solver | None) -> SortedGrid:
    solution = solve(game, solver, times="all", region=0)
    if not isinstance(solution._field, SortedGridField):
        raise ValueError("a loss for many classes takes solvers.HighOrder, or no solver")
    level = solution._field.levels[-1]
    # A game that failed where it is traced gives NaN.
    snapshots = level.snapshots + 0 * solution.value
    return SortedGrid(game.classes, Level(snapshots, jnp.asarray(level.spacing, float), level.states))
