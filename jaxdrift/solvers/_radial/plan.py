"""A radial game on four grids along a ray, extrapolated."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._core.loop import march
from jaxdrift._core.reach import Reach, furthest_excursion, measure_reach
from jaxdrift._core.rounding import Baseline, Rounding, measure_baseline
from jaxdrift._core.timetable import snapshot_thetas, with_switches
from jaxdrift._numerics.arrays import EitherArray, Scalar, epsilon, float_type, namespace, peek
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.failures import stop_gradient_unless
from jaxdrift._numerics.interpolation import ANSWER_LEVELS, second_order_weights
from jaxdrift._numerics.modules import unchecked
from jaxdrift.games._coefficients import Coefficient
from jaxdrift.games._continuous import Game
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.games._noise import TYPING_ERROR
from jaxdrift.games._schedule import peak
from jaxdrift.losses._base import Shape, StructuredLoss
from jaxdrift.solvers._grid.averaging import averages
from jaxdrift.solvers._grid.error_estimate import RivalExtrapolations
from jaxdrift.solvers._grid.grid import Grid, in_steps
from jaxdrift.solvers._grid.obstacle import stops_on
from jaxdrift.solvers._grid.potential import LossSummary
from jaxdrift.solvers._grid.sizes import StackPlan, answer_weights
from jaxdrift.solvers._radial.potential import RadialField
from jaxdrift.solvers._radial.scheme import Line, Terms, graded_ends, radial_rates, step, step_with_anisotropy
from jaxdrift.solvers._radial.terms import along_ray, as_profile, function_checks, on_ray, probe_functions

# The boundary's effect is exp(−deviations²/2).
_DEVIATIONS = 6.5
# Cells beyond each end of a grid, for interpolation and for the estimate's neighbours.
_MARGIN = 8


def is_isotropic(diffusion: Float[EitherArray, "d d"]) -> Bool[Array, ""]:
    xp, d = namespace(diffusion), len(diffusion)
    variance = xp.trace(diffusion) / d
    return abs(diffusion - variance * xp.eye(d)).max() <= max(TYPING_ERROR, 64 * epsilon()) * variance


def least_length(dimension: int, region: float) -> float:
    """The length of ray, in deviations, that sheep with no drift need from the origin. They end near √d."""
    return math.hypot(region * math.sqrt(dimension), math.sqrt(dimension)) + _DEVIATIONS + 1


class RaySurvey(NamedTuple):
    """The grids run from `inner` to `inner + length`, in deviations. `verdicts` are those of `probe_functions`."""

    reach: Reach
    inner: Scalar
    length: Scalar
    speed: Scalar
    verdicts: dict[str, tuple[Bool[Array, ""], Bool[Array, ""]]]


@dataclasses.dataclass(frozen=True)
class RadialPlan(StackPlan[RaySurvey]):
    """Grids along the ray, on which δ changes `switches` times.

    Attributes:
        is_raised: Whether the first level begins from a loss that is raised by all that its averages may have missed.
        follows_anisotropy: Whether to carry what a derivative in the noise needs.
    """

    switches: int
    is_raised: bool
    follows_anisotropy: bool

    @functools.cached_property
    def thetas(self) -> tuple[float, ...]:
        return snapshot_thetas(self.request, 1)

    @property
    def counts(self) -> np.ndarray:
        """The steps to each snapshot on the coarsest grid. A sheep at the origin moves √d deviations in all, and the
        steps keep that to a cell or two each."""
        per_deviation = 2 * self.half_cells / least_length(self.dimension, self.request.region)
        whole = (
            per_deviation * (6 + math.sqrt(self.dimension)) / max(1, math.sqrt(self.dimension) / 8) / self.levels[-1]
        )
        return np.ceil(np.diff(np.sqrt([0, *self.thetas])) * whole - 1e-9).astype(int)

    @property
    def cells(self) -> int:
        return len(self.levels) * (2 * (self.half_cells + _MARGIN) + 1)

    @property
    def time_steps(self) -> int:
        return int(self.levels[-1] * self.counts.sum() + self.switches * len(self.thetas))

    @property
    def arrays(self) -> float:
        return (12 + 2 * len(self.thetas)) * (1 + self.follows_anisotropy)

    def survey(self, game: Game) -> RaySurvey:
        deviation, ray = _deviation(game), profile_of(game)
        start, width = jnp.linalg.norm(game._origin) / deviation, self.request.region * math.sqrt(self.dimension)
        typical = jnp.hypot(start, math.sqrt(self.dimension - 1))[None] * deviation
        cost = game.running_cost
        if isinstance(cost, Coefficient):
            cost = as_profile(cost)
        line = unchecked(
            Game, **vars(game) | {"loss": ray, "start": typical[0], "delta": jnp.zeros(()), "running_cost": cost}
        )
        unit = deviation[None, None]
        reach = measure_reach(
            line, to_axes=1 / unit, rays=unit, total_drift=peak(game._scheduled_delta), deviations=_DEVIATIONS
        )
        wander, drift = _DEVIATIONS + reach.growth, reach.drift[0]
        inner = jnp.floor(jnp.maximum(start - width - drift - wander, 0))
        outer = jnp.hypot(start + width, math.sqrt(self.dimension)) + wander
        outer += 0 if Shape.RISES_WITH_DISTANCE in ray._shape else drift
        if game._functions:
            inner, outer, drift = self._with_functions(game, outer - wander, wander)
        length = in_steps(outer - inner, least_length(self.dimension, self.request.region))
        verdicts = probe_functions(game, (inner + np.linspace(0, 1, 129) * length) * deviation)
        return RaySurvey(reach, inner, length, drift, verdicts)

    def _with_functions(self, game: Game, least: Scalar, wander: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """The ends of the ray, and the fastest drift on it."""
        deviation = _deviation(game)

        def speeds(radii: Array, time: Scalar) -> tuple[Array, Array]:
            delta, drift = _motion(game, radii * deviation, time, peak(game._scheduled_delta))
            return (drift + delta) / deviation, (abs(drift) + delta) / deviation

        outer = furthest_excursion(lambda *at: (speeds(*at)[0], jnp.ones(())), least[None], wander)[0]
        times = jnp.asarray(np.arange(0.5, 32) / 32)
        return 0 * outer, outer, jnp.nanmax(jax.vmap(speeds, (None, 0))(jnp.linspace(0, 1, 129) * outer, times)[1])

    def checks(self, game: Game, survey: RaySurvey) -> Iterator[Check]:
        yield Check(
            is_isotropic(peek(game._diffusions[0])),
            lambda: (
                f"in d={self.dimension} the noise must be isotropic, a multiple of the identity as with "
                "steps.regular(d), so that the game has one coordinate; otherwise try game.discretize(rounds)"
            ),
        )
        yield from function_checks(survey.verdicts)
        yield from survey.reach.checks()
        # Beyond a cell Péclet number of 1, centred differences oscillate; the coarsest grid of the answer has twice the
        # finest's. The explicit drift also needs δ²·dt ≤ 2 there, where the longest step is 2/steps.
        drift, rate = survey.speed, 0.0 if game._rate is None else game._rate
        excess = jnp.maximum(
            drift * survey.length / self.half_cells, (drift**2 + 4 * rate) / (2 * self.counts.sum().item())
        )
        cause = "delta, the drift or the rate of stopping" if game._terms else "delta"
        yield Check(
            excess <= 1,
            lambda: (
                f"{cause} is too large for a grid of {2 * self.half_cells + 1} points; pass "
                f"solvers.Radial(points={8 * math.ceil(self.half_cells * float(excess) * 0.5) + 1}) or more"
            ),
            Status.GRID_TOO_COARSE,
        )

    def run(self, game: Game, survey: RaySurvey) -> RadialField:
        deviation = _deviation(game)

        def grid(used: Scalar) -> Grid:
            middle, spacing = (survey.inner + survey.length / 2)[None], (survey.length / (2 * used))[None]
            return Grid(self.half_cells + _MARGIN, used, middle * deviation, spacing, spacing[None] * deviation)

        grids = jax.vmap(grid)(jnp.asarray(self.sizes, float_type()))
        losses, flaws = averages(game, profile_of(game), grids, perturb=self.is_raised)
        start = jax.lax.stop_gradient(jnp.linalg.norm(game._origin) / deviation)
        radii = survey.inner + survey.length / 2 + grids.level(-1).line() * grids.spacing[-1, 0]
        central = abs(radii - jnp.hypot(start, math.sqrt(self.dimension - 1))) <= 3
        baseline, loss_range, central_range = measure_baseline(losses[-1], central)
        baseline = baseline.for_game(game)

        def on_level(grid: Grid, losses: Line, ends: Array, in_answer: Array) -> tuple[Array, Array | None]:
            durations, deltas = with_switches(game._scheduled_delta, ends, self.thetas)
            # The coarsest grid may overflow, which must not reach the derivatives of the answer.
            own, grid, *parts = stop_gradient_unless(in_answer, (game, grid, losses, durations, deltas))
            return self._evolve(own, grid, survey, baseline, *parts)

        ends = jnp.asarray(
            np.array(
                [graded_ends(self.thetas, self.counts, level, self.levels[-1]) for level in self.levels], float_type()
            )
        )
        in_answer = jnp.asarray(np.arange(len(self.levels))[::-1] < len(ANSWER_LEVELS))
        snapshots, anisotropy = jax.vmap(on_level)(grids, baseline.remove(losses), ends, in_answer)
        rounding = Rounding.of(epsilon() * start, central_range)
        return RadialField(
            game=game,
            request=self.request,
            points=2 * self.half_cells + 1,
            grids=grids,
            snapshots=snapshots,
            thetas=self.thetas,
            loss=LossSummary(baseline, loss_range, rounding, flaws, survey.reach.growth),
            level_weights=answer_weights(game),
            error_model=self._error_model(game, survey.reach.truncation(loss_range)) if self.request.estimate else None,
            anisotropy=anisotropy,
        )

    def _evolve(
        self,
        game: Game,
        grid: Grid,
        survey: RaySurvey,
        baseline: Baseline,
        losses: Line,
        durations: Array,
        deltas: Array,
    ) -> tuple[Float[Array, "times cells"], Float[Array, "times cells"] | None]:
        stops = stops_on(profile_of(game), grid).stages(baseline) if game._adversary_stops else None
        deviation, middles, placed = _deviation(game), 1 - (jnp.cumsum(durations) - durations / 2), grid
        grid, middles = jax.lax.stop_gradient(grid), jnp.where(durations > 0, middles, 0.5)
        cells, spacing = jnp.arange(-grid.cells, grid.cells + 1.0), grid.spacing[0]
        radii, is_inner = survey.inner + (grid.line() + grid.used) * spacing, abs(cells) < grid.used
        inward, outward = radial_rates(radii, spacing, self.dimension)
        rates = jnp.stack([jnp.where(is_inner, inward, 0), jnp.where(is_inner | (cells == -grid.used), outward, 0)])

        def advance(state: tuple[Line, Line | None], done: Array) -> tuple[Line, Line | None]:
            values = {name: on_ray(each, placed, middles[done]) for name, each in game._functions.items()}
            delta, drift = (
                jnp.where(is_inner, each / (deviation * spacing), 0)
                for each in (values.get("delta", deltas[done]), values.get("drift", 0.0))
            )
            hamiltonian = Hamiltonian(rates, delta, game._norm, drift=None if game.drift is None else drift[None])
            rate = 0.0 if game._rate is None else game._rate
            cost = values.get("running_cost", game._constant_cost)
            terms = Terms(cost + rate * losses, rate, stops) if game._terms else Terms()
            if state[1] is None:
                return step(hamiltonian, terms, durations[done], state[0]), None
            pair = state[0], state[1]
            return step_with_anisotropy(hamiltonian, terms, durations[done], radii, spacing, self.dimension, pair)

        keep = np.cumsum(self.levels[-1] * self.counts + self.switches).tolist()
        snapshots = march(advance, (losses, 0 * losses if self.follows_anisotropy else None), keep)
        # The potential is even in r, which lets interpolation reach the origin.
        mirrored = (grid.cells - grid.used + abs(cells + grid.used)).astype(int)
        return jax.tree.map(lambda stack: stack[:, mirrored], snapshots)

    def _error_model(self, game: Game, truncation: Scalar) -> RivalExtrapolations:
        lower, answer, higher = (second_order_weights(self.levels[self.is_raised :], count) for count in (2, 3, 4))
        # The first gap is the error of a lower order. A kink of the norm leaves errors of order h³, which it bounds.
        # The factors are from the games of tests/random_games.py with the seeds below 10.
        gaps = np.array([lower - answer, 4 * (higher - answer)])
        if game._adversary_stops or any(each.traits.jumps for each in game._functions.values()):
            gaps[1] = 2 * (second_order_weights(self.levels[self.is_raised :], 1) - answer)
        rounding = epsilon() * self.time_steps**0.5 * float(abs(answer).sum())
        return RivalExtrapolations(
            4.0, truncation, rounding, self.levels, self.is_raised, jnp.asarray(gaps, float_type())
        )


def _motion(game: Game, radii: Array, time: Scalar, delta: Scalar) -> tuple[Array, Array]:
    """δ, which is this one unless it is a function, and the outward drift."""
    values = {name: along_ray(each, radii, time) for name, each in game._functions.items()}
    return values.get("delta", delta + 0 * radii), values.get("drift", 0 * radii)


def profile_of(game: Game) -> StructuredLoss:
    profile = game._loss._along_ray
    assert profile is not None
    return profile


def _deviation(game: Game) -> Scalar:
    return jnp.sqrt(jnp.trace(game._diffusions[0]) / game.dimension)
