"""Steps of ∂φ/∂θ = ½(φ″ + (d − 1)φ′/r) − δ|φ′|, with lengths in standard deviations.

The term (d − 1)/r is stiff near the origin, so the diffusion is implicit, by Crank–Nicolson. The drift is explicit, by
the midpoint rule. Both are of second order.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._games.hamiltonian import Hamiltonian
from jaxdrift._pde.stencil import softened_slope
from jaxdrift._validation.arrays import Scalar

Line = Float[Array, " cells"]


def radial_rates(radii: Line, spacing: Scalar, dimension: int) -> tuple[Line, Line]:
    """The rates of a move to the next node inward and outward. They take r² up by d in unit time, as the motion does.

    That is the centred difference, until near the origin its inward rate would be negative.
    """
    inward = jnp.maximum(0.5 / spacing**2 - (dimension - 1) / (4 * jnp.maximum(radii, spacing / 2) * spacing), 0)
    inward = jnp.where(radii > spacing / 2, inward, 0)
    return inward, (dimension + inward * spacing * (2 * radii - spacing)) / (spacing * (2 * radii + spacing))


def step(hamiltonian: Hamiltonian, duration: Scalar, potential: Line) -> Line:
    """H's `diffusivity` holds the rates inward and outward, and its δ is in cells, and 0 at the ends."""
    inward, outward = hamiltonian.diffusivity
    peclet = hamiltonian.delta / jnp.maximum(inward + outward, 1)

    def rate(drifting: Line) -> Line:
        below, above = _rises(drifting)
        mean_norm = softened_slope((below + above) / 2, above - below, peclet)
        return hamiltonian([(below + above) / 2], [-bends[0], bends[1]], mean_norm=mean_norm)

    def implicit(change: Line) -> Line:
        lower, upper = -duration / 2 * inward, -duration / 2 * outward
        return jax.lax.linalg.tridiagonal_solve(lower, 1 - lower - upper, upper, change[:, None])[:, 0]

    bends = _rises(potential)
    halfway = potential + implicit(duration / 2 * rate(potential))
    return potential + implicit(duration * rate(halfway))


def step_with_anisotropy(
    hamiltonian: Hamiltonian, duration: Scalar, radii: Line, spacing: Scalar, dimension: int, state: tuple[Line, Line]
) -> tuple[Line, Line]:
    """A step of φ and of ψ, where a traceless A added to the unit diffusion adds ψ(r)·sᵀAs/r² to φ, to first order.

    ψ follows φ's equation, linearised. It also decays at the rate d/r², and is fed by ½(φ″ − φ′/r). Those two terms
    are solved exactly for half a step on either side.
    """
    squares = jnp.maximum(radii, spacing / 4) ** 2

    def fed(potential: Line, response: Line) -> Line:
        below, above = _rises(potential)
        source = (above - below) / spacing**2 - (above + below) / (2 * spacing * jnp.sqrt(squares))
        settled = jnp.where(hamiltonian.diffusivity[0] > 0, source * squares / (2 * dimension), 0)
        return response - jnp.expm1(-dimension * duration / (2 * squares)) * (settled - response)

    potential, response = jax.jvp(functools.partial(step, hamiltonian, duration), state[:1], (fed(*state),))
    return potential, fed(potential, response)


def _rises(potential: Line) -> tuple[Line, Line]:
    """Into each node and out of it."""
    rise = jnp.diff(potential)
    return jnp.pad(rise, (1, 0)), jnp.pad(rise, (0, 1))


def graded_ends(thetas: tuple[float, ...], counts: Int[np.ndarray, " times"], level: int, finest: int) -> np.ndarray:
    """The times to go after each step, evenly spaced in √θ: short steps smooth a jump, which long ones would not.

    The level takes `level` × `counts` steps to each snapshot. Steps of no length pad that to the finest one's number.
    """
    roots = np.sqrt([0, *thetas])
    fractions = [np.arange(1, finest * count + 1) * level // finest / (level * max(count, 1)) for count in counts]
    runs = zip(roots[:-1], roots[1:], thetas, fractions, strict=True)
    return np.concatenate(
        [np.where(fraction == 1, end, (low + fraction * (high - low)) ** 2) for low, high, end, fraction in runs]
    )
