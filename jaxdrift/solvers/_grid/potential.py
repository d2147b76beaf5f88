"""A continuous game that was solved on a stack of grids: its checks, and its queries."""

import functools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.potential import SHARE_OF_RANGE, LimitPotential, errors_from
from jaxdrift._core.reach import finite_loss
from jaxdrift._core.rounding import is_finite
from jaxdrift._core.stopping import stop_or_go_on
from jaxdrift._numerics.arrays import Flag, Matrix, Point, Scalar, epsilon, real
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.failures import nan_gradient_unless, straight_through
from jaxdrift._numerics.interpolation import interpolate, on_pieces, pieces_of, resampled, to_zero
from jaxdrift._numerics.linear import combine, dot
from jaxdrift._numerics.modules import changed
from jaxdrift.solvers._grid.averaging import LossSummary
from jaxdrift.solvers._grid.error_estimate import ErrorModel
from jaxdrift.solvers._grid.grid import Grid

# A line's potential is read from one side within this many cells of a place where the adversary may stop.
_BESIDE_EDGE = 9.0


class GridPotential(LimitPotential):
    """The potentials on the last few of a stack of grids, added up with the `level_weights`.

    Attributes:
        snapshots: The potentials less the baseline, at each of the kept times from the last.
        merged: On a line, the same added up once, at the nodes of the finest grid. That makes queries cheap.
        gaps: Likewise, the gaps to rival answers, by which queries are checked.
        pieces: The polynomials between those nodes, if it is for one time alone.
        errors: With those, the estimated errors of the potential and of the weights at each node.
    """

    grids: Grid
    snapshots: Float[Array, "levels times *grid"]
    loss: LossSummary
    level_weights: tuple[Scalar | float, ...] = (1.0,)
    error_model: ErrorModel | None = None
    merged: Float[Array, "times nodes"] | None = None
    gaps: Float[Array, "times nodes rivals"] | None = None
    pieces: tuple[Float[Array, " cells"], ...] | None = None
    errors: Float[Array, "2 nodes"] | None = None

    def finished(self, checks: Iterable[Check] = ()) -> tuple["GridPotential", list[Check]]:
        """The potential, ready for queries, and its checks after these."""
        checks = [*checks, *self.checks(self.points)]
        if self.problem.dimension > 1 or not self.request.region:
            return self, checks
        count, cells = len(self.level_weights), np.arange(-self.grids.cells, self.grids.cells + 1)
        coarser = zip(self.snapshots[-count:-1], self.grids.sizes[-count:-1], strict=True)
        rows = [resampled(snapshots, cells * size / self.grids.cells) for snapshots, size in coarser]
        rows.append(self.snapshots[-1])
        gaps = None
        if self.request.checked and self.error_model is not None:
            gaps = jnp.stack([combine(list(rival), rows) for rival in self.error_model.rivals(self.level_weights)], -1)
        return changed(self, merged=combine(self.level_weights, rows), gaps=gaps), checks

    def checks(self, points: int) -> Iterator[Check]:
        yield finite_loss(is_finite(self.loss.range))
        if self.loss.rounding is not None:
            yield self.loss.rounding.check()
        if self.problem.loss.facts.may_be_thin:
            remedy = f"give the solver several times its {points} points"
            message = f"much of the loss's region is thinner than a cell; {remedy}"
            yield Check(~self.loss.unresolved.is_thin, message, Status.GRID_TOO_COARSE)

    @property
    def points(self) -> int:
        return 2 * self.grids.cells + 1

    def differentiable_in_loss(self) -> Flag:
        return ~self.loss.unresolved.has_jump

    def _in_time(self, theta: Scalar) -> tuple[Int[Array, ""], Float[Array, " used"]]:
        return self.problem.kept.snapshot_weights(self.snapshots.shape[1], theta)

    def on_levels(self, snapshots: Array, point: Point, theta: Scalar, count: int) -> Float[Array, " count"]:
        """The last `count` levels of the snapshots, at a point."""
        first, weights = self._in_time(theta)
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
        return interpolate(self.merged, *self._in_time(theta), cell)

    def _restored(self, extrapolated: Scalar, point: Point, theta: Scalar | float) -> Scalar:
        potential = self.loss.baseline.restore(extrapolated)
        if self.problem.adversary_stops:
            return stop_or_go_on(self.problem.loss.at_time(jnp.asarray(1 - theta))(point), potential)
        if not self.problem.stays_in_range:
            return potential
        # The true potential lies in the range of the loss. Interpolation and extrapolation can overshoot it.
        return straight_through(jnp.clip(potential, *self.loss.range), potential)

    def value(self) -> Scalar:
        levels = jax.vmap(Grid.at_start)(self.grids, self.snapshots[:, -1])
        return self._restored(self._combined(levels), self.problem.origin, 1.0)

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        # Separate snapshots say nothing of the derivative in time, so it is NaN rather than 0.
        in_time = nan_gradient_unless(jnp.asarray(self.problem.kept.is_all), theta)
        return (
            self._restored(self._from_own_side(lambda at: self._extrapolated(at, theta), point), point, theta) + in_time
        )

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
        if (errors := self.errors) is not None:
            node = jnp.round(self.grids.level(-1).cell_of(point)[0]).astype(jnp.int32) + self.grids.cells
            worst, units = errors.max(1), jnp.stack([1, 1 / self.problem.noise.deviations[0]])
            # Where the worst of all is within any tolerance, it can stand for each. That spares a slow look-up.
            return jax.lax.cond(
                (worst <= SHARE_OF_RANGE * self.payoff_range() * units).all(),
                lambda: (worst[0], worst[1]),
                lambda: (errors[0].at[node].get(mode="clip"), errors[1].at[node].get(mode="clip")),
            )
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
        first, weights = self._in_time(jnp.where(time < 1, 1 - time, 1))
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
        if self.pieces is None or not self.problem.kept.has_deadline:
            return super().potential(point, time)
        return self._before_or_at_deadline(time, lambda potential: potential(point))

    def weights(self, point: Point, time: Scalar) -> Point:
        if self.pieces is None or not self.problem.kept.has_deadline:
            return super().weights(point, time)
        return self._before_or_at_deadline(time, lambda f: -jax.jvp(f, (point,), (jnp.ones_like(point),))[1][None])

    def stops(self, point: Point, time: Scalar) -> Scalar:
        """As the finest grid has it at its nearest node. Between nodes, the potential is the loss only roughly."""
        if not self.problem.adversary_stops:
            return jnp.zeros(())
        grid = self.grids.level(-1)
        node = grid.positions((grid.centre + dot(grid.axes, jnp.round(grid.cell_of(point))))[None])[0]
        potential = self.loss.baseline.restore(self.on_levels(self.snapshots, node, 1 - time, 1)[0])
        loss, own = map(self.problem.loss.at_time(time), (node, point))
        # Beside a jump the nearest node may be on the other side, and then the point's own loss decides.
        is_alike = abs(own - loss) <= 0.1 * (jnp.maximum(own, loss) - self.loss.range[0])
        # Within a period, the steps took a loss of the time for a straight line.
        slack = epsilon() ** 0.6 if self.problem.early_loss is None else 1e-5
        stops = jnp.where(is_alike, potential <= loss + slack * abs(loss), own > potential)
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
