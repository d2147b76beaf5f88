"""The Gaussian averages of a loss on a stack of grids on a line.

The loss is sampled once, in the cells of the finest grid, which are cut at its jumps and kinks. Within a cell every
grid's Gaussian is nearly a cubic. So the averages are fixed sums of the first four moments of the loss in each cell.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._numerics.arrays import Flag, epsilon, float_type, real
from jaxdrift._numerics.linear import combine, dot
from jaxdrift._numerics.quadrature import gauss, split
from jaxdrift._numerics.tables import add_rows, short_sum
from jaxdrift.losses._payoff import Payoff
from jaxdrift.solvers._grid.breaks import typical_size
from jaxdrift.solvers._grid.grid import Grid

# In cells. Narrower leaves a sawtooth that depends on where a jump falls; wider costs accuracy on coarse grids.
BLUR = 0.8
# The Gaussian is negligible beyond this many of a grid's own cells.
_KERNEL_CELLS = 6
_RULE = gauss(4)
# Takes samples at the rule's nodes to the coefficients of their cubic, in the distance from the middle of the cell.
_TO_CUBIC = np.linalg.inv(np.vander(_RULE[0] - 0.5, increasing=True))


def line_averages(
    loss: Payoff, grids: Grid, cuts: Float[Array, " cuts"], *, raise_first: bool
) -> tuple[Float[Array, "levels nodes"], Flag]:
    """The averages, and whether the samples show a jump that is not cut out.

    With `raise_first`, those on the first grid are raised by a bound on the error from such breaks.
    """
    finest, (block, weights) = grids.level(-1), _block_weights(grids.sizes, raise_first)
    centre, width, used = finest.centre[0], finest.axes[0, 0], grids.sizes[-1]
    cells = block * (used // block + 2)
    panels = split(centre, width, cells, cuts)

    def sampled(s: Array) -> Array:
        # Further out the loss may overflow, and it is not needed.
        reach = (used + block) * panels.width
        return loss.sample(jnp.clip(s, panels.centre - reach, panels.centre + reach)[..., None])

    fractions, shares, losses = panels.sample(sampled, _RULE)
    # The samples stay put as the grid moves with the start or the noise, so that a jump between them moves too.
    growth = (panels.width - width) / width
    offsets = fractions - 0.5 + (panels.centre - centre) / width + growth * (real(panels.cell)[:, None] + fractions)
    masses = (1 + growth) * shares * losses
    # A loss that is unbounded at a cut is far from a quadratic beside it, and the samples miss some of its mass.
    is_beside_cut = panels.is_cut | (np.arange(len(losses)) >= 2 * cells)
    missed = jnp.where(is_beside_cut, abs(combine(_TO_CUBIC[3].tolist(), list(masses.T / _RULE[1][:, None]))) / 16, 0)
    columns = jnp.stack([*(short_sum(masses * offsets**power) for power in range(4)), jax.lax.stop_gradient(missed)], 1)
    columns = add_rows(columns[: 2 * cells], panels.cell[2 * cells :] + cells, columns[2 * cells :])
    edge_moves = (centre - panels.centre) / width - growth * np.arange(-cells, cells, dtype=float_type())
    moments = columns[:, :4] + _crossing_edges(losses[: 2 * cells], edge_moves)

    steps = _steps_between_cells(jax.lax.stop_gradient(losses[: 2 * cells]), panels.is_cut[: 2 * cells])
    is_large = steps > 0.2 * (typical_size(losses[: 2 * cells]) + abs(losses[: 2 * cells, 0]))
    # A jump anywhere in a cell is misplaced by less than a quarter of it, for each unit of the step that it leaves.
    blocks = jnp.concatenate([moments, columns[:, 4:] + steps[:, None] / 4], 1).reshape(-1, 5 * block)
    sums = dot(jnp.concatenate([blocks[:-2], blocks[1:-1], blocks[2:]], 1), np.hstack(weights).astype(float_type()))

    levels = []
    by_level = jnp.split(sums, np.cumsum([each.shape[1] for each in weights[:-1]], dtype=int), 1)
    for size, own in zip(grids.sizes, by_level, strict=True):
        middle = own.size // 2
        levels.append(jnp.pad(own.ravel()[middle - size : middle + size + 1], grids.cells - size, mode="edge"))
    return jnp.stack(levels), is_large[cells - used : cells + used].any()


def _crossing_edges(losses: Float[Array, "cells 4"], moves: Float[Array, " cells"]) -> Float[Array, "cells 4"]:
    """What each cell's moments gain as its left edge `moves`, and the loss passes from one cell to the next.

    The moves are 0, so this serves only derivatives. It is an integral, since a sample would get only the first right.
    """
    nodes, weights = (each.astype(float_type())[:, None] for each in gauss(2))
    masses = weights * moves[None] * _cubic_at(losses, nodes * moves[None] - 0.5)
    from_edge = (nodes - 1) * moves[None]
    gained, lost = (
        jnp.stack([short_sum(masses * (edge + from_edge) ** power, 0) for power in range(4)], 1) for edge in (0.5, -0.5)
    )
    return jnp.pad(gained[1:], ((0, 1), (0, 0))) - lost


def _cubic_at(losses: Float[Array, "cells 4"], offset: Float[Array, "count cells"] | float) -> Array:
    """The cubic through each cell's samples, this far from its middle."""
    coefficients = [combine(row.tolist(), list(losses.T))[None] for row in _TO_CUBIC[::-1]]
    return functools.reduce(lambda value, coefficient: value * offset + coefficient, coefficients)


def _steps_between_cells(losses: Float[Array, "cells 4"], is_cut: Bool[Array, " cells"]) -> Float[Array, " cells"]:
    """How far each cell's cubic ends from where the next begins: of order h⁵ where the loss is smooth."""
    left, right = _cubic_at(losses, -0.5)[0], _cubic_at(losses, 0.5)[0]
    steps = abs(right[:-1] - left[1:]) - 32 * epsilon() * abs(left[1:])
    return jnp.pad(jnp.where((steps > 0) & (steps < jnp.inf) & ~is_cut[:-1] & ~is_cut[1:], steps, 0), (0, 1))


@functools.cache
def _block_weights(sizes: tuple[int, ...], raise_first: bool) -> tuple[int, list[np.ndarray]]:
    """The finest cells after which the nodes of all the grids repeat. And for each grid, the matrix that takes the
    moments and the error in three such blocks to the averages at its nodes in the middle one."""
    period = sizes[-1] // math.gcd(*sizes)
    block = period * math.ceil(_KERNEL_CELLS * sizes[-1] / min(sizes) / period)
    samples = np.arange(-block, 2 * block)[:, None, None] + _RULE[0][:, None]
    matrices = []
    for level, size in enumerate(sizes):
        distances = samples * size / sizes[-1] - np.arange(block * size // sizes[-1])
        # The nodes' Gaussians add up to this ripple. Left in, it would spoil the second derivative at a jump.
        ripple = 1 + 2 * math.exp(-2 * (math.pi * BLUR) ** 2) * np.cos(2 * math.pi * distances)
        kernel = np.exp(-0.5 * (distances / BLUR) ** 2) / ripple
        of_moments = _TO_CUBIC @ (kernel / (_RULE[1] @ kernel).sum(0))
        of_error = abs(of_moments[:, :1]) * (raise_first and level == 0)
        matrix = np.concatenate([of_moments, of_error], 1).reshape(15 * block, -1)
        # Products with the least of these would be subnormal, and slow.
        matrices.append(np.where(abs(matrix) > 1e-20, matrix, 0))
    return block, matrices
