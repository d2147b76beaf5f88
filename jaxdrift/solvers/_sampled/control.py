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
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.linalg import helmert

from jaxdrift._core.problem import Problem
from jaxdrift._numerics.arrays import Scalar, float_type
from jaxdrift.games._terms import Term

Vectors = Float[Array, "axes paths"]
AlongPaths = Float[Array, "times axes paths"]
PerStep = Float[Array, "steps paths"]
StepVectors = Float[Array, "steps axes paths"]
Devices = tuple[jax.Device, ...]
Times = Float[np.ndarray | Array, " times"]


def as_float32(array: Array | np.ndarray) -> Array:
    return jnp.asarray(array, jnp.float32)


def times_of(steps: int) -> Times:
    """Steps are short at both ends, where the best direction turns fastest."""
    return (1 - np.cos(np.pi * np.arange(steps + 1) / steps)) / 2


def ends_of_steps(times: Times) -> tuple[Float[Array, " steps"], Float[Array, " steps"]]:
    return jnp.asarray(times[:-1]), jnp.asarray(times[1:])


class Control(eqx.Module):
    """A game in the form that is simulated.

    Attributes:
        spread: A position is the start plus `spread` @ x, and `inverse` takes it back.
        devices: Those among which the paths are divided.
        phase: The share of each step at which functions of time are asked.
    """

    problem: Problem
    spread: Float[Array, "d axes"]
    inverse: Float[Array, "axes d"]
    devices: Devices = eqx.field(static=True)
    phase: Scalar | float = 0.5

    @classmethod
    def of(cls, problem: Problem, devices: Devices) -> "Control":
        if problem.is_symmetric:
            # Only the differences of the scores count.
            basis, root = as_float32(helmert(problem.dimension)), math.sqrt(problem.dimension)
            return cls(problem, basis.T / root, basis * root, devices)
        spread = problem.noise.spread
        return cls(problem, as_float32(spread), as_float32(jnp.linalg.inv(spread)), devices)

    def noise(self, key: PRNGKeyArray, times: Times, count: int) -> StepVectors:
        """The noise of this many paths between these times. All that follows from it is on the same devices."""
        moves = jax.random.normal(key, (len(times) - 1, len(self.inverse), count), jnp.float32)
        if len(self.devices) > 1:
            mesh = Mesh(np.array(self.devices), "paths")
            moves = jax.lax.with_sharding_constraint(moves, NamedSharding(mesh, PartitionSpec(None, None, "paths")))
        return moves * as_float32(jnp.diff(times) ** 0.5)[:, None, None]

    def positions(self, places: Float[Array, "*times axes paths"]) -> Float[Array, "*times paths d"]:
        moves = jnp.einsum("da,...ap->...pd", self.spread, places).astype(float_type())
        return moves + jnp.broadcast_to(self.problem.origin, moves.shape)

    def sides(self, places: Vectors) -> list[Float[Array, "sides paths"]]:
        return [as_float32(each) for each in jax.vmap(self.problem.loss.sides, 0, 1)(self.positions(places))]

    def velocities(self, slopes: Vectors, positions: Float[Array, "paths d"], begin: Scalar, end: Scalar) -> Vectors:
        """The sheep's drift during a step, against these slopes. It is NaN where δ is negative."""
        problem, weights = self.problem, jax.lax.stop_gradient(-self.inverse.T @ slopes)

        def at_each(coefficient: Term) -> Array:
            return as_float32(coefficient.sample(positions, begin + self.phase * (end - begin))).T

        if problem.delta.is_function:
            delta = at_each(problem.delta)[None]
            delta = jnp.where(delta >= 0, delta, jnp.nan)
        else:
            to_go = problem.scheduled_delta.to_go
            delta = as_float32((to_go(1 - begin) - to_go(1 - end)) / (end - begin))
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
            early = losses(positions)
            paid -= jnp.diff(survivals, axis=0) * (early[1:] + early[:-1]) / 2
        if problem.running_cost is not None:
            costs, now = jax.vmap(problem.running_cost.sample), self.phase * jnp.diff(times) + times[:-1]
            both_ends = costs(positions[:-1], now) + costs(positions[1:], now)
            paid += (jnp.diff(times) * self.survivals(now))[:, None] * both_ends / 2
        return paid
