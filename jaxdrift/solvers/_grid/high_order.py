"""The extrapolated scheme."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._core.loop import staged
from jaxdrift._core.plan import DEFAULT_MEMORY_LIMIT, Batch, DensityPlan, Plan
from jaxdrift._core.potential import Request
from jaxdrift._core.reach import Reach
from jaxdrift._core.solver import EstimatingScheme
from jaxdrift._core.timetable import Timetable, timetable
from jaxdrift._native.backends import Backend, as_backend
from jaxdrift._numerics.arrays import Scalar, epsilon
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.failures import stop_gradient_unless
from jaxdrift._numerics.interpolation import ANSWER_LEVELS, stacked_levels
from jaxdrift._numerics.tables import reduce_together
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.games._schedule import drift_to_go, switches
from jaxdrift.games._symmetric import SymmetricGame
from jaxdrift.solvers._grid.averaging import LINE_BLUR, Flaws, averages
from jaxdrift.solvers._grid.density import plan_density
from jaxdrift.solvers._grid.error_estimate import KnownOrders
from jaxdrift.solvers._grid.euler import Snapshots, euler_steps, one_diffusion
from jaxdrift.solvers._grid.grid import Domain, Grid
from jaxdrift.solvers._grid.potential import GridField, LossSummary
from jaxdrift.solvers._grid.sizes import (
    GridPlan,
    Stack,
    StackPlan,
    Tables,
    answer_weights,
    default_half_cells,
    euler_target,
    summarise_loss,
)
from jaxdrift.solvers._grid.solver import GridSolver
from jaxdrift.solvers._grid.stencil import Rule, softened_stencil
from jaxdrift.solvers._grid.variances import plan_variances
from jaxdrift.solvers._sampled.control import Times
from jaxdrift.solvers._symmetric.limit import LimitPlan
from jaxdrift.solvers._symmetric.planning import plan_limit

# The finest grid's cells to a deviation, by dimension. A loss that is flat far away needs a narrower domain, and can
# afford more.
_PER_DEVIATION = {1: 60, 2: 12, 3: 6}
_PER_DEVIATION_IF_FLAT = {1: 64, 2: 16, 3: 8}
# The edge of the region where the adversary stops leaves an error of order h² that does not extrapolate.
_FINER_FOR_STOPS = {1: 3, 2: 2, 3: 1}
_REFINEMENT = 4
# Euler steps are stable while dt·Σ1/h² ≤ 1. The margin damps the sawtooth, which is neutral at that limit.
_MARGIN = 1.08
# The edge of a region of stopping, or a jump in a coefficient, counts as a share of a feature that no grid resolves.
# So does a kink. These and the next are fitted on the games of tests/random_games.py with the seeds below 10.
_ROUGH_SHARE, _KINKED_SHARE = 0.3, 0.02
_EDGES = 1.5


class HighOrder(GridSolver, EstimatingScheme):
    """PDE (12) by centred differences on three grids, extrapolated.

    The grid's error falls like h⁶ where the weights keep their sign, and like h³ to h⁴ where they do not; the
    boundary's falls like h⁴. The solution has an `error_estimate`, and second derivatives are right. Where the
    adversary picks the variance the differences are monotone, and the extrapolation is from first order.

    `points` is per axis on the finest grid, and is rounded up to 1 more than a multiple of 8. A drift too strong for
    the grid fails. `memory_limit` is in GB. For the limit of one of `games`, the grids hold sorted scores, and
    `points` counts the lags on the finest.

    `backend` is "auto", "native" or "jax". There are kernels for d = 1, and for d = 2 with the norms 1, 2 and ∞.
    """

    backend: Backend = eqx.field(static=True, default="auto")

    def __init__(
        self, points: int | None = None, *, memory_limit: float = DEFAULT_MEMORY_LIMIT, backend: Backend = "auto"
    ):
        self._convert(points, memory_limit)
        self.backend = as_backend(backend)

    def refusal(self, game: AbstractGame) -> str | None:
        return None if isinstance(game, SymmetricGame) else super().refusal(game)

    def _is_for(self, game: AbstractGame) -> bool:
        return game._is_limit

    def _fit(self, game: AbstractGame, request: Request, batch: Batch) -> Plan:
        if isinstance(game, SymmetricGame):
            return plan_limit(game, request, self.points, self.memory_limit, self.backend)
        return super()._fit(game, request, batch)

    def _pinned(self, plan: Plan) -> Self:
        if isinstance(plan, LimitPlan):
            return dataclasses.replace(self, points=math.ceil(plan.resolution * plan.reach) + 1)
        return super()._pinned(plan)

    def _on_grids(self, game: Game, request: Request, batch: Batch) -> StackPlan:
        if game._picks_variance:
            return plan_variances(game, request, self.points, self.backend, self.memory_limit, extrapolates=True)
        d, flat = game.dimension, game._is_flat_far_away
        if self.points is None:
            per_deviation = _PER_DEVIATION_IF_FLAT[d] if flat else _PER_DEVIATION[d]
            per_deviation *= _FINER_FOR_STOPS[d] if game._adversary_stops else 1
            cells = default_half_cells(Domain(request.region, 7 - d / 1.5, flat), per_deviation)
        else:
            cells = 4 * max(2, math.ceil((self.points - 1) / 8))
        # The boundary's effect, exp(−deviations²/2), falls like h⁴, as the error of the grid does at a kink.
        deviations = min(8.0, math.sqrt(max(16.0, 8 * math.log(cells) - 4)))
        is_raised = request.estimate and game._loss._may_hide_breaks
        levels = stacked_levels(with_raised=is_raised, with_coarser=request.estimate and d == 1)
        target, domain = euler_target(game, self.backend), Domain(request.region, deviations, flat)
        return HighOrderPlan(request, d, levels, cells, target, self.memory_limit, domain, Tables.of(game), is_raised)

    def _density_plan(self, game: AbstractGame, times: Times) -> DensityPlan:
        assert isinstance(game, Game)
        return plan_density(game, times, self.points, self.backend, self.memory_limit)


@dataclasses.dataclass(frozen=True)
class HighOrderPlan(GridPlan):
    """If it `is_raised`, the first level begins from a loss that is raised by all that its averages may have missed."""

    is_raised: bool

    def run(self, game: Game, survey: Reach) -> GridField:
        grids = self.grids(game, survey)
        # Averaging a loss is diffusing it with no drift. On a line that counts as the first instants of the game.
        elapsed = (LINE_BLUR * grids.spacing) ** 2 if self.dimension == 1 else 0.0
        losses, flaws = self._averages(game, grids, elapsed)
        loss = summarise_loss(game, losses, flaws, survey)
        potentials = loss.baseline.remove(losses)
        if _starts_finer(game):
            potentials = self._first_instants(game, grids, potentials, elapsed)

        # With dt in proportion to h² on every level, one extrapolation removes the errors of both.
        per_level = staged(math.ceil(self.time_steps / self.levels[-1] ** 2))
        times = self.timetable(game, np.outer(np.square(self.levels), self.step_counts(per_level)), elapsed)
        plain = one_diffusion(game, softened_stencil)
        rules, loss = self.rules(game, survey, grids, times, loss, potentials, plain, elapsed=elapsed)
        snapshots = self._steps(rules, potentials, times, self.sizes)
        weights = answer_weights(game)
        model = self._error_model(game, survey, grids, losses, loss) if self.request.estimate else None
        return self.field(game, grids, snapshots, loss, weights, model)

    def _averages(self, game: Game, grids: Grid, elapsed: Array | float) -> tuple[Stack, Flaws]:
        if self.dimension > 1 or _starts_finer(game):
            first = grids.finer(_REFINEMENT) if _starts_finer(game) else grids
            return averages(game, game._loss, first, perturb=self.is_raised)
        # A staircase's jumps move by the drift of the first instants, which is exact while they lie apart.
        drift = jax.vmap(drift_to_go, (None, 0))(game._scheduled_delta, jnp.ravel(elapsed))
        odd, even = game._norm._on_line(jnp.ones(()))
        return averages(game, game._loss, grids, drifts=drift[:, None] * jnp.stack([odd + even, odd - even])[None])

    def _first_instants(
        self, game: Game, grids: Grid, potentials: Float[Array, "levels finer"], elapsed: Array | float
    ) -> Stack:
        # Short steps wipe out the sawtooth, which taking every fourth node would turn into a bias.
        count = math.ceil(1.5 * (LINE_BLUR * _REFINEMENT) ** 2)
        times = timetable(game._scheduled_delta, elapsed / count, np.full((len(self.levels), 1), count))
        sizes = tuple(_REFINEMENT * size for size in self.sizes)
        plain = jax.vmap(jax.vmap(one_diffusion(game, softened_stencil), (None, 0, 0)))
        stencils = plain(grids.finer(_REFINEMENT), times.durations, times.deltas)
        return self._steps(stencils, potentials, times, sizes)[:, 0, ::_REFINEMENT]

    def _steps(self, stencils: Rule, potentials: Stack, times: Timetable, sizes: tuple[int, ...]) -> Snapshots:
        if len(self.levels) > len(ANSWER_LEVELS):
            # The coarsest grid may overflow, which must not reach the derivatives of the answer.
            in_answer = jnp.asarray(np.arange(len(self.levels))[::-1] < len(ANSWER_LEVELS))
            stencils, potentials = jax.vmap(stop_gradient_unless)(in_answer, (stencils, potentials))
        return euler_steps(stencils, potentials, sizes, times, self.kernels)

    @property
    def time_steps(self) -> int:
        return math.ceil(_MARGIN * self.dimension * (self.half_cells / self.domain.least_half_width) ** 2)

    def _peclet(self, game: Game, survey: Reach) -> Scalar:
        """The cell Péclet number of the finest grid."""
        return (survey.speed * self.domain.half_width(game, game._spread, survey)).max() / self.half_cells

    def checks(self, game: Game, survey: Reach) -> Iterator[Check]:
        yield from super().checks(game, survey)
        # Beyond 1, centred differences oscillate. Euler steps also need δ²·dt ≤ 1, here on the coarsest grid.
        excess = jnp.maximum(self._peclet(game, survey), jnp.sqrt(4 * (survey.speed**2).sum() / self.time_steps))
        # The sheep of a game that stops at a high rate get only a few cells away.
        excess = excess if game._rate is None else jnp.maximum(excess, 4 * jnp.sqrt(game._rate / self.time_steps))
        cause = "delta, the drift or the rate of stopping" if game._terms else "delta"
        yield Check(
            excess <= 1,
            lambda: (
                f"{cause} is too large for a grid of {2 * self.half_cells + 1} points; pass "
                f"solvers.HighOrder(points={8 * math.ceil(self.half_cells * float(excess) * 0.6) + 1}) or more, "
                "or use solvers.ExplicitUpwind()"
            ),
            Status.GRID_TOO_COARSE,
        )

    def _error_model(self, game: Game, survey: Reach, grids: Grid, losses: Stack, loss: LossSummary) -> KnownOrders:
        coarsest = -len(ANSWER_LEVELS)
        in_use = self.sizes[coarsest] * (_REFINEMENT if _starts_finer(game) else 1)
        seen, whole, has_extremum = _variations(losses[coarsest], losses[-1], in_use)
        unresolved = jnp.where(seen < whole, 1 - seen / jnp.where(seen < whole, whole, 1), 0)
        if loss.term_checks is not None:
            unresolved += jnp.where(loss.term_checks.has_jump | game._adversary_stops, _ROUGH_SHARE, 0)
            unresolved += _KINKED_SHARE * any(each.traits.kinks & {"s", "t"} for each in game._functions.values())
        return KnownOrders(
            radius=4.0,
            truncation=survey.truncation(loss.range),
            rounding=epsilon() * (self.time_steps**0.5 + self.time_steps / 40),
            levels=self.levels,
            is_raised=self.is_raised,
            spacing=grids.spacing[-1].max(),
            peclet=self._peclet(jax.lax.stop_gradient(game), survey),
            has_extremum=has_extremum | bool(game._terms),
            unresolved_share=unresolved,
            edges=_EDGES * _nearby_range(losses[-1], grids) / loss.baseline.scale if game._adversary_stops else 0.0,
            switching=switches(game.delta) ** 0.5 * (4 / self.time_steps) ** 2,
            is_staircase=game._loss._is_staircase and not game._terms,
            is_flat_far_away=game._loss._is_flat_far_away,
        )


def _starts_finer(game: Game) -> bool:
    """Where a kink of the loss is a minimum, the lack of drift in its average leaves an error of order h³, which does
    not extrapolate. So on a line the first instants are solved on a finer grid."""
    return game.dimension == 1 and (not game._loss._is_staircase or "diffusion" in game._functions)


def _nearby_range(losses: Float[Array, "*grid"], grids: Grid) -> Scalar:
    """The range of the loss within two deviations of the start."""
    grid = grids.level(-1)
    cells = (np.indices(losses.shape) - losses.shape[0] // 2) * (grid.cells / (losses.shape[0] // 2))
    is_near = (abs(cells) * grid.spacing.reshape(-1, *(1,) * losses.ndim) <= 2).all(0)
    return jnp.where(is_near, losses, -jnp.inf).max() - jnp.where(is_near, losses, jnp.inf).min()


def _variations(
    coarsest: Float[Array, "*grid"], finest: Float[Array, "*grid"], in_use: int
) -> tuple[Scalar, Scalar, Bool[Array, ""]]:
    """How far the loss varies on each grid, and whether it may both rise and fall. A grid that is too coarse for a
    narrow feature sees less of it. On a line it is the total variation, and otherwise the range."""
    if finest.ndim > 1:
        low, high, least, most = reduce_together(("min", coarsest), ("max", coarsest), ("min", finest), ("max", finest))
        return high - low, most - least, jnp.ones((), bool)
    rises = jnp.where(abs(np.arange(1, len(finest)) - len(finest) / 2) < in_use, coarsest[1:] - coarsest[:-1], 0)
    noise = 16 * epsilon() * abs(coarsest[1:])
    seen, whole, up, down = reduce_together(
        ("sum", abs(rises)), ("sum", abs(finest[1:] - finest[:-1])), ("max", rises - noise), ("min", rises + noise)
    )
    return seen, whole, (up > 0) & (down < 0)
