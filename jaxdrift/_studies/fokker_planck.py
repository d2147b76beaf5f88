"""The Fokker–Planck equation (14), as the transpose of centred steps of PDE (12) on two grids.

A monotone step's transpose keeps mass and sign. Means are extrapolated over the two grids.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdrift._games.continuous import Game
from jaxdrift._grids.averaging import average, undeclared_breaks
from jaxdrift._grids.baseline import Baseline
from jaxdrift._grids.grid import Domain, Grid, shifted, with_ghosts
from jaxdrift._grids.reach import Reach, finite_loss, loss_checks
from jaxdrift._grids.stencil import Inner, Stencil
from jaxdrift._numerics.arrays import Scalar, all_known, epsilon, gigabytes_of
from jaxdrift._numerics.checks import Check, Status, enforce, first_failure
from jaxdrift._numerics.failures import guard, instead, taint
from jaxdrift._numerics.linear import dot
from jaxdrift._studies.flows import Flow, non_negative
from jaxdrift.losses._base import Loss
from jaxdrift.solvers import HighOrder
from jaxdrift.solvers._base import check_memory
from jaxdrift.solvers._euler import euler_step
from jaxdrift.solvers._grid_plan import default_half_cells

# Euler steps of this share of the stable length leave room for the softened kink of the norm.
_STEP_SHARE = 2 / 3


class GridFlow(Flow):
    """The masses on a grid, and on one with half its spacing."""

    game: Game
    grids: tuple[Grid, Grid]
    masses: tuple[Float[Array, "times *coarse"], Float[Array, "times *fine"]]
    loss_is_finite: Bool[Array, ""]

    def expect(self, loss: Loss, slot: Int[Array, ""]) -> Scalar:
        breaks = undeclared_breaks(loss, self.grids[1])
        averages = [average(loss, grid, breaks) for grid in self.grids]
        coarse, fine = ((masses[slot] * values).sum() for masses, values in zip(self.masses, averages, strict=True))
        mean = (4 * fine - coarse) / 3
        mean = instead(jnp.clip(mean, averages[1].min(), averages[1].max()), mean)
        mean = jnp.where(slot == 0, loss(self.game._origin), mean)
        return mean if breaks is None else mean + taint(~breaks.has_jump, loss)

    def on_grid(self, slot: int, offset: Scalar) -> tuple[Float[Array, "*grid d"], Float[Array, "*grid"]]:
        grid = self.grids[1]
        return grid.nodes(), self.masses[1][slot] / grid.axes.diagonal().prod() + offset

    def checks(self) -> Iterator[Check]:
        yield finite_loss(self.loss_is_finite)


@dataclasses.dataclass(frozen=True)
class FlowPlan:
    """Time is cut into segments of equally many steps, and the potential is stored between them."""

    domain: Domain
    dimension: int
    half_cells: int
    times: tuple[float, ...]

    @property
    def coarse_rate(self) -> float:
        return self.dimension * (self.half_cells / 2 / self.domain.least_half_width) ** 2 / _STEP_SHARE

    @property
    def coarse_steps(self) -> int:
        """In each segment."""
        return math.ceil(math.sqrt(self.coarse_rate) / 4)

    @property
    def segments(self) -> np.ndarray:
        """From each kept time to the next."""
        return np.ceil(np.diff(self.times) * self.coarse_rate / self.coarse_steps).astype(int)

    @property
    def gigabytes(self) -> float:
        arrays = 2 * self.segments.sum() + 8 * self.coarse_steps + len(self.times)
        return gigabytes_of(arrays * (2 * self.half_cells + 3) ** self.dimension)

    def least_half_cells(self, game: Game, reach: Reach) -> Scalar:
        """Centred differences are monotone up to a cell Péclet number of 1, and softened ones up to about half."""
        return (reach.drift * self.domain.half_width(game, reach)).max() * (4 if self.dimension == 1 else 2)

    def checks(self, game: Game, reach: Reach) -> Iterator[Check]:
        yield from game._checks()
        yield from loss_checks(reach)
        least = self.least_half_cells(game, reach)
        yield Check(
            least <= self.half_cells,
            lambda: f"delta is too large for this grid; pass solvers.HighOrder(points={8 * math.ceil(least / 4) + 1})",
            Status.GRID_TOO_COARSE,
        )


def plan_flow(game: Game, solver: HighOrder, times: tuple[float, ...], throw: bool) -> FlowPlan:
    if game.dimension > 3:
        raise ValueError(f"a Game has a density in d = 1, 2 or 3, not d={game.dimension}; try game.discretize(rounds)")
    domain = Domain(0.0, {1: 6.5, 2: 4.5, 3: 4.0}[game.dimension], flat=False)
    default = default_half_cells(domain, {1: 80, 2: 14, 3: 6}[game.dimension])
    plan = FlowPlan(domain, game.dimension, 4 * math.ceil((solver.points - 1) / 8) if solver.points else default, times)
    if (values := all_known(game)) is not None:
        with jax.core.eval_context():
            reach = _measure(values, domain)
            if solver.points is None and np.isfinite(least := float(plan.least_half_cells(values, reach))):
                plan = dataclasses.replace(plan, half_cells=max(default, 4 * math.ceil(least / 4 + 0.01)))
            enforce(plan.checks(values, reach) if throw else [])
    check_memory(plan.gigabytes, solver.memory_limit, "use fewer points or times")
    return plan


_measure = jax.jit(lambda game, domain: domain.measure(game), static_argnums=1)


@jax.jit(static_argnums=1)
def fokker_planck(game: Game, plan: FlowPlan) -> tuple[GridFlow, Int[Array, ""]]:
    still = jax.lax.stop_gradient(game)
    reach = plan.domain.measure(still)
    status = first_failure(plan.checks(still, reach))
    game = guard(status == Status.OK, game)
    coarse, fine = (Grid(game, plan.domain.half_width(game, reach), plan.half_cells // ratio) for ratio in (2, 1))
    breaks = undeclared_breaks(game.loss, fine)
    losses = [average(game.loss, grid, breaks) for grid in (coarse, fine)]
    masses = (
        _masses(game, plan, coarse, losses[0], plan.coarse_steps),
        _masses(game, plan, fine, losses[1], 4 * plan.coarse_steps),
    )
    return GridFlow(game, (coarse, fine), masses, jnp.isfinite(losses[1]).all()), status


def _masses(game: Game, plan: FlowPlan, grid: Grid, losses: Inner, steps: int) -> Float[Array, "times *grid"]:
    # A softened kink takes in the diagonal neighbours when d ≥ 2, and is then not monotone.
    euler = euler_step(Stencil(game, grid, soften=losses.ndim == 1), with_ghosts(losses))

    def through_segment(potential: Inner, length: Scalar) -> Inner:
        def step(now: Inner, _: None) -> tuple[Inner, None]:
            return euler(now, length / steps), None

        loop_body = step if losses.ndim == 1 else jax.checkpoint(step, prevent_cse=False)
        padded, _ = jax.lax.scan(loop_body, with_ghosts(potential), length=steps)
        return shifted(padded, np.ones(losses.ndim, int), 2)

    def carry_forward(mass: Inner, segment: tuple[Inner, Scalar]) -> tuple[Inner, Inner]:
        later, length = segment
        mass = non_negative(jax.vjp(lambda potential: through_segment(potential, length), later)[1](mass)[0])
        return mass, mass

    def take_back(later: Inner, length: Scalar) -> tuple[Inner, Inner]:
        return through_segment(later, length), later

    lengths: Any = jnp.asarray(np.repeat(np.diff(plan.times) / plan.segments, plan.segments))
    final = _with_ties_broken(Baseline(losses, losses).remove(losses), grid)
    _, laters = jax.lax.scan(take_back, final, lengths, reverse=True)
    start = jnp.zeros_like(losses).at[(grid.cells,) * losses.ndim].set(1)
    _, masses = jax.lax.scan(carry_forward, start, (laters, lengths))
    return jnp.concatenate([start[None], masses[np.cumsum(plan.segments) - 1]])


def _with_ties_broken(losses: Inner, grid: Grid) -> Inner:
    """Far from a jump the potential's slope is below rounding, but its sign still sets the drift. A trace of the loss,
    spread far and wide, restores the sign and costs the shepherd next to nothing."""
    still, grid = jax.lax.stop_gradient((losses, grid))
    changes = still - still[(grid.cells,) * losses.ndim]
    # The cap keeps the far reaches of a growing loss from swamping its middle.
    trace = jnp.clip(changes, -1, 1)
    cells = np.arange(len(losses))
    for axis, spacing in enumerate(grid.spacing):
        kernel = jnp.exp(-abs(cells[:, None] - cells) * spacing)
        trace = jnp.moveaxis(dot(jnp.moveaxis(trace, axis, -1), kernel / kernel.sum(0)), -1, axis)
    return losses + math.sqrt(epsilon()) * trace
