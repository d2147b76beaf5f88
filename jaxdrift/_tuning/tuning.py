"""Finding a solver that meets a tolerance."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._display.progress import progress_bar
from jaxdrift._games.common import AbstractGame
from jaxdrift._games.conversion import as_game
from jaxdrift._schemes.plan import Batch, Request
from jaxdrift._schemes.running import solve_by
from jaxdrift._schemes.solution import Solution
from jaxdrift._schemes.solver import Solver
from jaxdrift._solving.arguments import TimesLike, as_request
from jaxdrift._tuning.refinement import Refinement, below_rounding
from jaxdrift._validation.arrays import all_known, as_size
from jaxdrift._validation.status import Status
from jaxdrift.solvers._auto import choose_solver

_ANY_TIME = (0.0, 0.5, 0.9, 0.99)
_SAMPLES_PER_AXIS = {1: 200, 2: 24, 3: 8}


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
        request = as_request(game, times, as_size(region, "region", zero=True))
        refinement = Refinement(game, choose_solver(game, solver), request, Batch.of(game))
        while not (excess := _excess(game, refinement, request, atol, rtol))[0] <= 1:
            refinement.refine(*excess)
            advance(1)
    return refinement.solver


def _excess(
    game: AbstractGame, refinement: Refinement, request: Request, atol: float, rtol: float
) -> tuple[float, float]:
    """The worst error over the tolerance, and the same for the reference alone; NaN for a grid that is too coarse."""
    solution = _unless_too_coarse(game, refinement)
    reference = solution if refinement.reference is None else _unless_too_coarse(game, refinement.reference)
    if solution is None or reference is None:
        return math.nan, math.nan if reference is None else 0
    if refinement.solver._is_exact:
        sizes = np.asarray(abs(solution.value))
        errors = reference_errors = 0 * sizes
    else:
        points, times = _samples(reference, request)
        potentials, reference_errors = _potentials_and_errors(reference, points, times)
        sizes, errors = (
            abs(potentials),
            reference_errors + abs(_potentials_and_errors(solution, points, times)[0] - potentials),
        )
    tolerances = atol + rtol * sizes
    if (too_fine := refinement.is_below_rounding(sizes, tolerances)).any():
        raise below_rounding(float(np.asarray(tolerances)[too_fine].min()))
    tolerances = np.maximum(tolerances, np.finfo(sizes.dtype).tiny)
    return float(np.max(errors / tolerances)), float(np.max(reference_errors / tolerances))


def _unless_too_coarse(game: AbstractGame, refinement: Refinement) -> Solution | None:
    solution = solve_by(game, refinement.plan, throw=False)
    if solution.status == Status.GRID_TOO_COARSE:
        return None
    return solution if solution.status == Status.OK else solve_by(game, refinement.plan, throw=True)


def _samples(solution: Solution, request: Request) -> tuple[Float[Array, "count d"], Float[Array, " times"]]:
    """Points all over the region, and each kept time."""
    nodes = solution._nodes()
    stride = max(1, len(nodes) // _SAMPLES_PER_AXIS.get(nodes.ndim - 1, 2))
    chosen = np.unique([*range(0, len(nodes), stride), len(nodes) // 2, len(nodes) - 1])
    points = nodes[np.ix_(*[chosen] * (nodes.ndim - 1))].reshape(-1, nodes.shape[-1])
    return points, jnp.asarray(_ANY_TIME if request.times == "all" else request.times, float)


def _potentials_and_errors(solution: Solution, points: Array, times: Array) -> tuple[np.ndarray, np.ndarray]:
    potentials, errors = _queried(solution, points, times)
    return np.asarray(potentials), np.zeros_like(potentials) if errors is None else np.asarray(errors)


@jax.jit
def _queried(solution: Solution, points: Array, times: Array) -> tuple[Array, Array | None]:
    def at(point: Array, time: Array) -> tuple[Array, Array | None]:
        return solution._potential_and_error(solution._nearest(point, time), time)

    return jax.lax.map(lambda time: jax.vmap(at, (0, None))(points, time), times)
