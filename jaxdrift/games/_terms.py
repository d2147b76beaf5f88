"""A coefficient as solvers see it: a constant, a schedule or a function, behind one interface."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from jaxdrift._numerics.arrays import Count, EitherArray, Point, Scalar, Shape, eagerly, float_type, peek, real
from jaxdrift._numerics.functions import Function
from jaxdrift._numerics.tables import count_below

Inputs = frozenset[str | int]


class Term(eqx.Module):
    """A coefficient of the equation.

    Attributes:
        is_function: Whether it is the user's function. A constant or a schedule keeps the fast kernels.
        reads: Which of "s" and "t" a function depends on. It may have `jumps` in some, and jumps or `kinks` in more.
    """

    is_function: ClassVar[bool] = False
    reads: ClassVar[Inputs] = frozenset()
    jumps: ClassVar[Inputs] = frozenset()
    kinks: ClassVar[Inputs] = frozenset()

    @abc.abstractmethod
    def __call__(self, point: Point, time: Scalar) -> Float[Array, "*shape"]: ...

    def sample(self, points: Float[Array, "*batch d"], time: Scalar) -> Float[Array, "..."]:
        """The values at many points, after their axes."""
        values = jax.vmap(self.__call__, (0, None))(points.reshape(-1, points.shape[-1]), time)
        return values.reshape(points.shape[:-1] + values.shape[1:])

    def near(self, point: Float[EitherArray, " d"], deadline: Count) -> "Constant | Scheduled":
        """Itself, unless it is a function. Then it is its mean over time at the point, for what only needs its size."""
        return self  # type: ignore[return-value]

    @property
    def switches(self) -> int:
        """How many times a schedule changes."""
        return 0


class Constant(Term):
    """A number or an array. The methods that it shares with `Scheduled` are for δ, and are described there."""

    value: Float[Array, "*shape"]

    @property
    def shape(self) -> Shape:
        return self.value.shape

    def __call__(self, point: Point, time: Scalar) -> Float[Array, "*shape"]:
        return jnp.asarray(self.value)

    def peak(self) -> Scalar:
        return self.value

    def to_go(self, theta: Scalar | float) -> Scalar:
        return self.value * theta

    def step_means(self, steps: Int[ArrayLike, "*steps"]) -> Scalar:
        return self.value

    def last_rounds_first(self, rounds: Count) -> "Periods":
        return Periods(jnp.reshape(rounds, 1), jnp.reshape(self.value, 1))

    def extremes(self, rounds: Count) -> tuple[EitherArray, EitherArray]:
        return peek(self.value), peek(self.value)


class Periods(NamedTuple):
    """Runs of steps, some of them empty, with one δ each. `ends` counts the steps up to the end of each."""

    ends: Int[Array, " periods"]
    deltas: Float[Array, " periods"]

    @property
    def firsts(self) -> Int[Array, " periods"]:
        return jnp.concatenate([jnp.zeros(1, self.ends.dtype), self.ends[:-1]])


class Scheduled(Term):
    """A δ that is `values[i]` from `times[i − 1]` to `times[i]`."""

    times: Float[Array, " switches"]
    values: Float[Array, " periods"]

    def __call__(self, point: Point, time: Scalar) -> Scalar:
        return jnp.asarray(self.values)[(self.times <= time).sum()]

    @property
    def switches(self) -> int:
        return np.size(self.times)

    def peak(self) -> Scalar:
        """The largest δ."""
        return self.values.max()

    def to_go(self, theta: Scalar | float) -> Scalar:
        """The integral of δ from τ = 1 − θ to 1."""
        # Every term is positive. A sum over the jumps in δ would cancel, and drift in float32.
        edges = jnp.concatenate([jnp.reshape(1 - theta, 1), jnp.where(self.times > 1 - theta, self.times, 1 - theta)])
        return (self.values * jnp.diff(edges, append=1.0)).sum()

    def step_means(self, steps: Int[ArrayLike, "*steps"]) -> Float[Array, "*steps"]:
        """The mean of δ from each of these whole times to the next."""
        whole = jnp.floor(jax.lax.stop_gradient(self.times))
        # Each switch adds to its own step the share of its jump that follows. Differences of an integral would cancel.
        parts = jnp.concatenate([jnp.zeros(1), jnp.cumsum(jnp.diff(self.values) * (whole + 1 - self.times))])
        before, within = (count_below(whole, real(jnp.asarray(steps)), or_at=or_at) for or_at in (False, True))
        return self.values[before] + (parts[within] - parts[before])

    def backwards(self, end: Scalar | float) -> "Scheduled":
        """The schedule in the time that is left until `end`."""
        return Scheduled(end - self.times[::-1], self.values[::-1])

    def periods(self, stops: Int[ArrayLike, " stops"]) -> Periods:
        """For times that count steps. A period also ends at each of the `stops`, and the last of those is the end."""
        stops = jnp.asarray(stops, int)
        whole = jnp.clip(jnp.floor(jax.lax.stop_gradient(self.times)), -1, real(stops[-1])).astype(int)
        ends = jnp.sort(jnp.clip(jnp.concatenate([whole, whole + 1, stops]), 0, stops[-1]))
        # An empty period at the end takes the last step's δ, so that every δ here is one that is played.
        firsts = jnp.minimum(Periods(ends, self.values).firsts, stops[-1] - 1)
        return Periods(ends, self.step_means(firsts))

    def last_rounds_first(self, rounds: Count) -> Periods:
        """The runs of rounds with one δ, from the last round to the first."""
        return self.backwards(real(rounds)).periods(jnp.reshape(rounds, 1))

    def extremes(self, rounds: Count) -> tuple[EitherArray, EitherArray]:
        """The least and the largest δ of any round; in NumPy if they are known."""
        deltas = peek(eagerly(_played_deltas, jax.tree.map(peek, self), rounds))
        return deltas.min(), deltas.max()


@jax.jit
def _played_deltas(schedule: Scheduled, rounds: Count) -> Float[Array, " periods"]:
    return schedule.periods(jnp.reshape(rounds, 1)).deltas


class FunctionTerm(Term):
    """The user's function, of a point in this `dimension` and a time. `jumps` also has the places of those of its
    leaves that may move one."""

    function: Any
    dimension: int = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)
    reads: Inputs = eqx.field(static=True)  # type: ignore[misc]
    jumps: Inputs = eqx.field(static=True)  # type: ignore[misc]
    kinks: Inputs = eqx.field(static=True)  # type: ignore[misc]
    is_function: ClassVar[bool] = True

    @classmethod
    def of(cls, code: Callable[..., Array], part: PyTree, *, dimension: int) -> "FunctionTerm":
        """`code(part, point, time)`, traced."""
        function = Function.of(code, part, s=np.ones(dimension, float_type()), t=np.ones((), float_type()))
        shape, (reads, jumps, kinks) = function.program.results.shape, function.program.dependence
        return cls(function=function, dimension=dimension, shape=shape, reads=reads, jumps=jumps, kinks=kinks)

    def __call__(self, point: Point, time: Scalar) -> Float[Array, "*shape"]:
        return self.function(point, time)

    def near(self, point: Float[EitherArray, " d"], deadline: Count) -> Constant:
        shares = np.arange(0.5, 16) / 16 if "t" in self.reads else np.array([0.5])
        times = jnp.asarray(deadline, float) * shares
        return Constant(jax.vmap(self.function, (None, 0))(jnp.asarray(point), times).mean(0))

    def arrays_that_move_jumps(self) -> list[Array]:
        return [leaf for place, leaf in enumerate(jax.tree.leaves(self)) if place in self.jumps]
