"""How far to refine a solver that misses a tolerance, and when to give up. Tuning and sweeps both follow this."""

import math
from typing import Any

import jax
import numpy as np

from jaxdrift._schemes.interface import Plan, Request, Solver
from jaxdrift._schemes.rounding import USE_FLOAT64
from jaxdrift._validation.arrays import float_type
from jaxdrift._validation.status import GameError, Status

# A finer grid is still there for whoever asks for its points.
MOST_UPDATES = 1e11


def refined(game: Any, solver: Solver, request: Request, excess: float) -> tuple[Solver, Plan]:
    """A finer solver and its plan, for an error of `excess` times the tolerance; NaN if the grid gave no answer."""
    assert solver._best_order is not None
    hopeful = 1.5 if math.isnan(excess) else excess ** (1 / solver._best_order)
    # Refuse at once if even the best rate of convergence is out of reach.
    _affordable(game, solver, request, min(hopeful, 1e3))
    return _affordable(game, solver, request, float(np.clip(1.15 * hopeful, 1.3, 8)))


def _affordable(game: Any, solver: Solver, request: Request, factor: float) -> tuple[Solver, Plan]:
    finer: Any = solver._refined(solver._plan(game, request), factor)
    needs = f"the tolerance needs {type(solver).__name__} to have at least {finer.points:,} points"
    try:
        plan = finer._plan(game, request)
    except GameError as error:
        raise GameError(f"{needs}, and then {error}; or {solver._remedy}", Status.TOLERANCE_NOT_MET) from error
    if plan.cells * plan.time_steps > MOST_UPDATES:
        raise GameError(
            f"{needs}, which is {plan.cells * plan.time_steps:.1e} cell updates and over the limit of "
            f"{MOST_UPDATES:.0e}; loosen it, {solver._remedy}, or set the points yourself",
            Status.TOLERANCE_NOT_MET,
        )
    return finer, plan


def below_rounding(tolerance: float) -> GameError:
    remedy = "no solver can meet it"
    if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        remedy = USE_FLOAT64
    message = f"a tolerance of {tolerance:.2g} is below the rounding error of {float_type().name}; {remedy}"
    return GameError(message, Status.TOLERANCE_NOT_MET)
