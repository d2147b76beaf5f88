"""A continuous game that was solved on a stack of grids: its queries, and the estimate of their error."""

import abc
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.loop import snapshot_weights
from jaxdrift._core.potential import LimitPotential
from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.reach import finite_loss, grows_slowly_enough
from jaxdrift._core.rounding import Baseline, Range, Rounding, is_finite
from jaxdrift._core.stopping import stop_or_go_on
from jaxdrift._numerics.arrays import Flag, Matrix, Point, Scalar, epsilon, real
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.failures import nan_gradient_unless, straight_through
from jaxdrift._numerics.interpolation import (
    ANSWER_LEVELS,
    interpolate,
    on_pieces,
    pieces_of,
    resampled,
    second_order_weights,
)
from jaxdrift._numerics.linear import combine, dot
from jaxdrift._numerics.modules import changed
from jaxdrift.solvers._grid.averaging import UnresolvedFeatures
from jaxdrift.solvers._grid.grid import Grid

Nearby = Float[Array, "levels nearby"]


class ErrorModel(eqx.Module):
    """Two answers can agree by chance at one point, but seldom at its neighbours too. So the levels are compared at
    the point, and `radius` of the finest cells from it.

    Attributes:
        truncation: The most that the boundary can add, which no comparison of levels shows.
        rounding: The relative error that the steps' roundings leave.
        has_raised_level: Whether the first level began from a loss raised by all that its averages may have missed.
            It is otherwise a copy of the level with the same cells.
    """

    radius: Scalar | float
    truncation: Scalar
    rounding: Scalar | float
    levels: tuple[int, ...] = eqx.field(static=True)
    has_raised_level: bool = eqx.field(static=True)

    def of_levels(self, values: Nearby, theta: Scalar) -> Scalar:
        if not self.has_raised_level:
            return self.of_grids(values, theta)
        twin = self.levels.index(self.levels[0], 1)
        return self.of_grids(values[1:], theta) + 3 * abs(values[0] - values[twin]).max()

    @abc.abstractmethod
    def of_grids(self, values: Nearby, theta: Scalar) -> Scalar:
        """The error of the steps in space and time."""

    def of_boundary(self, relative_size: Scalar) -> Scalar:
        return self.truncation


class RivalExtrapolations(ErrorModel):
    """Each row of `gaps` takes the levels to a rival's answer less ours, times the factor that makes it an estimate."""

    gaps: Float[Array, "rivals grids"]

    def of_grids(self, values: Nearby, theta: Scalar) -> Scalar:
        # A level that serves only the estimate may overflow where the answer does not.
        return jnp.nan_to_num(abs(dot(self.gaps, values)).max(1).sum(), nan=jnp.inf)


class KnownOrders(ErrorModel):
    """For centred differences. The orders are derived, and the constants are fitted on the games of
    tests/random_games.py with the seeds below 10.

    Attributes:
        spacing: That of the finest grid, and `peclet` is its cell Péclet number.
        unresolved_share: The share of the loss's variation that the finest level sees and the coarsest does not.
        edges: What the edge of a region of stopping leaves, over the square of the spacing.
        switching: The square root of the number of times that δ changes, times the square of the longest step.
    """

    spacing: Scalar
    peclet: Scalar
    has_extremum: Flag
    unresolved_share: Scalar
    edges: Scalar | float
    switching: float
    is_staircase: bool = eqx.field(static=True)
    is_flat_far_away: bool = eqx.field(static=True)

    def of_boundary(self, relative_size: Scalar) -> Scalar:
        # The boundary's effect on a small potential is smaller in proportion, as both come from the same rare paths.
        return self.truncation * jnp.minimum(1, 0.01 + relative_size)

    def of_grids(self, values: Nearby, theta: Scalar) -> Scalar:
        levels, size = self.levels[-len(values) :], abs(values[-1]).max()
        has_coarser = len(levels) > len(ANSWER_LEVELS)

        # How far each lower or higher order of extrapolation lies from the answer.
        rivals = np.array([second_order_weights(levels, count) for count in ((1, 2, 4) if has_coarser else (1, 2))])
        weights = (rivals - second_order_weights(levels, 3))[..., None]
        gaps = abs(jnp.where(weights != 0, weights * values[None], 0).sum(1)).max(1)
        second_order, fourth_order = gaps[0], gaps[1]
        spacing, peclet = self.spacing / jnp.sqrt(theta), self.peclet

        # A kink of the norm leaves errors of order h³ that depend on where it falls, and so do not extrapolate.
        from_kinks = 0.06 * peclet**2 * spacing * size
        if not self.is_staircase:
            from_kinks += 0.25 * (spacing + peclet) * second_order
        if has_coarser:
            sixth_order = jnp.fmin(gaps[2], fourth_order)
            regular = 4 * jnp.where(peclet > 0.25, fourth_order, sixth_order) + 0.05 * fourth_order
            from_kinks += regular
        else:
            regular = 2 * fourth_order
        from_jumps = 4e-4 * peclet * spacing * size if self.is_flat_far_away else 0
        # Nothing extrapolates once the coarsest level is past a Péclet number of 1.
        unresolved = jnp.where(peclet > 0.5, 3 * (second_order + fourth_order), 0)
        # Nor does the error of a feature that is only a few cells wide, which is of first order.
        unresolved += 6 * self.unresolved_share * second_order
        # A step in which δ changes is off by the square of its length, in a way that depends on where the change falls.
        unresolved += 0.1 * self.switching * peclet / spacing * size
        unresolved += self.edges * spacing**2
        return regular + jnp.where(self.has_extremum, from_kinks, 0) + from_jumps + unresolved


# In deviations that the paths that matter are moved out. Below it, a loss is small only in a tail.
_FAST_GROWTH = 6


class LossSummary(NamedTuple):
    """What is kept of the loss on the grids. `growth` is that of its `Reach`."""

    baseline: Baseline
    range: Range
    rounding: Rounding | None
    unresolved: UnresolvedFeatures
    growth: Scalar


class GridPotential(LimitPotential):
    """The potentials on the last few of a stack of grids, added up with the `level_weights`.

    Attributes:
        snapshots: The potentials less the baseline, for each of the times to go in `thetas`.
        merged: On a line, the same added up once, at the nodes of the finest grid. That makes queries cheap.
        pieces: The polynomials between those nodes, if it is for one time alone.
    """

    grids: Grid
    snapshots: Float[Array, "levels times *grid"]
    thetas: tuple[float, ...] = eqx.field(static=True)
    loss: LossSummary
    level_weights: tuple[Scalar | float, ...] = (1.0,)
    error_model: ErrorModel | None = None
    merged: Float[Array, "times nodes"] | None = None
    pieces: tuple[Float[Array, " cells"], ...] | None = None

    def finished(self, levels: tuple[int, ...], checks: Iterable[Check] = ()) -> tuple["GridPotential", list[Check]]:
        """The potential, ready for queries, and its checks after these. `levels` are the proportions of its grids."""
        checks = [*checks, *self.checks(self.value(), self._at_start()[-1], self.points)]
        if self.problem.dimension > 1 or not self.request.region:
            return self, checks
        count, cells = len(self.level_weights), np.arange(-self.grids.cells, self.grids.cells + 1)
        coarser = zip(self.snapshots[-count:-1], levels[-count:-1], strict=True)
        rows = [resampled(snapshots, cells * level / levels[-1]) for snapshots, level in coarser]
        return changed(self, merged=combine(self.level_weights, [*rows, self.snapshots[-1]])), checks

    def checks(self, answer: Scalar, finest: Scalar, points: int) -> Iterator[Check]:
        """`finest` is the `answer` as the finest grid alone has it, less the baseline."""
        facts, remedy = self.problem.loss.facts, f"give the solver several times its {points} points"
        yield finite_loss(is_finite(self.loss.range))
        if self.loss.rounding is not None:
            yield self.loss.rounding.check()
        if facts.may_be_thin:
            message = f"much of the loss's region is thinner than a cell; {remedy}"
            yield Check(~self.loss.unresolved.is_thin, message, Status.GRID_TOO_COARSE)
        if len(self.level_weights) > 1 and not facts.is_flat_far_away:
            gap = abs(self.loss.baseline.restore(finest) - answer)
            disagree = (self.loss.growth > _FAST_GROWTH) & (gap > 0.1 * abs(answer))
            # A finer grid is wider too, so near the limit of growth it would be refused.
            yield grows_slowly_enough(~disagree | (self.loss.growth < 2 * _FAST_GROWTH))
            message = f"the loss grows so fast that the grids disagree about its value; {remedy}"
            yield Check(~disagree, message, Status.GRID_TOO_COARSE)

    @property
    def points(self) -> int:
        return 2 * self.grids.cells + 1

    def differentiable_in_loss(self) -> Flag:
        return ~self.loss.unresolved.has_jump

    def on_levels(self, snapshots: Array, point: Point, theta: Scalar, count: int) -> Float[Array, " count"]:
        """The last `count` levels of the snapshots, at a point."""
        first, weights = snapshot_weights(self.request, self.thetas, theta)
        stack = jax.tree.map(lambda leaf: leaf[-count:], (self.grids, snapshots))
        return jax.vmap(lambda grid, snapshots: interpolate(snapshots, first, weights, grid.cell_of(point)))(*stack)

    def _combined(self, potentials: Float[Array, " levels"]) -> Scalar:
        return combine(self.level_weights, list(potentials[-len(self.level_weights) :]))

    def _extrapolated(self, point: Point, theta: Scalar) -> Scalar:
        if self.merged is None:
            return self._combined(self.on_levels(self.snapshots, point, theta, len(self.level_weights)))
        cell = self.grids.level(-1).cell_of(point)
        if self.pieces is not None:
            return on_pieces(self.pieces, cell[0])
        return interpolate(self.merged, *snapshot_weights(self.request, self.thetas, theta), cell)

    def _restored(self, extrapolated: Scalar, point: Point) -> Scalar:
        potential = self.loss.baseline.restore(extrapolated)
        if self.problem.adversary_stops:
            return stop_or_go_on(self.problem.loss(point), potential)
        if self.problem.running_cost is not None:
            return potential
        # The true potential lies in the range of the loss. Interpolation and extrapolation can overshoot it.
        return straight_through(jnp.clip(potential, *self.loss.range), potential)

    def _at_start(self) -> Float[Array, " levels"]:
        return self.snapshots[(slice(None), -1) + (self.grids.cells,) * self.problem.dimension]

    def value(self) -> Scalar:
        return self._restored(self._combined(self._at_start()), self.problem.origin)

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        # Separate snapshots say nothing of the derivative in time, so it is NaN rather than 0.
        in_time = nan_gradient_unless(jnp.asarray(self.request.times == "all"), theta)
        return self._restored(self._extrapolated(point, theta), point) + in_time

    def at_time(self, time: Scalar) -> "GridPotential":
        if self.merged is None:
            return self
        first, weights = snapshot_weights(self.request, self.thetas, jnp.where(time < 1, 1 - time, 1))
        row = combine(weights, list(jax.lax.dynamic_slice_in_dim(self.merged, first, len(weights))))
        return changed(self, pieces=pieces_of(row))

    @property
    def is_elementwise(self) -> bool:
        return self.pieces is not None

    def _before_or_at_deadline(self, time: Scalar, ask: Callable[[Callable[[Point], Scalar]], Array]) -> Array:
        """A branch, since in one loop with the loss the gathers would not be vectorised."""
        return jax.lax.cond(
            time >= 1 - 2 * epsilon(),
            lambda: ask(self.problem.loss),
            lambda: ask(lambda point: self.before_deadline(point, 1 - time)),
        )

    def potential(self, point: Point, time: Scalar) -> Scalar:
        if self.pieces is None or self.kept_times()[-1] < 1:
            return super().potential(point, time)
        return self._before_or_at_deadline(time, lambda potential: potential(point))

    def weights(self, point: Point, time: Scalar) -> Point:
        if self.pieces is None or self.kept_times()[-1] < 1:
            return super().weights(point, time)
        return self._before_or_at_deadline(time, lambda f: -jax.jvp(f, (point,), (jnp.ones_like(point),))[1][None])

    def stops(self, point: Point, time: Scalar) -> Scalar:
        """As the finest grid has it at its nearest node. Between nodes, the potential is the loss only roughly."""
        if not self.problem.adversary_stops:
            return jnp.zeros(())
        grid = self.grids.level(-1)
        node = grid.positions((grid.centre + dot(grid.axes, jnp.round(grid.cell_of(point))))[None])[0]
        potential = self.loss.baseline.restore(self.on_levels(self.snapshots, node, 1 - time, 1)[0])
        loss, own = self.problem.loss(node), self.problem.loss(point)
        # Beside a jump the nearest node may be on the other side, and then the point's own loss decides.
        is_alike = abs(own - loss) <= 0.1 * (jnp.maximum(own, loss) - self.loss.range[0])
        stops = jnp.where(is_alike, potential <= loss + epsilon() ** 0.6 * abs(loss), own > potential)
        return real(stops | (time >= 1))

    def curvature(self, point: Point, time: Scalar) -> Matrix:
        """On the finest grid. Extrapolation would only add noise to a second derivative."""
        return jax.hessian(lambda point: self.on_levels(self.snapshots, point, 1 - time, 1)[0])(point)

    def error(self, point: Point, time: Scalar) -> Scalar | None:
        if (model := self.error_model) is None:
            return None
        theta, grid, baseline = jnp.maximum(1 - time, epsilon()), self.grids.level(-1), self.loss.baseline
        steps = (
            grid.axes.T
            if grid.stretch is None
            else grid.axes * jax.jacfwd(grid.stretch.position)(grid.stretch.coordinate(point))
        )
        nearby = point[None] + model.radius * jnp.concatenate([0 * steps[:1], steps, -steps])
        values = jax.vmap(lambda point: self.on_levels(self.snapshots, point, theta, len(self.snapshots)))(nearby).T
        size, spread = abs(values[-1]).max(), (self.loss.range[1] - self.loss.range[0]) / baseline.scale

        # Where the loss has both signs, the potential can be far smaller than the numbers that it was made from.
        cancelled = jnp.maximum(
            jnp.minimum(baseline.shift - self.loss.range[0], self.loss.range[1] - baseline.shift), 0
        )
        error = (model.of_levels(values, theta) + model.rounding * size) * baseline.scale + model.rounding * cancelled
        error += model.of_boundary(size / jnp.clip(spread, epsilon(), 1))
        error += epsilon() * abs(baseline.restore(values[-1, 0]))
        return jnp.where(time >= 1, 0, error if self.loss.rounding is None else error + self.loss.rounding.error)


def answer_weights(problem: LimitProblem) -> tuple[float, ...]:
    """Those of the `ANSWER_LEVELS`. The edge of a region where the adversary stops leaves an error that does not
    extrapolate, and the two levels that lie furthest apart magnify it least."""
    return (-1 / 3, 0.0, 4 / 3) if problem.adversary_stops else tuple(second_order_weights(ANSWER_LEVELS, 3).tolist())
