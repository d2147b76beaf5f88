"""`solve` and `value`."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from jaxtyping import ArrayLike

from jaxdrift._core.plan import Plan
from jaxdrift._core.problem import Problem, Request, lower
from jaxdrift._core.running import solve_by, value_by
from jaxdrift._core.solution import Solution
from jaxdrift._core.solver import Solver, plan_for, with_solver
from jaxdrift._numerics.arrays import Scalar, is_traced, show
from jaxdrift._numerics.checks import as_size
from jaxdrift.games._common import AbstractGame, as_game, rounds_of
from jaxdrift.solvers._auto import choose_solver

MOST_TIMES = 10**6


TimesLike = ArrayLike | Sequence[float] | Literal["all"] | None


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
    game = as_game(game)
    problem, plan, solver = _prepared(game, solver, as_request(game, times, region), throw=throw)
    return solve_by(problem, plan, throw=throw, scheme=solver)


def value(game: AbstractGame, solver: Solver | None = None) -> Scalar:
    """The potential at the start, which is the minimax loss. It equals `solve(game, solver, region=0).value`.

    This is the function to hand to `jax.grad` and `jax.vmap`; the gradient is a game with the same structure.
    """
    return value_by(*_prepared(as_game(game), solver, Request(estimate=False), throw=True))


def _prepared(
    game: AbstractGame, solver: Solver | None, request: Request, *, throw: bool
) -> tuple[Problem, Plan, Solver]:
    """Lower the game, choose its solver, and size the work."""
    problem = lower(game, throw=throw)
    solver = choose_solver(problem, solver)
    plan = plan_for(solver, game, problem, request)
    return with_solver(problem, game, solver), plan, solver


def as_request(game: AbstractGame, times: TimesLike, region: float) -> Request:
    region = as_size(region, "region", zero=True, infinite=True)
    if isinstance(times, str) and times == "all":
        return Request("all", region)
    if (count := len(times) if isinstance(times, range | list) else getattr(times, "size", 0)) > MOST_TIMES:
        raise ValueError(f"times has {count:,} entries, over the limit of {MOST_TIMES:,}; pass times='all'")
    if is_traced(times):
        raise ValueError("times is static, so it cannot be traced; pass Python numbers, or times='all'")
    values = np.asarray([] if times is None else list(times) if isinstance(times, range) else times).ravel()
    if values.dtype.kind not in "fiu":
        raise ValueError(f"times must be a list of numbers or 'all', not {times!r}")
    rounds = rounds_of(game)
    if rounds is not None:
        if not ((values >= 0) & (values <= rounds) & (abs(values - np.round(values)) < 1e-6)).all():
            raise ValueError(f"times must be whole rounds from 0 to {rounds}, not {show(values)}")
        return Request(tuple(sorted({0, *np.round(values).astype(int).tolist()})), region)
    if not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"times must lie in [0, 1], not {show(values)}")
    return Request(tuple(sorted({0.0, *values.astype(float).tolist()})), region)
