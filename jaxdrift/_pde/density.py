"""The Fokker–Planck equation (14), as the transpose of centred steps of PDE (12) on two grids.

A monotone step's transpose keeps mass and sign. Means are extrapolated over the two grids.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._calculus.extrapolation import second_order_weights
from jaxdrift._calculus.linear import dot, total
from jaxdrift._games.continuous import Game
from jaxdrift._native.library import Backend, Target
from jaxdrift._pde.averaging import averages
from jaxdrift._pde.euler import Snapshots, euler_steps, stencils_for
from jaxdrift._pde.field import GridField
from jaxdrift._pde.grid import Domain, Grid
from jaxdrift._pde.plan import GridPlan, Stack, default_half_cells, euler_target, summarise_loss
from jaxdrift._pde.stencil import Inner, centred_stencil, softened_stencil
from jaxdrift._schemes.field import Flow
from jaxdrift._schemes.plan import DensityPlan, Request, Times
from jaxdrift._schemes.reach import Reach
from jaxdrift._schemes.timetable import Timetable, timetable
from jaxdrift._validation.arrays import Scalar, all_known, eagerly, epsilon
from jaxdrift._validation.checks import Check
from jaxdrift._validation.failures import nan_gradient_unless, non_negative, straight_through
from jaxdrift._validation.status import Status
from jaxdrift.losses._base import StructuredLoss

# Euler steps of this share of the stable length leave room for the softened kink of the norm.
_STEP_SHARE = 2 / 3
# With times="all", this many equal intervals are kept.
_INTERVALS = 50
_LEVELS = (1, 2)
# By dimension: how far the domain reaches, and the finer grid's cells to a deviation.
_DEVIATIONS = {1: 6.5, 2: 4.5, 3: 4.0}
_PER_DEVIATION = {1: 80, 2: 14, 3: 6}


class GridFlow(Flow):
    """The masses on a grid, and on one with half its spacing."""

    game: Game
    grids: Grid
    masses: Float[Array, "times 2 *grid"]

    def expect(self, loss: StructuredLoss, slot: Int[Array, ""]) -> Scalar:
        losses, flaws = averages(self.game, loss, self.grids)
        mean = dot(second_order_weights(_LEVELS, 2), (self.masses[slot] * losses).reshape(2, -1).sum(1))
        mean = straight_through(jnp.clip(mean, losses[1].min(), losses[1].max()), mean)
        mean = jnp.where(slot == 0, loss._sample(self.game._origin), mean)
        return mean + nan_gradient_unless(~flaws.has_jump, loss) if loss._may_hide_breaks else mean

    def on_grid(self, slot: int, offset: Scalar) -> tuple[Float[Array, "*grid d"], Float[Array, "*grid"]]:
        grid = self.grids.level(-1)
        return grid.nodes(), self.masses[slot, -1] / grid.axes.diagonal().prod() + offset


@dataclasses.dataclass(frozen=True)
class MonotonePlan(GridPlan):
    """Centred steps that are short enough, on grids that are fine enough, to be monotone.

    The time between the request's times is cut into segments of equally many steps, with a snapshot at each end.
    """

    @property
    def time_steps(self) -> int:
        return math.ceil(self.dimension * (self.half_cells / self.domain.least_half_width) ** 2 / _STEP_SHARE)

    @property
    def arrays(self) -> float:
        return super().arrays + 2 * len(self.thetas)

    @property
    def steps_per_segment(self) -> Int[np.ndarray, "2 1"]:
        return np.array([[1], [4]]) * math.ceil(math.sqrt(self.time_steps) / 8)

    @property
    def segments(self) -> Int[np.ndarray, " intervals"]:
        return np.ceil(np.diff(self.request.times) * self.time_steps / self.steps_per_segment[1]).astype(int)

    @property
    def lengths(self) -> Float[np.ndarray, " segments"]:
        return np.repeat(np.diff(self.request.times) / self.segments, self.segments)

    @functools.cached_property
    def thetas(self) -> tuple[float, ...]:
        return 0.0, *np.cumsum(self.lengths[::-1]).tolist()

    def least_half_cells(self, game: Game, reach: Reach) -> Scalar:
        """Centred differences are monotone up to a cell Péclet number of 1, and softened ones up to about half."""
        return (reach.drift * self.domain.half_width(game, game._spread, reach)).max() * (
            4 if self.dimension == 1 else 2
        )

    def checks(self, game: Game, survey: Reach) -> Iterator[Check]:
        yield from super().checks(game, survey)
        least = self.least_half_cells(game, survey)
        yield Check(
            least <= self.half_cells,
            lambda: f"delta is too large for this grid; pass solvers.HighOrder(points={8 * math.ceil(least / 4) + 1})",
            Status.GRID_TOO_COARSE,
        )

    def steps(self, game: Game, grids: Grid, potentials: Stack, times: Timetable, target: Target | None) -> Snapshots:
        # A softened kink takes in the diagonal neighbours when d ≥ 2, and is then not monotone.
        make = softened_stencil if self.dimension == 1 else centred_stencil
        return euler_steps(stencils_for(game, grids, times, make), potentials, self.sizes, times, target)

    def run(self, game: Game, survey: Reach) -> GridField:
        grids = self.grids(game, survey)
        losses, flaws = averages(game, game._loss, grids)
        loss = summarise_loss(game, losses, flaws, survey)
        final = jax.vmap(_with_ties_broken)(loss.baseline.remove(losses), grids)
        times = self.timetable(game, self.steps_per_segment * (np.array(self.thetas) > 0))
        weights = tuple(second_order_weights(_LEVELS, 2).tolist())
        return self.field(game, grids, self.steps(game, grids, final, times, self.kernels), loss, weights)


def plan_density(game: Game, times: Times, points: int | None, backend: Backend, memory_limit: float) -> DensityPlan:
    if game.dimension > 3:
        raise ValueError(f"a Game has a density in d = 1, 2 or 3, not d={game.dimension}; try game.discretize(rounds)")
    if game._picks_variance:
        raise ValueError("density does not follow an adversary who picks the variance; call game.discretize(rounds)")
    kept = tuple((np.arange(_INTERVALS + 1) / _INTERVALS).tolist() if times == "all" else sorted({*times, 1.0}))
    domain = Domain(0.0, _DEVIATIONS[game.dimension], flat=False)
    cells = 4 * math.ceil((points - 1) / 8) if points else default_half_cells(domain, _PER_DEVIATION[game.dimension])
    plan = MonotonePlan(
        Request(kept), game.dimension, _LEVELS, cells, euler_target(game, backend), memory_limit, domain
    )
    if points is None and (values := all_known(game)) is not None:
        least = float(eagerly(functools.partial(_least_half_cells, plan), values))
        plan = dataclasses.replace(
            plan, half_cells=max(cells, 4 * math.ceil(least / 4 + 0.01) if least < np.inf else 0)
        )
    plan.check_size(game, "use fewer points or times")
    return DensityPlan(plan, kept, _flow)


@jax.jit(static_argnums=0)
def _least_half_cells(plan: MonotonePlan, game: Game) -> Scalar:
    return plan.least_half_cells(game, plan.survey(game))


def _flow(plan: MonotonePlan, field: GridField, _: tuple[float, ...]) -> GridFlow:
    counts = plan.steps_per_segment

    def carry_forward(masses: Stack, segment: tuple[Stack, Scalar, Scalar]) -> tuple[Stack, Stack]:
        later, length, begin = segment
        times = timetable(field.game.delta, length / (1.0 * counts), counts, begin)
        # One segment's checkpoints fit in memory even where those of the whole solve would not.
        _, transpose = jax.vjp(lambda later: plan.steps(field.game, field.grids, later, times, plan.target), later)
        masses = non_negative(transpose(masses[:, None])[0])
        return masses, masses

    laters = jnp.moveaxis(field.snapshots, 1, 0)[-2::-1]
    start = jnp.zeros_like(laters[0]).at[(slice(None),) + (field.grids.cells,) * plan.dimension].set(1)
    masses = jax.lax.scan(carry_forward, start, (laters, jnp.asarray(plan.lengths), jnp.asarray(plan.thetas[-2::-1])))[
        1
    ]
    kept = jnp.concatenate([start[None], masses[np.cumsum(plan.segments) - 1]])
    return GridFlow(field.game, field.grids, kept)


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
