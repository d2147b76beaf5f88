"""Finding the jumps and kinks that a user's function does not declare."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._calculus.linear import dot
from jaxdrift._calculus.tables import reduce_together
from jaxdrift._pde.grid import Grid
from jaxdrift._validation.arrays import Point, Scalar, epsilon
from jaxdrift.losses._base import StructuredLoss

# Breaks beyond the strongest few are not located, and count in the error estimate instead.
_MOST = 8
_ZOOM = 8


class Breaks(NamedTuple):
    positions: Float[Array, "most d"]
    has_jump: Bool[Array, ""]


def roughness(losses: Float[Array, "*grid"]) -> Float[Array, "d *grid"]:
    """The fourth difference along each axis, less rounding: of order 1 at a jump, h at a kink, and h⁴ elsewhere."""
    differences = [
        jnp.pad(abs(jnp.diff(losses, 4, axis)), [(2, 2) if k == axis else (0, 0) for k in range(losses.ndim)])
        for axis in range(losses.ndim)
    ]
    excess = jnp.stack(differences) - 32 * epsilon() * abs(losses)[None]
    return jnp.where((excess > 0) & (excess < jnp.inf), excess, 0)


def find_breaks(loss: StructuredLoss, grid: Grid) -> Breaks:
    """Zoom in on the roughest places that the grid sees. A place that turns out to be smooth does no harm."""
    loss, grid = jax.lax.stop_gradient((loss, grid))
    nodes = grid.nodes()
    losses = loss._sample(nodes)
    scores = roughness(losses)
    if losses.ndim == 1:
        # Declared breaks come last. They are still looked at, since a wrong declaration would hide the true jump.
        declared = (abs(nodes - loss._breakpoints()[None]) < 3 * abs(grid.axes[0, 0])).any(1)
        peak = (scores >= jnp.roll(scores, 1)) & (scores > jnp.roll(scores, -1))
        scores = jnp.where(peak, jnp.where(declared[None], 1e-6 * scores, scores), 0)
    strength, places = jax.lax.top_k(scores.ravel().astype(jnp.float32), _MOST)
    axis, *cells = jnp.unravel_index(places, scores.shape) if losses.ndim > 1 else (0 * places, places)
    directions = dot(jax.nn.one_hot(axis, losses.ndim), grid.axes.T)
    starts = grid.centre[None] + dot(jnp.stack(cells, 1).astype(losses.dtype) - grid.cells, grid.axes.T)
    positions = jax.vmap(lambda node, direction: _zoom(loss, node, direction))(starts, directions)
    central = losses[(slice(3 * grid.cells // 4, 5 * grid.cells // 4 + 1),) * losses.ndim]
    least, most = reduce_together(("min", central), ("max", central))
    typical = jnp.maximum(most, -least)
    jumps = jax.vmap(lambda position, direction: _is_jump(loss, position, direction, typical))(positions, directions)
    if losses.ndim == 1 and len(loss._breakpoints()):
        # A second cut within rounding of a declared one would show its panel the wrong side of the jump.
        known = (abs(positions - loss._breakpoints()[None]) <= 64 * abs(jax.vmap(_gap)(positions, directions))).any(1)
        positions, jumps = jnp.where(known[:, None], nodes[:1], positions), jumps & ~known
    return Breaks(positions, (jumps & (strength > 0)).any())


def _zoom(loss: StructuredLoss, node: Point, direction: Point) -> Point:
    offsets = jnp.arange(-_ZOOM - 1.0, _ZOOM + 2)[:, None]

    def narrow(state: tuple[Point, Point], _: None) -> tuple[tuple[Point, Point], None]:
        centre, half_length = state
        points = centre[None] + offsets * half_length[None] / _ZOOM
        sharpest = jnp.argmax(abs(jnp.diff(loss._sample(points), 2)))
        return (centre + (sharpest.astype(centre.dtype) - _ZOOM) * half_length / _ZOOM, half_length / _ZOOM), None

    to_rounding = int(np.log(2 / epsilon()) / np.log(_ZOOM)) + 1
    return jax.lax.scan(narrow, (node, 2 * direction), length=to_rounding)[0][0]


def _gap(position: Point, direction: Point) -> Point:
    """A few roundings, along the direction."""
    return 8 * epsilon() * (1 + abs(position).max() / abs(direction).max()) * direction


def _is_jump(loss: StructuredLoss, position: Point, direction: Point, typical: Scalar) -> Bool[Array, ""]:
    """A jump, unlike a steep slope, is as high across a narrow gap as across a wide one."""
    gap = _gap(position, direction)
    far_before, before, after, far_after = loss._sample(
        position[None] + np.array([[-64.0], [-1], [1], [64]]) * gap[None]
    )
    height = abs(after - before)
    return (height > abs(far_after - far_before) / 2) & (height > epsilon() ** 0.6 * (typical + abs(after)))
