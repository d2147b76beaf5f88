"""The gradient of the value in the game. The drift is the best one, so it need not be fitted again."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from jaxdrift._core.problem import Problem
from jaxdrift._numerics.arrays import Scalar, real
from jaxdrift._numerics.failures import without_derivative
from jaxdrift.solvers._sampled.control import Control, as_float32, ends_of_steps
from jaxdrift.solvers._sampled.evaluation import batch_of
from jaxdrift.solvers._sampled.network import Fit
from jaxdrift.solvers._sampled.paths import Devices

# In deviations. The bias of a gradient in a jump's position goes as its square, and the variance as its inverse.
_BLUR = 0.06


@eqx.filter_custom_jvp
def sensitivity(problem: Problem, fit: Fit, key: PRNGKeyArray, count: int, devices: Devices) -> Scalar:
    """Zero, with the first derivatives of the value. The second are NaN."""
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
    base = Control.of(eqx.combine(moving, held))

    def add_batch(gradient: Problem, index: Int[Array, ""]) -> tuple[Problem, None]:
        control, paths = batch_of(base, fit, key, index, count, devices)
        times, slopes, hedged = paths.times, paths.slopes, paths.payoffs - paths.hedges
        # The payoff's covariance with each step's noise. The slopes give most of it, and the residual the rest.
        covariances = (
            slopes * as_float32(np.diff(times))[:, None, None]
            + paths.moves * as_float32(hedged - hedged.mean())[None, None]
        )

        def payoff(moving: Problem) -> Scalar:
            changed = dataclasses.replace(Control.of(eqx.combine(moving, held)), phase=control.phase)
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
    on_the_way, at_the_end = problem.may_jump_in("s"), hidden_jumps(problem)[0]
    if not problem.is_symmetric and (on_the_way or at_the_end):
        arrays += (
            [problem.noise.typical, problem.start]
            if on_the_way or problem.rate is not None
            else [problem.noise.typical]
        )
    return arrays
