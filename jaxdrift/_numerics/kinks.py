"""Functions with kinks, written so that their derivatives are finite and keep symmetry."""

import functools

import jax
import jax.numpy as jnp

from jaxdrift._numerics.arrays import Scalar, Values
from jaxdrift._numerics.linear import combine, total


@jax.custom_jvp
def magnitude(x: Values) -> Values:
    """|x| with derivative 0 at 0. `jnp.abs` has derivative 1 there, which breaks the symmetry of an even loss."""
    return jnp.abs(x)


@magnitude.defjvp
def _magnitude_tangent(primals: tuple[Values], tangents: tuple[Values]) -> tuple[Values, Values]:
    return magnitude(primals[0]), jnp.sign(primals[0]) * tangents[0]


def tie(terms: list[Values]) -> Values:
    """Terms this close are tied. XLA repeats a term's arithmetic wherever it is used, and may round each copy its own
    way. If the copies disagreed about which side of a kink they are on, a gradient would lose mass."""
    return float(jnp.finfo(terms[0].dtype).eps) ** 0.75 * functools.reduce(jnp.maximum, map(jnp.abs, terms))


@jax.custom_jvp
def largest(terms: list[Values]) -> Values:
    """The maximum. Tied terms share its derivative equally."""
    return functools.reduce(jnp.maximum, terms)


@largest.defjvp
def _largest_tangent(primals: tuple[list[Values]], tangents: tuple[list[Values]]) -> tuple[Values, Values]:
    result = largest(*primals)
    tied = [(term >= result - tie(*primals)).astype(result.dtype) for term in primals[0]]
    return result, combine(tied, tangents[0]) / jnp.maximum(total(tied), 1)


@jax.custom_jvp
def total_magnitude(terms: list[Values]) -> Values:
    """The sum of the magnitudes. A term that is a rounding error beside the others has no derivative."""
    return total(map(jnp.abs, terms))


@total_magnitude.defjvp
def _total_magnitude_tangent(primals: tuple[list[Values]], tangents: tuple[list[Values]]) -> tuple[Values, Values]:
    signs = [jnp.where(abs(term) <= tie(*primals), 0, jnp.sign(term)) for term in primals[0]]
    return total_magnitude(*primals), combine(signs, tangents[0])


def negligible(x: Values) -> float:
    """A floor under divisors, high enough that second derivatives do not overflow."""
    return float(jnp.finfo(x.dtype).tiny) ** (1 / 3)


@jax.custom_jvp
def root(x: Values) -> Values:
    """√x with derivative 0 at 0, where flat parts of a potential put it."""
    return jnp.sqrt(x)


@root.defjvp
def _root_tangent(primals: tuple[Values], tangents: tuple[Values]) -> tuple[Values, Values]:
    # This must not call `root`. Reverse mode drops a loop's custom rules, and a second derivative would then be NaN.
    is_zero = primals[0] <= negligible(primals[0]) ** 2
    result = jnp.sqrt(jnp.where(is_zero, 1, primals[0]))
    return jnp.where(is_zero, 0, result), jnp.where(is_zero, 0, 0.5 / result) * tangents[0]


def overlap(x: Values, width: Values) -> Values:
    """1 where x = 0, falling to 0 where |x| reaches `width`, which is not negative."""
    return jnp.maximum(width - magnitude(x), 0) / (width + negligible(x))


def softened(x: Values, width: Values) -> Values:
    """The mean of |x + width·u| for u with the triangular density on [−1, 1]."""
    share = overlap(x, width)
    return magnitude(x) + width * (share * share) * (share * (1 / 3))


def scaled_time(time: Values, factor: Scalar) -> Values:
    """Their product. At the start it has no derivative, since one of √t would be NaN there."""
    return jnp.where(time == 0, 0, time * factor)
