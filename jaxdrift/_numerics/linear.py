"""Linear algebra on the small matrices that describe a game."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import Matrix


def dot(left: Any, right: Any) -> Array:
    """A matrix product in full precision; a GPU's default keeps only three digits of a float32."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def inverse(matrix: Matrix) -> Matrix:
    """The inverse. One dimension, the common case, needs no call to LAPACK in each game of a batch."""
    return 1 / matrix if len(matrix) == 1 else jnp.linalg.inv(matrix)


def cholesky(matrix: Matrix) -> Matrix:
    """The lower Cholesky factor of the symmetric part. Unlike `eigh`, it is differentiable at a multiple of I."""
    return jnp.sqrt(matrix) if len(matrix) == 1 else jnp.linalg.cholesky(matrix)


def total(terms: Iterable[Array]) -> Array:
    """The sum, without the leading `0 +` of the built-in, which costs an addition in every cell."""
    return functools.reduce(operator.add, terms)


def combine(coefficients: Any, fields: Sequence[Float[Array, "*grid"]]) -> Float[Array, "*grid"]:
    """Σ coefficients[k]·fields[k], term by term so that the compiler fuses it into a stencil."""
    return total(coefficients[k] * field for k, field in enumerate(fields))
