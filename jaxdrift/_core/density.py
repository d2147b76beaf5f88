"""Where the sheep are under optimal play."""

import abc
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdrift._core.plan import Plan
from jaxdrift._core.problem import Problem
from jaxdrift._core.solution import Solution
from jaxdrift._numerics.arrays import Flag, Scalar, epsilon, is_traced, known, left_to_right, show
from jaxdrift._numerics.checks import Check, Status, Verdict, as_float, enforce, first_failure
from jaxdrift._numerics.failures import nan_gradient_unless, unless_failed
from jaxdrift._numerics.functions import forget_old_code, jit_with_functions
from jaxdrift._numerics.modules import printed
from jaxdrift.losses._base import Loss, takes_time
from jaxdrift.losses._lowering import as_payoff, checked_loss
from jaxdrift.losses._payoff import Payoff


class Flow(eqx.Module):
    """The sheep's mass at each kept time, carried forward by the transpose of the step that takes the potential back.
    A `slot` counts those times from the first."""

    problem: Problem

    @abc.abstractmethod
    def expect(self, loss: Payoff, slot: Int[Array, ""]) -> tuple[Scalar, Flag]:
        """The mean, and whether it is accurate."""

    @abc.abstractmethod
    def on_grid(self, slot: int, offset: Scalar) -> tuple[Float[Array, "*grid d"], Float[Array, "*grid"]]:
        """The nodes, and the distribution on them plus an `offset`, which is NaN for a failed game."""

    def cost(self, slot: int) -> Scalar:
        """The mean running cost that a sheep has paid."""
        return jnp.zeros(())

    def stopped(self, slot: int) -> Scalar:
        return jnp.zeros(())

    def checks(self) -> Iterator[Check]:
        yield from ()


class DensityPlan(NamedTuple):
    """`flow` takes the plan, the potential that it makes, and these times, to the sheep's distribution."""

    plan: Plan
    times: tuple[float, ...]
    flow: Callable[..., Flow]


class Density(eqx.Module):
    """What `density` returns: where the sheep are under optimal play. `t` is one of `times`, and by default the last.

    Attributes:
        status: A code of `Status`; 0 is `OK`.
    """

    status: Int[Array, ""]
    _flow: Flow
    _nan_gradient: Scalar
    _times: tuple[float, ...] = eqx.field(static=True)

    def __repr__(self) -> str:
        return printed("Density", {"times": self.times})

    @property
    def times(self) -> np.ndarray:
        """The kept τ, or rounds."""
        return self._flow.problem.in_own_time(np.array(self._times))

    def expect(self, f: Callable[[Array], ArrayLike], t: float | None = None) -> Float[Array, "..."]:
        """The mean of `f` over the sheep. `f` is a loss, or a function from one point to a number or an array.

        A sheep that has stopped counts where it stopped.
        """
        problem, slot = self._flow.problem, self._slot(t)
        if takes_time(f) and problem.may_stop and problem.rounds is None:
            raise ValueError("a Game's density does not keep when its sheep stopped, so f cannot take the time")
        if callable(f) and not isinstance(f, Loss | type) and not takes_time(f):
            shape = jax.eval_shape(lambda s: jnp.asarray(f(s)), problem.start).shape
            if shape:
                entries = [self.expect(lambda s, i=index: jnp.asarray(f(s))[i], t) for index in np.ndindex(shape)]  # type: ignore[misc]
                return jnp.stack(entries).reshape(shape)
        forget_old_code()
        time = self._times[slot] * (1 if problem.horizon is None else problem.horizon)
        mean, is_accurate = _expect(self, as_payoff(checked_loss(f, problem.dimension), problem.dimension, time), slot)
        message = (
            "the density's grid cannot give this mean to 1%, since f grows too fast, or the grid is too coarse; solve "
            "a game with f for its loss, or give density a solvers.HighOrder with more points"
        )
        enforce([Check(is_accurate, message, Status.TOLERANCE_NOT_MET)])
        return mean

    def cost(self, t: float | None = None) -> Scalar:
        """The mean running cost paid by then. At the end, it and the mean loss add up to the value."""
        return unless_failed(self.status == Status.OK, self._flow.cost(self._slot(t)), self._nan_gradient)

    def stopped(self, t: float | None = None) -> Scalar:
        """The share of the sheep whose game has ended before then."""
        return unless_failed(self.status == Status.OK, self._flow.stopped(self._slot(t)), self._nan_gradient)

    def on_grid(self, t: float | None = None) -> tuple[Float[Array, "*grid"], Float[Array, "*grid"]]:
        """Nodes, and the probability of each in a discrete game, or the density at each in a continuous one.

        It is of the sheep that still play. For d ≥ 2 the nodes have a last axis of coordinates.
        """
        failure = unless_failed(self.status == Status.OK, jnp.zeros(()), self._nan_gradient)
        nodes, values = self._flow.on_grid(self._slot(t), failure)
        return (nodes, values) if nodes.shape[-1] > 1 else left_to_right(nodes, values)

    def _slot(self, t: float | None) -> int:
        if self.status.ndim:
            raise ValueError("this is a batch of densities; query it under jax.vmap, as it was made")
        if t is None:
            return len(self._times) - 1
        if is_traced(self._flow.problem.horizon):
            raise ValueError("a density whose horizon is traced or differentiated answers only at the end; leave t out")
        time, times = known(as_float(t, "t", ndim=(0,))), self.times
        if time is None or not abs(times - time).min() <= 4 * epsilon() * times[-1]:
            raise ValueError(f"t = {t} is not among the kept times {show(times)}; pass times=[...] to density")
        return int(np.argmin(abs(times - time)))


@jit_with_functions
def _expect(density: Density, loss: Payoff, slot: Int[Array, ""]) -> tuple[Scalar, Flag]:
    mean, is_accurate = density._flow.expect(loss, slot)
    ok = (density.status == Status.OK) & is_accurate
    nan_gradient = density._nan_gradient + nan_gradient_unless(is_accurate, mean)
    return unless_failed(ok, mean, nan_gradient), is_accurate | (density.status != Status.OK)


@functools.partial(jit_with_functions, static_argnums=0)
def density_of(planned: DensityPlan, solution: Solution, problem: Problem) -> tuple[Density, Verdict]:
    flow = planned.flow(planned.plan, solution._solved, planned.times)
    status = jnp.where(solution.status == Status.OK, first_failure(flow.checks()), solution.status)
    nan_gradient = nan_gradient_unless(status == Status.OK, problem)
    return Density(status, flow, nan_gradient, planned.times), Verdict.of(flow.checks())
