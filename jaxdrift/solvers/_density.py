"""The `density` function."""

import numpy as np

from jaxdrift._core.density import Density, DensityPlan, density_of
from jaxdrift._core.problem import Request, lower
from jaxdrift._core.running import solve_by
from jaxdrift._core.solver import Solver, check_game, plan_for
from jaxdrift._core.times import KeptTimes, TimesLike
from jaxdrift._numerics.checks import enforce
from jaxdrift._numerics.modules import changed
from jaxdrift.games._common import AbstractGame, as_game
from jaxdrift.solvers import Auto, HighOrder, Recursion
from jaxdrift.solvers._auto import check_solver
from jaxdrift.solvers._grid.density import grid_flow
from jaxdrift.solvers._grid.monotone import plan_density
from jaxdrift.solvers._lattice.density import lattice_flow

# With times="all", this many equal intervals are kept.
_INTERVALS = 50


def density(
    game: AbstractGame, solver: Solver | None = None, *, times: TimesLike = None, throw: bool = True
) -> Density:
    """The sheep's distribution when both players are optimal, so that `.expect(game.loss)` is the value (15), less
    any `.cost()`.

    It is exact for a discrete game. For a continuous one it solves the Fokker–Planck equation (14). Either way it
    keeps its mass and is never negative.

    Args:
        game: A `Game` or a `DiscreteGame`.
        solver: A `Recursion` or a `HighOrder`, for its size and its memory limit.
        times: The τ, or the rounds, to keep besides the last. `"all"` keeps every round, or every multiple of 0.02.
        throw: As for `solve`.
    """
    game = as_game(game)
    problem = lower(game, times, throw=throw)
    if problem.is_symmetric:
        raise ValueError("density cannot take a game of many classes or experts; use play, with many sheep")
    if problem.rounds is None and problem.early_loss is not None:
        raise ValueError("density cannot take a Game that stops with a loss of the time; call game.discretize(rounds)")
    if solver is None or isinstance(solver, Auto):
        solver = HighOrder() if problem.rounds is None else Recursion()
    check_solver(solver)
    check_game(solver, game)
    kept = changed(problem.kept, has_deadline=True).listed(problem.rounds)
    if isinstance(solver, HighOrder):
        kept = tuple((np.arange(_INTERVALS + 1) / _INTERVALS).tolist()) if problem.kept.is_all else kept
        problem = changed(problem, kept=KeptTimes())
        plan = plan_density(problem, kept, solver.points, solver.backend, solver.memory_limit)
        planned = DensityPlan(plan, kept, grid_flow)
    elif isinstance(solver, Recursion):
        problem = changed(problem, kept=KeptTimes.of("all", problem.rounds))
        planned = DensityPlan(plan_for(solver, game, problem, Request()), kept, lattice_flow)
    else:
        raise ValueError(f"a density needs solvers.HighOrder() or solvers.Recursion(), not {solver!r}")
    result, verdict = density_of(planned, solve_by(problem, planned.plan, throw=throw), problem)
    if throw:
        enforce(verdict.checks())
    return result
