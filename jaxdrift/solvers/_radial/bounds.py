"""The part of the ray that sheep can reach."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.reach import Reach, furthest_excursion, measure_reach
from jaxdrift._numerics.arrays import EitherArray, Flag, Point, Scalar, epsilon, namespace
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.modules import changed
from jaxdrift.games._noise import TYPING_ERROR
from jaxdrift.losses._payoff import Payoff
from jaxdrift.solvers._grid.grid import in_steps
from jaxdrift.solvers._radial.terms import along_ray, as_profile, function_checks, probe_functions

# The boundary's effect is exp(−deviations²/2).
_DEVIATIONS = 6.5


def least_length(dimension: int, region: float) -> float:
    """The length of ray, in deviations, that sheep with no drift need from the origin. They end near √d."""
    return math.hypot(region * math.sqrt(dimension), math.sqrt(dimension)) + _DEVIATIONS + 1


class RayBounds(NamedTuple):
    """The grids run from `inner` to `inner + length`, in deviations."""

    reach: Reach
    inner: Scalar
    length: Scalar
    speed: Scalar


def _motion(problem: LimitProblem, radii: Array, time: Scalar, delta: Scalar) -> tuple[Array, Array]:
    """δ, which is this one unless it is a function, and the outward drift."""
    values = {name: along_ray(each, radii, time) for name, each in problem.functions.items()}
    return values.get("delta", delta + 0 * radii), values.get("drift", 0 * radii)


def profile_of(problem: LimitProblem) -> Payoff:
    profile = problem.loss.along_ray()
    assert profile is not None
    return profile


def deviation_of(problem: LimitProblem) -> Scalar:
    return jnp.sqrt(jnp.trace(problem.noise.matrices[0]) / problem.dimension)


def on_ray_alone(problem: LimitProblem, start: Point) -> LimitProblem:
    """The game's payments as functions of the radius. Its motion is not that along the ray, and must not be read."""
    cost = problem.functions.get("running_cost")
    cost_on_ray = problem.running_cost if cost is None else as_profile(cost)
    return changed(problem, loss=profile_of(problem), running_cost=cost_on_ray, start=start, dimension=1)


def measure_ray(problem: LimitProblem, region: float) -> tuple[RayBounds, list[Check]]:
    """The bounds, and whether the game is radial and well defined between them."""
    deviation, ray = deviation_of(problem), profile_of(problem)
    start, width = jnp.linalg.norm(problem.origin) / deviation, region * math.sqrt(problem.dimension)
    typical = jnp.hypot(start, math.sqrt(problem.dimension - 1))[None] * deviation
    line = on_ray_alone(problem, typical)
    unit = deviation[None, None]
    reach = measure_reach(
        line, to_axes=1 / unit, rays=unit, total_drift=problem.scheduled_delta.peak(), deviations=_DEVIATIONS
    )
    wander, drift = _DEVIATIONS + reach.growth, reach.drift[0]
    inner = jnp.floor(jnp.maximum(start - width - drift - wander, 0))
    outer = jnp.hypot(start + width, math.sqrt(problem.dimension)) + wander
    outer += 0 if ray.facts.rises_with_distance else drift
    if problem.functions:
        inner, outer, drift = _with_functions(problem, outer - wander, wander)
    length = in_steps(outer - inner, least_length(problem.dimension, region))
    verdicts = probe_functions(problem, (inner + np.linspace(0, 1, 129) * length) * deviation)
    isotropy = Check(
        is_isotropic(problem.noise.matrices[0]),
        "Radial's noise must be isotropic, a multiple of the identity as with steps.regular(d), so that the game "
        "has one coordinate; otherwise leave the solver out if d is 2 or 3, or try game.discretize(rounds)",
    )
    return RayBounds(reach, inner, length, drift), [isotropy, *function_checks(verdicts), *reach.checks()]


def _with_functions(problem: LimitProblem, least: Scalar, wander: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The ends of the ray, and the fastest drift on it."""
    deviation = deviation_of(problem)

    def speeds(radii: Array, time: Scalar) -> tuple[Array, Array]:
        delta, drift = _motion(problem, radii * deviation, time, problem.scheduled_delta.peak())
        return (drift + delta) / deviation, (abs(drift) + delta) / deviation

    outer = furthest_excursion(lambda *at: (speeds(*at)[0], jnp.ones(())), least[None], wander)[0]
    times = jnp.asarray(np.arange(0.5, 32) / 32)
    return 0 * outer, outer, jnp.nanmax(jax.vmap(speeds, (None, 0))(jnp.linspace(0, 1, 129) * outer, times)[1])


def is_isotropic(diffusion: Float[EitherArray, "d d"]) -> Flag:
    xp, d = namespace(diffusion), len(diffusion)
    variance = xp.trace(diffusion) / d
    return abs(diffusion - variance * xp.eye(d)).max() <= max(TYPING_ERROR, 64 * epsilon()) * variance
