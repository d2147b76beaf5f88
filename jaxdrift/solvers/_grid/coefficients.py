"""A game's functions on a grid. Like a loss's, their jumps and kinks are averaged over the cells and never sampled.
Finer quadratures then check that the scheme's steps and cells see all that the functions do."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import LimitProblem, Request
from jaxdrift._numerics.arrays import Flag, Scalar, epsilon, float_type
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.failures import nan_gradient_unless
from jaxdrift._numerics.linear import combine, dot
from jaxdrift.games._terms import FunctionTerm
from jaxdrift.solvers._grid.averaging import CELL_SAMPLES, cell_means
from jaxdrift.solvers._grid.breaks import find_breaks
from jaxdrift.solvers._grid.grid import Grid

Table = Float[Array, "count entries"]
Sampler = Callable[[Float[Array, "count d"], Scalar], Array]
Histories = Callable[[Float[Array, "*times"]], Float[Array, "*times entries"]]

# On a line. A kink leaves an error of the square of their spacing, which does not extrapolate.
_SAMPLES_PER_CELL = 4
# A prime number of them shares no beat with a scheme's periods.
_FINE_TIMES = np.arange(0.5, 2053) / 2053
# A table by month has this many jumps.
LEAST_JUMPS = 12
# The share of a function's size by which two quadratures may differ, in a checked solve and in any other.
_CHECKED, _UNCHECKED = 0.005, 0.04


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


def _histories(problem: LimitProblem, samplers: list[Sampler] | None = None) -> Histories:
    """The functions of time, or else these, at a few points where sheep are likely to be, each in units of its size."""
    samplers = samplers or [each.sample for each in problem.functions.values() if "t" in each.reads]
    d = problem.dimension
    if d == 1:
        offsets = np.linspace(-3, 3, 25)[:, None]
    else:
        offsets = np.vstack([np.zeros(d), 1.3 * np.random.default_rng(0).normal(size=(24 if d <= 3 else 4, d))])
    points = problem.origin[None] + offsets.astype(float_type()) * problem.noise.deviations[None]

    def columns(times: Array) -> list[Array]:
        values = [jax.vmap(each, (None, 0))(points, times.ravel()) for each in samplers]
        return [jnp.nan_to_num(each).reshape(times.size, -1) for each in values]

    tiny = jnp.finfo(float_type()).tiny
    sizes = [jnp.maximum(abs(each).mean(0).max(), tiny) for each in columns(jnp.asarray(_FINE_TIMES))]
    return lambda times: jnp.hstack(list(map(jnp.divide, columns(times), sizes))).reshape(*times.shape, -1)


def breaks_in_time(problem: LimitProblem, most: int = 1) -> tuple[Float[Array, " jumps"], Flag]:
    """The times to go of the `most` largest jumps and kinks, and whether there is any jump."""
    if not problem.may_break_in_time:
        return jnp.zeros(0), jnp.zeros((), bool)
    histories, spacing = _histories(jax.lax.stop_gradient(problem)), jnp.full((1, 1), 1 / len(_FINE_TIMES))
    found = find_breaks(lambda times: histories(times[..., 0]), jnp.asarray(_FINE_TIMES)[:, None], spacing, most)
    return jnp.where(found.is_new, 1 - found.positions[:, 0], 1), found.has_jump


def quadrature_checks(
    problem: LimitProblem, request: Request, bounds: Float[Array, "levels bounds"], line: Grid | None
) -> Iterator[Check]:
    """Checks that the periods, and the cells of a `line`, are fine enough. `bounds` are the periods' edges in time to
    go, on a coarse level and on the finest."""
    problem, bounds, line = jax.lax.stop_gradient((problem, bounds, line))
    allowed, remedy = _CHECKED if request.checked else _UNCHECKED, "smooth it, or give the solver more points"
    if problem.varies_in("t"):
        message = f"a coefficient changes too fast in time for this grid; {remedy}"
        yield Check(_missed_in_time(_histories(problem), bounds) < allowed, message, Status.GRID_TOO_COARSE)
    if request.checked and line is not None and problem.varies_in("s"):
        message = f"a coefficient has a peak that is too narrow for this grid; {remedy}"
        yield Check(_missed_on_line(problem, line) < allowed, message, Status.GRID_TOO_COARSE)


def with_checked_derivatives(
    problem: LimitProblem, request: Request, bounds: Float[Array, "levels bounds"]
) -> LimitProblem:
    """The same problem, with a derivative of NaN in the arrays of a function whose change the periods would miss. They
    may resolve the function itself, as they do a·cos(1000t) at a = 0."""
    if not request.checked:
        return problem
    fixed_problem, bounds = jax.lax.stop_gradient((problem, bounds))

    def checked(term: Any) -> Any:
        if not isinstance(term, FunctionTerm) or "t" not in term.reads:
            return term
        leaves, structure = jax.tree.flatten(term)
        moves = [eqx.is_inexact_array(leaf) and place not in term.jumps for place, leaf in enumerate(leaves)]
        if not any(moves):
            return term

        def moved(change: Callable[[Array], Array]) -> FunctionTerm:
            return jax.tree.unflatten(
                structure, [change(leaf) if move else leaf for leaf, move in zip(leaves, moves, strict=True)]
            )

        fixed, nudged = jax.lax.stop_gradient((term, moved(lambda leaf: leaf + epsilon() ** 0.3 * (0.1 + abs(leaf)))))
        changes = _histories(fixed_problem, [lambda *place: nudged.sample(*place) - fixed.sample(*place)])
        # No comparison of grids checks a derivative, so each level must see the change by itself.
        missed = jax.vmap(lambda bounds: _missed_in_time(changes, bounds[None]))(bounds)
        zero = nan_gradient_unless(missed.max() < _UNCHECKED, term)
        return moved(lambda leaf: leaf + zero)

    return jax.tree.map(checked, problem, is_leaf=lambda part: isinstance(part, FunctionTerm))


def _missed_in_time(histories: Histories, bounds: Float[Array, "levels bounds"]) -> Scalar:
    """What the middles of the periods miss, such as a brief pulse. The gap between two levels is of second order for
    a smooth function, which extrapolation removes."""

    def missed(bounds: Float[Array, " bounds"]) -> Float[Array, " entries"]:
        lengths, first, last = jnp.diff(bounds)[:, None], bounds[0], bounds[-1]
        seen = jnp.where(lengths > 0, lengths * histories(1 - (bounds[1:] + bounds[:-1]) / 2), 0).sum(0)
        fine = histories(1 - first - (last - first) * times)
        gap = seen - (last - first) * fine.mean(0)
        # The finer quadrature is itself unsure where a jump lies.
        return jnp.sign(gap) * jnp.maximum(abs(gap) - abs(jnp.diff(fine, axis=0)).max(0) / len(times), 0)

    times = jnp.asarray(_FINE_TIMES)
    of_levels = jax.vmap(missed)(bounds)
    return jnp.minimum(abs(of_levels[-1]), abs(4 * of_levels[-1] - of_levels[0]) / 3).max()


def _missed_on_line(problem: LimitProblem, line: Grid) -> Scalar:
    """What the cells within three deviations miss, beside cells that are many times as narrow."""
    cells = np.arange(-line.cells, line.cells + 1.0)[line.cells // 4 : -line.cells // 4]
    offsets = line.spacing[0] * (cells[:, None] + (np.arange(31) - 15)[None] / 31)
    weights = jnp.where(abs(offsets[:, 15]) < 3, jnp.exp(-(offsets[:, 15] ** 2) / 2), 0)
    points = (problem.origin[0] + offsets * problem.noise.deviations[0])[..., None]
    missed = []
    for each in (each for each in problem.functions.values() if "s" in each.reads):
        times = jnp.asarray(np.arange(0.5, 6) / 6 if "t" in each.reads else [0.5], float_type())
        values = jnp.nan_to_num(jax.vmap(each.sample, (None, 0), 2)(points, times)).reshape(*offsets.shape, -1)
        # A function with kinks is sampled several times in a cell.
        seen = values[:, 3::8].mean(1) if "s" in each.kinks else values[:, 15]
        size = dot(abs(values).mean(1).T, weights).max()
        missed.append(abs(dot((seen - values.mean(1)).T, weights)).max() / jnp.where(size > 0, size, 1))
    return jnp.stack(missed).max()
