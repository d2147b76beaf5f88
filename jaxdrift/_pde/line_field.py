"""Cheap queries on a line, where the levels are extrapolated once, at the nodes of the finest."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._calculus.interpolation import interpolate, on_pieces, pieces_of, resampled
from jaxdrift._calculus.linear import combine
from jaxdrift._pde.field import GridField
from jaxdrift._schemes.snapshots import snapshot_weights
from jaxdrift._validation.arrays import Point, Scalar, epsilon
from jaxdrift.losses._base import loss_at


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
