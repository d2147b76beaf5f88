"""The explicit monotone scheme."""

import dataclasses

import equinox as eqx
from jaxtyping import Array, Bool

from jaxdrift._games.continuous import Game
from jaxdrift._native.library import Backend, as_backend
from jaxdrift._pde.euler import Snapshots, stencils_for
from jaxdrift._pde.grid import Grid
from jaxdrift._pde.plan import GridPlan, Stack, always_converged, default_half_cells, euler_target
from jaxdrift._pde.stencil import upwind_stencil
from jaxdrift._pde.timetable import timetable
from jaxdrift._pde.upwind import UpwindSolver, monotone_domain
from jaxdrift._pde.variances import plan_variances
from jaxdrift._schemes.interface import DEFAULT_MEMORY_LIMIT, Request


class ExplicitUpwind(UpwindSolver):
    """PDE (12) by upwind differences and Euler steps: monotone for any δ, D and norm, and of first order.

    `points` is per axis, and is rounded up to an odd number. The domain and a stable time step are chosen for you.
    There is no error estimate. Second derivatives are off at any resolution, because they miss the kink of the norm as
    it moves between nodes; `HighOrder` gets them right. `memory_limit` is in GB. `backend` is as for `HighOrder`.
    """

    backend: Backend = eqx.field(static=True, default="auto")

    def __init__(
        self, points: int | None = None, *, memory_limit: float = DEFAULT_MEMORY_LIMIT, backend: Backend = "auto"
    ):
        self._convert(points, memory_limit)
        self.backend = as_backend(backend)

    def _fit(self, game: Game, request: Request) -> GridPlan:
        if game._picks_variance:
            return plan_variances(game, request, self.points, self.backend, self.memory_limit, extrapolates=False)
        domain = monotone_domain(request)
        default = default_half_cells(domain, {1: 100, 2: 16, 3: 6}[game.dimension])
        cells, target = self.points // 2 if self.points else default, euler_target(game, self.backend)
        return ExplicitPlan(request, game.dimension, cells, domain, target, self.memory_limit)


@dataclasses.dataclass(frozen=True)
class ExplicitPlan(GridPlan):
    @property
    def time_steps(self) -> int:
        # Monotone needs dt·Σ(1/h² + δ/h) ≤ 1. The half-width exceeds δ, so δ/h is at most the number of cells.
        return round(self.dimension * ((self.half_cells / self.domain.least_half_width) ** 2 + self.half_cells) + 1)

    def evolve(self, game: Game, grids: Grid, losses: Stack) -> tuple[Snapshots, Bool[Array, ""]]:
        counts = self.step_counts(self.time_steps)[None]
        times = timetable(game.delta, self.step_durations(counts), counts)
        return always_converged(self.euler(stencils_for(game, grids, times, upwind_stencil), losses, times))
