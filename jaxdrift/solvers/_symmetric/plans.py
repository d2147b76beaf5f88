"""The plan for the rounds of a game of many classes or experts."""

from jaxdrift._core.problem import Request, ScoresProblem
from jaxdrift._core.rounding import check_rounds
from jaxdrift._native.backends import Backend, choose_target
from jaxdrift.solvers._symmetric.classes import ClassesPlan
from jaxdrift.solvers._symmetric.experts import ExpertsPlan
from jaxdrift.solvers._symmetric.rounds import SortedPlan
from jaxdrift.solvers._symmetric.states import NO_KERNEL


def plan_rounds(problem: ScoresProblem, request: Request, backend: Backend, memory_limit: float) -> SortedPlan:
    """For many classes or experts."""
    choose_target(backend, NO_KERNEL)
    assert problem.rounds is not None
    sizes = problem.rounds, problem.dimension, request, problem.kept.listed(problem.rounds), memory_limit
    plan = ExpertsPlan(*sizes, problem.loss.facts.is_default) if problem.noise.are_experts else ClassesPlan(*sizes)
    plan.check_size()
    check_rounds(problem.rounds)
    return plan
