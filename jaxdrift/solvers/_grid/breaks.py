"""The search for the jumps and kinks of a user's function, in space or in time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._numerics.arrays import Flag, Matrix, Scalar, epsilon, real
from jaxdrift._numerics.tables import reduce_together, short_sum
from jaxdrift.losses._payoff import Payoff
from jaxdrift.solvers._grid.grid import Grid

# Breaks beyond the strongest few are not located. The error estimate sees what that leaves.
MOST_BREAKS = 8
_ZOOM = 8

Entries = Float[Array, "*points entries"]


class Breaks(NamedTuple):
    """Places where a function is rough, and its values on their two sides. A false detection does no harm.

    Attributes:
        is_new: Whether it was rough at all, and is neither an earlier one again nor a declared one.
    """

    positions: Float[Array, "most d"]
    before: Float[Array, "most entries"]
    after: Float[Array, "most entries"]
    is_new: Bool[Array, " most"]
    has_jump: Flag


def roughness(values: Entries) -> Float[Array, "d *points"]:
    """The fourth difference along each axis, less rounding: of order 1 at a jump, h at a kink, and h⁴ elsewhere."""
    differences = [
        jnp.pad(abs(jnp.diff(values, 4, axis)), [(2, 2) if k == axis else (0, 0) for k in range(values.ndim)])
        for axis in range(values.ndim - 1)
    ]
    excess = jnp.stack(differences) - 32 * epsilon() * abs(values)[None]
    return short_sum(jnp.where((excess > 0) & (excess < jnp.inf), excess, 0))


def typical_size(values: Entries) -> Scalar:
    """The largest magnitude in the middle quarter of each axis."""
    middle = tuple(slice(3 * size // 8, 5 * size // 8 + 1) for size in values.shape[:-1])
    return reduce_together(("max", abs(values[middle])))[0]


def find_breaks(
    function: Callable[[Float[Array, "*points d"]], Entries],
    nodes: Float[Array, "*points d"],
    axes: Matrix,
    most: int = MOST_BREAKS,
    declared: Float[Array, " declared"] | None = None,
) -> Breaks:
    """Zoom in on the roughest of the nodes, which are a column of `axes` apart. Only the values on the two sides have
    derivatives. A line may have `declared` breaks."""
    nodes, axes, declared = jax.lax.stop_gradient((nodes, axes, jnp.zeros(0) if declared is None else declared))
    values = jax.lax.stop_gradient(function(nodes))
    scores, count = roughness(values), math.prod(nodes.shape[:-1])
    if len(axes) == 1:
        # Declared breaks come last. They are still looked at, since a wrong declaration would hide the true jump.
        is_declared = (abs(nodes - declared[None]) < 3 * abs(axes[0, 0])).any(1)
        is_peak = (scores >= jnp.roll(scores, 1)) & (scores > jnp.roll(scores, -1))
        scores = jnp.where(is_peak, jnp.where(is_declared[None], 1e-6 * scores, scores), 0)
    # A sort is quick only in float32.
    strengths, places = jax.lax.top_k(scores.ravel().astype(jnp.float32), min(most, count))
    starts, directions = nodes.reshape(count, -1)[places % count], axes.T[places // count]
    positions, gaps = _zoom(function, starts, directions)

    # A jump, unlike a steep slope, is as high across a narrow gap as across a wide one. Both leave room for the
    # function's own rounding, which may blur the jump's place.
    offsets = np.array([-64.0, -2, 2, 64])[:, None, None] * epsilon() ** -0.1
    far_before, before, after, far_after = function(positions[None] + offsets * gaps[None])
    height, wide, size = (abs(each).sum(1) for each in (after - before, far_after - far_before, after))
    is_jump = (height > wide / 2) & (height > epsilon() ** 0.6 * (typical_size(values) + size))

    others = positions if len(axes) > 1 else jnp.concatenate([declared[:, None], positions])
    is_near = abs(positions[:, None] - others[None]).max(-1) <= 64 * abs(gaps).max(1, keepdims=True)
    is_earlier = np.tri(len(positions), len(others), len(others) - len(positions) - 1, bool)
    is_new = (strengths > 0) & ~(is_near & is_earlier).any(1)
    return Breaks(positions, before, after, is_new, (is_jump & is_new).any())


def _zoom(
    function: Callable[[Array], Entries], starts: Float[Array, "most d"], directions: Float[Array, "most d"]
) -> tuple[Float[Array, "most d"], Float[Array, "most d"]]:
    """The sharpest point within two cells of each start, and a gap of a few roundings along its direction."""
    least = 8 * epsilon() * (1 + abs(starts).max(1, keepdims=True) / abs(directions).max(1, keepdims=True))
    offsets = np.arange(-_ZOOM - 1.0, _ZOOM + 2)[:, None, None]

    def narrow(centres: Array, cells: Scalar) -> tuple[Array, None]:
        spacings = jnp.maximum(cells, least) * directions
        values = jax.lax.stop_gradient(function(centres[None] + offsets * spacings[None]))
        sharpest = short_sum(abs(jnp.diff(values, 2, 0))).argmax(0)
        return centres + real(sharpest - _ZOOM)[:, None] * spacings, None

    to_rounding = math.ceil(math.log(0.25 / epsilon(), _ZOOM))
    return jax.lax.scan(narrow, starts, 2.0 * float(_ZOOM) ** -jnp.arange(1.0, to_rounding + 1))[0], least * directions


def breaks_of(loss: Payoff, grid: Grid) -> Breaks | None:
    """Those that a loss does not declare; None if its type or its program shows that it has none."""
    dimension, loss = len(grid.centre), jax.lax.stop_gradient(loss)
    if not loss.facts.may_hide_breaks or "s" not in loss.traced(dimension).kinks:
        return None
    nodes, declared = grid.nodes(), loss.breakpoints() if dimension == 1 else None
    found = find_breaks(lambda points: loss.sample(points)[..., None], nodes, grid.axes, declared=declared)
    # A second cut within rounding of another would show its panel the wrong side of the jump.
    corner = jax.lax.stop_gradient(nodes[(0,) * dimension])
    return found._replace(positions=jnp.where(found.is_new[:, None], found.positions, corner[None]))
