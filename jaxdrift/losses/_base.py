"""What every loss tells the solvers about itself."""

import abc
import enum
from collections.abc import Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxdrift._display.printing import Printable, arguments
from jaxdrift._validation.arrays import Matrix, Point, Scalar, as_float, epsilon
from jaxdrift._validation.checks import Check, enforce, finite


class Shape(enum.Enum):
    """What a loss's type shows about it in one dimension, whatever its parameters."""

    MONOTONE = enum.auto()
    RISES_WITH_DISTANCE = enum.auto()
    UNKNOWN = enum.auto()


class Loss(Printable):
    """The final loss L(s). Inside the package a point is always a vector, in one dimension too."""

    _shape: ClassVar[Shape] = Shape.UNKNOWN
    _is_staircase: ClassVar[bool] = False
    _may_hide_breaks: ClassVar[bool] = False

    def __check_init__(self) -> None:
        enforce(self._checks())

    def __call__(self, s: Float[ArrayLike, "*d"]) -> Scalar:
        """The loss at one point: a scalar for d = 1, and `(d,)` otherwise."""
        point = jnp.atleast_1d(as_float(s, "s"))
        if point.ndim > 1 or self._dimension not in (None, len(point)):
            raise ValueError(f"{type(self).__name__} takes one point, not shape {point.shape}; use jax.vmap for many")
        return loss_at(self, point)

    @abc.abstractmethod
    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        """The loss, where a point within `slack` of a jump is on it."""

    @property
    def _dimension(self) -> int | None:
        """The one dimension that the loss is defined in, or None for any."""
        return 1

    def _checks(self) -> Iterator[Check]:
        for name, value in arguments(self).items():
            yield from value._checks() if isinstance(value, Loss) else finite(**{name: value})

    def _breakpoints(self) -> Float[Array, " breaks"]:
        """The jumps and kinks in one dimension."""
        return jnp.zeros(0)

    def _flat_radius(self, dimension: int) -> Scalar | None:
        """A distance from the origin beyond which the loss is locally constant, if its type shows one."""
        return None

    @property
    def _is_flat_far_away(self) -> bool:
        return type(self)._flat_radius is not Loss._flat_radius

    def _rising(self) -> Scalar | float:
        """For a monotone loss: positive if it rises with s, and negative if it falls."""
        return -1.0

    def _blurred(self, point: Point, spread: Matrix) -> Scalar:
        """The mean of the loss at point + spread @ ξ for a standard normal ξ, to second order in `spread`.

        A smooth loss can be its own mean. In one dimension, quadrature serves all but the piecewise constant losses.
        """
        return self._at(point, 0.0)

    def _blurred_sample(self, points: Float[Array, "count d"], spread: Matrix) -> Float[Array, " count"]:
        return jax.vmap(self._blurred, (0, None))(points, spread)

    def _sample(self, points: Float[Array, "*batch d"], slack: Float[Array, "*batch"] | float = 0.0) -> Array:
        """The loss at many points."""
        flat = points.reshape(-1, points.shape[-1])
        slacks = jnp.broadcast_to(jax.lax.stop_gradient(slack), points.shape[:-1]).ravel()
        return jax.vmap(self._at)(flat, slacks).reshape(points.shape[:-1])


@jax.jit
def loss_at(loss: Loss, point: Point) -> Scalar:
    """The loss at a point that is known to rounding."""
    return loss._at(point, 2 * epsilon() * jax.lax.stop_gradient(abs(point).max()))


def indicator(condition: Array) -> Array:
    return jnp.asarray(condition, float)
