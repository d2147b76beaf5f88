"""The extrapolated scheme: centred differences on three grids."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.loop import Timetable, staged, timetable
from jaxdrift._core.problem import LimitProblem, Request
from jaxdrift._core.reach import Reach
from jaxdrift._native.backends import Backend
from jaxdrift._numerics.arrays import Scalar, epsilon
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.interpolation import ANSWER_LEVELS, stacked_levels
from jaxdrift.solvers._grid.absorption import ends_on, may_end
from jaxdrift.solvers._grid.averaging import LINE_BLUR, LossSummary, averaged_loss
from jaxdrift.solvers._grid.error_estimate import ErrorModel, KnownOrders, MeasuredOrder, answer_weights, variations
from jaxdrift.solvers._grid.euler import Rule, Snapshots, euler_steps, one_diffusion, softened_stencil
from jaxdrift.solvers._grid.grid import Domain, Grid, Stack
from jaxdrift.solvers._grid.obstacle import raised_beside_jumps
from jaxdrift.solvers._grid.plan import GridPlan, GridSizes, cones_of, default_half_cells, euler_target
from jaxdrift.solvers._grid.potential import GridPotential

# The finest grid's cells to a deviation, by dimension. A loss that is flat far away needs a narrower domain, and can
# afford more.
_PER_DEVIATION = {1: 60, 2: 12, 3: 6}
_PER_DEVIATION_IF_FLAT = {1: 64, 2: 16, 3: 8}
# If no later time is kept, the wide domain on a line needs far fewer. Its error grows with δ, so up to this δ the cells
# keep one width.
_PER_DEVIATION_FOR_START, _ROOM_FOR_DRIFT = 36, 3.0
# The edge of the region where the adversary stops leaves an error of order h² that does not extrapolate.
_FINER_FOR_STOPS = {1: 3, 2: 2, 3: 1}
# Where the noise on a line jumps or dies away, a part of the error is of order h.
_FINER_FOR_ROUGH_NOISE = 4
_REFINEMENT = 4
# Euler steps are stable while dt·Σ1/h² ≤ 1. The margin damps the sawtooth, which is neutral at that limit.
_MARGIN = 1.08
# A step must also move a sheep by less than a cell. A plane's cells are wide, so that needs shorter steps.
_SHORTER_FOR_DRIFT = 4


def plan_high_order(
    problem: LimitProblem, request: Request, points: int | None, backend: Backend, memory_limit: float
) -> "HighOrderPlan":
    d = problem.dimension
    # A potential that is flat far away spares a grid half of its width.
    flat = problem.payments.facts.is_flat_far_away and not problem.motion_varies
    is_start_of_plain_line = d == 1 and problem.kept.is_start_only and not problem.terms
    if points is None and is_start_of_plain_line and not flat and not _may_jump(problem):
        domain = Domain(request.region, 6.0, flat=False, room_for_drift=_ROOM_FOR_DRIFT)
        cells = default_half_cells(domain, _PER_DEVIATION_FOR_START)
    else:
        cells = _default_cells(problem, request, flat) if points is None else 4 * max(2, math.ceil((points - 1) / 8))
        # The boundary's effect, exp(−deviations²/2), falls like h⁴, as the error of the grid does at a kink.
        domain = Domain(request.region, min(8.0, math.sqrt(max(16.0, 8 * math.log(cells) - 4))), flat)
    has_raised_level = request.estimate and problem.loss.facts.may_hide_breaks
    levels = stacked_levels(with_raised=has_raised_level, with_coarser=request.estimate and d == 1)
    margin = _MARGIN * (_SHORTER_FOR_DRIFT if d == 2 and "drift" in problem.functions else 1)
    time_steps = math.ceil(margin * d * (cells / domain.least_half_width) ** 2)
    sizes = GridSizes.of(problem, levels, cells, domain, time_steps)
    return HighOrderPlan(
        request, sizes.cost(problem, memory_limit, euler_target(problem, backend)), sizes, has_raised_level
    )


def _may_jump(problem: LimitProblem) -> bool:
    """For a user's function. A gradient in the position of its jump needs the finer grid."""
    return problem.loss.facts.may_hide_breaks and "s" in problem.loss.traced(1).jumps


def _default_cells(problem: LimitProblem, request: Request, flat: bool) -> int:
    d = problem.dimension
    per_deviation = _PER_DEVIATION_IF_FLAT[d] if flat else _PER_DEVIATION[d]
    per_deviation *= _FINER_FOR_STOPS[d] if problem.adversary_stops else 1
    per_deviation *= _FINER_FOR_ROUGH_NOISE if may_end(problem) else 1
    return default_half_cells(Domain(request.region, 7 - d / 1.5, flat), per_deviation)


@dataclasses.dataclass(frozen=True)
class HighOrderPlan(GridPlan):
    """The plan of `HighOrder` for one diffusion.

    Attributes:
        has_raised_level: Whether the first level is a copy of another, but begins from a loss that is raised by all
            that its averages may have missed. The gap between the two counts in the error estimate.
    """

    has_raised_level: bool

    def measure(self, problem: LimitProblem) -> tuple[Reach, list[Check]]:
        reach, checks = self.sizes.measure(problem)
        steps = self.sizes.time_steps
        # Beyond 1, centred differences oscillate. Euler steps also need δ²·dt ≤ 1, here on the coarsest grid.
        excess = jnp.maximum(self._peclet(problem, reach), jnp.sqrt(4 * (reach.speed**2).sum() / steps))
        if problem.motion_varies:
            # Where such a drift is strong the steps add a viscosity, and need only move sheep by less than a cell.
            half_width = self.sizes.domain.half_width(problem, problem.noise.spread, reach)
            excess = jnp.minimum(excess, 4 * (reach.speed / half_width).sum() * self.sizes.half_cells / steps)
        if problem.rate is not None:
            # The sheep of a game that stops at a high rate get only a few cells away.
            excess = jnp.maximum(excess, 4 * jnp.sqrt(problem.rate / steps))
        cause = "delta, the drift or the rate of stopping" if problem.terms else "delta"
        message = (
            f"{cause} is too large for a grid of {self.sizes.points} points; pass solvers.HighOrder(points={{:.0f}}) "
            "or more"
        )
        needed = 8 * jnp.ceil(self.sizes.half_cells * excess * 0.6) + 1
        return reach, [*checks, Check(excess <= 1, message, Status.GRID_TOO_COARSE, (needed,))]

    def run(self, problem: LimitProblem, reach: Reach) -> tuple[GridPotential, list[Check]]:
        sizes = self.sizes
        grids = sizes.grids(problem, reach)
        # Averaging a loss is diffusing it with no drift. On a line that counts as the first instants of the game.
        elapsed = (LINE_BLUR * grids.spacing) ** 2 if problem.dimension == 1 else 0.0
        if _starts_finer(problem):
            means, loss = averaged_loss(problem, grids, reach, _REFINEMENT, perturb=self.has_raised_level)
            potentials = self._first_instants(problem, grids, means, elapsed)
        else:
            drifts = _first_drifts(problem, elapsed) if problem.dimension == 1 else None
            means, loss = averaged_loss(problem, grids, reach, perturb=self.has_raised_level, drifts=drifts)
            potentials = means
        if problem.dimension == 1 and problem.adversary_stops:
            potentials = raised_beside_jumps(problem, grids, potentials, loss.baseline)

        ends = ends_on(problem, grids)
        if ends is not None:
            potentials = ends.held(potentials, loss.baseline.remove(problem.loss.sample(ends.points(problem))))

        # With dt in proportion to h² on every level, one extrapolation removes the errors of both.
        per_level = staged(math.ceil(sizes.time_steps / sizes.levels[-1] ** 2))
        times = sizes.timetable(problem, per_level, elapsed)
        plain = one_diffusion(problem, softened_stencil)
        rules, checks = self.rules(problem, reach, grids, times, plain, loss.baseline, potentials, elapsed, ends=ends)
        cones = None
        if sizes.domain.room_for_drift:
            fixed, fixed_grids = jax.lax.stop_gradient((problem, grids))
            cones = cones_of(sizes, fixed, reach, fixed.noise.spread, fixed_grids, times)
        snapshots = self._steps(rules, potentials, times, sizes.of_levels, cones)

        model = self._error_model(problem, reach, grids, means, loss) if self.request.estimate else None
        return GridPotential(problem, self.request, grids, snapshots, loss, answer_weights(problem), model).finished(
            checks
        )

    def _first_instants(
        self, problem: LimitProblem, grids: Grid, potentials: Float[Array, "levels finer"], elapsed: Array | float
    ) -> Stack:
        # Short steps wipe out the sawtooth, which taking every fourth node would turn into a bias.
        count = math.ceil(1.5 * (LINE_BLUR * _REFINEMENT) ** 2)
        times = timetable(problem.scheduled_delta, elapsed / count, np.full((len(potentials), 1), count))
        sizes = tuple(_REFINEMENT * size for size in self.sizes.of_levels)
        plain = jax.vmap(jax.vmap(one_diffusion(problem, softened_stencil), (None, 0, 0)))
        stencils = plain(grids.finer(_REFINEMENT), times.durations, times.deltas)
        return self._steps(stencils, potentials, times, sizes)[:, 0, ::_REFINEMENT]

    def _steps(
        self, stencils: Rule, potentials: Stack, times: Timetable, sizes: tuple[int, ...], cones: Array | None = None
    ) -> Snapshots:
        return euler_steps(
            stencils, potentials, sizes, times, self.cost.target, cones, constant_levels=len(sizes) - len(ANSWER_LEVELS)
        )

    def _peclet(self, problem: LimitProblem, reach: Reach) -> Scalar:
        """The cell Péclet number of the finest grid."""
        half_width = self.sizes.domain.half_width(problem, problem.noise.spread, reach)
        return (reach.speed * half_width).max() / self.sizes.half_cells

    def _error_model(
        self, problem: LimitProblem, reach: Reach, grids: Grid, means: Stack, loss: LossSummary
    ) -> ErrorModel:
        coarsest, steps, facts = -len(ANSWER_LEVELS), self.sizes.time_steps, problem.loss.facts
        rounding = epsilon() * (steps**0.5 + steps / 40)
        common = reach.truncation(loss.range), rounding, self.sizes.levels, self.has_raised_level
        if problem.terms:
            return MeasuredOrder.of(problem, *common)
        in_use = self.sizes.of_levels[coarsest] * (_REFINEMENT if _starts_finer(problem) else 1)
        losses = loss.baseline.restore(means)
        seen, whole, has_extremum = variations(losses[coarsest], losses[-1], in_use)
        return KnownOrders(
            4.0,
            *common,
            spacing=grids.spacing[-1].max(),
            peclet=self._peclet(jax.lax.stop_gradient(problem), reach),
            has_extremum=has_extremum,
            unresolved_share=jnp.where(seen < whole, 1 - seen / jnp.where(seen < whole, whole, 1), 0),
            switching=problem.delta.switches**0.5 * (4 / steps) ** 2,
            is_staircase=facts.is_staircase,
            is_flat_far_away=facts.is_flat_far_away,
        )


def _first_drifts(problem: LimitProblem, elapsed: Array | float) -> Float[Array, "levels 2"]:
    """A staircase's jumps move by the drift of the first instants, which is exact while they lie apart."""
    drift = jax.vmap(problem.scheduled_delta.to_go)(jnp.ravel(elapsed))
    odd, even = problem.norm.on_line(jnp.ones(()))
    return drift[:, None] * jnp.stack([odd + even, odd - even])[None]


def _starts_finer(problem: LimitProblem) -> bool:
    """Where a kink of the loss is a minimum, the lack of drift in its average leaves an error of order h³, which does
    not extrapolate. So on a line the first instants are solved on a finer grid."""
    return problem.dimension == 1 and (not problem.loss.facts.is_staircase or "diffusion" in problem.functions)
