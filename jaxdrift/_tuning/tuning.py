"""Finding a solver that meets a tolerance."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._games.common import AbstractGame
from jaxdrift._schemes.interface import Request, Solver
from jaxdrift._solving.arguments import as_game, as_request, choose_solver
from jaxdrift._solving.driver import solve_by
from jaxdrift._solving.solution import Solution
from jaxdrift._tuning.refinement import below_rounding, refined
from jaxdrift._validation.arrays import all_known, as_size
from jaxdrift._validation.status import Status

_ANY_TIME = (0.0, 0.5, 0.9, 0.99)


def tune(
    game: AbstractGame,
    solver: Solver | None = None,
    *,
    atol: float,
    rtol: float = 0,
    times: Any = None,
    region: float = 0,
) -> Solver:
    """A solver of the same kind, with fixed settings, whose potential is within atol + rtol·|φ| of the truth.

    That holds when it is solved with these `times` and this `region`; for `times="all"`, up to τ = 0.99. Tuning runs
    eagerly. If no solver can meet the tolerance, the `ValueError` says why.
    """
    atol, rtol = as_size(atol, "atol", zero=True), as_size(rtol, "rtol", zero=True)
    if atol == rtol == 0:
        raise ValueError("atol or rtol must be positive")
    if all_known(game := as_game(game)) is None:
        raise ValueError("tune runs eagerly; tune outside jit and vmap, and pass the solver in")
    solver, request = choose_solver(game, solver), as_request(game, times, region)
    with jax.core.eval_context():
        return _tune(as_game(all_known(game)), solver, request, atol, rtol)


def _tune(game: Any, solver: Solver, request: Request, atol: float, rtol: float) -> Solver:
    plan, reference = solver._plan(game, request), None
    if (judge := solver._judge()) is not None:
        accurate = _tune(game, judge, request, atol / 4, rtol / 4)
        reference = solve_by(game, accurate._plan(game, request), throw=True)
    solver = solver._pinned(plan)
    while True:
        solution = solve_by(game, plan, throw=False)
        if solution.status == Status.GRID_TOO_COARSE:
            excess = math.nan
        else:
            if solution.status != Status.OK:
                solve_by(game, plan, throw=True)
            sizes, errors = _errors(solution, reference, request) if solver._best_order else (abs(solution.value), 0)
            tolerances = np.asarray(atol + rtol * sizes)
            if (too_fine := plan.relative_rounding * np.asarray(sizes) > tolerances).any():
                raise below_rounding(float(tolerances[too_fine].min()))
            if (excess := float(np.max(errors / np.maximum(tolerances, np.finfo(tolerances.dtype).tiny)))) <= 1:
                return solver
        solver, plan = refined(game, solver, request, excess)


def _errors(solution: Solution, reference: Solution | None, request: Request) -> tuple[Array, Array]:
    """The size of the potential and a bound on its error, at points all over the region and at each kept time."""
    nodes = solution._nodes()
    stride = max(1, len(nodes) // {1: 200, 2: 24, 3: 8}.get(nodes.ndim - 1, 2))
    chosen = np.unique([*range(0, len(nodes), stride), len(nodes) // 2, len(nodes) - 1])
    points = nodes[np.ix_(*[chosen] * (nodes.ndim - 1))].reshape(-1, nodes.shape[-1])
    times = jnp.asarray(_ANY_TIME if request.times == "all" else request.times)
    potentials, errors = _potential_and_error(reference or solution, points, times)
    if reference is not None:
        errors += abs(_potential_and_error(solution, points, times)[0] - potentials)
    return abs(potentials), errors


@jax.jit
def _potential_and_error(solution: Solution, points: Float[Array, "count d"], times: Float[Array, " times"]) -> Any:
    def at_time(time: Array) -> Any:
        return jax.vmap(lambda point: solution._potential_and_error(point, time))(points)

    return jax.lax.map(at_time, times)
