"""The loss on a grid, as local averages.

A sampled jump has no gradient in its position, and an error that depends on where it falls in a cell. A Gaussian
average about a cell wide has neither fault, so the error that it leaves can be extrapolated away.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.reach import Reach
from jaxdrift._core.rounding import Baseline, Range, Rounding, measure_baseline, position_rounding
from jaxdrift._numerics.arrays import Flag, Scalar, float_type
from jaxdrift._numerics.linear import beside, combine, dot, inverse, mesh, shifted, total
from jaxdrift.losses._payoff import Drifts, Payoff
from jaxdrift.solvers._grid.breaks import breaks_of, roughness
from jaxdrift.solvers._grid.grid import Grid, Stack
from jaxdrift.solvers._grid.line_averages import BLUR, line_averages

OnGrid = Float[Array, "*grid"]

# In cells, for a staircase on a line.
LINE_BLUR = 1.25
# A rank-1 lattice rule in the cell: its 16 points are evenly spaced along every axis.
CELL_SAMPLES = ((np.arange(16)[:, None] + 0.5) * [1, 7, 5] / 16) % 1 - 0.5
# Another, for a loss that may jump. Samples misplace a jump by up to half of their spacing.
_SAMPLES_FOR_JUMPS = ((np.arange(233)[:, None] * [1, 144, 58]) % 233 + 0.5) / 233 - 0.5


class UnresolvedFeatures(NamedTuple):
    """Whether a loss has a jump that it does not declare, and a region that is too thin for the grid."""

    has_jump: Flag
    is_thin: Flag


def averages(
    problem: LimitProblem,
    loss: Payoff,
    grids: Grid,
    *,
    perturb: bool = False,
    drifts: Float[Array, "levels 2"] | None = None,
) -> tuple[Stack, UnresolvedFeatures]:
    """The loss's local average at each node of a stack of grids, differentiable in the loss and in the grids.

    With `perturb`, those on the first grid are raised by a bound on the error from breaks that were not located.
    `drifts` are as for `Payoff.blurred`.
    """
    loss, grids = in_coordinates_of(problem, loss, grids)
    stacks: list[Array] = []
    has_jump, is_thin = jnp.zeros((), bool), jnp.zeros((), bool)
    for part in loss.parts():
        stack, jumps = _of_part(part, grids, perturb, drifts)
        stacks, has_jump = [*stacks, stack], has_jump | jumps
        is_thin = is_thin | _is_thin(stacks[-1][-1]) if part.facts.may_be_thin else is_thin
    return total(stacks), UnresolvedFeatures(has_jump, is_thin)


def in_coordinates_of(problem: LimitProblem, loss: Payoff, grids: Grid) -> tuple[Payoff, Grid]:
    """The loss as a function of the nodes of these grids, and the grids, which may have moved to the origin."""
    if grids.stretch is not None:
        stretch = grids.level(0).stretch
        assert stretch is not None
        return stretch.of_loss(loss), dataclasses.replace(grids, stretch=None)
    loss, origin = problem.near_start(loss)
    return loss, grids if origin is None else dataclasses.replace(grids, centre=grids.centre - origin[None])


def _is_thin(blurred: OnGrid) -> Flag:
    """Across one edge the second difference is at most 0.3 of the height, and across a ridge it is about twice that.
    Corners are as sharp, but they are few."""
    around = np.eye(blurred.ndim, dtype=int)
    bends = [
        shifted(blurred, 1 + step, 2) + shifted(blurred, 1 - step, 2) - 2 * shifted(blurred, 1 + 0 * step, 2)
        for step in around
    ]
    bend, height = abs(jnp.stack(bends)).max(0), blurred.max() - blurred.min()
    sharp, edges = (bend > 0.45 * height).sum(), (bend > 0.15 * height).sum()
    return (sharp > 4 * (blurred.ndim - 1)) & (5 * sharp > edges)


def _of_part(loss: Payoff, grids: Grid, perturb: bool, drifts: Array | None) -> tuple[Array, Flag | bool]:
    """The averages, and whether the loss has a jump that it does not declare."""
    dimension, hides_breaks = grids.centre.shape[1], loss.facts.may_hide_breaks
    breaks = breaks_of(loss, grids.level(-1))
    has_jump = False if breaks is None else breaks.has_jump
    if dimension == 1 and not loss.facts.is_staircase:
        cuts = jnp.concatenate([loss.breakpoints(), *([] if breaks is None else [breaks.positions[:, 0]])])
        means, has_uncut_jump = line_averages(loss, grids, cuts, raise_first=perturb and hides_breaks)
        return means, hides_breaks and has_jump | has_uncut_jump
    if not hides_breaks:
        return jax.vmap(_blurred, (None, 0, 0))(loss, grids, drifts), False
    traced = loss.traced(dimension)
    samples = jnp.asarray(_SAMPLES_FOR_JUMPS if "s" in traced.jumps else CELL_SAMPLES, float_type())[:, :dimension]
    means = jax.vmap(lambda grid: _moving_means(loss, grid, has_jump, samples))(grids)
    if perturb:
        # A jump of 1 has fourth differences that add up to 6 or more. Samples miss far less of a kink.
        share = 1 / (6 * len(samples)) / (4 if "s" in traced.kinks - traced.jumps else 1)
        means = means.at[0].add(share * roughness(jax.lax.stop_gradient(means[0, ..., None])).sum(0))
    return means, has_jump


def _blurred(loss: Payoff, grid: Grid, drifts: Drifts) -> OnGrid:
    nodes, blur = grid.nodes(), LINE_BLUR if len(grid.centre) == 1 else BLUR
    blurred = loss.blurred(nodes.reshape(-1, nodes.shape[-1]), blur * grid.axes, drifts)
    return blurred.reshape(nodes.shape[:-1])


def cell_means(function: Callable[[Array], Array], grid: Grid, offsets: Float[Array, "count d"]) -> Array:
    """The mean of a function of many points over samples at these offsets in each cell."""
    nodes = grid.nodes()

    @jax.checkpoint
    def add_sample(sums: Array, offset: Array) -> tuple[Array, None]:
        return sums + function(nodes + beside(dot(grid.axes, offset), nodes)), None

    return jax.lax.scan(add_sample, jnp.zeros_like(function(nodes)), offsets)[0] / len(offsets)


def _moving_means(loss: Payoff, grid: Grid, has_jump: Flag | bool, offsets: Float[Array, "count d"]) -> OnGrid:
    """The mean of a user's function over each cell, in two or three dimensions."""
    # Samples of a jump do not change as the grid moves with the start or with D. So where there is one, the samples
    # stay put, and Taylor's theorem moves the means.
    fixed_grid = jax.lax.stop_gradient(grid)
    sampled = jax.tree.map(lambda fixed, moving: jnp.where(has_jump, fixed, moving), fixed_grid, grid)
    means = cell_means(loss.sample, sampled, offsets)
    motion = jnp.moveaxis(dot(grid.nodes() - sampled.nodes(), inverse(fixed_grid.axes).T), -1, 0)
    slopes = list(jnp.gradient(means))
    curvature = combine(motion, [combine(motion, list(jnp.gradient(slope))) for slope in slopes])
    return means + combine(motion, slopes) + curvature / 2


class LossSummary(NamedTuple):
    """What is kept of the loss on the grids.

    Attributes:
        likely_range: How far the payoffs vary where the sheep go.
        at_boundary: What the loss on the boundary adds to the mean, were there no boundary.
    """

    baseline: Baseline
    range: Range
    rounding: Rounding | None
    unresolved: UnresolvedFeatures
    likely_range: Scalar
    at_boundary: Scalar | float


def averaged_loss(
    problem: LimitProblem, grids: Grid, reach: Reach, refinement: int = 1, **options: Any
) -> tuple[Stack, LossSummary]:
    """The loss's `averages` less their baseline, on grids this many times as fine as these, and their summary."""
    losses, unresolved = averages(problem, problem.loss, grids.finer(refinement), **options)
    centre = losses.shape[1] // 2
    is_middle = abs(np.arange(losses.shape[1]) - centre) <= centre / 2
    central = functools.reduce(np.logical_and.outer, [is_middle] * problem.dimension)
    baseline, loss_range, central_range = measure_baseline(losses[-1], central)
    grid, finest = jax.lax.stop_gradient((grids.level(-1), losses[-1, ::refinement]))
    offsets = abs(mesh([grid.line()] * problem.dimension))
    distances = offsets * beside(grid.spacing, offsets)
    changes = abs(finest - finest[(grids.cells,) * problem.dimension])
    origin, deviations = jax.lax.stop_gradient((problem.origin, problem.noise.deviations))
    positions = grid.positions(grid.nodes())
    from_start = (positions - beside(origin, positions)) / beside(deviations, positions)
    size = likely_range(problem, changes, (from_start**2).sum(-1))
    # What the sheep need of the noise to reach each node, in deviations squared.
    squares = (jnp.maximum(distances - beside(reach.drift, distances), 0) ** 2).sum(-1)
    shares = jnp.log(changes / (2 * squares)) - squares / 2
    on_boundary = jnp.where(offsets.max(-1) == grid.used, shares, -jnp.inf)
    at_boundary = 0.0 if problem.loss.facts.is_flat_far_away else jnp.exp(on_boundary.max())
    rounding = position_rounding(problem, central_range)
    baseline = baseline.for_game(problem)
    return baseline.remove(losses), LossSummary(baseline, loss_range, rounding, unresolved, size, at_boundary)


def likely_range(problem: LimitProblem, changes: Float[Array, "*grid"], squares: Float[Array, "*grid"]) -> Scalar:
    """How far the payoffs vary where the sheep go, from the `changes` in the loss at these `squares` of deviations
    from the start. Beyond three deviations, a loss that may grow counts only as often as sheep get there."""
    if not problem.loss.facts.is_flat_far_away:
        changes *= jnp.exp(jnp.minimum(9 - squares, 0) / 2)
    if problem.running_cost is None:
        return changes.max()
    cost, origin = jax.lax.stop_gradient((problem.running_cost, problem.origin))
    costs = jax.vmap(cost, (None, 0))(origin, jnp.asarray(np.arange(0.5, 16) / 16, float_type()))
    return changes.max() + abs(costs).mean()
