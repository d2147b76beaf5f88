"""The Fokker–Planck equation (14), as the transpose of centred steps of PDE (12) on two grids.

A monotone step's transpose keeps mass and sign. Means are extrapolated over the two grids.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.plan import DensityPlan
from jaxdrift._core.potential import Flow, Request
from jaxdrift._core.reach import Reach
from jaxdrift._core.timetable import timetable
from jaxdrift._native.backends import Backend
from jaxdrift._numerics.arrays import Scalar, all_known, eagerly, epsilon
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.failures import nan_gradient_unless, non_negative, straight_through
from jaxdrift._numerics.interpolation import second_order_weights
from jaxdrift._numerics.linear import dot, total
from jaxdrift.games._continuous import Game
from jaxdrift.losses._base import StructuredLoss
from jaxdrift.solvers._grid.averaging import averages
from jaxdrift.solvers._grid.euler import Snapshots, euler_steps, one_diffusion
from jaxdrift.solvers._grid.grid import Domain, Grid
from jaxdrift.solvers._grid.potential import GridField
from jaxdrift.solvers._grid.sizes import (
    GridPlan,
    Stack,
    Tables,
    default_half_cells,
    euler_target,
    payoffs_on,
    summarise_loss,
)
from jaxdrift.solvers._grid.stencil import Inner, Stencil, centred_stencil, softened_stencil
from jaxdrift.solvers._grid.terms import Payoffs, with_terms
from jaxdrift.solvers._sampled.control import Times

# Euler steps of this share of the stable length leave room for the softened kink of the norm.
_STEP_SHARE = 2 / 3
# With times="all", this many equal intervals are kept.
_INTERVALS = 50
_LEVELS = (1, 2)
# By dimension: how far the domain reaches, and the finer grid's cells to a deviation.
_DEVIATIONS = {1: 6.5, 2: 4.5, 3: 4.0}
_PER_DEVIATION = {1: 80, 2: 14, 3: 6}

# The masses of the sheep that play, and what the rest have paid.
_State = tuple[Stack, Payoffs]


class GridFlow(Flow):
    """The masses of the sheep that still play, on a grid and on one with half its spacing. `paid` is the gradient in
    what those that have stopped would pay, which is their mass; and in the factor of the cost, which is the cost."""

    game: Game
    grids: Grid
    masses: Float[Array, "times 2 *grid"]
    paid: Payoffs | None
    on_edge: Float[Array, "2 d *grid d"] | None

    def expect(self, loss: StructuredLoss, slot: Int[Array, ""]) -> Scalar:
        losses, flaws = averages(self.game, loss, self.grids)
        masses = self.masses[slot] if self.paid is None else self.masses[slot] + self.paid.means[slot]
        mean = _extrapolated(masses * losses)
        if self.paid is None or self.paid.stops is None or self.on_edge is None:
            mean = straight_through(jnp.clip(mean, losses[1].min(), losses[1].max()), mean)
        else:
            # The adversary stops on the high side of a jump, where a local mean would be too low.
            nodes, edges = jax.vmap(lambda grid: grid.nodes())(self.grids), self.on_edge
            for points, stopped in ((nodes, self.paid.stops.losses[slot]), (edges, self.paid.stops.at_edge[slot])):
                positions = self.grids.level(0).positions(jnp.reshape(points, (-1, self.game.dimension)))
                mean += _extrapolated(stopped * loss._sample(positions).reshape(stopped.shape))
        mean = jnp.where(slot == 0, loss._sample(self.game._origin), mean)
        return mean + nan_gradient_unless(~flaws.has_jump, loss) if loss._may_hide_breaks else mean

    def on_grid(self, slot: int, offset: Scalar) -> tuple[Float[Array, "*grid d"], Float[Array, "*grid"]]:
        grid = self.grids.level(-1)
        return grid.positions(grid.nodes()), self.masses[slot, -1] / (
            grid.axes.diagonal().prod() * grid.widths()[0]
        ) + offset

    def cost(self, slot: int) -> Scalar:
        return jnp.zeros(()) if self.paid is None else _extrapolated(self.paid.cost_factor[slot])

    def stopped(self, slot: int) -> Scalar:
        return jnp.zeros(()) if self.game.stopping is None else 1 - _extrapolated(self.masses[slot])


def _extrapolated(terms: Float[Array, "2 *cells"]) -> Scalar:
    return dot(second_order_weights(_LEVELS, 2), terms.reshape(2, -1).sum(1))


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
        return (reach.speed * self.domain.half_width(game, game._spread, reach)).max() * (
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

    @property
    def pieces(self) -> int:
        """The segments are short enough."""
        return 0

    def plain(self, game: Game) -> Callable[[Grid, Scalar, Scalar], Stencil]:
        # A softened kink takes in the diagonal neighbours when d ≥ 2, and is then not monotone.
        return one_diffusion(game, softened_stencil if self.dimension == 1 else centred_stencil)

    def run(self, game: Game, survey: Reach) -> GridField:
        grids = self.grids(game, survey)
        losses, flaws = averages(game, game._loss, grids)
        loss = summarise_loss(game, losses, flaws, survey)
        final = jax.vmap(_with_ties_broken)(loss.baseline.remove(losses), grids)
        times = self.timetable(game, self.steps_per_segment * (np.array(self.thetas) > 0))
        weights = tuple(second_order_weights(_LEVELS, 2).tolist())
        rules, loss = self.rules(game, survey, grids, times, loss, loss.baseline.remove(losses), self.plain(game))
        return self.field(game, grids, euler_steps(rules, final, self.sizes, times, self.kernels), loss, weights)


def plan_density(game: Game, times: Times, points: int | None, backend: Backend, memory_limit: float) -> DensityPlan:
    if game.dimension > 3:
        raise ValueError(f"a Game has a density in d = 1, 2 or 3, not d={game.dimension}; try game.discretize(rounds)")
    if game._picks_variance:
        raise ValueError("density does not follow an adversary who picks the variance; call game.discretize(rounds)")
    kept = tuple((np.arange(_INTERVALS + 1) / _INTERVALS).tolist() if times == "all" else sorted({*times, 1.0}))
    domain = Domain(0.0, _DEVIATIONS[game.dimension], flat=False)
    cells = 4 * math.ceil((points - 1) / 8) if points else default_half_cells(domain, _PER_DEVIATION[game.dimension])
    plan = MonotonePlan(
        Request(kept),
        game.dimension,
        _LEVELS,
        cells,
        euler_target(game, backend),
        memory_limit,
        domain,
        Tables.of(game),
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


def _flow(plan: MonotonePlan, field: GridField, times_kept: tuple[float, ...]) -> GridFlow:
    game, grids, counts, baseline = field.game, field.grids, plan.steps_per_segment, field.loss.baseline
    survey, payoffs = (
        plan.survey(jax.lax.stop_gradient(game)),
        payoffs_on(game, grids, baseline.remove(averages(game, game._loss, grids)[0])),
    )

    def carry_forward(state: _State, segment: tuple[Stack, Scalar, Scalar]) -> tuple[_State, _State]:
        later, length, begin = segment
        times = timetable(game._scheduled_delta, length / (1.0 * counts), counts, begin)

        def steps(later: Stack, payoffs: Payoffs) -> Snapshots:
            rules, _ = with_terms(game, survey, grids, times, begin, plan.plain(game), baseline, payoffs, upwind=False)
            # One segment's checkpoints fit in memory even where those of the whole solve would not.
            return euler_steps(rules, later, plan.sizes, times, plan.target)

        masses, paid = jax.vjp(steps, later, payoffs)[1](state[0][:, None])
        state = non_negative(masses), jax.tree.map(jnp.add, state[1], paid)
        return state, state

    laters = jnp.moveaxis(field.snapshots, 1, 0)[-2::-1]
    start: _State = (
        jnp.zeros_like(laters[0]).at[(slice(None),) + (grids.cells,) * plan.dimension].set(1),
        jax.tree.map(jnp.zeros_like, payoffs),
    )
    _, states = jax.lax.scan(
        carry_forward, start, (laters, jnp.asarray(plan.lengths), jnp.asarray(plan.thetas[-2::-1]))
    )
    masses, paid = jax.tree.map(
        lambda first, rest: jnp.concatenate([first[None], rest[np.cumsum(plan.segments) - 1]]), start, states
    )
    if paid.stops is not None:
        # These are gradients in the losses before the baseline is taken off.
        paid = paid._replace(stops=jax.tree.map(lambda slope: slope * baseline.scale, paid.stops))
    on_edge = None if payoffs.stops is None else payoffs.stops.on_edge
    return GridFlow(game, grids, masses, paid if game._terms else None, on_edge)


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
