"""The gradient of the value in the game. The drift is the best one, so it need not be fitted again."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree

from jaxdrift._numerics.arrays import Scalar, real
from jaxdrift._numerics.failures import without_derivative
from jaxdrift.games._continuous import Game
from jaxdrift.solvers._sampled.control import Control, ControlledGame, as_float32, ends_of_steps
from jaxdrift.solvers._sampled.evaluation import batch_of
from jaxdrift.solvers._sampled.network import Fit
from jaxdrift.solvers._sampled.paths import Devices

# In deviations. The bias of a gradient in a jump's position goes as its square, and the variance as its inverse.
_BLUR = 0.06


@eqx.filter_custom_jvp
def sensitivity(game: ControlledGame, fit: Fit, key: PRNGKeyArray, count: int, devices: Devices) -> Scalar:
    """Zero, with the first derivatives of the value. The second are NaN."""
    return jnp.zeros(())


@sensitivity.def_jvp
def _sensitivity_tangent(primals: PyTree, tangents: PyTree) -> tuple[Scalar, Scalar]:
    game, fit, key, count, devices = primals
    moves = jax.tree.map(lambda _, change: change is not None, game, tangents[0])
    constant = jax.lax.stop_gradient(game)
    # This is traced later than the value, and so outside its setting of the precision.
    with jax.default_matmul_precision("highest"):
        gradient = _gradient(*eqx.partition(constant, moves), jax.lax.stop_gradient(fit), key, count, devices)
    unknown = without_derivative(game)
    terms = jax.tree.map(lambda slope, change: ((slope + unknown) * change).sum(), gradient, tangents[0])
    return sensitivity(*primals), sum(jax.tree.leaves(terms), jnp.zeros(()))


def _gradient(
    moving: ControlledGame, held: ControlledGame, fit: Fit, key: PRNGKeyArray, count: int, devices: Devices
) -> ControlledGame:
    """The places stay as they were. A change of the game then changes their payoffs, and their likelihood."""
    base = Control.of(eqx.combine(moving, held))

    def add_batch(gradient: ControlledGame, index: Int[Array, ""]) -> tuple[ControlledGame, None]:
        control, paths = batch_of(base, fit, key, index, count, devices)
        times, slopes, hedged = paths.times, paths.slopes, paths.payoffs - paths.hedges
        # The payoff's covariance with each step's noise. The slopes give most of it, and the residual the rest.
        covariances = (
            slopes * as_float32(np.diff(times))[:, None, None]
            + paths.moves * as_float32(hedged - hedged.mean())[None, None]
        )

        def payoff(moving: ControlledGame) -> Scalar:
            changed = dataclasses.replace(Control.of(eqx.combine(moving, held)), phase=control.phase)
            # A move of the start fades out by the deadline, so it acts as a drift and needs no derivative of the loss.
            shift = changed.game._origin - control.game._origin
            positions = changed.positions(paths.places) - times[:, None, None] * shift[None, None]
            velocities = jax.vmap(changed.velocities)(slopes, positions[:-1], *ends_of_steps(times))
            velocities += (control.inverse @ as_float32(shift))[None, :, None]
            paid = changed.payments(positions, times, _BLUR).sum(0)
            return (paid + real((covariances * velocities).sum((0, 1)))).mean() / count

        return jax.tree.map(jnp.add, gradient, jax.grad(payoff)(moving)), None

    return jax.lax.scan(add_batch, jax.tree.map(jnp.zeros_like, moving), jnp.arange(count))[0]


def hidden_jumps(game: ControlledGame) -> tuple[bool, bool]:
    """Whether the loss may jump, unknown to its blur, in the position and in its parameters."""
    in_position = in_parameters = False
    for part in game._loss._parts():
        if part._may_hide_breaks:
            *parameters, position = part._dependence(game.dimension).jumps
            in_position, in_parameters = in_position or position, in_parameters or any(parameters)
    return in_position, in_parameters


def moving_jumps(game: ControlledGame) -> list[Array]:
    """The arrays, beside the loss's, that move a jump which the paths do not follow."""
    arrays, functions = [], game._functions.values()
    for function in functions:
        arrays += [leaf for place, leaf in enumerate(jax.tree.leaves(function)) if place in function.traits.jumps]
    on_the_way, at_the_end = any("s" in each.traits.jumps for each in functions), hidden_jumps(game)[0]
    if isinstance(game, Game) and (on_the_way or at_the_end):
        arrays += [game._noise, game.start] if on_the_way or game._rate is not None else [game._noise]
    return arrays
