"""The grids of a game whose adversary picks the variance: which cells matter, and how the grids are extrapolated."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.reach import Reach
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.interpolation import to_zero
from jaxdrift._numerics.linear import inverse
from jaxdrift.solvers._grid.choice_stencil import Directions, in_axes_of

# The factors of the error estimate's three terms, fitted on the games of tests/random_games.py with the seeds below 10.
_LOWER, _HIGHER, _UNRESOLVED = 1.0, 1.5, 0.4


class Geometry(NamedTuple):
    directions: Directions
    reach: Reach


def extrapolation(
    problem: LimitProblem, measured: Geometry, spacings: Float[Array, " levels"], may_rest: bool
) -> tuple[Array, Array, Scalar]:
    """The levels' weights in the answer, and the `gaps` and `radius` of its error estimate."""
    axes = measured.directions.axes
    least = jnp.maximum(jnp.linalg.eigvalsh(in_axes_of(axes, problem.noise.matrices)).min(), 0)
    added = problem.scheduled_delta.to_go(1.0) * problem.norm.either_way(inverse(axes)).max() * spacings
    added = measured.reach.speed.max() * spacings if problem.motion_varies else added
    if may_rest:
        # The obstacle keeps the kinks that the viscosity would smear, so all is as smooth as with one variance.
        least, added = jnp.where(least == 0, jnp.inf, least), jnp.where(least == 0, 0, added)
    # Upwinding adds δh to the least variance, and the value is smooth in the least deviation. So the error goes with
    # this measure, which is of order h, but of order √h where that variance is 0.
    measures = jnp.where(added > 0, jnp.sqrt(least + added) - jnp.sqrt(least), 0) + spacings
    count = 4 if problem.dimension == 1 and not (may_rest or problem.adversary_stops) else 3
    answer = jnp.asarray(to_zero(measures, count))
    rivals = jnp.stack([to_zero(measures, order) for order in (count - 1, count + 1, 1)])
    # Where most of the least variance is the grid's own, the potential can have jumps that no grid resolves.
    smear = added[-1] + (4 * spacings[-1]) ** 2
    factors = jnp.stack([_LOWER, _HIGHER, _UNRESOLVED * smear / (least + smear)])
    return answer, factors[:, None] * (rivals - answer[None]), jnp.sqrt(smear) / spacings[-1]
