"""Any limit of many classes, read off the finest of its grids."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift.games._symmetric import Multiclass
from jaxdrift.losses._base import Loss
from jaxdrift.solvers._on_grids import HighOrder
from jaxdrift.solvers._solve import solve
from jaxdrift.solvers._symmetric.limit_potential import Level, SortedGridPotential
from jaxdrift.training._potentials import Labels, Losses, Potential, Scores, Times, between_rows, change_of_loss

# In deviations. Further out, the grid's edge flattens the potential of a loss that has a slope.
_READ_WITHIN = 3.3


class SortedGrid(Potential):
    """It is linear on the simplices into which the order of the scores cuts a cell, so it reads one node for each
    class. It reads lags of at `most` so many cells."""

    level: Level
    loss: Loss
    most: int = eqx.field(static=True)

    def __call__(self, behind: Scores, is_label: Labels, times: Times) -> Losses:
        snapshots, spacing = self.level.snapshots.astype(behind.dtype), jnp.asarray(self.level.spacing, behind.dtype)
        # The first class takes the label's place among the rivals.
        rivals, most = -jnp.where(is_label, behind[:1], behind)[1:] / spacing, self.most
        lags = (best := rivals.max(0, keepdims=True)) - rivals
        nearest = jnp.clip(best, -most, most) - jnp.minimum(lags, most)
        nodes, weights = _simplex_around(nearest)
        entries = self.level.entries([0 * nodes[0], *nodes])
        potentials = between_rows(snapshots.reshape(len(snapshots), -1), times.reshape(1, -1), entries)
        far, near = (jnp.pad(each * spacing, ((1, 0), (0, 0))).T for each in (rivals, nearest))
        is_beyond = jnp.maximum(abs(best[0]), lags.max(0)) > most
        return (weights * potentials).sum(0) + change_of_loss(self.loss, far, near, is_beyond)


def _simplex_around(
    cells: Float[Array, "rivals examples"],
) -> tuple[Int[Array, "rivals corners examples"], Float[Array, "corners examples"]]:
    """Its corners, and their barycentric weights. Each corner raises one more score, from the largest fraction down."""
    below = jnp.floor(jax.lax.stop_gradient(cells))
    order = jnp.argsort(below - cells, 0)
    fractions = jnp.take_along_axis(cells - below, order, 0)
    weights = -jnp.diff(fractions, axis=0, prepend=jnp.ones_like(cells[:1]), append=jnp.zeros_like(cells[:1]))
    is_raised = jnp.argsort(order, 0)[:, None] < np.arange(len(cells) + 1)[None, :, None]
    return below.astype(jnp.int32)[:, None] + is_raised.astype(jnp.int32), weights


def on_sorted_grid(game: Multiclass, solver: HighOrder) -> SortedGrid:
    solution = solve(game, solver, times="all", region=0)
    assert isinstance(solution._solved, SortedGridPotential)
    level = solution._solved.levels[-1]
    # A game that failed where it is traced gives NaN.
    snapshots = level.snapshots + 0 * solution.value
    most = min(round(_READ_WITHIN * solution._solved.resolutions[-1]), level.states.largest - 1)
    return SortedGrid(game.classes, Level(snapshots, jnp.asarray(level.spacing, float), level.states), game.loss, most)
