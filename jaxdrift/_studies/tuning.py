"""Finding a solver that meets a tolerance."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._games.common import AbstractGame
from jaxdrift._games.discrete import DiscreteGame
from jaxdrift._numerics.arrays import all_known, as_size, epsilon
from jaxdrift._numerics.checks import GameError, Status
from jaxdrift._solving.arguments import as_game, as_request, choose_solver
from jaxdrift._solving.driver import solve
from jaxdrift._solving.solution import Solution
from jaxdrift.solvers import HighOrder, Recursion
from jaxdrift.solvers._base import Plan, Request, Solver
from jaxdrift.solvers._grid_plan import GridSolver
from jaxdrift.solvers._recursion import RecursionPlan

# About a minute on one core. A finer grid is still there for whoever asks for its points.
MOST_UPDATES = 1e11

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
    if not isinstance(solver, GridSolver):
        value = abs(float(solve(game, solver, times=request.times, region=request.region).value))
        if rounding_error(game, value) > atol + rtol * value:
            raise below_rounding(atol + rtol * value)
        plan = solver._plan(game, request)
        if isinstance(solver, Recursion) and isinstance(plan, RecursionPlan):
            return dataclasses.replace(solver, band=plan.layout.band)
        return solver

    reference = None
    if not isinstance(solver, HighOrder):
        accurate = _tune(game, HighOrder(memory_limit=solver.memory_limit), request, atol / 4, rtol / 4)
        reference = solve(game, accurate, times=request.times, region=request.region)
    plan = solver._plan(game, request)
    solver = dataclasses.replace(solver, points=2 * plan.half_cells + 1)
    while True:
        solution = solve(game, solver, times=request.times, region=request.region, throw=False)
        if solution.status == Status.GRID_TOO_COARSE:
            excess = 2**solver._order
        else:
            if solution.status != Status.OK:
                solve(game, solver, times=request.times, region=request.region)
            sizes, errors = _errors(solution, reference, request)
            tolerances = atol + rtol * sizes
            if (too_fine := 2 * epsilon() * math.sqrt(plan.time_steps) * sizes > tolerances).any():
                raise below_rounding(float(tolerances[too_fine].min()))
            excess = float(jnp.where(errors > 0, errors / tolerances, 0).max())
            if excess <= 1:
                return solver
        # Refuse at once if even a hopeful rate of convergence is out of reach.
        hopeful = excess ** (1 / (6 if isinstance(solver, HighOrder) else 1))
        refined(game, solver, request, min(hopeful, 1e3))
        solver, plan = refined(game, solver, request, float(np.clip(1.15 * hopeful, 1.3, 8)))


def refined(game: Any, solver: GridSolver, request: Request, factor: float) -> tuple[GridSolver, Any]:
    """A solver with `factor` times the resolution, and its plan, unless it is out of reach."""
    finer = solver._refined(solver._plan(game, request), factor)
    needs = f"the tolerance needs {type(solver).__name__} to have at least {finer.points:,} points"
    try:
        plan: Plan = finer._plan(game, request)
    except GameError as error:
        raise GameError(f"{needs}, and then {error}", Status.TOLERANCE_NOT_MET) from error
    if plan.cells * plan.time_steps > MOST_UPDATES:
        other = "declare any jumps in the loss" if isinstance(solver, HighOrder) else "use solvers.HighOrder()"
        raise GameError(
            f"{needs}, which is {plan.cells * plan.time_steps:.1e} cell updates and over the limit of "
            f"{MOST_UPDATES:.0e}; loosen it, {other}, or set the points yourself",
            Status.TOLERANCE_NOT_MET,
        )
    return finer, plan


def rounding_error(game: Any, size: Any) -> Any:
    """The error of a solver that is exact but for rounding."""
    return epsilon() * size * (4 + (math.sqrt(game.rounds) if isinstance(game, DiscreteGame) else 4))


def below_rounding(tolerance: float) -> GameError:
    remedy = "no solver can meet it"
    if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        remedy = "turn on float64 with jax.config.update('jax_enable_x64', True), or set JAX_ENABLE_X64=1"
    precision = jnp.result_type(float).name
    message = f"a tolerance of {tolerance:.2g} is below the rounding error of {precision}; {remedy}"
    return GameError(message, Status.TOLERANCE_NOT_MET)


def _errors(solution: Solution, reference: Solution | None, request: Request) -> tuple[Array, Array]:
    """The size of the potential and a bound on its error, at points all over the region and at each kept time."""
    field = solution._field
    nodes = field.nodes(jnp.zeros(()))
    stride = max(1, len(nodes) // {1: 200, 2: 24, 3: 8}[nodes.shape[-1]])
    chosen = np.unique([*range(0, len(nodes), stride), len(nodes) // 2, len(nodes) - 1])
    points = nodes[np.ix_(*[chosen] * nodes.shape[-1])].reshape(-1, nodes.shape[-1])
    times = jnp.asarray(_ANY_TIME if request.times == "all" else request.times)
    potentials, errors = _potential_and_error((reference or solution)._field, points, times)
    if reference is not None:
        errors += abs(_potential_and_error(field, points, times)[0] - potentials)
    return abs(potentials), errors


@jax.jit
def _potential_and_error(field: Any, points: Float[Array, "count d"], times: Float[Array, " times"]) -> Any:
    def at_time(time: Array) -> Any:
        return jax.vmap(lambda point: (field.potential(point, time), field.error(point, time)))(points)

    return jax.lax.map(at_time, times)
