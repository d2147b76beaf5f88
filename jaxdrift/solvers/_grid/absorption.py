"""Where the noise on a line dies away, as a square root's does at 0. Sheep with no drift stay there, so each grid gets
a node at that very place. Staying at the next node instead would be an error of order h."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._core.problem import LimitProblem
from jaxdrift._core.reach import Reach
from jaxdrift._numerics.arrays import Scalar, epsilon
from jaxdrift._numerics.failures import straight_through
from jaxdrift.games._terms import FunctionTerm
from jaxdrift.solvers._grid.extent import CoefficientLimits, VaryingReach
from jaxdrift.solvers._grid.grid import Grid

Line = Float[Array, " nodes"]
_HALVINGS = 48


def noise_ends(problem: LimitProblem, limits: CoefficientLimits, time: Scalar) -> Float[Array, " 2"]:
    """The nearest place below the start, and that above it, at which the variance is 0; infinite if there is none."""
    diffusion = problem.functions["diffusion"]

    def variances(term: FunctionTerm, places: Array) -> Array:
        return term.sample(places[..., None], time).reshape(*places.shape, -1).max(-1)

    fixed, origin, limits = jax.lax.stop_gradient((diffusion, problem.origin[0], limits))
    furthest = jnp.minimum(limits.limits, 12) * limits.frame[0, 0] * np.array([-1.0, 1])
    probes = origin + furthest[:, None] * np.linspace(0, 1, 129)[None]
    is_still = variances(fixed, probes) <= 0

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        is_beyond = variances(fixed, middle) <= 0
        return jnp.where(is_beyond, ends[0], middle), jnp.where(is_beyond, middle, ends[1])

    first = probes[np.arange(2), is_still.argmax(1)]
    _, beyond = jax.lax.fori_loop(0, _HALVINGS, halve, (origin + 0 * first, first))
    # The place moves with the function's arrays, as the variance just before it shows.
    before = beyond + (origin - beyond) * epsilon() ** 0.4
    slopes = jax.jvp(lambda places: variances(fixed, places), (before,), (jnp.ones_like(before),))[1]
    motion = -variances(diffusion, before) / jnp.where(slopes == 0, jnp.inf, slopes)
    return jnp.where(is_still.any(1), straight_through(beyond, motion), np.array([-np.inf, np.inf]))


class Ends(NamedTuple):
    """A line's nodes, of which the last before each of the `noise_ends` has moved out to it.

    Attributes:
        widths: With `skew`, as `Grid.widths` gives them.
    """

    positions: Line
    is_end: Bool[Array, " nodes"]
    widths: Line
    skew: Line

    @classmethod
    def of(cls, grid: Grid, ends: Float[Array, " 2"]) -> "Ends":
        nodes, (widths, skew) = grid.positions(grid.nodes())[:, 0], grid.widths()
        inside = (nodes > ends[0]) & (nodes < ends[1])
        is_low = inside & ~jnp.roll(inside, 1) & (grid.line() < 0)
        is_high = inside & ~jnp.roll(inside, -1) & (grid.line() > 0)
        is_low, is_high = is_low & jnp.isfinite(ends[0]), is_high & jnp.isfinite(ends[1])
        positions = jnp.where(is_low, ends[0], jnp.where(is_high, ends[1], nodes))
        left, right = positions - jnp.roll(positions, 1), jnp.roll(positions, -1) - positions
        left, right = jnp.where(is_low, right, left), jnp.where(is_high, left, right)
        is_near = is_low | is_high | jnp.roll(is_low, 1) | jnp.roll(is_high, -1)
        span = jnp.where(is_near, left + right, 1)
        widths = jnp.where(is_near, span / (2 * grid.axes[0, 0]), widths)
        return cls(positions, is_low | is_high, widths, jnp.where(is_near, 2 * (right - left) / span, skew))

    def points(self, problem: LimitProblem) -> Float[Array, "*nodes 1"]:
        """The ends, with the start in the place of every other node, since a function need not be defined there."""
        return jnp.where(self.is_end, self.positions, problem.origin[0])[..., None]

    def held(self, values: Array, at_ends: Array | float) -> Array:
        """The values at the nodes, with these in place of those at the ends."""
        is_end = self.is_end.reshape(self.is_end.shape + (1,) * (values.ndim - self.is_end.ndim))
        return jnp.where(is_end, at_ends, values)


def ends_on(problem: LimitProblem, reach: Reach, grids: Grid) -> Ends | None:
    """For each of a stack of grids, if the noise may end. It must do so at the same places all the time."""
    if not may_end(problem):
        return None
    assert isinstance(reach, VaryingReach)
    times = jnp.asarray([0.01, 0.5, 0.99] if "t" in problem.functions["diffusion"].reads else [0.5])
    ends = jax.vmap(noise_ends, (None, None, 0))(problem, reach.extent, times)
    is_fixed = (ends == ends[:1]).all(0)
    return jax.vmap(Ends.of, (0, None))(grids, jnp.where(is_fixed, ends[0], np.array([-np.inf, np.inf])))


def may_end(problem: LimitProblem) -> bool:
    """Whether the variance on a line may reach 0, which takes a kink or a jump. It is false if the adversary stops,
    since that has its own treatment of edges."""
    diffusion = problem.functions.get("diffusion")
    return problem.dimension == 1 and diffusion is not None and "s" in diffusion.kinks and not problem.adversary_stops
