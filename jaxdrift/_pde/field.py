"""Queries on a continuous game that was solved on grids."""

from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdrift._calculus.interpolation import interpolate
from jaxdrift._calculus.linear import combine, dot
from jaxdrift._games.stopping import stop_or_go_on
from jaxdrift._pde.averaging import Flaws
from jaxdrift._pde.error_estimate import ErrorModel
from jaxdrift._pde.grid import Grid
from jaxdrift._pde.terms import TermChecks
from jaxdrift._schemes.baseline import Baseline, Range, is_finite
from jaxdrift._schemes.continuous_field import ContinuousField
from jaxdrift._schemes.reach import finite_loss, grows_slowly_enough
from jaxdrift._schemes.rounding import Rounding
from jaxdrift._schemes.snapshots import snapshot_weights
from jaxdrift._validation.arrays import Matrix, Point, Scalar, epsilon, real
from jaxdrift._validation.checks import Check
from jaxdrift._validation.failures import nan_gradient_unless, straight_through
from jaxdrift._validation.status import Status
from jaxdrift.losses._base import loss_at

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
