"""The public solvers that work on grids: their settings, and which plan each makes."""

import dataclasses
import math
from typing import ClassVar, Self

import equinox as eqx

from jaxdrift._core.plan import DEFAULT_MEMORY_LIMIT, Batch, Plan, planned
from jaxdrift._core.problem import LimitProblem, Problem, Request, lower
from jaxdrift._core.solver import Scheme, Solver
from jaxdrift._native.backends import Backend, as_backend
from jaxdrift._numerics.checks import as_count, as_size
from jaxdrift.games._common import AbstractGame, as_game
from jaxdrift.games._noise import Diffusions
from jaxdrift.games._terms import Constant
from jaxdrift.solvers._grid.high_order import plan_high_order
from jaxdrift.solvers._grid.upwind import plan_explicit, plan_implicit
from jaxdrift.solvers._grid.variances import plan_variances
from jaxdrift.solvers._radial.plan import TERMS_ON_RAY, plan_ray
from jaxdrift.solvers._symmetric.plans import plan_limit


class GridSolver(eqx.Module):
    """The settings that the solvers on grids share."""

    points: int | None = eqx.field(static=True)
    memory_limit: float = eqx.field(static=True)

    def _convert(self, points: int | None, memory_limit: float, least: int = 9) -> None:
        self.points = None if points is None else as_count(points, "points", least=least)
        self.memory_limit = as_size(memory_limit, "memory_limit", infinite=True)

    def refined(self, game: AbstractGame, factor: float) -> Self:
        points = self.points or planned(self, lower(as_game(game), check=False), Request()).settings["points"]
        return dataclasses.replace(self, points=8 * math.ceil(points // 2 * factor / 4) + 1)


def _too_many_dimensions(solver: Solver, problem: LimitProblem) -> str | None:
    if problem.dimension <= 3 or problem.is_symmetric:
        return None
    remedy = "try game.discretize(rounds), with few rounds"
    if problem.drift is not None or "diffusion" in problem.functions:
        remedy = "give a constant diffusion, and no drift but a function that points along s"
    elif problem.noise.picks_variance and not problem.noise.are_steps:
        remedy = "give one diffusion"
    return (
        f"{type(solver).__name__} solves d = 1, 2 or 3, not d={problem.dimension}; {remedy}. A Ball or a Radial loss, "
        "with the 2-norm and one isotropic diffusion, is solved in any dimension. solvers.Sampled() simulates "
        "other games with one diffusion, up to d=100"
    )


class HighOrder(GridSolver, Scheme):
    """PDE (12) by centred differences on three grids, extrapolated.

    The grid's error falls like h⁶ where the weights keep their sign, and like h³ to h⁴ where they do not; the
    boundary's falls like h⁴. The solution has an `error_estimate`, and second derivatives are right. Where the
    adversary picks the variance the differences are monotone, and the extrapolation is from first order.

    `points` is per axis on the finest grid, and is rounded up to 1 more than a multiple of 8. Without it, answers are
    checked, and the grid is refined if they need that. `memory_limit` is in GB. For the limit of one of `games`, the
    grids hold sorted scores, and `points` counts the lags on the finest.

    `backend` is "auto", "native" or "jax". There are kernels for d = 1, and for d = 2 with the norms 1, 2 and ∞.
    """

    backend: Backend = eqx.field(static=True, default="auto")
    _takes_scores: ClassVar = True
    _estimates: ClassVar = True
    _remedy: ClassVar = "declare any jumps in the loss"

    def __init__(
        self, points: int | None = None, *, memory_limit: float = DEFAULT_MEMORY_LIMIT, backend: Backend = "auto"
    ):
        self._convert(points, memory_limit)
        self.backend = as_backend(backend)

    def _refusal(self, problem: Problem) -> str | None:
        if problem.is_symmetric and (problem.adversary_stops or problem.early_loss is not None):
            term = "stopping='adversary'" if problem.adversary_stops else "stopping with a loss of the time"
            return f"the limit of experts cannot take {term}; give the game rounds"
        return _too_many_dimensions(self, problem)

    def _plan(self, problem: Problem, request: Request, batch: Batch) -> Plan:
        settings = self.points, self.backend, self.memory_limit
        if problem.is_symmetric:
            return plan_limit(problem, request, *settings)
        if problem.noise.picks_variance:
            return plan_variances(problem, request, *settings, extrapolates=True)
        return plan_high_order(problem, request, *settings)


class ExplicitUpwind(GridSolver, Scheme):
    """PDE (12) by upwind differences and Euler steps: monotone for any δ, D and norm, and of first order.

    `points` is per axis, and is rounded up to an odd number. The domain and a stable time step are chosen for you.
    There is no error estimate. Second derivatives are NaN, because they would miss the kink of the norm as it moves
    between nodes; `HighOrder` gets them right. `memory_limit` is in GB. `backend` is as for `HighOrder`.
    """

    backend: Backend = eqx.field(static=True, default="auto")
    _best_order: ClassVar = 1.0
    _remedy: ClassVar = "use solvers.HighOrder()"

    def __init__(
        self, points: int | None = None, *, memory_limit: float = DEFAULT_MEMORY_LIMIT, backend: Backend = "auto"
    ):
        self._convert(points, memory_limit)
        self.backend = as_backend(backend)

    def _refusal(self, problem: Problem) -> str | None:
        return _too_many_dimensions(self, problem)

    def _plan(self, problem: Problem, request: Request, batch: Batch) -> Plan:
        settings = self.points, self.backend, self.memory_limit
        if problem.noise.picks_variance:
            return plan_variances(problem, request, *settings, extrapolates=False)
        return plan_explicit(problem, request, *settings)


class ImplicitUpwind(GridSolver, Scheme):
    """PDE (12) by upwind differences and backward Euler steps: monotone at any time step, and of first order.

    The drift term is implicit too, and each step is solved by at most `iterations` of policy iteration; a game that
    needs more fails. Gradients are those of the converged equations. `points` is per axis, and is rounded up to an odd
    number; `time_steps` defaults to a quarter of it. As for `ExplicitUpwind`, there is no error estimate and second
    derivatives are NaN. `memory_limit` is in GB.
    """

    time_steps: int | None = eqx.field(static=True)
    iterations: int = eqx.field(static=True)
    _best_order: ClassVar = 1.0
    _remedy: ClassVar = "use solvers.HighOrder()"

    def __init__(
        self,
        points: int | None = None,
        time_steps: int | None = None,
        *,
        iterations: int = 200,
        memory_limit: float = DEFAULT_MEMORY_LIMIT,
    ):
        self._convert(points, memory_limit)
        self.time_steps = None if time_steps is None else as_count(time_steps, "time_steps")
        self.iterations = as_count(iterations, "iterations")

    def refined(self, game: AbstractGame, factor: float) -> Self:
        steps = self.time_steps or (super().refined(game, 1).points or 0) // 4
        return dataclasses.replace(super().refined(game, factor), time_steps=math.ceil(steps * factor))

    def _refusal(self, problem: Problem) -> str | None:
        if problem.rounds is None and problem.noise.picks_variance:
            return "ImplicitUpwind cannot let the adversary pick the variance; use HighOrder or ExplicitUpwind"
        if problem.terms:
            return f"ImplicitUpwind cannot take {problem.terms[0]}; use HighOrder or ExplicitUpwind"
        return _too_many_dimensions(self, problem)

    def _plan(self, problem: Problem, request: Request, batch: Batch) -> Plan:
        return plan_implicit(problem, request, self.points, self.time_steps, self.iterations, self.memory_limit)


class Radial(GridSolver, Scheme):
    """A `Ball` or `Radial` loss with the 2-norm and isotropic noise, in any dimension.

    It solves along one ray, on four grids, and extrapolates. `points` are those of the finest. The solution has an
    `error_estimate`. In d = 2 and 3, first derivatives in the noise include its anisotropy, and second ones in that are
    NaN. In more dimensions, derivatives in the noise keep it isotropic.

    It takes a running cost and stopping. A function for the cost, δ or the drift must be the same in every direction
    from the origin, which is checked, and derivatives keep it so. `memory_limit` is in GB.
    """

    _estimates: ClassVar = True
    _remedy: ClassVar = "declare any jumps in the loss"

    def __init__(self, points: int | None = None, *, memory_limit: float = DEFAULT_MEMORY_LIMIT):
        self._convert(points, memory_limit, least=33)

    def _refusal(self, problem: Problem) -> str | None:
        refused = [term for term in problem.terms if term not in TERMS_ON_RAY]
        if refused or isinstance(problem.drift, Constant):
            term = refused[0] if refused else "a constant drift"
            return f"Radial cannot take {term}; in d = 2 or 3 use solvers.HighOrder()"
        has_one_diffusion = isinstance(problem.noise, Diffusions) and not problem.noise.picks_variance
        if has_one_diffusion and problem.norm.is_euclidean and problem.loss.along_ray() is not None:
            return None
        return "Radial solves a Ball or a Radial loss with the 2-norm and one diffusion; leave the solver out"

    def _plan(self, problem: Problem, request: Request, batch: Batch) -> Plan:
        return plan_ray(problem, request, self.points, self.memory_limit, batch.varies_noise)
