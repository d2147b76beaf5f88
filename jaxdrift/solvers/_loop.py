"""The time loop that all solvers share."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

State = TypeVar("State")
Index = Int[Array, ""]


def stage_length(count: int) -> int:
    """About √count, which minimises the memory of reverse mode. A divisor saves compiling a loop for the rest."""
    ideal = max(1, math.isqrt(count))
    divisors = [length for length in range(ideal // 2 + 1, 3 * ideal // 2 + 2) if count % length == 0]
    return min(divisors, key=lambda length: abs(length - ideal), default=ideal)


def staged(count: int) -> int:
    """The least number of steps, from `count` up, that splits into equal stages."""
    return next(steps for steps in itertools.count(count) if steps % stage_length(steps) == 0)


def march(
    advance: Callable[[State, Index], State],
    state: State,
    keep: Sequence[int],
    before_stage: Callable[[State, Index], State] = lambda state, _: state,
    leap: Callable[[State, int], State] | None = None,
    recompute: bool = True,
) -> State:
    """Apply `advance(state, steps_done)` again and again, and stack the states after each number of steps in `keep`.

    `keep` ascends, and its last entry is the number of steps. Reverse mode stores one state for each stage of about
    √steps, and recomputes the rest. `leap(state, steps)` does a whole stage at once, where no state within it is kept.
    With `recompute`, reverse mode also recomputes each step, which is faster than storing many intermediate arrays.
    """
    count = keep[-1]
    if recompute:
        advance = jax.checkpoint(advance, prevent_cse=False)
    keep_every, keep_some = len(keep) == count + 1, 1 < len(keep) <= count
    # Every step writes to the slot of the next state to keep, so the last write to a slot is the right one.
    slots = np.searchsorted(keep, np.arange(1, count + 1)) if keep_some else None

    def step(carry: tuple[State, Any], done: Index) -> tuple[tuple[State, Any], Any]:
        state, kept = advance(carry[0], done), carry[1]
        if keep_some:
            kept = jax.tree.map(lambda stack, new: stack.at[jnp.asarray(slots)[done]].set(new), kept, state)
        return (state, kept), (state if keep_every else None)

    def stages(carry: tuple[State, Any], firsts: np.ndarray, length: int) -> tuple[tuple[State, Any], Any]:
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def stage(carry: tuple[State, Any], first: Index) -> tuple[tuple[State, Any], Any]:
            state = before_stage(carry[0], first)
            if leap is not None and len(keep) == 1:
                return (leap(state, length), None), None
            return jax.lax.scan(step, (state, carry[1]), first + jnp.arange(length))

        carry, states = jax.lax.scan(stage, carry, firsts)
        return carry, jax.tree.map(lambda stack: stack.reshape(-1, *stack.shape[2:]), states)

    def repeated(state: State, times: int) -> State:
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (times, *leaf.shape)), state)

    carry: tuple[State, Any] = state, repeated(state, len(keep)) if keep_some else None
    history = [repeated(state, 1)]
    length = stage_length(count)
    rest = count % length
    for firsts, steps in ((np.arange(0, count - rest, length), length), (np.array([count - rest]), rest)):
        if len(firsts) and steps:
            carry, states = stages(carry, firsts, steps)
            history.append(states)
    if keep_every:
        return jax.tree.map(lambda *stacks: jnp.concatenate(stacks), *history)
    return carry[1] if keep_some else repeated(carry[0], 1)
