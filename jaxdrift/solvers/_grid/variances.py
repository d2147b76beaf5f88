"""The game whose adversary picks the variance: ∂φ/∂θ = ½ maxₖ tr(Dₖ∇²φ) − δ‖−∇φ‖.

A scheme that is not monotone can converge to a wrong answer here. So each grid takes monotone steps, of first order,
and several grids are extrapolated.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxdrift._core.problem import LimitProblem, Request
from jaxdrift._native.backends import Backend
from jaxdrift._numerics.arrays import Scalar, epsilon, float_type
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.linear import inverse
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.solvers._grid.averaging import LossSummary, averaged_loss
from jaxdrift.solvers._grid.choice_stencil import LONGEST, choice_stencil, find_directions, softening, widened
from jaxdrift.solvers._grid.error_estimate import RivalExtrapolations
from jaxdrift.solvers._grid.euler import Rule, Snapshots, Stencil, euler_steps
from jaxdrift.solvers._grid.grid import Domain, Grid, Stack, stacked_grids
from jaxdrift.solvers._grid.obstacle import at_rest
from jaxdrift.solvers._grid.plan import GridPlan, GridSizes, cones_of, euler_target, periods_for, pulse_checks
from jaxdrift.solvers._grid.potential import GridPotential
from jaxdrift.solvers._grid.variance_levels import Geometry, extrapolation

# By dimension: the proportions of the grids' cells, and the finest one's cells to a deviation.
_LEVELS = {1: (1, 2, 4, 8, 16), 2: (2, 3, 4, 6), 3: (2, 3, 4, 6)}
_PER_DEVIATION = {1: 256, 2: 16, 3: 7}
_PER_DEVIATION_AT_REST = 160
# On a finer grid a step changes the potential by a few of its last places, and the roundings all lean one way.
# A loss that is flat far away stays small, and its jumps need the cells.
_MOST_IN_FLOAT32, _MOST_IN_FLOAT32_IF_FLAT = 32, 96
_DEVIATIONS = {1: 6.0, 2: 5.0, 3: 4.0}
# The margin on the stable time step damps the sawtooth, which is neutral at that limit.
_MARGIN = 1.08


def plan_variances(
    problem: LimitProblem,
    request: Request,
    points: int | None,
    backend: Backend,
    memory_limit: float,
    *,
    extrapolates: bool,
) -> "VariancePlan":
    d = problem.dimension
    domain = Domain(request.region, _DEVIATIONS[d], flat=False, holds_speed=True)
    levels = _LEVELS[d] if extrapolates else (1,)
    may_rest = extrapolates and problem.noise.may_rest and problem.loss.facts.is_staircase and not problem.terms
    per_deviation = _PER_DEVIATION_AT_REST if may_rest else _PER_DEVIATION[d]
    if float_type() == np.float32:
        per_deviation = min(
            per_deviation, _MOST_IN_FLOAT32_IF_FLAT if problem.loss.facts.is_flat_far_away else _MOST_IN_FLOAT32
        )
    wanted = points // 2 if points else domain.least_half_width * per_deviation
    cells = levels[-1] * max(math.ceil(wanted / levels[-1]), math.ceil(4 / levels[0]))
    has_raised_level = extrapolates and request.estimate and problem.loss.facts.may_hide_breaks
    levels = levels[1:2] + levels if has_raised_level else levels
    sizes = GridSizes.of(problem, levels, cells, domain, _time_steps(d, cells, domain))
    if may_rest:
        # The obstacle's edges move in a jump each period, and the error of that extrapolates poorly.
        sizes = dataclasses.replace(sizes, pieces=4 * periods_for(cells, levels))
    choices = jax.eval_shape(lambda noise: noise.matrices, problem.noise).shape[0]
    per_step = 3 * choices / math.sqrt(sizes.time_steps)
    cost = sizes.cost(problem, memory_limit, euler_target(problem, backend), tables=3 * may_rest, per_step=per_step)
    return VariancePlan(request, cost, sizes, has_raised_level, may_rest)


def _time_steps(dimension: int, cells: int, domain: Domain) -> int:
    # Monotone needs dt·(Σc/h² + Σδ/h) ≤ 1, and Σc is at most d. The half-width exceeds the drift by the deviations, so
    # the sum is greatest on the narrowest grid, or else as δ/h tends to the number of cells.
    per_deviation = cells / domain.least_half_width
    return math.ceil(_MARGIN * dimension * max(per_deviation**2 + per_deviation, cells))


@dataclasses.dataclass(frozen=True)
class VariancePlan(GridPlan):
    """The plan for a choice of variance.

    Attributes:
        has_raised_level: As for `HighOrderPlan`.
        may_rest: Whether the least variance was 0 when the game was built, and its loss is a staircase on a line.
    """

    has_raised_level: bool
    may_rest: bool

    def measure(self, problem: LimitProblem) -> tuple[Geometry, list[Check]]:
        directions = find_directions(problem)
        if "diffusion" in problem.functions:
            directions = directions._replace(
                axes=problem.noise.deviations[None] if problem.dimension == 1 else problem.noise.spread,
                found=jnp.ones((), bool),
            )
        measured = Geometry(
            directions, dataclasses.replace(self.sizes.domain, flat=True).measure(problem, directions.axes)
        )
        message = (
            f"diffusion has singular or nearly singular matrices whose directions fit no common grid, with at most "
            f"{LONGEST} cells to a difference; round them to simple ratios, or add a multiple of the identity"
        )
        of_pulses = pulse_checks(problem, measured.reach, functools.partial(self.grids, problem, measured))
        return measured, [Check(directions.found, message), *measured.reach.checks(), *of_pulses]

    def grids(self, problem: LimitProblem, measured: Geometry) -> Grid:
        # Cells of unequal widths would turn whole directions into irrational ones.
        reach = dataclasses.replace(measured.reach, features=None)
        widest = self.sizes.domain.half_width(problem, measured.directions.axes, reach).max()
        return stacked_grids(
            problem.origin, measured.directions.axes, jnp.full(problem.dimension, widest), self.sizes.of_levels, reach
        )

    def run(self, problem: LimitProblem, measured: Geometry) -> tuple[GridPotential, list[Check]]:
        grids = self.grids(problem, measured)
        means, loss = averaged_loss(problem, grids, measured.reach, perturb=self.has_raised_level)
        snapshots, checks = self._evolve(problem, measured, grids, loss, means)
        parts = problem, self.request, grids, snapshots, loss
        if len(self.sizes.levels) == 1:
            return GridPotential(*parts).finished(checks)
        spacings = grids.spacing[self.has_raised_level :, 0]
        weights, gaps, radius = extrapolation(jax.lax.stop_gradient(problem), measured, spacings, self.may_rest)
        # Where a step adds the same again and again, it rounds the same way too.
        rounding = epsilon() * (self.sizes.time_steps**0.5 + self.sizes.time_steps / 10) * abs(weights).sum()
        truncation = measured.reach.truncation(loss.range)
        model = RivalExtrapolations(radius, truncation, rounding, self.sizes.levels, self.has_raised_level, gaps)
        return GridPotential(*parts, tuple(weights), model).finished(checks)

    def _evolve(
        self, problem: LimitProblem, measured: Geometry, grids: Grid, loss: LossSummary, losses: Stack
    ) -> tuple[Snapshots, list[Check]]:
        # The drift's share of the stable rate falls only like h, so the coarsest grid sets the proportion.
        coarsest = _time_steps(problem.dimension, min(self.sizes.of_levels), self.sizes.domain)
        times = self.sizes.timetable(problem, coarsest / min(self.sizes.levels) ** 2)
        # Beside an obstacle's kink the switch would be averaged over a third difference that does not exist.
        soften = problem.dimension == 1 and len(self.sizes.levels) > 1 and not problem.adversary_stops
        rates = measured.directions.rates(problem.noise.matrices)
        if soften and problem.loss.facts.is_staircase:
            losses = jax.vmap(widened, (0, None))(losses, softening(rates))

        def stencil(grid: Grid, duration: Scalar, delta: Scalar) -> Rule:
            drift = Hamiltonian(0 * grid.spacing, delta, problem.norm, -inverse(grid.axes).T)
            scaled = rates / (2 * grid.spacing[0] ** 2)
            if self.may_rest:
                # A choice with enough variance of its own is monotone without the viscosity that upwinding adds.
                scaled = jnp.maximum(scaled - drift.upwind().diffusivity[0], 0)
            return choice_stencil(drift, scaled, measured.directions.offsets(), duration, soften=soften)

        rules, checks = self.rules(problem, measured.reach, grids, times, stencil, loss.baseline, losses, upwind=True)
        if self.may_rest:
            assert isinstance(rules, Stencil)
            rules = at_rest(
                problem, grids, times, loss.baseline, jax.lax.stop_gradient(2 * loss.range[0] - loss.range[1]), rules
            )
        cones = None
        if not problem.motion_varies:
            cones = cones_of(self.sizes, problem, measured.reach, measured.directions.axes, grids, times)
        return euler_steps(rules, losses, grids.sizes, times, self.cost.target, cones), checks
