"""A coefficient on a grid. Like a loss's, its jumps and kinks are averaged over the cells and never sampled."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import Flag, Scalar, epsilon
from jaxdrift._numerics.failures import nan_gradient_unless
from jaxdrift._numerics.linear import beside, combine, dot
from jaxdrift.games._terms import FunctionTerm
from jaxdrift.solvers._grid.averaging import CELL_SAMPLES
from jaxdrift.solvers._grid.grid import Grid

Line = Float[Array, " count"]
Table = Float[Array, "count entries"]

# Further jumps are sampled, which the error estimate sees.
_MOST_JUMPS = 8
# On a line. A kink leaves an error of the square of their spacing, which does not extrapolate.
_SAMPLES_PER_CELL = 4


def find_jumps(
    function: Callable[[Line], Table], nodes: Line, values: Table, most: int = _MOST_JUMPS
) -> tuple[Line, Table, Table]:
    """The largest few jumps of a function that has these values at the nodes. For each: its place, and the values
    on its two sides. Where there are fewer, the rest have no height."""
    nodes, values = jax.lax.stop_gradient((nodes, values))
    rises = jnp.diff(values, axis=0)
    around = jnp.pad(rises, ((1, 1), (0, 0)), mode="edge")
    sudden = jnp.nan_to_num(abs(2 * rises - around[2:] - around[:-2]).sum(1))
    peaks = jnp.where((sudden >= jnp.roll(sudden, 1)) & (sudden > jnp.roll(sudden, -1)), sudden, 0)
    # The scores are scaled, since a sort is quick only in float32.
    scores = (peaks / jnp.maximum(peaks.max(), jnp.finfo(peaks.dtype).tiny)).astype(jnp.float32)
    cells = jax.lax.top_k(scores, min(most, len(scores)))[1].astype(int)

    def halve(_: int, ends: tuple[Line, Line, Table, Table]) -> tuple[Line, Line, Table, Table]:
        left, right, before, after = ends
        middle = jax.lax.stop_gradient(function((left + right) / 2))
        is_left = abs(middle - before).sum(1) > abs(after - middle).sum(1)
        return (
            jnp.where(is_left, left, (left + right) / 2),
            jnp.where(is_left, (left + right) / 2, right),
            jnp.where(is_left[:, None], before, middle),
            jnp.where(is_left[:, None], middle, after),
        )

    halvings = round(-0.6 * np.log2(epsilon()))
    left, right, *_ = jax.lax.fori_loop(
        0, halvings, halve, (nodes[cells], nodes[cells + 1], values[cells], values[cells + 1])
    )
    return (left + right) / 2, function(left), function(right)


def are_jumps(before: Table, after: Table, values: Float[Array, "nodes entries"]) -> Flag:
    return abs(after - before).max() > epsilon() ** 0.4 * abs(values).max()


def on_grid(
    coefficient: FunctionTerm, grid: Grid, place: Callable[[Array], Array], time: Scalar, *, harmonic: bool = False
) -> tuple[Float[Array, "*grid_and_entries"], Flag]:
    """Its values at the nodes, and whether it jumps there. `place` takes the grid's coordinates to positions. A
    diffusion's mean is `harmonic` on a line, since φ″ jumps as its reciprocal does."""
    if "s" not in coefficient.kinks:
        return coefficient.sample(place(grid.nodes()), time), jnp.zeros((), bool)
    if (d := len(grid.centre)) > 1:
        has_jump = jnp.zeros((), bool)
        if "s" in coefficient.jumps:
            has_jump = _rises_suddenly(coefficient.sample(place(grid.nodes()), time), d)
        # These samples do not follow a jump as the grid moves with the start or the noise.
        untrusted = nan_gradient_unless(~has_jump, (grid.centre, grid.axes))
        return _cell_means(coefficient, grid, place, time) + untrusted, has_jump

    def along(coordinates: Line) -> Table:
        return coefficient.sample(place(coordinates[:, None]), time).reshape(len(coordinates), -1)

    fine = grid.finer(_SAMPLES_PER_CELL)
    values = along(nodes := fine.nodes(_SAMPLES_PER_CELL)[:, 0])
    takes_reciprocals = harmonic & (values > 0).all()

    def mapped(values: Table) -> Table:
        is_mapped = takes_reciprocals & (values > 0)
        return jnp.where(is_mapped, 1 / jnp.where(is_mapped, values, 1), values) if harmonic else values

    samples, has_jump = mapped(values), jnp.zeros((), bool)
    if "s" in coefficient.jumps:
        places, before, after = find_jumps(along, nodes, values)
        # With a triangular weight over the two cells beside it, a node gets this much more of a jump than its sample.
        beyond = (nodes[:, None] - places[None]) / fine.axes[0, 0]
        is_past = jax.lax.stop_gradient(beyond) > 0
        shares = jnp.where(is_past, -0.5, 0.5) * jnp.maximum(1 - jnp.where(is_past, beyond, -beyond), 0) ** 2
        samples, has_jump = samples + dot(shares, mapped(after) - mapped(before)), are_jumps(before, after, values)
    offsets, count = np.arange(1 - _SAMPLES_PER_CELL, _SAMPLES_PER_CELL), 2 * grid.cells + 1
    around = [samples[_SAMPLES_PER_CELL + offset :: _SAMPLES_PER_CELL][:count] for offset in offsets]
    means = combine(((_SAMPLES_PER_CELL - abs(offsets)) / _SAMPLES_PER_CELL**2).tolist(), around)
    return mapped(means).reshape(count, *coefficient.shape), has_jump


def _rises_suddenly(values: Array, dimension: int) -> Flag:
    """Whether some rise is several times those two cells to either side, as it is at a jump and not at a kink."""
    noise, found = epsilon() ** 0.4 * abs(values).max(), jnp.zeros((), bool)
    for axis in range(dimension):
        rises = jnp.moveaxis(abs(jnp.diff(values, axis=axis)), axis, 0)
        found |= (rises[2:-2] > 3 * (rises[:-4] + rises[4:]) + noise).any()
    return found


def _cell_means(coefficient: FunctionTerm, grid: Grid, place: Callable[[Array], Array], time: Scalar) -> Array:
    nodes = grid.nodes()

    @jax.checkpoint
    def add_sample(sums: Array, offset: Array) -> tuple[Array, None]:
        return sums + coefficient.sample(place(nodes + beside(dot(grid.axes, offset), nodes)), time), None

    offsets = jnp.asarray(CELL_SAMPLES[:, : nodes.shape[-1]])
    return jax.lax.scan(add_sample, 0 * coefficient.sample(place(nodes), time), offsets)[0] / len(offsets)


def unless_it_moves_a_jump(coefficient: FunctionTerm, has_jump: Flag) -> Scalar:
    """Zero. Samples miss the motion of a jump, so its derivative is NaN in each array that could move one."""
    leaves = coefficient.arrays_that_move_jumps()
    return nan_gradient_unless(~has_jump, leaves) if leaves else jnp.zeros(())
