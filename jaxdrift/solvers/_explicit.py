"""The explicit monotone scheme."""

import dataclasses

from jaxtyping import Array, Bool, Float

from jaxdrift._games.continuous import Game
from jaxdrift._grids.grid import Grid
from jaxdrift._grids.stencil import Stencil
from jaxdrift.solvers._base import DEFAULT_MEMORY_LIMIT, Request
from jaxdrift.solvers._grid_plan import (
    GridPlan,
    GridSolver,
    Snapshots,
    always_converged,
    default_half_cells,
    monotone_domain,
)


class ExplicitUpwind(GridSolver):
    """PDE (12) by upwind differences and Euler steps: monotone for any δ, D and norm, and of first order.

    `points` is per axis, and is rounded up to an odd number. The domain and a stable time step are chosen for you.
    There is no error estimate. Second derivatives are off at any resolution, because they miss the kink of the norm as
    it moves between nodes; `HighOrder` gets them right. `memory_limit` is in GB.
    """

    _order = 1.0

    def __init__(self, points: int | None = None, *, memory_limit: float = DEFAULT_MEMORY_LIMIT):
        self._convert(points, memory_limit)

    def _fit(self, game: Game, request: Request) -> "ExplicitPlan":
        domain = monotone_domain(request)
        default = default_half_cells(domain, {1: 100, 2: 16, 3: 6}[game.dimension])
        return ExplicitPlan(request, game.dimension, self.points // 2 if self.points else default, domain)


@dataclasses.dataclass(frozen=True)
class ExplicitPlan(GridPlan):
    @property
    def time_steps(self) -> int:
        # Monotone needs dt·Σ(1/h² + δ/h) ≤ 1. The half-width exceeds δ, so δ/h is at most the number of cells.
        return round(self.dimension * ((self.half_cells / self.domain.least_half_width) ** 2 + self.half_cells) + 1)

    def evolve(self, game: Game, grid: Grid, losses: Float[Array, "*outer"]) -> tuple[Snapshots, Bool[Array, ""]]:
        stencil = Stencil(game, grid, upwind=True)
        return always_converged(self.through_time(stencil.euler, losses, self.step_counts(self.time_steps)))
