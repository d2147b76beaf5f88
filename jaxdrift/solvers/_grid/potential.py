"""Queries on a continuous game that was solved on grids."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._core.potential import ContinuousField
from jaxdrift._core.reach import finite_loss, grows_slowly_enough
from jaxdrift._core.rounding import Baseline, Range, Rounding, is_finite
from jaxdrift._core.timetable import snapshot_weights
from jaxdrift._numerics.arrays import Matrix, Point, Scalar, epsilon, real
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.failures import nan_gradient_unless, straight_through
from jaxdrift._numerics.interpolation import interpolate, on_pieces, pieces_of, resampled
from jaxdrift._numerics.linear import combine, dot
from jaxdrift.games._stopping import stop_or_go_on
from jaxdrift.losses._base import loss_at
from jaxdrift.solvers._grid.averaging import Flaws
from jaxdrift.solvers._grid.error_estimate import ErrorModel
from jaxdrift.solvers._grid.grid import Grid
from jaxdrift.solvers._grid.terms import TermChecks

# In deviations that the paths that matter are moved out. Below it, a loss is small only in a tail.
_FAST_GROWTH = 6


class LossSummary(NamedTuple):
    """What a field keeps of the loss on its grids. `growth` is that of its `Reach`. A game with further terms has
    `term_checks` about them."""

    baseline: Baseline
    range: Range
    rounding: Rounding | None
    flaws: Flaws
    growth: Scalar
    term_checks: TermChecks | None = None


class GridField(ContinuousField):
    """The potentials on the last few of a stack of grids, added up with the `level_weights`.

    `snapshots` hold them, less the baseline, for each of the times to go in `thetas`.
    """

    grids: Grid
    snapshots: Float[Array, "levels times *grid"]
    thetas: tuple[float, ...] = eqx.field(static=True)
    loss: LossSummary
    level_weights: tuple[Scalar | float, ...]
    error_model: ErrorModel | None

    def checks(self) -> Iterator[Check]:
        yield finite_loss(is_finite(self.loss.range))
        if self.loss.term_checks is not None:
            yield from self.loss.term_checks.checks(self.points)
        if self.loss.rounding is not None:
            yield self.loss.rounding.check()
        if self.game._loss._may_be_thin:
            yield self._needs_points(~self.loss.flaws.is_thin, "much of the loss's region is thinner than a cell")
        if len(self.level_weights) > 1 and not self.game._loss._is_flat_far_away:
            answer, finest = self.value(), self.loss.baseline.restore(self._at_start()[-1])
            disagree = (self.loss.growth > _FAST_GROWTH) & (abs(finest - answer) > 0.1 * abs(answer))
            # A finer grid is wider too, so near the limit of growth it would be refused.
            yield grows_slowly_enough(~disagree | (self.loss.growth < 2 * _FAST_GROWTH))
            yield self._needs_points(~disagree, "the loss grows so fast that the grids disagree about its value")

    def _needs_points(self, passed: Bool[Array, ""], cause: str) -> Check:
        return Check(
            passed, lambda: f"{cause}; give the solver several times its {self.points} points", Status.GRID_TOO_COARSE
        )

    def differentiable_in_loss(self) -> Bool[Array, ""]:
        return ~self.loss.flaws.has_jump

    def coordinates(self, point: Point) -> Float[Array, " axes"]:
        """Where the point lies in the space of the grids."""
        return point

    def on_levels(self, snapshots: Array, point: Point, theta: Scalar, count: int) -> Float[Array, " count"]:
        """The last `count` levels of the snapshots, at a point in the space of the grids."""
        first, weights = snapshot_weights(self.request, self.thetas, theta)
        stack = jax.tree.map(lambda leaf: leaf[-count:], (self.grids, snapshots))
        return jax.vmap(lambda grid, snapshots: interpolate(snapshots, first, weights, grid.cell_of(point)))(*stack)

    def _combined(self, potentials: Float[Array, " levels"]) -> Scalar:
        return combine(self.level_weights, list(potentials[-len(self.level_weights) :]))

    def _extrapolated(self, point: Point, theta: Scalar) -> Scalar:
        return self._combined(self.on_levels(self.snapshots, self.coordinates(point), theta, len(self.level_weights)))

    def _restored(self, extrapolated: Scalar) -> Scalar:
        potential = self.loss.baseline.restore(extrapolated)
        if self.game.running_cost is not None or self.game._adversary_stops:
            return potential
        # The true potential lies in the range of the loss. Interpolation and extrapolation can overshoot it.
        return straight_through(jnp.clip(potential, *self.loss.range), potential)

    def _unless_stopped(self, potential: Scalar, point: Point) -> Scalar:
        return stop_or_go_on(loss_at(self.game._loss, point), potential) if self.game._adversary_stops else potential

    def stops(self, point: Point, time: Scalar) -> Scalar:
        """As the finest grid has it at its nearest node. Between nodes, the potential is the loss only roughly."""
        if not self.game._adversary_stops:
            return jnp.zeros(())
        grid, coordinates = self.grids.level(-1), self.coordinates(point)
        node = grid.positions((grid.centre + dot(grid.axes, jnp.round(grid.cell_of(coordinates))))[None])[0]
        potential = self.loss.baseline.restore(self.on_levels(self.snapshots, node, 1 - time, 1)[0])
        loss, own = self.loss_of_coordinates(node), loss_at(self.game._loss, point)
        # Beside a jump the nearest node may be on the other side, and then the point's own loss decides.
        is_alike = abs(own - loss) <= 0.1 * (jnp.maximum(own, loss) - self.loss.range[0])
        return real(
            jnp.where(is_alike, potential <= loss + epsilon() ** 0.6 * abs(loss), own > potential) | (time >= 1)
        )

    def loss_of_coordinates(self, coordinates: Float[Array, " axes"]) -> Scalar:
        return loss_at(self.game._loss, coordinates)

    def _at_start(self) -> Float[Array, " levels"]:
        return self.snapshots[(slice(None), -1) + (self.grids.cells,) * self.game.dimension]

    def value(self) -> Scalar:
        return self._unless_stopped(self._restored(self._combined(self._at_start())), self.game._origin)

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        # Separate snapshots say nothing of the derivative in time, so it is NaN rather than 0.
        return self._unless_stopped(self._restored(self._extrapolated(point, theta)), point) + nan_gradient_unless(
            jnp.asarray(self.request.times == "all"), theta
        )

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
        nearby = self.coordinates(point)[None] + model.radius * jnp.concatenate([0 * steps[:1], steps, -steps])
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


class LineField(GridField):
    """`pieces` are the polynomials between the nodes, if it is for one time alone."""

    merged: Float[Array, "times nodes"]
    pieces: tuple[Float[Array, " cells"], ...] | None = None

    @classmethod
    def of(cls, field: GridField, levels: tuple[int, ...]) -> "LineField":
        count, cells = len(field.level_weights), np.arange(-field.grids.cells, field.grids.cells + 1)
        coarser = zip(field.snapshots[-count:-1], levels[-count:-1], strict=True)
        rows = [
            *(resampled(snapshots, cells * level / levels[-1]) for snapshots, level in coarser),
            field.snapshots[-1],
        ]
        return cls(**vars(field), merged=combine(field.level_weights, rows))

    def at_time(self, time: Scalar) -> "LineField":
        first, weights = snapshot_weights(self.request, self.thetas, jnp.where(time < 1, 1 - time, 1))
        row = combine(weights, list(jax.lax.dynamic_slice_in_dim(self.merged, first, len(weights))))
        return dataclasses.replace(self, pieces=pieces_of(row))

    @property
    def is_elementwise(self) -> bool:
        return self.pieces is not None

    def _before_or_at_deadline(self, time: Scalar, ask: Callable[[Callable[[Point], Scalar]], Array]) -> Array:
        """In one loop with the loss, the gathers are not vectorised."""
        return jax.lax.cond(
            time >= 1 - 2 * epsilon(),
            lambda: ask(lambda point: loss_at(self.game._loss, point)),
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

    def _extrapolated(self, point: Point, theta: Scalar) -> Scalar:
        cell = self.grids.level(-1).cell_of(point)
        if self.pieces is not None:
            return on_pieces(self.pieces, cell[0])
        return interpolate(self.merged, *snapshot_weights(self.request, self.thetas, theta), cell)
