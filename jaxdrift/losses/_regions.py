"""Losses that are 0 in a region of space and 1 outside it."""

import math
from collections.abc import Iterator
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._numerics.arrays import Matrix, Numbers, Point, Scalar, epsilon, float_type, peek, show
from jaxdrift._numerics.checks import Check, as_float, as_rows, require
from jaxdrift._numerics.gaussian import normal_cdf
from jaxdrift._numerics.kinks import root
from jaxdrift._numerics.linear import dot
from jaxdrift._numerics.modules import changed, unchecked
from jaxdrift._numerics.tables import short_sum
from jaxdrift.losses._jumps import Interval
from jaxdrift.losses._payoff import Facts, StructuredLoss, indicator


def _widths(normals: Float[Array, "*count d"], spread: Matrix) -> Float[Array, "*count"]:
    """The standard deviation of normal·s under the blur."""
    return jnp.sqrt(short_sum(dot(normals, spread) ** 2))


def across_sphere(point: Point, spread: Matrix) -> tuple[Scalar, Scalar]:
    """The point's distance from the origin, and the standard deviation of that under the blur."""
    distance = root(short_sum(point * point))
    outward = jnp.where(distance > 0, point / jnp.where(distance > 0, distance, 1), len(point) ** -0.5)
    return distance, _widths(outward, spread)


def _outside_slab(distance: Array, half_width: Scalar, width: Array) -> Array:
    return short_sum(normal_cdf(jnp.stack([distance - half_width, -distance - half_width], -1) / width[..., None]))


def _outside_any(chances: Float[Array, " count"]) -> Scalar:
    """Treats the sides as independent, which is wrong only within a few cells of a corner: an error of order h²."""
    if len(chances) > 8:
        return -jnp.expm1(jnp.log1p(-jnp.minimum(chances, 1 - 2 * epsilon())).sum())
    outside = chances[0]
    for chance in chances[1:]:
        outside = outside + chance * (1 - outside)
    return outside


class Ball(StructuredLoss):
    """1 where the 2-norm of s exceeds the `radius`, in any dimension."""

    radius: Scalar
    _facts: ClassVar[Facts] = Facts(rises_with_distance=True, is_flat_far_away=True, has_straight_tails=True)

    def __init__(self, radius: ArrayLike):
        self.radius = as_float(radius, "radius", ndim=(0,))

    _dimension: ClassVar[None] = None

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        yield require("radius", self.radius, lambda x: x >= 0, "at least 0")

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return indicator(root(short_sum(point * point)) > self.radius + slack)

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return self.radius * np.array([-1.0, 1.0])

    def _sides(self, point: Point) -> list[Float[Array, " sides"]]:
        return [root(short_sum(point * point))[None] - self.radius]

    def _blurred_at(self, point: Point, spread: Matrix) -> Scalar:
        distance, width = across_sphere(point, spread)
        return _outside_slab(distance, self.radius, width)

    def _along_ray(self) -> StructuredLoss:
        return unchecked(Interval, half_width=self.radius, tie=np.zeros((), float_type()))


class Box(StructuredLoss):
    """1 where any coordinate of s exceeds the `half_width` in size, in any dimension."""

    half_width: Scalar
    _facts: ClassVar[Facts] = Facts(rises_with_distance=True, is_flat_far_away=True, has_straight_tails=True)

    def __init__(self, half_width: ArrayLike):
        self.half_width = as_float(half_width, "half_width", ndim=(0,))

    _dimension: ClassVar[None] = None

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        yield require("half_width", self.half_width, lambda x: x >= 0, "at least 0")

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return indicator(abs(point).max() > self.half_width + slack)

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return self.half_width * np.array([-1.0, 1.0])

    def _tail_radius(self, dimension: int) -> Scalar:
        return self.half_width * math.sqrt(dimension)

    def _sides(self, point: Point) -> list[Float[Array, " sides"]]:
        return [jnp.concatenate([point, -point]) - self.half_width]

    def _blurred_at(self, point: Point, spread: Matrix) -> Scalar:
        return _outside_any(_outside_slab(point, self.half_width, jnp.linalg.norm(spread, axis=1)))


class HalfSpace(StructuredLoss):
    """1 where normal·s < offset."""

    normal: Float[Array, "*d"]
    offset: Scalar
    _facts: ClassVar[Facts] = Facts(is_monotone=True, is_half_space=True)

    def __init__(self, normal: Numbers, offset: ArrayLike = 0.0):
        self.normal = as_float(normal, "normal", ndim=(0, 1))
        self.offset = as_float(offset, "offset", ndim=(0,))

    @property
    def _dimension(self) -> int:
        return self.normal.size

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        yield Check((peek(self.normal) != 0).any(), lambda: "normal must not be zero")

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return indicator((self.normal * point).sum() < self.offset - slack * abs(self.normal).sum())

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return self.offset / self.normal.reshape(1)

    def _rising(self) -> Scalar:
        return -self.normal.sum()

    def _seen_from(self, origin: Point) -> StructuredLoss:
        return changed(self, offset=self.offset - (self.normal.ravel() * origin).sum())

    def _parameters(self) -> tuple[Array, ...]:
        return self.normal.ravel(), self.offset

    def _blurred_at(self, point: Point, spread: Matrix) -> Scalar:
        return normal_cdf((self.offset - (self.normal * point).sum()) / _widths(self.normal.ravel(), spread))


class Plurality(StructuredLoss):
    """1 unless the first of the `directions`, a row for each class, has the strictly largest inner product with s."""

    directions: Float[Array, "classes d"]

    def __init__(self, directions: Numbers):
        self.directions = as_rows(directions, "directions")
        if len(self.directions) < 2:
            raise ValueError("directions needs a row for each of at least 2 classes")

    @property
    def _dimension(self) -> int:
        return self.directions.shape[1]

    @property
    def _normals(self) -> Float[Array, "rivals d"]:
        return self.directions[:1] - self.directions[1:]

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        rows = peek(self.directions)
        yield Check(
            (rows[1:] != rows[:1]).any(1).all(),
            lambda: f"the first of the directions must differ from the others, but they are {show(self.directions)}",
        )

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return indicator(((self._normals * point[None]).sum(1) <= slack * abs(self._normals).sum(1)).any())

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return jnp.zeros(1)

    def _sides(self, point: Point) -> list[Float[Array, " sides"]]:
        return [-dot(self._normals, point)]

    def _blurred_at(self, point: Point, spread: Matrix) -> Scalar:
        return _outside_any(normal_cdf(-dot(self._normals, point) / _widths(self._normals, spread)))
