"""The time steps of a stack of grids, and the δ of each."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._games.schedule import Delta, Schedule, backwards, periods_of
from jaxdrift._validation.arrays import Scalar, real
from jaxdrift._validation.fields import unchecked


class Timetable(NamedTuple):
    """On each level, periods of equal steps with one δ. `ends` and `keep` count steps back from the deadline: to the
    end of each period, and to each snapshot."""

    keep: Int[np.ndarray, "levels times"]
    ends: Int[Any, "levels periods"]
    durations: Float[Array, "levels periods"]
    deltas: Float[Array, "levels periods"]


def timetable(
    delta: Delta, durations: Float[Array, "levels times"], counts: Int[np.ndarray, "levels times"], begin: Any = 0.0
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
