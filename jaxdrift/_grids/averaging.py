"""The loss on a grid, as local averages.

A sampled jump has no gradient in its position, and an error that depends on where it falls in a cell. A Gaussian
average about a cell wide has neither fault, so the error that it leaves can be extrapolated away.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._grids.breaks import Breaks, find_breaks, roughness
from jaxdrift._grids.grid import Grid
from jaxdrift._numerics.linear import combine, dot, inverse
from jaxdrift._numerics.quadrature import Panels, gauss, simpson, split
from jaxdrift.losses._base import Loss
from jaxdrift.losses._custom import Custom
from jaxdrift.losses._jumps import Staircase

OnGrid = Float[Array, "*grid"]
Samples = Float[Array, "panels order"]

# In cells. Narrower leaves a sawtooth that depends on where a jump falls; wider costs accuracy on coarse grids.
_BLUR = 0.8
LINE_BLUR = 1.25
_KERNEL_CELLS = 6
# A rank-1 lattice rule in the cell: its 16 points are evenly spaced along every axis.
_CELL_SAMPLES = ((np.arange(16)[:, None] + 0.5) * [1, 7, 5] / 16) % 1 - 0.5


def undeclared_breaks(loss: Loss, grid: Grid) -> Breaks | None:
    return find_breaks(loss, grid) if isinstance(loss, Custom) else None


def average(loss: Loss, grid: Grid, breaks: Breaks | None) -> OnGrid:
    """The loss's local average at each node, differentiable in the loss and in the grid."""
    dimension = len(grid.centre)
    if dimension == 1 and not isinstance(loss, Staircase):
        nodes, weights, losses = _panels(loss, grid, breaks).sample(lambda s: loss._sample(s[..., None]), gauss(4))
        return _smoothed(grid, nodes, weights * losses, weights)
    if breaks is not None:
        return _cell_means(loss, grid, breaks)
    nodes, blur = grid.nodes(), LINE_BLUR if dimension == 1 else _BLUR
    blurred = jax.vmap(loss._blurred, (0, None))(nodes.reshape(-1, dimension), blur * grid.axes)
    return blurred.reshape(nodes.shape[:-1])


def doubt(loss: Loss, grid: Grid, breaks: Breaks) -> OnGrid:
    """A bound on the error of `average` that comes from breaks which were not located."""
    if len(grid.centre) > 1:
        return roughness(average(loss, grid, breaks)).sum(0) / 96
    # For a jump anywhere in a panel, these two rules differ by at least half of the error of either.
    panels = _panels(loss, grid, breaks)
    rules = [panels.sample(lambda s: loss._sample(s[..., None]), rule) for rule in (gauss(3), simpson())]
    first, second = ((weights * losses).sum(1, keepdims=True) for _, weights, losses in rules)
    middles = (panels.left + panels.right) / 2
    return _smoothed(grid, middles, 2 * abs(first - second), panels.right - panels.left)


def _panels(loss: Loss, grid: Grid, breaks: Breaks | None) -> Panels:
    found = [] if breaks is None else [breaks.positions[:, 0]]
    edges = jax.lax.stop_gradient(grid.nodes(_KERNEL_CELLS)[:, 0])
    return split(edges, jnp.concatenate([loss._breakpoints(), *found]))


def _smoothed(grid: Grid, points: Samples, integrals: Samples, lengths: Samples) -> OnGrid:
    """At each node, the ratio of the integrals to the lengths near it, with Gaussian weights."""
    cells = (points - grid.centre[0]) / grid.axes[0, 0]
    middles = (cells[:, :1] + cells[:, -1:]) / 2
    nearby = jnp.floor(middles).astype(int) + np.arange(1 - _KERNEL_CELLS, _KERNEL_CELLS + 1)
    kernels = [jnp.exp(-((column[:, None] - nearby) ** 2) / (2 * _BLUR**2)) for column in cells.T]
    spread = jnp.stack([combine(masses.T[..., None], kernels) for masses in (integrals, lengths)], -1)
    sums = (
        jnp.zeros((2 * grid.cells + 1, 2)).at[nearby + grid.cells].add(spread, mode="drop", wrap_negative_indices=False)
    )
    return sums[:, 0] / sums[:, 1]


def _cell_means(loss: Loss, grid: Grid, breaks: Breaks) -> OnGrid:
    """The mean of a user's function over each cell, in two or three dimensions."""
    # Samples of a jump do not change as the grid moves with the start or with D. So where there is one, the samples
    # stay put, and Taylor's theorem moves the means.
    still = jax.lax.stop_gradient(grid)
    sampled = jax.tree.map(lambda fixed, moving: jnp.where(breaks.has_jump, fixed, moving), still, grid)
    nodes = sampled.nodes()

    @jax.checkpoint
    def add_sample(sums: OnGrid, offset: Array) -> tuple[OnGrid, None]:
        return sums + loss._sample(nodes + dot(sampled.axes, offset)), None

    offsets = jnp.asarray(_CELL_SAMPLES[:, : len(grid.centre)])
    means = jax.lax.scan(add_sample, jnp.zeros_like(nodes[..., 0]), offsets)[0] / len(offsets)
    motion = jnp.moveaxis(dot(grid.nodes() - nodes, inverse(still.axes).T), -1, 0)
    slopes = list(jnp.gradient(means))
    curvature = combine(motion, [combine(motion, list(jnp.gradient(slope))) for slope in slopes])
    return means + combine(motion, slopes) + curvature / 2
