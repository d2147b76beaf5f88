"""What the PDE schemes share: the domain, the times, and the loss on the grid."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxdrift._core.plan import LoopPlan, SurveyType
from jaxdrift._core.potential import Request
from jaxdrift._core.reach import Reach
from jaxdrift._core.rounding import measure_baseline, position_rounding
from jaxdrift._core.timetable import Timetable, snapshot_thetas, subdivided, timetable
from jaxdrift._native.backends import Backend, choose_target
from jaxdrift._native.target import Target
from jaxdrift._numerics.arrays import Scalar, epsilon, show
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.interpolation import ANSWER_LEVELS, second_order_weights
from jaxdrift.games._coefficients import Coefficient
from jaxdrift.games._continuous import Game
from jaxdrift.games._schedule import Schedule, drift_to_go, peak, switches
from jaxdrift.solvers._grid.averaging import Flaws, in_coordinates_of
from jaxdrift.solvers._grid.cases import case_of
from jaxdrift.solvers._grid.error_estimate import ErrorModel
from jaxdrift.solvers._grid.euler import Snapshots
from jaxdrift.solvers._grid.grid import Domain, Grid, stacked_grids
from jaxdrift.solvers._grid.obstacle import stops_on
from jaxdrift.solvers._grid.potential import GridField, LineField, LossSummary
from jaxdrift.solvers._grid.stencil import Rule
from jaxdrift.solvers._grid.terms import Payoffs, jumps_in_time, with_terms

Stack = Float[Array, "levels *grid"]


def euler_target(game: Game, backend: Backend) -> Target | None:
    obstacle = None
    if game.dimension > 2:
        obstacle = f"it has d={game.dimension}, and not d = 1 or 2"
    elif game.dimension == 2 and game._norm._kernel is None:
        obstacle = f"its norm is {game.norm!r}, and not 1, 2 or inf"
    return choose_target(backend, obstacle, case_of, on_gpu=not (game._picks_variance or game._terms))


def default_half_cells(domain: Domain, per_deviation: float) -> int:
    return 4 * math.ceil(domain.least_half_width * per_deviation / 4)


def answer_weights(game: Game) -> tuple[float, ...]:
    """Those of the `ANSWER_LEVELS`. The edge of a region where the adversary stops leaves an error that does not
    extrapolate, and the two levels that lie furthest apart magnify it least."""
    return (-1 / 3, 0.0, 4 / 3) if game._adversary_stops else tuple(second_order_weights(ANSWER_LEVELS, 3).tolist())


def summarise_loss(game: Game, losses: Stack, flaws: Flaws, reach: Reach) -> LossSummary:
    """From the loss's averages on a stack of grids that are centred on the start."""
    centre = losses.shape[1] // 2
    is_middle = abs(np.arange(losses.shape[1]) - centre) <= centre / 2
    central = functools.reduce(np.logical_and.outer, [is_middle] * game.dimension)
    baseline, loss_range, central_range = measure_baseline(losses[-1], central)
    return LossSummary(baseline.for_game(game), loss_range, position_rounding(game, central_range), flaws, reach.growth)


class Tables(NamedTuple):
    """How many coefficients a step reads for each cell, and what makes them change."""

    per_cell: int
    switches: int
    vary_in_time: bool

    @classmethod
    def of(cls, game: Game) -> "Tables":
        d, count = game.dimension, int(game.running_cost is not None or game._rate is not None)
        count += (2 * d + 1) * (game._motion_varies + game._adversary_stops)
        if isinstance(game.diffusion, Coefficient):
            count += math.prod(game.diffusion.traits.shape)
        return cls(count, switches(game.delta), any("t" in each.traits.reads for each in game._functions.values()))


def payoffs_on(game: Game, grids: Grid, means: Stack) -> Payoffs:
    stops = None
    if game._adversary_stops:
        loss, moved = in_coordinates_of(game, game._loss, grids)
        stops = jax.vmap(stops_on, (None, 0))(loss, moved)
        shifts = (grids.centre - moved.centre).reshape(len(means), *(1,) * (game.dimension + 1), -1)
        stops = stops._replace(on_edge=stops.on_edge + shifts)
    return Payoffs(means, stops, jnp.ones(len(means)))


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
    tables: Tables

    @property
    def cells(self) -> int:
        return (2 * self.half_cells + 3) ** self.dimension

    @property
    def arrays(self) -> float:
        # The loop in JAX fills each level at its own size, and then copies it into the stack.
        filled = 0 if self.target else sum((size / self.half_cells) ** self.dimension for size in self.sizes)
        periods = len(self.thetas) + 2 * self.tables.switches
        periods += self.levels[-1] * self.step_counts(self.pieces).sum() + 8 if self.pieces else 0
        tables = 2 * self.tables.per_cell * int(periods) * len(self.sizes)
        return 5 + self.dimension + len(self.sizes) + len(self.thetas) * (len(self.sizes) + filled) + tables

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
        times = timetable(game._scheduled_delta, durations, counts, elapsed)
        if not self.pieces:
            return times
        return subdivided(times, elapsed, self._cuts(counts), jumps_in_time(game)[0])

    @property
    def pieces(self) -> int:
        """Coefficients that change with time are held at their values midway through a period. A level of 1 has this
        many periods, and the others more in proportion, so that the error extrapolates as that of the cells does."""
        return max(4, math.ceil(self.half_cells / (8 * self.levels[-1]))) if self.tables.vary_in_time else 0

    def _cuts(self, counts: Int[np.ndarray, "levels times"]) -> Int[np.ndarray, "levels cuts"]:
        shares, firsts = self.step_counts(self.pieces), np.cumsum(counts, 1) - counts
        cuts = np.zeros((len(counts), self.levels[-1] * shares.sum()), int)
        for row, level, level_firsts, level_counts in zip(cuts, self.levels, firsts, counts, strict=True):
            runs = zip(level_firsts, level_counts, level * shares, strict=True)
            own = np.concatenate([first + np.round(np.arange(n) * count / max(n, 1)) for first, count, n in runs])
            row[: len(own)] = own
        return cuts

    def rules(
        self,
        game: Game,
        reach: Reach,
        grids: Grid,
        times: Timetable,
        loss: LossSummary,
        means: Stack,
        plain: Callable[[Grid, Scalar, Scalar], Rule],
        *,
        elapsed: ArrayLike = 0.0,
        upwind: bool = False,
    ) -> tuple[Rule, LossSummary]:
        """The scheme's `plain` steps with the game's further terms, and the summary with what they showed."""
        payoffs = payoffs_on(game, grids, means)
        rules, term_checks = with_terms(
            game, reach, grids, times, elapsed, plain, loss.baseline, payoffs, upwind=upwind
        )
        return rules, loss._replace(term_checks=term_checks)

    def pulse_checks(self, game: Game, reach: Reach, grids: Grid) -> Iterator[Check]:
        """The domain has room for the peak of δ all the time, which is what bounds a stable time step."""
        if isinstance(delta := game.delta, Schedule):
            spacing, idle = grids.spacing[-1].max(), 1 - drift_to_go(delta, jnp.ones(())) / peak(delta)
            half_width = spacing * self.half_cells
            yield Check(
                ~((reach.speed.max() * idle > 0.75 * half_width) & (spacing > 0.1)),
                lambda: (
                    f"delta peaks at {show(peak(delta))} so briefly that the grid's cells are {spacing:.2g} "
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
        field = GridField(game, self.request, points, grids, snapshots, self.thetas, loss, level_weights, error_model)
        return LineField.of(field, self.levels) if self.dimension == 1 and self.request.region else field


@dataclasses.dataclass(frozen=True)
class GridPlan(FullGridPlan[Reach]):
    """For one diffusion, along axes in which it is the identity."""

    def survey(self, game: Game) -> Reach:
        return self.domain.measure(game, game._spread)

    def checks(self, game: Game, survey: Reach) -> Iterator[Check]:
        yield from survey.checks()
        yield from self.pulse_checks(game, survey, self.grids(game, survey))

    def grids(self, game: Game, survey: Reach) -> Grid:
        half_width = self.domain.half_width(game, game._spread, survey)
        return stacked_grids(game._origin, game._spread, half_width, self.sizes, survey)
