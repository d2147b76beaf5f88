"""Fitting the potential along the paths that it steers, after E, Han and Jentzen's deep BSDE method.

From any time on, the payoff less the sum of slope × noise is φ on every path, if φ is right. The fit is to that.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxdrift._numerics.arrays import Scalar, real
from jaxdrift.solvers._sampled.control import Control, Vectors, as_float32, times_of
from jaxdrift.solvers._sampled.network import Fit, Network, PerPath
from jaxdrift.solvers._sampled.paths import SCATTER, Devices, Paths, noise, simulate

STEPS, PATHS = 24, 128
_RATE = 0.02

State = tuple[Network, optax.OptState]


def fit_potential(control: Control, key: PRNGKeyArray, iterations: int, devices: Devices) -> Fit:
    fit, times = _untrained(control, jax.random.fold_in(key, iterations)), times_of(STEPS)
    schedule = optax.warmup_cosine_decay_schedule(0.0, _RATE, iterations // 50 + 1, iterations + 2, _RATE / 100)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.99))

    def improve(state: State, done: Int[Array, ""]) -> tuple[State, None]:
        (network, moments), now = state, dataclasses.replace(fit, network=state[0])
        # A step before the first scatters the starts, so that the slope there is learnt too.
        moves = noise(jax.random.fold_in(key, done), np.append(-1, times), len(control.inverse), PATHS, devices)
        paths = simulate(
            control, now, times, moves[0] * as_float32(np.linspace(0, 2 * SCATTER, PATHS))[None], moves[1:]
        )
        gradient = _gradient_of_misfit(control, now, paths)
        with jax.numpy_dtype_promotion("standard"):  # optax needs it.
            change, moments = optimizer.update(gradient, moments)
        return (optax.apply_updates(network, change), moments), None

    (network, _), _ = jax.lax.scan(improve, (fit.network, optimizer.init(fit.network)), jnp.arange(iterations))
    return dataclasses.replace(fit, network=network)


def _untrained(control: Control, key: PRNGKeyArray) -> Fit:
    """Its units are those of sheep with no drift."""
    axes, times, keys = len(control.inverse), times_of(4), jax.random.split(key)
    places = jnp.pad(noise(keys[0], times, axes, 4096, ()), ((1, 0), (0, 0), (0, 0))).cumsum(0)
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
