"""Solving the games of one group."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrift._games import paths
from jaxdrift._games.paths import Recipe
from jaxdrift._schemes.interface import Flock, Plan, Request
from jaxdrift._solving.running import run
from jaxdrift._sweeps.blocks import choose_blocking, run_blocks, survey_blocking
from jaxdrift._sweeps.groups import Group, Places
from jaxdrift._tuning.refinement import refined
from jaxdrift._validation.status import Status

Results = dict[str, np.ndarray]


def gradient_name(path: str) -> str:
    return "d_" + path.replace(".", "_")


@dataclasses.dataclass(frozen=True)
class _Solve:
    """`reference` is a plan that judges the error of one which has no estimate of its own."""

    recipe: Recipe
    plan: Plan
    gradients: tuple[str, ...]
    reference: Plan | None

    def __call__(self, template: Any, values: list[Any], horizon: Any) -> dict[str, Any]:
        game = self.recipe.fill(template, values)

        def solved(moves: list[Any]) -> tuple[Any, Any]:
            moved = self.recipe.finish(paths.nudged(game, self.gradients, moves), horizon)
            solution = run(moved, self.plan, differentiable=bool(moves))
            return solution.value, (solution.status, solution.error_estimate)

        moves = [jnp.zeros_like(paths.read(template, path)) for path in self.gradients]
        (value, (status, error)), slopes = (
            jax.value_and_grad(solved, has_aux=True)(moves) if moves else (solved(moves), [])
        )
        for slope in slopes:
            status = jnp.where((status == Status.OK) & ~jnp.isfinite(slope).all(), np.int32(Status.BAD_LOSS), status)
        extra = {}
        if self.reference is not None:
            accurate = run(game, self.reference, differentiable=False)
            error, extra = abs(value - accurate.value) + accurate.error_estimate, {"judge": accurate.error_estimate}
        results = (
            {"value": value, "status": status}
            | extra
            | dict(zip(map(gradient_name, self.gradients), slopes, strict=True))
        )
        return results if error is None else results | {"error_estimate": error}


@dataclasses.dataclass(frozen=True)
class _Measure:
    recipe: Recipe
    function: Callable[[Any], Any]

    def __call__(self, template: Any, values: list[Any], horizon: Any) -> Any:
        return self.function(self.recipe.finish(self.recipe.fill(template, values), horizon))


def _measure_all(group: Group, function: Callable[[Any], Any]) -> np.ndarray:
    blocking = survey_blocking(group.size)
    blocks = run_blocks(_Measure(group.recipe, function), group, group.members(), blocking)
    return np.concatenate([results for _, results in blocks])


def solve_group(
    group: Group, places: Places, gradients: tuple[str, ...], atol: float | None
) -> Iterator[tuple[Places, Results]]:
    """The results for the games at these places. With `atol`, games that miss it go on to finer and finer grids.

    The first block is empty, and comes as soon as the program has begun to compile.
    Raises `GameError` once the games that are left cannot be solved.
    """
    game, solver, request = group.stand_in, group.solver, Request()
    plan = solver._plan_for_all(game, request, Flock(group.size, functools.partial(_measure_all, group)))
    judge = None if atol is None else solver._judge()
    reference = None if judge is None else judge._plan(game, request)
    # A resumed sweep has the blocks of the first run, and so its compilation.
    count = math.ceil(group.size / jax.process_count())

    while len(places):
        blocking = choose_blocking(plan, count, gradients=bool(gradients))
        unmet, judge_misses = [], False
        blocks = run_blocks(_Solve(group.recipe, plan, gradients, reference), group, places, blocking)
        yield places[:0], {}
        for block, results in blocks:
            again = np.zeros(len(block), bool)
            if atol is not None:
                solved, size = results["status"] == Status.OK, abs(results["value"])
                hopeless = solved & (plan.relative_rounding * size > atol)
                results["status"] = np.where(hopeless, Status.TOLERANCE_NOT_MET, results["status"])
                excess = results.get("error_estimate", 0 * size) / atol
                again = (solved & ~hopeless & ~(excess <= 1)) | (results["status"] == Status.GRID_TOO_COARSE)
                # As in `tune`, a judge must be four times as accurate as the tolerance before it can blame the solver.
                unjudged = solved & ~(results.get("judge", np.zeros(len(block))) <= atol / 4)
                judge_misses |= (again & unjudged).any()
            unmet.append(block[again])
            yield block[~again], {name: values[~again] for name, values in results.items()}
        if count := len(places := np.concatenate(unmet)):
            if judge is not None and judge_misses:
                judge, reference = refined(game, judge, request, math.nan)
            else:
                solver, plan = refined(game, solver, request, math.nan)
