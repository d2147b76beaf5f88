"""The extrapolated scheme, and its error estimate."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._games.continuous import Game
from jaxdrift._grids.averaging import doubt
from jaxdrift._grids.grid import Domain, Grid, with_ghosts
from jaxdrift._grids.reach import Reach
from jaxdrift._grids.stencil import Stencil
from jaxdrift._numerics.arrays import Point, Scalar, epsilon
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.linear import dot
from jaxdrift.solvers._base import DEFAULT_MEMORY_LIMIT, Request
from jaxdrift.solvers._grid_field import GridField, Level
from jaxdrift.solvers._grid_plan import GridPlan, GridSolver, Snapshots, always_converged, default_half_cells

_LEVELS = np.array([2, 3, 4])


def _extrapolation(*powers: int) -> np.ndarray:
    """The shares of the levels that cancel errors in these powers of the spacing, using the finest levels."""
    used = _LEVELS[-1 - len(powers) :]
    shares = np.linalg.inv([used ** -float(power) for power in (0, *powers)])[:, 0]
    return np.pad(shares, (len(_LEVELS) - len(used), 0))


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
            per_deviation = {1: (44, 64), 2: (12, 16), 3: (6, 8)}[game.dimension][flat]
            cells = default_half_cells(Domain(request.region, 7 - game.dimension / 1.5, flat), per_deviation)
        else:
            cells = 4 * max(2, math.ceil((self.points - 1) / 8))
        # The boundary's effect, exp(−deviations²/2), falls like h⁴, and so stays below the error of the grid.
        deviations = min(8.0, math.sqrt(max(16.0, 8 * math.log(cells) - 4)))
        return HighOrderPlan(request, game.dimension, cells, Domain(request.region, deviations, flat))


@dataclasses.dataclass(frozen=True)
class HighOrderPlan(GridPlan):
    fractions = tuple((_LEVELS / _LEVELS[-1]).tolist())
    shares = tuple(_extrapolation(2, 4).tolist())

    @property
    def time_steps(self) -> int:
        """Euler steps are stable while dt·Σ1/h² ≤ 1. The margin damps the sawtooth, which is neutral at the limit."""
        return math.ceil(1.08 * self.dimension * (self.half_cells / self.domain.least_half_width) ** 2)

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

    def evolve(self, game: Game, grid: Grid, losses: Float[Array, "*outer"]) -> tuple[Snapshots, Bool[Array, ""]]:
        # With dt in proportion to h² on every level, one extrapolation removes the errors of both.
        level = grid.cells * _LEVELS[-1] // self.half_cells
        counts = self.step_counts(self.time_steps / _LEVELS[-1] ** 2) * level**2
        return always_converged(self.through_time(Stencil(game, grid, soften=True).euler, losses, counts))

    def run(self, game: Game, survey: Reach) -> "HighOrderField":
        parts, breaks, coarsest = self.solve_levels(game, survey)
        doubted = None
        if breaks is not None:
            still, grid, losses = jax.lax.stop_gradient((game, parts["levels"][0].grid, coarsest))
            raised = parts["baseline"].remove(losses + jnp.nan_to_num(doubt(still.loss, grid, breaks)))
            doubted = Level(grid, self.evolve(still, grid, with_ghosts(raised))[0])
        peclet = self._peclet(game, survey)
        rounding = jnp.asarray(epsilon() * math.sqrt(self.time_steps))
        return HighOrderField(**parts, doubted=doubted, truncation=survey.truncation(), peclet=peclet, rounding=rounding)


class HighOrderField(GridField):
    """`doubted` is the coarsest level again, from a loss raised by all that its averages may have missed."""

    doubted: Level | None
    truncation: Scalar
    peclet: Scalar
    rounding: Scalar

    def error(self, point: Point, time: Scalar) -> Scalar:
        theta = jnp.maximum(1 - time, epsilon())
        finest = self.levels[-1].grid
        # Two answers can agree by chance at one point, but seldom at its neighbours too.
        offsets = np.concatenate([np.zeros((1, len(point))), 4 * np.eye(len(point)), -4 * np.eye(len(point))])
        nearby = point + dot(offsets, finest.axes.T)
        values = jnp.stack([jax.vmap(self.on_level, (None, 0, None))(level, nearby, theta) for level in self.levels])
        best = dot(np.array(self.shares), values)
        next_best = abs(dot(_extrapolation(2), values) - best).max()
        # A kink of the norm leaves an error of order h³ that depends on where it falls, and does not extrapolate.
        # Nor does anything, once the coarsest grid is past a Péclet number of 1.
        irregular = _IRREGULAR * finest.spacing.max() * (1 + self.peclet / finest.spacing.max()) + (self.peclet > 0.5)
        error = _SAFETY * next_best + irregular * abs(values[-1] - best).max() + self.rounding * abs(values).max()
        if self.doubted is not None:
            error += abs(np.array(self.shares)).sum() / 2 * abs(self.on_level(self.doubted, point, theta) - values[0, 0])
        error = error * self.baseline.scale + self.truncation + epsilon() * abs(self.baseline.restore(best[0]))
        return jnp.where(time >= 1, 0, error)


_SAFETY = 1.5
_IRREGULAR = 0.02
