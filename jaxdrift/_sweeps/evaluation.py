"""Solving the games of one group."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrift._games import paths
from jaxdrift._games.paths import Recipe
from jaxdrift._numerics.checks import GameError, Status
from jaxdrift._solving.driver import run
from jaxdrift._studies.tuning import refined, rounding_error
from jaxdrift._sweeps.blocks import Places, choose_blocking, run_blocks
from jaxdrift._sweeps.groups import Group
from jaxdrift.solvers import HighOrder, Recursion
from jaxdrift.solvers._base import DEFAULT_MEMORY_LIMIT, Plan, Request, Solver
from jaxdrift.solvers._closed_form import FormulaPlan
from jaxdrift.solvers._grid_plan import GridSolver
from jaxdrift.solvers._recursion import needed_band, rounded_up

Results = dict[str, np.ndarray]

# Below this many cell updates, finding the narrowest band takes longer than keeping the whole lattice.
_WORTH_A_BAND = 2**28


def gradient_name(path: str) -> str:
    return "d_" + path.replace(".", "_")


@dataclasses.dataclass(frozen=True)
class _Solve:
    """`reference` is a plan that judges the error of one which has no estimate of its own."""

    recipe: Recipe
    plan: Plan
    gradients: tuple[str, ...]
    reference: Plan | None

    def __call__(self, template: Any, values: list[Any]) -> dict[str, Any]:
        game = self.recipe.fill(template, values)

        def solved(moves: list[Any]) -> tuple[Any, Any]:
            solution = run(self.recipe.finish(paths.nudged(game, self.gradients, moves)), self.plan)
            return solution.value, (solution.status, solution.error_estimate)

        moves = [jnp.zeros_like(paths.read(template, path)) for path in self.gradients]
        (value, (status, error)), slopes = (
            jax.value_and_grad(solved, has_aux=True)(moves) if moves else (solved(moves), [])
        )
        for slope in slopes:
            status = jnp.where((status == Status.OK) & ~jnp.isfinite(slope).all(), np.int32(Status.BAD_LOSS), status)
        if self.reference is not None:
            accurate = run(game, self.reference)
            error = abs(value - accurate.value) + accurate.error_estimate
        results = {"value": value, "status": status} | dict(
            zip(map(gradient_name, self.gradients), slopes, strict=True)
        )
        return results if error is None else results | {"error_estimate": error}


@dataclasses.dataclass(frozen=True)
class _NeededBand:
    recipe: Recipe

    def __call__(self, template: Any, values: list[Any]) -> Any:
        return needed_band(self.recipe.finish(self.recipe.fill(template, values)))


def solve_group(
    group: Group, places: Places, solver: Solver, gradients: tuple[str, ...], atol: float | None
) -> Iterator[tuple[Places, Results]]:
    """The results for the games at these places. With `atol`, games that miss it go on to finer and finer grids.

    Raises `ValueError` once the games that are left cannot be solved.
    """
    game, request = group.stand_in, Request()
    if isinstance(solver, Recursion) and solver.band is None:
        solver = _with_band(group, game, solver)
    plan, reference = solver._plan(game, request), None
    memory_limit = getattr(solver, "memory_limit", DEFAULT_MEMORY_LIMIT)
    if atol is not None and isinstance(solver, GridSolver) and not isinstance(solver, HighOrder):
        reference = HighOrder(memory_limit=memory_limit)._plan(game, request)

    while len(places):
        blocking = choose_blocking(plan, group.size, gradients=bool(gradients), memory_limit=memory_limit)
        unmet = []
        for block, results in run_blocks(_Solve(group.recipe, plan, gradients, reference), group, places, blocking):
            again = np.zeros(len(block), bool)
            if atol is not None:
                solved, size = results["status"] == Status.OK, abs(results["value"])
                hopeless = solved & (rounding_error(game, size) > atol)
                results["status"] = np.where(hopeless, Status.TOLERANCE_NOT_MET, results["status"])
                missed = ~(results.get("error_estimate", 0 * size) <= atol)
                again = (solved & ~hopeless & missed) | (results["status"] == Status.GRID_TOO_COARSE)
            unmet.append(block[again])
            yield block[~again], {name: values[~again] for name, values in results.items()}
        if len(places := np.concatenate(unmet)):
            assert isinstance(solver, GridSolver)
            solver, plan = refined(game, solver, request, 2 if game.dimension == 1 else 1.5)


def _with_band(group: Group, game: Any, solver: Recursion) -> Recursion:
    """The solver with the narrowest band that suits every game of the group that fits in memory."""
    bands = {math.inf}
    whole = Recursion(math.inf, memory_limit=math.inf)._plan(game, Request())
    if whole.cells * whole.time_steps * group.size > _WORTH_A_BAND or whole.gigabytes > solver.memory_limit:
        blocking = choose_blocking(FormulaPlan(Request()), group.size, gradients=False, memory_limit=math.inf)
        blocks = run_blocks(_NeededBand(group.recipe), group, group.members(), blocking)
        bands = {rounded_up(band) for _, needed in blocks for band in np.unique(np.ceil(8 * needed) / 8)}
    for band in sorted(bands, reverse=True):
        narrowed = dataclasses.replace(solver, band=band)
        try:
            narrowed._plan(game, Request())
        except GameError:
            continue
        break
    return narrowed
