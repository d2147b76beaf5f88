"""The game whose adversary picks the variance: ∂φ/∂θ = ½ maxₖ tr(Dₖ∇²φ) − δ‖−∇φ‖.

A scheme that is not monotone can converge to a wrong answer here. So each grid takes monotone steps, of first order,
and several grids are extrapolated.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.potential import Request
from jaxdrift._core.reach import ROUNDING_DEVIATIONS, Reach
from jaxdrift._native.backends import Backend
from jaxdrift._numerics.arrays import Scalar, epsilon, float_type
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.interpolation import to_zero
from jaxdrift._numerics.linear import inverse
from jaxdrift.games._continuous import Game
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.games._schedule import drift_to_go
from jaxdrift.solvers._grid.averaging import averages
from jaxdrift.solvers._grid.choice_stencil import choice_stencil, softening, widened
from jaxdrift.solvers._grid.directions import LONGEST, Directions, find_directions, in_axes_of
from jaxdrift.solvers._grid.error_estimate import RivalExtrapolations
from jaxdrift.solvers._grid.euler import Snapshots, euler_steps
from jaxdrift.solvers._grid.grid import Domain, Grid, stacked_grids
from jaxdrift.solvers._grid.obstacle import at_rest
from jaxdrift.solvers._grid.potential import GridField, LossSummary
from jaxdrift.solvers._grid.sizes import FullGridPlan, Stack, Tables, euler_target, summarise_loss
from jaxdrift.solvers._grid.stencil import Rule, Stencil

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
# The factors of the error estimate's three terms, fitted on the games of tests/random_games.py with the seeds below 10.
_LOWER, _HIGHER, _UNRESOLVED = 2.0, 3.0, 1.0


def plan_variances(
    game: Game, request: Request, points: int | None, backend: Backend, memory_limit: float, *, extrapolates: bool
) -> "VariancePlan":
    d = game.dimension
    domain, levels = (
        Domain(request.region, _DEVIATIONS[d], flat=False, holds_speed=True),
        _LEVELS[d] if extrapolates else (1,),
    )
    may_rest = extrapolates and game._may_rest and game._loss._is_staircase and not game._terms
    per_deviation = _PER_DEVIATION_AT_REST if may_rest else _PER_DEVIATION[d]
    if float_type() == np.float32:
        per_deviation = min(
            per_deviation, _MOST_IN_FLOAT32_IF_FLAT if game._loss._is_flat_far_away else _MOST_IN_FLOAT32
        )
    wanted = points // 2 if points else domain.least_half_width * per_deviation
    cells = levels[-1] * max(math.ceil(wanted / levels[-1]), math.ceil(4 / levels[0]))
    is_raised = extrapolates and request.estimate and game._loss._may_hide_breaks
    raised, choices = levels[1:2] if is_raised else (), jax.eval_shape(lambda game: game._diffusions, game).shape[0]
    target = euler_target(game, backend)
    tables = Tables.of(game)._replace(per_cell=3, vary_in_time=True) if may_rest else Tables.of(game)
    return VariancePlan(
        request, d, raised + levels, cells, target, memory_limit, domain, tables, is_raised, choices, may_rest
    )


class Survey(NamedTuple):
    directions: Directions
    reach: Reach


@dataclasses.dataclass(frozen=True)
class VariancePlan(FullGridPlan[Survey]):
    """If it `is_raised`, the first level begins from a loss that is raised by all that its averages may have missed.

    If the sheep `may_rest`, the least variance was 0 when the game was built, and its loss is a staircase on a line.
    """

    is_raised: bool
    choices: int
    may_rest: bool

    @property
    def time_steps(self) -> int:
        return self._steps(self.half_cells)

    @property
    def pieces(self) -> int:
        """The obstacle's edges move in a jump each period, and the error of that extrapolates poorly."""
        return super().pieces * (4 if self.may_rest else 1)

    @property
    def arrays_per_step(self) -> float:
        return super().arrays_per_step + 3 * self.choices / math.sqrt(self.time_steps)

    def _steps(self, cells: int) -> int:
        # Monotone needs dt·(Σc/h² + Σδ/h) ≤ 1, and Σc is at most d. The half-width exceeds the drift by the deviations,
        # so the sum is greatest on the narrowest grid, or else as δ/h tends to the number of cells.
        per_deviation = cells / self.domain.least_half_width
        return math.ceil(_MARGIN * self.dimension * max(per_deviation**2 + per_deviation, cells))

    def survey(self, game: Game) -> Survey:
        directions = find_directions(game)
        if "diffusion" in game._functions:
            directions = directions._replace(
                axes=game._deviations[None] if self.dimension == 1 else game._spread, found=jnp.ones((), bool)
            )
        return Survey(directions, dataclasses.replace(self.domain, flat=True).measure(game, directions.axes))

    def checks(self, game: Game, survey: Survey) -> Iterator[Check]:
        yield Check(
            survey.directions.found,
            lambda: (
                f"diffusion has singular or nearly singular matrices whose directions fit no common grid, with at most "
                f"{LONGEST} cells to a difference; round them to simple ratios, or add a multiple of the identity"
            ),
        )
        yield from survey.reach.checks()
        yield from self.pulse_checks(game, survey.reach, self.grids(game, survey))

    def grids(self, game: Game, survey: Survey) -> Grid:
        # Cells of unequal widths would turn whole directions into irrational ones.
        reach = dataclasses.replace(survey.reach, features=None)
        widest = self.domain.half_width(game, survey.directions.axes, reach).max()
        return stacked_grids(game._origin, survey.directions.axes, jnp.full(self.dimension, widest), self.sizes, reach)

    def run(self, game: Game, survey: Survey) -> GridField:
        grids = self.grids(game, survey)
        losses, flaws = averages(game, game._loss, grids, perturb=self.is_raised)
        loss = summarise_loss(game, losses, flaws, survey.reach)
        snapshots, loss = self._evolve(game, survey, grids, loss, loss.baseline.remove(losses))
        if len(self.levels) == 1:
            return self.field(game, grids, snapshots, loss)
        spacings = grids.spacing[self.is_raised :, 0]
        weights, gaps, radius = _extrapolation(jax.lax.stop_gradient(game), survey, spacings, self.may_rest)
        # Where a step adds the same again and again, it rounds the same way too.
        rounding = epsilon() * (self.time_steps**0.5 + self.time_steps / 10) * abs(weights).sum()
        truncation = survey.reach.truncation(loss.range)
        model = RivalExtrapolations(radius, truncation, rounding, self.levels, self.is_raised, gaps)
        return self.field(game, grids, snapshots, loss, tuple(weights), model)

    def _evolve(
        self, game: Game, survey: Survey, grids: Grid, loss: LossSummary, losses: Stack
    ) -> tuple[Snapshots, LossSummary]:
        finest = self.step_counts(self.time_steps / self.levels[-1] ** 2)
        # The drift's share of the stable rate falls only like h, so the coarsest grid sets the proportion.
        finest = np.maximum(finest, self.step_counts(self._steps(min(self.sizes)) / min(self.levels) ** 2))
        times = self.timetable(game, np.outer(np.square(self.levels), finest))
        # Beside an obstacle's kink the switch would be averaged over a third difference that does not exist.
        soften = self.dimension == 1 and len(self.levels) > 1 and not game._adversary_stops
        rates = survey.directions.rates(game._diffusions)
        if soften and game._loss._is_staircase:
            losses = jax.vmap(widened, (0, None))(losses, softening(rates))

        def stencil(grid: Grid, duration: Scalar, delta: Scalar) -> Rule:
            drift = Hamiltonian(0 * grid.spacing, delta, game._norm, -inverse(grid.axes).T)
            scaled = rates / (2 * grid.spacing[0] ** 2)
            if self.may_rest:
                # A choice with enough variance of its own is monotone without the viscosity that upwinding adds.
                scaled = jnp.maximum(scaled - drift.upwind().diffusivity[0], 0)
            return choice_stencil(drift, scaled, survey.directions.offsets(), duration, soften=soften)

        rules, loss = self.rules(game, survey.reach, grids, times, loss, losses, stencil, upwind=True)
        if self.may_rest:
            assert isinstance(rules, Stencil)
            rules = at_rest(
                game, grids, times, loss.baseline, jax.lax.stop_gradient(2 * loss.range[0] - loss.range[1]), rules
            )
        cones = jax.vmap(functools.partial(self._cones, game, survey))(grids, jnp.asarray(times.keep[:, -1], float))
        return euler_steps(rules, losses, self.sizes, times, self.kernels, None if game._motion_varies else cones), loss

    def _cones(self, game: Game, survey: Survey, grid: Grid, steps: Scalar) -> Float[Array, "d 4"]:
        """The cells that the answers depend on by more than rounding, as `LoopBounds` describes them."""
        reach = dataclasses.replace(survey.reach, deviations=ROUNDING_DEVIATIONS)
        # The error estimate and the interpolation read a little way beyond the region.
        margin = self.domain.region_along(game, survey.directions.axes) + 0.25 + 4 * grid.spacing
        half_width = jnp.minimum(reach.half_width(margin) / grid.spacing + 1, grid.used)
        # A step spreads a sheep by less than a cell. Later times are asked about all over the region, as the first is.
        spread = reach.deviations + reach.growth + reach.drift / grid.spacing / jnp.sqrt(steps)
        spread = spread if self.thetas == (1,) else jnp.full_like(spread, jnp.inf)
        return jnp.stack([jnp.zeros_like(spread), margin / grid.spacing, half_width, spread], 1)


def _extrapolation(
    game: Game, survey: Survey, spacings: Float[Array, " levels"], may_rest: bool
) -> tuple[Array, Array, Scalar]:
    """The levels' weights in the answer, and the `gaps` and `radius` of its error estimate."""
    axes = survey.directions.axes
    least = jnp.maximum(jnp.linalg.eigvalsh(in_axes_of(axes, game._diffusions)).min(), 0)
    added = drift_to_go(game._scheduled_delta, jnp.ones(())) * game._norm._either_way(inverse(axes)).max() * spacings
    added = survey.reach.speed.max() * spacings if game._motion_varies else added
    if may_rest:
        # The obstacle keeps the kinks that the viscosity would smear, so all is as smooth as with one variance.
        least, added = jnp.where(least == 0, jnp.inf, least), jnp.where(least == 0, 0, added)
    # Upwinding adds δh to the least variance, and the value is smooth in the least deviation. So the error goes with
    # this measure, which is of order h, but of order √h where that variance is 0.
    measures = jnp.where(added > 0, jnp.sqrt(least + added) - jnp.sqrt(least), 0) + spacings
    count = 4 if game.dimension == 1 and not (may_rest or game._adversary_stops) else 3
    answer = jnp.asarray(to_zero(measures, count))
    rivals = jnp.stack([to_zero(measures, order) for order in (count - 1, count + 1, 1)])
    # Where most of the least variance is the grid's own, the potential can have jumps that no grid resolves.
    smear = added[-1] + (4 * spacings[-1]) ** 2
    factors = jnp.stack([_LOWER, _HIGHER, _UNRESOLVED * smear / (least + smear)])
    return answer, factors[:, None] * (rivals - answer[None]), jnp.sqrt(smear) / spacings[-1]
