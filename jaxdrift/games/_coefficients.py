"""A coefficient of the game that varies with position or time."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxdrift._numerics.arrays import Point, Scalar, Shape, float_type
from jaxdrift._numerics.checks import Check, GameError, as_float, finite
from jaxdrift._numerics.dependence import dependence
from jaxdrift._numerics.digests import digest_of
from jaxdrift._numerics.functions import ModuleSkeleton, PlainFunction, name_of
from jaxdrift._numerics.modules import as_parameters

Varying = Callable[[Array, Array], ArrayLike]


class Traits(NamedTuple):
    """What tracing shows of a function. `reads`, `jumps` and `kinks` hold "s", "t", and the places of leaves of its
    parameters. `code` is a digest of what it computes."""

    dimension: int
    shape: Shape
    reads: frozenset[str | int]
    jumps: frozenset[str | int]
    kinks: frozenset[str | int]
    code: str


class Coefficient(eqx.Module):
    """The user's function or module of `(s, t)`. A module's arrays are its `params`, and are reached by their own names
    too. If it was discretized to some `rounds`, t counts those, and it gives one round's share."""

    fn: Callable[..., ArrayLike] = eqx.field(static=True)
    params: PyTree
    rounds: int | None = eqx.field(static=True, default=None)
    traits: Traits = eqx.field(static=True, default=Traits(1, (), frozenset(), frozenset(), frozenset(), ""))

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

    def __call__(self, s: ArrayLike, t: ArrayLike) -> Float[Array, "*shape"]:
        return self._at(as_float(s, "s").reshape(-1), as_float(t, "t"))

    def _at(self, point: Point, time: Scalar) -> Float[Array, "*shape"]:
        share = 1 if self.rounds is None else self.rounds
        with jax.default_matmul_precision("highest"):
            result = self.fn(point[0] if len(point) == 1 else point, time / share, self.params)
        return jnp.asarray(result, float_type()).reshape(self.traits.shape) / share

    def _traced(self, name: str, dimension: int, shapes: Callable[[Shape], Shape | None], wanted: str) -> "Coefficient":
        """With its `traits` as they are now, and with the traced values that it closes over among its `params`.

        `shapes` takes the shape that it returns to the one that is meant, or to None if that is not what is `wanted`.
        """
        point, time = (np.ones(shape, float_type()) for shape in (() if dimension == 1 else (dimension,), ()))
        try:
            program = jax.make_jaxpr(lambda *given: jnp.asarray(self.fn(*given)))(point, time, self.params)
        except (TypeError, ValueError, IndexError) as error:
            cause = (str(error).splitlines() or [type(error).__name__])[0]
            raise GameError(
                f"{name} must be a function of (s, t), written with jax.numpy, where s has shape {point.shape}: {cause}"
            ) from error
        if (shape := shapes(returned := program.out_avals[0].shape)) is None:
            raise GameError(f"{name} must return {wanted} for one point in d={dimension}, not shape {returned}")
        own, held = self, len(program.consts)
        names: list[str | int | None] = [*[None] * held, "s", "t", *range(len(jax.tree.leaves(self.params)))]
        if moved := [place for place, each in enumerate(program.consts) if isinstance(each, jax.core.Tracer)]:
            constants = [None if place in moved else each for place, each in enumerate(program.consts)]
            closed_over, jaxpr = {place: program.consts[place] for place in moved}, program.jaxpr

            def fn(s: Array, t: Array, both: PyTree) -> Array:
                given = [both[1].get(place, each) for place, each in enumerate(constants)]
                return jax.core.eval_jaxpr(jaxpr, given, s, t, *jax.tree.leaves(both[0]))[0]

            for order, place in enumerate(moved):
                names[place] = len(names) - held - 2 + order
            own = dataclasses.replace(self, fn=fn, params=(self.params, closed_over))
        reads, jumps, kinks = (
            frozenset(name for name, flag in zip(names, flags, strict=True) if flag and name is not None)
            for flags in dependence(program.jaxpr)
        )
        return dataclasses.replace(own, traits=Traits(dimension, shape, reads, jumps, kinks, digest_of([program])))

    def _check_indexing(self, name: str) -> None:
        """JAX clamps an index that is out of range, so s[2] would quietly read s[1]. NumPy arrays do not."""
        try:
            with np.errstate(all="ignore"):
                jax.eval_shape(lambda: self.fn(np.ones(self.traits.dimension, float_type()), jnp.ones(()), self.params))
        except IndexError as error:
            raise GameError(f"{name} reads a coordinate that s lacks in d={self.traits.dimension}: {error}") from error
        except (TypeError, AttributeError):
            pass  # It uses more of a JAX array than NumPy has, which is its right.

    def _checks(self, name: str = "a coefficient") -> Iterator[Check]:
        for leaf in jax.tree.leaves(self.params):
            yield from finite(**{f"each array of {name}": leaf})


def as_coefficient(name: str, function: Varying, dimension: int) -> Coefficient:
    """Convert the function that was given for this argument of a game."""
    coefficient = traced(name, function, dimension)
    if dimension > 1:
        coefficient._check_indexing(name)
    return coefficient


def traced(name: str, function: Varying, d: int) -> Coefficient:
    def vector(shape: Shape) -> Shape | None:
        return (d,) if shape == (d,) or (d == 1 and shape == ()) else None

    def matrices(shape: Shape) -> Shape | None:
        if d == 1 and shape == ():
            return (1, 1)
        return shape if len(shape) in (2, 3) and shape[-2:] == (d, d) and shape[0] else None

    shapes, wanted = {
        "drift": (vector, f"a vector of shape ({d},)"),
        "diffusion": (matrices, f"a matrix of shape ({d}, {d}), or several of shape (k, {d}, {d}),"),
    }.get(name, (lambda shape: () if shape == () else None, "a scalar"))
    return Coefficient.of(function)._traced(name, d, shapes, wanted)


def sampled(coefficient: Coefficient | Array, points: Float[Array, "*batch d"], time: Scalar) -> Float[Array, "..."]:
    """The values at many points, after their axes. A coefficient that does not vary is repeated."""
    if not isinstance(coefficient, Coefficient):
        return jnp.broadcast_to(coefficient, points.shape[:-1] + coefficient.shape)
    values = jax.vmap(coefficient._at, (0, None))(points.reshape(-1, points.shape[-1]), time)
    return values.reshape(points.shape[:-1] + coefficient.traits.shape)


def per_round(coefficient: Coefficient, rounds: int | None) -> Coefficient:
    return dataclasses.replace(coefficient, rounds=rounds)
