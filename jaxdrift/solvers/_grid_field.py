"""Queries on a continuous game that was solved on grids."""

from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._grids.baseline import Baseline
from jaxdrift._grids.grid import Grid
from jaxdrift._grids.interpolation import interpolate, lagrange_shares
from jaxdrift._grids.reach import finite_loss
from jaxdrift._numerics.arrays import Point, Scalar
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.failures import instead, taint
from jaxdrift._numerics.linear import combine
from jaxdrift.solvers._continuous_field import ContinuousField


class Level(NamedTuple):
    """The potential on one grid, less its baseline, at each kept time; with ghost cells."""

    grid: Grid
    snapshots: Float[Array, "times *outer"]


class GridField(ContinuousField):
    """A blend, by `shares`, of the potential on one or more grids. `thetas` are the snapshots' times to go."""

    levels: tuple[Level, ...]
    baseline: Baseline
    loss_range: Float[Array, " 2"]
    loss_is_finite: Bool[Array, ""]
    converged: Bool[Array, ""]
    has_jump: Bool[Array, ""]
    shares: tuple[float, ...] = eqx.field(static=True)
    thetas: tuple[float, ...] = eqx.field(static=True)

    def checks(self) -> Iterator[Check]:
        yield finite_loss(self.loss_is_finite)
        yield Check(
            self.converged,
            lambda: "the implicit equations did not converge; raise the solver's time_steps or its iterations",
            Status.NOT_CONVERGED,
        )

    def differentiable_in_loss(self) -> Bool[Array, ""]:
        return ~self.has_jump

    def on_level(self, level: Level, point: Point, theta: Scalar) -> Scalar:
        if self.request.times == "all":
            first, shares = lagrange_shares(jnp.sqrt(theta) * (len(self.thetas) - 1), len(self.thetas))
        else:
            first, shares = jnp.argmin(abs(np.array(self.thetas) - theta)), jnp.ones(1)
        return interpolate(level.snapshots, first, shares, level.grid.cell_of(point))

    def _finish(self, potentials: list[Scalar]) -> Scalar:
        potential = self.baseline.restore(combine(self.shares, potentials))
        # The true potential lies in the range of the loss. Interpolation and extrapolation can overshoot it.
        return instead(jnp.clip(potential, *self.loss_range), potential)

    def value(self) -> Scalar:
        centres = [level.snapshots[(-1,) + (level.grid.cells + 1,) * self.game.dimension] for level in self.levels]
        return self._finish(centres)

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        potential = self._finish([self.on_level(level, point, theta) for level in self.levels])
        # Separate snapshots say nothing of the derivative in time, so it is NaN rather than 0.
        return potential + taint(jnp.asarray(self.request.times == "all"), theta)
