"""Holding a default solver's values and queries to their tolerance."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxdrift._core.potential import RELATIVE_ERROR, SHARE_OF_RANGE, Potential
from jaxdrift._numerics.arrays import Flag, Point, Scalar, epsilon
from jaxdrift._numerics.checks import Check, Status

# Weights are a derivative, so they keep a digit fewer.
_FOR_WEIGHTS = 10


def value_checks(solved: Potential, value: Scalar, error: Scalar | None, points: int | None) -> Iterator[Check]:
    """`points` are those of the solver's grid, if it has one that can be refined."""
    if error is None or not solved.request.checked:
        return
    tolerance = solved.tolerance(value)
    message = "the value {1:.4g} may be off by {2:.2g}, and at most {3:.2g} is allowed"
    if points:
        message += f"; {points} points are too few. Name a grid, as in solvers.HighOrder(points={{0:.0f}}), to get "
        message += "its answer and its error_estimate, eagerly or under jit"
    # The grids that miss the tolerance are seldom better than second order.
    factor = jnp.clip(jnp.nan_to_num(1.2 * jnp.sqrt(error / tolerance), nan=2), 2, 4)
    needed = 8 * jnp.ceil((points or 0) * factor / 8) + 1
    yield Check(error <= tolerance, message, Status.TOLERANCE_NOT_MET, (needed, value, error, tolerance))


def is_accurate(solved: Potential, question: str, point: Point, time: Scalar, answer: Array) -> Flag:
    """Whether a query meets the tolerance. The drift, the diffusion and the stops are judged by the potential."""
    solved, point, time, answer = jax.lax.stop_gradient((solved, point, time, answer))
    errors = solved.query_errors(point, time) if solved.request.checked else None
    if errors is None:
        return jnp.ones((), bool)
    if question == "weights":
        spread = jnp.min(solved.problem.noise.deviations) * jnp.sqrt(jnp.maximum(1 - time, 0))
        least = _FOR_WEIGHTS * SHARE_OF_RANGE * solved.payoff_range() / spread
        passed = errors[1] <= jnp.maximum(RELATIVE_ERROR * abs(answer).max(), least)
    else:
        passed = errors[0] <= solved.tolerance(answer if question == "potential" else solved.potential(point, time))
    return passed | (time >= 1 - 2 * epsilon())
