"""The limit of a symmetric game, by centred steps on several grids of sorted scores, extrapolated."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jaxdrift._core.loop import march, rule_at
from jaxdrift._core.plan import Cost, Plan, sampled_kinks
from jaxdrift._core.potential import LimitPotential, errors_from, finite_point
from jaxdrift._core.problem import Request, ScoresProblem
from jaxdrift._core.reach import finite_loss
from jaxdrift._numerics.arrays import Point, Scalar, epsilon, float_type, gigabytes_of, real, show
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.failures import nan_gradient_unless, straight_through, without_derivative
from jaxdrift._numerics.interpolation import second_order_weights
from jaxdrift._numerics.linear import dot
from jaxdrift.solvers._symmetric.states import Lags, look_up, within

# The levels' cells, in proportion to the finest one's.
_LEVELS = (0.45, 0.6, 0.8, 1.0)
# The levels in an answer. A coarser one serves the estimate.
ANSWERING = 3
_NODES = 61

OnGrid = Float[Array, "states leads"]
LimitStep = Callable[[OnGrid, Scalar], OnGrid]


def far_behind(problem: ScoresProblem) -> float:
    """The lag, in deviations, at which an expert has no more chance of coming to lead. A random horizon has a longer
    tail."""
    return 4.5 if problem.rate is None else 7.0


class Level(eqx.Module):
    """A grid of scores that are `spacing` apart, with a snapshot for each time to go. A row is a sorted state of the
    experts or of the rivals, and its columns are the true class's lead over the best rival."""

    snapshots: Float[Array, "times states leads"]
    spacing: Scalar | float
    states: Lags = eqx.field(static=True)

    def at_nodes(self, snapshot: Int[Array, ""], nodes: Int[Array, "count d"]) -> Float[Array, " count"]:
        """One snapshot at nodes whose scores, in cells, are in any order."""
        scores, leads = list(nodes.T), self.snapshots.shape[2]
        alike = scores[1:] if leads > 1 else scores
        row = within(self.states, self.states.of_scores(alike), self.states.largest - 1)
        column = jnp.clip(scores[0] - jnp.stack(alike).max(0) + leads // 2, 0, leads - 1)
        first = snapshot.astype(jnp.int32) * self.snapshots[0].size
        return look_up(self.snapshots.ravel(), first + row * leads + column)

    def smoothed(self, first: Int[Array, ""], weights: Float[Array, " used"], point: Point) -> Scalar:
        """By cubic B-splines in every score. They blur alike wherever the point lies, so that extrapolates, and so do
        second derivatives."""
        cells = (point - point.mean()) / self.spacing
        below = jnp.floor(jax.lax.stop_gradient(cells))
        u, v = cells - below, 1 + below - cells
        shares = jnp.stack([v**3, 4 - 3 * u * u * (1 + v), 4 - 3 * v * v * (1 + u), u**3], 1) / 6
        around = np.array(list(itertools.product((-1, 0, 1, 2), repeat=len(point))), np.int32)

        def of_block(offsets: Array) -> Scalar:
            nodes = below.astype(jnp.int32)[None] + offsets
            values = jax.vmap(self.at_nodes, (0, None))(first + jnp.arange(len(weights)), nodes)
            return (dot(weights, values) * jnp.take_along_axis(shares, offsets.T + 1, 1).prod(0)).sum()

        return jax.lax.map(of_block, around.reshape(-1, min(len(around), 256), len(point))).sum()


class SortedGridPotential(LimitPotential):
    """Only the differences of the scores count, so the region bounds those, in units of their `deviation`. The
    `unseen_error` is that of the boundary, and of jumps between nodes."""

    deviation: Scalar | float
    levels: tuple[Level, ...]
    resolutions: tuple[float, ...] = eqx.field(static=True)
    unseen_error: Scalar
    loss_range: Scalar

    def _weights(self, count: int) -> np.ndarray:
        """Those that extrapolate from the finest `count` levels."""
        return second_order_weights(self.resolutions, count)  # type: ignore[arg-type]

    def _at_start(self) -> Float[Array, " levels"]:
        return jnp.stack([level.snapshots[-1, 0, level.snapshots.shape[2] // 2] for level in self.levels])

    def _on_levels(self, point: Point, theta: Scalar) -> Float[Array, " levels"]:
        """The potential, which for experts is less the mean score."""
        if self.request.region < math.inf:
            return self._on_grids(point, theta)
        # With a fixed deadline, the regret that is still to come has the same shape at every time, but for its scale.
        scale, theta = (jnp.sqrt(theta), jnp.ones(())) if self.problem.rate is None else (1.0, theta)
        behind, furthest = (point - point.max()) / scale, far_behind(self.problem) * self.deviation
        behind = jnp.where(behind < -furthest, -furthest, behind)
        return scale * (self._on_grids(behind, theta) + behind.mean()) + (point.max() - point.mean())

    def _on_grids(self, point: Point, theta: Scalar) -> Float[Array, " levels"]:
        first, weights = self.problem.kept.snapshot_weights(len(self.levels[0].snapshots), theta)
        return jnp.stack([level.smoothed(first, weights, point) for level in self.levels])

    def value(self) -> Scalar:
        return dot(self._weights(ANSWERING), self._at_start())

    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        potential = dot(self._weights(ANSWERING), self._on_levels(point, theta))
        potential += point.mean() if self.problem.noise.are_experts else 0
        # Separate snapshots say nothing of the derivative in time, so it is NaN rather than 0.
        return potential + nan_gradient_unless(jnp.asarray(self.problem.kept.is_all), theta)

    def weights(self, point: Point, time: Scalar) -> Point:
        weights = super().weights(point, time)
        if not self.problem.is_limit_of_regret:
            return weights
        # Extrapolation can leave the chance of an expert who is far behind a little below 0.
        chances = jnp.maximum(-weights, 0)
        return straight_through(-chances / chances.sum(), weights)

    def error(self, point: Point, time: Scalar) -> Scalar | None:
        if not self.request.estimate:
            return None
        is_start = (time == 0) & (point.max() == point.min())
        values = self._at_start()
        if self.request.region or not self.problem.kept.is_start_only:
            values = jnp.where(is_start, values, self._on_levels(point, jnp.maximum(1 - time, epsilon())))
        lower, answer, higher = (
            dot(self._weights(count), values) for count in (ANSWERING - 1, ANSWERING, ANSWERING + 1)
        )
        rounding = 64 * epsilon() * real(self.resolutions[-1]) * abs(values).max()
        error = jnp.maximum(abs(lower - answer), 2 * abs(higher - answer)) + self.unseen_error + rounding
        return jnp.where(time >= 1, 0, error)

    def payoff_range(self) -> Scalar:
        return self.loss_range

    def query_errors(self, point: Point, time: Scalar) -> tuple[Scalar, Scalar]:
        gap = self._weights(ANSWERING + 1) - self._weights(ANSWERING)
        theta = jnp.where(time < 1, 1 - time, 1)
        return errors_from(lambda point: 2 * dot(gap, self._on_levels(point, theta))[None], point)

    def region_check(self, point: Point, time: Scalar) -> Check:
        if self.request.region == math.inf:
            return finite_point(point)
        distance, region = (point.max() - point.min()) / self.deviation, self.request.region
        return Check(
            distance <= region * (1 + 64 * epsilon()),
            lambda: (
                f"the scores {show(point)} lie {distance:.4g} standard deviations apart, outside the region of "
                f"{region:g}; pass a larger region to solve"
            ),
        )

    def nodes(self, time: Scalar) -> Float[Array, "count d"]:
        return score_nodes(self.problem, self.request, self.deviation)


def score_nodes(problem: ScoresProblem, request: Request, deviation: Scalar | float) -> Float[Array, "count d"]:
    """The first score runs across the region, and the others are 0."""
    line = jnp.linspace(-1, 1, _NODES if request.region else 1) * request.shown_region * deviation
    return line[:, None] * np.eye(1, problem.dimension)


@dataclasses.dataclass(frozen=True)
class LimitPlan(Plan):
    """Lengths are in deviations of the difference of two scores. The finest grid has `resolution` cells to one, and
    lags run up to `reach` of them, and are read up to `region`. Snapshots are kept at the times to go in `thetas`. A
    game that stops at a rate is played for this many of its mean `lifetimes`, which is 0 for any other."""

    request: Request
    thetas: tuple[float, ...]
    dimension: int
    resolution: float
    reach: float
    region: float
    lifetimes: float
    memory_limit: float
    # By how many cells the grid may misplace a jump that it is not told of.
    jump_shift: ClassVar[float]

    @property
    @abc.abstractmethod
    def steps_per_cell(self) -> float:
        """The steps in a unit of time, over the square of the resolution."""

    @abc.abstractmethod
    def shape(self, largest: int) -> tuple[int, int, int]:
        """The states, the leads and the neighbours of a grid with lags up to this."""

    @abc.abstractmethod
    def deviation(self, problem: ScoresProblem) -> Scalar | float:
        """That of the difference of two scores at the end of the game."""

    @abc.abstractmethod
    def prepare(self, problem: ScoresProblem, largest: int, spacing: Scalar | float) -> tuple[OnGrid, LimitStep, Lags]:
        """The loss, the step that takes a duration, and the states."""

    @abc.abstractmethod
    def boundary_error(self, problem: ScoresProblem) -> Scalar | float:
        """As a share of the loss's range. No comparison of levels shows it."""

    @property
    def resolutions(self) -> tuple[float, ...]:
        """Each takes a whole number of steps, so that their duration is in proportion to h² on all."""
        levels = _LEVELS if self.request.estimate else _LEVELS[-ANSWERING:]
        return tuple(
            math.sqrt(round(self.steps_per_cell * (level * self.resolution) ** 2) / self.steps_per_cell)
            for level in levels
        )

    def counts(self, resolution: float) -> Int[np.ndarray, " times"]:
        """The steps up to each snapshot. With stopping, any one interval may be all of the game that matters."""
        ends = np.array(self.thetas, float)
        shares = np.diff(ends, prepend=0) * (self.lifetimes / np.maximum(ends, 1e-300) if self.lifetimes else 1)
        return np.ceil(shares * self.steps_per_cell * resolution**2 - 1e-6).clip(0).astype(int)

    def largest(self, resolution: float) -> int:
        """A query reads a few cells beyond its own."""
        return math.ceil(max(self.reach * resolution, self.region * resolution + 4 * bool(self.region)))

    @functools.cached_property
    def cost(self) -> Cost:  # type: ignore[override]
        work = [
            min(math.prod(self.shape(self.largest(each))), 1e200) * float(self.counts(each).sum())
            for each in self.resolutions
        ]
        states, leads, neighbours = (min(size, 1e100) for size in self.shape(self.largest(self.resolution) + 1))
        cells, steps = states * leads, int(self.counts(self.resolution).sum())
        gigabytes = 1.5 * (gigabytes_of(cells * (8 + 2 * len(self.thetas))) + 4e-9 * states * neighbours)
        of_gradient = gigabytes + gigabytes_of(cells * (2 * math.sqrt(steps) + neighbours))
        return Cost(sum(work), 8 * epsilon(), gigabytes, of_gradient, self.memory_limit, cells, steps)

    @property
    def settings(self) -> dict[str, Any]:
        return {"points": math.ceil(self.resolution * self.reach) + 1}

    def run(self, problem: ScoresProblem, measured: None) -> tuple[SortedGridPotential, Iterable[Check]]:
        thetas, deviation, levels = jnp.asarray(self.thetas, float), self.deviation(problem), []
        if problem.rate is not None:
            thetas = jnp.minimum(thetas, jax.lax.stop_gradient(self.lifetimes / jnp.maximum(problem.rate, 1)))
        for resolution in self.resolutions:
            losses, step, states = self.prepare(problem, self.largest(resolution), deviation / resolution)
            counts = self.counts(resolution)
            keep = np.cumsum(counts)
            durations = jnp.diff(thetas, prepend=0.0) / np.maximum(counts, 1.0)

            def back(values: OnGrid, done: Array) -> OnGrid:
                return step(values, rule_at(durations, keep, done))  # noqa: B023

            levels.append(Level(march(back, losses, keep.tolist()), deviation / resolution, states))
        # The range of the loss within one deviation, on the finest grid.
        size = jnp.ptp(jax.lax.stop_gradient(losses[: states.count(math.ceil(self.resolution))]))
        unseen_error = (1e-6 + self.boundary_error(problem)) * size + self._beyond_boundary(problem)
        if problem.loss.facts.may_hide_breaks and "s" in problem.loss.traced(problem.dimension).jumps:
            unseen_error += self.jump_shift / self.resolution * jnp.ptp(jax.lax.stop_gradient(losses))
        solved = SortedGridPotential(
            problem, self.request, deviation, tuple(levels), self.resolutions, unseen_error, size
        )
        return solved, [finite_loss(jnp.isfinite(losses).all())]

    def _beyond_boundary(self, problem: ScoresProblem) -> Scalar | float:
        """What a user's loss adds to the mean by bending outside the grid, where some scores lead all the others."""
        if problem.loss.facts.is_default:
            return 0.0
        problem = jax.lax.stop_gradient(problem)
        unit, edge = 1.0 if problem.noise.are_experts else self.deviation(problem), self.reach * self.deviation(problem)
        leads = jnp.concatenate([edge * np.array([0.8, 1]), edge + unit * np.geomspace(0.02, 30, 32)])
        leaders = np.tril(np.ones((problem.dimension - 1, problem.dimension)))
        losses = problem.loss.sample(leads[:, None, None] * np.concatenate([leaders, -leaders])[None])
        straight = losses[1:2] + (losses[1:2] - losses[:1]) * (leads[2:, None] - edge) / (0.2 * edge)
        # A lead this long is likeliest to be reached in these times.
        lengths, rate = jnp.maximum(leads[2:] - problem.scheduled_delta.peak(), 0) / unit, problem.rate
        times = 1.0 if rate is None else jnp.minimum(lengths / jnp.sqrt(2 * rate), 1)
        rarity = lengths**2 / (2 * times) + (0 if rate is None else rate * times)
        bends = jnp.nan_to_num(abs(losses[2:] - straight) - 64 * epsilon() * abs(straight)).max(1)
        return 3 * problem.dimension * jnp.exp(jnp.log(jnp.maximum(bends, 0)) - rarity).max()

    def first_order_in(self, problem: ScoresProblem) -> PyTree:
        return sampled_kinks(problem)


Losses = Float[Array, "*nodes"]


def cell_means(problem: ScoresProblem, spacing: Scalar | float, scores: Float[Array, "*nodes d"]) -> Losses:
    """The mean of the loss over the cell around each node. One that cannot jump is just read there."""
    count, traced = problem.dimension, problem.loss.traced(problem.dimension)
    if "s" not in traced.jumps:
        return problem.loss.sample(scores)
    # On a lattice rule of prime size the differences of two scores are evenly spread. Its points are tilted off the
    # ties, and their opposites then share a tie evenly.
    size = 127 if problem.loss.facts.may_hide_breaks else 17
    turns = np.arange(size)[:, None] * np.array([pow(29, score, size) for score in range(count)])[None] % size
    half = (turns + 0.5 + 1e-2 * np.arange(count)[None]) / size - 0.5
    offsets = np.concatenate([half, -half])

    def add_sample(sums: Losses, offset: Point) -> tuple[Losses, None]:
        return sums + problem.loss.sample(scores + jnp.broadcast_to(offset * spacing, scores.shape)), None

    sums = jax.lax.scan(add_sample, jnp.zeros(scores.shape[:-1]), jnp.asarray(offsets, float_type()))[0]
    # Samples miss the motion of a jump.
    return sums / len(offsets) + without_derivative(traced.arrays_that_move_jumps())
