"""The extrapolated scheme."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdrift._games.continuous import Game
from jaxdrift._grids.averaging import LINE_BLUR, average, doubt
from jaxdrift._grids.grid import Domain, Grid, with_ghosts
from jaxdrift._grids.reach import Reach
from jaxdrift._grids.stencil import Stencil
from jaxdrift._numerics.arrays import Scalar, epsilon
from jaxdrift._numerics.checks import Check, Status
from jaxdrift.losses._jumps import Staircase
from jaxdrift.solvers._base import DEFAULT_MEMORY_LIMIT, Request
from jaxdrift.solvers._euler import euler_step
from jaxdrift.solvers._grid_field import Level
from jaxdrift.solvers._grid_plan import GridPlan, GridSolver, Snapshots, always_converged, default_half_cells
from jaxdrift.solvers._high_order_field import LEVELS, HighOrderField, extrapolation
from jaxdrift.solvers._loop import staged

_REFINEMENT = 4
# Euler steps are stable while dt·Σ1/h² ≤ 1. The margin damps the sawtooth, which is neutral at that limit.
_MARGIN = 1.08


class HighOrder(GridSolver):
    """PDE (12) by centred differences on three grids, extrapolated; the default for a `Game` with no closed form.

    The error falls like h⁶ where the weights keep their sign, and like h³ to h⁴ where they do not. The solution has an
    `error_estimate`, and second derivatives are right. `points` is per axis on the finest grid, and is rounded up to
    1 more than a multiple of 8. A drift too strong for the grid fails. `memory_limit` is in GB.
    """

    _order = 3.5

    def __init__(self, points: int | None = None, *, memory_limit: float = DEFAULT_MEMORY_LIMIT):
        self._convert(points, memory_limit)

    def _fit(self, game: Game, request: Request) -> "HighOrderPlan":
        flat = jax.eval_shape(lambda loss: loss._flat_radius(game.dimension), game.loss) is not None
        if self.points is None:
            per_deviation = {1: (60, 64), 2: (12, 16), 3: (6, 8)}[game.dimension][flat]
            cells = default_half_cells(Domain(request.region, 7 - game.dimension / 1.5, flat), per_deviation)
        else:
            cells = 4 * max(2, math.ceil((self.points - 1) / 8))
        # The boundary's effect, exp(−deviations²/2), falls like h⁴, and so stays below the error of the grid.
        deviations = min(8.0, math.sqrt(max(16.0, 8 * math.log(cells) - 4)))
        return HighOrderPlan(request, game.dimension, cells, Domain(request.region, deviations, flat))


@dataclasses.dataclass(frozen=True)
class HighOrderPlan(GridPlan):
    fractions = tuple((LEVELS[1:] / LEVELS[-1]).tolist())
    shares = tuple(extrapolation(2, 4).tolist())

    @property
    def time_steps(self) -> int:
        return math.ceil(_MARGIN * self.dimension * (self.half_cells / self.domain.least_half_width) ** 2)

    @property
    def recomputes_steps(self) -> bool:
        return self.dimension > 1

    def _peclet(self, game: Game, survey: Reach) -> Scalar:
        """The cell Péclet number of the finest grid."""
        return (survey.drift * self.domain.half_width(game, survey)).max() / self.half_cells

    def checks(self, game: Game, survey: Reach) -> Iterator[Check]:
        yield from super().checks(game, survey)
        # Beyond 1, centred differences oscillate. Euler steps also need δ²·dt ≤ 1, here on the coarsest grid.
        excess = jnp.maximum(self._peclet(game, survey), jnp.sqrt(4 * (survey.drift**2).sum() / self.time_steps))
        yield Check(
            excess <= 1,
            lambda: (
                f"delta is too large for a grid of {2 * self.half_cells + 1} points; pass "
                f"solvers.HighOrder(points={8 * math.ceil(self.half_cells * float(excess) * 0.6) + 1}) or more, "
                "or use solvers.ExplicitUpwind()"
            ),
            Status.GRID_TOO_COARSE,
        )

    def first_grid(self, game: Game, grid: Grid) -> Grid:
        # Averaging a loss is diffusing it with no drift. Where a kink of the loss is a minimum, that leaves an error of
        # order h³ which does not extrapolate. So the first instants are solved on a finer grid, where that is cheap.
        if self.dimension > 1 or isinstance(game.loss, Staircase):
            return grid
        return Grid(game, grid.spacing * grid.cells, _REFINEMENT * grid.cells)

    def evolve(self, game: Game, grid: Grid, losses: Float[Array, "*outer"]) -> tuple[Snapshots, Bool[Array, ""]]:
        first = self.first_grid(game, grid)
        elapsed: Any = 0.0
        if first is not grid:
            # Short steps wipe out the sawtooth, which taking every fourth node would turn into a bias.
            steps = math.ceil(1.5 * (LINE_BLUR * _REFINEMENT) ** 2)
            elapsed, euler = (LINE_BLUR * grid.spacing[0]) ** 2, euler_step(Stencil(game, first, soften=True), losses)
            losses, _ = jax.lax.scan(lambda line, _: (euler(line, elapsed / steps), None), losses, length=steps)
            losses = with_ghosts(losses[1:-1:_REFINEMENT])
        # With dt in proportion to h² on every level, one extrapolation removes the errors of both.
        level = grid.cells * LEVELS[-1] // self.half_cells
        counts = self.step_counts(staged(math.ceil(self.time_steps / LEVELS[-1] ** 2))) * level**2
        euler = euler_step(Stencil(game, grid, soften=True), losses)
        return always_converged(self.through_time(euler, losses, counts, elapsed))

    def run(self, game: Game, survey: Reach) -> HighOrderField:
        parts, breaks, averages = self.solve_levels(game, survey)
        still, (coarsest, *_, finest), coarse = jax.lax.stop_gradient((game, averages, parts["levels"][0].grid))

        def level(grid: Grid, losses: Float[Array, "*grid"]) -> Level:
            return Level(grid, self.evolve(still, grid, with_ghosts(parts["baseline"].remove(losses)))[0])

        scout, doubted, turns = None, None, jnp.ones((), bool)
        if self.dimension == 1:
            grid = Grid(still, coarse.spacing * coarse.cells, self.half_cells // LEVELS[-1].item())
            scout = level(grid, average(still.loss, self.first_grid(still, grid), breaks))
            rises, noise = jnp.diff(coarsest), 16 * epsilon() * abs(coarsest[1:])
            turns = (rises > noise).any() & (rises < -noise).any()
        if breaks is not None:
            doubted = level(
                coarse, coarsest + jnp.nan_to_num(doubt(still.loss, self.first_grid(still, coarse), breaks))
            )
        return HighOrderField(
            **parts,
            scout=scout,
            doubted=doubted,
            weights_turn=turns,
            blurred_away=jnp.nan_to_num(jnp.clip(1 - _relief(coarsest) / _relief(finest), 0, 1)),
            truncation=survey.truncation(parts["loss_range"]),
            peclet=self._peclet(still, survey),
            time_steps=self.time_steps,
        )


def _relief(losses: Float[Array, "*grid"]) -> Scalar:
    """How far the loss rises and falls. A grid that is too coarse for a narrow feature sees less of it."""
    return abs(jnp.diff(losses)).sum() if losses.ndim == 1 else jnp.ptp(losses)
