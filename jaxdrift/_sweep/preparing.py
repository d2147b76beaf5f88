"""From a sweep's arguments to its description, its groups with their solvers, and an empty ledger."""

import dataclasses
import math
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from jaxdrift._core.problem import Problem
from jaxdrift._core.solver import Solver, estimates_error, is_built_in
from jaxdrift._numerics.arrays import all_known, epsilon
from jaxdrift._numerics.checks import GameError, as_size
from jaxdrift._studies.tuning import below_rounding, needs_reference
from jaxdrift._sweep.axes import read_axes
from jaxdrift._sweep.evaluation import gradient_name
from jaxdrift._sweep.groups import Group, make_groups
from jaxdrift._sweep.ledger import Ledger
from jaxdrift._sweep.own_code import code_digest, own_programs
from jaxdrift._sweep.record import UNKNOWN_CODE, Description
from jaxdrift.games import _paths as paths
from jaxdrift.games._common import AbstractGame, as_game
from jaxdrift.solvers._auto import check_solver


def describe(
    game: AbstractGame,
    axes: Mapping[str, Any],
    solver: Solver | Sequence[Solver] | None,
    atol: float | None,
    gradients: str | Sequence[str],
) -> Description:
    if all_known(game := as_game(game)) is None:
        raise ValueError("sweep runs eagerly; under jit, use jax.vmap(jaxdrift.value)")
    solvers = () if solver is None else tuple(solver) if isinstance(solver, Sequence) else (solver,)
    for each in solvers:
        check_solver(each)
    if atol is not None and (atol := as_size(atol, "atol")) < epsilon():
        raise below_rounding(atol)
    wanted = (gradients,) if isinstance(gradients, str) else tuple(dict.fromkeys(gradients))
    return Description(game, tuple(read_axes(game, axes)), solvers, atol, wanted)


def prepared(description: Description) -> tuple[Description, list[Group], list[Solver | None], Ledger]:
    groups = make_groups(description.game, description.axes, description.solvers, description.gradients)
    solvers = _assign_solvers(groups, description.solvers)
    description = _with_code(description, groups, solvers)
    if description.code is not None:
        groups = [dataclasses.replace(group, code=description.code) for group in groups]
    games = math.prod(len(axis.labels) for axis in description.axes)
    ledger = Ledger(games, _variable_shapes(groups, solvers, description))
    for group, solver in zip(groups, solvers, strict=True):
        ledger.needs_check[group.members()] = solver is not None and _could_be_wrong(group.problem, solver)
    return description, groups, solvers, ledger


def _could_be_wrong(problem: Problem, solver: Solver) -> bool:
    """Whether a release that checked no numbers could have stored one that is refused or different today."""
    if not is_built_in(solver):
        return bool(problem.terms)
    if problem.rounds is not None:
        return (problem.is_symmetric and not problem.noise.are_experts) or problem.rounds * epsilon() > 0.01
    return solver._is_checked or problem.loss.weights is not None


def _with_code(description: Description, groups: list[Group], solvers: list[Solver | None]) -> Description:
    if not (programs := list(own_programs(groups, solvers, with_gradients=bool(description.gradients)))):
        return description
    return dataclasses.replace(description, code=code_digest(programs) or UNKNOWN_CODE + uuid.uuid4().hex)


def _assign_solvers(groups: list[Group], given: tuple[Solver, ...]) -> list[Solver | None]:
    solvers: list[Solver | None] = []
    for group in groups:
        try:
            solvers.append(None if group.fault else group.solver)
        except GameError:
            solvers.append(None)
    solved = [group for group, solver in zip(groups, solvers, strict=True) if solver is not None]
    if given and solved and not any(group.given_solvers for group in solved):
        raise ValueError(f"solver {given[0]!r} is for a {given[0].solves.__name__}, and this sweep has none")
    return solvers


def _variable_shapes(
    groups: list[Group], solvers: list[Solver | None], description: Description
) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"value": ()}
    if any(estimates_error(solver) or (description.atol and needs_reference(solver)) for solver in solvers if solver):
        shapes["error_estimate"] = ()
    for path in description.gradients:
        found = {paths.read(group.template, path).shape for group in groups if not group.fault}
        if len(found) > 1:
            raise ValueError(f"gradient {path!r} has different shapes in different games, {found}; split the sweep")
        shapes[gradient_name(path)] = next(iter(found), ())
    return shapes
