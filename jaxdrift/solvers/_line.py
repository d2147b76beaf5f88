"""The fast path for two steps in one dimension: two rounds at a time, as one three-point stencil."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._grids.grid import with_ghosts
from jaxdrift._grids.rounds import on_line
from jaxdrift._numerics.kinks import magnitude

Line = Float[Array, " cells"]


class Coefficients(NamedTuple):
    """The skew and the pull of `on_line`, and the same again for each cell.

    Only derivatives use the copies: reverse mode then adds up their gradient cell by cell, and sums it just once.
    """

    shared: tuple[Any, Any]
    per_cell: tuple[Line, Line]


def spread_over(cells: int, skew: Any, pull: Any) -> Coefficients:
    return Coefficients((skew, pull), (jnp.full(cells + 1, skew), jnp.full(cells + 1, pull)))


def three_point(left: Any, middle: Any, right: Any, *coefficients: Any) -> Any:
    """Two rounds. This repeats some arithmetic, which costs less than a second pass over memory."""
    return on_line(on_line(left, middle, *coefficients), on_line(middle, right, *coefficients), *coefficients)


def _padded(potential: Line) -> Line:
    # The barrier keeps XLA from splitting the padding into a copy for each neighbour.
    return jax.lax.optimization_barrier(with_ghosts(potential))


@jax.custom_jvp
def two_rounds(potential: Line, coefficients: Coefficients) -> Line:
    padded = _padded(potential)
    return three_point(padded[:-2], padded[1:-1], padded[2:], *coefficients.shared)


@two_rounds.defjvp
def _two_rounds_tangent(primals: tuple[Line, Coefficients], tangents: tuple[Line, Coefficients]) -> tuple[Line, Line]:
    potential, change = _padded(primals[0]), _padded(tangents[0])
    (skew, pull), (skew_change, pull_change) = primals[1].shared, tangents[1].per_cell
    for played in range(2):
        # The derivative of `on_line`, as the adversary's chance of the second step. Autodiff's form is slower.
        rise = potential[1:] - potential[:-1]
        chance = 0.5 + skew - pull * jnp.sign(rise)
        change = (1 - chance) * change[:-1] + chance * change[1:]
        change += rise * skew_change[played:] - magnitude(rise) * pull_change[played:]
        potential = on_line(potential[:-1], potential[1:], skew, pull)
    return two_rounds(*primals), change
