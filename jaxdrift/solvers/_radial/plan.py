"""A radial game on four grids along a ray, extrapolated."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxdrift._core.plan import Cost, Plan, sampled_kinks
from jaxdrift._core.problem import LimitProblem, Request
from jaxdrift._core.rounding import Rounding, measure_baseline
from jaxdrift._numerics.arrays import Scalar, epsilon, float_type
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.interpolation import ANSWER_LEVELS, stacked_levels
from jaxdrift._numerics.modules import changed
from jaxdrift.solvers._grid.averaging import LossSummary, averages, likely_range
from jaxdrift.solvers._grid.coefficients import quadrature_checks, with_checked_derivatives
from jaxdrift.solvers._grid.error_estimate import MeasuredOrder, answer_weights
from jaxdrift.solvers._grid.grid import Grid, level_sizes
from jaxdrift.solvers._grid.potential import GridPotential
from jaxdrift.solvers._radial.potential import RadialPotential
from jaxdrift.solvers._radial.ray import (
    RayBounds,
    deviation_of,
    least_length,
    measure_ray,
    on_ray_alone,
    profile_of,
    radius_of,
)
from jaxdrift.solvers._radial.scheme import count_switches, evolve, graded_steps

# Cells beyond each end of a grid, for interpolation and for the estimate's neighbours.
_MARGIN = 8
# Those of `Problem.terms` that the steps along the ray take. `Radial` refuses any other.
TERMS_ON_RAY = ("running_cost", "stopping", "drift", "a delta that is a function")


def plan_ray(
    problem: LimitProblem, request: Request, points: int | None, memory_limit: float, varies_noise: bool
) -> "RadialPlan":
    d, length = problem.dimension, least_length(problem.dimension, request.region)
    # In many dimensions a typical δ is many deviations, which the cells must resolve.
    cells = points - 1 if points else length * max(48, 4 * math.sqrt(d)) * (3 if problem.adversary_stops else 1)
    half_cells, thetas = 4 * math.ceil(cells / 8), tuple(problem.kept.thetas(1).tolist())
    has_raised_level = request.estimate and profile_of(problem).facts.may_hide_breaks
    levels = stacked_levels(with_raised=has_raised_level, with_coarser=request.estimate)
    # A sheep at the origin moves √d deviations in all, and the steps keep that to a cell or two each.
    steps = 2 * half_cells / length * (6 + math.sqrt(d)) / max(1, math.sqrt(d) / 8) / levels[-1]
    counts = np.ceil(np.diff(np.sqrt([0, *thetas])) * steps - 1e-9).astype(int)

    follows_anisotropy = varies_noise and d in (2, 3)
    time_steps = int(levels[-1] * counts.sum() + count_switches(problem) * len(thetas))
    arrays = (12 + 2 * len(thetas)) * (1 + follows_anisotropy)
    cost = Cost.of_loop(len(levels) * (2 * (half_cells + _MARGIN) + 1), time_steps, arrays, 1, memory_limit)
    return RadialPlan(
        request, cost, levels, half_cells, thetas, tuple(counts.tolist()), has_raised_level, follows_anisotropy
    )


@dataclasses.dataclass(frozen=True)
class RadialPlan(Plan):
    """Grids along the ray. Its `levels` and `half_cells` are as in `GridSizes`.

    Attributes:
        counts: The steps on a level of 1 to each snapshot, at the times to go in `thetas`.
        has_raised_level: As for `HighOrderPlan`.
        follows_anisotropy: Whether to carry what a derivative in the noise needs.
    """

    request: Request
    cost: Cost
    levels: tuple[int, ...]
    half_cells: int
    thetas: tuple[float, ...]
    counts: tuple[int, ...]
    has_raised_level: bool
    follows_anisotropy: bool

    @property
    def settings(self) -> dict[str, Any]:
        return {"points": 2 * self.half_cells + 1}

    def measure(self, problem: LimitProblem) -> tuple[RayBounds, Iterable[Check]]:
        measured, checks = measure_ray(problem, self.request.region)
        # Beyond a cell Péclet number of 1, centred differences oscillate; the coarsest grid of the answer has twice the
        # finest's. The explicit drift also needs δ²·dt ≤ 2 there, where the longest step is 2/steps.
        drift, rate = measured.speed, 0.0 if problem.rate is None else problem.rate
        excess = jnp.maximum(drift * measured.length / self.half_cells, (drift**2 + 4 * rate) / (2 * sum(self.counts)))
        cause = "delta, the drift or the rate of stopping" if problem.terms else "delta"
        points = 2 * self.half_cells + 1
        message = f"{cause} is too large for a grid of {points} points; pass solvers.Radial(points={{:.0f}}) or more"
        needed = 8 * jnp.ceil(self.half_cells * excess / 2) + 1
        return measured, [*checks, Check(excess <= 1, message, Status.GRID_TOO_COARSE, (needed,))]

    def run(self, problem: LimitProblem, measured: RayBounds) -> tuple[RadialPotential, Iterable[Check]]:
        deviation, sizes = deviation_of(problem), level_sizes(self.levels, self.half_cells)

        def grid(used: Scalar) -> Grid:
            middle, spacing = (measured.inner + measured.length / 2)[None], (measured.length / (2 * used))[None]
            return Grid(self.half_cells + _MARGIN, sizes, used, middle * deviation, spacing, spacing[None] * deviation)

        grids = jax.vmap(grid)(jnp.asarray(sizes, float_type()))
        losses, unresolved = averages(problem, profile_of(problem), grids, perturb=self.has_raised_level)
        start = jax.lax.stop_gradient(jnp.linalg.norm(problem.origin) / deviation)
        radii = measured.inner + measured.length / 2 + grids.level(-1).line() * grids.spacing[-1, 0]
        # How many deviations each node of the finest grid lies from where most sheep end.
        distances = abs(radii - jnp.hypot(start, math.sqrt(problem.dimension - 1)))
        baseline, loss_range, central_range = measure_baseline(losses[-1], distances <= 3)
        baseline = baseline.for_game(problem)

        durations, deltas = graded_steps(problem, self.thetas, self.counts, self.levels)
        bounds = jnp.pad(jnp.cumsum(durations[-1]), (1, 0))[None]
        problem = with_checked_derivatives(problem, self.request, bounds)
        keep = np.cumsum(self.levels[-1] * np.array(self.counts) + count_switches(problem)).tolist()
        in_answer = jnp.asarray(np.arange(len(self.levels))[::-1] < len(ANSWER_LEVELS))
        on_level = functools.partial(evolve, problem, measured.inner, baseline, keep, self.follows_anisotropy)
        snapshots, anisotropy = jax.vmap(on_level)(in_answer, (grids, baseline.remove(losses), durations, deltas))

        rounding = Rounding.of(epsilon() * start, central_range)
        finest = jax.lax.stop_gradient(losses[-1])
        size = likely_range(problem, abs(finest - finest[distances.argmin()]), distances**2)
        loss = LossSummary(baseline, loss_range, rounding, unresolved, jax.lax.stop_gradient(size), 0.0)
        model = self._error_model(problem, measured.reach.truncation(loss_range)) if self.request.estimate else None
        line = on_ray_alone(problem, radius_of(problem.origin))
        ray = GridPotential(line, self.request, grids, snapshots, loss, answer_weights(problem), model)
        checks = [*quadrature_checks(problem, self.request, bounds, None), *ray.checks(2 * self.half_cells + 1)]
        return RadialPotential(problem, self.request, ray, anisotropy), checks

    def first_order_in(self, problem: LimitProblem) -> PyTree:
        return sampled_kinks(changed(problem, loss=profile_of(problem), dimension=1))

    def _error_model(self, problem: LimitProblem, truncation: Scalar) -> MeasuredOrder:
        # Extrapolation magnifies rounding by the sizes of its weights.
        rounding = epsilon() * self.cost.steps**0.5 * 6
        return MeasuredOrder.of(problem, truncation, rounding, self.levels, self.has_raised_level)
