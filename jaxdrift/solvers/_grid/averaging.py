"""The loss on a grid, as local averages, and the search for the jumps and kinks that it does not declare.

A sampled jump has no gradient in its position, and an error that depends on where it falls in a cell. A Gaussian
average about a cell wide has neither fault, so the error that it leaves can be extrapolated away.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.problem import LimitProblem
from jaxdrift._numerics.arrays import Flag, Point, Scalar, epsilon, float_type
from jaxdrift._numerics.linear import beside, combine, dot, inverse, shifted, total
from jaxdrift._numerics.quadrature import Panels, Rule, gauss, simpson, split
from jaxdrift._numerics.tables import add_rows, reduce_together
from jaxdrift.losses._payoff import Drifts, Payoff
from jaxdrift.solvers._grid.grid import Grid

# Breaks beyond the strongest few are not located, and count in the error estimate instead.
_MOST = 8
_ZOOM = 8


class Breaks(NamedTuple):
    positions: Float[Array, "most d"]
    has_jump: Flag


def roughness(losses: Float[Array, "*grid"]) -> Float[Array, "d *grid"]:
    """The fourth difference along each axis, less rounding: of order 1 at a jump, h at a kink, and h⁴ elsewhere."""
    differences = [
        jnp.pad(abs(jnp.diff(losses, 4, axis)), [(2, 2) if k == axis else (0, 0) for k in range(losses.ndim)])
        for axis in range(losses.ndim)
    ]
    excess = jnp.stack(differences) - 32 * epsilon() * abs(losses)[None]
    return jnp.where((excess > 0) & (excess < jnp.inf), excess, 0)


def find_breaks(loss: Payoff, grid: Grid) -> Breaks:
    """Zoom in on the roughest places that the grid sees. A place that turns out to be smooth does no harm."""
    loss, grid = jax.lax.stop_gradient((loss, grid))
    nodes = grid.nodes()
    losses = loss.sample(nodes)
    scores = roughness(losses)
    if losses.ndim == 1:
        # Declared breaks come last. They are still looked at, since a wrong declaration would hide the true jump.
        declared = (abs(nodes - loss.breakpoints()[None]) < 3 * abs(grid.axes[0, 0])).any(1)
        peak = (scores >= jnp.roll(scores, 1)) & (scores > jnp.roll(scores, -1))
        scores = jnp.where(peak, jnp.where(declared[None], 1e-6 * scores, scores), 0)
    strength, places = jax.lax.top_k(scores.ravel().astype(jnp.float32), _MOST)
    axis, *cells = jnp.unravel_index(places, scores.shape) if losses.ndim > 1 else (0 * places, places)
    directions = dot(jax.nn.one_hot(axis, losses.ndim), grid.axes.T)
    starts = grid.centre[None] + dot(jnp.stack(cells, 1).astype(losses.dtype) - grid.cells, grid.axes.T)
    positions = jax.vmap(lambda node, direction: _zoom(loss, node, direction))(starts, directions)
    central = losses[(slice(3 * grid.cells // 4, 5 * grid.cells // 4 + 1),) * losses.ndim]
    least, most = reduce_together(("min", central), ("max", central))
    typical = jnp.maximum(most, -least)
    jumps = jax.vmap(lambda position, direction: _is_jump(loss, position, direction, typical))(positions, directions)
    if losses.ndim == 1 and len(loss.breakpoints()):
        # A second cut within rounding of a declared one would show its panel the wrong side of the jump.
        known = (abs(positions - loss.breakpoints()[None]) <= 64 * abs(jax.vmap(_gap)(positions, directions))).any(1)
        positions, jumps = jnp.where(known[:, None], nodes[:1], positions), jumps & ~known
    return Breaks(positions, (jumps & (strength > 0)).any())


def _zoom(loss: Payoff, node: Point, direction: Point) -> Point:
    offsets = jnp.arange(-_ZOOM - 1.0, _ZOOM + 2)[:, None]

    def narrow(state: tuple[Point, Point], _: None) -> tuple[tuple[Point, Point], None]:
        centre, half_length = state
        points = centre[None] + offsets * half_length[None] / _ZOOM
        sharpest = jnp.argmax(abs(jnp.diff(loss.sample(points), 2)))
        return (centre + (sharpest.astype(centre.dtype) - _ZOOM) * half_length / _ZOOM, half_length / _ZOOM), None

    to_rounding = int(np.log(2 / epsilon()) / np.log(_ZOOM)) + 1
    return jax.lax.scan(narrow, (node, 2 * direction), length=to_rounding)[0][0]


def _gap(position: Point, direction: Point) -> Point:
    """A few roundings, along the direction."""
    return 8 * epsilon() * (1 + abs(position).max() / abs(direction).max()) * direction


def _is_jump(loss: Payoff, position: Point, direction: Point, typical: Scalar) -> Flag:
    """A jump, unlike a steep slope, is as high across a narrow gap as across a wide one."""
    gap = _gap(position, direction)
    far_before, before, after, far_after = loss.sample(
        position[None] + np.array([[-64.0], [-1], [1], [64]]) * gap[None]
    )
    height = abs(after - before)
    return (height > abs(far_after - far_before) / 2) & (height > epsilon() ** 0.6 * (typical + abs(after)))


OnGrid = Float[Array, "*grid"]
Samples = Float[Array, "panels order"]

# In cells. Narrower leaves a sawtooth that depends on where a jump falls; wider costs accuracy on coarse grids.
_BLUR = 0.8
LINE_BLUR = 1.25
_KERNEL_CELLS = 6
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
) -> tuple[Float[Array, "levels *grid"], UnresolvedFeatures]:
    """The loss's local average at each node of a stack of grids, differentiable in the loss and in the grids.

    With `perturb`, those on the first grid are raised by a bound on the error from breaks that were not located.
    `drifts` are as for `_blurred_sample`.
    """
    loss, grids = in_coordinates_of(problem, loss, grids)
    stacks, has_jump, is_thin = [], jnp.zeros((), bool), jnp.zeros((), bool)
    for part in loss.parts():
        breaks = find_breaks(part, grids.level(-1)) if part.facts.may_hide_breaks else None
        stacks.append(_of_part(part, grids, breaks, perturb and breaks is not None, drifts))
        has_jump = has_jump if breaks is None else has_jump | breaks.has_jump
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


def _of_part(loss: Payoff, grids: Grid, breaks: Breaks | None, perturb: bool, drifts: Array | None) -> Array:
    dimension = grids.centre.shape[1]
    if dimension == 1 and not loss.facts.is_staircase:
        return _by_quadrature(loss, grids, breaks, perturb)
    if breaks is None:
        return jax.vmap(_blurred, (None, 0, 0))(loss, grids, drifts)
    traced = loss.traced(dimension)
    samples = (_SAMPLES_FOR_JUMPS if "s" in traced.jumps else CELL_SAMPLES)[:, :dimension]
    means = jax.vmap(_cell_means, (None, 0, None, None))(loss, grids, breaks, jnp.asarray(samples, float_type()))
    # A jump of 1 has fourth differences that add up to 6 or more. Samples miss far less of a kink.
    share = 1 / (6 * len(samples)) / (4 if "s" in traced.kinks - traced.jumps else 1)
    return _raise_first(means, roughness(means[0]).sum(0) * share) if perturb else means


def _raise_first(stack: Array, amount: Array) -> Array:
    amount = jax.lax.stop_gradient(jnp.where(jnp.isfinite(amount), amount, 0))
    is_first = (np.arange(len(stack)) == 0).reshape((-1,) + (1,) * amount.ndim)
    return stack + jnp.where(is_first, amount[None], 0)


def _blurred(loss: Payoff, grid: Grid, drifts: Drifts) -> OnGrid:
    nodes, blur = grid.nodes(), LINE_BLUR if len(grid.centre) == 1 else _BLUR
    blurred = loss.blurred(nodes.reshape(-1, nodes.shape[-1]), blur * grid.axes, drifts)
    return blurred.reshape(nodes.shape[:-1])


def _by_quadrature(loss: Payoff, grids: Grid, breaks: Breaks | None, perturb: bool) -> Float[Array, "levels cells"]:
    cuts = jnp.concatenate([loss.breakpoints(), *([] if breaks is None else [breaks.positions[:, 0]])])

    def panels_of(grid: Grid) -> Panels:
        panels = split(grid.centre[0], grid.axes[0, 0], grid.cells + _KERNEL_CELLS, cuts)
        # Beyond the part of the array that the grid uses, the loss may overflow, and it is not needed.
        centre, reach = jax.lax.stop_gradient((grid.centre[0], (grid.used + _KERNEL_CELLS) * grid.axes[0, 0]))
        floor, ceiling = (jnp.clip(bound, centre - reach, centre + reach) for bound in (panels.floor, panels.ceiling))
        return panels._replace(floor=floor, ceiling=ceiling)

    def sample(panels: Panels, rule: Rule) -> tuple[Samples, Samples, Samples]:
        return panels.sample(lambda s: loss.sample(s[..., None]), rule)

    panels = jax.vmap(panels_of)(grids)
    nodes, weights, losses = jax.vmap(functools.partial(sample, rule=gauss(4)))(panels)
    if perturb:
        # For a jump anywhere in a panel, these two rules differ by at least half of the error of either.
        (inner, inner_weights), (outer, outer_weights) = gauss(3), simpson()
        *_, probes = sample(jax.tree.map(lambda leaf: leaf[0], panels), (np.append(inner, outer), np.zeros(6)))
        difference = (probes * np.append(inner_weights, -outer_weights)[None]).sum(1, keepdims=True)
        losses = _raise_first(losses, 2 * abs(difference))
    return jax.vmap(_smoothed)(grids, panels.cell, nodes, weights, losses)


def _smoothed(grid: Grid, cell: Int[Array, " panels"], points: Samples, weights: Samples, losses: Samples) -> OnGrid:
    """At each node, the mean of the losses near it, with Gaussian weights."""
    within = (points - grid.centre[0]) / grid.axes[0, 0] - cell[:, None].astype(points.dtype)
    distances = within[:, None] - np.arange(1.0 - _KERNEL_CELLS, _KERNEL_CELLS + 1)[None, :, None]
    kernel = jnp.exp(distances * distances * (-0.5 / _BLUR**2))
    moments = (kernel[:, :, None] * jnp.stack([weights * losses, weights], 1)[:, None]).sum(-1).reshape(len(cell), -1)
    whole = 2 * (grid.cells + _KERNEL_CELLS)
    moments = add_rows(moments[:whole], cell[whole:] + whole // 2, moments[whole:])
    # Each cell gives to the nodes around it. With a row for each offset, lengthening the rows by one lines them up.
    nodes, taps = 2 * grid.cells + 1, 2 * _KERNEL_CELLS
    by_tap = moments.reshape(whole, taps, 2)[:, ::-1].transpose(1, 0, 2).reshape(-1, 2)
    sums = jnp.pad(by_tap, ((0, taps), (0, 0))).reshape(taps, whole + 1, 2)[:, :nodes].sum(0)
    return sums[:, 0] / sums[:, 1]


def _cell_means(loss: Payoff, grid: Grid, breaks: Breaks, offsets: Float[Array, "count d"]) -> OnGrid:
    """The mean of a user's function over each cell, in two or three dimensions."""
    # Samples of a jump do not change as the grid moves with the start or with D. So where there is one, the samples
    # stay put, and Taylor's theorem moves the means.
    fixed_grid = jax.lax.stop_gradient(grid)
    sampled = jax.tree.map(lambda fixed, moving: jnp.where(breaks.has_jump, fixed, moving), fixed_grid, grid)
    nodes = sampled.nodes()

    @jax.checkpoint
    def add_sample(sums: OnGrid, offset: Array) -> tuple[OnGrid, None]:
        return sums + loss.sample(nodes + beside(dot(sampled.axes, offset), nodes)), None

    means = jax.lax.scan(add_sample, jnp.zeros_like(nodes[..., 0]), offsets)[0] / len(offsets)
    motion = jnp.moveaxis(dot(grid.nodes() - nodes, inverse(fixed_grid.axes).T), -1, 0)
    slopes = list(jnp.gradient(means))
    curvature = combine(motion, [combine(motion, list(jnp.gradient(slope))) for slope in slopes])
    return means + combine(motion, slopes) + curvature / 2
