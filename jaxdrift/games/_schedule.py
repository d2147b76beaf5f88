"""A drift δ that changes with time."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdrift._numerics.arrays import Numbers, Scalar, peek, real, show
from jaxdrift._numerics.checks import Check, GameError, Status, as_float, enforce, finite, require
from jaxdrift._numerics.modules import Printable, unchecked
from jaxdrift._numerics.tables import count_below
from jaxdrift.games._coefficients import Coefficient

MOST_SWITCHES = 100_000


class Schedule(Printable):
    """A `delta` that is `values[i]` from `times[i − 1]` to `times[i]`, so there is one more value than times.

    Times are τ in a `Game`, and rounds in a `DiscreteGame`. A round in which δ changes gets its mean.
    """

    times: Float[Array, " switches"]
    values: Float[Array, " periods"]

    def __init__(self, times: Numbers, values: Numbers):
        self.times = as_float(times, "times", ndim=(0, 1), shape=lambda shape: shape or (1,))
        self.values = as_float(values, "values", ndim=(1,))
        if len(self.values) != len(self.times) + 1:
            raise GameError(f"values needs one more entry than the {len(self.times)} times, not {len(self.values)}")
        if len(self.times) > MOST_SWITCHES:
            raise GameError(f"a Schedule has at most {MOST_SWITCHES:,} times", Status.TOO_LARGE)
        enforce(self._checks())

    def _checks(self) -> Iterator[Check]:
        yield from finite(times=self.times, delta=self.values)
        yield require("delta", self.values, lambda x: x >= 0, "at least 0")
        yield require("times", self.times, lambda x: x >= 0, "at least 0")
        times = peek(self.times)
        yield Check((times[1:] >= times[:-1]).all(), lambda: f"times must ascend, but is {show(self.times)}")


Delta = Scalar | Schedule


def as_delta(delta: Schedule | ArrayLike) -> Delta:
    return delta if isinstance(delta, Schedule) else as_float(delta, "delta", ndim=(0,))


def values_of(delta: Delta) -> Float[Array, "*periods"]:
    return delta.values if isinstance(delta, Schedule) else delta


def switches(delta: Delta | Coefficient) -> int:
    return np.size(delta.times) if isinstance(delta, Schedule) else 0


def batch_shape(delta: Delta | Coefficient) -> tuple[int, ...]:
    """The leading axes that `vmap` has given δ, as far as it shows them."""
    if isinstance(delta, Coefficient):
        return ()
    return np.shape(delta.values)[:-1] if isinstance(delta, Schedule) else np.shape(delta)


def peak(delta: Delta) -> Scalar:
    """The largest δ."""
    return delta.values.max() if isinstance(delta, Schedule) else delta


def without_drift(delta: Delta | Coefficient) -> Schedule | Coefficient | np.ndarray:
    """A δ with the same structure that any steps can meet. A function is not checked until it is solved."""
    if isinstance(delta, Coefficient):
        return delta
    zero = np.zeros_like(values_of(delta))
    return unchecked(Schedule, times=delta.times, values=zero) if isinstance(delta, Schedule) else zero


def stretched(delta: Delta, factor: Scalar | int) -> Delta:
    """The same drift in all, over a time that is `factor` times as long."""
    if isinstance(delta, Schedule):
        return unchecked(Schedule, times=delta.times * factor, values=delta.values / factor)
    return delta / factor


def backwards(schedule: Schedule, end: Scalar | float) -> Schedule:
    """The schedule in the time that is left until `end`."""
    return unchecked(Schedule, times=end - schedule.times[::-1], values=schedule.values[::-1])


def at_time(delta: Delta, time: Scalar) -> Scalar:
    """δ just after this time."""
    return delta.values[(delta.times <= time).sum()] if isinstance(delta, Schedule) else delta


def drift_to_go(delta: Delta, theta: Scalar) -> Scalar:
    """The integral of δ from τ = 1 − θ to 1."""
    if not isinstance(delta, Schedule):
        return delta * theta
    # Every term is positive. A sum over the jumps in δ would cancel, and drift in float32.
    edges = jnp.concatenate([jnp.reshape(1 - theta, 1), jnp.where(delta.times > 1 - theta, delta.times, 1 - theta)])
    return (delta.values * jnp.diff(edges, append=1.0)).sum()


def step_means(delta: Delta, steps: Int[ArrayLike, "*steps"]) -> Float[Array, "*steps"]:
    """The mean of δ from each of these whole times to the next."""
    if not isinstance(delta, Schedule):
        return delta
    whole = jnp.floor(jax.lax.stop_gradient(delta.times))
    # Each switch adds to its own step the share of its jump that follows it. Differences of an integral would cancel.
    parts = jnp.concatenate([jnp.zeros(1), jnp.cumsum(jnp.diff(delta.values) * (whole + 1 - delta.times))])
    before, within = (count_below(whole, real(jnp.asarray(steps)), or_at=or_at) for or_at in (False, True))
    return delta.values[before] + (parts[within] - parts[before])


class Periods(NamedTuple):
    """Runs of steps, some of them empty, with one δ each. `ends` counts the steps up to the end of each."""

    ends: Int[Array, " periods"]
    deltas: Float[Array, " periods"]

    @property
    def firsts(self) -> Int[Array, " periods"]:
        return jnp.concatenate([jnp.zeros(1, self.ends.dtype), self.ends[:-1]])


def periods_of(schedule: Schedule, stops: Int[ArrayLike, " stops"]) -> Periods:
    """For a schedule whose times count steps. A period also ends at each of the `stops`, and the last is the end."""
    stops = jnp.asarray(stops, int)
    whole = jnp.clip(jnp.floor(jax.lax.stop_gradient(schedule.times)), -1, real(stops[-1])).astype(int)
    ends = jnp.sort(jnp.clip(jnp.concatenate([whole, whole + 1, stops]), 0, stops[-1]))
    # An empty period at the end takes the last step's δ, so that every δ here is one that is played.
    firsts = jnp.minimum(Periods(ends, schedule.values).firsts, stops[-1] - 1)
    return Periods(ends, step_means(schedule, firsts))
