"""`solve` and `value`."""

from jaxdrift._core.plan import Plan
from jaxdrift._core.problem import Problem, Request, lower
from jaxdrift._core.running import solve_by, value_by
from jaxdrift._core.solution import Solution
from jaxdrift._core.solver import Solver, plan_for, with_solver
from jaxdrift._core.times import TimesLike
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.checks import as_size
from jaxdrift.games._common import AbstractGame, as_game
from jaxdrift.solvers._auto import choose_solver
from jaxdrift.solvers._lattice.recursion import Recursion


def solve(
    game: AbstractGame,
    solver: Solver | None = None,
    *,
    times: TimesLike = None,
    region: float = 3.0,
    throw: bool = True,
) -> Solution:
    """Solve a game.

    Unless the solver names its grid, the value is within 1% of the truth, or within 10⁻⁴ of the payoffs' range. An
    eager call refines the grid until it can show that, and a traced one fails if its first grid cannot.

    Args:
        game: A `Game` or a `DiscreteGame`.
        solver: One of `jaxdrift.solvers`, or your own `Solver`. The default is `Auto()`.
        times: The τ, or the rounds, to keep besides the first; `"all"` answers any. Static.
        region: How far from the start the solution can be queried, per axis, in standard deviations of the final
            position. Static. `inf` answers everywhere, for a formula or a loss that is flat or straight far away.
        throw: Whether a game that is known to fail raises `ValueError`. If not, or where it is traced, it gets a
            failing `status` and NaN in its value and gradient, and the rest of its batch is untouched.
    """
    request = Request(as_size(region, "region", zero=True, infinite=True))
    problem, plan, solver = _prepared(as_game(game), solver, times, request, throw=throw)
    return solve_by(problem, plan, throw=throw, scheme=solver)


def value(game: AbstractGame, solver: Solver | None = None) -> Scalar:
    """The potential at the start, which is the minimax loss. It equals `solve(game, solver, region=0).value`.

    This is the function to hand to `jax.grad` and `jax.vmap`; the gradient is a game with the same structure.
    """
    return value_by(*_prepared(as_game(game), solver, None, Request(estimate=False), throw=True))


def _prepared(
    game: AbstractGame, solver: Solver | None, times: TimesLike, request: Request, *, throw: bool
) -> tuple[Problem, Plan, Solver]:
    """Lower the game, choose its solver, and size the work."""
    problem = lower(game, times, throw=throw)
    solver = choose_solver(problem, solver)
    if type(solver) is Recursion and not request.estimate:
        problem = solver._with_spare_rounds(problem)
    plan = plan_for(solver, game, problem, request)
    return with_solver(problem, game, solver), plan, solver
