"""`solve` and `value`, which raise for a game that is known to fail."""

from typing import Any

import jax
from jaxtyping import Array, Bool, Int

from jaxdrift._games.common import AbstractGame
from jaxdrift._schemes.interface import Plan, Request, Solver
from jaxdrift._solving.arguments import as_game, as_request, choose_solver
from jaxdrift._solving.running import finite_value, run, run_for_value
from jaxdrift._solving.solution import Solution
from jaxdrift._validation.arrays import Scalar, all_known, known
from jaxdrift._validation.checks import enforce
from jaxdrift._validation.status import GameError, Status
from jaxdrift.losses._base import Loss


def solve(
    game: AbstractGame, solver: Solver | None = None, *, times: Any = None, region: float = 3.0, throw: bool = True
) -> Solution:
    """Solve a game.

    Args:
        game: A `Game` or a `DiscreteGame`.
        solver: One of `jaxdrift.solvers`. The default is `Recursion` for a discrete game, `ClosedForm` where the
            game's types show that it applies, `Radial` for a radial game in d ≥ 2, and `HighOrder` otherwise.
        times: The τ, or the rounds, to keep besides the first; `"all"` answers any. Static.
        region: How far from the start the solution can be queried, per axis, in standard deviations of the final
            position. Static.
        throw: Whether a game that is known to fail raises `ValueError`. If not, or where it is traced, it gets a
            failing `status` and NaN in its value and gradient, and the rest of its batch is untouched.
    """
    game = as_game(game)
    plan = choose_solver(game, solver)._plan(game, as_request(game, times, region))
    return solve_by(game, plan, throw=throw)


def solve_by(game: AbstractGame, plan: Plan, *, throw: bool) -> Solution:
    solution, differentiable = _compiled_run(game, plan)
    if throw:
        _raise_known_failure(game, plan, solution.status, differentiable)
    return solution


def value(game: AbstractGame, solver: Solver | None = None) -> Scalar:
    """The potential at the start, which is the minimax loss. It equals `solve(game, solver, region=0).value`.

    This is the function to hand to `jax.grad` and `jax.vmap`; the gradient is a game with the same structure.
    """
    game = as_game(game)
    plan = choose_solver(game, solver)._plan(game, Request(estimate=False))
    result, status, differentiable = run_for_value(game, plan)
    _raise_known_failure(game, plan, status, differentiable)
    return result


@jax.jit(static_argnums=1)
def _compiled_run(game: Any, plan: Plan) -> tuple[Solution, Bool[Array, ""]]:
    solution = run(game, plan)
    return solution, solution._field.differentiable_in_loss()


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
            solution, _ = _compiled_run(values, plan)
            enforce([*solution._field.checks(), finite_value(solution.value)])
    raise GameError(f"the game failed with status {status.name}", status)


@jax.custom_jvp
def _refuse_gradient(loss: Loss) -> None:
    """Does nothing, unless it is differentiated."""


@_refuse_gradient.defjvp
def _refuse_gradient_tangent(primals: Any, tangents: Any) -> Any:
    raise GameError(
        "the loss has a jump that it does not declare, so the gradient in its parameters would miss the jump's motion. "
        "In d=1, declare the jump in the loss's breakpoints; in any d, write it as a losses.Region(level, params)",
        Status.BAD_LOSS,
    )
