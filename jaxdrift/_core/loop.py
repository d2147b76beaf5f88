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

from jaxdrift._native.packing import field_names, packed
from jaxdrift._native.primitive import Kernel, LoopBounds, native_march
from jaxdrift._native.target import Target
from jaxdrift._numerics.platforms import by_platform
from jaxdrift._numerics.tables import count_below

State = TypeVar("State")
Rule = TypeVar("Rule")
Index = Int[Array, ""]

# On a GPU, each turn of a loop costs a launch for its counter, and one to copy the state back.
_STEPS_IN_A_TURN_ON_GPU = 10
_SMALL_STACK = 256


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
    period = 0 if np.size(ends) == 1 else count_below(jnp.asarray(ends).astype(done.dtype), done, or_at=True)
    return jax.tree.map(lambda leaf: leaf[period], rules)


def march(
    advance: Callable[[State, Index], State],
    state: State,
    keep: Sequence[int],
    *,
    recompute: bool = True,
    is_cheap: bool = False,
) -> State:
    """Apply `advance(state, steps_done)` again and again, and stack the states after each number of steps in `keep`.

    `keep` ascends, and its last entry is the number of steps. Reverse mode stores one state for each stage of about
    √steps, and recomputes the rest. With `recompute`, it also recomputes each step from its state alone.
    A step that `is_cheap` takes only a launch or two, and a GPU's loop is then unrolled.
    """
    distinct, places = np.unique(keep, return_inverse=True)
    if len(distinct) < len(keep):
        stacks = march(advance, state, distinct.tolist(), recompute=recompute, is_cheap=is_cheap)
        return jax.tree.map(lambda stack: stack[places], stacks)
    if recompute:
        advance = jax.checkpoint(advance, prevent_cse=False)
    loop = functools.partial(_march, advance, state, np.asarray(keep))
    return by_platform(loop, cpu=1, gpu=_STEPS_IN_A_TURN_ON_GPU if is_cheap else 1)


def _march(advance: Callable[[State, Index], State], state: State, keep: np.ndarray, unroll: int) -> State:
    count = int(keep[-1])
    if len(keep) == count + 1:
        # Every state is a result, so stages would save reverse mode nothing.
        return jax.lax.scan(
            lambda state, done: (advance(state, done), state), state, jnp.arange(count + 1), unroll=unroll
        )[1]

    def step(carry: tuple[State, State | None], now: tuple[Index, Index]) -> tuple[tuple[State, State | None], None]:
        (state, kept), (done, slot) = carry, now
        state = advance(state, done)
        if kept is not None:
            kept = jax.tree.map(functools.partial(_written, slot), kept, state)
        return (state, kept), None

    @functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=0)
    def stage(length: int, carry: tuple[State, State | None], first: Index) -> tuple[tuple[State, State | None], None]:
        # Every step writes to the slot of the next state to keep, so the last write to a slot is the right one.
        steps = first + jnp.arange(length)
        return jax.lax.scan(step, carry, (steps, count_below(jnp.asarray(keep), steps + 1)), unroll=unroll)

    def repeated(state: State) -> State:
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(keep), *leaf.shape)), state)

    carry: tuple[State, State | None] = state, repeated(state) if len(keep) > 1 else None
    length = stage_length(count)
    rest = count % length
    for firsts, steps in ((np.arange(0, count - rest, length), length), (np.array([count - rest]), rest)):
        if len(firsts) and steps:
            carry, _ = jax.lax.scan(functools.partial(stage, steps), carry, firsts)
    return repeated(carry[0]) if carry[1] is None else carry[1]


def _written(slot: Index, stack: Array, entry: Array) -> Array:
    if stack.size > _SMALL_STACK:
        return stack.at[slot].set(entry)
    # A choice between old and new entries fuses with its neighbours, where an update in place is a launch of its own.
    return jnp.where(jax.lax.broadcasted_iota(slot.dtype, stack.shape, 0) == slot, entry[None], stack)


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
    name, coefficients, unpacked = packed(rules, np.shape(bounds.ends))

    def from_coefficients(bounds: LoopBounds, initial: Array, coefficients: Array) -> Array:
        return definition(bounds, initial, unpacked(coefficients))

    kernel = Kernel(target, name, steps, from_coefficients, field_names(rules))
    return native_march(kernel, bounds, initial, coefficients)
