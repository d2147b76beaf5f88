"""The search for the places on a line at which the variance is 0."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import LimitProblem
from jaxdrift._numerics.arrays import Scalar, epsilon
from jaxdrift._numerics.failures import straight_through
from jaxdrift.games._terms import FunctionTerm

NO_ENDS = np.array([-np.inf, np.inf])
# The search goes this many deviations from the start.
_FURTHEST = 12
_PROBES = 256
_HALVINGS = 48


def noise_ends(problem: LimitProblem) -> Float[Array, " 2"]:
    """The nearest place below the start, and that above it, at which the variance is 0 all the time. Each is infinite
    if there is none."""
    if "s" not in problem.functions["diffusion"].reads:
        return jnp.asarray(NO_ENDS)
    times = jnp.asarray([0.01, 0.5, 0.99] if "t" in problem.functions["diffusion"].reads else [0.5])
    ends = jax.vmap(_ends_at, (None, 0))(problem, times)
    return jnp.where((ends == ends[:1]).all(0), ends[0], NO_ENDS)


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

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        variance, rise = jax.jvp(variances, (middle,), (outwards,))
        is_beyond = (variance <= 0) | (rise > 0)
        return jnp.where(is_beyond, ends[0], middle), jnp.where(is_beyond, middle, ends[1])

    last_clear = origin + outwards * is_candidate.argmax(1).astype(outwards.dtype)
    _, beyond = jax.lax.fori_loop(0, _HALVINGS, halve, (last_clear, last_clear + 2 * outwards))
    is_end = is_candidate.any(1) & (variances(beyond) <= epsilon() ** 0.75 * found[:, 0])
    # The place moves with the function's arrays, as the variance just before it shows.
    before = beyond + (origin - beyond) * epsilon() ** 0.4
    slopes = jax.jvp(variances, (before,), (jnp.ones_like(before),))[1]
    motion = -variances(before, diffusion) / jnp.where(slopes == 0, jnp.inf, slopes)
    return jnp.where(is_end, straight_through(beyond, motion), NO_ENDS)
