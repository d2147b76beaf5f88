"""Refining a solver until it meets a tolerance. `tune` and `sweep(atol=)` both follow this."""

import math

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool

from jaxdrift._games.common import AbstractGame
from jaxdrift._schemes.plan import DEFAULT_MEMORY_LIMIT, Batch, Plan, Request
from jaxdrift._schemes.rounding import USE_FLOAT64
from jaxdrift._schemes.solver import Solver
from jaxdrift._validation.arrays import float_type
from jaxdrift._validation.status import GameError, Status
from jaxdrift.solvers import HighOrder, Recursion

# A finer grid is still there for whoever asks for its points.
MOST_UPDATES = 1e11
# A reference must be this many times as accurate as the tolerance before it can blame the solver.
_REFERENCE_MARGIN = 4


def needs_reference(solver: Solver) -> bool:
    """Whether only another solver can tell this one's error."""
    return not (solver._is_exact or solver._estimates_error)


class Refinement:
    """A solver and its plan, which grow finer, and the `reference` that measures their error if they cannot."""

    def __init__(self, game: AbstractGame, solver: Solver, request: Request, batch: Batch):
        self._game, self._request, self._batch = game, request, batch
        self.plan = solver._plan(game, request, batch)
        self.solver = solver._pinned(self.plan)
        self.reference: Refinement | None = None
        if needs_reference(solver):
            limit = getattr(solver, "memory_limit", DEFAULT_MEMORY_LIMIT)
            accurate = HighOrder(memory_limit=limit) if game._is_limit else Recursion(memory_limit=limit)
            self.reference = Refinement(game, accurate, request, batch)

    def is_below_rounding(self, sizes: ArrayLike, tolerances: ArrayLike) -> Bool[np.ndarray, "..."]:
        return self.plan.relative_rounding * np.asarray(sizes) > np.asarray(tolerances)

    def refine(self, excess: float, reference_excess: float = 0.0) -> None:
        """For errors of these many times the tolerance. An excess is NaN if the grid gave no answer, and then the step
        is a small one."""
        if self.reference is not None and not _REFERENCE_MARGIN * reference_excess <= 1:
            self.reference.refine(_REFERENCE_MARGIN * reference_excess)
            return
        hopeful = 1.5 if math.isnan(excess) else excess ** (1 / self.solver._best_order)
        # Refuse at once if even the best rate of convergence is out of reach.
        self._finer(min(hopeful, 1e3))
        self.solver, self.plan = self._finer(float(np.clip(1.15 * hopeful, 1.3, 8)))

    def _finer(self, factor: float) -> tuple[Solver, Plan]:
        name, remedy = type(self.solver).__name__, self.solver._remedy
        if (finer := self.solver.refined(self._game, factor)) is None or (finer == self.solver and factor > 1.2):
            raise GameError(f"{name} misses the tolerance, and has no finer `refined`", Status.TOLERANCE_NOT_MET)
        try:
            plan = finer._plan(self._game, self._request, self._batch)
        except GameError as error:
            message = f"the tolerance needs at least {finer!r}, and then {error}; or {remedy}"
            raise GameError(message, Status.TOLERANCE_NOT_MET) from error
        if (updates := plan.updates(self._game)) > MOST_UPDATES:
            raise GameError(
                f"the tolerance needs at least {finer!r}, which is {updates:.1e} cell updates and over the limit of "
                f"{MOST_UPDATES:.0e}; loosen it, {remedy}, or give that solver yourself",
                Status.TOLERANCE_NOT_MET,
            )
        return finer, plan


def below_rounding(tolerance: float) -> GameError:
    remedy = "no solver can meet it"
    if not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        remedy = USE_FLOAT64
    message = f"a tolerance of {tolerance:.2g} is below the rounding error of {float_type().name}; {remedy}"
    return GameError(message, Status.TOLERANCE_NOT_MET)
