"""Solving a sparse linear system that is known only by its product."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._validation.arrays import epsilon

Vector = Float[Array, "*shape"]


def solve_scaled(matvec: Callable[[Vector], Vector], target: Vector, scale: Vector, stiffness: Array) -> Vector:
    """Solve matvec(x) = target by BiCGSTAB, to rounding relative to `scale` in each entry; NaN if that fails.

    `stiffness` bounds the matrix's norm. The method can stall or break down, so it restarts from the true residual.
    """

    def scaled(x: Vector) -> Vector:
        return matvec(x * scale) / scale

    size = abs(target / scale).max()
    size = jnp.where(size > 0, size, 1)
    wanted = target / scale / size

    def unsolved(x: Vector) -> Array:
        return ~(abs(wanted - scaled(x)).max() <= 4 * epsilon() * stiffness * jnp.maximum(abs(x).max(), 1e-3))

    def restart(state: tuple[Vector, Array]) -> tuple[Vector, Array]:
        x, restarts = state
        residual = wanted - scaled(x)
        size = abs(residual).max()
        change = jax.scipy.sparse.linalg.bicgstab(scaled, residual / size, tol=1e-5, maxiter=2 * max(x.shape))[0]
        return x + size * change, restarts + 1

    start = jnp.zeros_like(wanted), jnp.zeros_like(size, int)
    x, _ = jax.lax.while_loop(lambda state: unsolved(state[0]) & (state[1] < 20) & (size < jnp.inf), restart, start)
    return jnp.where(unsolved(x), jnp.nan, x * scale * size)
