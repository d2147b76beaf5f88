"""`solve` and `value`."""

from jaxdrift._games.common import AbstractGame
from jaxdrift._games.conversion import as_game
from jaxdrift._schemes.plan import Request
from jaxdrift._schemes.running import solve_by, value_by
from jaxdrift._schemes.solution import Solution
from jaxdrift._schemes.solver import Solver
from jaxdrift._solving.arguments import TimesLike, as_request
from jaxdrift._validation.arrays import Scalar
from jaxdrift.solvers._auto import choose_solver


def solve(
    game: AbstractGame,
    solver: Solver | None = None,
    *,
    times: TimesLike = None,
    region: float = 3.0,
    throw: bool = True,
) -> Solution:
    """Solve a game.

    Args:
        game: A `Game` or a `DiscreteGame`.
        solver: One of `jaxdrift.solvers`, or your own `Solver`. The default is `Auto()`.
        times: The τ, or the rounds, to keep besides the first; `"all"` answers any. Static.
        region: How far from the start the solution can be queried, per axis, in standard deviations of the final
            position. Static. `inf` answers everywhere, for a formula or a loss that is flat or straight far away.
        throw: Whether a game that is known to fail raises `ValueError`. If not, or where it is traced, it gets a
            failing `status` and NaN in its value and gradient, and the rest of its batch is untouched.
    """
    game = as_game(game)
    return solve_by(game, choose_solver(game, solver)._plan(game, as_request(game, times, region)), throw=throw)


def value(game: AbstractGame, solver: Solver | None = None) -> Scalar:
    """The potential at the start, which is the minimax loss. It equals `solve(game, solver, region=0).value`.

    This is the function to hand to `jax.grad` and `jax.vmap`; the gradient is a game with the same structure.
    """
    game = as_game(game)
    return value_by(game, choose_solver(game, solver)._plan(game, Request(estimate=False)))
