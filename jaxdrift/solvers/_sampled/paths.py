"""Sheep that a fitted potential steers, and where they went. A network knows nothing of other places."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PRNGKeyArray

from jaxdrift._numerics.arrays import Flag, Scalar, real
from jaxdrift.solvers._sampled.control import AlongPaths, Control, PerStep, Times, Vectors, as_float32, ends_of_steps
from jaxdrift.solvers._sampled.network import Fit, PerPath

StepVectors = Float[Array, "steps axes paths"]
Devices = tuple[jax.Device, ...]


BATCH = 256


class Paths(NamedTuple):
    """`slopes` are the network's for φ, times the chance that the game has not stopped. `moves` are the noise."""

    times: Times
    places: AlongPaths
    positions: Float[Array, "times paths d"]
    values: PerStep
    slopes: StepVectors
    velocities: StepVectors
    moves: StepVectors
    payments: PerStep

    @property
    def payoffs(self) -> Float[Array, " paths"]:
        return self.payments.sum(0)

    @property
    def hedges(self) -> Float[Array, " paths"]:
        """Their mean is 0. If the slopes are right, they are all that varies in the payoffs."""
        return real((self.slopes * self.moves).sum((0, 1)))


def noise(key: PRNGKeyArray, times: Times, axes: int, count: int, devices: Devices) -> StepVectors:
    """All that is computed from it is split over the devices as it is."""
    moves = jax.random.normal(key, (len(times) - 1, axes, count), jnp.float32)
    if len(devices) > 1:
        mesh = Mesh(np.array(devices), "paths")
        moves = jax.lax.with_sharding_constraint(moves, NamedSharding(mesh, PartitionSpec(None, None, "paths")))
    return moves * as_float32(jnp.diff(times) ** 0.5)[:, None, None]


def simulate(control: Control, fit: Fit, times: Times, start: Vectors, moves: StepVectors) -> Paths:
    def step(
        places: Vectors, now: tuple[Scalar, Scalar, Vectors]
    ) -> tuple[Vectors, tuple[Vectors, PerPath, Vectors, Vectors]]:
        begin, end, move = now
        values, slopes = fit.with_slopes(control, places, 1 - begin)
        velocities = control.velocities(slopes, control.positions(places), begin, end)
        return (after := places + as_float32(end - begin) * velocities + move), (after, values, slopes, velocities)

    places, values, slopes, velocities = jax.lax.scan(step, start, (*ends_of_steps(times), moves))[1]
    positions = control.positions(places := jnp.concatenate([start[None], places]))
    survivals = control.survivals(times[:-1])[:, None]
    values, slopes = (
        survivals * (fit.level + fit.scale * real(values)),
        as_float32(survivals * fit.scale)[:, None] * slopes,
    )
    return Paths(times, places, positions, values, slopes, velocities, moves, control.payments(positions, times))


# The paths of the fit begin about this far from the start.
SCATTER = 0.15
_MARGIN, _MOST_ALONG_AXIS = 1.5, 7.0


class VisitedRegion(NamedTuple):
    """At each time: the sheep's mean and deviations, and their least and greatest distance from it in those units.
    In many dimensions they fill a shell, and none is near the centre."""

    centres: Float[Array, "*batches times axes"]
    deviations: Float[Array, "*batches times axes"]
    nearest: Float[Array, "*batches times"]
    furthest: Float[Array, "*batches times"]

    def merged(self) -> "VisitedRegion":
        return VisitedRegion(self.centres.mean(0), self.deviations.mean(0), self.nearest.min(0), self.furthest.max(0))

    def holds(self, place: Float[Array, " axes"], time: Scalar, times: Times) -> Flag:
        centre, deviations, nearest, furthest = jax.tree.map(lambda each: each[abs(time - times).argmin()], self)
        distance = jnp.linalg.norm(offsets := (place - centre) / deviations)
        is_in_shell = (distance >= nearest - _MARGIN) & (distance <= furthest + _MARGIN)
        return is_in_shell & (abs(offsets).max() <= _MOST_ALONG_AXIS)


def visited_by(places: AlongPaths) -> VisitedRegion:
    centres, deviations = places.mean(-1), jnp.sqrt(places.var(-1) + SCATTER**2)
    distances = jnp.linalg.norm((places - centres[..., None]) / deviations[..., None], axis=1)
    return VisitedRegion(centres, deviations, distances.min(-1), distances.max(-1))
