"""Reductions and look-ups that compile quickly.

XLA spends about as long on each kernel whatever its size. A long reduction or a gather takes several kernels, and the
forms here take one.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from jaxdrift._numerics.linear import total

# Up to this many entries, comparing with all of them is as fast as looking one up.
_SHORT = 32
# And up to this many, a chain of terms fuses with its neighbours, which a sum along an axis does not.
_UNROLLED = 4
_OPERATIONS: dict[str, tuple[Callable[[Array, Array], Array], float]] = {
    "min": (jax.lax.min, np.inf),
    "max": (jax.lax.max, -np.inf),
    "sum": (jax.lax.add, 0),
}


def reduce_together(*requests: tuple[str, Array], axis: int | None = None) -> tuple[Array, ...]:
    """The "min", "max" or "sum" of each of several arrays of one shape, in one pass and with no derivative."""
    operations, starts = zip(*(_OPERATIONS[name] for name, _ in requests), strict=True)
    arrays = tuple(jax.lax.stop_gradient(array) for _, array in requests)
    # Under `vmap`, lax.reduce repeats an unbatched operand with no sharding, and then gathers every device's games.
    if jax.typeof(batched := total(arrays)).sharding.mesh.explicit_axes:
        arrays = tuple(jnp.where(True, array, batched) for array in arrays)

    def combine(first: Sequence[Array], second: Sequence[Array]) -> tuple[Array, ...]:
        return tuple(operation(a, b) for operation, a, b in zip(operations, first, second, strict=True))

    axes = range(arrays[0].ndim) if axis is None else [axis % arrays[0].ndim]
    starts = tuple(np.array(start, array.dtype) for start, array in zip(starts, arrays, strict=True))
    return jax.lax.reduce(arrays, starts, combine, tuple(axes))


def short_sum(terms: Shaped[Array, "..."], axis: int = -1) -> Shaped[Array, "..."]:
    """The sum along an axis that is likely to be short."""
    count = terms.shape[axis]
    if not 0 < count <= _UNROLLED:
        return terms.sum(axis)
    return total(jax.lax.index_in_dim(terms, k, axis % terms.ndim, keepdims=False) for k in range(count))


def take(table: Shaped[Array, " entries"], index: Int[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    """`table[index]`, for indices that are in range."""
    if len(table) > _SHORT:
        return table[index]
    if len(table) <= _UNROLLED:
        return functools.reduce(
            lambda found, k: jnp.where(index == k, table[k], found),
            range(1, len(table)),
            jnp.broadcast_to(table[0], index.shape),
        )
    places = jax.lax.broadcasted_iota(index.dtype, (*index.shape, len(table)), index.ndim)
    return jnp.where(places == index[..., None], jnp.broadcast_to(table, places.shape), 0).sum(-1)


def count_below(
    ascending: Shaped[Array, " entries"], x: Shaped[Array, "*shape"], *, or_at: bool = False
) -> Int[Array, "*shape"]:
    """How many entries are less than x, or at most x."""
    ascending, x = jax.lax.stop_gradient((ascending, x))
    if len(ascending) > _SHORT:
        return jnp.searchsorted(ascending, x, side="right" if or_at else "left", method="scan_unrolled").astype(int)
    entries = jnp.broadcast_to(ascending, (*x.shape, len(ascending)))
    return short_sum((entries <= x[..., None] if or_at else entries < x[..., None]).astype(int))


def add_rows(
    rows: Float[Array, "rows columns"], index: Int[Array, " count"], more: Float[Array, "count columns"]
) -> Float[Array, "rows columns"]:
    """`rows.at[index].add(more)`, but in a fixed order: a GPU's scatter rounds differently on every run."""
    if len(index) <= 8 * _SHORT:
        chosen = (jnp.arange(len(rows))[:, None] == index[None]).astype(rows.dtype)
        return rows + jnp.matmul(chosen, more, precision=jax.lax.Precision.HIGHEST)
    return jax.lax.scan(lambda rows, row: (rows.at[row[0]].add(row[1]), None), rows, (index, more))[0]
