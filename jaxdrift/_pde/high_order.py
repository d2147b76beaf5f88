"""The extrapolated scheme."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._calculus.tables import reduce_together
from jaxdrift._games.continuous import Game
from jaxdrift._games.schedule import drift_to_go
from jaxdrift._native.library import Backend, as_backend
from jaxdrift._pde.averaging import LINE_BLUR, averages
from jaxdrift._pde.density import plan_density
from jaxdrift._pde.error_estimate import LEVELS, HighOrderField, extrapolation
from jaxdrift._pde.euler import Snapshots, stencils_for
from jaxdrift._pde.field import GridField
from jaxdrift._pde.grid import Domain, Grid
from jaxdrift._pde.plan import GridPlan, Stack, always_converged, default_half_cells, euler_target
from jaxdrift._pde.solver import GridSolver
from jaxdrift._pde.stencil import softened_stencil
from jaxdrift._pde.timetable import Timetable, timetable
from jaxdrift._pde.variances import plan_variances
from jaxdrift._schemes.interface import DEFAULT_MEMORY_LIMIT, DensityPlan, Request
from jaxdrift._schemes.loop import staged
from jaxdrift._schemes.reach import Reach
from jaxdrift._validation.arrays import Scalar, epsilon
from jaxdrift._validation.checks import Check
from jaxdrift._validation.failures import stop_gradient_unless
from jaxdrift._validation.status import Status

_REFINEMENT = 4
# Euler steps are stable while dt·Σ1/h² ≤ 1. The margin damps the sawtooth, which is neutral at that limit.
_MARGIN = 1.08


class HighOrder(GridSolver):
    """PDE (12) by centred differences on three grids, extrapolated; the default for a `Game` with no closed form.

    The grid's error falls like h⁶ where the weights keep their sign, and like h³ to h⁴ where they do not; the
    boundary's falls like h⁴. The solution has an `error_estimate`, and second derivatives are right. Where the
    adversary picks the variance the differences are monotone, and the extrapolation is from first order.

    `points` is per axis on the finest grid, and is rounded up to 1 more than a multiple of 8. A drift too strong for
    the grid fails. `memory_limit` is in GB.

    `backend` is "auto", "native" or "jax". There are kernels for d = 1, and for d = 2 with the norms 1, 2 and ∞.
    """

    backend: Backend = eqx.field(static=True, default="auto")
    _best_order: ClassVar = 6.0
    _remedy: ClassVar = "declare any jumps in the loss"
    _estimates_error: ClassVar = True

    def __init__(
        self, points: int | None = None, *, memory_limit: float = DEFAULT_MEMORY_LIMIT, backend: Backend = "auto"
    ):
        self._convert(points, memory_limit)
        self.backend = as_backend(backend)

    def _fit(self, game: Game, request: Request) -> GridPlan:
        if game._picks_variance:
            return plan_variances(game, request, self.points, self.backend, self.memory_limit, extrapolates=True)
        flat = game._loss._is_flat_far_away
        if self.points is None:
            per_deviation = {1: (60, 64), 2: (12, 16), 3: (6, 8)}[game.dimension][flat]
            cells = default_half_cells(Domain(request.region, 7 - game.dimension / 1.5, flat), per_deviation)
        else:
            cells = 4 * max(2, math.ceil((self.points - 1) / 8))
        # The boundary's effect, exp(−deviations²/2), falls like h⁴, as the error of the grid does at a kink.
        deviations = min(8.0, math.sqrt(max(16.0, 8 * math.log(cells) - 4)))
        domain, target = Domain(request.region, deviations, flat), euler_target(game, self.backend)
        starts_finer = game.dimension == 1 and not game._loss._is_staircase
        hides_breaks = request.estimate and game._loss._may_hide_breaks
        return HighOrderPlan(
            request, game.dimension, cells, domain, target, self.memory_limit, starts_finer, hides_breaks
        )

    def _density_plan(self, game: Game, times: Any) -> DensityPlan:
        return plan_density(game, times, self.points, self.backend, self.memory_limit)


@dataclasses.dataclass(frozen=True)
class HighOrderPlan(GridPlan):
    """Averaging a loss is diffusing it with no drift, and on a line that counts as the first instants of the game.

    A staircase's jumps move by the drift of those instants, which is exact while they lie apart. For any other loss
    the lack of drift leaves an error of order h³ at a kink, so it `starts_finer`: on a grid with smaller cells.
    """

    starts_finer: bool
    hides_breaks: bool
    shares = tuple(extrapolation(2, 4).tolist())

    @property
    def perturbs(self) -> bool:
        return self.hides_breaks

    @property
    def levels(self) -> np.ndarray:
        """The proportions of the grids' cells. All but the last three serve only the error estimate."""
        check = self.request.estimate and self.dimension == 1
        return LEVELS[[1] * self.perturbs + [0] * check + [1, 2, 3]]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple((self.levels * self.half_cells // LEVELS[-1]).tolist())

    @property
    def time_steps(self) -> int:
        return math.ceil(_MARGIN * self.dimension * (self.half_cells / self.domain.least_half_width) ** 2)

    def _peclet(self, game: Game, survey: Reach) -> Scalar:
        """The cell Péclet number of the finest grid."""
        return (survey.drift * self.domain.half_width(game, game._spread, survey)).max() / self.half_cells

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

    def first_losses(self, game: Game, grids: Grid) -> tuple[Stack, Bool[Array, ""]]:
        if self.dimension > 1 or self.starts_finer:
            return super().first_losses(game, grids.finer(_REFINEMENT) if self.starts_finer else grids)
        drift = jax.vmap(drift_to_go, (None, 0))(game.delta, (LINE_BLUR * grids.spacing[:, 0]) ** 2)
        odd, even = game._norm._on_line(jnp.ones(()))
        return averages(game, game._loss, grids, drifts=drift[:, None] * jnp.stack([odd + even, odd - even])[None])

    def evolve(self, game: Game, grids: Grid, losses: Stack) -> tuple[Snapshots, Bool[Array, ""]]:
        def steps(grids: Grid, potentials: Stack, times: Timetable, refinement: int = 1) -> Snapshots:
            inputs = stencils_for(game, grids, times, softened_stencil), potentials
            if len(self.levels) > len(self.shares):
                # The coarsest grid may overflow, which must not reach the derivatives of the answer.
                in_answer = np.arange(len(self.levels))[::-1] < len(self.shares)
                inputs = jax.vmap(stop_gradient_unless)(jnp.asarray(in_answer), inputs)
            return self.euler(*inputs, times, tuple(refinement * size for size in self.sizes))

        elapsed = (LINE_BLUR * grids.spacing) ** 2 if self.dimension == 1 else 0.0
        if self.starts_finer:
            # Short steps wipe out the sawtooth, which taking every fourth node would turn into a bias.
            counts = np.full((len(self.levels), 1), math.ceil(1.5 * (LINE_BLUR * _REFINEMENT) ** 2))
            times = timetable(game.delta, elapsed / counts[0, 0].item(), counts)
            losses = steps(grids.finer(_REFINEMENT), losses, times, _REFINEMENT)[:, 0, ::_REFINEMENT]
        # With dt in proportion to h² on every level, one extrapolation removes the errors of both.
        counts = np.outer(self.levels**2, self.step_counts(staged(math.ceil(self.time_steps / LEVELS[-1] ** 2))))
        times = timetable(game.delta, self.step_durations(counts, elapsed), counts, elapsed)
        return always_converged(steps(grids, losses, times))

    def run(self, game: Game, survey: Reach) -> GridField:
        parts, averages = self.solve_levels(game, self.grids(game, survey), self.evolve)
        if not self.request.estimate:
            return GridField(**parts)
        in_use = self.sizes[-len(self.shares)] * (_REFINEMENT if self.starts_finer else 1)
        seen, whole, has_extremum = _variations(averages[-len(self.shares)], averages[-1], in_use)
        return HighOrderField(
            **parts,
            is_perturbed=self.perturbs,
            has_extremum=has_extremum,
            unresolved_share=jnp.where(seen < whole, 1 - seen / jnp.where(seen < whole, whole, 1), 0),
            truncation=survey.truncation(parts["loss_range"]),
            peclet=self._peclet(jax.lax.stop_gradient(game), survey),
            time_steps=self.time_steps,
        )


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
