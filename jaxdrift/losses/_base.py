"""Losses as users write and combine them: the base class, a function with parameters, and a sum."""

import abc
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxdrift._numerics.arrays import Numbers, Point, Scalar, float_type, is_traced
from jaxdrift._numerics.checks import Check, as_float, enforce, finite
from jaxdrift._numerics.functions import ModuleSkeleton, Parametrised, PlainFunction, name_of, unwrapped
from jaxdrift._numerics.kinks import scaled_time
from jaxdrift._numerics.linear import combine, total
from jaxdrift._numerics.modules import (
    as_constructed,
    as_parameters,
    changed,
    convert_fields,
    field_checks,
    printed,
    unchecked,
)


class Loss(eqx.Module):
    """The base class of losses. Declare array fields, and write `__call__(s)` with `jax.numpy` for one point: a scalar
    in d = 1, and `(d,)` otherwise. Fields are converted to floating arrays, and gradients are taken in them. With
    `__call__(s, t)`, the payoff depends on when the game ends.

    Sums and multiples of losses and numbers are losses, and keep their jumps and their gradients.
    """

    # NumPy then leaves `number * loss` to the loss.
    __array_ufunc__: ClassVar[None] = None
    __repr__ = as_constructed

    def __check_init__(self) -> None:
        convert_fields(self)
        enforce(self._checks())

    @abc.abstractmethod
    def __call__(self, s: Float[Array, "*d"]) -> Scalar:
        """The loss at one point."""

    def breakpoints(self) -> Numbers:
        """In d = 1, the positions of the jumps and kinks. A jump has a gradient only if it is listed."""
        return ()

    def __add__(self, other: "Summand") -> "Loss":
        return _combined([self, other], [1, 1])

    def __radd__(self, other: "Summand") -> "Loss":
        return _combined([other, self], [1, 1])

    def __sub__(self, other: "Summand") -> "Loss":
        return _combined([self, other], [1, -1])

    def __rsub__(self, other: "Summand") -> "Loss":
        return _combined([other, self], [1, -1])

    def __mul__(self, factor: ArrayLike) -> "Loss":
        return _combined([self], [as_float(factor, "a loss's factor", ndim=(0,))])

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


LossLike = Loss | Callable[..., ArrayLike]
Summand = LossLike | ArrayLike


class Custom(Loss):
    """`fn(s, params)` for one point s, or `fn(s, t, params)`. `params` is any pytree of numbers, and is what gradients
    are taken in.

    In one dimension `breakpoints(params)` lists the jumps and kinks. Declaring them gives the gradient in their
    positions; a grid solver that meets an undeclared jump refuses the gradient in `params`. New code compiles
    again, and so does a change in anything else that it reads. A module of s alone is taken as `loss=module` would be.
    """

    fn: Parametrised = eqx.field(static=True)
    params: PyTree
    breakpoints: Callable[[PyTree], Numbers] | None = eqx.field(static=True)  # type: ignore[assignment]

    def __init__(self, fn: Parametrised, params: PyTree = None, breakpoints: Callable[[PyTree], Numbers] | None = None):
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

    def __call__(self, s: Float[ArrayLike, "*d"], *t: ArrayLike) -> Scalar:
        return evaluate(self._function, one_point(self, s), *t)

    def _function(self, s: Array, *t: ArrayLike) -> ArrayLike:
        return self.fn(s, *t, self.params)  # type: ignore[call-arg]

    def _declared(self) -> Numbers:
        return () if self.breakpoints is None else self.breakpoints(self.params)


def _takes_two(module: Any) -> bool:
    kinds = [parameter.kind.name for parameter in inspect.signature(module.__call__).parameters.values()]
    return "VAR_POSITIONAL" in kinds or sum(kind.startswith("POSITIONAL") for kind in kinds) > 1


class Sum(Loss):
    """`constant` plus the `terms` times their `weights`. Arithmetic on losses makes it."""

    terms: tuple[Loss, ...]
    weights: Float[Array, " terms"]
    constant: Scalar

    def __init__(self, terms: Sequence[Loss], weights: Numbers, constant: ArrayLike = 0.0):
        self.terms = tuple(terms)
        self.weights, self.constant = as_float(weights, "weights", ndim=(1,)), as_float(constant, "constant", ndim=(0,))
        if len(self.weights) != len(self.terms) or not all(isinstance(term, Loss) for term in self.terms):
            raise ValueError("a sum of losses needs a loss for each of its weights")
        _check_dimensions(self.terms)

    def __call__(self, s: Float[Array, "*d"], *t: ArrayLike) -> Scalar:
        point = one_point(self, s)
        values = [evaluate(term, point, *(t if takes_time(term) else ())) for term in self.terms]
        return self.constant + combine(self.weights, values)

    def breakpoints(self) -> Float[Array, " breaks"]:
        """In d = 1, the positions of the jumps and kinks."""
        return jnp.concatenate([declared_breakpoints(term) for term in self.terms])

    @property
    def _dimension(self) -> int | None:
        return next((term._dimension for term in self.terms if term._dimension), None)


class Retimed(Loss):
    """A `loss` of (s, t), in a game whose unit of time is `unit` of the loss's own."""

    loss: Loss
    unit: Scalar

    def __call__(self, s: Float[Array, "*d"], t: Scalar) -> Scalar:  # type: ignore[override]
        return self.loss(s, scaled_time(as_float(t, "t"), self.unit))  # type: ignore[call-arg]

    def breakpoints(self) -> Float[Array, " breaks"]:
        return declared_breakpoints(self.loss)


def retimed(loss: Loss, unit: ArrayLike) -> Loss:
    if type(loss) is Sum:
        return changed(loss, terms=tuple(retimed(term, unit) for term in loss.terms))
    return unchecked(Retimed, loss=loss, unit=as_float(unit, "unit")) if takes_time(loss) else loss


def takes_time(loss: object) -> bool:
    """Whether the function or the loss is one of (s, t)."""
    if type(loss) is Sum:
        return any(map(takes_time, loss.terms))
    function, others = loss, 1
    if isinstance(loss, Custom) and type(loss).__call__ is Custom.__call__:
        function = unwrapped(loss.fn)
        others += function is loss.fn
    try:
        parameters = inspect.signature(function.__call__ if isinstance(function, eqx.Module) else function).parameters  # type: ignore[arg-type, operator]
    except (TypeError, ValueError):
        return False
    needed = [
        each for each in parameters.values() if each.kind.name.startswith("POSITIONAL") and each.default is each.empty
    ]
    return len(needed) == others + 1


def _as_sum(term: Summand) -> Sum:
    if type(term) is Sum:
        return term
    if callable(term):
        return unchecked(Sum, terms=(as_loss(term),), weights=np.ones(1), constant=np.zeros(()))
    return unchecked(Sum, terms=(), weights=np.ones(0), constant=as_float(term, "a constant", ndim=(0,)))


def _combined(terms: Sequence[Summand], factors: Sequence[ArrayLike]) -> Sum:
    """The sum of the terms times their factors.

    The terms were checked when they were made, and known weights stay in NumPy. Otherwise each of the additions in a
    long sum would check and compile anew.
    """
    sums = [_as_sum(term) for term in terms]
    numbers = [(each.weights, each.constant, factor) for each, factor in zip(sums, factors, strict=True)]
    xp = jnp if is_traced(numbers) else np
    numbers = jax.tree.map(lambda leaf: xp.asarray(leaf, float_type()), numbers)
    weights = as_float(xp.concatenate([factor * weights for weights, _, factor in numbers]), "weights")
    constant = as_float(total(factor * constant for _, constant, factor in numbers), "constant")
    enforce(finite(weights=weights, constant=constant))
    _check_dimensions(sums)
    return unchecked(Sum, terms=sum((each.terms for each in sums), ()), weights=weights, constant=constant)


def _check_dimensions(terms: Sequence[Loss]) -> None:
    if len({term._dimension for term in terms} - {None}) > 1:
        raise ValueError(f"losses for different dimensions cannot be added: {tuple(terms)}")


def as_loss(loss: LossLike) -> Loss:
    """Convert the argument `loss`."""
    if isinstance(loss, type):
        raise ValueError(f"loss must be an instance, not a class: call {loss.__name__}(...)")
    if not callable(loss):
        raise ValueError(f"loss must be one of jaxdrift.losses, a function of s, or an Equinox module, not {loss!r}")
    if isinstance(loss, Loss):
        return loss
    if not isinstance(loss, eqx.Module):
        return Custom(PlainFunction(loss))
    params, skeleton = eqx.partition(loss, eqx.is_inexact_array)
    return Custom(ModuleSkeleton(skeleton), params)


def one_point(loss: Loss, s: Numbers) -> Point:
    point = jnp.atleast_1d(as_float(s, "s"))
    if point.ndim > 1 or loss._dimension not in (None, len(point)):
        raise ValueError(f"{type(loss).__name__} takes one point, not shape {point.shape}; use jax.vmap for many")
    return point


def evaluate(function: Callable[..., ArrayLike], point: Point, *time: ArrayLike) -> Scalar:
    """A user's function at a point, which it gets as a scalar on a line."""
    return jnp.asarray(function(point[0] if len(point) == 1 else point, *time), float_type())


def declared_breakpoints(loss: Loss) -> Float[Array, " breaks"]:
    # `Custom` has a field of this name, which hides its method.
    return jnp.asarray(getattr(loss, "_declared", loss.breakpoints)(), float_type()).ravel()
