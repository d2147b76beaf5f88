"""The one place that chooses a solver."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxdrift._core.plan import Batch, Cost, Plan, planned
from jaxdrift._core.potential import LimitPotential, Potential
from jaxdrift._core.problem import LimitProblem, Problem, Request
from jaxdrift._core.solver import Scheme, Solver
from jaxdrift._numerics.arrays import Flag, Point, Scalar, is_traced, known
from jaxdrift._numerics.checks import Check, Verdict
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._noise import diffusions_of
from jaxdrift.solvers._formulas import ClosedForm, formula_for
from jaxdrift.solvers._lattice.recursion import Recursion
from jaxdrift.solvers._on_grids import HighOrder, Radial
from jaxdrift.solvers._radial.ray import is_isotropic

Answer = TypeVar("Answer")


class Auto(Scheme):
    """The default. It takes the first of these that applies:

    1. `Recursion`, for a game with rounds.
    2. `ClosedForm`, where the game's types show that there is a formula.
    3. `Radial`, for a `Ball` or `Radial` loss with the 2-norm and one diffusion in d ≥ 2. In d = 2 and 3 the noise must
       also be isotropic, with no drift and no function of the position.
    4. `HighOrder`.

    All but isotropy is structure. Where the noise is traced the program itself looks at it, so eager and traced calls
    agree. Under `vmap` it then pays for both the ray and the grid.
    """

    solves: ClassVar = AbstractGame
    _estimates: ClassVar = True

    def _plan(self, problem: Problem, request: Request, batch: Batch) -> Plan:
        choice = _choice(problem, batch)
        if choice is not None:
            return planned(choice, problem, request, batch)
        ray, grid = (planned(each, problem, request, batch) for each in (Radial(), HighOrder()))
        gradient_gigabytes = max(ray.cost.gradient_gigabytes, grid.cost.gradient_gigabytes)
        return EitherPlan(request, grid.cost._replace(gradient_gigabytes=gradient_gigabytes, target=None), ray, grid)


def choose_solver(problem: Problem, solver: Solver | None, batch: Batch | None = None) -> Solver:
    """Convert the argument `solver`, for this problem or for a batch with its structure."""
    if solver is not None:
        check_solver(solver)
    if solver is None or type(solver) is Auto:
        return _choice(problem, batch or Batch.of(problem)) or Auto()
    return solver


def check_solver(solver: Solver) -> None:
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be an instance of a solvers.Solver, such as HighOrder(), not {solver!r}")


def _choice(problem: Problem, batch: Batch) -> Scheme | None:
    """None if only the running program can choose."""
    if problem.rounds is not None:
        return Recursion()
    if formula_for(problem) is not None:
        return ClosedForm()
    if problem.dimension == 1 or Radial()._refusal(problem) is not None:
        return HighOrder()
    if problem.dimension > 3:
        return Radial()
    if problem.drift is not None or problem.varies_in("s"):
        return HighOrder()
    is_radial = _all_isotropic(problem, batch)
    return None if is_radial is None else Radial() if is_radial else HighOrder()


def _all_isotropic(problem: LimitProblem, batch: Batch) -> bool | None:
    """None if that is not known yet."""
    given = known(problem.noise.typical)
    if batch.varies_noise and not is_traced(problem.noise.typical):
        each = batch.measure(_isotropy)
        return None if each is None else bool(each.all())
    if given is None:
        return None
    with np.errstate(all="ignore"):
        matrix = diffusions_of(given, None) if problem.noise.are_steps else given
        return bool(is_isotropic(matrix.reshape(problem.dimension, problem.dimension)))


def _isotropy(problem: LimitProblem) -> Flag:
    return is_isotropic(problem.noise.matrices[0])


@dataclasses.dataclass(frozen=True)
class EitherPlan(Plan):
    """The ray or the full grid, chosen as the program runs, where the noise is traced."""

    request: Request
    cost: Cost
    ray: Plan
    grid: Plan

    def measure(self, problem: LimitProblem) -> tuple[Any, Iterable[Check]]:
        (of_ray, ray_checks), (of_grid, grid_checks) = self.ray.measure(problem), self.grid.measure(problem)
        on_ray = _isotropy(problem)
        checks = [check._replace(passed=check.passed | ~on_ray) for check in ray_checks]
        checks += [check._replace(passed=check.passed | on_ray) for check in grid_checks]
        return (on_ray, of_ray, of_grid), checks

    def first_order_in(self, problem: LimitProblem) -> PyTree:
        return self.grid.first_order_in(problem)

    def run(self, problem: LimitProblem, measured: Any) -> tuple[Potential, Iterable[Check]]:
        on_ray, of_ray, of_grid = measured
        ray, ray_verdict = _run_if(on_ray, self.ray, problem, of_ray)
        grid, grid_verdict = _run_if(~on_ray, self.grid, problem, of_grid)
        return EitherPotential(problem, self.request, ray, grid, on_ray), [
            *ray_verdict.checks(),
            *grid_verdict.checks(),
        ]


def _run_if(wanted: Flag, plan: Plan, problem: LimitProblem, measured: Any) -> tuple[LimitPotential, Verdict]:
    """Unless it is wanted, all is zero, which is a verdict with no failure."""

    def run(problem: LimitProblem, measured: Any) -> tuple[Potential, Verdict]:
        potential, checks = plan.run(problem, measured)
        return potential, Verdict.of(checks)

    shapes = jax.eval_shape(run, problem, measured)
    return jax.lax.cond(wanted, run, lambda *_: jax.tree.map(jnp.zeros_like, shapes), problem, measured)


class EitherPotential(LimitPotential):
    ray: LimitPotential
    grid: LimitPotential
    on_ray: Flag

    def _ask(self, question: Callable[[LimitPotential], Answer]) -> Answer:
        return jax.lax.cond(
            self.on_ray, lambda ray, _: question(ray), lambda _, grid: question(grid), self.ray, self.grid
        )

    def value(self) -> Scalar:
        return self._ask(lambda solved: solved.value())

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        return self._ask(lambda solved: solved.before_deadline(point, theta))

    def stops(self, point: Point, time: Scalar) -> Scalar:
        return self._ask(lambda solved: solved.stops(point, time))

    def error(self, point: Point, time: Scalar) -> Scalar | None:
        return self._ask(lambda solved: solved.error(point, time))

    def query_errors(self, point: Point, time: Scalar) -> tuple[Scalar, Scalar] | None:
        return self._ask(lambda solved: solved.query_errors(point, time))

    def payoff_range(self) -> Scalar | float:
        return self._ask(lambda solved: solved.payoff_range())

    def differentiable_in_loss(self) -> Flag:
        return self._ask(lambda solved: solved.differentiable_in_loss())
