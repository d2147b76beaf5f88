"""Playing the rounds from the last to the first, on a window that follows the sheep."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdrift._core.loop import march, rule_at, run_loop
from jaxdrift._core.rounds import LineRound, Round
from jaxdrift._core.rounds_potential import Cell
from jaxdrift._native.chain import Chain
from jaxdrift._native.primitive import LoopBounds
from jaxdrift._native.target import Target
from jaxdrift._numerics.arrays import Count, EitherArray, real
from jaxdrift._numerics.platforms import by_platform
from jaxdrift.solvers._lattice.window import Layout, Window, moved

Rules = Round | LineRound | Chain[Round | LineRound]
Back = Callable[..., Float[Array, "*block"]]


def _back(rule: Rules, later: Array, corner: Cell, played: Count) -> Float[Array, "*block"]:
    """What a kernel makes of a round, and of any tables that come with it, on the block that begins at `corner`."""
    if not isinstance(rule, Chain):
        return rule.back(later)
    earlier = rule.first.back(later)
    cycles, page = divmod(played, len(rule.corners))
    first = corner - (rule.corners[page] + real(cycles) * rule.stride).astype(corner.dtype)

    def block(table: Array) -> Array:
        return jax.lax.dynamic_slice(table[page], list(first), earlier.shape, allow_negative_indices=False)

    for stage in rule.stages:
        earlier = stage.cut(block).after(later, earlier)
    return earlier


def play_back(
    layout: Layout,
    final: Window,
    rules: Rules,
    ends: Int[EitherArray, " periods"],
    cones: Float[Array, "d 4"],
    keep: Int[EitherArray, " slots"],
    target: Target | None,
    back: Back = _back,
    *,
    is_shortened: bool = False,
) -> Window:
    """The window after each number of rounds in `keep`, counted from the last. `rules` has one for each period.

    A kernel works on just the cells in the `cones`. A game that `is_shortened` ends before the layout, at `ends[-1]`.
    `back(rule, later, corner, played)` is the round in JAX.
    """
    played, span = layout.rounds - keep, layout.lattice.span
    corners = jax.vmap(layout.corner, (None, 0))(cones[:, 0], jnp.asarray(played))
    bounds = LoopBounds(ends, jnp.asarray(ends)[-1] - played, jnp.concatenate([final.corner[None], corners]), cones)

    def in_jax(bounds: LoopBounds, values: Array, rules: Rules) -> Window:
        rounds = jnp.asarray(bounds.ends, int)[-1] if is_shortened else layout.rounds

        def play_round(window: Window, done: Array) -> Window:
            played = layout.rounds - 1 - done
            wanted = layout.corner(jnp.asarray(bounds.cones)[:, 0], played)
            shift = 0 * span if layout.is_whole else jnp.clip(window.corner - wanted, 0, span)
            rule = rule_at(rules, bounds.ends, jnp.maximum(rounds - 1 - played, 0))
            # The cells at the edge that no step fills keep their values, which is as good a boundary as any.
            values = _placed(back(rule, *window, played), window.values, shift)
            earlier = Window(values, window.corner - shift)
            if not is_shortened:
                return earlier
            return jax.tree.map(functools.partial(jnp.where, played < rounds), earlier, window)

        final = Window(values, jnp.asarray(bounds.corners, int)[0])
        # The bounds have any traced numbers, since this function must close over none.
        kept = jnp.asarray(bounds.keep, int) if isinstance(keep, jax.Array) else keep
        return march(play_round, final, kept, layout.rounds - 1, is_cheap=layout.lattice.is_simplex)

    def definition(bounds: LoopBounds, values: Array, rules: Rules) -> Array:
        windows, listed = in_jax(bounds, values, rules), jnp.asarray(bounds.corners, int)[1:]
        return jax.vmap(moved, (0, 0, None))(windows, listed, layout.shape).values

    if target is None:
        # Moving its windows to the listed corners would copy them all.
        return in_jax(bounds, final.values, rules)
    return Window(run_loop(definition, bounds, final.values, rules, target, layout.rounds), corners)


def _placed(
    block: Float[Array, "*inner"], window: Float[Array, "*outer"], shift: Int[Array, " d"]
) -> Float[Array, "*outer"]:
    """The window with the block written into it, `shift` cells from its corner."""

    def by_update() -> Array:
        return jax.lax.dynamic_update_slice(window, block, list(shift))

    def by_choice() -> Array:
        cell = jnp.arange(len(window))
        at_start = jnp.where(cell == len(block), window, jnp.pad(block, (0, 1)))
        at_end = jnp.where(cell == 0, window, jnp.pad(block, (1, 0)))
        return jnp.where(shift[0] == 0, at_start, at_end)

    # In a batch the update is a scatter, which a GPU cannot fuse with the round. Two steps leave only two places.
    has_two_places = window.shape == (len(block) + 1,)
    return by_platform(operator.call, cpu=by_update, gpu=by_choice if has_two_places else by_update)
