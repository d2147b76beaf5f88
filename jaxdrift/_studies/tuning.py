"""Refining a solver until it meets a tolerance. `tune` and `sweep(atol=)` both follow this."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxdrift._core.plan import DEFAULT_MEMORY_LIMIT, TOO_COARSE, Batch, Plan
from jaxdrift._core.potential import Potential
from jaxdrift._core.problem import Problem, Request, lower
from jaxdrift._core.rounding import USE_FLOAT64
from jaxdrift._core.running import solve_by
from jaxdrift._core.solution import Solution
from jaxdrift._core.solver import Solver, estimates_error, plan_for, with_solver
from jaxdrift._core.times import TimesLike
from jaxdrift._numerics.arrays import all_known, float_type
from jaxdrift._numerics.checks import GameError, Status, as_size
from jaxdrift._numerics.functions import jit_with_functions
from jaxdrift._numerics.progress import progress_bar
from jaxdrift.games._common import AbstractGame, as_game
from jaxdrift.solvers import HighOrder, Recursion
from jaxdrift.solvers._auto import choose_solver

_ANY_TIME = (0.0, 0.5, 0.9, 0.99)
_SAMPLES_PER_AXIS = {1: 200, 2: 24, 3: 8}
# A finer grid is still there for whoever asks for its points.
_MOST_UPDATES = 1e11
# Of the points of a default grid.
_FIRST_SHARE = 0.45
# A reference must be this many times as accurate as the tolerance before it can blame the solver.
_REFERENCE_MARGIN = 4


def needs_reference(solver: Solver) -> bool:
    """Whether only another solver can tell this one's error."""
    return not (solver._is_exact or estimates_error(solver))


class Refinement:
    """A solver and its plan, which grow finer, and the `reference` that measures their error if they cannot.

    There is no reference unless the error is to be `measured`.
    """

    def __init__(
        self,
        game: AbstractGame,
        problem: Problem,
        solver: Solver,
        request: Request,
        batch: Batch,
        measured: bool = True,
    ):
        self._game, self._problem, self._batch = game, problem, batch
        self.solver, self.plan = solver, plan_for(solver, game, problem, request, batch)
        # The grids that follow a default solver's are named, but are checked as it was.
        self._request = dataclasses.replace(request, checked=self.plan.request.checked)
        self.reference: Refinement | None = None
        if measured and needs_reference(solver):
            limit = getattr(solver, "memory_limit", DEFAULT_MEMORY_LIMIT)
            accurate = HighOrder(memory_limit=limit) if problem.rounds is None else Recursion(memory_limit=limit)
            self.reference = Refinement(game, problem, accurate, request, batch)

    def fix_settings(self) -> None:
        """Name the sizes that the solver chose for itself."""
        if self.plan.settings:
            self.solver = dataclasses.replace(self.solver, **self.plan.settings)
            self.plan = plan_for(self.solver, self._game, self._problem, self._request, self._batch)

    def coarsen(self) -> None:
        """A plain line's default grid keeps more digits than most tolerances need. This one is a tenth of the work."""
        problem, is_default_grid = self._problem, self.plan.request.checked and "points" in self.plan.settings
        if is_default_grid and problem.dimension == 1 and not (problem.terms or problem.noise.picks_variance):
            self.solver, self.plan = self._scaled(_FIRST_SHARE)

    def solution(self) -> Solution | None:
        """That of the plan as it now is, or None if its grid is too coarse to give one."""
        try:
            return solve_by(with_solver(self._problem, self._game, self.solver), self.plan, throw=True)
        except GameError as error:
            if error.status not in TOO_COARSE:
                raise
            return None

    def is_below_rounding(self, sizes: ArrayLike, tolerances: ArrayLike) -> Bool[np.ndarray, "..."]:
        return self.plan.cost.rounding * np.asarray(sizes) > np.asarray(tolerances)

    def refine(self, excess: float, reference_excess: float = 0.0) -> None:
        """For errors of these many times the tolerance. An excess is NaN if the grid gave no answer, and then the step
        is a small one."""
        if self.reference is not None and not _REFERENCE_MARGIN * reference_excess <= 1:
            self.reference.refine(_REFERENCE_MARGIN * reference_excess)
            return
        hopeful = 1.5 if math.isnan(excess) else excess ** (1 / self.solver._best_order)
        # Refuse at once if even the best rate of convergence is out of reach.
        self._scaled(min(hopeful, 1e3))
        self.solver, self.plan = self._scaled(float(np.clip(1.15 * hopeful, 1.3, 8)))

    def _scaled(self, factor: float) -> tuple[Solver, Plan]:
        name, remedy = type(self.solver).__name__, self.solver._remedy
        if (finer := self.solver.refined(self._game, factor)) is None or (finer == self.solver and factor > 1.2):
            raise GameError(f"{name} misses the tolerance, and has no finer `refined`", Status.TOLERANCE_NOT_MET)
        try:
            plan = plan_for(finer, self._game, self._problem, self._request, self._batch)
        except GameError as error:
            message = f"the tolerance needs at least {finer!r}, and then {error}; or {remedy}"
            raise GameError(message, Status.TOLERANCE_NOT_MET) from error
        if (updates := plan.cost.updates) > _MOST_UPDATES:
            raise GameError(
                f"the tolerance needs at least {finer!r}, which is {updates:.1e} cell updates and over the limit of "
                f"{_MOST_UPDATES:.0e}; loosen it, {remedy}, or give that solver yourself",
                Status.TOLERANCE_NOT_MET,
            )
        return finer, plan


def below_rounding(tolerance: float) -> GameError:
    remedy = "no solver can meet it"
    if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        remedy = USE_FLOAT64
    message = f"a tolerance of {tolerance:.2g} is below the rounding error of {float_type().name}; {remedy}"
    return GameError(message, Status.TOLERANCE_NOT_MET)


def tune(
    game: AbstractGame,
    solver: Solver | None = None,
    *,
    atol: float,
    rtol: float = 0,
    times: TimesLike = None,
    region: float = 0,
) -> Solver:
    """A solver of the same kind, with fixed settings, whose potential is within atol + rtol·|φ| of the truth.

    That holds when it is solved with these `times` and this `region`; for `times="all"`, up to τ = 0.99. Tuning runs
    eagerly. If no solver can meet the tolerance, the `ValueError` says why.
    """
    atol, rtol = as_size(atol, "atol", zero=True), as_size(rtol, "rtol", zero=True)
    if atol == rtol == 0:
        raise ValueError("atol or rtol must be positive")
    if (values := all_known(as_game(game))) is None:
        raise ValueError("tune runs eagerly; tune outside jit and vmap, and pass the solver in")
    with jax.core.eval_context(), progress_bar("Tuning: grids tried", None, None) as advance:
        game = as_game(values)
        request = Request(as_size(region, "region", zero=True))
        problem = lower(game, times, throw=True)
        refinement = Refinement(game, problem, choose_solver(problem, solver), request, Batch.of(problem))
        refinement.fix_settings()
        while not (excess := _excess(refinement, atol, rtol))[0] <= 1:
            refinement.refine(*excess)
            advance(1)
    return refinement.solver


def _excess(refinement: Refinement, atol: float, rtol: float) -> tuple[float, float]:
    """The worst error over the tolerance, and the same for the reference alone; NaN for a grid that is too coarse."""
    solution = refinement.solution()
    reference = solution if refinement.reference is None else refinement.reference.solution()
    if solution is None or reference is None:
        return math.nan, math.nan if reference is None else 0
    if refinement.solver._is_exact:
        sizes = np.asarray(abs(solution.value))
        errors = reference_errors = 0 * sizes
    else:
        points, times = _samples(reference)
        potentials, reference_errors = np.asarray(_queried(reference._solved, points, times))
        ours, _ = np.asarray(_queried(solution._solved, points, times))
        sizes, errors = abs(potentials), reference_errors + abs(ours - potentials)
    tolerances = atol + rtol * sizes
    if (too_fine := refinement.is_below_rounding(sizes, tolerances)).any():
        raise below_rounding(float(np.asarray(tolerances)[too_fine].min()))
    tolerances = np.maximum(tolerances, np.finfo(sizes.dtype).tiny)
    return float(np.max(errors / tolerances)), float(np.max(reference_errors / tolerances))


def _samples(solution: Solution) -> tuple[Float[Array, "count d"], Float[Array, " times"]]:
    """Points all over the region, and each kept time."""
    problem, nodes = solution._solved.problem, solution._solved.nodes(jnp.zeros(()))
    stride = max(1, len(nodes) // _SAMPLES_PER_AXIS.get(nodes.ndim - 1, 2))
    chosen = np.unique([*range(0, len(nodes), stride), len(nodes) // 2, len(nodes) - 1])
    points = nodes[np.ix_(*[chosen] * (nodes.ndim - 1))].reshape(-1, nodes.shape[-1])
    return points, jnp.asarray(_ANY_TIME if problem.kept.is_all else problem.kept.listed(problem.rounds), float)


@jit_with_functions
def _queried(solved: Potential, points: Array, times: Array) -> tuple[Array, Array]:
    """The potential at each time and point, and the estimate of its error, which is 0 if the solver has none."""

    def at(point: Array, time: Array) -> tuple[Array, Array]:
        nearest = solved.nearest(point, time)
        error = solved.error(nearest, time)
        return solved.potential(nearest, time), jnp.zeros(()) if error is None else error

    return jax.lax.map(lambda time: jax.vmap(at, (0, None))(points, time), times)
