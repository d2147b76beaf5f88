"""Running a plan. A failure raises where it is known. Otherwise it is a status, and a NaN that stays out of the other
games' derivatives."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from jaxdrift._core.plan import LoopPlan, Plan
from jaxdrift._core.reach import finite_loss
from jaxdrift._core.solution import Solution
from jaxdrift._numerics.arrays import Scalar, all_known, known
from jaxdrift._numerics.checks import Check, GameError, Status, enforce, first_failure
from jaxdrift._numerics.failures import (
    nan_gradient_unless,
    nan_unless,
    refuse_reverse_mode,
    stop_gradient_unless,
    unless_failed,
    without_derivative,
)
from jaxdrift._numerics.linear import total
from jaxdrift._numerics.progress import wait_for
from jaxdrift.games._common import AbstractGame
from jaxdrift.losses._base import Loss

# The value, the status, and whether the gradient in the loss can be trusted.
Outcome = tuple[Scalar, Int[Array, ""], Bool[Array, ""]]
# In updates of a cell. Less is over in a few seconds.
_LONG_WORK = 5e8


def solve_by(game: AbstractGame, plan: Plan, *, throw: bool) -> Solution:
    solution, differentiable = _compiled_run(game, plan)
    if throw:
        _raise_known_failure(game, plan, solution.status, differentiable)
    return solution


def value_by(game: AbstractGame, plan: Plan) -> Scalar:
    if isinstance(plan, LoopPlan) and plan.target is not None and plan.is_reversible:
        result, status, differentiable = _by_adjoint(_varying_alike(game), plan)
    else:
        result, status, differentiable = _compiled_outcome(game, plan, True)
    _raise_known_failure(game, plan, status, differentiable)
    return result


def run(game: AbstractGame, plan: Plan, *, differentiable: bool = True) -> Solution:
    """Solve a converted game by a plan, with no Python-level checks.

    Unless it is `differentiable`, the derivatives of a failed game are not set apart. Then all that the games of a
    batch have in common is computed once.
    """
    with _mesh_of(game):
        return _run(_varying_alike(game), plan, differentiable)


def _mesh_of(game: AbstractGame) -> AbstractContextManager[None]:
    """Under `vmap` on a mesh with explicit axes, an array that is made from constants must be on that mesh too."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(game))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    return nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh)


def _run(game: AbstractGame, plan: Plan, differentiable: bool) -> Solution:
    if (refusal := plan.reverse_mode_refusal) is not None:
        game = refuse_reverse_mode(game, refusal)

    constant = jax.lax.stop_gradient(game)
    survey = plan.survey(constant)
    before = first_failure([*constant._checks(), *plan.checks(constant, survey)])
    field = plan.run(stop_gradient_unless(before == Status.OK, game) if differentiable else game, survey)
    result = field.value()
    after = first_failure([*field.checks(), finite_value(result)])
    status = jnp.where(before == Status.OK, after, before)

    ok = status == Status.OK
    nan_gradient = _nan_gradient(game, ok, field.differentiable_in_loss()) if differentiable else jnp.zeros(())
    error = jax.lax.stop_gradient(field).error(constant._origin, jnp.zeros(()))
    error = None if error is None else jnp.where(ok, error, jnp.nan)
    return Solution(unless_failed(ok, result, nan_gradient), error, status, field, nan_gradient)


def _varying_alike(game: AbstractGame) -> AbstractGame:
    """Inside `shard_map`, a loop's carry must vary over the same devices as all that it meets. So do all leaves."""

    def axes_of(leaf: Array) -> frozenset[str]:
        return jax.typeof(leaf).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(game)))
    return jax.tree.map(lambda leaf: jax.lax.pcast(leaf, tuple(axes - axes_of(leaf)), to="varying"), game)


def finite_value(result: Scalar) -> Check:
    return finite_loss(jnp.isfinite(result))


def _nan_gradient(game: AbstractGame, ok: Bool[Array, ""], differentiable_in_loss: Bool[Array, ""]) -> Scalar:
    """Zero, with NaN for its derivatives where they cannot be trusted."""
    zero = nan_gradient_unless(ok, game)
    if not game._has_derivative_in_delta:
        zero += without_derivative(game.delta)
    return zero + nan_gradient_unless(differentiable_in_loss, game.loss) if game._loss._may_hide_breaks else zero


def _outcome(game: AbstractGame, plan: Plan, differentiable: bool) -> Outcome:
    solution = run(game, plan, differentiable=differentiable)
    return solution.value, solution.status, solution._field.differentiable_in_loss()


_compiled_outcome = jax.jit(_outcome, static_argnums=(1, 2))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _by_adjoint(game: AbstractGame, plan: Plan) -> Outcome:
    """The value's derivative, in either mode, is a dot product with its gradient.

    The two are then one program. Split in two, every array that passes between them would be a kernel to compile.
    """
    return _compiled_outcome(game, plan, False)


@functools.partial(_by_adjoint.defjvp, symbolic_zeros=True)
def _by_adjoint_tangent(
    plan: Plan, primals: tuple[AbstractGame], tangents: tuple[AbstractGame]
) -> tuple[Outcome, PyTree]:
    moves = jax.tree.map(lambda change: not isinstance(change, jax.custom_derivatives.SymbolicZero), tangents[0])
    outcome, gradient, ok = _with_gradient(*eqx.partition(primals[0], moves), plan)
    unmoved = np.zeros((), jax.dtypes.float0)
    return outcome, (_directional(gradient, eqx.filter(tangents[0], moves), ok, outcome[2]), unmoved, unmoved)


@jax.jit(static_argnums=2)
def _with_gradient(
    moving: AbstractGame, held: AbstractGame, plan: Plan
) -> tuple[Outcome, AbstractGame, Bool[Array, ""]]:
    def value_of(moving: AbstractGame) -> tuple[Scalar, Outcome]:
        outcome = _outcome(eqx.combine(moving, held), plan, False)
        return outcome[0], outcome

    gradient, outcome = jax.grad(value_of, has_aux=True)(moving)
    ok = outcome[1] == Status.OK
    return outcome, jax.tree.map(lambda slope: jnp.where(ok, slope, 0), gradient), ok


@jax.jit
def _directional(
    gradient: AbstractGame, change: AbstractGame, ok: Bool[Array, ""], differentiable_in_loss: Bool[Array, ""]
) -> Scalar:
    terms = jax.tree.leaves(jax.tree.map(lambda slope, move: (slope * move).sum(), gradient, change))
    untrusted = [nan_unless(differentiable_in_loss, change.loss)] if change._loss._may_hide_breaks else []
    return total([*terms, nan_unless(ok, change), *untrusted])


@jax.jit(static_argnums=1)
def _compiled_run(game: AbstractGame, plan: Plan) -> tuple[Solution, Bool[Array, ""]]:
    solution = run(game, plan)
    return solution, solution._field.differentiable_in_loss()


def _raise_known_failure(
    game: AbstractGame, plan: Plan, status: Int[Array, ""], differentiable: Bool[Array, ""]
) -> None:
    if not isinstance(status, jax.core.Tracer) and plan.updates(game) > _LONG_WORK:
        wait_for(status)
    code = known(status)
    if code is not None and code != Status.OK:
        _explain(game, plan, Status(int(code)))
    if (trusted := known(differentiable)) is not None and not trusted:
        _refuse_gradient(game.loss)


def _explain(game: AbstractGame, plan: Plan, status: Status) -> None:
    """Raise the error for a game that is known to have this failing status."""
    values = all_known(game)
    if values is not None:
        with jax.core.eval_context():
            enforce(values._checks())
            enforce(plan.checks(values, jax.jit(plan.survey)(values)))
            solution, _ = _compiled_run(values, plan)
            enforce([*solution._field.checks(), finite_value(solution.value)])
    raise GameError(f"the game failed with status {status.name}", status)


@jax.custom_jvp
def _refuse_gradient(loss: Loss) -> None:
    """Does nothing, unless it is differentiated."""


@_refuse_gradient.defjvp
def _refuse_gradient_tangent(primals: tuple[Loss], tangents: tuple[Loss]) -> NoReturn:
    raise GameError(
        "the loss has a jump that it does not declare, so the gradient in its parameters would miss the jump's motion. "
        "In d=1, declare the jump in the loss's breakpoints; in any d, write it as a losses.Region(level, params)",
        Status.BAD_LOSS,
    )
