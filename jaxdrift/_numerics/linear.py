"""Linear algebra on the small matrices that describe a game, and on blocks of cells."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxdrift._numerics.arrays import EitherArray, Matrix, float_type, namespace


def dot(left: EitherArray, right: EitherArray) -> Any:
    """A matrix product in full precision; a GPU's default keeps only three digits of a float32."""
    if namespace(left, right) is np:
        return (left @ right).astype(float_type())
    if left.shape[-1] <= 2 and right.ndim == 2:
        # So short a sum fuses with its neighbours, where a matrix product would be a kernel of its own.
        rows = right.reshape((len(right),) + (1,) * (left.ndim - 1) + (-1,))
        return total(jnp.asarray(left[..., k : k + 1] * rows[k]) for k in range(len(right)))
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def inverse(matrix: EitherArray) -> Any:
    """The inverse. One and two dimensions, the common cases, need no call to LAPACK in each game of a batch."""
    xp = namespace(matrix)
    if len(matrix) == 2:
        # Scaling keeps the determinant in range.
        size = xp.abs(matrix if xp is np else jax.lax.stop_gradient(matrix)).max()
        adjugate = matrix[::-1, ::-1].T * np.array([[1, -1], [-1, 1]], matrix.dtype) / size
        return adjugate / (adjugate[0] * matrix[:, 0]).sum()
    return 1 / matrix if len(matrix) == 1 else xp.linalg.inv(matrix)


def cholesky(matrix: Matrix) -> Matrix:
    """The lower Cholesky factor of the symmetric part. Unlike `eigh`, it is differentiable at a multiple of I."""
    if len(matrix) == 2:
        first = jnp.sqrt(matrix[0, 0])
        below = (matrix[1, 0] + matrix[0, 1]) / (2 * first)
        last = jnp.sqrt(matrix[1, 1] - below * below)
        return jnp.where(
            np.eye(2, dtype=bool), jnp.where(np.array([[True, False]]), first, last), below * np.eye(2, k=-1)
        )
    return jnp.sqrt(matrix) if len(matrix) == 1 else jnp.linalg.cholesky(matrix)


def total(terms: Iterable[Array]) -> Array:
    """The sum, without the leading `0 +` of the built-in, which costs an addition in every cell."""
    return functools.reduce(operator.add, terms)


def combine(
    coefficients: EitherArray | Sequence[Array | float], fields: Sequence[Float[Array, "*grid"]]
) -> Float[Array, "*grid"]:
    """Σ coefficients[k]·fields[k], term by term so that the compiler fuses it into a stencil."""
    return total(coefficients[k] * field for k, field in enumerate(fields))


def mesh(lines: list[Array]) -> Shaped[Array, "*grid d"]:
    """Every combination of one entry from each line."""
    return jnp.stack(jnp.meshgrid(*lines, indexing="ij"), -1)


def beside(vector: Shaped[EitherArray, " d"], vectors: Shaped[EitherArray, "*batch d"]) -> Shaped[Any, "*#batch d"]:
    """One vector with the rank of many, so that they broadcast under strict rank promotion too."""
    return vector.reshape((1,) * (vectors.ndim - 1) + (-1,))


def shifted(values: Float[Array, "*outer"], offset: np.ndarray, trim: int | np.ndarray) -> Float[Array, "*inner"]:
    """The block that begins at `offset` and is `trim` cells shorter on each axis."""
    return jax.lax.slice(values, offset.tolist(), (offset + values.shape - trim).tolist())
