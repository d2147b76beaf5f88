"""A continuous game that was solved on a stack of grids: its queries, and the estimate of their error."""

import abc
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.loop import snapshot_weights
from jaxdrift._core.potential import LimitPotential, errors_from
from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.reach import finite_loss
from jaxdrift._core.rounding import Baseline, Range, Rounding, is_finite
from jaxdrift._core.stopping import stop_or_go_on
from jaxdrift._numerics.arrays import EitherArray, Flag, Matrix, Point, Scalar, epsilon, float_type, real
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.failures import nan_gradient_unless, straight_through
from jaxdrift._numerics.interpolation import (
    ANSWER_LEVELS,
    interpolate,
    on_pieces,
    pieces_of,
    resampled,
    second_order_weights,
    to_zero,
)
from jaxdrift._numerics.linear import combine, dot
from jaxdrift._numerics.modules import changed
from jaxdrift.solvers._grid.averaging import UnresolvedFeatures
from jaxdrift.solvers._grid.grid import Grid

# Where a grid does not resolve the potential, the error is about this many times the gap to a lower order.
_QUERY_FACTOR = 4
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

    def rivals(self, answer: tuple[Scalar | float, ...]) -> Float[EitherArray, "rivals grids"]:
        """For a quick estimate at one point. Each row takes the levels that the `answer` weighs to a gap, and the gaps'
        sizes add up to the estimate. The first alone would be an error of first order, but may vanish by chance."""
        lower, finest = (
            jnp.asarray(second_order_weights(ANSWER_LEVELS, count), float_type()) - jnp.array(answer)
            for count in (2, 1)
        )
        return jnp.stack([_QUERY_FACTOR * lower, finest / 10])


class RivalExtrapolations(ErrorModel):
    """Each row of `gaps` takes the levels to a rival's answer less ours, times the factor that makes it an estimate."""

    gaps: Float[Array, "rivals grids"]

    def of_grids(self, values: Nearby, theta: Scalar) -> Scalar:
        # A level that serves only the estimate may overflow where the answer does not.
        return jnp.nan_to_num(abs(dot(self.gaps, values)).max(1).sum(), nan=jnp.inf)

    def rivals(self, answer: tuple[Scalar | float, ...]) -> Float[EitherArray, "rivals grids"]:
        return self.gaps


class MeasuredOrder(ErrorModel):
    """For the ray, and for games with further terms, whose orders are not known. The factors are fitted on the games of
    tests/random_games.py with the seeds below 10.

    Attributes:
        is_rough: Whether a kink, a jump or the edge of a region of stopping leaves an error that does not extrapolate.
    """

    answer: tuple[float, ...] = eqx.field(static=True)
    is_rough: bool = eqx.field(static=True)

    @classmethod
    def of(
        cls, problem: LimitProblem, truncation: Scalar, rounding: float, levels: tuple[int, ...], has_raised_level: bool
    ) -> "MeasuredOrder":
        is_rough = problem.adversary_stops or any(each.kinks & {"s", "t"} for each in problem.functions.values())
        return cls(4.0, truncation, rounding, levels, has_raised_level, answer_weights(problem), is_rough)

    def of_grids(self, values: Nearby, theta: Scalar) -> Scalar:
        levels, answer = self.levels[-len(values) :], combine(self.answer, list(values[-len(self.answer) :]))

        def gap(count: int) -> Scalar:
            """To the extrapolation from this many levels."""
            weights = second_order_weights(levels, count)[-count:].tolist()
            return abs(combine(weights, list(values[-count:])) - answer).max()

        second_order, fourth_order = gap(1), gap(2)
        sixth_order = jnp.fmin(gap(4), fourth_order) if len(levels) > len(ANSWER_LEVELS) else fourth_order / 5
        # Where extrapolation gains little, the true order is low, and the error is several times the gap.
        slowness = jnp.minimum(60 * fourth_order / jnp.where(second_order > 0, second_order, 1), 10)
        irregular = 8 * fourth_order + second_order / 100 if self.is_rough else fourth_order / 5
        return 8 * sixth_order + slowness * fourth_order + irregular


class KnownOrders(ErrorModel):
    """For centred differences with no further terms. The orders are derived, and the constants are fitted on the games
    of tests/random_games.py with the seeds below 10.

    Attributes:
        spacing: That of the finest grid, and `peclet` is its cell Péclet number.
        unresolved_share: The share of the loss's variation that the finest level sees and the coarsest does not.
        switching: The square root of the number of times that δ changes, times the square of the longest step.
    """

    spacing: Scalar
    peclet: Scalar
    has_extremum: Flag
    unresolved_share: Scalar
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
        return regular + jnp.where(self.has_extremum, from_kinks, 0) + from_jumps + unresolved


# A line's potential is read from one side within this many cells of a place where the adversary may stop.
_BESIDE_EDGE = 9.0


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


class GridPotential(LimitPotential):
    """The potentials on the last few of a stack of grids, added up with the `level_weights`.

    Attributes:
        snapshots: The potentials less the baseline, for each of the times to go in `thetas`.
        merged: On a line, the same added up once, at the nodes of the finest grid. That makes queries cheap.
        gaps: Likewise, the gaps to rival answers, by which queries are checked.
        pieces: The polynomials between those nodes, if it is for one time alone.
        errors: With those, the estimated errors of the potential and of the weights at each node.
    """

    grids: Grid
    snapshots: Float[Array, "levels times *grid"]
    thetas: tuple[float, ...] = eqx.field(static=True)
    loss: LossSummary
    level_weights: tuple[Scalar | float, ...] = (1.0,)
    error_model: ErrorModel | None = None
    merged: Float[Array, "times nodes"] | None = None
    gaps: Float[Array, "times nodes rivals"] | None = None
    pieces: tuple[Float[Array, " cells"], ...] | None = None
    errors: Float[Array, "2 nodes"] | None = None

    def finished(self, levels: tuple[int, ...], checks: Iterable[Check] = ()) -> tuple["GridPotential", list[Check]]:
        """The potential, ready for queries, and its checks after these. `levels` are the proportions of its grids."""
        checks = [*checks, *self.checks(self.points)]
        if self.problem.dimension > 1 or not self.request.region:
            return self, checks
        count, cells = len(self.level_weights), np.arange(-self.grids.cells, self.grids.cells + 1)
        coarser = zip(self.snapshots[-count:-1], levels[-count:-1], strict=True)
        rows = [resampled(snapshots, cells * level / levels[-1]) for snapshots, level in coarser]
        rows.append(self.snapshots[-1])
        gaps = None
        if self.request.checked and self.error_model is not None:
            gaps = jnp.stack([combine(list(rival), rows) for rival in self.error_model.rivals(self.level_weights)], -1)
        return changed(self, merged=combine(self.level_weights, rows), gaps=gaps), checks

    def checks(self, points: int) -> Iterator[Check]:
        facts, remedy = self.problem.loss.facts, f"give the solver several times its {points} points"
        yield finite_loss(is_finite(self.loss.range))
        if self.loss.rounding is not None:
            yield self.loss.rounding.check()
        if facts.may_be_thin:
            message = f"much of the loss's region is thinner than a cell; {remedy}"
            yield Check(~self.loss.unresolved.is_thin, message, Status.GRID_TOO_COARSE)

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
        return self._restored(self._from_own_side(lambda at: self._extrapolated(at, theta), point), point) + in_time

    def _from_own_side(self, function: Callable[[Point], Array], point: Point, count: int = 5) -> Array:
        """Where the adversary stops at a jump the potential has a kink, which interpolation must not cross. Beside
        one, the function is extrapolated from `count` points that are clear of it."""
        if self.problem.dimension > 1 or not (
            self.problem.adversary_stops and self.problem.loss.declares_breakpoints()
        ):
            return function(point)
        breaks, grid, place = jax.lax.stop_gradient((self.problem.loss.breakpoints(), self.grids.level(-1), point))
        cells = jax.vmap(grid.cell_of)(breaks[:, None])[:, 0]
        edge = cells[jnp.argmin(abs(cells - grid.cell_of(place)))]
        offset = self.grids.level(-1).cell_of(point)[0] - edge
        side = jnp.where(offset < 0, -_BESIDE_EDGE, _BESIDE_EDGE)
        is_clear = ~(((cells - edge) / side > 1e-3) & ((cells - edge) / side < 3.4)).any()
        places = 1 + np.arange(count) / 3
        samples = grid.positions(grid.centre[None] + (edge + side * places[:, None]) * grid.axes)
        weights = to_zero(places - jnp.minimum(offset / side, 1), count)
        extrapolated = combine(list(weights), list(jax.vmap(function)(samples)))
        return jnp.where((offset / side < 1) & is_clear, extrapolated, function(point))

    def payoff_range(self) -> Scalar:
        return self.loss.likely_range

    def query_errors(self, point: Point, time: Scalar) -> tuple[Scalar, Scalar] | None:
        if self.error_model is None:
            return None
        if self.errors is not None:
            node = jnp.round(self.grids.level(-1).cell_of(point)[0]).astype(jnp.int32) + self.grids.cells
            of_potential, of_weights = (row.at[node].get(mode="clip") for row in self.errors)
            return of_potential, of_weights
        theta, rivals = jnp.where(time < 1, 1 - time, 1), self.error_model.rivals(self.level_weights)

        def gaps(point: Point) -> Float[Array, " rivals"]:
            levels = self.on_levels(self.snapshots, point, theta, len(self.level_weights))
            return dot(rivals, levels)

        def all_gaps(point: Point) -> Float[Array, " gaps"]:
            found = self._from_own_side(gaps, point)
            if self.problem.adversary_stops:
                potential = functools.partial(self._extrapolated, theta=theta)
                found = jnp.append(
                    found, self._from_own_side(potential, point) - self._from_own_side(potential, point, 4)
                )
            return self.loss.baseline.scale * found

        return errors_from(all_gaps, point)

    def at_time(self, time: Scalar) -> "GridPotential":
        if self.merged is None or self.problem.adversary_stops:
            return self
        first, weights = snapshot_weights(self.request, self.thetas, jnp.where(time < 1, 1 - time, 1))
        row = combine(weights, list(jax.lax.dynamic_slice_in_dim(self.merged, first, len(weights))))
        if self.gaps is None:
            return changed(self, pieces=pieces_of(row))
        gaps = combine(weights, list(jax.lax.dynamic_slice_in_dim(self.gaps, first, len(weights))))
        grid, gaps = self.grids.level(-1), jnp.pad(self.loss.baseline.scale * gaps, ((1, 1), (0, 0)), mode="edge")
        slopes = abs(gaps[2:] - gaps[:-2]).sum(1) / (2 * grid.axes[0, 0] * grid.widths()[0])
        return changed(self, pieces=pieces_of(row), errors=jnp.stack([abs(gaps[1:-1]).sum(1), slopes]))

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
        error += jnp.maximum(model.of_boundary(size / jnp.clip(spread, epsilon(), 1)), self.loss.at_boundary)
        error += epsilon() * abs(baseline.restore(values[-1, 0]))
        return jnp.where(time >= 1, 0, error if self.loss.rounding is None else error + self.loss.rounding.error)


def answer_weights(problem: LimitProblem) -> tuple[float, ...]:
    """Those of the `ANSWER_LEVELS`. The edge of a region where the adversary stops leaves an error that does not
    extrapolate, and the two levels that lie furthest apart magnify it least."""
    return (-1 / 3, 0.0, 4 / 3) if problem.adversary_stops else tuple(second_order_weights(ANSWER_LEVELS, 3).tolist())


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
