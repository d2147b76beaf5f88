"""The user's own function or Equinox module as a loss."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._display.printing import printed
from jaxdrift._validation.arrays import Point, Scalar, as_float, epsilon, float_type
from jaxdrift._validation.checks import Check, finite
from jaxdrift._validation.failures import instead
from jaxdrift.losses._base import Loss


class Custom(Loss):
    """`fn(s, params)` for one point s. `params` is any pytree of numbers, and is what gradients are taken in.

    In one dimension `breakpoints(params)` lists the jumps and kinks. Declaring them gives the gradient in their
    positions; a grid solver that meets an undeclared jump refuses the gradient in `params`. Both functions are static,
    so they must be pure, and a new function compiles again.
    """

    fn: Callable[[Any, Any], Any] = eqx.field(static=True)
    params: Any
    breakpoints: Callable[[Any], Any] | None = eqx.field(static=True)
    _may_hide_breaks: ClassVar[bool] = True

    def __init__(
        self, fn: Callable[[Any, Any], Any], params: Any = None, breakpoints: Callable[[Any], Any] | None = None
    ):
        if not callable(fn):
            raise ValueError(f"fn must be a function of (s, params), not {fn!r}")
        if not (breakpoints is None or callable(breakpoints)):
            raise ValueError(f"breakpoints must be a function of params, such as `lambda params: {breakpoints!r}`")
        self.fn = fn
        self.params = jax.tree.map(lambda leaf: as_float(leaf, "params"), params)
        self.breakpoints = breakpoints

    def __repr__(self) -> str:
        count = sum(np.size(leaf) for leaf in jax.tree.leaves(self.params))
        return printed(f"Custom[{name_of(self.fn)}]", {"parameters": count or None})

    @property
    def _dimension(self) -> None:
        return None

    def _checks(self) -> Iterator[Check]:
        for leaf in jax.tree.leaves(self.params):
            yield from finite(params=leaf)

    def _raw(self, point: Point) -> Array:
        return jnp.asarray(self.fn(point[0] if len(point) == 1 else point, self.params), float_type())

    def _at(self, point: Point, slack: Scalar | float) -> Scalar:
        if isinstance(slack, float):
            return self._raw(point)
        # The function compares with thresholds such as 0.3 or 1/3, and 3 * 0.1 > 0.3. Dividing whole numbers gives the
        # very float that the user wrote. The barrier keeps the compiler from multiplying by a reciprocal.
        denominator = jax.lax.optimization_barrier(jnp.asarray(7207200000.0 if epsilon() < 1e-10 else 9000.0))
        fraction = jnp.round(point * denominator) / denominator
        snapped = jnp.where(abs(fraction - point) <= slack, fraction, point)
        if len(point) == 1 and len(declared := self._breakpoints()):
            nearest = declared[jnp.argmin(abs(declared - point))]
            snapped = jnp.where(abs(nearest - point) <= slack, nearest, snapped)
        return self._raw(instead(snapped, point))

    def _sample(self, points: Float[Array, "*batch d"], slack: Float[Array, "*batch"] | float = 0.0) -> Array:
        if isinstance(slack, float):
            return jax.vmap(self._raw)(points.reshape(-1, points.shape[-1])).reshape(points.shape[:-1])
        return super()._sample(points, slack)

    def _breakpoints(self) -> Float[Array, " breaks"]:
        declared = () if self.breakpoints is None else self.breakpoints(self.params)
        return jnp.asarray(declared, float_type()).ravel()

    def _without_closure(self, dimension: int) -> "Custom":
        """The same loss with the traced values that its functions close over moved into `params`.

        A gradient that cannot be trusted can be refused only in values that the solver sees.
        """
        point = np.zeros(() if dimension == 1 else dimension, float_type())
        fn, fn_values = jax.closure_convert(lambda s, params: self.fn(s, params), point, self.params)
        declare, declare_values = jax.closure_convert(lambda loss: loss._breakpoints(), self)
        if not fn_values and not declare_values:
            return self
        structure = jax.tree.structure(self)
        return Custom(
            lambda s, params: fn(s, params[0], *params[1]),
            (self.params, fn_values, declare_values),
            lambda params: declare(jax.tree.unflatten(structure, jax.tree.leaves(params[0])), *params[2]),
        )


@dataclasses.dataclass(frozen=True)
class PlainFunction:
    """A function of s alone. Two wrappers of one function are equal, so that they share a compilation."""

    function: Callable[[Any], Any]

    def __call__(self, s: Any, params: None) -> Any:
        return self.function(s)


class ModuleSkeleton:
    """All of an Equinox module but its floating arrays. Equal skeletons share a compilation."""

    def __init__(self, skeleton: Any):
        self.skeleton = skeleton
        leaves, structure = jax.tree.flatten(skeleton)
        contents = (np.asarray(leaf).tobytes() if eqx.is_array(leaf) else leaf for leaf in leaves)
        self._identity = (structure, *contents)

    def __call__(self, s: Any, params: Any) -> Any:
        return eqx.combine(params, self.skeleton)(s)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModuleSkeleton) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)


def name_of(fn: Callable[..., Any]) -> str:
    """The name of the user's function or module."""
    inner = fn.function if isinstance(fn, PlainFunction) else fn.skeleton if isinstance(fn, ModuleSkeleton) else fn
    return getattr(inner, "__name__", type(inner).__name__)


def as_loss(loss: Any, dimension: int | None = None) -> Loss:
    """Convert the argument `loss`, and check that it fits the dimension."""
    if isinstance(loss, type):
        raise ValueError(f"loss must be an instance, not a class: call {loss.__name__}(...)")
    if not callable(loss):
        raise ValueError(f"loss must be one of jaxdrift.losses, a function of s, or an Equinox module, not {loss!r}")
    if isinstance(loss, eqx.Module) and not isinstance(loss, Loss):
        params, skeleton = eqx.partition(loss, eqx.is_inexact_array)
        loss = Custom(ModuleSkeleton(skeleton), params)
    elif not isinstance(loss, Loss):
        loss = Custom(PlainFunction(loss))
    if dimension is not None:
        _check_dimension(loss, dimension)
    return loss


def _check_dimension(loss: Loss, dimension: int) -> None:
    if loss._dimension not in (None, dimension):
        raise ValueError(
            f"loss {loss!r} is for d={loss._dimension}, but the game has d={dimension}; steps or diffusion set d"
        )
    if not isinstance(loss, Custom):
        return
    if loss.breakpoints is not None and dimension > 1:
        raise ValueError(f"the loss's breakpoints are for d=1, but the game has d={dimension}")
    point = "a scalar" if dimension == 1 else f"an array of shape ({dimension},)"
    try:
        shape = jax.eval_shape(lambda: loss._raw(jnp.zeros(dimension))).shape
        if dimension > 1:
            # JAX clamps an index that is out of range, so s[2] would quietly read s[1]. NumPy arrays do not.
            _call_for_index_errors(loss, dimension)
    except (TypeError, ValueError, IndexError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"loss must be written with jax.numpy and take one point, here {point}: {cause}") from error
    if shape != ():
        raise ValueError(f"loss must return a scalar for one point, here {point}, but returned shape {shape}")


def _call_for_index_errors(loss: Custom, dimension: int) -> None:
    try:
        with np.errstate(all="ignore"):
            jax.eval_shape(lambda: loss.fn(np.ones(dimension, float_type()), loss.params))
    except (TypeError, AttributeError):
        pass  # The function uses more of a JAX array than NumPy has, which is its right.
