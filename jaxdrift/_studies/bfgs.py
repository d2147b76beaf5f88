"""BFGS with a weak Wolfe line search, as an optax optimiser that asks for one evaluation at a time.

Worst cases and constraints give an objective kinks. This pair copes with them, where a strong Wolfe search or a
limited memory stalls. The BFGS of optimistix stalls too: on the worst case over δ in tests/design/test_design.py it
stops at 2.08, where this reaches the linear program's 1.0712.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PyTree

from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.linear import dot

Vector = Float[Array, " n"]

_SUFFICIENT_DECREASE = 1e-4
_SUFFICIENT_CURVATURE = 0.9


class Search(NamedTuple):
    """The accepted `point`, and a trial `step` along `direction` from it, between `low` and `high`."""

    point: Vector
    value: Scalar
    gradient: Vector
    inverse_hessian: Float[Array, "n n"]
    direction: Vector
    step: Scalar
    low: Scalar
    high: Scalar


def _begin(point: Vector, value: Scalar, gradient: Vector, inverse_hessian: Array) -> Search:
    step, low, high = jnp.array([1, 0, jnp.inf], point.dtype)
    direction = -dot(inverse_hessian, gradient)
    return Search(point, value, gradient, inverse_hessian, direction, step, low, high)


def _first(_: Search, point: Vector, value: Scalar, gradient: Vector) -> Search:
    length = jnp.linalg.norm(gradient)
    scale = 0.1 * jnp.maximum(jnp.linalg.norm(point), 1) / jnp.where(length > 0, length, 1)
    return _begin(point, value, gradient, scale * jnp.eye(len(point)))


def _learn(search: Search, inverse: Array, move: Vector, change: Vector) -> Array:
    """The BFGS update for a gradient that changed this much over this move, unless it would be unsound."""
    curvature, expected = dot(move, change), dot(inverse, change)
    correction = jnp.outer(move / curvature, (1 + dot(change, expected) / curvature) / 2 * move - expected)
    inverse += correction + correction.T
    gradient = search.gradient + change
    sound = (curvature > 0) & (dot(gradient, dot(inverse, gradient)) > 0) & jnp.isfinite(inverse).all()
    return jnp.where(sound, inverse, search.inverse_hessian)


def _accept(search: Search, point: Vector, value: Scalar, gradient: Vector) -> Search:
    move, change = point - search.point, gradient - search.gradient
    # BFGS soon shrinks steps that are too long, but is slow to grow those that are too short.
    growth = jnp.maximum(1, dot(move, change) / dot(change, dot(search.inverse_hessian, change)))
    return _begin(point, value, gradient, _learn(search, growth * search.inverse_hessian, move, change))


def _cross_kink(search: Search, point: Vector, value: Scalar, gradient: Vector) -> Search:
    """On a kink, as a symmetric start often is, the gradient can point uphill. The trial shows the other side."""
    inverse = _learn(search, search.inverse_hessian, point - search.point, gradient - search.gradient)
    return _begin(search.point, search.value, search.gradient, inverse)


def bfgs() -> optax.GradientTransformationExtraArgs:
    """Each update leads to the next trial point. A trial that is not finite only shortens the step."""

    def init(params: PyTree) -> Search:
        point = ravel_pytree(params)[0]
        return _begin(point, jnp.array(jnp.inf, point.dtype), jnp.zeros_like(point), jnp.eye(len(point)))

    def update(
        gradients: PyTree, search: Search, params: PyTree, *, value: Scalar, **_: PyTree
    ) -> tuple[PyTree, Search]:
        (point, unravel), gradient = ravel_pytree(params), ravel_pytree(gradients)[0]
        slope = dot(search.gradient, search.direction)
        is_finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
        too_long = ~(is_finite & (value <= search.value + _SUFFICIENT_DECREASE * search.step * slope))
        too_short = dot(gradient, search.direction) < _SUFFICIENT_CURVATURE * slope

        def try_again(search: Search, *_: Array) -> Search:
            low, high = jnp.where(too_long, search.low, search.step), jnp.where(too_long, search.step, search.high)
            return search._replace(low=low, high=high, step=jnp.where(high < jnp.inf, (low + high) / 2, 4 * low))

        overshoots = is_finite & (dot(gradient, search.direction) > 0)
        stuck = too_long & overshoots & (search.low == 0) & (search.step <= 1 / 16)
        outcome = jnp.argmax(jnp.stack([search.value == jnp.inf, stuck, too_long | too_short, True]))
        search = jax.lax.switch(outcome, [_first, _cross_kink, try_again, _accept], search, point, value, gradient)
        return unravel(search.point + search.step * search.direction - point), search

    return optax.GradientTransformationExtraArgs(init, update)
