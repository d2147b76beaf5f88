"""The coefficients of a game as users state them, where they are not plain numbers."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxdrift._numerics.arrays import (
    EitherArray,
    Numbers,
    Point,
    Scalar,
    Shape,
    float_type,
    namespace,
    peek,
    plain,
    show,
)
from jaxdrift._numerics.checks import Check, GameError, Status, as_float, enforce, finite, require
from jaxdrift._numerics.functions import ModuleSkeleton, PlainFunction, name_of, returned_shape
from jaxdrift._numerics.kinks import scaled_time
from jaxdrift._numerics.modules import as_constructed, as_parameters, changed, field_checks, restore_fields
from jaxdrift.games._terms import Constant, FunctionTerm, Scheduled, Term

Varying = Callable[[Array, Array], ArrayLike]
MOST_SWITCHES = 100_000


class Schedule(eqx.Module):
    """A `delta` that is `values[i]` from `times[i − 1]` to `times[i]`, so there is one more value than times.

    Times are τ in a `Game`, and rounds in a `DiscreteGame`. A round in which δ changes gets its mean.
    """

    times: Float[Array, " switches"]
    values: Float[Array, " periods"]

    __repr__ = as_constructed

    def __init__(self, times: Numbers, values: Numbers):
        self.times = as_float(times, "times", ndim=(0, 1), shape=lambda shape: shape or (1,))
        self.values = as_float(values, "values", ndim=(1,))
        if len(self.values) != len(self.times) + 1:
            raise GameError(f"values needs one more entry than the {len(self.times)} times, not {len(self.values)}")
        if len(self.times) > MOST_SWITCHES:
            raise GameError(f"a Schedule has at most {MOST_SWITCHES:,} times", Status.TOO_LARGE)
        enforce(self._checks())

    def _checks(self) -> Iterator[Check]:
        yield from finite(times=self.times, delta=self.values)
        yield require("delta", self.values, lambda x: x >= 0, "at least 0")
        yield require("times", self.times, lambda x: x >= 0, "at least 0")
        times = peek(self.times)
        yield Check((times[1:] >= times[:-1]).all(), lambda: f"times must ascend, but is {show(self.times)}")


class Coefficient(eqx.Module):
    """The user's function or module of `(s, t)`, which returns this `shape` for a point in this `dimension`.

    A module's arrays are its `params`, and are reached by their own names too. If it was discretized to some `rounds`,
    t counts those, and it gives one round's share.
    """

    fn: Callable[..., ArrayLike] = eqx.field(static=True)
    params: PyTree
    rounds: int | None = eqx.field(static=True, default=None)
    # Private, so that they do not hide a module's arrays of the same names.
    _dimension: int = eqx.field(static=True, default=1)
    _shape: Shape = eqx.field(static=True, default=())

    @classmethod
    def of(cls, function: Varying) -> "Coefficient":
        if isinstance(function, Coefficient):
            return function
        if not isinstance(function, eqx.Module):
            return cls(PlainFunction(function), None)
        # A float would otherwise be a part of the structure, with no gradient.
        params, skeleton = eqx.partition(function, lambda leaf: isinstance(leaf, float) or eqx.is_inexact_array(leaf))
        return cls(ModuleSkeleton(skeleton), as_parameters(params, "params"))

    def __repr__(self) -> str:
        return name_of(self.fn) + ("" if self.rounds is None else f"[{self.rounds} rounds]")

    def __getattr__(self, name: str) -> PyTree:
        if name.startswith("_") or name not in getattr(vars(self).get("params"), "__dict__", ()):
            raise AttributeError(name)
        return getattr(self.params, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 705a32b kept the dimension and the shape first among its `traits`."""
        restore_fields(self, dict(zip(("_dimension", "_shape"), state.get("traits", ()), strict=False)) | state)

    def __call__(self, s: ArrayLike, t: ArrayLike) -> Float[Array, "*shape"]:
        return self._at(as_float(s, "s").reshape(-1), as_float(t, "t"))

    def _at(self, point: Point, time: Scalar) -> Float[Array, "*shape"]:
        share = 1 if self.rounds is None else self.rounds
        result = self.fn(point[0] if len(point) == 1 else point, time / share, self.params)
        return jnp.asarray(result, float_type()).reshape(self._shape) / share

    def _checks(self) -> Iterator[Check]:
        return field_checks(self)


@jax.tree_util.register_static
class Adversary(str):
    """The word "adversary", as a part of a game's structure and not as one of its leaves."""


Delta = Scalar | Schedule | Coefficient
Stopping = Scalar | Adversary | None
StoppingLike = ArrayLike | Literal["adversary"] | None


def as_stopping(stopping: StoppingLike) -> Stopping:
    if isinstance(stopping, str) and stopping == "adversary":
        return Adversary(stopping)
    if isinstance(stopping, str) or callable(stopping):
        raise GameError(f"stopping must be a number or 'adversary', not {stopping!r}")
    return None if stopping is None else as_float(stopping, "stopping", ndim=(0,))


def as_scalar_term(name: str, given: Any, dimension: int) -> Any:
    """Convert the argument "delta" or "running_cost" of a game."""
    if callable(given):
        return as_coefficient(name, given, dimension)
    is_ready = isinstance(given, Schedule) if name == "delta" else given is None
    return given if is_ready else as_float(given, name, ndim=(0,))


def as_coefficient(name: str, function: Varying, d: int) -> Coefficient:
    """Convert the function that was given for this argument of a game in d dimensions."""
    own = Coefficient.of(function)
    returned = returned_shape(name, lambda s, t: own.fn(s, t, own.params), () if d == 1 else (d,), ())
    shape = returned
    if name == "drift":
        shape = (1,) if d == 1 and returned == () else returned
        fits, wanted = shape == (d,), f"a vector of shape ({d},)"
    elif name == "diffusion":
        shape = (1, 1) if d == 1 and returned == () else returned
        fits = len(shape) in (2, 3) and shape[-2:] == (d, d) and shape[0] > 0
        wanted = f"a matrix of shape ({d}, {d}), or several of shape (k, {d}, {d}),"
    else:
        fits, wanted = shape == (), "a scalar"
    if not fits:
        raise GameError(f"{name} must return {wanted} for one point in d={d}, not shape {returned}")
    return dataclasses.replace(own, _dimension=d, _shape=shape)


def as_term(given: Array | Schedule | Coefficient) -> Term:
    """Lower a coefficient. A function is traced here, and so reads what it closes over afresh."""
    if isinstance(given, Coefficient):
        return FunctionTerm.of(Coefficient._at, given, dimension=given._dimension)
    return as_scheduled(given)


def as_scheduled(given: Array | Schedule) -> Constant | Scheduled:
    """Lower a coefficient that is no function."""
    return Scheduled(given.times, given.values) if isinstance(given, Schedule) else Constant(given)


def batch_shape(delta: Delta) -> tuple[int, ...]:
    """The leading axes that `vmap` has given δ, as far as it shows them."""
    if isinstance(delta, Schedule):
        return np.shape(delta.values)[:-1]
    return () if callable(delta) else np.shape(delta)


def without_drift(delta: Delta) -> Delta:
    """A δ with the same structure that any steps can meet. A function is not checked until it is solved."""
    if isinstance(delta, Schedule):
        return changed(delta, values=np.zeros_like(delta.values))
    return delta if callable(delta) else jax.tree.map(np.zeros_like, delta)


def per_round(given: Delta, rounds: Any) -> Delta:
    """The same in all, spread over this many rounds."""
    if isinstance(given, Coefficient):
        return dataclasses.replace(given, rounds=rounds)
    if isinstance(given, Schedule):
        return changed(given, times=given.times * rounds, values=given.values / rounds)
    return given / rounds


def over_horizon(given: Any, horizon: EitherArray) -> Any:
    """A rate, in a time that runs from 0 to 1 while the user's runs to the horizon."""
    if isinstance(given, Coefficient):
        return changed(given, fn=_OverHorizon(given.fn), params=(given.params, as_float(horizon, "horizon")))
    if isinstance(given, Schedule):
        times = over_horizon(given.times, 1 / horizon).clip(max=1)
        return changed(given, times=times, values=over_horizon(given.values, horizon))
    return given if given is None or isinstance(given, str) else as_float(plain(given) * horizon, "horizon")


@dataclasses.dataclass(frozen=True)
class _OverHorizon:
    fn: Callable[..., ArrayLike]

    def __call__(self, s: Array, t: Scalar, params: tuple[PyTree, Scalar]) -> Array:
        own, horizon = params
        return horizon * jnp.asarray(self.fn(s, scaled_time(t, horizon), own), float_type())


def chance_in_a_round(rate: Any, rounds: int) -> Any:
    """The chance that a game which stops at this rate does so in a time of 1/rounds."""
    return -namespace(rate).expm1(-rate / rounds)
