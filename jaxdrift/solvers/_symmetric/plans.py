"""Choosing and sizing the plan for a game of many classes or experts."""

import math

from jaxdrift._core.problem import Request, ScoresProblem
from jaxdrift._core.rounding import check_rounds
from jaxdrift._native.backends import Backend, choose_target
from jaxdrift.solvers._symmetric.classes import ClassesLimit, ClassesPlan
from jaxdrift.solvers._symmetric.experts import ExpertsLimit, ExpertsPlan
from jaxdrift.solvers._symmetric.limit import LimitPlan, far_behind
from jaxdrift.solvers._symmetric.rounds import SortedPlan

_NO_KERNEL = "it is one of many classes or experts"
# By the number of scores: the finest grid's cells to a deviation.
_FOR_EXPERTS = {2: 24, 3: 20, 4: 14, 5: 10, 6: 6.5, 7: 5, 8: 4}
_FOR_CLASSES = {2: 48, 3: 24, 4: 12, 5: 8, 6: 5.5}
_COARSEST = 3.2
# A game that stops at a rate is all but over after this many of its mean lifetimes.
_LIFETIMES = 10.0


def plan_rounds(problem: ScoresProblem, request: Request, backend: Backend, memory_limit: float) -> SortedPlan:
    """The plan of `Recursion`."""
    choose_target(backend, _NO_KERNEL)
    assert problem.rounds is not None
    sizes = problem.rounds, problem.dimension, request, problem.kept.listed(problem.rounds), memory_limit
    plan = ExpertsPlan(*sizes, problem.loss.facts.is_default) if problem.noise.are_experts else ClassesPlan(*sizes)
    plan.check_size()
    check_rounds(problem.rounds)
    return plan


def plan_limit(
    problem: ScoresProblem, request: Request, points: int | None, backend: Backend, memory_limit: float
) -> LimitPlan:
    """The plan of `HighOrder`. `points` are the finest grid's along the lags."""
    choose_target(backend, _NO_KERNEL)
    region = request.region if request.region < math.inf else far_behind(problem)
    are_experts, reach = problem.noise.are_experts, _reach(problem) + region / 2
    default = (_FOR_EXPERTS if are_experts else _FOR_CLASSES).get(problem.dimension, _COARSEST)
    # With a user's loss, the boundary's error must fall too. A random horizon has the longer tails.
    widening = 1.0
    if points is not None and not problem.loss.facts.is_default:
        widening = max((points - 2) / (default * reach), 1) ** (1 / 4 if problem.rate is None else 2 / 3)
    reach *= widening
    resolution = default if points is None else max((points - 1) / reach, _COARSEST)
    lifetimes = 0.0 if problem.rate is None else _LIFETIMES * widening
    kind, thetas = ExpertsLimit if are_experts else ClassesLimit, tuple(problem.kept.thetas(3).tolist())
    plan = kind(request, thetas, problem.dimension, resolution, reach, region, lifetimes, memory_limit)
    plan.cost.check(
        "use fewer points, times or scores, or a smaller region" + ("" if are_experts else ", or solvers.Sampled()")
    )
    return plan


def _reach(problem: ScoresProblem) -> float:
    """How many deviations the lags run to."""
    for_drift = 0.5 if not problem.noise.are_experts else 0.0
    if not problem.loss.facts.is_default:
        return 5.0 + for_drift
    # With these losses a far boundary matters only to a sheep that gets there and comes back.
    if problem.rate is None:
        return 3.3 + for_drift
    # A random horizon has a longer tail. Many experts have a coarse grid, whose error is greater than the boundary's.
    return 4.6 if problem.dimension <= 5 else 4.0
