"""A user's own function of one point."""

import contextlib
import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jaxdrift._numerics.arrays import Scalar, Shape, float_type
from jaxdrift._numerics.digests import array_bytes

Function = Callable[[Array, PyTree], ArrayLike]


@dataclasses.dataclass(frozen=True)
class PlainFunction:
    """A function with no parameters. Two wrappers of one function are equal, so that they share a compilation."""

    function: Callable[..., ArrayLike]

    def __call__(self, *arguments: PyTree) -> ArrayLike:
        return self.function(*arguments[:-1])


class ModuleSkeleton:
    """All of an Equinox module but its floating arrays. Equal skeletons share a compilation."""

    def __init__(self, skeleton: PyTree):
        self.skeleton = skeleton
        leaves, structure = jax.tree.flatten(skeleton)
        contents = ((leaf.shape, leaf.dtype, array_bytes(leaf)) if eqx.is_array(leaf) else leaf for leaf in leaves)
        self._identity = (structure, *contents)

    def __call__(self, *arguments: PyTree) -> ArrayLike:
        """The last argument is the arrays."""
        return eqx.combine(arguments[-1], self.skeleton)(*arguments[:-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModuleSkeleton) and self._identity == other._identity

    def __getstate__(self) -> dict[str, PyTree]:
        return {"skeleton": self.skeleton}

    def __setstate__(self, state: dict[str, PyTree]) -> None:
        """An unpickled structure is equal to no other, so the identity is made afresh."""
        vars(self).update(vars(ModuleSkeleton(state["skeleton"])))

    def __hash__(self) -> int:
        return hash(self._identity)


def name_of(fn: Callable) -> str:
    """The name of the user's function or module."""
    inner = fn.function if isinstance(fn, PlainFunction) else fn.skeleton if isinstance(fn, ModuleSkeleton) else fn
    return getattr(inner, "__name__", type(inner).__name__)


def evaluate(function: Callable[[Array], ArrayLike], point: Array) -> Scalar:
    """The function at the point, in the working precision. A GPU's products would otherwise keep only three digits."""
    with jax.default_matmul_precision("highest"):
        return jnp.asarray(function(point), float_type())


def hoisted(function: Function, shape: Shape, params: PyTree) -> tuple[Function, PyTree]:
    """The same `function(x, params)` for an x of this shape, with the traced values that it closes over moved into
    new parameters.

    A static function that holds a tracer would leak it into JAX's caches, and a gradient that cannot be trusted can be
    refused only in values that the solver sees.
    """
    pure, values = jax.closure_convert(lambda x, params: function(x, params), np.zeros(shape, float_type()), params)
    if not values:
        return function, params
    return lambda x, params: pure(x, params[0], *params[1]), (params, values)


def check_function(name: str, function: Callable[..., ArrayLike], shape: Shape) -> None:
    """Refuse the argument `name` unless it takes a point of this shape to a scalar."""
    point = f"an array of shape {shape}" if shape else "a scalar"
    try:
        returned = jax.eval_shape(lambda: jnp.asarray(function(jnp.zeros(shape)), float_type())).shape
        # JAX clamps an index that is out of range, so s[2] would quietly read s[1]. NumPy arrays do not. The function
        # may use more of a JAX array than NumPy has, which is its right.
        with np.errstate(all="ignore"), contextlib.suppress(TypeError, AttributeError):
            if shape:
                jax.eval_shape(lambda: function(np.ones(shape, float_type())))
    except (TypeError, ValueError, IndexError) as error:
        cause = (str(error).splitlines() or [type(error).__name__])[0]
        raise ValueError(f"{name} must be written with jax.numpy and take one point, here {point}: {cause}") from error
    if returned != ():
        raise ValueError(f"{name} must return a scalar for one point, here {point}, but returned shape {returned}")
