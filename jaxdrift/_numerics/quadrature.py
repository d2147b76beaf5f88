"""Quadrature on panels that are split at a function's jumps and kinks."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._numerics.arrays import epsilon
from jaxdrift._numerics.failures import instead

Rule = tuple[np.ndarray, np.ndarray]


def simpson() -> Rule:
    return np.array([0, 0.5, 1]), np.array([1, 4, 1]) / 6


def gauss(order: int) -> Rule:
    """The Gauss–Legendre nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(order)
    return (nodes + 1) / 2, weights / 2


class Panels(NamedTuple):
    """Adjacent intervals. `floor` and `ceiling` bound the smooth piece of the function that each lies in."""

    left: Float[Array, "panels 1"]
    right: Float[Array, "panels 1"]
    floor: Float[Array, "panels 1"]
    ceiling: Float[Array, "panels 1"]

    def sample(
        self, function: Callable[[Array], Array], rule: Rule
    ) -> tuple[Float[Array, "panels order"], Float[Array, "panels order"], Float[Array, "panels order"]]:
        """The nodes, their weights, and the function there."""
        nodes = self.left + (self.right - self.left) * rule[0]
        # A panel of no length, beside a jump, still carries the derivative in the jump's position.
        # It has to see its own side of the jump.
        inside = instead(jnp.clip(nodes, self.floor, self.ceiling), nodes)
        return nodes, (self.right - self.left) * rule[1], function(inside)


def split(edges: Float[Array, " edges"], breakpoints: Float[Array, " breaks"]) -> Panels:
    """The panels between the ascending `edges`, split further at `breakpoints`; differentiable in both."""
    breakpoints = breakpoints[jnp.argsort(jax.lax.stop_gradient(breakpoints))]
    within = jnp.where(breakpoints < edges[0], edges[0], jnp.where(breakpoints > edges[-1], edges[-1], breakpoints))
    # Ties keep this order, so that no breakpoint becomes an end of the whole range.
    cuts = jnp.concatenate([edges[:1], within, edges[1:]])
    order = jnp.argsort(jax.lax.stop_gradient(cuts), stable=True)
    # How many breakpoints each cut is at or past: all the cuts so far that are not edges.
    edges_passed = jnp.maximum(order - len(breakpoints), 0)
    piece = jnp.where(edges_passed == 0, order, jnp.arange(len(order)) - edges_passed)[:-1, None]
    ends = jax.lax.stop_gradient(breakpoints)
    margin = 8 * epsilon() * (abs(ends) + jax.lax.stop_gradient(edges[-1] - edges[0]) / len(edges))
    floors = jnp.concatenate([jnp.full(1, -jnp.inf), ends + margin])
    ceilings = jnp.concatenate([ends - margin, jnp.full(1, jnp.inf)])
    return Panels(cuts[order[:-1], None], cuts[order[1:], None], floors[piece], ceilings[piece])
