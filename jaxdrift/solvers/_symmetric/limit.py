"""The limit of a symmetric game, by centred steps on several grids of sorted scores, extrapolated."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import ClassVar, Generic

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.loop import march, rule_at
from jaxdrift._core.plan import MOST_UPDATES, Plan, check_memory, too_large
from jaxdrift._core.potential import Request
from jaxdrift._core.timetable import snapshot_thetas
from jaxdrift._numerics.arrays import Point, Scalar, float_type, gigabytes_of, real
from jaxdrift._numerics.checks import Check, GameError, Status
from jaxdrift._numerics.failures import without_derivative
from jaxdrift._numerics.linear import total
from jaxdrift.games._symmetric import Experts, Multiclass, SymmetricGame
from jaxdrift.losses._scores import NotLeading
from jaxdrift.solvers._symmetric.limit_potential import ANSWERING, Level, SortedGridField
from jaxdrift.solvers._symmetric.rounds import GameType
from jaxdrift.solvers._symmetric.states import (
    Lags,
    Ranks,
    after_gains,
    excess_losses,
    extended,
    gains,
    in_blocks,
    look_up,
    scores_of,
    within,
)

Values = Float[Array, "states leads"]
Step = Callable[[Values, Scalar], Values]

# The levels' cells, in proportion to the finest one's.
_LEVELS = (0.45, 0.6, 0.8, 1.0)


@dataclasses.dataclass(frozen=True)
class LimitPlan(Plan[GameType, None], Generic[GameType]):
    """Lengths are in deviations of the difference of two scores. The finest grid has `resolution` cells to one, and
    lags run up to `reach` of them."""

    request: Request
    dimension: int
    resolution: float
    reach: float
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
    def deviation(self, game: GameType) -> Scalar | float: ...

    @abc.abstractmethod
    def prepare(self, game: GameType, largest: int, spacing: Scalar | float) -> tuple[Values, Step, Lags]:
        """The loss, the step that takes a duration, and the states."""

    @abc.abstractmethod
    def boundary_error(self, game: GameType) -> Scalar | float:
        """As a share of the loss's range. No comparison of levels shows it."""

    @functools.cached_property
    def thetas(self) -> tuple[float, ...]:
        return snapshot_thetas(self.request, 3)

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
        return math.ceil(max(self.reach * resolution, self.request.region * resolution + 4 * bool(self.request.region)))

    def survey(self, game: GameType) -> None:
        return None

    def _work(self) -> Float[np.ndarray, " levels"]:
        return np.array(
            [
                float(min(math.prod(self.shape(self.largest(each))), 1e200)) * self.counts(each).sum()
                for each in self.resolutions
            ]
        )

    def updates(self, game: GameType) -> float:
        return self._work().sum()

    @property
    def gigabytes(self) -> float:
        states, leads, neighbours = (min(size, 1e100) for size in self.shape(self.largest(self.resolution) + 1))
        return 1.5 * (gigabytes_of(states * leads * (8 + 2 * len(self.thetas))) + 4e-9 * states * neighbours)

    @property
    def reverse_mode_refusal(self) -> GameError | None:
        states, leads, neighbours = self.shape(self.largest(self.resolution))
        needed = self.gigabytes + gigabytes_of(
            states * leads * (2 * math.sqrt(self.counts(self.resolution).sum()) + neighbours)
        )
        remedy = "use fewer points, or forward mode"
        return (
            None
            if needed <= self.memory_limit
            else too_large("this game's gradient", needed, self.memory_limit, remedy)
        )

    def check_size(self, game: GameType) -> None:
        remedy = "use fewer points, times or scores, or a smaller region"
        remedy += ", or solvers.Sampled()" if isinstance(game, Multiclass) else ""
        check_memory(self.gigabytes, self.memory_limit, remedy)
        if self.updates(game) > MOST_UPDATES:
            raise GameError(f"this game needs over {MOST_UPDATES:.0e} updates; {remedy}", Status.TOO_LARGE)

    def run(self, game: GameType, survey: None) -> SortedGridField:
        thetas, deviation, levels = jnp.asarray(self.thetas, float), self.deviation(game), []
        if game._rate is not None:
            thetas = jnp.minimum(thetas, jax.lax.stop_gradient(self.lifetimes / jnp.maximum(game._rate, 1)))
        for resolution in self.resolutions:
            losses, step, states = self.prepare(game, self.largest(resolution), deviation / resolution)
            keep = np.cumsum(counts := self.counts(resolution))
            durations = jnp.diff(thetas, prepend=0.0) / np.maximum(counts, 1.0)

            def back(values: Values, done: Array) -> Values:
                return step(values, rule_at(durations, keep, done))  # noqa: B023

            levels.append(Level(march(back, losses, keep.tolist()), deviation / resolution, states))
        central = jax.lax.stop_gradient(losses[: states.count(math.ceil(self.resolution))])
        size = central.max() - central.min()
        of_jumps = (
            self.jump_shift / self.resolution * jnp.ptp(jax.lax.stop_gradient(losses)) if may_hide_jump(game) else 0
        )
        return SortedGridField(
            game=game,
            request=self.request,
            points=self.largest(self.resolution) + 1,
            deviation=deviation,
            levels=tuple(levels),
            thetas=self.thetas,
            resolutions=self.resolutions,
            is_finite=jnp.isfinite(losses).all(),
            unseen_error=(1e-6 + self.boundary_error(game)) * size + of_jumps,
        )


@dataclasses.dataclass(frozen=True)
class ExpertsLimit(LimitPlan[Experts]):
    """∂φ/∂θ = ½ max over sets S of vᵀ∇²φ v, for v = 1_S − ½."""

    # The adversary stops sheep just beyond a jump, and the grid has them cross all of its cell first.
    jump_shift: ClassVar = 1.5

    @property
    def steps_per_cell(self) -> float:
        """The walk rests half of the time, or its parity would spoil the series in h²."""
        return 2

    def shape(self, largest: int) -> tuple[int, int, int]:
        return math.comb(largest + self.dimension - 1, self.dimension - 1), 1, 2**self.dimension - 2

    def deviation(self, game: Experts) -> Scalar | float:
        return 1.0 if game._rate is None else jax.lax.stop_gradient(jnp.maximum(game._rate, 1) ** -0.5)

    def boundary_error(self, game: Experts) -> float:
        """With stopping, it falls only exponentially."""
        return math.exp(-self.lifetimes) / 4 + 2 * math.exp(-(8**0.5) * self.reach) if self.lifetimes else 0.0

    def prepare(self, game: Experts, largest: int, spacing: Scalar | float) -> tuple[Values, Step, Lags]:
        states, outcomes = Lags(game.count - 1, largest + 1), gains(game.count)
        count, sets = states.count(largest), outcomes[1 : len(outcomes) // 2]
        losses = excess_losses(functools.partial(cell_means, game, spacing), states, states.count(largest + 1), spacing)
        nearest = in_blocks(lambda ranks: within(states, states.entries(ranks), largest), len(losses), game.count)
        pairs = after_gains(states, count, sets), after_gains(states, count, 1 - sets)

        def step(values: Values, duration: Scalar) -> Values:
            later = extended(here := values[:, 0], losses, nearest)

            def widest(most: Array, pair: tuple[Ranks, Ranks]) -> tuple[Array, None]:
                return jnp.maximum(most, look_up(later, pair[0]) + look_up(later, pair[1])), None

            most = jax.lax.scan(widest, 2 * here, pairs, unroll=min(len(sets), 8))[0]
            here += duration / spacing**2 * (most / 2 - here)
            if game._rate is not None:
                here -= jnp.expm1(-game._rate * duration) * (losses[:count] - here)
            return here[:, None]

        return losses[:count, None], step, states


@dataclasses.dataclass(frozen=True)
class ClassesLimit(LimitPlan[Multiclass]):
    """∂φ/∂θ = Σⱼ ∂ⱼ²φ/2k − δ‖−∇φ‖."""

    jump_shift: ClassVar = 0.02

    @property
    def steps_per_cell(self) -> float:
        """A quarter more than is stable, which damps the sawtooth."""
        return 1.25 * self.dimension / 2

    def shape(self, largest: int) -> tuple[int, int, int]:
        rows = math.comb(largest + self.dimension - 2, self.dimension - 2)
        return rows, 2 * largest + 1, 2 * self.dimension

    def deviation(self, game: Multiclass) -> float:
        return math.sqrt(2 / self.dimension)

    def checks(self, game: Multiclass, survey: None) -> Iterator[Check]:
        # The Péclet number of the answer's coarsest grid is at most 1.
        excess = 2 * game.delta / self.deviation(game) / self.resolutions[-ANSWERING]
        yield Check(
            excess <= 1,
            lambda: (
                f"delta is too large for this grid; pass solvers.HighOrder(points="
                f"{math.ceil(1.1 * float(excess) * self.resolution * self.reach) + 1}) or more"
            ),
            Status.GRID_TOO_COARSE,
        )
        yield Check(
            self._clearance(game) >= 2.5,
            lambda: "delta takes the sheep too near the edge of the grid; solve with a larger region, or discretize",
        )

    def _clearance(self, game: Multiclass) -> Scalar:
        """The deviations of noise that take a sheep to where the boundary can change its loss."""
        if type(game.loss) is NotLeading:
            return jnp.asarray(2 * self.reach - self.request.region)
        return self.reach - game.delta / self.deviation(game)

    def boundary_error(self, game: Multiclass) -> Scalar:
        return jnp.exp(-(self._clearance(game) ** 2) / 2) / self._clearance(game)

    def prepare(self, game: Multiclass, largest: int, spacing: Scalar | float) -> tuple[Values, Step, Lags]:
        rivals, leads = game.classes - 1, np.arange(-largest, largest + 1.0)
        states = Lags(rivals - 1, largest + 1)
        count = states.count(largest)

        def losses_of(ranks: Ranks) -> Values:
            scores = jnp.broadcast_arrays(leads[None], *(real(each)[:, None] for each in _rivals(states, ranks)))
            return cell_means(game, spacing, jnp.stack(scores, -1) * spacing)

        losses = in_blocks(losses_of, count, len(leads) * game.classes)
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
            spreading = total((up + down) - 2 * values for up, down in pairs) / (2 * game.classes * spacing**2)
            norm = game.norm._of([(down - up) / (2 * spacing) for up, down in pairs])
            return values + duration * (spreading - game.delta * norm)

        return losses, step, states


def _rivals(states: Lags, ranks: Ranks) -> list[Ranks]:
    return scores_of(states.entries(ranks)) if states.length else [0 * ranks]


Losses = Float[Array, "*nodes"]


def cell_means(game: SymmetricGame, spacing: Scalar | float, scores: Float[Array, "*nodes d"]) -> Losses:
    """The mean of the loss over the cell around each node. One that cannot jump is just read there."""
    *jumps_in_arrays, jumps = game._loss._dependence(count := game.dimension).jumps
    if not jumps:
        return game._loss._sample(scores)
    # On a lattice rule of prime size the differences of two scores are evenly spread. Its points are tilted off the
    # ties, and their opposites then share a tie evenly.
    size = 127 if game._loss._may_hide_breaks else 17
    turns = np.arange(size)[:, None] * np.array([pow(29, score, size) for score in range(count)])[None] % size
    half = (turns + 0.5 + 1e-2 * np.arange(count)[None]) / size - 0.5
    offsets = np.concatenate([half, -half])

    def add_sample(sums: Losses, offset: Point) -> tuple[Losses, None]:
        return sums + game._loss._sample(scores + jnp.broadcast_to(offset * spacing, scores.shape)), None

    sums = jax.lax.scan(add_sample, jnp.zeros(scores.shape[:-1]), jnp.asarray(offsets, float_type()))[0]
    # Samples miss the motion of a jump.
    moving = [leaf for leaf, moves in zip(jax.tree.leaves(game._loss), jumps_in_arrays, strict=True) if moves]
    return sums / len(offsets) + (without_derivative(moving) if moving else 0)


def may_hide_jump(game: SymmetricGame) -> bool:
    return game._loss._may_hide_breaks and game._loss._dependence(game.dimension).jumps[-1]
