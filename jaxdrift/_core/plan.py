"""A plan: a solver fitted to a problem's structure and to a request. Running it makes a potential."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, PyTree

from jaxdrift._core.potential import Potential
from jaxdrift._core.problem import Problem, Request
from jaxdrift._native.target import Target
from jaxdrift._numerics.arrays import Scalar, all_known, eagerly, epsilon, gigabytes_of, is_traced
from jaxdrift._numerics.checks import Check, GameError, Status
from jaxdrift._numerics.functions import jit_with_functions
from jaxdrift.games._terms import Scheduled

DEFAULT_MEMORY_LIMIT = 4.0
MOST_UPDATES = 1e13
# Steps are counted in 32 bits.
MOST_STEPS = 2e9
# A solver refines by itself up to about ten seconds of work.
_MOST_UPDATES_UNASKED = 6e9
TOO_COARSE = Status.GRID_TOO_COARSE, Status.TOLERANCE_NOT_MET


class Batch(NamedTuple):
    """The problems of one structure that a plan must serve.

    Attributes:
        measure: Gives a hashable function's result for each problem, or None if their values are traced.
        varies_noise: Whether their steps or diffusion may differ from those that the plan sees, or be differentiated.
    """

    size: int
    measure: Callable[[Callable[..., Scalar]], np.ndarray | None]
    varies_noise: bool

    @classmethod
    def of(cls, problem: Problem) -> "Batch":
        def measure(function: Callable[..., Scalar]) -> np.ndarray | None:
            values = all_known(problem)
            return None if values is None else np.array([eagerly(_measure, function, values)])

        return cls(
            1, measure, "diffusion" in problem.functions or is_traced(getattr(problem.noise, "given", problem.noise))
        )


@dataclasses.dataclass(frozen=True)
class Bound:
    """A function with its first argument given. Equal ones share a compilation, which `functools.partial` do not."""

    function: Callable[..., Scalar]
    setting: Hashable

    def __call__(self, problem: Problem) -> Scalar:
        return self.function(self.setting, problem)


@functools.partial(jit_with_functions, is_light=lambda *_: True, static_argnums=0)
def _measure(function: Callable[..., Array], problem: Problem) -> Array:
    return function(problem)


class Cost(NamedTuple):
    """What a solve takes. This is the one model of memory, by which plans are refused and sweeps are blocked.

    Attributes:
        updates: The work, in updates of one cell.
        rounding: The relative error that no refinement removes.
        cells: The size of the largest array in the time loop, if there is one.
        target: The kernels that run that loop.
    """

    updates: float
    rounding: float
    gigabytes: float = 0.0
    gradient_gigabytes: float = 0.0
    memory_limit: float = DEFAULT_MEMORY_LIMIT
    cells: float = 0
    steps: int = 0
    target: Target | None = None

    @classmethod
    def of_loop(
        cls,
        cells: float,
        steps: int,
        arrays: float,
        arrays_per_step: float,
        memory_limit: float,
        target: Target | None = None,
    ) -> "Cost":
        """For a loop that holds this many `arrays` of its cells at once, of which reverse mode keeps some per step."""
        gigabytes = gigabytes_of(cells * arrays)
        # Reverse mode keeps a cotangent for each array, about √steps checkpoints, and as many steps between two.
        of_gradient = 2 * gigabytes + gigabytes_of(cells * arrays_per_step * 2 * math.sqrt(steps))
        target = None if target is None else target._replace(reversible=of_gradient <= memory_limit)
        # The steps' roundings add up like a random walk.
        rounding = epsilon() * (4 + math.sqrt(steps))
        return cls(cells * steps, rounding, gigabytes, of_gradient, memory_limit, cells, steps, target)

    @property
    def gradient_refusal(self) -> GameError | None:
        if self.gradient_gigabytes <= self.memory_limit:
            return None
        remedy = "use a smaller game, or forward mode"
        return _too_large("this game's gradient", self.gradient_gigabytes, self.memory_limit, remedy)

    def check(self, remedy: str) -> None:
        """Refuse a plan that would not fit in memory, or would run for days."""
        check_memory(self.gigabytes, self.memory_limit, remedy)
        self.check_work(remedy)

    def check_work(self, remedy: str) -> None:
        if self.updates > MOST_UPDATES or self.steps > MOST_STEPS:
            raise GameError(
                f"this game needs {self.steps:.2g} steps on {self.cells:,.0f} cells, over the limit of "
                f"{MOST_STEPS:.0e} steps or {MOST_UPDATES:.0e} cell updates; {remedy}",
                Status.TOO_LARGE,
            )


class Plan(abc.ABC):
    """The static sizes of a solve. It is hashable, and equal plans share a compilation."""

    request: Request
    cost: Cost

    def measure(self, problem: Problem) -> tuple[Any, Iterable[Check]]:
        """What `run` needs to know of the problem's values, and whether the plan suits them. It has no derivative."""
        return None, ()

    @abc.abstractmethod
    def run(self, problem: Problem, measured: Any) -> tuple[Potential, Iterable[Check]]:
        """The potential, and what can only be checked after the time loop."""

    def first_order_in(self, problem: Problem) -> PyTree:
        """The problem's arrays in which the plan's second derivatives would be wrong."""
        return ()

    @property
    def settings(self) -> dict[str, Any]:
        """The solver's settings that give this plan, whatever the problem's values."""
        return {}


def _too_large(what: str, gigabytes: float, limit: float, remedy: str) -> GameError:
    needed = f"{gigabytes:,.0f}" if 100 <= gigabytes < 1e15 else f"{gigabytes:.3g}"
    return GameError(
        f"{what} needs at least {needed} GB of memory, over the solver's memory_limit of {limit:g} GB; "
        f"{remedy}, or raise memory_limit",
        Status.TOO_LARGE,
    )


def check_memory(gigabytes: float, limit: float, remedy: str) -> None:
    if gigabytes > limit:
        raise _too_large("this game", gigabytes, limit, remedy)


def planned(scheme: Any, problem: Problem, request: Request, batch: Batch | None = None) -> Plan:
    """A built-in solver's plan. It raises if the solver refuses the problem, or if the plan is too large."""
    refusal = scheme._refusal(problem)
    if refusal is not None:
        raise GameError(refusal)
    plan = scheme._plan(problem, request, batch or Batch.of(problem))
    plan.cost.check("use fewer points or times")
    return plan


def finer_plan(scheme: Any, problem: Problem, plan: Plan, needed: float = 0, batch: Batch | None = None) -> Plan | None:
    """A plan with the `needed` points, and at least 1.3 times as many as this one; or twice as many if `needed` is 0.

    It is None if this plan is unchecked, or if that one is too costly.
    """
    points = plan.settings.get("points")
    if scheme is None or not (points and plan.request.checked and needed < MOST_STEPS):
        return None
    try:
        finer = dataclasses.replace(scheme, points=math.ceil(max(needed, 1.3 * points) if needed else 2 * points - 1))
        plan = planned(finer, problem, plan.request, batch)
    except GameError:
        return None
    return plan if plan.cost.updates <= _MOST_UPDATES_UNASKED else None


def sampled_kinks(problem: Problem) -> PyTree:
    """What has no second derivative on a grid. Samples miss the motion of a kink, and so do a stop at a node and a
    step in which δ switches."""
    if problem.adversary_stops:
        return problem
    functions = [term.function for term in problem.functions.values()]
    if problem.loss.facts.may_hide_breaks and (problem.dimension > 1 or not problem.loss.declares_breakpoints()):
        functions.append(problem.loss.traced(problem.dimension))
    arrays = [array for each in functions for place, array in enumerate(each.arrays) if place in each.kinks]
    if isinstance(problem.delta, Scheduled):
        arrays.append(problem.delta.times)
    # The grid moves with the start and the noise. On a line, a loss's own kinks are found wherever they lie.
    is_kinked = any("s" in each.kinks for each in (functions if problem.dimension > 1 else problem.functions.values()))
    return arrays, (problem.start, problem.noise) if is_kinked else ()
