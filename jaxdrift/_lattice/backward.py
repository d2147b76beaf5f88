"""Playing the rounds from the last to the first, on a window that follows the sheep."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._games.rounds import LineRound, Round
from jaxdrift._lattice.window import Layout, Window, moved
from jaxdrift._native.chain import Chain
from jaxdrift._native.library import Target
from jaxdrift._native.primitive import LoopBounds
from jaxdrift._schemes.loop import march, rule_at, run_loop
from jaxdrift._validation.arrays import EitherArray

Rules = Round | LineRound | Chain[Round | LineRound]
Back = Callable[..., Float[Array, "*block"]]


def play_back(
    layout: Layout,
    final: Window,
    rules: Rules,
    ends: Int[EitherArray, " periods"],
    cones: Float[Array, "d 4"],
    keep: Int[np.ndarray, " slots"],
    target: Target | None,
    back: Back = lambda rule, later, corner, played: rule.back(later),
) -> Window:
    """The window after each number of rounds in `keep`, counted from the last. `rules` has one for each period.

    A kernel works on just the cells in the `cones`, and can end a game sooner than the layout does, at `ends[-1]`.
    `back(rule, later, corner, played)` is the round in JAX.
    """
    played, span = layout.rounds - keep, layout.lattice.span
    corners = jax.vmap(layout.corner, (None, 0))(cones[:, 0], played)
    bounds = LoopBounds(ends, jnp.asarray(ends)[-1] - played, jnp.concatenate([final.corner[None], corners]), cones)

    def in_jax(bounds: LoopBounds, values: Array, rules: Rules) -> Window:
        def play_round(window: Window, done: Array) -> Window:
            wanted = layout.corner(jnp.asarray(bounds.cones)[:, 0], layout.rounds - 1 - done)
            shift = 0 * span if layout.is_whole else jnp.clip(window.corner - wanted, 0, span)
            # The cells at the edge that no step fills keep their values, which is as good a boundary as any.
            earlier = back(rule_at(rules, bounds.ends, done), window.values, window.corner, layout.rounds - 1 - done)
            return Window(jax.lax.dynamic_update_slice(window.values, earlier, list(shift)), window.corner - shift)

        return march(play_round, Window(values, jnp.asarray(bounds.corners, int)[0]), keep.tolist())

    def definition(bounds: LoopBounds, values: Array, rules: Rules) -> Array:
        listed = jnp.asarray(bounds.corners, int)[1:]
        return jax.vmap(lambda window, corner: moved(window, corner, layout.shape).values)(
            in_jax(bounds, values, rules), listed
        )

    if target is None:
        # Moving its windows to the listed corners would copy them all.
        return in_jax(bounds, final.values, rules)
    return Window(run_loop(definition, bounds, final.values, rules, target, layout.rounds), corners)
