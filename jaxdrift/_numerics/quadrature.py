"""Quadrature on panels that are split at a function's jumps and kinks."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdrift._numerics.arrays import Scalar, epsilon, real
from jaxdrift._numerics.failures import straight_through
from jaxdrift._numerics.tables import count_below, take

Rule = tuple[np.ndarray, np.ndarray]


def gauss(order: int) -> Rule:
    """The Gauss–Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(order)
    return (nodes + 1) / 2, weights / 2


class Panels(NamedTuple):
    """Intervals that tile a row of cells: the first of each cell, and then one that begins at each breakpoint.

    `left` and `right` are shares of the cell. `floor` and `ceiling` bound the smooth piece of the function that each
    lies in. Cell 0 begins at the `centre`.
    """

    centre: Scalar
    width: Scalar
    is_cut: Bool[Array, " panels"]
    cell: Int[Array, " panels"]
    left: Float[Array, " panels"]
    right: Float[Array, " panels"]
    floor: Float[Array, " panels"]
    ceiling: Float[Array, " panels"]

    def sample(
        self, function: Callable[[Array], Array], rule: Rule
    ) -> tuple[Float[Array, "panels order"], Float[Array, "panels order"], Float[Array, "panels order"]]:
        """The nodes and their weights, as shares of the cell, and the function there."""
        length = (self.right - self.left)[:, None]
        fractions = self.left[:, None] + length * rule[0][None]
        nodes = self.centre + self.width * (real(self.cell)[:, None] + fractions)
        # A panel of no length, beside a jump, still carries the derivative in the jump's position.
        # It has to see its own side of the jump.
        inside = straight_through(jnp.minimum(jnp.maximum(nodes, self.floor[:, None]), self.ceiling[:, None]), nodes)
        return fractions, length * rule[1][None], function(inside)


def split(centre: Scalar, width: Scalar, cells: int, breakpoints: Float[Array, " breaks"]) -> Panels:
    """The panels of this many cells on each side of the centre, cut at `breakpoints`; differentiable in those alone."""
    centre, width = jax.lax.stop_gradient((centre, width))
    breakpoints = jnp.sort(breakpoints)
    ends = jax.lax.stop_gradient(breakpoints)
    # The barrier makes every use agree about the cell of a breakpoint that is on an edge.
    home = jax.lax.optimization_barrier(jnp.floor(jnp.clip((ends - centre) / width, -cells - 1, cells)).astype(int))
    whole = jnp.arange(-cells, cells)
    cell = jnp.concatenate([whole, home])
    piece = jnp.concatenate([count_below(home, whole), jnp.arange(1, len(home) + 1)])
    is_cut = jnp.concatenate([count_below(home, whole, or_at=True), count_below(home, home, or_at=True)]) > piece
    outside = (cell < -cells) | (cell >= cells)

    padded = jnp.concatenate([jnp.zeros(1), breakpoints, jnp.zeros(1)])
    last, following = take(padded, piece), take(padded, piece + 1)
    left = jnp.where(outside | (np.arange(len(cell)) < 2 * cells), 0, (last - centre) / width - real(cell))
    right = jnp.where(outside, 0, jnp.where(is_cut, (following - centre) / width - real(cell), 1))
    last, following = jax.lax.stop_gradient((last, following))
    floor = jnp.where(outside | (piece == 0), -jnp.inf, last + 8 * epsilon() * (abs(last) + width))
    ceiling = jnp.where(outside | (piece == len(home)), jnp.inf, following - 8 * epsilon() * (abs(following) + width))
    return Panels(centre, width, is_cut, jnp.clip(cell, -cells, cells - 1), left, right, floor, ceiling)
