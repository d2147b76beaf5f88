"""A coefficient on a grid. Like a loss's, its jumps and kinks are averaged over the cells and never sampled."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import Flag, Scalar
from jaxdrift._numerics.failures import nan_gradient_unless
from jaxdrift._numerics.linear import combine, dot
from jaxdrift.games._terms import FunctionTerm
from jaxdrift.solvers._grid.averaging import CELL_SAMPLES, cell_means
from jaxdrift.solvers._grid.breaks import find_breaks
from jaxdrift.solvers._grid.grid import Grid

Table = Float[Array, "count entries"]

# On a line. A kink leaves an error of the square of their spacing, which does not extrapolate.
_SAMPLES_PER_CELL = 4


def on_grid(
    coefficient: FunctionTerm, grid: Grid, place: Callable[[Array], Array], time: Scalar, *, harmonic: bool = False
) -> tuple[Float[Array, "*grid_and_entries"], Flag]:
    """Its values at the nodes, and whether it jumps there. `place` takes the grid's coordinates to positions. A
    diffusion's mean is `harmonic` on a line, since φ″ jumps as its reciprocal does."""

    def entries(points: Array) -> Array:
        return coefficient.sample(place(points.reshape(-1, d)), time).reshape(*points.shape[:-1], -1)

    d, has_jump = len(grid.centre), jnp.zeros((), bool)
    if "s" not in coefficient.kinks:
        return coefficient.sample(place(grid.nodes()), time), has_jump
    if d > 1:
        if "s" in coefficient.jumps:
            has_jump = find_breaks(entries, grid.nodes(), grid.axes).has_jump
        means = cell_means(entries, grid, jnp.asarray(CELL_SAMPLES[:, :d]))
        # These samples do not follow a jump as the grid moves with the start or the noise.
        untrusted = nan_gradient_unless(~has_jump, (grid.centre, grid.axes))
        return means.reshape(means.shape[:-1] + coefficient.shape) + untrusted, has_jump

    fine = grid.finer(_SAMPLES_PER_CELL)
    nodes = fine.nodes(_SAMPLES_PER_CELL)
    values = entries(nodes)
    takes_reciprocals = harmonic & (values > 0).all()

    def mapped(values: Table) -> Table:
        is_mapped = takes_reciprocals & (values > 0)
        return jnp.where(is_mapped, 1 / jnp.where(is_mapped, values, 1), values) if harmonic else values

    samples = mapped(values)
    if "s" in coefficient.jumps:
        places, before, after, is_new, has_jump = find_breaks(entries, nodes, fine.axes)
        # With a triangular weight over the two cells beside it, a node gets this much more of a jump than its sample.
        beyond = (nodes - places.T) / fine.axes[0, 0]
        is_past = jax.lax.stop_gradient(beyond) > 0
        shares = jnp.where(is_past, -0.5, 0.5) * jnp.maximum(1 - jnp.where(is_past, beyond, -beyond), 0) ** 2
        samples += dot(shares, jnp.where(is_new[:, None], mapped(after) - mapped(before), 0))
    offsets, count = np.arange(1 - _SAMPLES_PER_CELL, _SAMPLES_PER_CELL), 2 * grid.cells + 1
    around = [samples[_SAMPLES_PER_CELL + offset :: _SAMPLES_PER_CELL][:count] for offset in offsets]
    means = combine(((_SAMPLES_PER_CELL - abs(offsets)) / _SAMPLES_PER_CELL**2).tolist(), around)
    return mapped(means).reshape(count, *coefficient.shape), has_jump


def unless_it_moves_a_jump(coefficient: FunctionTerm, has_jump: Flag) -> Scalar:
    """Zero. Samples miss the motion of a jump, so its derivative is NaN in each array that could move one."""
    leaves = coefficient.arrays_that_move_jumps()
    return nan_gradient_unless(~has_jump, leaves) if leaves else jnp.zeros(())
