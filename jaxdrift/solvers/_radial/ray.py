"""A game along a ray from the origin, and the part of that ray which sheep can reach.

The game's functions must be the same along every ray, which is checked.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.reach import Reach, furthest_excursion, measure_reach
from jaxdrift._numerics.arrays import EitherArray, Flag, Point, Scalar, epsilon, float_type, namespace
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.kinks import root
from jaxdrift._numerics.modules import changed
from jaxdrift.games._noise import TYPING_ERROR
from jaxdrift.games._terms import FunctionTerm
from jaxdrift.losses._payoff import Payoff
from jaxdrift.solvers._grid.coefficients import on_grid, unless_it_moves_a_jump
from jaxdrift.solvers._grid.extent import is_sound, soundness_checks
from jaxdrift.solvers._grid.grid import Grid, in_steps

Radii = Float[Array, "*radii"]

# The boundary's effect is exp(−deviations²/2).
_DEVIATIONS = 6.5


def _directions(dimension: int) -> Float[np.ndarray, "count d"]:
    """Up to 64 axes, the diagonal and eight in general position, each both ways."""
    axes = np.eye(dimension)[np.linspace(0, dimension - 1, min(dimension, 64)).astype(int)]
    rays = np.vstack([axes, np.ones(dimension), np.random.default_rng(0).normal(size=(8, dimension))])
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    return np.vstack([rays, -rays]).astype(float_type())


def along_ray(coefficient: FunctionTerm, radii: Radii, time: Scalar) -> Radii:
    """Its value, or for a vector its part outwards."""
    axis = np.eye(coefficient.dimension, dtype=float_type())[0]
    values = coefficient.sample(radii[..., None] * axis.reshape((1,) * radii.ndim + (-1,)), time)
    return values[..., 0] if coefficient.shape else values


def as_profile(coefficient: FunctionTerm) -> FunctionTerm:
    """The same as a function of the radius."""
    return changed(coefficient, function=jax.tree_util.Partial(_at_radius, coefficient), dimension=1, shape=())


def _at_radius(coefficient: FunctionTerm, radius: Point, time: Scalar) -> Scalar:
    return along_ray(coefficient, abs(radius[0]), time)


def on_ray(coefficient: FunctionTerm, grid: Grid, time: Scalar) -> Float[Array, " cells"]:
    """At the nodes of a grid along the ray. A step of the ray's is too long to be sure of a jump in time."""
    values, has_jump = on_grid(as_profile(coefficient), grid, lambda radii: radii, time)
    return values + unless_it_moves_a_jump(coefficient, has_jump | ("t" in coefficient.jumps))


def _function_checks(problem: LimitProblem, radii: Float[Array, " radii"]) -> Iterator[Check]:
    """Whether each function has legal values at these radii, and then whether it has the same in every direction."""
    verdicts = {name: _probe(name, function, radii) for name, function in problem.functions.items()}
    yield from soundness_checks({name: sound for name, (sound, _) in verdicts.items()})
    for name, (_, is_symmetric) in verdicts.items():
        yield Check(
            is_symmetric,
            f"Radial cannot take this {name}, which is not the same in every direction from the origin; in d = 2 or 3 "
            "use solvers.HighOrder()",
        )


def _probe(name: str, function: FunctionTerm, radii: Float[Array, " radii"]) -> tuple[Flag, Flag]:
    times = jnp.asarray(np.arange(0.5, 16) / 16 if "t" in function.reads else [0.5])
    profile = jax.vmap(along_ray, (None, None, 0))(function, radii, times)

    def along(ray: Point) -> tuple[Flag, Scalar]:
        values = jax.vmap(function.sample, (None, 0))(radii[:, None] * ray[None], times)
        expected = profile[..., None] * ray[None, None] if function.shape else profile
        return is_sound(name, values), abs(values - expected).max()

    sound, gaps = jax.lax.map(along, _directions(function.dimension))
    return sound.all(), gaps.max() <= epsilon() ** 0.6 * abs(profile).max()


def least_length(dimension: int, region: float) -> float:
    """The length of ray, in deviations, that sheep with no drift need from the origin. They end near √d."""
    return math.hypot(region * math.sqrt(dimension), math.sqrt(dimension)) + _DEVIATIONS + 1


class RayBounds(NamedTuple):
    """The grids run from `inner` to `inner + length`, in deviations. No sheep on them drifts faster than `speed`."""

    reach: Reach
    inner: Scalar
    length: Scalar
    speed: Scalar


def radius_of(point: Point) -> Float[Array, " 1"]:
    """The distance from the origin, as a point on the ray."""
    return root((point * point).sum())[None]


def profile_of(problem: LimitProblem) -> Payoff:
    """The loss as a function of the radius."""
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
    radii = (inner + np.linspace(0, 1, 129) * length) * deviation
    isotropy = Check(
        is_isotropic(problem.noise.matrices[0]),
        "Radial's noise must be isotropic, a multiple of the identity as with steps.regular(d), so that the game "
        "has one coordinate; otherwise leave the solver out if d is 2 or 3, or try game.discretize(rounds)",
    )
    return RayBounds(reach, inner, length, drift), [isotropy, *_function_checks(problem, radii), *reach.checks()]


def _with_functions(problem: LimitProblem, least: Scalar, wander: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The ends of the ray, and the fastest drift on it."""
    deviation = deviation_of(problem)

    def speeds(radii: Array, time: Scalar) -> tuple[Array, Array]:
        """The fastest that sheep drift outwards, and either way."""
        values = {name: along_ray(each, radii * deviation, time) for name, each in problem.functions.items()}
        delta, drift = values.get("delta", problem.scheduled_delta.peak()), values.get("drift", 0 * radii)
        return (drift + delta) / deviation, (abs(drift) + delta) / deviation

    outer = furthest_excursion(lambda *at: (speeds(*at)[0], jnp.ones(())), least[None], wander)[0]
    times = jnp.asarray(np.arange(0.5, 32) / 32)
    return 0 * outer, outer, jnp.nanmax(jax.vmap(speeds, (None, 0))(jnp.linspace(0, 1, 129) * outer, times)[1])


def is_isotropic(diffusion: Float[EitherArray, "d d"]) -> Flag:
    xp, d = namespace(diffusion), len(diffusion)
    variance = xp.trace(diffusion) / d
    return abs(diffusion - variance * xp.eye(d)).max() <= max(TYPING_ERROR, 64 * epsilon()) * variance
