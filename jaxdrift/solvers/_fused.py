"""A GPU kernel that plays many rounds of the one-dimensional recursion on chip, in one launch.

A loop in XLA launches a kernel for every pair of rounds. Here each tile of each game stays in one block's shared
memory for a whole stage. Tiles overlap by the cells that the stage uses up, so blocks never need each other.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from jaxdrift.solvers._line import Coefficients, Line, three_point, two_rounds

# A row has one cell for each thread of a block. Wider loads would be misaligned when they are offset by a cell.
_ROW = 128
_MOST_ROWS = 8
_MOST_PAIRS = 128


def _kernel(source: Any, skew: Any, pull: Any, target: Any, cells: Any, *, pairs: int) -> None:
    """Each pair of rounds shifts the tile left by a cell, and spoils two more cells at its right end."""
    starts = range(0, target.shape[0], _ROW)
    for start in range(0, source.shape[0], _ROW):
        cells[pl.ds(start, _ROW)] = source[pl.ds(start, _ROW)]
    coefficients = skew[...], pull[...], jnp.abs

    def play_pair(_: Any, __: None) -> None:
        rows = [three_point(*(cells[pl.ds(start + k, _ROW)] for k in range(3)), *coefficients) for start in starts]
        # Mosaic puts a barrier on both sides of a store, so no thread overwrites a cell that another has yet to read.
        for start, row in zip(starts, rows, strict=True):
            cells[pl.ds(start, _ROW)] = row

    jax.lax.fori_loop(0, pairs, play_pair, None)
    for start in starts:
        target[pl.ds(start, _ROW)] = cells[pl.ds(start, _ROW)]


def _play_tile(tile: Float[Array, " tile"], skew: Array, pull: Array, pairs: int) -> Float[Array, " tile-row"]:
    from jax.experimental.pallas import mosaic_gpu  # It needs absl-py, which the cuda extra brings.

    body = functools.partial(_kernel, pairs=pairs)
    result = jax.ShapeDtypeStruct((len(tile) - _ROW,), tile.dtype)
    on_gpu = mosaic_gpu.kernel(body, out_type=result, scratch_types=[mosaic_gpu.SMEM(tile.shape, tile.dtype)])

    @jax.custom_batching.sequential_vmap  # The interpreter cannot index a batch when x64 is on.
    def interpreted(*inputs: Array) -> Array:
        return pl.pallas_call(body, [result, jax.ShapeDtypeStruct(tile.shape, tile.dtype)], interpret=True)(*inputs)[0]

    return jax.lax.platform_dependent(
        tile, jnp.full(_ROW, skew), jnp.full(_ROW, pull), cuda=on_gpu, default=interpreted
    )


def _launch(potential: Line, coefficients: Coefficients, pairs: int) -> Line:
    width = _ROW * min(_MOST_ROWS, math.ceil((len(potential) + 2 * pairs) / _ROW))
    useful = width - 2 * pairs
    cells = np.arange(0, len(potential), useful)[:, None] - pairs + np.arange(width + _ROW)
    tiles = potential[np.clip(cells, 0, len(potential) - 1)]
    played = jax.vmap(lambda tile: _play_tile(tile, *coefficients.shared, pairs))(tiles)
    return played[:, :useful].ravel()[: len(potential)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def many_rounds(potential: Line, coefficients: Coefficients, pairs: int) -> Line:
    """`two_rounds`, `pairs` times. Only cells within reach of the window's ends differ, and they do not matter."""
    for done in range(0, pairs, _MOST_PAIRS):
        potential = _launch(potential, coefficients, min(_MOST_PAIRS, pairs - done))
    return potential


@many_rounds.defjvp
def _many_rounds_tangent(pairs: int, primals: Any, tangents: Any) -> tuple[Line, Line]:
    def plain(potential: Line, coefficients: Coefficients) -> Line:
        return jax.lax.scan(lambda line, _: (two_rounds(line, coefficients), None), potential, length=pairs)[0]

    return jax.jvp(plain, primals, tangents)
