"""The search for the places on a line at which the variance is 0."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import LimitProblem
from jaxdrift._numerics.arrays import Scalar, epsilon, float_type, real
from jaxdrift._numerics.failures import straight_through
from jaxdrift.games._terms import FunctionTerm

# The search goes this many deviations from the start.
_FURTHEST = 12
_PROBES = 256
_NARROWINGS = 60


def no_ends() -> Float[Array, " 2"]:
    return jnp.array([-np.inf, np.inf], float_type())


def noise_ends(problem: LimitProblem) -> Float[Array, " 2"]:
    """The nearest place below the start, and that above it, at which the variance is 0 all the time. Each is infinite
    if there is none."""
    if "s" not in problem.functions["diffusion"].reads:
        return no_ends()
    times = jnp.asarray([0.01, 0.5, 0.99] if "t" in problem.functions["diffusion"].reads else [0.5])
    ends = jax.vmap(_ends_at, (None, 0))(problem, times)
    is_fixed = jnp.isclose(ends, ends[:1], rtol=epsilon() ** 0.7, atol=epsilon() ** 0.7 * problem.noise.deviations[0])
    return jnp.where(is_fixed.all(0), ends[0], no_ends())


def _ends_at(problem: LimitProblem, time: Scalar) -> Float[Array, " 2"]:
    diffusion = problem.functions["diffusion"]
    fixed, origin, deviation = jax.lax.stop_gradient((diffusion, problem.origin[0], problem.noise.deviations[0]))

    def variances(places: Array, term: FunctionTerm = fixed) -> Array:
        return term.sample(places[..., None], time).reshape(*places.shape, -1).max(-1)

    outwards = _FURTHEST / _PROBES * deviation * np.array([-1.0, 1])
    found = variances(origin + outwards[:, None] * np.arange(_PROBES + 2.0)[None])
    inner, here, outer = found[:, :-2], found[:, 1:-1], found[:, 2:]
    # A variance such as |s| or s² only touches 0, between two probes.
    is_trough = (here < inner) & (here <= outer) & (2 * here <= jnp.maximum(inner, outer))
    is_candidate = (here <= 0) | is_trough
    first = is_candidate.argmax(1)
    only_touches = here[np.arange(2), first] > 0

    def narrow(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        near, far = (ends[0] + share * (ends[1] - ends[0]) for share in (0.45, 0.55))
        at_near, at_far = variances(jnp.stack([near, far]))
        is_still, has_turned = at_near <= 0, only_touches & (at_far > at_near)
        return jnp.where(is_still | has_turned, ends[0], near), jnp.select([is_still, has_turned], [near, far], ends[1])

    last_clear = origin + outwards * real(first)
    _, beyond = jax.lax.fori_loop(0, _NARROWINGS, narrow, (last_clear, last_clear + 2 * outwards))
    is_end = is_candidate.any(1) & (variances(beyond) <= epsilon() ** 0.75 * found[:, 0])
    # The place moves with the function's arrays, as the variance just before it shows.
    inwards = (origin - beyond) * epsilon() ** 0.4
    before = beyond + inwards
    slopes = (variances(before + inwards / 2) - variances(before - inwards / 2)) / inwards
    motion = -variances(before, diffusion) / jnp.where(slopes == 0, jnp.inf, slopes)
    return jnp.where(is_end, straight_through(beyond, motion), no_ends())
