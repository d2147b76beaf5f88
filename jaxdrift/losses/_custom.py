"""The user's own function or Equinox module as a loss."""

import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxdrift._numerics.arrays import Numbers, Scalar, float_type
from jaxdrift._numerics.checks import GameError
from jaxdrift._numerics.functions import Function, ModuleSkeleton, PlainFunction, check_function, hoisted, name_of
from jaxdrift._numerics.modules import as_parameters, printed
from jaxdrift.losses._base import Loss, LossLike, StructuredLoss, one_point, structured


class Custom(Loss):
    """`fn(s, params)` for one point s. `params` is any pytree of numbers, and is what gradients are taken in.

    In one dimension `breakpoints(params)` lists the jumps and kinks. Declaring them gives the gradient in their
    positions; a grid solver that meets an undeclared jump refuses the gradient in `params`. A new function compiles
    again, and so does a change in anything else that it reads. A module of s alone is taken as `loss=module` would be.
    """

    fn: Function = eqx.field(static=True)
    params: PyTree
    breakpoints: Callable[[PyTree], Numbers] | None = eqx.field(static=True)  # type: ignore[assignment]

    def __init__(self, fn: Function, params: PyTree = None, breakpoints: Callable[[PyTree], Numbers] | None = None):
        if not callable(fn):
            raise ValueError(f"fn must be a function of (s, params), not {fn!r}")
        if not (breakpoints is None or callable(breakpoints)):
            raise ValueError(f"breakpoints must be a function of params, such as `lambda params: {breakpoints!r}`")
        if isinstance(fn, eqx.Module) and params is None and not _takes_two(fn):
            params, skeleton = eqx.partition(fn, eqx.is_inexact_array)
            fn = ModuleSkeleton(skeleton)
        self.fn = fn
        self.params = as_parameters(params, "params")
        self.breakpoints = breakpoints

    def __repr__(self) -> str:
        count = sum(np.size(leaf) for leaf in jax.tree.leaves(self.params))
        return printed(f"Custom[{name_of(self.fn)}]", {"parameters": count or None})

    def __call__(self, s: Float[ArrayLike, "*d"]) -> Scalar:
        point = one_point(self, s)
        return jnp.asarray(self._function(point[0] if len(point) == 1 else point), float_type())

    def _function(self, s: Array) -> ArrayLike:
        return self.fn(s, self.params)

    def _declared(self) -> Numbers:
        return () if self.breakpoints is None else self.breakpoints(self.params)

    def _without_closure(self, dimension: int) -> Loss:
        fn, params = hoisted(self.fn, () if dimension == 1 else (dimension,), self.params)
        if self.breakpoints is None:
            return self if fn is self.fn else self._with(fn=fn, params=params)

        def listed(_: Array, params: PyTree) -> Array:
            return jnp.asarray(self.breakpoints(params), float_type())  # type: ignore[misc]

        declare, its_params = hoisted(listed, (), self.params)
        if fn is self.fn and declare is listed:
            return self
        return self._with(
            fn=lambda s, both: fn(s, both[0]),
            params=(params, its_params),
            breakpoints=lambda both: declare(jnp.zeros(()), both[1]),
        )


def _takes_two(module: Any) -> bool:
    kinds = [parameter.kind.name for parameter in inspect.signature(module.__call__).parameters.values()]
    return "VAR_POSITIONAL" in kinds or sum(kind.startswith("POSITIONAL") for kind in kinds) > 1


def as_loss(loss: LossLike, dimension: int | None = None) -> Loss:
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
        raise GameError(
            f"loss {loss!r} is for d={loss._dimension}, but the game has d={dimension}; steps or diffusion set d"
        )
    own = structured(loss)
    for term in getattr(own, "terms", ()):
        _check_dimension(term, dimension)
    if own is not loss and not isinstance(loss, StructuredLoss) and dimension > 1 and len(own._breakpoints()):
        raise GameError(f"the loss's breakpoints are for d=1, but the game has d={dimension}")
    if own is not loss or hasattr(loss, "_function"):
        check_function("loss", getattr(loss, "_function", loss), () if dimension == 1 else (dimension,))
