"""Failing one member of a batch without touching the derivatives of the others.

`where(ok, value, nan)` gives a failed game a gradient of zero, which looks right. `value * nan` spoils the gradient of
every shared parameter, even when the game is masked out. So the inputs are cut off with `stop_gradient_unless`, and
`nan_gradient_unless` puts a NaN wherever a non-zero tangent or cotangent reaches a failed game.
"""

from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float, PyTree

from jaxdrift._numerics.arrays import Flag, Scalar, Tree, float_type


def stop_gradient_unless(ok: Flag, tree: Tree) -> Tree:
    """The same pytree, through which no derivative passes unless `ok`."""

    def guarded(leaf: Array) -> Array:
        return jnp.where(ok, leaf, jax.lax.stop_gradient(leaf)) if _is_real(leaf) else leaf

    return jax.tree.map(guarded, tree)


def _is_real(leaf: Array) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(leaf).dtype, np.floating)


def _reals(tree: PyTree[Array]) -> list[Array]:
    """The leaves that can have a derivative, in the working precision."""
    return [jnp.asarray(leaf, float) for leaf in jax.tree.leaves(tree) if _is_real(leaf)]


@jax.custom_jvp
def nan_gradient_unless(ok: Flag, tree: PyTree[Array]) -> Scalar:
    """Zero. Its derivative in the pytree is zero if `ok`, and otherwise NaN."""
    # Under vmap, a custom derivative may be batched only where the function is, so the zero mentions every input.
    return jnp.where(ok | True, jnp.zeros((), float_type()), sum(jnp.sum(leaf) for leaf in _reals(tree)))


@nan_gradient_unless.defjvp
def _nan_gradient_tangent(
    primals: tuple[Flag, PyTree[Array]], tangents: tuple[Flag, PyTree[Array]]
) -> tuple[Scalar, Scalar]:
    return nan_gradient_unless(*primals), nan_unless(primals[0], tangents[1])


def without_derivative(tree: PyTree[Array]) -> Scalar:
    """Zero, with a derivative of NaN. It is added to a result whose derivative in the pytree would be a false 0."""
    return nan_gradient_unless(jnp.zeros((), bool), tree)


@jax.custom_jvp
def without_second_derivative(tree: PyTree[Array]) -> Scalar:
    """Zero, as is its derivative. Its second derivatives in the pytree are NaN."""
    return nan_gradient_unless(jnp.ones((), bool), tree)


@without_second_derivative.defjvp
def _first_order_tangent(primals: tuple[PyTree[Array]], tangents: tuple[PyTree[Array]]) -> tuple[Scalar, Scalar]:
    moved = sum((jnp.sum(leaf) for leaf in _reals(tangents)), jnp.zeros(()))
    return without_second_derivative(*primals), without_derivative(primals) * moved


def nan_unless(ok: Flag, tangents: PyTree[Array]) -> Scalar:
    """Zero, as a linear function of the tangents. Unless `ok`, it and its transpose take all but zero to NaN."""
    moved = jnp.concatenate([jnp.zeros(1), *(jnp.ravel(leaf) for leaf in _reals(tangents))])
    # A linear solve is the one public way to give both a map and its transpose, and so to serve both modes.
    spoiled = jax.lax.custom_linear_solve(
        lambda x: x, jnp.where(ok, 0, moved), lambda _, b: jnp.where(ok | (b == 0), b, jnp.nan), symmetric=True
    )
    return spoiled.sum()


def unless_failed(ok: Flag, value: Float[Array, "*shape"], nan_gradient: Scalar) -> Float[Array, "*shape"]:
    """`value` if `ok` and otherwise NaN, with the derivatives of `nan_gradient`, from `nan_gradient_unless`."""
    return jnp.where(ok, value, jnp.nan) + nan_gradient


def straight_through(value: Float[Array, "*shape"], original: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`value` with the derivatives of `original`, for corrections at the level of rounding or of the grid's error."""
    return jax.lax.stop_gradient(value) + (original - jax.lax.stop_gradient(original))


def non_negative(mass: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A chance of exactly 0 can come out a rounding error below it."""
    return straight_through(jnp.maximum(mass, 0), mass)


def refuse_reverse_mode(tree: Tree, error: Exception) -> Tree:
    """The same pytree. Forward mode passes through it, and reverse mode raises the error."""
    return jax.tree.map(lambda leaf: _forward_only.bind(leaf, error=error) if _is_real(leaf) else leaf, tree)


def _refuse(*_: Array, error: Exception) -> NoReturn:
    raise error


_forward_only = Primitive("jaxdrift_forward_only")
_forward_only.def_impl(lambda x, error: x)
_forward_only.def_abstract_eval(lambda x, error: x)
mlir.register_lowering(_forward_only, lambda context, x, error: [x])
batching.defvectorized(_forward_only)
ad.deflinear2(_forward_only, _refuse)
