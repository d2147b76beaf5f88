"""What the PDE schemes share: the domain, the times, and the loss on the grid."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdrift._games.continuous import Game
from jaxdrift._native.library import Backend, Target, choose_target
from jaxdrift._pde.averaging import averages
from jaxdrift._pde.euler import Snapshots, euler_steps
from jaxdrift._pde.field import GridField
from jaxdrift._pde.grid import Domain, Grid, stacked_grids
from jaxdrift._pde.timetable import Timetable
from jaxdrift._schemes.baseline import measure_baseline
from jaxdrift._schemes.interface import Plan, Request
from jaxdrift._schemes.reach import Reach, loss_checks
from jaxdrift._schemes.rounding import position_rounding
from jaxdrift._validation.arrays import epsilon
from jaxdrift._validation.checks import Check

Stack = Float[Array, "levels *grid"]

# With times="all", snapshots are evenly spaced in √θ, in which the potential stays smooth as it nears the deadline.
_SNAPSHOTS = {1: 96, 2: 32, 3: 16}


def snapshot_thetas(request: Request, dimension: int) -> tuple[float, ...]:
    """The times to go at which snapshots are kept, ascending to 1."""
    if request.times == "all":
        return tuple((np.linspace(0, 1, _SNAPSHOTS[dimension] + 1) ** 2).tolist())
    return tuple(1 - time for time in reversed(request.times) if time < 1)


def euler_target(game: Game, backend: Backend) -> Target | None:
    obstacle = None
    if game.dimension > 2:
        obstacle = f"it has d={game.dimension}, and not d = 1 or 2"
    elif game.dimension == 2 and game._norm._kernel is None:
        obstacle = f"its norm is {game.norm!r}, and not 1, 2 or inf"
    return choose_target(backend, obstacle, on_gpu=not game._picks_variance)


@dataclasses.dataclass(frozen=True)
class GridPlan(Plan):
    """`half_cells` is the number of cells from the centre to the edge, on the finest grid."""

    request: Request
    dimension: int
    half_cells: int
    domain: Domain
    target: Target | None
    memory_limit: float

    # The shares of the last few levels in the answer.
    shares: ClassVar[tuple[float, ...]] = (1.0,)

    @property
    def perturbs(self) -> bool:
        """Whether the first level begins from a loss that is raised by all that its averages may have missed."""
        return False

    @property
    def sizes(self) -> tuple[int, ...]:
        """The `half_cells` of each level, with the finest last."""
        return (self.half_cells,)

    @property
    def cells(self) -> int:
        return (2 * self.half_cells + 3) ** self.dimension

    @property
    def arrays(self) -> float:
        # The loop in JAX fills each level at its own size, and then copies it into the stack.
        filled = 0 if self.is_native else sum((size / self.half_cells) ** self.dimension for size in self.sizes)
        return 5 + self.dimension + len(self.sizes) + len(self.thetas) * (len(self.sizes) + filled)

    @property
    def arrays_per_step(self) -> float:
        return (len(self.sizes) + 1) / 2

    @property
    def relative_rounding(self) -> float:
        """Extrapolation about doubles that of one grid."""
        return 2 * epsilon() * math.sqrt(self.time_steps)

    @property
    def is_native(self) -> bool:
        return self.target is not None

    @functools.cached_property
    def thetas(self) -> tuple[float, ...]:
        return snapshot_thetas(self.request, self.dimension)

    def step_counts(self, per_unit_time: float) -> Int[np.ndarray, " times"]:
        """The steps from each snapshot to the next, at no fewer than this rate."""
        gaps = np.diff(self.thetas, prepend=0)
        return np.where(gaps > 0, np.maximum(np.ceil(gaps * per_unit_time - 1e-9), 1), 0).astype(int)

    def step_durations(self, counts: Int[np.ndarray, "levels times"], elapsed: Any = 0.0) -> Float[Any, "levels times"]:
        """The length of those steps, for levels that begin with `elapsed` behind them."""
        ends = np.array([self.thetas], float)
        begins = np.array([(0.0, *self.thetas[:-1])])
        return (jnp.maximum(ends, elapsed) - jnp.maximum(begins, elapsed)) / np.maximum(counts, 1.0)

    def euler(
        self,
        stencils: Any,
        potentials: Stack,
        times: Timetable,
        sizes: tuple[int, ...] = (),
        cones: Array | None = None,
    ) -> Snapshots:
        reversible = self.gradient_gigabytes <= self.memory_limit
        return euler_steps(
            stencils, potentials, sizes or self.sizes, times, target=self.target, reversible=reversible, cones=cones
        )

    def first_losses(self, game: Game, grids: Grid) -> tuple[Stack, Bool[Array, ""]]:
        """What the levels that end on these grids begin from, and whether the loss has an undeclared jump."""
        return averages(game, game._loss, grids, perturb=self.perturbs)

    @abc.abstractmethod
    def evolve(self, game: Game, grids: Grid, losses: Stack) -> tuple[Snapshots, Bool[Array, ""]]:
        """The snapshots from the loss on the first grids, and whether every step converged."""

    def survey(self, game: Game) -> Any:
        return self.domain.measure(game, game._spread)

    def grids(self, game: Game, survey: Reach) -> Grid:
        return stacked_grids(game._origin, game._spread, self.domain.half_width(game, game._spread, survey), self.sizes)

    def checks(self, game: Game, survey: Reach) -> Iterator[Check]:
        return loss_checks(survey)

    def run(self, game: Game, survey: Reach) -> GridField:
        return GridField(**self.solve_levels(game, self.grids(game, survey), self.evolve)[0])

    def solve_levels(self, game: Game, grids: Grid, evolve: Callable[..., Any]) -> tuple[dict[str, Any], Stack]:
        """The parts of a `GridField`, and the loss on each of the first grids."""
        losses, has_jump = self.first_losses(game, grids)
        centre = losses.shape[1] // 2
        middle = abs(np.arange(losses.shape[1]) - centre) <= centre / 2
        central = functools.reduce(np.logical_and.outer, [middle] * self.dimension)
        baseline, loss_range, central_range = measure_baseline(losses[-1], central)
        snapshots, converged = evolve(game, grids, baseline.remove(losses))
        parts = {
            "game": game,
            "request": self.request,
            "points": 2 * self.half_cells + 1,
            "grids": grids,
            "snapshots": snapshots,
            "baseline": baseline,
            "loss_range": loss_range,
            "converged": converged,
            "rounding": position_rounding(game, central_range),
            "has_jump": has_jump,
            "shares": self.shares,
            "thetas": self.thetas,
        }
        return parts, losses


def default_half_cells(domain: Domain, per_deviation: float) -> int:
    return 4 * math.ceil(domain.least_half_width * per_deviation / 4)


def always_converged(snapshots: Snapshots) -> tuple[Snapshots, Bool[Array, ""]]:
    return snapshots, jnp.ones((), bool)
