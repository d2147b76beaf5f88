"""The plan that the schemes on full grids share: the sizes of the grids and of the steps, and the steps' rules."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from jaxdrift._core.loop import Timetable, period_bounds, subdivided, timetable
from jaxdrift._core.plan import Cost, Plan, sampled_kinks
from jaxdrift._core.problem import LimitProblem, Request
from jaxdrift._core.reach import ROUNDING_DEVIATIONS, Reach
from jaxdrift._core.rounding import Baseline
from jaxdrift._native.backends import Backend, choose_target
from jaxdrift._native.target import Target
from jaxdrift._numerics.arrays import Matrix, Scalar, epsilon, namespace, real
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.interpolation import ANSWER_LEVELS
from jaxdrift.solvers._grid.cases import case_of
from jaxdrift.solvers._grid.coefficients import LEAST_JUMPS, breaks_in_time, quadrature_checks, with_checked_derivatives
from jaxdrift.solvers._grid.euler import Rule
from jaxdrift.solvers._grid.grid import Domain, Grid, Stack, level_sizes, stacked_grids
from jaxdrift.solvers._grid.terms import payoffs_on, with_terms


@dataclasses.dataclass(frozen=True)
class GridSizes:
    """A stack of grids that fill the `domain`, and their steps in time.

    Attributes:
        levels: The proportions of the grids' cells. The finest is last.
        half_cells: The cells of the finest, from its centre to its edge. It takes `time_steps` in a unit of time.
        pieces: Coefficients that change with time are held at their values midway through a period. A level of 1 has
            this many periods, and the others more in proportion, so that the error extrapolates as the cells' does.
    """

    dimension: int
    levels: tuple[int, ...]
    half_cells: int
    domain: Domain
    time_steps: int
    snapshots: int
    pieces: int

    @classmethod
    def of(
        cls,
        problem: LimitProblem,
        levels: tuple[int, ...],
        half_cells: int,
        domain: Domain,
        time_steps: int,
    ) -> "GridSizes":
        pieces = periods_for(half_cells, levels) if problem.varies_in("t") else 0
        snapshots = len(problem.kept.thetas(problem.dimension))
        return cls(problem.dimension, levels, half_cells, domain, time_steps, snapshots, pieces)

    @property
    def points(self) -> int:
        return 2 * self.half_cells + 1

    @property
    def most_jumps(self) -> int:
        """How many jumps and kinks in time get a period that ends at them."""
        return max(LEAST_JUMPS, self.pieces)

    @property
    def of_levels(self) -> tuple[int, ...]:
        """The `half_cells` of each level."""
        return level_sizes(self.levels, self.half_cells)

    def cost(
        self,
        problem: LimitProblem,
        memory_limit: float,
        target: Target | None,
        *,
        tables: int = 0,
        arrays: float = 0,
        per_step: float = 0,
    ) -> Cost:
        """With this many further `tables` of coefficients, `arrays` in all, and arrays that reverse mode keeps
        `per_step`."""
        d, levels = self.dimension, len(self.levels)
        tables += problem.running_cost is not None or problem.rate is not None
        tables += (2 * d + 1) * (problem.motion_varies + problem.adversary_stops)
        tables += math.prod(problem.noise.given.shape) if "diffusion" in problem.functions else 0
        periods = self.snapshots + 2 * problem.delta.switches
        periods += self.levels[-1] * self._step_counts(problem, self.pieces)[1] + self.most_jumps if self.pieces else 0
        # The loop in JAX fills each level at its own size, and then copies it into the stack.
        filled = 0 if target else sum((size / self.half_cells) ** d for size in self.of_levels)
        arrays += 5 + d + levels + self.snapshots * (levels + filled) + 2 * tables * periods * levels
        cost = Cost.of_loop(
            (self.points + 2) ** d, self.time_steps, arrays, per_step + (levels + 1) / 2, memory_limit, target
        )
        # Extrapolation about doubles the rounding of one grid.
        return cost._replace(rounding=2 * epsilon() * math.sqrt(self.time_steps))

    def _step_counts(self, problem: LimitProblem, per_unit_time: float) -> tuple[Int[Any, " times"], int]:
        """The steps from each snapshot to the next, at no fewer than this rate, and their total."""
        thetas = problem.kept.thetas(self.dimension)
        xp = namespace(thetas)
        gaps = xp.diff(thetas, prepend=0.0)
        counts = xp.ceil(gaps * per_unit_time - 1e-9).astype(int)
        if problem.kept.between is None:
            return counts, int(counts.sum())
        # The total must not depend on the times, so the last gap takes all that the others might have needed.
        counts, total = xp.maximum(counts[:-1], 1), math.ceil(per_unit_time) + len(thetas)
        return xp.append(counts, total - counts.sum()), total

    def timetable(self, problem: LimitProblem, per_unit_time: float, elapsed: ArrayLike = 0.0) -> Timetable:
        """With steps at this rate on a level of 1, and more in proportion to 1/h² on the others. Each level begins
        with `elapsed` behind it."""
        counts, total = self._step_counts(problem, per_unit_time)
        factors, ends = np.square(self.levels), jnp.maximum(problem.kept.thetas(self.dimension)[None], elapsed)
        durations = jnp.diff(ends, prepend=jnp.broadcast_to(elapsed, (len(ends), 1)))
        counts = factors[:, None] * counts[None]
        durations /= real(counts.clip(min=1))
        times = timetable(problem.scheduled_delta, durations, counts, elapsed, factors * total)
        if not self.pieces:
            return times
        shares, periods = self._step_counts(problem, self.pieces)
        places = np.arange(self.levels[-1] * periods) / np.array(self.levels)[:, None]
        period_ends, keep = (real(jnp.pad(each, ((0, 0), (1, 0)))) for each in (shares.cumsum()[None], times.keep))
        cuts = jax.vmap(jnp.interp, (0, None, 0))(places, period_ends[0], keep).round()
        return subdivided(times, elapsed, cuts, breaks_in_time(problem, self.most_jumps)[0])

    def grids(self, problem: LimitProblem, reach: Reach) -> Grid:
        """For one diffusion, along axes in which it is the identity."""
        half_width = self.domain.half_width(problem, problem.noise.spread, reach)
        return stacked_grids(problem.origin, problem.noise.spread, half_width, self.of_levels, reach)

    def measure(self, problem: LimitProblem) -> tuple[Reach, list[Check]]:
        """For one diffusion."""
        reach = self.domain.measure(problem, problem.noise.spread)
        return reach, [*reach.checks(), *pulse_checks(problem, reach, functools.partial(self.grids, problem, reach))]


def periods_for(half_cells: int, levels: tuple[int, ...]) -> int:
    return max(4, math.ceil(half_cells / (8 * levels[-1])))


def pulse_checks(problem: LimitProblem, reach: Reach, lay_grids: Callable[[], Grid]) -> Iterator[Check]:
    """The domain has room for the peak of δ all the time, which is what bounds a stable time step."""
    if problem.delta.switches:
        grids = lay_grids()
        delta, spacing = problem.scheduled_delta, grids.spacing[-1].max()
        idle = 1 - delta.to_go(1.0) / delta.peak()
        yield Check(
            ~((reach.speed.max() * idle > 0.75 * spacing * grids.cells) & (spacing > 0.1)),
            "delta peaks at {1:.7g} so briefly that the grid's cells are {2:.2g} deviations wide; spread the same "
            "drift over a longer time",
            Status.GRID_TOO_COARSE,
            (20 * spacing * grids.cells, delta.peak(), spacing),
        )


def euler_target(problem: LimitProblem, backend: Backend) -> Target | None:
    obstacle = None
    if problem.dimension > 2:
        obstacle = f"it has d={problem.dimension}, and not d = 1 or 2"
    elif problem.dimension == 2 and problem.norm.kernel is None:
        obstacle = f"its norm is {problem.norm!r}, and not 1, 2 or inf"
    return choose_target(backend, obstacle, case_of, on_gpu=not (problem.noise.picks_variance or problem.terms))


def default_half_cells(domain: Domain, per_deviation: float) -> int:
    return 4 * math.ceil(domain.least_half_width * per_deviation / 4)


def cones_of(
    sizes: GridSizes, problem: LimitProblem, reach: Reach, axes: Matrix, grids: Grid, times: Timetable
) -> Float[Array, "levels d 4"]:
    """The cells that the answers depend on by more than rounding, as `LoopBounds` describes them. The `reach` was
    measured along the `axes`."""
    reach = dataclasses.replace(reach, deviations=ROUNDING_DEVIATIONS)
    # The error estimate and the interpolation read a little way beyond the region.
    margins = sizes.domain.region_along(problem, axes)[None] + 0.25 + 4 * grids.spacing
    half_widths = jnp.minimum(jax.vmap(reach.half_width)(margins) / grids.spacing + 1, grids.used[:, None])
    # A step spreads a sheep by less than a cell. Later times are asked about all over the region, as the first is.
    spreads = reach.deviations + reach.growth + reach.drift[None] / grids.spacing / np.sqrt(times.steps)[:, None]
    spreads = spreads if sizes.snapshots == 1 else jnp.full_like(spreads, jnp.inf)
    return jnp.stack([jnp.zeros_like(spreads), margins / grids.spacing, half_widths, spreads], -1)


@dataclasses.dataclass(frozen=True)
class GridPlan(Plan):
    """A plan on full grids."""

    request: Request
    cost: Cost
    sizes: GridSizes

    def measure(self, problem: LimitProblem) -> tuple[Any, list[Check]]:
        return self.sizes.measure(problem)

    def first_order_in(self, problem: LimitProblem) -> PyTree:
        # An upwind step misses the kink of the norm as it moves between nodes.
        is_upwind = len(self.sizes.levels) == 1 or problem.noise.picks_variance
        return problem if is_upwind else sampled_kinks(problem)

    @property
    def settings(self) -> dict[str, Any]:
        return {"points": self.sizes.points}

    def rules(
        self,
        problem: LimitProblem,
        reach: Reach,
        grids: Grid,
        times: Timetable,
        plain: Callable[[Grid, Scalar, Scalar], Rule],
        baseline: Baseline,
        means: Stack,
        begin: ArrayLike = 0.0,
        **options: Any,
    ) -> tuple[Rule, list[Check]]:
        """The scheme's `plain` step with the game's further terms, and the checks that the grids resolve those.
        `means` are the averages of the loss, and the `options` are those of `with_terms`."""
        bounds = period_bounds(times, begin)[-len(ANSWER_LEVELS) :]
        problem = with_checked_derivatives(problem, self.request, bounds)
        payoffs = payoffs_on(problem, grids, means)
        rules, terms = with_terms(problem, reach, grids, times, begin, plain, baseline, payoffs, **options)
        line = grids.level(-1) if problem.dimension == 1 else None
        return rules, [
            *terms.checks(self.sizes.points),
            *quadrature_checks(problem, self.request, bounds[np.array([0, -1])], line),
        ]
