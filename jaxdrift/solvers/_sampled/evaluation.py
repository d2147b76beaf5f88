"""The value of a fitted potential's drift on fresh paths, how far that is from the best, and its gradient."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from jaxdrift._core.problem import Problem
from jaxdrift._numerics.arrays import Flag, Scalar, epsilon, real
from jaxdrift._numerics.failures import without_derivative
from jaxdrift.solvers._sampled.control import AlongPaths, Control, Devices, as_float32, ends_of_steps, times_of
from jaxdrift.solvers._sampled.network import SCATTER, Fit, Paths, simulate

# The steps of each fresh path, and the paths in a batch.
STEPS, BATCH = 64, 256
# In deviations: how far outside the sheep's shell, and how far along one axis, a query may lie.
_MARGIN, _MOST_ALONG_AXIS = 1.5, 7.0
# A network that leaves more of the payoff's variance than this has not found the weights.
_MOST_UNEXPLAINED = 0.8
# The estimate allows so many standard errors of the payoff, and of the gain from a better drift.
_DEVIATIONS, _GAIN_DEVIATIONS = 2.5, 1.5
# That gain is of one improvement, and more may follow. The step's bias is taken off the value, but for this share.
_GAIN_MARGIN, _BIAS_LEFT = 1.25, 0.2


class VisitedRegion(NamedTuple):
    """At each time: the sheep's mean and deviations, and their least and greatest distance from it in those units.
    In many dimensions they fill a shell, and none is near the centre."""

    centres: Float[Array, "*batches times axes"]
    deviations: Float[Array, "*batches times axes"]
    nearest: Float[Array, "*batches times"]
    furthest: Float[Array, "*batches times"]

    def merged(self) -> "VisitedRegion":
        return VisitedRegion(self.centres.mean(0), self.deviations.mean(0), self.nearest.min(0), self.furthest.max(0))

    def holds(self, place: Float[Array, " axes"], time: Scalar) -> Flag:
        step = abs(time - times_of(STEPS)).argmin()
        centre, deviations, nearest, furthest = (each[step] for each in self)
        offsets = (place - centre) / deviations
        distance = jnp.linalg.norm(offsets)
        is_in_shell = (distance >= nearest - _MARGIN) & (distance <= furthest + _MARGIN)
        return is_in_shell & (abs(offsets).max() <= _MOST_ALONG_AXIS)


def visited_by(places: AlongPaths) -> VisitedRegion:
    centres, deviations = places.mean(-1), jnp.sqrt(places.var(-1) + SCATTER**2)
    distances = jnp.linalg.norm((places - centres[..., None]) / deviations[..., None], axis=1)
    return VisitedRegion(centres, deviations, distances.min(-1), distances.max(-1))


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


def batch_of(control: Control, fit: Fit, key: PRNGKeyArray, index: Int[Array, ""], count: int) -> tuple[Control, Paths]:
    """One of `count` batches. Together they ask a function of time all through each step, and so miss no pulse."""
    control = dataclasses.replace(control, phase=(real(index) + 0.5) / count)
    times = times_of(STEPS)
    moves = control.noise(jax.random.fold_in(key, index), times, BATCH)
    return control, simulate(control, fit, times, jnp.zeros_like(moves[0]), moves)


def _measure(control: Control, paths: Paths) -> Statistics:
    payoffs, hedged = paths.payoffs, paths.hedged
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


def evaluate(control: Control, fit: Fit, key: PRNGKeyArray, count: int) -> Evaluation:
    """The value and its error, from `count` batches of fresh paths."""

    def one(index: Int[Array, ""]) -> tuple[Statistics, Scalar, VisitedRegion]:
        phased, paths = batch_of(control, fit, key, index, count)
        # Each batch lends one place to the test of the drift, and their times are spread evenly.
        step = jnp.abs(paths.times[:-1] - phased.phase).argmin()
        place, time = paths.places[step, :, 0], jnp.asarray(paths.times)[step]
        gain = improvement(control, fit, place, time, jax.random.fold_in(key, count + index))
        return _measure(phased, paths), real(gain), visited_by(paths.places)

    each, gains, regions = jax.lax.map(one, jnp.arange(count))
    mean = jax.tree.map(jnp.mean, each)
    least, most = jnp.minimum(each.least.min(), fit.least), jnp.maximum(each.most.max(), fit.most)
    value = mean.payoff - mean.step_bias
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
    return Evaluation(value, error, jnp.sqrt(mean.unexplained), regions.merged(), most > least)


# The first steps, three tenths of the time that is left, serve as the move away from the place.
_STEPS, _FIRST, _PATHS = 12, 2, 1536


def improvement(control: Control, fit: Fit, place: Float[Array, " axes"], time: Scalar, key: PRNGKeyArray) -> Scalar:
    """How much a better drift would gain in a unit of time, at this place.

    Simulation bounds φ from above, and this measures the distance from below. A drift v whose own potential is J costs
    about E∫∇J·(v − v*)dτ more than the best, where v* is the best against ∇J. The network only approximates ∇J. So many
    paths are sent from one place, and their payoffs correct its slope there.
    """
    times = time + (1 - time) * (1 - np.linspace(1, 0, _STEPS + 1) ** 2)
    moves = control.noise(key, times, _PATHS)
    paths = simulate(control, fit, times, jnp.broadcast_to(place[:, None], moves.shape[1:]), moves)
    hedged = paths.hedged
    errors = as_float32((hedged - hedged.mean()) / (times[_FIRST] - time))[None] * moves[:_FIRST].sum(0)
    # With alternate signs only the noise of the mean is left, and so the gain that noise alone would seem to bring.
    corrections = errors @ as_float32(np.resize([[1, 1], [1, -1]], (_PATHS, 2)) / _PATHS)
    slopes, positions = paths.slopes[0, :, :1] + corrections, paths.positions[0, :2]
    taken, best = paths.velocities[0, :, :1], control.velocities(slopes, positions, *times[:2])
    seeming, by_noise = (slopes * (taken - best)).sum(0)
    return seeming - by_noise


# In deviations. The bias of a gradient in a jump's position goes as its square, and the variance as its inverse.
_BLUR = 0.06


@eqx.filter_custom_jvp
def sensitivity(problem: Problem, fit: Fit, key: PRNGKeyArray, count: int, devices: Devices) -> Scalar:
    """Zero, with the first derivatives of the value in the game. The second are NaN.

    The drift is the best one, so it need not be fitted again.
    """
    return jnp.zeros(())


@sensitivity.def_jvp
def _sensitivity_tangent(primals: PyTree, tangents: PyTree) -> tuple[Scalar, Scalar]:
    problem, fit, key, count, devices = primals
    moves = jax.tree.map(lambda _, change: change is not None, problem, tangents[0])
    constant = jax.lax.stop_gradient(problem)
    # This is traced later than the value, and so outside its setting of the precision.
    with jax.default_matmul_precision("highest"):
        gradient = _gradient(*eqx.partition(constant, moves), jax.lax.stop_gradient(fit), key, count, devices)
    unknown = without_derivative(problem)
    terms = jax.tree.map(lambda slope, change: ((slope + unknown) * change).sum(), gradient, tangents[0])
    return sensitivity(*primals), sum(jax.tree.leaves(terms), jnp.zeros(()))


def _gradient(moving: Problem, held: Problem, fit: Fit, key: PRNGKeyArray, count: int, devices: Devices) -> Problem:
    """The places stay as they were. A change of the game then changes their payoffs, and their likelihood."""
    base = Control.of(eqx.combine(moving, held), devices)

    def add_batch(gradient: Problem, index: Int[Array, ""]) -> tuple[Problem, None]:
        control, paths = batch_of(base, fit, key, index, count)
        times, slopes, hedged = paths.times, paths.slopes, paths.hedged
        # The payoff's covariance with each step's noise. The slopes give most of it, and the residual the rest.
        covariances = (
            slopes * as_float32(np.diff(times))[:, None, None]
            + paths.moves * as_float32(hedged - hedged.mean())[None, None]
        )

        def payoff(moving: Problem) -> Scalar:
            changed = dataclasses.replace(Control.of(eqx.combine(moving, held), devices), phase=control.phase)
            # A move of the start fades out by the deadline, so it acts as a drift and needs no derivative of the loss.
            shift = changed.problem.origin - control.problem.origin
            positions = changed.positions(paths.places) - times[:, None, None] * shift[None, None]
            velocities = jax.vmap(changed.velocities)(slopes, positions[:-1], *ends_of_steps(times))
            velocities += (control.inverse @ as_float32(shift))[None, :, None]
            paid = changed.payments(positions, times, _BLUR).sum(0)
            return (paid + real((covariances * velocities).sum((0, 1)))).mean() / count

        return jax.tree.map(jnp.add, gradient, jax.grad(payoff)(moving)), None

    return jax.lax.scan(add_batch, jax.tree.map(jnp.zeros_like, moving), jnp.arange(count))[0]


def hidden_jumps(problem: Problem) -> tuple[bool, bool]:
    """Whether the loss may jump, unknown to its blur, in the position and in its parameters."""
    in_position = in_parameters = False
    for part in problem.loss.parts():
        if part.facts.may_hide_breaks:
            traced = part.traced(problem.dimension)
            in_position |= "s" in traced.jumps
            in_parameters |= bool(traced.arrays_that_move_jumps())
    return in_position, in_parameters


def moving_jumps(problem: Problem) -> list[Array]:
    """The arrays, beside the loss's, that move a jump which the paths do not follow."""
    arrays = [array for function in problem.functions.values() for array in function.arrays_that_move_jumps()]
    on_the_way = problem.may_jump_in("s")
    if not problem.is_symmetric and (on_the_way or hidden_jumps(problem)[0]):
        arrays.append(problem.noise.typical)
        if on_the_way or problem.rate is not None:
            arrays.append(problem.start)
    return arrays
