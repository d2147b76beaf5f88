"""Steps of ∂φ/∂θ = ½(φ″ + (d − 1)φ′/r) − δ|φ′|, with lengths in standard deviations.

The term (d − 1)/r is stiff near the origin, so the diffusion is implicit, by Crank–Nicolson. The drift is explicit, by
the midpoint rule. Both are of second order.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._calculus.tables import count_below
from jaxdrift._games.schedule import Delta, Schedule, backwards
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


def step(potential: Line, inward: Line, outward: Line, speeds: Line, duration: Scalar) -> Line:
    """`speeds` are δ in cells, and 0 at the ends."""

    def rises(potential: Line) -> tuple[Line, Line]:
        rise = jnp.diff(potential)
        return jnp.pad(rise, (1, 0)), jnp.pad(rise, (0, 1))

    def drift(potential: Line) -> Line:
        below, above = rises(potential)
        return -speeds * softened_slope((below + above) / 2, above - below, speeds / jnp.maximum(inward + outward, 1))

    def implicit(change: Line) -> Line:
        lower, upper = -duration / 2 * inward, -duration / 2 * outward
        return jax.lax.linalg.tridiagonal_solve(lower, 1 - lower - upper, upper, change[:, None])[:, 0]

    below, above = rises(potential)
    spreading = outward * above - inward * below
    halfway = potential + implicit(duration / 2 * (spreading + drift(potential)))
    return potential + implicit(duration * (spreading + drift(halfway)))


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


def with_switches(delta: Delta, ends: Float[Array, " steps"], thetas: tuple[float, ...]) -> tuple[Array, Array]:
    """The duration and the δ of each step, once a step also ends at each time of a schedule.

    So that snapshots keep their places, the run up to each gains a step for every switch, most of them of no length.
    """
    if not isinstance(delta, Schedule):
        return jnp.diff(ends, prepend=0.0), jnp.broadcast_to(delta, ends.shape)
    to_go, bounds = backwards(delta, 1), np.array([0, *thetas], ends.dtype)[:, None]
    is_inside = (to_go.times[None] > bounds[:-1]) & (to_go.times[None] <= bounds[1:])
    added = jnp.where(is_inside, to_go.times[None], jnp.where(to_go.times[None] > bounds[1:], bounds[1:], bounds[:-1]))
    merged = jnp.concatenate([added.ravel(), ends])
    order = jnp.argsort(jax.lax.stop_gradient(merged), stable=True)
    switches = jnp.pad(is_inside.ravel(), (0, len(ends)))[order].astype(int)
    passed = count_below(to_go.times, jnp.zeros(()), or_at=True) + jnp.cumsum(switches) - switches
    return jnp.diff(merged[order], prepend=0.0), to_go.values[passed]
