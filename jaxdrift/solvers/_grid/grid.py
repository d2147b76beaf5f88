"""The grid of the PDE solvers."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.reach import CLEARANCE, Reach, measure_reach
from jaxdrift._numerics.arrays import Matrix, Point, Scalar, float_type
from jaxdrift._numerics.failures import stop_gradient_unless
from jaxdrift._numerics.interpolation import interpolate
from jaxdrift._numerics.linear import beside, dot, inverse, mesh, shifted
from jaxdrift.solvers._grid.extent import VaryingReach, measure_varying
from jaxdrift.solvers._grid.stretch import Stretch

Stack = Float[Array, "levels *grid"]


class Grid(eqx.Module):
    """Nodes centred on the start, along axes in which the diffusion is the identity.

    There the five-point Laplacian is monotone for any D, which a cross difference is not. Arrays have 2·cells + 1
    entries on each axis. The grid itself ends `used` cells from the centre, and beyond that its last node repeats, so
    grids of several `sizes` can be stacked and share one compiled program. If it has a `stretch`, that takes its
    coordinates to positions, and the grid may stay put as the start moves. `to_start` is then 0, but has the start's
    derivatives, in cells.
    """

    cells: int = eqx.field(static=True)
    sizes: tuple[int, ...] = eqx.field(static=True)
    used: Scalar
    centre: Point
    spacing: Point
    axes: Matrix
    stretch: Stretch | None = None
    to_start: Point | None = None

    def nodes(self, margin: int = 0) -> Float[Array, "*grid d"]:
        moves = dot(mesh([self.line(margin)] * len(self.centre)), self.axes.T)
        return beside(self.centre, moves) + moves

    def line(self, margin: int = 0) -> Float[Array, " cells"]:
        """The nodes along one axis in cells from the centre, with `margin` more at each end."""
        end = self.used + margin
        return jnp.clip(jnp.arange(-self.cells - margin, self.cells + margin + 1.0), -end, end)

    def cell_of(self, point: Point) -> Point:
        """The point's coordinates, in cells from the centre."""
        return dot(
            inverse(self.axes), (point if self.stretch is None else self.stretch.coordinate(point)) - self.centre
        )

    def positions(self, points: Float[Array, "*batch d"]) -> Float[Array, "*batch d"]:
        return points if self.stretch is None else jax.vmap(self.stretch.position)(points)

    def widths(self) -> tuple[Float[Array, "*grid"], Float[Array, "*grid"]]:
        """By how much the cells are stretched, and the share by which that grows from one to the next."""
        nodes = self.nodes()
        if self.stretch is None:
            return jnp.ones(nodes.shape[:-1]), jnp.zeros(nodes.shape[:-1])

        # The map is differentiated, since differences of positions would lose digits far from the origin.
        def slopes(points: Array) -> Array:
            return jax.jvp(self.positions, (points,), (jnp.ones_like(points),))[1][:, 0]

        widths, growth = jax.jvp(slopes, (nodes,), (jnp.ones_like(nodes) * self.axes,))
        return widths, growth / widths

    def at_start(self, values: Float[Array, "*grid"]) -> Scalar:
        if self.to_start is None:
            return values[(self.cells,) * values.ndim]
        return interpolate(values[None], jnp.zeros((), int), jnp.ones(1), self.to_start)

    def finer(self, factor: int) -> "Grid":
        return Grid(
            factor * self.cells,
            tuple(factor * size for size in self.sizes),
            factor * self.used,
            self.centre,
            self.spacing / factor,
            self.axes / factor,
            self.stretch,
        )

    def level(self, index: int) -> "Grid":
        """One grid of a stack."""
        return jax.tree.map(lambda leaf: leaf[index], self)


def stacked_grids(centre: Point, spread: Matrix, half_width: Point, sizes: tuple[int, ...], reach: Reach) -> Grid:
    """A grid with each of these numbers of cells from the centre to the edge. `half_width` is in columns of
    `spread`, as the reach measures them."""
    start, stretch = centre, None
    if isinstance(reach, VaryingReach):
        spread, stretch = spread * reach.widening, reach.stretch
        if stretch is not None:
            start = stretch.coordinate(centre)
            centre, spread = stop_gradient_unless(~reach.holds_grid, (start, spread))

    def grid(used: Scalar) -> Grid:
        spacing = half_width / used
        to_start = None if stretch is None else (start - centre) / (spread[0] * spacing)
        return Grid(max(sizes), sizes, used, centre, spacing, spread * spacing[None], stretch, to_start)

    return jax.vmap(grid)(jnp.asarray(sizes, float_type()))


def with_ghosts(values: Float[Array, "*inner"], count: int = 1) -> Float[Array, "*outer"]:
    """Add cells at the ends of each axis that repeat the cells beside them: a reflecting boundary."""
    return jnp.pad(values, count, mode="edge")


def without_ghosts(values: Float[Array, "*outer"], count: int = 1) -> Float[Array, "*inner"]:
    return shifted(values, np.full(values.ndim, count), 2 * count)


@dataclasses.dataclass(frozen=True)
class Domain:
    """The static choices behind a grid's width. The width itself follows from the game's values, and may be traced.

    `flat` lets it shrink for a loss whose type shows it to be constant far away. If it `holds_speed`, it is always
    wider than the fastest drift. It is never narrower than a drift of `room_for_drift` deviations needs.
    """

    region: float
    deviations: float
    flat: bool
    holds_speed: bool = False
    room_for_drift: float = 0.0

    @property
    def least_half_width(self) -> float:
        """No grid is narrower, so that a stable number of time steps follows from the number of points alone."""
        if self.flat:
            return max((self.deviations + self.region) / 2 + 0.6, self.region + CLEARANCE)
        return self.region + self.deviations + self.room_for_drift + 1

    def measure(self, problem: LimitProblem, spread: Matrix) -> Reach:
        if problem.motion_varies:
            region = self.region_along(problem, spread)
            return measure_varying(problem, spread, region, self.deviations, holds_speed=self.holds_speed)
        drift = problem.scheduled_delta.peak()
        reach = measure_reach(
            problem, to_axes=inverse(spread), rays=spread.T, total_drift=drift, deviations=self.deviations
        )
        return reach if self.flat else dataclasses.replace(reach, features=None)

    def half_width(self, problem: LimitProblem, spread: Matrix, reach: Reach) -> Point:
        return in_steps(reach.half_width(self.region_along(problem, spread)), self.least_half_width)

    def region_along(self, problem: LimitProblem, spread: Matrix) -> Point:
        """The half-width of the region, in columns of `spread`."""
        spread, deviations = jax.lax.stop_gradient((spread, problem.noise.deviations))
        return self.region * dot(abs(inverse(spread)), deviations)


def upwind_domain(region: float) -> Domain:
    """Always wider than the drift, which bounds the upwind viscosity, and so the stable time step."""
    return Domain(region, deviations=5.0, flat=False, holds_speed=True)


def in_steps(width: Float[Array, "*axes"], least: float) -> Float[Array, "*axes"]:
    """Widths come in steps, so that a gradient is the exact derivative of the computed value almost everywhere."""
    eighths = jnp.ceil(8 / math.log(2) * jnp.log(width / least) - 0.01)
    return least * jnp.exp2(jnp.maximum(eighths, 0) / 8)


def level_sizes(levels: tuple[int, ...], finest: int) -> tuple[int, ...]:
    """The cells of each level from its centre to its edge."""
    return tuple(level * finest // levels[-1] for level in levels)
