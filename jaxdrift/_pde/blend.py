"""Extrapolation in powers of any measure of the spacing, with an error estimate from rival extrapolations."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._calculus.linear import dot
from jaxdrift._pde.field import GridField
from jaxdrift._validation.arrays import Point, Scalar, epsilon


def to_zero(measures: Float[Any, " levels"], count: int, skip: int = 0) -> Float[Array, " levels"]:
    """The shares that take the polynomial through `count` levels to a measure of 0. They are the finest but `skip`."""
    places = jnp.arange(len(measures))[::-1] - skip
    used = (places >= 0) & (places < count)
    others = used[None] & (places[None] != places[:, None])
    ratios = measures[None] / jnp.where(others, measures[None] - measures[:, None], 1)
    return jnp.where(used, jnp.where(others, ratios, 1).prod(1), 0)


class BlendedField(GridField):
    """Each row of `gaps` takes the levels to the answer less a rival's, times the factor that makes that an estimate.
    They are compared at the point, and `radius` of the finest cells from it.
    `floor` is the error that they cannot show."""

    gaps: Float[Array, "rivals levels"]
    radius: Scalar
    floor: Scalar
    time_steps: int = eqx.field(static=True)

    def error(self, point: Point, time: Scalar) -> Scalar:
        values = self.around(point, jnp.maximum(1 - time, epsilon()), self.radius)
        # A level that serves only the estimate may overflow where the answer does not.
        gaps = jnp.nan_to_num(abs(dot(self.gaps, values)).max(1).sum(), nan=jnp.inf)
        rounding = epsilon() * self.time_steps**0.5 * abs(jnp.stack(self.shares)).sum() * abs(values[-1]).max()
        error = (
            (gaps + rounding) * self.baseline.scale + self.floor + epsilon() * abs(self.baseline.restore(values[-1, 0]))
        )
        return jnp.where(time >= 1, 0, error if self.rounding is None else error + self.rounding.error)
