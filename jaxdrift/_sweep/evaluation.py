"""Solving the games of one group."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxdrift._core.plan import TOO_COARSE, Plan, finer_plan
from jaxdrift._core.problem import Request, lower
from jaxdrift._core.running import run
from jaxdrift._core.solver import Solver, with_solver
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.checks import Status
from jaxdrift._studies.tuning import Refinement
from jaxdrift._sweep.blocks import Block, Places, choose_blocking
from jaxdrift._sweep.groups import Group
from jaxdrift.games import _paths as paths
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._paths import Recipe

Results = dict[str, np.ndarray]


def gradient_name(path: str) -> str:
    return "d_" + path.replace(".", "_")


@dataclasses.dataclass(frozen=True)
class _Solve:
    """Solves one game of a block. If the `plan` has no error estimate, its error is the gap to the `reference` plan."""

    recipe: Recipe
    solver: Solver
    plan: Plan
    gradients: tuple[str, ...]
    reference: Plan | None

    def __call__(self, template: AbstractGame, values: list[Array], last_round: Scalar | None) -> dict[str, Array]:
        game = self.recipe.fill(template, values)

        def solved(moves: list[Array]) -> tuple[Scalar, tuple[Array, Scalar | None]]:
            moved = self.recipe.finish(paths.nudged(game, self.gradients, moves), last_round)
            solution, _ = run(with_solver(lower(moved), moved, self.solver), self.plan, differentiable=bool(moves))
            return solution.value, (solution.status, solution.error_estimate)

        moves = [jnp.zeros_like(paths.read(template, path)) for path in self.gradients]
        if [move.size for move in moves] == [1] and self.plan.cost.target is not None:
            # For one number, a kernel's tangent is quicker than its adjoint.
            value, slope, (status, error) = jax.jvp(solved, (moves,), ([1 + moves[0]],), has_aux=True)
            slopes = [slope.reshape(moves[0].shape)]
        elif moves:
            (value, (status, error)), slopes = jax.value_and_grad(solved, has_aux=True)(moves)
        else:
            (value, (status, error)), slopes = solved(moves), []
        for slope in slopes:
            status = jnp.where((status == Status.OK) & ~jnp.isfinite(slope).all(), np.int32(Status.BAD_LOSS), status)
        results = {"value": value, "status": status}
        if self.reference is not None:
            accurate, _ = run(lower(self.recipe.finish(game, last_round)), self.reference, differentiable=False)
            results["reference_error"] = jnp.zeros(()) if accurate.error_estimate is None else accurate.error_estimate
            error = abs(value - accurate.value) + results["reference_error"]
        if error is not None:
            results["error_estimate"] = error
        return results | dict(zip(map(gradient_name, self.gradients), slopes, strict=True))


def solve_group(group: Group, places: Places) -> Iterator[Block]:
    """The results for the games at these places. Games that miss the sweep's `atol`, or with none a default solver's
    own tolerance, go on to finer and finer grids.

    The first block is empty, and comes as soon as the program has begun to compile.
    Raises `GameError` once the games that are left cannot be solved.
    """
    gradients, atol = group.description.gradients, group.description.atol
    grid = Refinement(group.stand_in, group.problem, group.solver, Request(), group.batch, measured=atol is not None)
    if atol is not None:
        grid.coarsen()
    # A resumed sweep has the blocks of the first run, and so its compilation.
    count = math.ceil(group.batch.size / jax.process_count())
    while len(places):
        reference = None if grid.reference is None else grid.reference.plan
        job = _Solve(group.recipe, grid.solver, grid.plan, gradients, reference)
        blocks = group.run(job, places, choose_blocking(grid.plan.cost, count, gradients=bool(gradients)))
        yield places[:0], {}
        unmet, reference_error = [], 0.0
        finer = finer_plan(grid.solver, group.problem, grid.plan, batch=group.batch) if atol is None else None
        for block, results in blocks:
            again = np.isin(results["status"], TOO_COARSE)
            if atol is not None:
                solved, zeros = results["status"] == Status.OK, np.zeros(len(block))
                hopeless = solved & grid.is_below_rounding(abs(results["value"]), atol)
                results["status"] = np.where(hopeless, Status.TOLERANCE_NOT_MET, results["status"])
                misses = solved & ~hopeless & ~(results.get("error_estimate", zeros) <= atol)
                reference_error = results.get("reference_error", zeros)[misses].max(initial=reference_error)
                again |= misses
            elif finer is None:
                again[:] = False
            unmet.append(block[again])
            yield block[~again], {name: values[~again] for name, values in results.items()}
        places = np.concatenate(unmet)
        count = len(places)
        if count and atol is not None:
            # Games miss by different amounts, so the steps are small, and each stops at the first grid that serves it.
            grid.refine(math.nan, reference_error / atol)
        elif finer is not None:
            grid.plan = finer
