"""Queries on the limit of a symmetric game."""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.potential import LimitPotential, errors_from, finite_point
from jaxdrift._core.problem import Request, ScoresProblem
from jaxdrift._numerics.arrays import Point, Scalar, epsilon, real, show
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.failures import nan_gradient_unless, straight_through
from jaxdrift._numerics.interpolation import to_zero
from jaxdrift._numerics.linear import dot
from jaxdrift.solvers._symmetric.states import Entries, Lags, Ranks, look_up

# The levels in an answer. A coarser one serves the estimate.
ANSWERING = 3
_NODES = 61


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

    def entries(self, scores: Entries) -> Ranks:
        """Where these nodes are in a flattened snapshot."""
        alike = scores[int((leads := self.snapshots.shape[2]) > 1) :]
        lags = [jnp.minimum(lag, self.states.largest - 1) for lag in self.states.of_scores(alike)]
        return self.states.rank(lags) * leads + jnp.clip(scores[0] - jnp.stack(alike).max(0) + leads // 2, 0, leads - 1)

    def at_nodes(self, snapshot: Int[Array, ""], scores: Int[Array, "count d"]) -> Float[Array, " count"]:
        first = snapshot.astype(jnp.int32) * self.snapshots[0].size
        return look_up(self.snapshots.ravel(), first + self.entries(list(scores.T)))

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
        return np.asarray(to_zero(np.array(self.resolutions) ** -2.0, count))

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
