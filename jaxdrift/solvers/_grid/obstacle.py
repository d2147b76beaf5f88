"""What the adversary gets by stopping, at the nodes of a grid and at the jumps and kinks of the loss between them.

Stopping at nodes alone would move each jump to the next node, which is an error of order h.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array, Float

from jaxdrift._core.loop import Timetable, period_bounds
from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.rounding import Baseline
from jaxdrift._core.stopping import MovingObstacle, Obstacle
from jaxdrift._native.chain import Chain, Stage
from jaxdrift._numerics.arrays import Point, Scalar, epsilon
from jaxdrift._numerics.failures import straight_through
from jaxdrift._numerics.linear import beside
from jaxdrift._numerics.modules import changed
from jaxdrift.losses._payoff import Payoff, StructuredLoss
from jaxdrift.solvers._grid.averaging import LINE_BLUR, in_coordinates_of
from jaxdrift.solvers._grid.breaks import breaks_of
from jaxdrift.solvers._grid.euler import Edges, Stencil, chain_on
from jaxdrift.solvers._grid.grid import Grid, Stack

ByAxis = Float[Array, "d *grid"]
ByBreak = Float[Array, " breaks"]
# The halvings of a cell that find an edge in the plane or in space.
_HALVINGS = 10


class Stops(NamedTuple):
    """The `losses` at the nodes. For each node and axis, the loss `at_edge` within a cell of it, the `gap` to that in
    cells, and a point `on_edge` that has that loss. A node with no edge is its own."""

    losses: Float[Array, "*grid"]
    at_edge: ByAxis
    gap: ByAxis
    on_edge: Float[Array, "d *grid d"]

    def stages(self, baseline: Baseline, peclet: Scalar | float = 0.0) -> tuple[Edges, Obstacle]:
        """A drift away from the edge, with this cell Péclet number, bends the potential there."""
        share = jnp.exp(-peclet * self.gap) / (1 + self.gap)
        edges = Edges(share * baseline.remove(self.at_edge), 1 - share, len(self.gap))
        return edges, Obstacle(baseline.remove(self.losses))


def stops_on_levels(problem: LimitProblem, grids: Grid) -> Stops:
    loss, moved = in_coordinates_of(problem, problem.loss, grids)
    stops = jax.vmap(stops_on, (None, 0))(loss, moved)
    shifts = (grids.centre - moved.centre).reshape(len(grids.sizes), *(1,) * (problem.dimension + 1), -1)
    return stops._replace(on_edge=stops.on_edge + shifts)


def stops_on(loss: Payoff, grid: Grid) -> Stops:
    nodes = grid.nodes()
    losses = loss.sample(nodes)
    if len(grid.centre) == 1:
        return Stops(losses, *_on_line(loss, grid, losses))
    edges = [_along_axis(loss, grid, losses, axis) for axis in range(len(grid.centre))]
    return Stops(losses, *map(jnp.stack, zip(*edges, strict=True)))


def raised_beside_jumps(problem: LimitProblem, grids: Grid, potentials: Stack, baseline: Baseline) -> Stack:
    """The `potentials` of the first instants on a line, raised at the two nodes below each jump.

    Far from a jump at which the adversary stops, only the first moment of these potentials about it is felt. The raise
    keeps that the same wherever the jump falls in a cell, or else the gradient in its position would be off by order h.
    """
    loss, grids = in_coordinates_of(problem, problem.loss, grids)

    def excess(gap: Array | float) -> Array:
        """The moment that a jump of 1 gains as it moves this far from a node; docs/numerics.md derives it."""
        return gap * ((3 + gap) / 4 - ndtr(-gap / LINE_BLUR))

    def raised(grid: Grid, potential: Float[Array, " nodes"]) -> Float[Array, " nodes"]:
        breaks, _, tops, bottoms = _breaks_on_line(loss, grid)
        tops, bottoms = baseline.remove(tops)[:, None], baseline.remove(bottoms)[:, None]
        cells = jnp.clip(abs(grid.nodes().T - breaks[:, None]) / grid.axes[0, 0], 1, 2)
        shares = (excess(1.0) - excess(cells - 1)) / cells
        by_break = jnp.minimum(potential[None] + (tops - bottoms) * shares, tops)
        return jnp.concatenate([potential[None], by_break]).max(0)

    return jax.vmap(raised)(grids, potentials)


def _breaks_on_line(loss: Payoff, grid: Grid) -> tuple[ByBreak, ByBreak, ByBreak, ByBreak]:
    """Each jump or kink, a point on its higher side, and the loss on its higher and its lower side."""
    searches = [breaks_of(part, grid) for part in loss.parts()]
    breaks = jnp.concatenate([loss.breakpoints(), *(found.positions[:, 0] for found in searches if found is not None)])
    hair = jax.lax.stop_gradient(epsilon() ** 0.7 * grid.axes[0, 0] + 64 * epsilon() * abs(breaks))
    left, right = loss.sample(jnp.stack([breaks - hair, breaks + hair])[..., None])
    falls = left > right
    places = jnp.where(falls, breaks - hair, breaks + hair)
    return breaks, places, jnp.where(falls, left, right), jnp.where(falls, right, left)


def _on_line(loss: Payoff, grid: Grid, losses: Array) -> tuple[Array, Array, Array]:
    nodes, width = grid.nodes()[:, 0], grid.axes[0, 0]
    breaks, places, tops, _ = _breaks_on_line(loss, grid)
    if not len(breaks):
        return losses[None], 0 * losses[None], nodes[None, :, None]
    # Each break is an edge for the node on either side. A node takes that which stands highest over its other side.
    sides = np.repeat([1.0, -1.0], len(breaks))[:, None]
    tops, places, breaks = (jnp.tile(each, 2)[:, None] for each in (tops, places, breaks))
    gaps = sides * (breaks - nodes[None]) / width
    behind = jnp.where(sides > 0, jnp.roll(losses, 1)[None], jnp.roll(losses, -1)[None])
    is_near = (gaps >= -1e-4) & (gaps < 1 - 1e-4) & (tops > behind)
    gains = jax.lax.stop_gradient(jnp.where(is_near, (tops - behind) / (1 + abs(gaps)), 0))
    chosen = (np.arange(len(gains))[:, None] == gains.argmax(0)[None]) & is_near

    def pick(of_edges: Array, own: Array) -> Array:
        return jnp.where(chosen.any(0), jnp.where(chosen, of_edges, 0).sum(0), own)[None]

    return (
        pick(tops, losses),
        pick(straight_through(jnp.maximum(gaps, 0), gaps), 0 * losses),
        pick(places, nodes)[..., None],
    )


def _along_axis(loss: Payoff, grid: Grid, losses: Array, axis: int) -> tuple[Array, Array, Array]:
    """Towards the higher neighbour, if the loss jumps on the way."""
    nodes, padded = grid.nodes(), jnp.pad(losses, [(int(k == axis),) * 2 for k in range(losses.ndim)], mode="edge")
    before, after = (jax.lax.slice_in_dim(padded, k, k + losses.shape[axis], axis=axis) for k in (0, 2))
    step = jnp.where(after > before, 1.0, -1.0)[..., None] * beside(grid.axes[:, axis], nodes)
    fixed, fixed_nodes, fixed_step = jax.lax.stop_gradient((loss, nodes, step))

    def halve(_: int, state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        near, length, low, high = state
        middle = fixed.sample(fixed_nodes + (near + length / 2)[..., None] * fixed_step)
        is_nearer = middle - low > high - middle
        return (
            jnp.where(is_nearer, near, near + length / 2),
            length / 2,
            jnp.where(is_nearer, low, middle),
            jnp.where(is_nearer, middle, high),
        )

    here, there = jax.lax.stop_gradient((losses, jnp.maximum(before, after)))
    near, length, low, high = jax.lax.fori_loop(
        0, _HALVINGS, halve, (0 * here, jnp.ones(()) + 0 * here.ravel()[0], here, there)
    )
    is_edge = (there > here) & (high - low > (there - here) / 8)
    # The sides are taken well clear of the jump, so that its motion does not reach them.
    middle, sides = near + length / 2, (near - length, near + 2 * length)
    low, high = (loss.sample(nodes + side[..., None] * step) for side in sides)

    def risen(gap: Array) -> Array:
        """The share of the jump that a slightly blurred loss has at this gap. It stays a half as the edge moves."""
        points = (nodes + gap[..., None] * step).reshape(-1, nodes.shape[-1])
        blurred = loss.blurred(points, jax.lax.stop_gradient(grid.axes) / 16).reshape(losses.shape)
        return (blurred - low) / jnp.where(high > low, high - low, 1)

    share, slope = jax.jvp(risen, (middle,), (jnp.ones_like(middle),))
    slope = jax.lax.stop_gradient(slope)
    motion = jnp.where(is_edge & (slope > 0.01), -share / jnp.maximum(slope, 0.01), 0)
    gap = jnp.where(is_edge, straight_through(middle, motion), 0)
    return jnp.where(is_edge, high, losses), gap, nodes + jnp.where(is_edge, sides[1], 0)[..., None] * step


class Period(NamedTuple):
    """The times at which a period begins and ends, and the steps from the start of the game to each."""

    earlier: Scalar
    later: Scalar
    first_step: Scalar
    last_step: Scalar


def moving_stops(
    problem: LimitProblem, grid: Grid, period: Period, baseline: Baseline, peclet: Scalar | float, untrusted: Scalar
) -> tuple[Stage, ...]:
    """For a loss of the time. Held still for a period, it would leave an error of first order, since the adversary
    would wait for the period's end. So at the nodes it is linear in time."""

    def at(share: float) -> Payoff:
        return problem.loss.at_time(period.earlier + share * (period.later - period.earlier))

    # The period's very ends may be on the other side of a jump in time.
    first, last = (at(share).sample(grid.positions(grid.nodes())) + untrusted for share in (1e-3, 1 - 1e-3))
    stops = stops_on(at(0.5) if grid.stretch is None else grid.stretch.of_loss(at(0.5)), changed(grid, stretch=None))
    # A node with no edge is its own, which would hold the loss still.
    at_edge = jnp.where(stops.at_edge == stops.losses[None], jnp.minimum(first, last)[None], stops.at_edge)
    edges, _ = stops._replace(at_edge=at_edge).stages(baseline, peclet)
    first, last = baseline.remove(first), baseline.remove(last)
    slope = (last - first) / jnp.maximum(period.last_step - period.first_step, 1)
    return edges, MovingObstacle(first - period.first_step * slope, slope)


class Eroded(StructuredLoss):
    """The least of a staircase on a line, from `moves[0]` to `moves[1]` beyond each point."""

    loss: Payoff
    moves: Float[Array, " 2"]

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        ends, breaks = point + self.moves, self.loss.breakpoints()
        hair = jax.lax.stop_gradient(64 * epsilon() * (abs(breaks) + abs(self.moves).max()))
        lows = self.loss.sample(jnp.stack([breaks - hair, breaks + hair])[..., None]).min(0)
        is_passed = (breaks > ends[0]) & (breaks < ends[1])
        return jnp.minimum(self.loss.sample(ends[:, None]).min(), jnp.where(is_passed, lows, jnp.inf).min())

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return (self.loss.breakpoints()[None] - self.moves[:, None]).ravel()


def at_rest(
    problem: LimitProblem, grids: Grid, times: Timetable, baseline: Baseline, too_low: Scalar, stencils: Stencil
) -> Chain[Stencil]:
    """The stencils with an obstacle for a least variance of 0, on a line. `too_low` is below every loss.

    The adversary can then leave a sheep at rest, where it gets the least loss within the drift that is still to come.
    The potential meets that in sharp kinks, which an upwind step would smear by √h.
    """
    loss, grids = in_coordinates_of(problem, problem.loss, grids)
    bounds, (odd, even) = period_bounds(times), problem.norm.on_line(jnp.ones(()))

    def rule(grid: Grid, stencil: Stencil, theta: Scalar) -> Chain[Stencil]:
        stops = stops_on(
            Payoff.of(
                Eroded, loss=loss, moves=problem.scheduled_delta.to_go(theta) * jnp.stack([odd - even, odd + even])
            ),
            grid,
        )
        # The variance may have been changed since the game was built.
        losses, at_edge = (jnp.where(problem.noise.matrices.min() == 0, each, too_low) for each in stops[:2])
        return chain_on(grid, stencil, stops._replace(losses=losses, at_edge=at_edge).stages(baseline))

    return jax.vmap(jax.vmap(rule, (None, 0, 0)))(grids, stencils, (bounds[:, 1:] + bounds[:, :-1]) / 2)
