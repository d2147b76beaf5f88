"""The time loop that all schemes share, in JAX and in a native kernel."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdrift._native.library import Target
from jaxdrift._native.packing import packed
from jaxdrift._native.primitive import Kernel, LoopBounds, native_march

State = TypeVar("State")
Rule = TypeVar("Rule")
Index = Int[Array, ""]


def stage_length(count: int) -> int:
    """About √count, which minimises the memory of reverse mode. A divisor saves compiling a loop for the rest."""
    ideal = max(1, math.isqrt(count))
    divisors = [length for length in range(ideal // 2 + 1, 3 * ideal // 2 + 2) if count % length == 0]
    return min(divisors, key=lambda length: abs(length - ideal), default=ideal)


def staged(count: int) -> int:
    """The least number of steps, from `count` up, that splits into equal stages."""
    return next(steps for steps in itertools.count(count) if steps % stage_length(steps) == 0)


def rule_at(rules: Rule, ends: Int[ArrayLike, " periods"], done: Index) -> Rule:
    """The rule for the step after `done` steps, from a stack with one for each period, which `ends` at these steps."""
    period = 0 if np.size(ends) == 1 else jnp.searchsorted(jnp.asarray(ends).astype(done.dtype), done, side="right")
    return jax.tree.map(lambda leaf: leaf[period], rules)


def march(
    advance: Callable[[State, Index], State], state: State, keep: Sequence[int], *, recompute: bool = True
) -> State:
    """Apply `advance(state, steps_done)` again and again, and stack the states after each number of steps in `keep`.

    `keep` ascends, and its last entry is the number of steps. Reverse mode stores one state for each stage of about
    √steps, and recomputes the rest. With `recompute`, it also recomputes each step from its state alone.
    """
    count, (distinct, places) = keep[-1], np.unique(keep, return_inverse=True)
    if len(distinct) < len(keep):
        return jax.tree.map(lambda stack: stack[places], march(advance, state, distinct.tolist(), recompute=recompute))
    if recompute:
        advance = jax.checkpoint(advance, prevent_cse=False)
    if len(keep) == count + 1 and np.array_equal(keep, np.arange(count + 1)):
        # Every state is a result, so stages would save reverse mode nothing.
        return jax.lax.scan(lambda state, done: (advance(state, done), state), state, jnp.arange(count + 1))[1]

    def step(carry: tuple[State, State | None], done: Index) -> tuple[tuple[State, State | None], None]:
        state, kept = advance(carry[0], done), carry[1]
        if kept is not None:
            # Every step writes to the slot of the next state to keep, so the last write to a slot is the right one.
            slot = jnp.searchsorted(np.asarray(keep), done + 1)
            kept = jax.tree.map(lambda stack, new: stack.at[slot].set(new), kept, state)
        return (state, kept), None

    @functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)
    def stage(length: int, carry: tuple[State, State | None], first: Index) -> tuple[tuple[State, State | None], None]:
        return jax.lax.scan(step, carry, first + jnp.arange(length))

    def repeated(state: State) -> State:
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(keep), *leaf.shape)), state)

    carry: tuple[State, State | None] = state, repeated(state) if len(keep) > 1 else None
    length = stage_length(count)
    rest = count % length
    for firsts, steps in ((np.arange(0, count - rest, length), length), (np.array([count - rest]), rest)):
        if len(firsts) and steps:
            carry, _ = jax.lax.scan(functools.partial(stage, steps), carry, firsts)
    return repeated(carry[0]) if carry[1] is None else carry[1]


def run_loop(
    definition: Callable[[LoopBounds, Array, Rule], Array],
    bounds: LoopBounds,
    initial: Float[Array, "*windows"],
    rules: Rule,
    target: Target | None,
    steps: int,
) -> Float[Array, "*snapshots"]:
    """`definition(bounds, initial, rules)`, by the target's kernel if there is one. `steps` bounds the number of steps.

    `rules` is stacked like `bounds.ends`, and its leaves have the names of the kernel's fields. The definition must
    close over no traced value.
    """
    if target is None:
        return definition(bounds, initial, rules)
    name, coefficients, unpacked = packed(rules, np.shape(bounds.ends), target)

    def from_coefficients(bounds: LoopBounds, initial: Array, coefficients: Array) -> Array:
        return definition(bounds, initial, unpacked(coefficients))

    return native_march(Kernel(target, name, steps, from_coefficients), bounds, initial, coefficients)
