"""The time loop that all schemes share, in JAX and in a native kernel."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from jaxdrift._native.packing import field_names, packed
from jaxdrift._native.primitive import Kernel, LoopBounds, native_march
from jaxdrift._native.target import Target
from jaxdrift._numerics.arrays import EitherArray, Scalar, real
from jaxdrift._numerics.platforms import by_platform
from jaxdrift._numerics.tables import count_below
from jaxdrift.games._terms import Constant, Scheduled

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
    keep: Sequence[int] | EitherArray,
    count: int | None = None,
    *,
    recompute: bool = True,
    is_cheap: bool = False,
) -> State:
    """Apply `advance(state, steps_done)` again and again, and stack the states after each number of steps in `keep`.

    `keep` ascends, and its last entry is the number of steps. If it is traced, no two are equal and `count` is that
    number. Reverse mode stores one state for each stage of about √steps, and recomputes the rest. With `recompute`, it
    also recomputes each step from its state alone.
    A step that `is_cheap` takes only a launch or two, and a GPU's loop is then unrolled.
    """
    if not isinstance(keep, jax.Array):
        keep, count = np.asarray(keep), int(keep[-1])
        distinct, places = np.unique(keep, return_inverse=True)
        if len(distinct) < len(keep):
            stacks = march(advance, state, distinct, recompute=recompute, is_cheap=is_cheap)
            return jax.tree.map(lambda stack: stack[places], stacks)
    assert count is not None
    if recompute:
        advance = jax.checkpoint(advance, prevent_cse=False)
    loop = functools.partial(_march, advance, state, keep, count)
    return by_platform(loop, cpu=1, gpu=_STEPS_IN_A_TURN_ON_GPU if is_cheap else 1)


def _march(advance: Callable[[State, Index], State], state: State, keep: EitherArray, count: int, unroll: int) -> State:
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


class Timetable(NamedTuple):
    """On each level, periods of equal steps with one δ. `ends` and `keep` count steps back from the deadline: to the
    end of each period, and to each snapshot. The last of those is `steps`, which is never traced."""

    steps: Int[np.ndarray, " levels"]
    keep: Int[EitherArray, "levels times"]
    ends: Int[EitherArray, "levels periods"]
    durations: Float[Array, "levels periods"]
    deltas: Float[Array, "levels periods"]


def timetable(
    delta: Constant | Scheduled,
    durations: Array | float,
    counts: Int[EitherArray, "levels times"],
    begin: ArrayLike = 0.0,
    totals: Int[np.ndarray, " levels"] | None = None,
) -> Timetable:
    """For `counts` steps of these `durations` up to each snapshot, from the time to go `begin` on each level.

    A step in which δ changes takes its mean, so the times of a schedule need not fall on steps, and have derivatives.
    Traced counts come with their `totals`.
    """
    keep = counts.cumsum(1)
    totals = np.sum(counts, 1) if totals is None else totals
    durations = jnp.broadcast_to(durations, keep.shape)
    if isinstance(delta, Constant):
        return Timetable(totals, keep, keep, durations, jnp.broadcast_to(delta.value, keep.shape))
    to_go = delta.backwards(1)

    def on_level(durations: Array, counts: Array, keep: Array, begin: Scalar) -> tuple[Array, Array, Array]:
        begins = begin + jnp.concatenate([jnp.zeros(1), jnp.cumsum(durations * real(counts))[:-1]])
        # Before the first snapshot and after the last, time runs on at any rate that keeps it out of the steps.
        run = jnp.maximum((begins[None] <= to_go.times[:, None]).sum(1) - 1, 0)
        steps = real(keep - counts)[run] + (to_go.times - begins[run]) / jnp.where(durations > 0, durations, 1)[run]
        periods = Scheduled(steps, to_go.values).periods(keep)
        return (
            periods.ends,
            durations[jnp.minimum((keep[None] <= periods.firsts[:, None]).sum(1), len(keep) - 1)],
            periods.deltas,
        )

    begins = jnp.broadcast_to(jnp.ravel(begin), len(keep))
    return Timetable(totals, keep, *jax.vmap(on_level)(durations, jnp.asarray(counts), jnp.asarray(keep), begins))


def with_switches(
    delta: Constant | Scheduled, ends: Float[Array, " steps"], thetas: tuple[float, ...]
) -> tuple[Array, Array]:
    """The duration and the δ of each step, once a step also ends at each time of a schedule.

    So that snapshots keep their places, the run up to each gains a step for every switch, most of them of no length.
    """
    if isinstance(delta, Constant):
        return jnp.diff(ends, prepend=0.0), jnp.broadcast_to(delta.value, ends.shape)
    to_go, bounds = delta.backwards(1), np.array([0, *thetas], ends.dtype)[:, None]
    is_inside = (to_go.times[None] > bounds[:-1]) & (to_go.times[None] <= bounds[1:])
    added = jnp.where(is_inside, to_go.times[None], jnp.where(to_go.times[None] > bounds[1:], bounds[1:], bounds[:-1]))
    merged = jnp.concatenate([added.ravel(), ends])
    order = jnp.argsort(jax.lax.stop_gradient(merged), stable=True)
    switches = jnp.pad(is_inside.ravel(), (0, len(ends)))[order].astype(int)
    passed = count_below(to_go.times, jnp.zeros(()), or_at=True) + jnp.cumsum(switches) - switches
    return jnp.diff(merged[order], prepend=0.0), to_go.values[passed]


def period_bounds(times: Timetable, begin: ArrayLike = 0.0) -> Float[Array, "levels bounds"]:
    """The time to go at the beginning of the first period, and at the end of each."""
    lengths = times.durations * real(jnp.diff(jnp.asarray(times.ends), prepend=0))
    return jnp.reshape(begin, (-1, 1)) + jnp.pad(jnp.cumsum(lengths, 1), ((0, 0), (1, 0)))


def subdivided(
    times: Timetable, begin: ArrayLike, cuts: Shaped[EitherArray, "levels cuts"], jumps: Float[Array, " jumps"]
) -> Timetable:
    """With periods that also end after the steps in `cuts`, and at each of the times to go in `jumps`. The steps beside
    a jump stretch to meet it, unless it is within a step of a snapshot."""

    def on_level(keep: Array, ends: Array, deltas: Array, bounds: Array, cuts: Array) -> tuple[Array, Array, Array]:
        steps = real(jnp.pad(ends, (1, 0)))
        at_jumps = jnp.round(jnp.interp(jumps, jax.lax.stop_gradient(bounds), steps)).astype(int)
        merged = jnp.sort(jnp.concatenate([jnp.zeros(1, int), ends, cuts, at_jumps]))
        is_jump = (merged[:, None] == at_jumps[None]) & ((merged[:, None] != keep[None]).all(1) & (merged > 0))[:, None]
        moved = jnp.where(is_jump, jumps[None], 0).max(1, initial=0)
        moments = jnp.where(is_jump.any(1), moved, jnp.interp(real(merged), steps, bounds))
        parents = jnp.minimum(count_below(ends, merged[:-1], or_at=True), len(ends) - 1)
        return merged[1:], jnp.diff(moments) / real(jnp.maximum(jnp.diff(merged), 1)), deltas[parents]

    keep, ends = (jnp.asarray(part, int) for part in (times.keep, times.ends))
    parts = jax.vmap(on_level)(keep, ends, times.deltas, period_bounds(times, begin), jnp.asarray(cuts, int))
    return Timetable(times.steps, times.keep, *parts)
