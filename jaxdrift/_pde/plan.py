"""What the PDE schemes share: the domain, the times, and the loss on the grid."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdrift._games.continuous import Game
from jaxdrift._games.schedule import Schedule, drift_to_go, peak
from jaxdrift._native.library import Backend, Target, choose_target
from jaxdrift._pde.averaging import Flaws
from jaxdrift._pde.error_estimate import ErrorModel
from jaxdrift._pde.euler import Snapshots
from jaxdrift._pde.field import GridField, LossSummary
from jaxdrift._pde.grid import Domain, Grid, stacked_grids
from jaxdrift._schemes.baseline import measure_baseline
from jaxdrift._schemes.plan import LoopPlan, Request, SurveyType
from jaxdrift._schemes.reach import Reach, loss_checks
from jaxdrift._schemes.rounding import position_rounding
from jaxdrift._schemes.timetable import Timetable, timetable
from jaxdrift._validation.arrays import Scalar, epsilon, show
from jaxdrift._validation.checks import Check
from jaxdrift._validation.status import Status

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


def default_half_cells(domain: Domain, per_deviation: float) -> int:
    return 4 * math.ceil(domain.least_half_width * per_deviation / 4)


def summarise_loss(game: Game, losses: Stack, flaws: Flaws, reach: Reach) -> LossSummary:
    """From the loss's averages on a stack of grids that are centred on the start."""
    centre = losses.shape[1] // 2
    is_middle = abs(np.arange(losses.shape[1]) - centre) <= centre / 2
    central = functools.reduce(np.logical_and.outer, [is_middle] * game.dimension)
    baseline, loss_range, central_range = measure_baseline(losses[-1], central)
    return LossSummary(baseline, loss_range, position_rounding(game, central_range), flaws, reach.growth)


@dataclasses.dataclass(frozen=True)
class StackPlan(LoopPlan[Game, SurveyType]):
    """A stack of grids, whose cells are in the proportions of the `levels`. The finest is last, and has `half_cells`
    from its centre to its edge."""

    request: Request
    dimension: int
    levels: tuple[int, ...]
    half_cells: int
    target: Target | None
    memory_limit: float

    @property
    def sizes(self) -> tuple[int, ...]:
        """The `half_cells` of each level."""
        return tuple(level * self.half_cells // self.levels[-1] for level in self.levels)


@dataclasses.dataclass(frozen=True)
class FullGridPlan(StackPlan[SurveyType]):
    """Grids that fill the `domain` in every dimension."""

    domain: Domain

    @property
    def cells(self) -> int:
        return (2 * self.half_cells + 3) ** self.dimension

    @property
    def arrays(self) -> float:
        # The loop in JAX fills each level at its own size, and then copies it into the stack.
        filled = 0 if self.target else sum((size / self.half_cells) ** self.dimension for size in self.sizes)
        return 5 + self.dimension + len(self.sizes) + len(self.thetas) * (len(self.sizes) + filled)

    @property
    def arrays_per_step(self) -> float:
        return (len(self.sizes) + 1) / 2

    @property
    def relative_rounding(self) -> float:
        """Extrapolation about doubles that of one grid."""
        return 2 * epsilon() * math.sqrt(self.time_steps)

    @functools.cached_property
    def thetas(self) -> tuple[float, ...]:
        return snapshot_thetas(self.request, self.dimension)

    def step_counts(self, per_unit_time: float) -> Int[np.ndarray, " times"]:
        """The steps from each snapshot to the next, at no fewer than this rate."""
        gaps = np.diff(self.thetas, prepend=0)
        return np.where(gaps > 0, np.maximum(np.ceil(gaps * per_unit_time - 1e-9), 1), 0).astype(int)

    def timetable(self, game: Game, counts: Int[np.ndarray, "levels times"], elapsed: ArrayLike = 0.0) -> Timetable:
        """For that many steps up to each snapshot, on levels that begin with `elapsed` behind them."""
        ends, begins = np.array([self.thetas], float), np.array([(0.0, *self.thetas[:-1])])
        durations = (jnp.maximum(ends, elapsed) - jnp.maximum(begins, elapsed)) / np.maximum(counts, 1.0)
        return timetable(game.delta, durations, counts, elapsed)

    def pulse_checks(self, game: Game, reach: Reach, grids: Grid) -> Iterator[Check]:
        """The domain has room for the peak of δ all the time, which is what bounds a stable time step."""
        if isinstance(game.delta, Schedule):
            spacing, idle = grids.spacing[-1].max(), 1 - drift_to_go(game.delta, jnp.ones(())) / peak(game.delta)
            half_width = spacing * self.half_cells
            yield Check(
                ~((reach.drift.max() * idle > 0.75 * half_width) & (spacing > 0.1)),
                lambda: (
                    f"delta peaks at {show(peak(game.delta))} so briefly that the grid's cells are {spacing:.2g} "
                    "deviations wide; spread the same drift over a longer time"
                ),
                Status.GRID_TOO_COARSE,
            )

    def field(
        self,
        game: Game,
        grids: Grid,
        snapshots: Snapshots,
        loss: LossSummary,
        level_weights: tuple[Scalar | float, ...] = (1.0,),
        error_model: ErrorModel | None = None,
    ) -> GridField:
        points = 2 * self.half_cells + 1
        return GridField(game, self.request, points, grids, snapshots, self.thetas, loss, level_weights, error_model)


@dataclasses.dataclass(frozen=True)
class GridPlan(FullGridPlan[Reach]):
    """For one diffusion, along axes in which it is the identity."""

    def survey(self, game: Game) -> Reach:
        return self.domain.measure(game, game._spread)

    def checks(self, game: Game, survey: Reach) -> Iterator[Check]:
        yield from loss_checks(survey)
        yield from self.pulse_checks(game, survey, self.grids(game, survey))

    def grids(self, game: Game, survey: Reach) -> Grid:
        return stacked_grids(game._origin, game._spread, self.domain.half_width(game, game._spread, survey), self.sizes)
