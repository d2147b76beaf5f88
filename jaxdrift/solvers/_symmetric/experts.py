"""A game of experts: its rounds, and its limit. A state is how far each expert lags behind the leader.

In a round each state is a small linear program, which finds the best law with equal mean gains.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.envelope import Support, best_fair_draw, support_of_rows
from jaxdrift._core.problem import ScoresProblem
from jaxdrift._core.rounds_potential import early_losses, with_stopping
from jaxdrift._numerics.arrays import Count, Flag, Point, Scalar, real
from jaxdrift._numerics.failures import non_negative, without_derivative
from jaxdrift.games._noise import gains
from jaxdrift.solvers._symmetric.limit import LimitPlan, LimitStep, OnGrid, cell_means
from jaxdrift.solvers._symmetric.rounds import SortedPlan, SortedPotential, Step, WholeScores
from jaxdrift.solvers._symmetric.states import (
    Lags,
    Potentials,
    Ranks,
    in_blocks,
    look_up,
    scores_of,
    within,
)
from jaxdrift.steps._draws import MOST_SUBSETS
from jaxdrift.steps._lattice import Lattice

Rows = Float[Array, "states outcomes"]


class GainLattice(Lattice):
    """Each gain less the first expert's. A gain for all is the same step as a gain for none, and is left out."""

    @classmethod
    def of(cls, following: Rows) -> "GainLattice":
        """For rows with an entry for each outcome but a gain for all."""
        count = following.shape[1].bit_length()
        outcomes = gains(count)[:-1]
        return cls(tuple(map(tuple, (outcomes[:, 1:] - outcomes[:, :1] + 1).tolist())), (1.0,) * (count - 1))

    @property
    def simplices(self) -> np.ndarray:
        """A gain for one expert, drawn evenly, is a fair law to begin from."""
        return 2 ** np.arange(self.dimension + 1)[None]


def _best_law(following: Rows) -> Support:
    lattice = GainLattice.of(following)
    return support_of_rows(lattice, following, jnp.ones((len(following), lattice.dimension)))


@jax.custom_jvp
def best_mean(following: Rows) -> Potentials:
    """The highest mean that a fair law gives. Few experts have few enough vertices to try them all."""
    lattice = GainLattice.of(following)
    if lattice.subsets <= MOST_SUBSETS:
        return best_fair_draw(lattice, list(following.T))
    return _best_law(following).height


@best_mean.defjvp
def _best_mean_tangent(primals: tuple[Rows], tangents: tuple[Rows]) -> tuple[Potentials, Potentials]:
    # The envelope theorem.
    return best_mean(*primals), (_best_law(*primals).chances * tangents[0]).sum(1)


def _excess_losses(
    loss: Callable[[Float[Array, "states d"]], Potentials], states: Lags, count: int, unit: Scalar | float
) -> Potentials:
    """The loss less the mean score, in the first so many states.

    Every law of the adversary's gives all experts the same mean gain. So φ less the mean score depends on the lags
    alone, and is a plain mean over the next round's. That is what the arrays of a game of experts hold.
    """

    def of_states(ranks: Ranks) -> Potentials:
        scores = real(jnp.stack(scores_of(states.entries(ranks)), 1)) * unit
        return loss(scores) - scores.mean(1)

    return in_blocks(of_states, count, states.length + 1)


def _after_gains(
    states: Lags, count: int, outcomes: Int[np.ndarray, "outcomes experts"]
) -> Int[Array, "outcomes states"]:
    """The ranks after each of these gains, for the experts from the leader down."""
    scores = scores_of(in_blocks(states.entries, count, states.length))
    return jax.lax.map(
        lambda gain: states.rank(states.of_scores([a + b for a, b in zip(scores, gain, strict=True)])), outcomes
    )


def _extended(potentials: Float[Array, " kept"], losses: Potentials, nearest: Ranks) -> Potentials:
    """An expert who is far enough behind changes φ only as he changes the loss."""
    return look_up(potentials, nearest) + (losses - look_up(losses, nearest))


class ExpertsPotential(SortedPotential):
    plan: "ExpertsPlan" = eqx.field(static=True)

    def is_solved(self, scores: WholeScores, played: Count) -> Flag:
        is_alike = self.plan.prunes & (self.plan.rounds - played <= played + self.plan.margin)
        return (scores.max() <= played + self.plan.margin) | is_alike

    def sorted_scores(self, played: int) -> Int[Array, "states d"]:
        states = Lags(self.problem.dimension - 1, played + self.plan.margin)
        scores = jnp.stack(scores_of(states.entries(jnp.arange(states.count(states.largest), dtype=jnp.int32))), 1)
        return scores - scores[:, -1:]

    def following(self, scores: WholeScores, played: Count) -> Rows:
        """The potential less the mean score, after each outcome but a gain for all."""
        states = self.plan.states
        lags = states.of_scores(list((scores[None] + gains(len(scores))[:-1]).T))
        if not self.plan.prunes:
            return look_up(self.potentials, self.offset(played) + states.rank(lags))[None]
        left = self.plan.rounds - 1 - played
        beyond = real(jnp.maximum(jnp.stack(lags) - left, 0).sum(0)) * (self.problem.noise.unit / len(scores))
        return (look_up(self.potentials, self.offset(played) + within(states, lags, left)) + beyond)[None]

    def _stop_and_go_on(self, scores: WholeScores, played: Count) -> tuple[Scalar, Scalar]:
        point = real(scores) * self.problem.noise.unit
        return early_losses(self.problem, point, played), best_mean(self.following(scores, played))[0] + point.mean()

    def before_round(self, scores: WholeScores, played: Count) -> Scalar:
        return with_stopping(self.problem, *self._stop_and_go_on(scores, played))

    def stops(self, point: Point, time: Scalar) -> Scalar:
        if not self.problem.adversary_stops:
            return super().stops(point, time)
        return real(jnp.greater(*self._stop_and_go_on(*self.locate(point, time))))

    def weights(self, point: Point, time: Scalar) -> Point:
        scores, played = self.locate(point, time)
        following = self.following(scores, played)
        slopes = _best_law(following).slopes[0] / self.problem.noise.unit
        chances = 1 / len(scores) + jnp.append(-slopes.sum(), slopes)
        # Many weights may be best. Their mean over experts that tie is one of them.
        ties = real(scores[None] == scores[:, None])
        # The linear program gives no derivative, so that is NaN rather than 0.
        return without_derivative(following) - (ties * chances[None]).sum(1) / ties.sum(1)

    def probabilities(self, point: Point, time: Scalar) -> Float[Array, " outcomes"]:
        return jnp.append(non_negative(_best_law(self.following(*self.locate(point, time))).chances[0]), 0)


@dataclasses.dataclass(frozen=True)
class ExpertsPlan(SortedPlan):
    """If it `prunes`, the loss is the best score, and experts who can no longer catch up are all alike."""

    prunes: bool
    kind: ClassVar = ExpertsPotential

    @property
    def margin(self) -> int:
        """How much further behind than sheep can be the region reaches. A score's deviation is ½√T."""
        return math.ceil(self.request.region * math.sqrt(self.rounds) / 2)

    def largest_lag(self, played: int) -> int:
        return min(played + self.margin, self.rounds - played) if self.prunes else played + self.margin

    @functools.cached_property
    def states(self) -> Lags:
        return Lags(self.dimension - 1, max(map(self.largest_lag, range(self.rounds))) + 2)

    def states_after(self, played: int) -> int:
        return math.comb(self.largest_lag(played) + self.dimension, self.dimension - 1)

    @property
    def neighbours(self) -> int:
        return 2**self.dimension - 1

    @property
    def work_per_state(self) -> float:
        return self.neighbours * self.dimension**2

    def prepare(self, problem: ScoresProblem) -> tuple[Potentials, Step]:
        states, count = self.states, self.states.count(self.states.largest - 1)

        def losses_after(played: Count, size: int) -> Potentials:
            loss = functools.partial(early_losses, problem, played=played)
            return _excess_losses(loss, states, size, problem.noise.unit)

        losses = losses_after(self.rounds, count)
        neighbours = _after_gains(states, count, gains(problem.dimension)[:-1]).T
        lags = in_blocks(states.entries, count, states.length)

        def step(later: Potentials, played: Array) -> Potentials:
            size = len(later)
            if self.prunes:
                left = (self.rounds - 1 - played).astype(jnp.int32)
                later = _extended(later, losses[:size], within(states, [lag[:size] for lag in lags], left))
            going_on = in_blocks(
                lambda ranks: best_mean(look_up(later, look_up(neighbours, ranks))), size, self.neighbours
            )
            early = losses[:size] if problem.early_loss is None else losses_after(played, size)
            # A loss that is NaN must reach the value, and would lose any comparison.
            return with_stopping(problem, early, going_on) + 0 * jax.lax.stop_gradient(early)

        return losses, step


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

    def prepare(self, problem: ScoresProblem, largest: int, spacing: Scalar | float) -> tuple[OnGrid, LimitStep, Lags]:
        states, outcomes = Lags(problem.dimension - 1, largest + 1), gains(problem.dimension)
        count, sets = states.count(largest), outcomes[1 : len(outcomes) // 2]
        losses = _excess_losses(
            functools.partial(cell_means, problem, spacing), states, states.count(largest + 1), spacing
        )
        nearest = in_blocks(
            lambda ranks: within(states, states.entries(ranks), largest), len(losses), problem.dimension
        )
        pairs = _after_gains(states, count, sets), _after_gains(states, count, 1 - sets)

        def step(values: OnGrid, duration: Scalar) -> OnGrid:
            here = values[:, 0]
            later = _extended(here, losses, nearest)

            def widest(most: Array, pair: tuple[Ranks, Ranks]) -> tuple[Array, None]:
                return jnp.maximum(most, look_up(later, pair[0]) + look_up(later, pair[1])), None

            most = jax.lax.scan(widest, 2 * here, pairs, unroll=min(len(sets), 8))[0]
            here += duration / spacing**2 * (most / 2 - here)
            if problem.rate is not None:
                here -= jnp.expm1(-problem.rate * duration) * (losses[:count] - here)
            return here[:, None]

        return losses[:count, None], step, states
