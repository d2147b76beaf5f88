"""Where the noise on a line dies away, as a square root's does at 0. Sheep with no drift stay there, so each grid gets
a node at that very place. Staying at the next node instead would be an error of order h."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdrift._core.problem import LimitProblem
from jaxdrift.solvers._grid.grid import Grid
from jaxdrift.solvers._grid.noise_ends import noise_ends

Line = Float[Array, " nodes"]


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


def ends_on(problem: LimitProblem, grids: Grid) -> Ends | None:
    """For each of a stack of grids, if the noise may end."""
    return jax.vmap(Ends.of, (0, None))(grids, noise_ends(problem)) if may_end(problem) else None


def may_end(problem: LimitProblem) -> bool:
    """Whether the variance on a line may reach 0, which takes a kink or a jump. It is false if the adversary stops,
    since that has its own treatment of edges."""
    diffusion = problem.functions.get("diffusion")
    return problem.dimension == 1 and diffusion is not None and "s" in diffusion.kinks and not problem.adversary_stops
