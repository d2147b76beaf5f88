"""A scheme's time steps: when snapshots are kept, and how a schedule of δ is fitted to the steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdrift._core.potential import Request
from jaxdrift._numerics.arrays import EitherArray, Scalar, real
from jaxdrift._numerics.interpolation import lagrange_weights
from jaxdrift._numerics.modules import unchecked
from jaxdrift._numerics.tables import count_below
from jaxdrift.games._schedule import Delta, Schedule, backwards, periods_of


class Timetable(NamedTuple):
    """On each level, periods of equal steps with one δ. `ends` and `keep` count steps back from the deadline: to the
    end of each period, and to each snapshot."""

    keep: Int[np.ndarray, "levels times"]
    ends: Int[EitherArray, "levels periods"]
    durations: Float[Array, "levels periods"]
    deltas: Float[Array, "levels periods"]


def timetable(
    delta: Delta, durations: Array | float, counts: Int[np.ndarray, "levels times"], begin: ArrayLike = 0.0
) -> Timetable:
    """For `counts` steps of these `durations` up to each snapshot, from the time to go `begin` on each level.

    A step in which δ changes takes its mean, so the times of a schedule need not fall on steps, and have derivatives.
    """
    keep = np.cumsum(counts, 1)
    durations = jnp.broadcast_to(durations, keep.shape)
    if not isinstance(delta, Schedule):
        return Timetable(keep, keep, durations, jnp.broadcast_to(delta, keep.shape))
    to_go = backwards(delta, 1)

    def on_level(durations: Array, counts: Array, keep: Array, begin: Scalar) -> tuple[Array, Array, Array]:
        begins = begin + jnp.concatenate([jnp.zeros(1), jnp.cumsum(durations * real(counts))[:-1]])
        # Before the first snapshot and after the last, time runs on at any rate that keeps it out of the steps.
        run = jnp.maximum((begins[None] <= to_go.times[:, None]).sum(1) - 1, 0)
        steps = real(keep - counts)[run] + (to_go.times - begins[run]) / jnp.where(durations > 0, durations, 1)[run]
        periods = periods_of(unchecked(Schedule, times=steps, values=to_go.values), keep)
        return (
            periods.ends,
            durations[jnp.minimum((keep[None] <= periods.firsts[:, None]).sum(1), len(keep) - 1)],
            periods.deltas,
        )

    begins = jnp.broadcast_to(jnp.ravel(begin), len(keep))
    return Timetable(keep, *jax.vmap(on_level)(durations, jnp.asarray(counts), jnp.asarray(keep), begins))


def with_switches(delta: Delta, ends: Float[Array, " steps"], thetas: tuple[float, ...]) -> tuple[Array, Array]:
    """The duration and the δ of each step, once a step also ends at each time of a schedule.

    So that snapshots keep their places, the run up to each gains a step for every switch, most of them of no length.
    """
    if not isinstance(delta, Schedule):
        return jnp.diff(ends, prepend=0.0), jnp.broadcast_to(delta, ends.shape)
    to_go, bounds = backwards(delta, 1), np.array([0, *thetas], ends.dtype)[:, None]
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
    times: Timetable, begin: ArrayLike, cuts: Int[np.ndarray, "levels cuts"], jumps: Float[Array, " jumps"]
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

    keep, ends = (jnp.asarray(part, int) for part in times[:2])
    parts = jax.vmap(on_level)(keep, ends, times.deltas, period_bounds(times, begin), jnp.asarray(cuts, int))
    return Timetable(times.keep, *parts)


# With times="all", snapshots are evenly spaced in √θ, in which the potential stays smooth as it nears the deadline.
_SNAPSHOTS = {1: 96, 2: 32, 3: 16}


def snapshot_thetas(request: Request, dimension: int) -> tuple[float, ...]:
    """The times to go at which snapshots are kept, ascending to 1."""
    if request.times == "all":
        return tuple((np.linspace(0, 1, _SNAPSHOTS[dimension] + 1) ** 2).tolist())
    return tuple(1 - time for time in reversed(request.times) if time < 1)


def snapshot_weights(
    request: Request, thetas: tuple[float, ...], theta: Scalar
) -> tuple[Int[Array, ""], Float[Array, " used"]]:
    """The first snapshot that this time to go needs, and the weights of those from there on."""
    if request.times == "all":
        return lagrange_weights(jnp.sqrt(theta) * (len(thetas) - 1), len(thetas))
    return (np.array(thetas[1:]) + thetas[:-1] < 2 * theta).sum(), jnp.ones(1)
