"""Blocks of cells."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxdrift._validation.arrays import EitherArray


def mesh(lines: list[Array]) -> Shaped[Array, "*grid d"]:
    """Every combination of one entry from each line."""
    return jnp.stack(jnp.meshgrid(*lines, indexing="ij"), -1)


def beside(vector: Shaped[EitherArray, " d"], vectors: Shaped[EitherArray, "*batch d"]) -> Shaped[Any, "*#batch d"]:
    """One vector with the rank of many, so that they broadcast under strict rank promotion too."""
    return vector.reshape((1,) * (vectors.ndim - 1) + (-1,))


def shifted(values: Float[Array, "*outer"], offset: np.ndarray, trim: int | np.ndarray) -> Float[Array, "*inner"]:
    """The block that begins at `offset` and is `trim` cells shorter on each axis."""
    return jax.lax.slice(values, offset.tolist(), (offset + values.shape - trim).tolist())
