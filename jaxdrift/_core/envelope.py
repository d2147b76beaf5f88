"""The adversary's linear program in one cell: the distribution on many steps with a given mean step, and the highest
mean potential. Its value is the concave envelope of the potential."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._numerics.arrays import Point, epsilon, float_type
from jaxdrift._numerics.linear import combine, dot
from jaxdrift._numerics.platforms import in_blocks_of
from jaxdrift._numerics.tables import short_sum
from jaxdrift.steps._lattice import Lattice

# Up to this many vertices, a formula with a term for each compiles quickly, and fuses into one pass.
_UNROLLED = 64


# The subset, its inverse, the step to enter, whether any should, and the number of pivots.
_Simplex = tuple[Array, Array, Array, Array, Array]


class Support(NamedTuple):
    """The plane that touches the envelope at the mean step: its height there, its slopes, and the distribution."""

    height: Float[Array, "*cells"]
    slopes: Float[Array, "*cells d"]
    chances: Float[Array, "*cells k"]


def best_fair_draw(lattice: Lattice, following: list[Float[Array, "*cells"]]) -> Float[Array, "*cells"]:
    """The envelope at the lattice's `origin`, as the best of the vertices of the distributions with that mean."""
    draws = lattice.fair_draws
    if len(draws) <= _UNROLLED:
        means = [combine(draw[draw > 0].tolist(), [following[k] for k in draw.nonzero()[0]]) for draw in draws]
        return functools.reduce(jnp.maximum, means)
    rows, draws = jnp.stack(following, -1).reshape(-1, len(following)), draws.astype(float_type())
    best = in_blocks_of(
        lambda size: jax.lax.map(lambda row: dot(draws, row).max(), rows, batch_size=max(16, size)),
        len(rows),
        len(draws),
    )
    return best.reshape(following[0].shape)


def support(lattice: Lattice, following: list[Float[Array, "*cells"]], mean: Float[Array, "*cells d"]) -> Support:
    """`mean` is in the lattice's coordinates. Nothing here has a derivative."""
    rows, shape = jnp.stack(following, -1).reshape(-1, len(following)), following[0].shape
    found = support_of_rows(lattice, rows, mean.reshape(len(rows), -1))
    return jax.tree.map(lambda part: part.reshape(shape + part.shape[1:]), found)


def support_of_rows(lattice: Lattice, rows: Float[Array, "cells k"], means: Float[Array, "cells d"]) -> Support:
    cells = jax.lax.stop_gradient((rows, means))
    return in_blocks_of(
        lambda size: jax.lax.map(lambda cell: _by_simplex(lattice, *cell), cells, batch_size=size), *rows.shape
    )


def _by_simplex(lattice: Lattice, potentials: Float[Array, " k"], mean: Point) -> Support:
    """The revised simplex method. A mean on a face of a subset makes ties, and so cycles. They are broken as if it lay
    a little towards a point in general position."""
    affine = np.column_stack([np.ones(len(potentials)), lattice.offsets])
    mixture = np.random.default_rng(0).dirichlet(np.ones(len(affine)))
    general, target = (mixture @ affine).astype(float_type()), jnp.concatenate([jnp.ones(1), mean])
    inverses, affine = np.linalg.inv(affine[lattice.simplices].mT).astype(float_type()), affine.astype(float_type())
    rises, tie = potentials - potentials[0], 256 * epsilon()
    enough = 16 * epsilon() * len(general) * abs(rises).max()

    def times(matrix: Array, vector: Array) -> Array:
        return short_sum(matrix * vector.reshape((1,) * (matrix.ndim - 1) + (-1,)))

    def plane(subset: Int[Array, " corners"], inverse: Array) -> Array:
        return times(inverse.T, rises[subset])

    def entering(subset: Int[Array, " corners"], inverse: Array) -> tuple[Array, Array]:
        excess = rises - times(jnp.asarray(affine), plane(subset, inverse))
        return excess.argmax(), excess.max() > enough

    def pivot(state: _Simplex) -> _Simplex:
        subset, inverse, step, _, count = state
        column = times(inverse, jnp.asarray(affine)[step])
        ratios, nudged = (
            jnp.where(column > tie, times(inverse, point) / jnp.maximum(column, tie), jnp.inf)
            for point in (target, general)
        )
        leaves = jnp.arange(len(subset)) == jnp.where(ratios <= ratios.min() + tie, nudged, jnp.inf).argmin()
        row = jnp.where(leaves[:, None], inverse, 0).sum(0) / jnp.where(leaves, column, 0).sum()
        subset = jnp.where(leaves, step, subset)
        inverse = jnp.where(leaves[:, None], row[None], inverse - column[:, None] * row[None])
        return subset, inverse, *entering(subset, inverse), count + 1

    inside, towards = times(jnp.asarray(inverses), target), times(jnp.asarray(inverses), general)
    first = jnp.where(abs(inside) <= tie, tie * jnp.sign(towards), inside).min(1).argmax()
    start = jnp.asarray(lattice.simplices)[first], jnp.asarray(inverses)[first]
    subset, inverse, _, unfinished, _ = jax.lax.while_loop(
        lambda state: state[3] & (state[4] < 8 * len(affine)), pivot, (*start, *entering(*start), jnp.zeros((), int))
    )
    chances = times(inverse, target)
    height = jnp.where(unfinished, jnp.nan, potentials[0] + short_sum(chances * rises[subset]))
    spread = jnp.where(subset[None] == jnp.arange(len(affine))[:, None], chances[None], 0).sum(1)
    return Support(height, plane(subset, inverse)[1:], spread)
