"""Steps of ∂φ/∂θ = ½(φ″ + (d − 1)φ′/r) − δ|φ′|, with lengths in standard deviations.

The term (d − 1)/r is stiff near the origin, so the diffusion is implicit, by Crank–Nicolson. The drift is explicit, by
the midpoint rule. Both are of second order.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.stopping import Obstacle
from jaxdrift._numerics.arrays import Scalar, epsilon, real
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.solvers._grid.euler import Edges, softened_slope

Line = Float[Array, " cells"]


def radial_rates(radii: Line, spacing: Scalar, dimension: int) -> tuple[Line, Line]:
    """The rates of a move to the next node inward and outward. They take r² up by d in unit time, as the motion does.

    That is the centred difference, until near the origin its inward rate would be negative.
    """
    inward = jnp.maximum(0.5 / spacing**2 - (dimension - 1) / (4 * jnp.maximum(radii, spacing / 2) * spacing), 0)
    inward = jnp.where(radii > spacing / 2, inward, 0)
    return inward, (dimension + inward * spacing * (2 * radii - spacing)) / (spacing * (2 * radii + spacing))


class Terms(NamedTuple):
    """H gains `paid` − `rate`·φ. If the adversary may stop, the `stops` are as on any grid."""

    paid: Line | float = 0.0
    rate: Scalar | float = 0.0
    stops: tuple[Edges, Obstacle] | None = None


def step(hamiltonian: Hamiltonian, terms: Terms, duration: Scalar, potential: Line) -> Line:
    """H's `diffusivity` holds the rates inward and outward. Its δ and drift are in cells, and 0 at the ends."""
    inward, outward = hamiltonian.diffusivity
    peclet = hamiltonian.delta / jnp.maximum(inward + outward, 1)
    lower, upper = -duration / 2 * inward, -duration / 2 * outward
    rows = lower, 1 - lower - upper + duration / 2 * terms.rate, upper

    def rate(drifting: Line) -> Line:
        below, above = _rises(drifting)
        mean_norm = softened_slope((below + above) / 2, above - below, peclet)
        moving = hamiltonian([(below + above) / 2], [-bends[0], bends[1]], mean_norm=mean_norm)
        return moving + (terms.paid - terms.rate * potential)

    def implicit(change: Line) -> Line:
        return _solved(rows, change) if terms.stops is None else _above_obstacle(rows, change, potential, *terms.stops)

    bends = _rises(potential)
    halfway = potential + implicit(duration / 2 * rate(potential))
    return potential + implicit(duration * rate(halfway))


def _solved(rows: tuple[Line, ...], target: Line) -> Line:
    return jax.lax.linalg.tridiagonal_solve(rows[0], rows[1], rows[2], target[:, None])[:, 0]


def _above_obstacle(rows: tuple[Line, ...], change: Line, potential: Line, edges: Edges, obstacle: Obstacle) -> Line:
    """The increment that solves each row, or else meets the obstacle, by policy iteration.

    Steps are so long that stopping only between them would leave an error of their square root. The region of stopping
    moves by less than a cell in one, so a few iterations do.
    """
    padded = jnp.pad(potential, 1, mode="edge")
    is_inward = padded[:-2] < padded[2:]
    chord = edges.from_edge[0] + edges.from_neighbour[0] * jnp.where(is_inward, padded[:-2], padded[2:])
    share, wanted = (
        jnp.where(chord >= obstacle.losses, edges.from_neighbour[0], 0),
        jnp.maximum(chord, obstacle.losses) - potential,
    )
    has_inward, has_outward = (np.arange(len(potential)) != end for end in (0, len(potential) - 1))
    held = -share * real(is_inward & has_inward), jnp.ones_like(share), -share * real(~is_inward & has_outward)

    def excess(rows: tuple[Line, ...], target: Line, increment: Line) -> Line:
        return rows[0] * jnp.roll(increment, 1) + rows[1] * increment + rows[2] * jnp.roll(increment, -1) - target

    def solved(stops: Array) -> Line:
        return _solved(
            tuple(jnp.where(stops, *pair) for pair in zip(held, rows, strict=True)), jnp.where(stops, wanted, change)
        )

    def improve(stops: Array, _: None) -> tuple[Array, None]:
        increment = jax.lax.stop_gradient(solved(stops))
        return excess(held, wanted, increment) < excess(rows, change, increment), None

    return solved(jax.lax.scan(improve, wanted > -64 * epsilon() * abs(potential), length=3)[0])


def step_with_anisotropy(
    hamiltonian: Hamiltonian,
    terms: Terms,
    duration: Scalar,
    radii: Line,
    spacing: Scalar,
    dimension: int,
    state: tuple[Line, Line],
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

    potential, response = jax.jvp(functools.partial(step, hamiltonian, terms, duration), state[:1], (fed(*state),))
    return potential, fed(potential, response)


def _rises(potential: Line) -> tuple[Line, Line]:
    """Into each node and out of it."""
    rise = jnp.diff(potential)
    return jnp.pad(rise, (1, 0)), jnp.pad(rise, (0, 1))
