"""`HighOrder`'s Euler step, with a faster derivative in one dimension."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._grids.grid import with_ghosts
from jaxdrift._grids.stencil import Padded, Stencil, differences, line_rate
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.linear import combine

Line = Float[Array, " cells"]


def euler_step(stencil: Stencil, padded: Padded) -> Callable[[Padded, Scalar], Padded]:
    """`stencil.euler`, for arrays like `padded`. It has no derivative in the duration or in the grid's spacing."""
    if padded.ndim > 1:
        return stencil.euler
    # Reverse mode adds up the gradient of these copies cell by cell, and sums it just once.
    per_cell = [jnp.full(len(padded) - 2, speed) for speed in stencil.line_speeds()]
    return lambda potential, duration: _line_step(potential, per_cell, stencil, jnp.asarray(duration))


def _stored(line: Line) -> Line:
    # XLA would otherwise compute the whole expression again for each neighbour that reads it.
    return jax.lax.optimization_barrier(with_ghosts(line))


@jax.custom_jvp
def _line_step(padded: Line, per_cell: list[Line], stencil: Stencil, duration: Scalar) -> Line:
    return stencil.euler(padded, duration)


@_line_step.defjvp
def _line_step_tangent(primals: tuple[Line, list[Line], Stencil, Scalar], tangents: Any) -> tuple[Line, Line]:
    padded, per_cell, stencil, duration = primals

    def total_change(slope: Line, bend: Line, *speeds: Line) -> Scalar:
        return line_rate(slope, bend, stencil.diffusivity[0], *speeds, duration=duration, soften=stencil.soften).sum()

    (slope,), (bend,) = differences(padded)
    partials = jax.grad(lambda inputs: total_change(*inputs))([slope, bend, *per_cell])
    (slope_change,), (bend_change,) = differences(tangents[0])
    change = combine([_stored(partial)[1:-1] for partial in partials], [slope_change, bend_change, *tangents[1]])
    return _line_step(*primals), _stored(tangents[0][1:-1] + change)
