"""The limit of a symmetric game, by centred steps on several grids of sorted scores, extrapolated."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from jaxdrift._core.loop import march, rule_at
from jaxdrift._core.plan import Cost, Plan, sampled_kinks
from jaxdrift._core.problem import Request, ScoresProblem
from jaxdrift._core.reach import finite_loss
from jaxdrift._native.backends import Backend, choose_target
from jaxdrift._numerics.arrays import Point, Scalar, epsilon, float_type, gigabytes_of, real
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.failures import without_derivative
from jaxdrift._numerics.linear import total
from jaxdrift.games._noise import gains
from jaxdrift.solvers._symmetric.limit_potential import ANSWERING, Level, SortedGridPotential, far_behind
from jaxdrift.solvers._symmetric.states import (
    NO_KERNEL,
    Lags,
    Ranks,
    after_gains,
    excess_losses,
    extended,
    in_blocks,
    look_up,
    scores_of,
    within,
)

Values = Float[Array, "states leads"]
Step = Callable[[Values, Scalar], Values]

# The levels' cells, in proportion to the finest one's.
_LEVELS = (0.45, 0.6, 0.8, 1.0)
# By the number of scores: the finest grid's cells to a deviation.
_FOR_EXPERTS = {2: 24, 3: 20, 4: 14, 5: 10, 6: 6.5, 7: 5, 8: 4}
_FOR_CLASSES = {2: 48, 3: 24, 4: 12, 5: 8, 6: 5.5}
_COARSEST = 3.2
# A game that stops at a rate is all but over after this many of its mean lifetimes.
_LIFETIMES = 10.0


def plan_limit(
    problem: ScoresProblem, request: Request, points: int | None, backend: Backend, memory_limit: float
) -> "LimitPlan":
    """`points` are the finest grid's along the lags."""
    choose_target(backend, NO_KERNEL)
    region = request.region if request.region < math.inf else far_behind(problem)
    are_experts, reach = problem.noise.are_experts, _reach(problem) + region / 2
    default = (_FOR_EXPERTS if are_experts else _FOR_CLASSES).get(problem.dimension, _COARSEST)
    # With a user's loss, the boundary's error must fall too. A random horizon has the longer tails.
    widening = 1.0
    if points is not None and not problem.loss.facts.is_default:
        widening = max((points - 2) / (default * reach), 1) ** (1 / 4 if problem.rate is None else 2 / 3)
    reach *= widening
    resolution = default if points is None else max((points - 1) / reach, _COARSEST)
    kind, lifetimes = (
        ExpertsLimit if are_experts else ClassesLimit,
        0.0 if problem.rate is None else _LIFETIMES * widening,
    )
    plan = kind(
        request,
        tuple(problem.kept.thetas(3).tolist()),
        problem.dimension,
        resolution,
        reach,
        region,
        lifetimes,
        memory_limit,
    )
    plan.cost.check(
        "use fewer points, times or scores, or a smaller region" + ("" if are_experts else ", or solvers.Sampled()")
    )
    return plan


@dataclasses.dataclass(frozen=True)
class LimitPlan(Plan):
    """Lengths are in deviations of the difference of two scores. The finest grid has `resolution` cells to one, and
    lags run up to `reach` of them, and are read up to `region`."""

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
    def deviation(self, problem: ScoresProblem) -> Scalar | float: ...

    @abc.abstractmethod
    def prepare(self, problem: ScoresProblem, largest: int, spacing: Scalar | float) -> tuple[Values, Step, Lags]:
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
            keep = np.cumsum(counts := self.counts(resolution))
            durations = jnp.diff(thetas, prepend=0.0) / np.maximum(counts, 1.0)

            def back(values: Values, done: Array) -> Values:
                return step(values, rule_at(durations, keep, done))  # noqa: B023

            levels.append(Level(march(back, losses, keep.tolist()), deviation / resolution, states))
        central = jax.lax.stop_gradient(losses[: states.count(math.ceil(self.resolution))])
        size = central.max() - central.min()
        of_jumps = (
            self.jump_shift / self.resolution * jnp.ptp(jax.lax.stop_gradient(losses)) if may_hide_jump(problem) else 0
        )
        unseen_error = (1e-6 + self.boundary_error(problem)) * size + of_jumps + self._beyond_boundary(problem)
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


@dataclasses.dataclass(frozen=True)
class ExpertsLimit(LimitPlan):
    """∂φ/∂θ = ½ max over sets S of vᵀ∇²φ v, for v = 1_S − ½."""

    # The adversary stops sheep just beyond a jump, and the grid has them cross all of its cell first.
    jump_shift: ClassVar = 1.5

    @property
    def steps_per_cell(self) -> float:
        """The walk rests half of the time, or its parity would spoil the series in h²."""
        return 2

    def shape(self, largest: int) -> tuple[int, int, int]:
        return math.comb(largest + self.dimension - 1, self.dimension - 1), 1, 2**self.dimension - 2

    def deviation(self, problem: ScoresProblem) -> Scalar | float:
        return 1.0 if problem.rate is None else jax.lax.stop_gradient(jnp.maximum(problem.rate, 1) ** -0.5)

    def boundary_error(self, problem: ScoresProblem) -> float:
        """With stopping, it falls only exponentially."""
        return math.exp(-self.lifetimes) / 4 + 2 * math.exp(-(8**0.5) * self.reach) if self.lifetimes else 0.0

    def prepare(self, problem: ScoresProblem, largest: int, spacing: Scalar | float) -> tuple[Values, Step, Lags]:
        states, outcomes = Lags(problem.dimension - 1, largest + 1), gains(problem.dimension)
        count, sets = states.count(largest), outcomes[1 : len(outcomes) // 2]
        losses = excess_losses(
            functools.partial(cell_means, problem, spacing), states, states.count(largest + 1), spacing
        )
        nearest = in_blocks(
            lambda ranks: within(states, states.entries(ranks), largest), len(losses), problem.dimension
        )
        pairs = after_gains(states, count, sets), after_gains(states, count, 1 - sets)

        def step(values: Values, duration: Scalar) -> Values:
            later = extended(here := values[:, 0], losses, nearest)

            def widest(most: Array, pair: tuple[Ranks, Ranks]) -> tuple[Array, None]:
                return jnp.maximum(most, look_up(later, pair[0]) + look_up(later, pair[1])), None

            most = jax.lax.scan(widest, 2 * here, pairs, unroll=min(len(sets), 8))[0]
            here += duration / spacing**2 * (most / 2 - here)
            if problem.rate is not None:
                here -= jnp.expm1(-problem.rate * duration) * (losses[:count] - here)
            return here[:, None]

        return losses[:count, None], step, states


@dataclasses.dataclass(frozen=True)
class ClassesLimit(LimitPlan):
    """∂φ/∂θ = Σⱼ ∂ⱼ²φ/2k − δ‖−∇φ‖."""

    jump_shift: ClassVar = 0.02

    @property
    def steps_per_cell(self) -> float:
        """A quarter more than is stable, which damps the sawtooth."""
        return 1.25 * self.dimension / 2

    def shape(self, largest: int) -> tuple[int, int, int]:
        rows = math.comb(largest + self.dimension - 2, self.dimension - 2)
        return rows, 2 * largest + 1, 2 * self.dimension

    def deviation(self, problem: ScoresProblem) -> float:
        return math.sqrt(2 / self.dimension)

    def measure(self, problem: ScoresProblem) -> tuple[None, Iterable[Check]]:
        # The Péclet number of the answer's coarsest grid is at most 1.
        excess = 2 * problem.scheduled_delta.peak() / self.deviation(problem) / self.resolutions[-ANSWERING]
        needed = jnp.ceil(1.1 * excess * self.resolution * self.reach) + 1
        too_coarse = "delta is too large for this grid; pass solvers.HighOrder(points={:.0f}) or more"
        too_narrow = "delta takes the sheep too near the edge of the grid; solve with a larger region, or discretize"
        return None, [
            Check(excess <= 1, too_coarse, Status.GRID_TOO_COARSE, (needed,)),
            Check(self._clearance(problem) >= 2.5, too_narrow),
        ]

    def _clearance(self, problem: ScoresProblem) -> Scalar:
        """The deviations of noise that take a sheep to where the boundary can change its loss."""
        if problem.loss.facts.is_default:
            return jnp.asarray(2 * self.reach - self.region)
        return self.reach - problem.scheduled_delta.peak() / self.deviation(problem)

    def boundary_error(self, problem: ScoresProblem) -> Scalar:
        return jnp.exp(-(self._clearance(problem) ** 2) / 2) / self._clearance(problem)

    def prepare(self, problem: ScoresProblem, largest: int, spacing: Scalar | float) -> tuple[Values, Step, Lags]:
        rivals, leads = problem.dimension - 1, np.arange(-largest, largest + 1.0)
        states = Lags(rivals - 1, largest + 1)
        count = states.count(largest)

        def losses_of(ranks: Ranks) -> Values:
            scores = jnp.broadcast_arrays(leads[None], *(real(each)[:, None] for each in _rivals(states, ranks)))
            return cell_means(problem, spacing, jnp.stack(scores, -1) * spacing)

        losses = in_blocks(losses_of, count, len(leads) * problem.dimension)
        scores = in_blocks(functools.partial(_rivals, states), count, rivals)

        def row_after(move: Array) -> Ranks:
            """In three copies of the array, whose leads are shifted as the best rival falls, stays or rises."""
            moved = [score + change for score, change in zip(scores, move, strict=True)]
            shift = functools.reduce(jnp.maximum, moved)
            return within(states, states.of_scores(moved), largest) + (1 + shift) * count

        rows = jax.lax.map(row_after, np.concatenate([np.eye(rivals), -np.eye(rivals)]).astype(np.int32))

        def step(values: Values, duration: Scalar) -> Values:
            padded = jnp.pad(values, ((0, 0), (1, 1)), mode="edge")
            copies = jnp.concatenate([padded[:, 2:], values, padded[:, :-2]])
            pairs = [(padded[:, 2:], padded[:, :-2])]
            pairs += [(look_up(copies, rows[j]), look_up(copies, rows[rivals + j])) for j in range(rivals)]
            spreading = total((up + down) - 2 * values for up, down in pairs) / (2 * problem.dimension * spacing**2)
            norm = problem.norm.of([(down - up) / (2 * spacing) for up, down in pairs])
            return values + duration * (spreading - problem.scheduled_delta.peak() * norm)

        return losses, step, states


def _rivals(states: Lags, ranks: Ranks) -> list[Ranks]:
    return scores_of(states.entries(ranks)) if states.length else [0 * ranks]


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
    moving = traced.arrays_that_move_jumps()
    return sums / len(offsets) + (without_derivative(moving) if moving else 0)


def may_hide_jump(problem: ScoresProblem) -> bool:
    return problem.loss.facts.may_hide_breaks and "s" in problem.loss.traced(problem.dimension).jumps


def _reach(problem: ScoresProblem) -> float:
    """How many deviations the lags run to."""
    for_drift = 0.5 if not problem.noise.are_experts else 0.0
    if not problem.loss.facts.is_default:
        return 5.0 + for_drift
    # With these losses a far boundary matters only to a sheep that gets there and comes back.
    if problem.rate is None:
        return 3.3 + for_drift
    # A random horizon has a longer tail. Many experts have a coarse grid, whose error is greater than the boundary's.
    return 4.6 if problem.dimension <= 5 else 4.0
