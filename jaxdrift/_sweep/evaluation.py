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
from jaxdrift._core.solver import Solver, plan_for, with_solver
from jaxdrift._numerics.arrays import Scalar
from jaxdrift._numerics.checks import Status
from jaxdrift._studies.tuning import Refinement
from jaxdrift._sweep.blocks import Places, choose_blocking, run_blocks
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
        extra = {}
        if self.reference is not None:
            accurate, _ = run(lower(self.recipe.finish(game, last_round)), self.reference, differentiable=False)
            own_error = jnp.zeros(()) if accurate.error_estimate is None else accurate.error_estimate
            error, extra = abs(value - accurate.value) + own_error, {"reference_error": own_error}
        results = (
            {"value": value, "status": status}
            | extra
            | dict(zip(map(gradient_name, self.gradients), slopes, strict=True))
        )
        return results if error is None else results | {"error_estimate": error}


def solve_group(
    group: Group, places: Places, gradients: tuple[str, ...], atol: float | None
) -> Iterator[tuple[Places, Results]]:
    """The results for the games at these places. Games that miss `atol`, or a default solver's own tolerance, go on to
    finer and finer grids.

    The first block is empty, and comes as soon as the program has begun to compile.
    Raises `GameError` once the games that are left cannot be solved.
    """
    game, request = group.stand_in, Request()
    refinement = None if atol is None else Refinement(game, group.problem, group.solver, request, group.batch)
    # A resumed sweep has the blocks of the first run, and so its compilation.
    count = math.ceil(group.size / jax.process_count())

    plan = plan_for(group.solver, game, group.problem, request, group.batch)
    while len(places):
        solver, plan = (group.solver, plan) if refinement is None else (refinement.solver, refinement.plan)
        reference = None if refinement is None or refinement.reference is None else refinement.reference.plan
        finer = finer_plan(solver, group.problem, plan, batch=group.batch) if refinement is None else None
        blocking = choose_blocking(plan.cost, count, gradients=bool(gradients))
        blocks = run_blocks(_Solve(group.recipe, solver, plan, gradients, reference), group, places, blocking)
        unmet, reference_errors = [], [np.zeros(1)]
        yield places[:0], {}
        for block, results in blocks:
            again = np.isin(results["status"], TOO_COARSE) & (finer is not None)
            if refinement is not None and atol is not None:
                solved, zeros = results["status"] == Status.OK, np.zeros(len(block))
                too_coarse = np.isin(results["status"], TOO_COARSE)
                hopeless = solved & refinement.is_below_rounding(abs(results["value"]), atol)
                results["status"] = np.where(hopeless, Status.TOLERANCE_NOT_MET, results["status"])
                misses = solved & ~hopeless & ~(results.get("error_estimate", zeros) <= atol)
                again = misses | too_coarse
                reference_errors.append(results.get("reference_error", zeros)[misses] / atol)
            unmet.append(block[again])
            yield block[~again], {name: values[~again] for name, values in results.items()}
        places, plan = np.concatenate(unmet), finer or plan
        count = len(places)
        if count and refinement is not None:
            # Games miss by different amounts, so the steps are small, and each stops at the first grid that serves it.
            refinement.refine(math.nan, np.concatenate(reference_errors).max())
