"""Queries on a continuous game that was solved on grids."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._calculus.linear import combine
from jaxdrift._pde.grid import Grid
from jaxdrift._pde.interpolation import interpolate, lagrange_weights
from jaxdrift._schemes.baseline import Baseline, Range, is_finite
from jaxdrift._schemes.continuous_field import ContinuousField
from jaxdrift._schemes.reach import finite_loss
from jaxdrift._schemes.rounding import Rounding
from jaxdrift._validation.arrays import Point, Scalar
from jaxdrift._validation.checks import Check
from jaxdrift._validation.failures import nan_gradient_unless, straight_through
from jaxdrift._validation.status import Status


class GridField(ContinuousField):
    """A blend, by `shares`, of the potential on the last few of a stack of grids.

    `snapshots` hold it, less its baseline, for each of the times to go in `thetas`.
    """

    grids: Grid
    snapshots: Float[Array, "levels times *grid"]
    baseline: Baseline
    loss_range: Range
    rounding: Rounding | None
    converged: Bool[Array, ""]
    has_jump: Bool[Array, ""]
    shares: tuple[Any, ...]
    thetas: tuple[float, ...] = eqx.field(static=True)

    def checks(self) -> Iterator[Check]:
        yield finite_loss(is_finite(self.loss_range))
        if self.rounding is not None:
            yield self.rounding.check()
        yield Check(
            self.converged,
            lambda: "the implicit equations did not converge; raise the solver's time_steps or its iterations",
            Status.NOT_CONVERGED,
        )

    def differentiable_in_loss(self) -> Bool[Array, ""]:
        return ~self.has_jump

    def coordinates(self, point: Point) -> Float[Array, " axes"]:
        """Where the point lies in the space of the grids."""
        return point

    def around(self, point: Point, theta: Scalar, cells: Scalar | float) -> Float[Array, "levels nearby"]:
        """The potentials at the point, and this many of the finest cells from it each way. Two answers can agree by
        chance at one point, but seldom at its neighbours too."""
        axes = self.grids.axes[-1].T
        nearby = self.coordinates(point)[None] + jnp.concatenate([0 * axes[:1], cells * axes, -cells * axes])
        return jax.vmap(self.on_levels, (0, None), 1)(nearby, theta)

    def on_levels(self, point: Point, theta: Scalar, levels: slice = slice(None)) -> Float[Array, " levels"]:
        if self.request.times == "all":
            first, shares = lagrange_weights(jnp.sqrt(theta) * (len(self.thetas) - 1), len(self.thetas))
        else:
            first, shares = (np.array(self.thetas[1:]) + self.thetas[:-1] < 2 * theta).sum(), jnp.ones(1)
        stack = jax.tree.map(lambda leaf: leaf[levels], (self.grids, self.snapshots))
        return jax.vmap(lambda grid, snapshots: interpolate(snapshots, first, shares, grid.cell_of(point)))(*stack)

    def _blend(self, potentials: Float[Array, " levels"]) -> Scalar:
        potential = self.baseline.restore(combine(self.shares, list(potentials[-len(self.shares) :])))
        # The true potential lies in the range of the loss. Interpolation and extrapolation can overshoot it.
        return straight_through(jnp.clip(potential, *self.loss_range), potential)

    def value(self) -> Scalar:
        return self._blend(self.snapshots[(slice(None), -1) + (self.grids.cells,) * self.game.dimension])

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        potential = self._blend(self.on_levels(self.coordinates(point), theta, slice(-len(self.shares), None)))
        # Separate snapshots say nothing of the derivative in time, so it is NaN rather than 0.
        return potential + nan_gradient_unless(jnp.asarray(self.request.times == "all"), theta)
