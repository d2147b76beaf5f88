"""Playing the rounds from the last to the first, on a window that follows the sheep."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._lattice.window import Layout, Window, moved
from jaxdrift._native.library import Target
from jaxdrift._native.primitive import LoopBounds
from jaxdrift._schemes.loop import march, march_natively, rule_at
from jaxdrift._validation.arrays import Point


def play_back(layout: Layout, final: Window, rules: Any, ends: Any, velocity: Point, keep: np.ndarray) -> Window:
    """The window after each number of rounds in `keep`, counted from the last. `rules` has one for each period."""
    span = layout.lattice.span

    def play_round(window: Window, done: Array) -> Window:
        wanted = layout.corner(velocity, layout.rounds - 1 - done)
        shift = 0 * span if layout.is_whole else jnp.clip(window.corner - wanted, 0, span)
        # The cells at the edge that no step fills keep their values, which is as good a boundary as any.
        earlier = rule_at(rules, ends, done).back(window.values)
        return Window(jax.lax.dynamic_update_slice(window.values, earlier, list(shift)), window.corner - shift)

    return march(play_round, final, keep.tolist())


def play_back_natively(
    layout: Layout,
    final: Window,
    rules: Any,
    ends: Any,
    cones: Float[Array, "d 4"],
    keep: np.ndarray,
    *,
    target: Target,
    reversible: bool,
) -> Window:
    """`play_back` on just the cells in the `cones`. The game may end sooner than the layout does, at `ends[-1]`."""
    played = layout.rounds - keep
    corners = jax.vmap(layout.corner, (None, 0))(cones[:, 0], played)

    def definition(bounds: LoopBounds, values: Array, rules: Any) -> Array:
        windows = play_back(
            layout, Window(values, bounds.corners[0].astype(int)), rules, bounds.ends, bounds.cones[:, 0], keep
        )
        return jax.vmap(lambda window, corner: moved(window, corner.astype(int), layout.shape).values)(
            windows, bounds.corners[1:]
        )

    bounds = LoopBounds(ends, ends[-1] - played, jnp.concatenate([final.corner[None], corners]), cones)
    options: dict[str, Any] = {"target": target, "steps": layout.rounds, "reversible": reversible}
    return Window(march_natively(definition, bounds, final.values, rules, **options), corners)
