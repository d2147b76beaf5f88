"""A small network for the potential, fitted along the paths that it steers, after E, Han and Jentzen's deep BSDE
method.

From any time on, the payoff less the sum of slope × noise is φ on every path, if φ is right. The fit is to that.
"""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxdrift._numerics.arrays import Scalar, real
from jaxdrift.solvers._sampled.control import (
    AlongPaths,
    Control,
    PerStep,
    StepVectors,
    Times,
    Vectors,
    as_float32,
    ends_of_steps,
    times_of,
)

_WIDTH, _SECOND_WIDTH = 32, 16
# Features of a jump are √θ wide. This is added to θ to keep them finite.
_LEAST_THETA = 0.001
# The widths of the soft maxima over a region's sides, in deviations of the noise that is still to come.
_SOFTNESS = (0.5, 1.5)

PerPath = Float[Array, " paths"]


class Network(eqx.Module):
    """Two hidden layers. Half of the first sharpens towards the deadline, as φ does at a jump or a kink.

    Every layer also sees summaries of the place: the time, three sums of squares, and how far it is outside each
    region that the loss knows of. A network would be slow to learn those in many dimensions.
    """

    first: Float[Array, "width axes+summaries"]
    second: Float[Array, "second width+summaries"]
    last: Float[Array, " second+summaries"]
    squares: Float[Array, " axes"]

    def __init__(self, axes: int, regions: int, key: PRNGKeyArray):
        summaries = 6 + regions * len(_SOFTNESS)
        random = jax.random.normal(key, (_WIDTH + _SECOND_WIDTH, max(axes, _WIDTH) + summaries), jnp.float32)
        sizes = np.repeat([0.03 / math.sqrt(axes), 0.3], [axes, summaries])
        self.first = random[:_WIDTH, : axes + summaries] * as_float32(sizes)[None]
        self.second = random[_WIDTH:, : _WIDTH + summaries] / math.sqrt(_WIDTH)
        # The sheep begin by heading into the regions, which they might never find by chance.
        self.last = as_float32(np.repeat([0, 0.02], [_SECOND_WIDTH + 6, summaries - 6]))
        self.squares = jnp.zeros(axes, jnp.float32)

    def __call__(self, places: Vectors, theta: Scalar, stretched: Vectors, regions: list[Vectors]) -> PerPath:
        root, squares = jnp.sqrt(theta + _LEAST_THETA), places * places - (1 - theta)
        clock = [jnp.full_like(places[0], each) for each in (1, 2 * theta - 1, 2 * root - 1)]
        sums = [squares.sum(0), self.squares @ squares, (places * stretched).sum(0)]
        outside = [_soft_maximum(sides, share * root) for sides in regions for share in _SOFTNESS]
        summaries = jnp.stack([*clock, *(each / math.sqrt(4 * len(places)) for each in sums), *outside])

        inner = self.first @ jnp.concatenate([places, summaries])
        hidden = jax.nn.silu(inner * jnp.where(np.arange(_WIDTH) < _WIDTH // 2, 1 / root, 1)[:, None])
        outer = self.second @ jnp.concatenate([hidden, summaries])
        return self.last @ jnp.concatenate([jnp.tanh(outer), summaries])


def _soft_maximum(sides: Vectors, width: Scalar) -> PerPath:
    """Less its value where all are 0."""
    return sides[0] if len(sides) == 1 else width * (jax.nn.logsumexp(sides / width, 0) - math.log(len(sides)))


class Fit(eqx.Module):
    """φ is `level` + `scale` × the network.

    Attributes:
        metric: The squared length of a move of s, less its mean over directions.
        units: For each region, the deviations of its sides' levels.
        least: The least payoff that sheep with no drift met; `most` is the greatest.
    """

    network: Network
    metric: Float[Array, "axes axes"]
    units: list[Float[Array, " sides"]]
    level: Scalar
    scale: Scalar
    least: Scalar
    most: Scalar

    def standardised(self, control: Control, places: Vectors, theta: Scalar) -> PerPath:
        regions = [sides / unit[:, None] for sides, unit in zip(control.sides(places), self.units, strict=True)]
        return self.network(places, as_float32(theta), self.metric @ places, regions)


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
    def hedged(self) -> Float[Array, " paths"]:
        """The payoffs less the sum of slope × noise, whose mean is 0. If the slopes are right, they are all equal."""
        return self.payoffs - real((self.slopes * self.moves).sum((0, 1)))


def simulate(control: Control, fit: Fit, times: Times, start: Vectors, moves: StepVectors) -> Paths:
    """The paths of sheep that drift against the slopes of the fit, and are moved by this noise."""

    def step(
        places: Vectors, now: tuple[Scalar, Scalar, Vectors]
    ) -> tuple[Vectors, tuple[Vectors, PerPath, Vectors, Vectors]]:
        begin, end, move = now
        values, pull_back = jax.vjp(lambda places: fit.standardised(control, places, 1 - begin), places)
        (slopes,) = pull_back(jnp.ones_like(values))
        velocities = control.velocities(slopes, control.positions(places), begin, end)
        after = places + as_float32(end - begin) * velocities + move
        return after, (after, values, slopes, velocities)

    places, values, slopes, velocities = jax.lax.scan(step, start, (*ends_of_steps(times), moves))[1]
    places = jnp.concatenate([start[None], places])
    positions = control.positions(places)
    survivals = control.survivals(times[:-1])[:, None]
    values = survivals * (fit.level + fit.scale * real(values))
    slopes = as_float32(survivals * fit.scale)[:, None] * slopes
    return Paths(times, places, positions, values, slopes, velocities, moves, control.payments(positions, times))


FIT_STEPS, FIT_PATHS = 24, 128
# The paths of the fit begin about this far from the start.
SCATTER = 0.15
_RATE = 0.02

State = tuple[Network, optax.OptState]


def fit_potential(control: Control, key: PRNGKeyArray, iterations: int) -> Fit:
    """Train a network on the paths that it steers, with fresh noise in each iteration."""
    fit, times = _untrained(control, jax.random.fold_in(key, iterations)), times_of(FIT_STEPS)
    schedule = optax.warmup_cosine_decay_schedule(0.0, _RATE, iterations // 50 + 1, iterations + 2, _RATE / 100)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.99))

    def improve(state: State, done: Int[Array, ""]) -> tuple[State, None]:
        network, moments = state
        now = dataclasses.replace(fit, network=network)
        # A step before the first scatters the starts, so that the slope there is learnt too.
        moves = control.noise(jax.random.fold_in(key, done), np.append(-1, times), FIT_PATHS)
        starts = moves[0] * as_float32(np.linspace(0, 2 * SCATTER, FIT_PATHS))[None]
        gradient = _gradient_of_misfit(control, now, simulate(control, now, times, starts, moves[1:]))
        with jax.numpy_dtype_promotion("standard"):  # optax needs it.
            change, moments = optimizer.update(gradient, moments)
        return (optax.apply_updates(network, change), moments), None

    (network, _), _ = jax.lax.scan(improve, (fit.network, optimizer.init(fit.network)), jnp.arange(iterations))
    return dataclasses.replace(fit, network=network)


def _untrained(control: Control, key: PRNGKeyArray) -> Fit:
    """A random network, with its level, scale and units measured on sheep that have no drift."""
    axes, times, keys = len(control.inverse), times_of(4), jax.random.split(key)
    places = jnp.pad(control.noise(keys[0], times, 4096), ((1, 0), (0, 0), (0, 0))).cumsum(0)
    payoffs, lengths = control.payments(control.positions(places), times).sum(0), control.spread.T @ control.spread
    metric = lengths * (axes / jnp.trace(lengths)) - jnp.eye(axes, dtype=jnp.float32)
    units = [_deviation(sides) for sides in control.sides(places[-1])]
    return Fit(
        Network(axes, len(units), keys[1]),
        metric,
        units,
        payoffs.mean(),
        _deviation(payoffs),
        payoffs.min(),
        payoffs.max(),
    )


def _deviation(samples: Float[Array, "*batch paths"]) -> Float[Array, "*batch"]:
    return jnp.where(samples.max(-1) == samples.min(-1), 1, samples.std(-1))


def _gradient_of_misfit(control: Control, fit: Fit, paths: Paths) -> Network:
    """Of half the mean squared error. It is summed step by step, which keeps the work in the cache."""
    to_go = jax.lax.cumsum(paths.payments - real((paths.slopes * paths.moves).sum(1)), reverse=True)
    errors = as_float32((paths.values - to_go) / fit.scale) / to_go.size

    def add_step(total: Network, now: tuple[Vectors, Scalar, PerPath, Vectors]) -> tuple[Network, None]:
        places, theta, weight, move = now

        def term(network: Network) -> Scalar:
            trial = dataclasses.replace(fit, network=network)
            values, hedges = jax.jvp(lambda places: trial.standardised(control, places, theta), (places,), (move,))
            return (weight * values + hedges).sum()

        return jax.tree.map(jnp.add, total, jax.grad(term)(fit.network)), None

    # A step's hedge is in the errors of all the times up to it.
    survivals = as_float32(control.survivals(paths.times[:-1]))[:, None]
    steps = (
        paths.places[:-1],
        jnp.asarray(1 - paths.times[:-1]),
        survivals * errors,
        (survivals * errors.cumsum(0))[:, None] * paths.moves,
    )
    return jax.lax.scan(add_step, jax.tree.map(jnp.zeros_like, fit.network), steps)[0]
