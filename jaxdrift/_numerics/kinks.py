"""Functions with kinks, written so that their derivatives are finite and keep symmetry."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Values = Float[Array, "*shape"]


@jax.custom_jvp
def magnitude(x: Values) -> Values:
    """|x| with derivative 0 at 0. `jnp.abs` has derivative 1 there, which breaks the symmetry of an even loss."""
    return jnp.abs(x)


@magnitude.defjvp
def _magnitude_tangent(primals: tuple[Values], tangents: tuple[Values]) -> tuple[Values, Values]:
    return magnitude(primals[0]), jnp.sign(primals[0]) * tangents[0]


def negligible(x: Values) -> float:
    """A floor under divisors, high enough that second derivatives do not overflow."""
    return float(jnp.finfo(x.dtype).tiny) ** (1 / 3)


@jax.custom_jvp
def root(x: Values) -> Values:
    """√x with derivative 0 at 0, where flat parts of a potential put it."""
    return jnp.sqrt(x)


@root.defjvp
def _root_tangent(primals: tuple[Values], tangents: tuple[Values]) -> tuple[Values, Values]:
    result = root(primals[0])
    positive = result > negligible(result)
    return result, jnp.where(positive, 0.5 / jnp.where(positive, result, 1), 0) * tangents[0]


def overlap(x: Values, width: Values) -> Values:
    """1 where x = 0, falling to 0 where |x| reaches `width`, which is not negative."""
    return jnp.maximum(width - magnitude(x), 0) / (width + negligible(x))


def softened(x: Values, width: Values) -> Values:
    """The mean of |x + width·u| for u with the triangular density on [−1, 1]."""
    share = overlap(x, width)
    return magnitude(x) + width * (share * share) * (share * (1 / 3))
