"""A game with one diffusion, as a problem of control: φ is the least mean payoff over all drifts of size δ.

Here a place x is measured from the start, in units that make the noise a standard Brownian motion, and a slope is
the gradient of φ in x. They are in float32, whose rounding is far below the error of sampling. Paths lie along the
last axis.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.linalg import helmert

from jaxdrift._core.problem import Problem
from jaxdrift._numerics.arrays import Scalar, float_type
from jaxdrift.games._terms import Term

Vectors = Float[Array, "axes paths"]
AlongPaths = Float[Array, "times axes paths"]
PerStep = Float[Array, "steps paths"]
Times = Float[np.ndarray | Array, " times"]


def as_float32(array: Array | np.ndarray) -> Array:
    return jnp.asarray(array, jnp.float32)


def times_of(steps: int) -> Times:
    """Steps are short at both ends, where the best direction turns fastest."""
    return (1 - np.cos(np.pi * np.arange(steps + 1) / steps)) / 2


def ends_of_steps(times: Times) -> tuple[Float[Array, " steps"], Float[Array, " steps"]]:
    return jnp.asarray(times[:-1]), jnp.asarray(times[1:])


class Control(eqx.Module):
    """A position is the start plus `spread` @ x. Functions of time are asked at the share `phase` of each step."""

    problem: Problem
    spread: Float[Array, "d axes"]
    inverse: Float[Array, "axes d"]
    phase: Scalar | float = 0.5

    @classmethod
    def of(cls, problem: Problem) -> "Control":
        if problem.is_symmetric:
            # Only the differences of the scores count.
            basis = as_float32(helmert(problem.dimension))
            return cls(problem, basis.T / math.sqrt(problem.dimension), basis * math.sqrt(problem.dimension))
        return cls(problem, as_float32(problem.noise.spread), as_float32(jnp.linalg.inv(problem.noise.spread)))

    def positions(self, places: Float[Array, "*times axes paths"]) -> Float[Array, "*times paths d"]:
        moves = jnp.einsum("da,...ap->...pd", self.spread, places).astype(float_type())
        return moves + jnp.broadcast_to(self.problem.origin, moves.shape)

    def sides(self, places: Vectors) -> list[Float[Array, "sides paths"]]:
        return [as_float32(each) for each in jax.vmap(self.problem.loss.sides, 0, 1)(self.positions(places))]

    def weights(self, slopes: Vectors) -> Float[Array, "d paths"]:
        return -self.inverse.T @ slopes

    def velocities(self, slopes: Vectors, positions: Float[Array, "paths d"], begin: Scalar, end: Scalar) -> Vectors:
        """The sheep's drift during a step, against these slopes. It is NaN where δ is negative."""
        problem, weights = self.problem, jax.lax.stop_gradient(self.weights(slopes))

        def at_each(coefficient: Term) -> Array:
            return as_float32(coefficient.sample(positions, begin + self.phase * (end - begin))).T

        if problem.delta.is_function:
            delta = jnp.where((each := at_each(problem.delta)[None]) >= 0, each, jnp.nan)
        else:
            delta = as_float32(
                (problem.scheduled_delta.to_go(1 - begin) - problem.scheduled_delta.to_go(1 - end)) / (end - begin)
            )
        drifts = delta * as_float32(jax.vmap(problem.norm.gradient, 1, 1)(weights))
        if problem.drift is not None:
            drifts += at_each(problem.drift).reshape(drifts.shape)
        return self.inverse @ drifts

    def survivals(self, times: Times) -> Float[Array, " times"]:
        """The chance that the game has not stopped."""
        return jnp.ones(len(times)) if self.problem.rate is None else jnp.exp(-self.problem.rate * times)

    def payments(self, positions: Float[Array, "times paths d"], times: Times, blur: float = 0.0) -> PerStep:
        """What each step adds to the payoff, by the trapezoid rule. The last includes the final loss. A `blur`, in
        deviations, gives a jump of the loss a derivative."""
        problem, survivals = self.problem, self.survivals(times)[:, None]

        def losses(positions: Array) -> Array:
            if not blur:
                return problem.loss.sample(positions)
            flat, spread = positions.reshape(-1, problem.dimension), jax.lax.stop_gradient(self.spread)
            return problem.loss.blurred(flat, blur * spread.astype(float_type())).reshape(positions.shape[:-1])

        paid = jnp.zeros((len(times) - 1, positions.shape[1])).at[-1].set(survivals[-1] * losses(positions[-1]))
        if problem.rate is not None:
            paid -= jnp.diff(survivals, axis=0) * ((each := losses(positions))[1:] + each[:-1]) / 2
        if problem.running_cost is not None:
            costs, now = jax.vmap(problem.running_cost.sample), self.phase * jnp.diff(times) + times[:-1]
            both_ends = costs(positions[:-1], now) + costs(positions[1:], now)
            paid += (jnp.diff(times) * self.survivals(now))[:, None] * both_ends / 2
        return paid
