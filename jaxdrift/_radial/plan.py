"""A radial game on four grids along a ray, extrapolated."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._games.continuous import Game
from jaxdrift._games.noise import TYPING_ERROR
from jaxdrift._games.schedule import peak
from jaxdrift._pde.averaging import averages
from jaxdrift._pde.blend import to_zero
from jaxdrift._pde.error_estimate import LEVELS
from jaxdrift._pde.grid import Grid, in_steps
from jaxdrift._pde.plan import snapshot_thetas
from jaxdrift._radial.field import RadialField
from jaxdrift._radial.scheme import Line, graded_ends, radial_rates, step, with_switches
from jaxdrift._schemes.baseline import measure_baseline
from jaxdrift._schemes.interface import Plan, Request
from jaxdrift._schemes.loop import march
from jaxdrift._schemes.reach import Reach, loss_checks, measure_reach
from jaxdrift._schemes.rounding import Rounding
from jaxdrift._validation.arrays import Scalar, epsilon, float_type, namespace, peek
from jaxdrift._validation.checks import Check
from jaxdrift._validation.failures import stop_gradient_unless
from jaxdrift._validation.fields import unchecked
from jaxdrift._validation.status import Status
from jaxdrift.losses._base import Shape

# The boundary's effect is exp(−deviations²/2).
_DEVIATIONS = 6.5
# Cells beyond each end of a grid, for interpolation and for the estimate's neighbours.
_MARGIN = 8


def is_isotropic(diffusion: Float[Any, "d d"]) -> Bool[Array, ""]:
    xp, d = namespace(diffusion), len(diffusion)
    variance = xp.trace(diffusion) / d
    return abs(diffusion - variance * xp.eye(d)).max() <= max(TYPING_ERROR, 64 * epsilon()) * variance


def least_length(dimension: int, region: float) -> float:
    """The length of ray, in deviations, that sheep with no drift need from the origin. They end near √d."""
    return math.hypot(region * math.sqrt(dimension), math.sqrt(dimension)) + _DEVIATIONS + 1


class Survey(NamedTuple):
    """The grids run from `inner` to `inner + length`, in deviations."""

    reach: Reach
    inner: Scalar
    length: Scalar


@dataclasses.dataclass(frozen=True)
class RadialPlan(Plan):
    """`half_cells` is half the number of cells on the finest grid."""

    request: Request
    dimension: int
    half_cells: int
    switches: int
    perturbs: bool
    memory_limit: float

    @property
    def levels(self) -> np.ndarray:
        return LEVELS[[1] * self.perturbs + [0] * self.request.estimate + [1, 2, 3]]

    @functools.cached_property
    def thetas(self) -> tuple[float, ...]:
        return snapshot_thetas(self.request, 1)

    @property
    def counts(self) -> np.ndarray:
        """The steps to each snapshot on the coarsest grid. A sheep at the origin moves √d deviations in all, and the
        steps keep that to a cell or two each."""
        per_deviation = 2 * self.half_cells / least_length(self.dimension, self.request.region)
        whole = per_deviation * (6 + math.sqrt(self.dimension)) / max(1, math.sqrt(self.dimension) / 8) / LEVELS[-1]
        return np.ceil(np.diff(np.sqrt([0, *self.thetas])) * whole - 1e-9).astype(int)

    @property
    def cells(self) -> int:
        return len(self.levels) * (2 * (self.half_cells + _MARGIN) + 1)

    @property
    def time_steps(self) -> int:
        return int(LEVELS[-1] * self.counts.sum() + self.switches * len(self.thetas))

    @property
    def arrays(self) -> float:
        return 12 + 2 * len(self.thetas)

    def survey(self, game: Game) -> Survey:
        deviation, ray = _deviation(game), game._loss._along_ray
        assert ray is not None
        start, width = jnp.linalg.norm(game._origin) / deviation, self.request.region * math.sqrt(self.dimension)
        typical = jnp.hypot(start, math.sqrt(self.dimension - 1))[None] * deviation
        line = unchecked(Game, **vars(game) | {"loss": ray, "start": typical[0]})
        units = {"to_axes": 1 / deviation[None, None], "rays": deviation[None, None]}
        reach = measure_reach(line, **units, total_drift=peak(game.delta), deviations=_DEVIATIONS)
        wander, drift = _DEVIATIONS + reach.growth, reach.drift[0]
        inner = jnp.floor(jnp.maximum(start - width - drift - wander, 0))
        outer = jnp.hypot(start + width, math.sqrt(self.dimension)) + wander
        outer += 0 if Shape.RISES_WITH_DISTANCE in ray._shape else drift
        return Survey(reach, inner, in_steps(outer - inner, least_length(self.dimension, self.request.region)))

    def checks(self, game: Game, survey: Survey) -> Iterator[Check]:
        yield Check(
            is_isotropic(peek(game._diffusions[0])),
            lambda: (
                f"in d={self.dimension} the noise must be isotropic, a multiple of the identity as with "
                "steps.regular(d), so that the game has one coordinate; otherwise try game.discretize(rounds)"
            ),
        )
        yield from loss_checks(survey.reach)
        # Beyond a cell Péclet number of 1, centred differences oscillate; the coarsest grid of the answer has twice the
        # finest's. The explicit drift also needs δ²·dt ≤ 2 there, where the longest step is 2/steps.
        drift = survey.reach.drift[0]
        excess = jnp.maximum(drift * survey.length / self.half_cells, drift**2 / (2 * self.counts.sum().item()))
        yield Check(
            excess <= 1,
            lambda: (
                f"delta is too large for a grid of {2 * self.half_cells + 1} points; pass "
                f"solvers.Radial(points={8 * math.ceil(self.half_cells * float(excess) * 0.5) + 1}) or more"
            ),
            Status.GRID_TOO_COARSE,
        )

    def run(self, game: Game, survey: Survey) -> RadialField:
        deviation, centre = _deviation(game), self.half_cells + _MARGIN
        sizes = (self.levels * self.half_cells // LEVELS[-1]).astype(float_type())

        def grid(used: Scalar) -> Grid:
            middle, spacing = (survey.inner + survey.length / 2)[None], (survey.length / (2 * used))[None]
            return Grid(centre, used, middle * deviation, spacing, spacing[None] * deviation)

        grids = jax.vmap(grid)(sizes)
        losses, has_jump = averages(game, game._loss._along_ray, grids, perturb=self.perturbs)  # type: ignore[arg-type]
        start = jax.lax.stop_gradient(jnp.linalg.norm(game._origin) / deviation)
        radii = survey.inner + survey.length / 2 + grids.level(-1).line() * grids.spacing[-1, 0]
        central = abs(radii - jnp.hypot(start, math.sqrt(self.dimension - 1))) <= 3
        baseline, loss_range, central_range = measure_baseline(losses[-1], central)
        ends = np.array(
            [graded_ends(self.thetas, self.counts, level, LEVELS[-1]) for level in self.levels], float_type()
        )
        # The coarsest grid may overflow, which must not reach the derivatives of the answer.
        in_answer = jnp.asarray(np.arange(len(sizes))[::-1] < 3)

        def on_level(grid: Grid, losses: Line, ends: Array, in_answer: Array) -> Float[Array, "times cells"]:
            durations, deltas = with_switches(game.delta, ends, self.thetas)
            parts = stop_gradient_unless(in_answer, (losses, durations, deltas / deviation))
            return self._evolve(jax.lax.stop_gradient(grid), survey, *parts)

        measures = np.where(np.arange(len(sizes)) < self.perturbs, 9.0, self.levels**-2.0).astype(float_type())
        answer = to_zero(measures, 3)
        # The first gap is the error of a lower order. A kink of the norm leaves errors of order h³, which it bounds.
        # The factors are from the games of tests/random_games.py with the seeds below 10.
        gaps = [to_zero(measures, 2) - answer, 4 * (to_zero(measures, 4) - answer)]
        gaps += [3 * (jnp.eye(len(sizes))[0] - jnp.eye(len(sizes))[-3])] if self.perturbs else []
        return RadialField(
            game=game,
            request=self.request,
            points=2 * self.half_cells + 1,
            grids=grids,
            snapshots=jax.vmap(on_level)(grids, baseline.remove(losses), jnp.asarray(ends), in_answer),
            baseline=baseline,
            loss_range=loss_range,
            rounding=Rounding.of(epsilon() * start, central_range),
            converged=jnp.ones((), bool),
            has_jump=has_jump,
            shares=tuple(answer[-3:]),
            thetas=self.thetas,
            gaps=jnp.stack(gaps),
            radius=jnp.asarray(4.0),
            floor=survey.reach.truncation(loss_range),
            time_steps=self.time_steps,
        )

    def _evolve(self, grid: Grid, survey: Survey, losses: Line, durations: Array, deltas: Array) -> Array:
        cells, spacing = jnp.arange(-grid.cells, grid.cells + 1.0), grid.spacing[0]
        inward, outward = radial_rates(survey.inner + (grid.line() + grid.used) * spacing, spacing, self.dimension)
        is_inner = abs(cells) < grid.used
        inward, outward = jnp.where(is_inner, inward, 0), jnp.where(is_inner | (cells == -grid.used), outward, 0)

        def advance(potential: Line, done: Array) -> Line:
            return step(potential, inward, outward, jnp.where(is_inner, deltas[done] / spacing, 0), durations[done])

        snapshots = march(advance, losses, np.cumsum(LEVELS[-1] * self.counts + self.switches).tolist())
        # The potential is even in r, which lets interpolation reach the origin.
        return snapshots[:, (grid.cells - grid.used + abs(cells + grid.used)).astype(int)]


def _deviation(game: Game) -> Scalar:
    return jnp.sqrt(jnp.trace(game._diffusions[0]) / game.dimension)
