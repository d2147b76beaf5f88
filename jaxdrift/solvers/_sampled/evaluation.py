"""The value of a fitted potential's drift, on fresh paths, and how far that is from the best."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxdrift._numerics.arrays import Flag, Scalar, epsilon, real
from jaxdrift.solvers._sampled.control import Control, as_float32, ends_of_steps, times_of
from jaxdrift.solvers._sampled.network import Fit
from jaxdrift.solvers._sampled.paths import BATCH, Devices, Paths, VisitedRegion, noise, simulate, visited_by

STEPS = 64
# A network that leaves more of the payoff's variance than this has not found the weights.
_MOST_UNEXPLAINED = 0.8
# The estimate allows so many standard errors of the payoff, and of the gain from a better drift.
_DEVIATIONS, _GAIN_DEVIATIONS = 2.5, 1.5
# That gain is of one improvement, and more may follow. The step's bias is taken off the value, but for this share.
_GAIN_MARGIN, _BIAS_LEFT = 1.25, 0.2


class Statistics(NamedTuple):
    """Of one batch. `step_bias` is the cost of holding the drift during each step, and `quadrature` is what halving
    the steps changes in the payments on the way."""

    payoff: Scalar
    variance: Scalar
    unexplained: Scalar
    least: Scalar
    most: Scalar
    step_bias: Scalar
    quadrature: Scalar


class Evaluation(NamedTuple):
    """`residual` is the deviation of the payoff that the weights leave unexplained."""

    value: Scalar
    error: Scalar
    residual: Scalar
    visited: VisitedRegion
    is_varied: Flag
    is_finite: Flag


def batch_of(
    control: Control, fit: Fit, key: PRNGKeyArray, index: Int[Array, ""], count: int, devices: Devices
) -> tuple[Control, Paths]:
    """One of `count` batches. Together they ask a function of time all through each step, and so miss no pulse."""
    control = dataclasses.replace(control, phase=(real(index) + 0.5) / count)
    moves = noise(jax.random.fold_in(key, index), times := times_of(STEPS), len(control.inverse), BATCH, devices)
    return control, simulate(control, fit, times, jnp.zeros_like(moves[0]), moves)


def _measure(control: Control, paths: Paths) -> Statistics:
    payoffs, hedged = paths.payoffs, paths.payoffs - paths.hedges
    # A drift v costs ∇φ·(v − v*) more than the best. It is held while v* turns, so that grows from 0 during a step.
    later = jnp.concatenate([paths.slopes[1:], paths.slopes[-1:]])
    best = jax.vmap(control.velocities)(later, paths.positions[1:], *ends_of_steps(paths.times))
    excess = (later * (paths.velocities - best)).sum(1).mean(1)
    return Statistics(
        payoff=hedged.mean(),
        variance=payoffs.var(),
        unexplained=hedged.var(),
        least=payoffs.min(),
        most=payoffs.max(),
        step_bias=(np.diff(paths.times) * real(excess)).sum() / 2,
        quadrature=(payoffs - control.payments(paths.positions[::2], paths.times[::2]).sum(0)).mean(),
    )


def evaluate(control: Control, fit: Fit, key: PRNGKeyArray, count: int, devices: Devices) -> Evaluation:
    def one(index: Int[Array, ""]) -> tuple[Statistics, Scalar, VisitedRegion]:
        phased, paths = batch_of(control, fit, key, index, count, devices)
        # Each batch lends one place to the test of the drift, and their times are spread evenly.
        step = jnp.abs(paths.times[:-1] - phased.phase).argmin()
        place, time = paths.places[step, :, 0], jnp.asarray(paths.times)[step]
        gain = improvement(control, fit, place, time, jax.random.fold_in(key, count + index), devices)
        return _measure(phased, paths), real(gain), visited_by(paths.places)

    each, gains, regions = jax.lax.map(one, jnp.arange(count))
    mean, least, most = (
        jax.tree.map(jnp.mean, each),
        jnp.minimum(each.least.min(), fit.least),
        jnp.maximum(each.most.max(), fit.most),
    )
    value, visited = mean.payoff - mean.step_bias, regions.merged()
    # Where nothing was learnt, the sheep may seldom have met what a better drift would lead them to.
    misfit = jnp.where(
        mean.unexplained > _MOST_UNEXPLAINED * mean.variance,
        abs(value - least),
        _GAIN_MARGIN * jnp.maximum(gains.mean(), 0) + _GAIN_DEVIATIONS * gains.std() / count**0.5,
    )
    # The second term is for an event so rare that no path met it.
    sampling = _DEVIATIONS * jnp.sqrt(mean.unexplained / (count * BATCH)) + (most - least) / (count * BATCH)
    stepping = _BIAS_LEFT * abs(mean.step_bias) + abs(mean.quadrature)
    error = sampling + stepping + misfit + 16 * epsilon() * abs(value)
    is_finite = jnp.isfinite(visited.centres).all()
    return Evaluation(value, error, jnp.sqrt(mean.unexplained), visited, most > least, is_finite)


# The first steps, three tenths of the time that is left, serve as the move away from the place.
_STEPS, _FIRST, _PATHS = 12, 2, 1536


def improvement(
    control: Control, fit: Fit, place: Float[Array, " axes"], time: Scalar, key: PRNGKeyArray, devices: Devices
) -> Scalar:
    """How much a better drift would gain in a unit of time, at this place.

    Simulation bounds φ from above, and this measures the distance from below. A drift v whose own potential is J costs
    about E∫∇J·(v − v*)dτ more than the best, where v* is the best against ∇J. The network only approximates ∇J. So many
    paths are sent from one place, and their payoffs correct its slope there.
    """
    times = time + (1 - time) * (1 - np.linspace(1, 0, _STEPS + 1) ** 2)
    moves = noise(key, times, len(place), _PATHS, devices)
    paths = simulate(control, fit, times, jnp.broadcast_to(place[:, None], moves.shape[1:]), moves)
    hedged = paths.payoffs - paths.hedges
    errors = as_float32((hedged - hedged.mean()) / (times[_FIRST] - time))[None] * moves[:_FIRST].sum(0)
    # With alternate signs only the noise of the mean is left, and so the gain that noise alone would seem to bring.
    corrections = errors @ as_float32(np.resize([[1, 1], [1, -1]], (_PATHS, 2)) / _PATHS)
    slopes, positions = paths.slopes[0, :, :1] + corrections, paths.positions[0, :2]
    taken, best = paths.velocities[0, :, :1], control.velocities(slopes, positions, *times[:2])
    seeming, by_noise = (slopes * (taken - best)).sum(0)
    return seeming - by_noise
