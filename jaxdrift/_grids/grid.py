"""The grid of the PDE solvers."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._games.continuous import Game
from jaxdrift._grids.reach import CLEARANCE, Reach, measure_reach
from jaxdrift._numerics.arrays import Matrix, Point
from jaxdrift._numerics.linear import dot, inverse


class Grid(eqx.Module):
    """Nodes centred on the start, along axes in which the diffusion is the identity.

    There the five-point Laplacian is monotone for any D, which a cross difference is not.
    """

    cells: int = eqx.field(static=True)
    centre: Point
    spacing: Point
    axes: Matrix

    def __init__(self, game: Game, half_width: Point, cells: int):
        """A grid of 2·cells + 1 nodes on each axis, with `half_width` and `spacing` in standard deviations."""
        self.cells = cells
        self.centre = game._origin
        self.spacing = half_width / cells
        self.axes = game._spread * self.spacing

    def nodes(self, margin: int = 0) -> Float[Array, "*grid d"]:
        line = jnp.arange(-self.cells - margin, self.cells + margin + 1.0)
        return self.centre + dot(mesh([line] * len(self.centre)), self.axes.T)

    def cell_of(self, point: Point) -> Point:
        """The point's coordinates, in cells from the centre."""
        return dot(inverse(self.axes), point - self.centre)


def mesh(lines: list[Array]) -> Float[Array, "*grid d"]:
    """Every combination of one entry from each line."""
    return jnp.stack(jnp.meshgrid(*lines, indexing="ij"), -1)


def with_ghosts(values: Float[Array, "*inner"], low: int | np.ndarray = 1, high: int | np.ndarray = 1) -> Array:
    """Add cells at the ends of each axis that repeat the cells beside them: a reflecting boundary."""
    # `jnp.pad(mode="edge")` does the same at two thirds of the speed in a time loop on a CPU.
    for axis, (before, after) in enumerate(
        np.broadcast_to(np.stack(np.broadcast_arrays(low, high), -1), (values.ndim, 2))
    ):
        first, last = (jax.lax.index_in_dim(values, end, axis) for end in (0, values.shape[axis] - 1))
        values = jnp.concatenate([first] * before + [values] + [last] * after, axis)
    return values


def shifted(values: Float[Array, "*outer"], offset: np.ndarray, trim: int | np.ndarray) -> Float[Array, "*inner"]:
    """The block that begins at `offset` and is `trim` cells shorter on each axis."""
    return jax.lax.slice(values, offset.tolist(), (offset + values.shape - trim).tolist())


@dataclasses.dataclass(frozen=True)
class Domain:
    """The static choices behind a grid's width. The width itself follows from the game's values, and may be traced.

    `flat` lets it shrink for a loss whose type shows it to be constant far away.
    """

    region: float
    deviations: float
    flat: bool

    @property
    def least_half_width(self) -> float:
        """No grid is narrower, so that a stable number of time steps follows from the number of points alone."""
        if self.flat:
            return max((self.deviations + self.region) / 2 + 0.6, self.region + CLEARANCE)
        return self.region + self.deviations + 1

    def measure(self, game: Game) -> Reach:
        spread = game._spread
        reach = measure_reach(
            game, to_axes=inverse(spread), rays=spread.T, total_drift=game.delta, deviations=self.deviations
        )
        return reach if self.flat else dataclasses.replace(reach, features=None)

    def half_width(self, game: Game, reach: Reach) -> Point:
        spread = jax.lax.stop_gradient(game._spread)
        region = self.region * dot(abs(inverse(spread)), jnp.linalg.norm(spread, axis=1))
        # Widths come in steps, so that a gradient is the exact derivative of the computed value almost everywhere.
        eighths = jnp.ceil(8 / math.log(2) * jnp.log(reach.half_width(region) / self.least_half_width) - 0.01)
        return self.least_half_width * 2 ** (jnp.maximum(eighths, 0) / 8)
