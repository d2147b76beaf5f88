"""The explicit monotone scheme."""

import dataclasses
from typing import ClassVar

import equinox as eqx

from jaxdrift._core.plan import DEFAULT_MEMORY_LIMIT, Batch
from jaxdrift._core.potential import Request
from jaxdrift._core.reach import Reach
from jaxdrift._native.backends import Backend, as_backend
from jaxdrift.games._continuous import Game
from jaxdrift.solvers._grid.averaging import averages
from jaxdrift.solvers._grid.euler import euler_steps, one_diffusion
from jaxdrift.solvers._grid.grid import upwind_domain
from jaxdrift.solvers._grid.potential import GridField
from jaxdrift.solvers._grid.sizes import GridPlan, StackPlan, Tables, default_half_cells, euler_target, summarise_loss
from jaxdrift.solvers._grid.solver import GridSolver
from jaxdrift.solvers._grid.stencil import upwind_stencil
from jaxdrift.solvers._grid.variances import plan_variances

# The grid's cells to a deviation, by dimension.
_PER_DEVIATION = {1: 100, 2: 16, 3: 6}


class ExplicitUpwind(GridSolver):
    """PDE (12) by upwind differences and Euler steps: monotone for any δ, D and norm, and of first order.

    `points` is per axis, and is rounded up to an odd number. The domain and a stable time step are chosen for you.
    There is no error estimate. Second derivatives are off at any resolution, because they miss the kink of the norm as
    it moves between nodes; `HighOrder` gets them right. `memory_limit` is in GB. `backend` is as for `HighOrder`.
    """

    backend: Backend = eqx.field(static=True, default="auto")
    _best_order: ClassVar = 1.0
    _remedy: ClassVar = "use solvers.HighOrder()"

    def __init__(
        self, points: int | None = None, *, memory_limit: float = DEFAULT_MEMORY_LIMIT, backend: Backend = "auto"
    ):
        self._convert(points, memory_limit)
        self.backend = as_backend(backend)

    def _on_grids(self, game: Game, request: Request, batch: Batch) -> StackPlan:
        if game._picks_variance:
            return plan_variances(game, request, self.points, self.backend, self.memory_limit, extrapolates=False)
        domain = upwind_domain(request.region)
        default = default_half_cells(domain, _PER_DEVIATION[game.dimension])
        cells, target = self.points // 2 if self.points else default, euler_target(game, self.backend)
        return ExplicitPlan(request, game.dimension, (1,), cells, target, self.memory_limit, domain, Tables.of(game))


@dataclasses.dataclass(frozen=True)
class ExplicitPlan(GridPlan):
    @property
    def time_steps(self) -> int:
        # Monotone needs dt·Σ(1/h² + δ/h) ≤ 1. The half-width exceeds δ, so δ/h is at most the number of cells.
        return round(self.dimension * ((self.half_cells / self.domain.least_half_width) ** 2 + self.half_cells) + 1)

    def run(self, game: Game, survey: Reach) -> GridField:
        grids, times = self.grids(game, survey), self.timetable(game, self.step_counts(self.time_steps)[None])
        losses, flaws = averages(game, game._loss, grids)
        loss, plain = summarise_loss(game, losses, flaws, survey), one_diffusion(game, upwind_stencil)
        potentials = loss.baseline.remove(losses)
        rules, loss = self.rules(game, survey, grids, times, loss, potentials, plain, upwind=True)
        snapshots = euler_steps(rules, potentials, self.sizes, times, self.kernels)
        return self.field(game, grids, snapshots, loss)
