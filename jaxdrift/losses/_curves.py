"""Continuous losses given by a formula."""

from collections.abc import Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm as normal
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._numerics.arrays import Matrix, Numbers, Point, Scalar
from jaxdrift._numerics.checks import Check, as_float, require
from jaxdrift._numerics.kinks import magnitude, root
from jaxdrift._numerics.linear import dot
from jaxdrift._numerics.modules import changed
from jaxdrift.losses._payoff import Facts, StructuredLoss


class Exponential(StructuredLoss):
    """exp(rate·s). `rate` is a vector for d ≥ 2; AdaBoost's loss has a negative rate."""

    rate: Float[Array, "*d"]
    _facts: ClassVar[Facts] = Facts(is_monotone=True, is_exponential=True)

    def __init__(self, rate: Numbers):
        self.rate = as_float(rate, "rate", ndim=(0, 1))

    @property
    def _dimension(self) -> int:
        return self.rate.size

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return jnp.exp((self.rate * point).sum())

    def _rising(self) -> Scalar:
        return self.rate.sum()

    def _parameters(self) -> tuple[Array, ...]:
        return (self.rate.ravel(),)


class Square(StructuredLoss):
    """The squared 2-norm of s, in any dimension."""

    _facts: ClassVar[Facts] = Facts(rises_with_distance=True)

    _dimension: ClassVar[None] = None

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return (point * point).sum()


class ClippedSquare(StructuredLoss):
    """The smaller of the squared 2-norm of s and `cap`, in any dimension."""

    cap: Scalar
    _facts: ClassVar[Facts] = Facts(rises_with_distance=True, is_flat_far_away=True, has_straight_tails=True)

    def __init__(self, cap: ArrayLike = 1.0):
        self.cap = as_float(cap, "cap", ndim=(0,))

    _dimension: ClassVar[None] = None

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        yield require("cap", self.cap, lambda x: x >= 0, "at least 0")

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return jnp.minimum((point * point).sum(), self.cap)

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return root(self.cap) * np.array([-1.0, 1.0])

    def _blurred_at(self, point: Point, spread: Matrix) -> Scalar:
        # Near the rim the square is close to linear, so its blur is the mean of a ramp.
        # The second term under the root only keeps the width positive at the origin.
        width = 2 * root((dot(point, spread) ** 2).sum() + (spread * spread).sum() ** 2)
        headroom = self.cap - (point * point).sum()
        deviations = headroom / width
        return self.cap - headroom * normal.cdf(deviations) - width * normal.pdf(deviations)


class Absolute(StructuredLoss):
    """|s|."""

    _facts: ClassVar[Facts] = Facts(rises_with_distance=True, has_straight_tails=True)

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return magnitude(point[0])

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return jnp.zeros(1)


class Hinge(StructuredLoss):
    """max(margin − s, 0)."""

    margin: Scalar
    _facts: ClassVar[Facts] = Facts(is_monotone=True, is_ramp=True, has_straight_tails=True)

    def __init__(self, margin: ArrayLike = 1.0):
        self.margin = as_float(margin, "margin", ndim=(0,))

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return jnp.maximum(self.margin - point[0], 0)

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return self.margin[None]

    def _parameters(self) -> tuple[Array, ...]:
        return self.margin[None], jnp.zeros(1), jnp.ones(())

    def _seen_from(self, origin: Point) -> StructuredLoss:
        return changed(self, margin=self.margin - origin[0])


class Logistic(StructuredLoss):
    """log(1 + exp(−rate·s))."""

    rate: Scalar
    _facts: ClassVar[Facts] = Facts(is_monotone=True, has_straight_tails=True)

    def __init__(self, rate: ArrayLike = 1.0):
        self.rate = as_float(rate, "rate", ndim=(0,))

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return jax.nn.softplus(-self.rate * point[0])

    def _rising(self) -> Scalar:
        return -self.rate

    def _tail_radius(self, dimension: int) -> Scalar:
        """Beyond it, the loss is within 10⁻⁹ of its asymptotes."""
        return jnp.where(self.rate == 0, 0, 21 / abs(self.rate))

    def _breakpoints(self) -> Float[Array, " breaks"]:
        # At a high rate the bend is as sharp as a kink, so quadrature needs panels of its size.
        bend = np.array([-27.0, -9, -3, 0, 3, 9, 27])
        return bend / jax.lax.stop_gradient(jnp.maximum(abs(self.rate), 1))


class Pinball(StructuredLoss):
    """max(quantile·s, (quantile − 1)·s), the loss of quantile regression."""

    quantile: Scalar
    _facts: ClassVar[Facts] = Facts(has_straight_tails=True)

    def __init__(self, quantile: ArrayLike):
        self.quantile = as_float(quantile, "quantile", ndim=(0,))

    def _checks(self) -> Iterator[Check]:
        yield require("quantile", self.quantile, lambda x: (x >= 0) & (x <= 1), "between 0 and 1")

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        return jnp.maximum(self.quantile * point[0], (self.quantile - 1) * point[0])

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return jnp.zeros(1)
