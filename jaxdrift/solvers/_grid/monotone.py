"""PDE (12) by monotone centred steps on two grids, whose transpose carries a density forward."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxdrift._core.loop import timetable
from jaxdrift._core.plan import Batch, Bound
from jaxdrift._core.problem import LimitProblem, Request
from jaxdrift._core.reach import Reach
from jaxdrift._native.backends import Backend
from jaxdrift._numerics.arrays import Scalar, epsilon
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.interpolation import second_order_weights
from jaxdrift._numerics.linear import total
from jaxdrift.solvers._grid.averaging import averaged_loss
from jaxdrift.solvers._grid.euler import Inner, Stencil, centred_stencil, euler_steps, one_diffusion, softened_stencil
from jaxdrift.solvers._grid.grid import Domain, Grid
from jaxdrift.solvers._grid.plan import GridPlan, GridSizes, default_half_cells, euler_target
from jaxdrift.solvers._grid.potential import GridPotential

LEVELS = (1, 2)
# Euler steps of this share of the stable length leave room for the softened kink of the norm.
_STEP_SHARE = 2 / 3
# By dimension: how far the domain reaches, and the finer grid's cells to a deviation.
_DEVIATIONS = {1: 6.5, 2: 4.5, 3: 4.0}
_PER_DEVIATION = {1: 80, 2: 14, 3: 6}


@dataclasses.dataclass(frozen=True)
class MonotonePlan(GridPlan):
    """Centred steps that are short enough, on grids that are fine enough, to be monotone.

    The time between kept times is cut into `segments` of equally many steps, whose ends are the `thetas`.
    """

    thetas: tuple[float, ...]
    segments: tuple[int, ...]
    coarse_steps: int

    @property
    def steps_per_segment(self) -> Int[np.ndarray, "2 1"]:
        return np.array([[1], [4]]) * self.coarse_steps

    def measure(self, problem: LimitProblem) -> tuple[Reach, list[Check]]:
        reach, checks = self.sizes.measure(problem)
        least = least_half_cells(self.sizes.domain, problem)
        message = "delta is too large for this grid; pass solvers.HighOrder(points={:.0f})"
        needed = 8 * jnp.ceil(least / 4) + 1
        return reach, [*checks, Check(least <= self.sizes.half_cells, message, Status.GRID_TOO_COARSE, (needed,))]

    def run(self, problem: LimitProblem, reach: Reach) -> tuple[GridPotential, list[Check]]:
        grids = self.sizes.grids(problem, reach)
        means, loss = averaged_loss(problem, grids, reach)
        gaps = np.diff(self.thetas, prepend=0)[None]
        times = timetable(problem.scheduled_delta, gaps / self.steps_per_segment, self.steps_per_segment * (gaps > 0))
        rules, checks = self.rules(problem, reach, grids, times, monotone_stencil(problem), loss.baseline, means)
        snapshots = euler_steps(rules, jax.vmap(_with_ties_broken)(means, grids), grids.sizes, times, self.cost.target)
        weights = tuple(second_order_weights(LEVELS, 2).tolist())
        return GridPotential(problem, self.request, grids, snapshots, loss, weights).finished(checks)


def monotone_stencil(problem: LimitProblem) -> Callable[[Grid, Scalar, Scalar], Stencil]:
    # A softened kink takes in the diagonal neighbours when d ≥ 2, and is then not monotone.
    return one_diffusion(problem, softened_stencil if problem.dimension == 1 else centred_stencil)


def least_half_cells(domain: Domain, problem: LimitProblem) -> Scalar:
    """Centred differences are monotone up to a cell Péclet number of 1, and softened ones up to about half."""
    reach = domain.measure(problem, problem.noise.spread)
    peclet = (reach.speed * domain.half_width(problem, problem.noise.spread, reach)).max()
    return peclet * (4 if problem.dimension == 1 else 2)


def _with_ties_broken(losses: Inner, grid: Grid) -> Inner:
    """Far from a jump the potential's slope is below rounding, but its sign still sets the drift. A trace of the loss,
    spread far and wide, restores the sign and costs the shepherd next to nothing."""
    constant, grid = jax.lax.stop_gradient((losses, grid))
    # The cap keeps the far reaches of a growing loss from swamping its middle.
    trace = jnp.clip(constant - constant[(grid.cells,) * losses.ndim], -1, 1)
    for axis, spacing in enumerate(grid.spacing):
        trace = jnp.moveaxis(_spread_out(jnp.moveaxis(trace, axis, 0), jnp.exp(-spacing)), 0, axis)
    return losses + math.sqrt(epsilon()) * trace


def _spread_out(values: Inner, decay: Scalar) -> Inner:
    """Along the first axis, the mean with weights that fall by `decay` from each cell to the next."""

    def add(behind: Array, row: Array) -> tuple[Array, Array]:
        return decay * (behind + row), behind + row / 2

    pairs = jnp.stack([values, jnp.ones_like(values)], 1)
    sums = total(jax.lax.scan(add, 0 * pairs[0], pairs, reverse=reverse)[1] for reverse in (False, True))
    return sums[:, 0] / sums[:, 1]


def plan_density(
    problem: LimitProblem, kept: tuple[float, ...], points: int | None, backend: Backend, memory_limit: float
) -> MonotonePlan:
    d = problem.dimension
    if d > 3:
        raise ValueError(f"a Game has a density in d = 1, 2 or 3, not d={d}; try game.discretize(rounds)")
    if problem.noise.picks_variance:
        raise ValueError("density does not follow an adversary who picks the variance; call game.discretize(rounds)")
    domain = Domain(0.0, _DEVIATIONS[d], flat=False)
    cells = 4 * math.ceil((points - 1) / 8) if points else default_half_cells(domain, _PER_DEVIATION[d])
    least = None if points else Batch.of(problem).measure(Bound(least_half_cells, domain))
    if least is not None and least < np.inf:
        cells = max(cells, 4 * math.ceil(least.item() / 4 + 0.01))

    time_steps = math.ceil(d * (cells / domain.least_half_width) ** 2 / _STEP_SHARE)
    coarse_steps = math.ceil(math.sqrt(time_steps) / 8)
    segments = np.ceil(np.diff(kept) * time_steps / (4 * coarse_steps)).astype(int)
    thetas = 0.0, *np.cumsum(np.repeat(np.diff(kept) / segments, segments)[::-1]).tolist()
    # The segments are short enough to hold the coefficients still.
    sizes = GridSizes(d, LEVELS, cells, domain, time_steps, len(thetas), pieces=0)
    cost = sizes.cost(problem, memory_limit, euler_target(problem, backend), arrays=2 * len(thetas))
    cost.check("use fewer points or times")
    return MonotonePlan(Request(checked=points is None), cost, sizes, thetas, tuple(segments.tolist()), coarse_steps)
