"""What the three PDE schemes share: the domain, the times, and the loss on the grid."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._games.continuous import Game
from jaxdrift._grids.averaging import average, undeclared_breaks
from jaxdrift._grids.baseline import Baseline
from jaxdrift._grids.breaks import Breaks
from jaxdrift._grids.grid import Domain, Grid, with_ghosts
from jaxdrift._grids.reach import Reach, loss_checks
from jaxdrift._numerics.arrays import Scalar, as_count, as_size
from jaxdrift._numerics.checks import Check
from jaxdrift.solvers._base import Plan, Request, Solver, check_memory
from jaxdrift.solvers._grid_field import GridField, Level
from jaxdrift.solvers._loop import State, march

Snapshots = Float[Array, "times *outer"]

# With times="all", snapshots are evenly spaced in √θ, in which the potential stays smooth as it nears the deadline.
_SNAPSHOTS = {1: 96, 2: 32, 3: 16}


class GridSolver(Solver):
    points: int | None = eqx.field(static=True)
    memory_limit: float = eqx.field(static=True)
    _solves: ClassVar = Game
    _order: ClassVar[float]

    def _convert(self, points: int | None, memory_limit: float) -> None:
        self.points = None if points is None else as_count(points, "points", least=9)
        self.memory_limit = as_size(memory_limit, "memory_limit", infinite=True)

    @abc.abstractmethod
    def _fit(self, game: Game, request: Request) -> "GridPlan": ...

    def _plan(self, game: Game, request: Request) -> "GridPlan":
        if game.dimension > 3:
            raise ValueError(
                f"{type(self).__name__} solves d = 1, 2 or 3, not d={game.dimension}; try game.discretize(rounds)"
            )
        plan = self._fit(game, request)
        check_memory(plan.gigabytes, self.memory_limit, "use fewer points or times")
        return plan

    def _refined(self, plan: "GridPlan", factor: float) -> "GridSolver":
        """The same solver with `factor` times the resolution of its plan."""
        return dataclasses.replace(self, points=8 * math.ceil(plan.half_cells * factor / 4) + 1)


@dataclasses.dataclass(frozen=True)
class GridPlan(Plan):
    """`half_cells` is the number of cells from the centre to the edge, on the finest grid."""

    request: Request
    dimension: int
    half_cells: int
    domain: Domain

    # Each level's share of the finest level's cells, and of the answer.
    fractions: ClassVar[tuple[float, ...]] = (1.0,)
    shares: ClassVar[tuple[float, ...]] = (1.0,)

    @property
    def cells(self) -> int:
        return (2 * self.half_cells + 3) ** self.dimension

    @property
    def arrays(self) -> float:
        return 6 + self.dimension + 2 * len(self.thetas) * sum(share**self.dimension for share in self.fractions)

    @functools.cached_property
    def thetas(self) -> tuple[float, ...]:
        """The times to go at which snapshots are kept, ascending to 1."""
        if self.request.times == "all":
            return tuple((np.linspace(0, 1, _SNAPSHOTS[self.dimension] + 1) ** 2).tolist())
        return tuple(1 - time for time in reversed(self.request.times) if time < 1)

    @property
    def recomputes_steps(self) -> bool:
        return True

    def step_counts(self, per_unit_time: float) -> np.ndarray:
        """The steps from each snapshot to the next, at no fewer than this rate."""
        gaps = np.diff(self.thetas, prepend=0)
        return np.where(gaps > 0, np.maximum(np.ceil(gaps * per_unit_time - 1e-9), 1), 0).astype(int)

    def through_time(
        self, step: Callable[[State, Any], State], state: State, counts: np.ndarray, elapsed: Scalar | float = 0.0
    ) -> State:
        """The state at each snapshot, by `step(state, duration)`, from a state that has `elapsed` behind it."""
        loop = functools.partial(march, state=state, keep=np.cumsum(counts).tolist(), recompute=self.recomputes_steps)
        if len(counts) == 1:
            return loop(lambda state, _: step(state, (1 - elapsed) / int(counts[0])))
        durations = np.repeat(np.diff(self.thetas, prepend=0) / np.maximum(counts, 1), counts)
        schedule = jnp.clip(np.cumsum(durations) - elapsed, 0, durations)
        return loop(lambda state, done: step(state, schedule[done]))

    def first_grid(self, game: Game, grid: Grid) -> Grid:
        """The grid on which the loss is averaged, for a level that ends on this one."""
        return grid

    @abc.abstractmethod
    def evolve(self, game: Game, grid: Grid, losses: Float[Array, "*outer"]) -> tuple[Snapshots, Bool[Array, ""]]:
        """The snapshots on this grid from the loss on its first grid, and whether every step converged."""

    def survey(self, game: Game) -> Reach:
        return self.domain.measure(game)

    def checks(self, game: Game, survey: Reach) -> Iterator[Check]:
        return loss_checks(survey)

    def run(self, game: Game, survey: Reach) -> GridField:
        return GridField(**self.solve_levels(game, survey)[0])

    def solve_levels(
        self, game: Game, survey: Reach
    ) -> tuple[dict[str, Any], Breaks | None, list[Float[Array, "*grid"]]]:
        """The parts of a `GridField`, the breaks found in the loss, and the loss on each grid."""
        half_width = self.domain.half_width(game, survey)
        grids = [Grid(game, half_width, round(self.half_cells * fraction)) for fraction in self.fractions]
        breaks = undeclared_breaks(game.loss, self.first_grid(game, grids[-1]))
        averages = [average(game.loss, self.first_grid(game, grid), breaks) for grid in grids]
        defined = jnp.stack([jnp.isfinite(losses).all() for losses in averages]).all()
        averages = [jnp.where(jnp.isfinite(losses), losses, 0) for losses in averages]
        finest = jax.lax.stop_gradient(averages[-1])
        baseline = Baseline(finest, finest[(slice(len(finest) // 4, 3 * len(finest) // 4 + 1),) * finest.ndim])
        runs = [
            self.evolve(game, grid, with_ghosts(baseline.remove(losses)))
            for grid, losses in zip(grids, averages, strict=True)
        ]
        parts = {
            "game": game,
            "request": self.request,
            "points": 2 * self.half_cells + 1,
            "levels": tuple(Level(grid, snapshots) for grid, (snapshots, _) in zip(grids, runs, strict=True)),
            "baseline": baseline,
            "loss_range": jnp.stack([finest.min(), finest.max()]),
            "loss_is_finite": defined,
            "converged": runs[-1][1],
            "has_jump": jnp.zeros((), bool) if breaks is None else breaks.has_jump,
            "shares": self.shares,
            "thetas": self.thetas,
        }
        return parts, breaks, averages


def monotone_domain(request: Request) -> Domain:
    """Always wider than the drift, which bounds the upwind viscosity, and so the stable time step."""
    return Domain(request.region, deviations=5.0, flat=False)


def default_half_cells(domain: Domain, per_deviation: float) -> int:
    return 4 * math.ceil(domain.least_half_width * per_deviation / 4)


def always_converged(snapshots: Snapshots) -> tuple[Snapshots, Scalar]:
    return snapshots, jnp.ones((), bool)
