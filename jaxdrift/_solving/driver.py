"""Running a solver, and failing cleanly."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxdrift._games.common import AbstractGame
from jaxdrift._grids.reach import finite_loss
from jaxdrift._numerics.arrays import Scalar, all_known, known
from jaxdrift._numerics.checks import Check, GameError, Status, enforce, first_failure
from jaxdrift._numerics.failures import guard, taint, unless_failed
from jaxdrift._numerics.linear import total
from jaxdrift._solving.arguments import as_game, as_request, choose_solver
from jaxdrift._solving.solution import Solution
from jaxdrift.losses._custom import Custom
from jaxdrift.solvers._base import Plan, Request, Solver


def solve(
    game: AbstractGame, solver: Solver | None = None, *, times: Any = None, region: float = 3.0, throw: bool = True
) -> Solution:
    """Solve a game.

    Args:
        game: A `Game` or a `DiscreteGame`.
        solver: One of `jaxdrift.solvers`. The default is `Recursion` for a discrete game, `ClosedForm` where the
            game's types show that it applies, and `HighOrder` otherwise.
        times: The τ, or the rounds, to keep besides the first; `"all"` answers any. Static.
        region: How far from the start the solution can be queried, per axis, in standard deviations of the final
            position. Static.
        throw: Whether a game that is known to fail raises `ValueError`. If not, or where it is traced, it gets a
            failing `status` and NaN in its value and gradient, and the rest of its batch is untouched.
    """
    game = as_game(game)
    plan = choose_solver(game, solver)._plan(game, as_request(game, times, region))
    solution = _compiled_run(game, plan)
    if throw:
        _raise_known_failure(game, plan, solution.status, solution._field.differentiable_in_loss())
    return solution


def value(game: AbstractGame, solver: Solver | None = None) -> Scalar:
    """The potential at the start, which is the minimax loss. It equals `solve(game, solver, region=0).value`.

    This is the function to hand to `jax.grad` and `jax.vmap`; the gradient is a game with the same structure.
    """
    game = as_game(game)
    plan = choose_solver(game, solver)._plan(game, Request())
    result, status, differentiable = _compiled_value(game, plan)
    _raise_known_failure(game, plan, status, differentiable)
    return result


def run(game: Any, plan: Plan) -> Solution:
    """Solve a converted game by a plan, with no Python-level checks."""
    # Inside `shard_map`, a loop's carry must vary over the same devices as all that it meets, so every leaf is made to.
    everywhere = jnp.zeros_like(total(leaf.sum() for leaf in jax.tree.leaves(game)))
    game = jax.tree.map(lambda leaf: leaf + everywhere, game)

    still = jax.lax.stop_gradient(game)
    survey = plan.survey(still)
    before = first_failure([*still._checks(), *plan.checks(still, survey)])
    field = plan.run(guard(before == Status.OK, game), survey)
    result = field.value()
    after = first_failure([*field.checks(), _finite_value(result)])
    status = jnp.where(before == Status.OK, after, before)

    ok = status == Status.OK
    stain = taint(ok, game)
    if isinstance(game.loss, Custom):
        stain += taint(field.differentiable_in_loss(), game.loss)
    error = jax.lax.stop_gradient(field).error(still._origin, jnp.zeros(()))
    error = None if error is None else jnp.where(ok, error, jnp.nan)
    return Solution(unless_failed(ok, result, stain), error, status, field, stain)


_compiled_run = jax.jit(run, static_argnums=1)


@jax.jit(static_argnums=1)
def _compiled_value(game: Any, plan: Plan) -> tuple[Scalar, Int[Array, ""], Bool[Array, ""]]:
    solution = run(game, plan)
    return solution.value, solution.status, solution._field.differentiable_in_loss()


def _finite_value(result: Scalar) -> Check:
    return finite_loss(jnp.isfinite(result))


def _raise_known_failure(game: Any, plan: Plan, status: Int[Array, ""], differentiable: Bool[Array, ""]) -> None:
    code = known(status)
    if code is not None and code != Status.OK:
        explain(game, plan, Status(int(code)))
    if (trusted := known(differentiable)) is not None and not trusted:
        _refuse_gradient(game.loss)


def explain(game: Any, plan: Plan, status: Status) -> None:
    """Raise the error for a game that is known to have this failing status."""
    values = all_known(game)
    if values is not None:
        with jax.core.eval_context():
            enforce(values._checks())
            enforce(plan.checks(values, jax.jit(plan.survey)(values)))
            solution = _compiled_run(values, plan)
            enforce([*solution._field.checks(), _finite_value(solution.value)])
    raise GameError(f"the game failed with status {status.name}", status)


@jax.custom_jvp
def _refuse_gradient(loss: Custom) -> None:
    """Does nothing, unless it is differentiated."""


@_refuse_gradient.defjvp
def _refuse_gradient_tangent(primals: Any, tangents: Any) -> Any:
    raise GameError(
        "the loss has a jump that it does not declare, so the gradient in its parameters would miss the jump's motion. "
        "In d=1, declare the jump with losses.Custom(fn, params, breakpoints=...); otherwise use a built-in loss or "
        "smooth the jump",
        Status.BAD_LOSS,
    )
