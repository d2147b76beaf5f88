"""The interface of a loss, and the structure that a built-in loss declares beyond it.

Solvers see a loss only as `structured(loss)`. That is the loss itself if its function is the declared one, and
otherwise a wrapper that promises nothing, so no shortcut outlives a subclass that changes the function.
"""

import abc
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxdrift._numerics.arrays import Matrix, Numbers, Point, Scalar, epsilon, float_type
from jaxdrift._numerics.checks import Check, as_float, enforce
from jaxdrift._numerics.dependence import Dependence, dependence
from jaxdrift._numerics.digests import jit_by_code
from jaxdrift._numerics.failures import straight_through
from jaxdrift._numerics.functions import evaluate
from jaxdrift._numerics.modules import Printable, convert_fields, field_checks, unchecked

Drifts = Float[Array, " 2"] | None


class Loss(Printable):
    """The base class of losses. Declare array fields, and write `__call__(s)` with `jax.numpy` for one point: a scalar
    in d = 1, and `(d,)` otherwise. Fields are converted to floating arrays, and gradients are taken in them.

    Sums and multiples of losses and numbers are losses, and keep their jumps and their gradients.
    """

    # NumPy then leaves `number * loss` to the loss.
    __array_ufunc__: ClassVar[None] = None
    # The sum of some terms times their factors. A sum is itself a loss, so _sums.py sets this.
    _combined: ClassVar[Callable[[Sequence["Term"], Sequence[ArrayLike]], "Loss"]]

    def __check_init__(self) -> None:
        convert_fields(self)
        enforce(self._checks())

    @abc.abstractmethod
    def __call__(self, s: Float[Array, "*d"]) -> Scalar:
        """The loss at one point."""

    def breakpoints(self) -> Numbers:
        """In d = 1, the positions of the jumps and kinks. A jump has a gradient only if it is listed."""
        return ()

    def __add__(self, other: "Term") -> "Loss":
        return Loss._combined([self, other], [1, 1])

    def __radd__(self, other: "Term") -> "Loss":
        return Loss._combined([other, self], [1, 1])

    def __sub__(self, other: "Term") -> "Loss":
        return Loss._combined([self, other], [1, -1])

    def __rsub__(self, other: "Term") -> "Loss":
        return Loss._combined([other, self], [1, -1])

    def __mul__(self, factor: ArrayLike) -> "Loss":
        return Loss._combined([self], [as_float(factor, "a loss's factor", ndim=(0,))])

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "Loss":
        return self * (1 / as_float(divisor, "a loss's divisor", ndim=(0,)))

    def __neg__(self) -> "Loss":
        return self * -1

    @property
    def _dimension(self) -> int | None:
        """The one dimension that the loss is defined in, or None for any."""
        return None

    def _checks(self) -> Iterator[Check]:
        return field_checks(self)

    def _with(self, **fields: PyTree) -> Self:
        return unchecked(type(self), **vars(self) | fields)

    def _without_closure(self, dimension: int) -> "Loss":
        """The same loss, with the traced values that its functions close over moved into its fields."""
        return self


LossLike = Loss | Callable[[Array], ArrayLike]
Term = LossLike | ArrayLike


class Shape(enum.Flag):
    """What a loss's type shows about it, whatever its parameters. The first three hold in one dimension.

    The last three come with `_shape_parameters`: the half-width; the rate; and the inward normal and the offset.
    """

    UNKNOWN = 0
    MONOTONE = enum.auto()
    RISES_WITH_DISTANCE = enum.auto()
    INTERVAL = enum.auto()
    EXPONENTIAL = enum.auto()
    HALF_SPACE = enum.auto()


class StructuredLoss(Loss):
    """A loss that declares its structure, so that solvers can take shortcuts. Here a point is always a vector.

    Attributes:
        _is_staircase: Whether it is constant between its jumps, so that `_blurred` serves in one dimension too.
        _is_polyline: Whether it is straight between its breakpoints, and beyond them.
        _may_hide_breaks: Whether it may have jumps or kinks that nothing here accounts for.
        _may_be_thin: Whether its blur knows only the nearest edge, and so overstates a part thinner than a cell.
    """

    _shape: ClassVar[Shape] = Shape.UNKNOWN
    _is_staircase: ClassVar[bool] = False
    _is_polyline: ClassVar[bool] = False
    _may_hide_breaks: ClassVar[bool] = False
    _may_be_thin: ClassVar[bool] = False

    def __call__(self, s: Float[ArrayLike, "*d"]) -> Scalar:
        return loss_at(self, one_point(self, s))

    def breakpoints(self) -> Float[Array, " breaks"]:
        """In d = 1, the positions of the jumps and kinks."""
        return self._breakpoints()

    @abc.abstractmethod
    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        """The loss, where a point within `slack` of a jump is on it."""

    @property
    def _dimension(self) -> int | None:
        return 1

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return jnp.zeros(0)

    def _flat_radius(self, dimension: int) -> Scalar | None:
        """A distance from the origin beyond which the loss is locally constant, if its type shows one."""
        return None

    @property
    def _is_flat_far_away(self) -> bool:
        return type(self)._flat_radius is not StructuredLoss._flat_radius

    def _tail_radius(self, dimension: int) -> Scalar:
        """If it `_has_straight_tails`, a distance from the origin beyond which it is flat, or on a line straight."""
        flat = self._flat_radius(dimension)
        return abs(self._breakpoints()).max() if flat is None else flat

    @property
    def _has_straight_tails(self) -> bool:
        return self._is_flat_far_away or self._is_polyline

    def _rising(self) -> Scalar | float:
        """For a monotone loss: positive if it rises with s, and negative if it falls."""
        return -1.0

    def _shape_parameters(self) -> tuple[Array, ...]:
        return ()

    def _seen_from(self, origin: Point) -> "StructuredLoss | None":
        """The loss as a function of s − origin, if its fields can say that. It has no rounding of the origin's size."""
        return None

    @property
    def _along_ray(self) -> "StructuredLoss | None":
        """If the loss depends on ‖s‖₂ alone, the same function in one dimension."""
        return None

    def _parts(self) -> list["StructuredLoss"]:
        """Losses that add up to this one, and are each averaged in their own way."""
        return [self]

    def _sides(self, point: Point) -> list[Float[Array, " sides"]]:
        """For each region that the loss knows of, a level for each side. A point is outside if any is positive."""
        return []

    def _blurred(self, point: Point, spread: Matrix) -> Scalar:
        """The mean of the loss at point + spread @ ξ for a standard normal ξ, to second order in `spread`.

        A smooth loss can be its own mean. In one dimension, quadrature serves all but the piecewise constant losses.
        """
        return self._at(point, 0.0)

    def _blurred_sample(
        self, points: Float[Array, "count d"], spread: Matrix, drifts: Drifts = None
    ) -> Float[Array, " count"]:
        """`drifts` are how far a sheep on a line moves meanwhile, to the right and to the left, whichever is downhill.
        A loss that knows its jumps moves them by that. Leaving it out is an error of second order too."""
        return jax.vmap(self._blurred, (0, None))(points, spread)

    def _dependence(self, dimension: int) -> Dependence:
        """On each of its arrays, and last on the point."""
        program = jax.make_jaxpr(lambda loss, point: loss._at(point, 0.0))(self, jnp.ones(dimension))
        return Dependence(*(flags[len(program.consts) :] for flags in dependence(program.jaxpr)))

    def _sample(self, points: Float[Array, "*batch d"], slack: Float[Array, "*batch"] | float = 0.0) -> Array:
        """The loss at many points."""
        flat = points.reshape(-1, points.shape[-1])
        if isinstance(slack, float):
            return jax.vmap(lambda point: self._at(point, slack))(flat).reshape(points.shape[:-1])
        return jax.vmap(self._at)(flat, jax.lax.stop_gradient(slack).ravel()).reshape(points.shape[:-1])


class OpaqueLoss(StructuredLoss):
    """Any loss, known only by its interface."""

    loss: Loss
    _may_hide_breaks: ClassVar[bool] = True

    @property
    def _dimension(self) -> int | None:
        return self.loss._dimension

    def _breakpoints(self) -> Float[Array, " breaks"]:
        # `Custom` has a field of this name, which hides its method.
        declared = getattr(self.loss, "_declared", self.loss.breakpoints)()
        return jnp.asarray(declared, float_type()).ravel()

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        if not isinstance(slack, float):
            point = straight_through(self._snapped(point, slack), point)
        return evaluate(self.loss, point[0] if len(point) == 1 else point)

    def _snapped(self, point: Point, slack: Scalar) -> Point:
        if len(point) > 1 or not len(declared := self._breakpoints()):
            return snapped(point, slack)
        nearest = declared[jnp.argmin(abs(declared - point))]
        return jnp.where(abs(nearest - point) <= slack, nearest, snapped(point, slack))


def snapped(points: Float[Array, "*shape"], slack: Float[Array, "*#shape"]) -> Float[Array, "*shape"]:
    """The simple fractions within `slack` of these numbers, where there are any."""
    # A function compares with thresholds such as 0.3 or 1/3, and 3 * 0.1 > 0.3. Dividing whole numbers gives the very
    # float that the user wrote: the denominator is 10⁴·lcm(1, …, 16), or in float32 10³·9. The barrier keeps the
    # compiler from multiplying by a reciprocal.
    denominator = jax.lax.optimization_barrier(jnp.asarray(7207200000.0 if epsilon() < 1e-10 else 9000.0))
    fractions = jnp.round(points * denominator) / denominator
    return jnp.where(abs(fractions - points) <= slack, fractions, points)


def structured(loss: Loss) -> StructuredLoss:
    kind = type(loss)
    if isinstance(loss, StructuredLoss) and (kind.__call__, kind.breakpoints) == _STRUCTURED_INTERFACE:
        return loss
    return unchecked(OpaqueLoss, loss=loss)


_STRUCTURED_INTERFACE = StructuredLoss.__call__, StructuredLoss.breakpoints


def one_point(loss: Loss, s: Numbers) -> Point:
    point = jnp.atleast_1d(as_float(s, "s"))
    if point.ndim > 1 or loss._dimension not in (None, len(point)):
        raise ValueError(f"{type(loss).__name__} takes one point, not shape {point.shape}; use jax.vmap for many")
    return point


@jit_by_code
def loss_at(loss: StructuredLoss, point: Point) -> Scalar:
    """The loss at a point that is known to rounding."""
    return loss._at(point, 2 * epsilon() * jax.lax.stop_gradient(abs(point).max()))


def indicator(condition: Array) -> Array:
    return jnp.asarray(condition, float)
