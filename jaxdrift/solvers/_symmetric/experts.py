"""The rounds of a game of experts. Each state is a small linear program: the best law with equal mean gains."""

import dataclasses
import functools
import math
from collections.abc import Callable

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
from jaxdrift.solvers._symmetric.rounds import SortedPlan, SortedPotential, Step, WholeScores
from jaxdrift.solvers._symmetric.states import (
    Lags,
    Potentials,
    after_gains,
    excess_losses,
    extended,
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
    def of(cls, count: int) -> "GainLattice":
        outcomes = gains(count)[:-1]
        return cls(tuple(map(tuple, (outcomes[:, 1:] - outcomes[:, :1] + 1).tolist())), (1.0,) * (count - 1))

    @property
    def simplices(self) -> np.ndarray:
        """A gain for one expert, drawn evenly, is a fair law to begin from."""
        return 2 ** np.arange(self.dimension + 1)[None]


def _best_law(following: Rows) -> Support:
    lattice = GainLattice.of(round(math.log2(following.shape[1] + 1)))
    return support_of_rows(lattice, following, jnp.ones((len(following), lattice.dimension)))


@jax.custom_jvp
def best_mean(following: Rows) -> Potentials:
    """The highest mean that a fair law gives. Few experts have few enough vertices to try them all."""
    lattice = GainLattice.of(round(math.log2(following.shape[1] + 1)))
    return (
        best_fair_draw(lattice, list(following.T)) if lattice.subsets <= MOST_SUBSETS else _best_law(following).height
    )


@best_mean.defjvp
def _best_mean_tangent(primals: tuple[Rows], tangents: tuple[Rows]) -> tuple[Potentials, Potentials]:
    # The envelope theorem.
    return best_mean(*primals), (_best_law(*primals).chances * tangents[0]).sum(1)


@dataclasses.dataclass(frozen=True)
class ExpertsPlan(SortedPlan):
    """If it `prunes`, the loss is the best score, and experts who can no longer catch up are all alike."""

    prunes: bool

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

    def prepare(self, problem: ScoresProblem) -> tuple[Potentials, Callable[[int], Step], Flag]:
        states, count = self.states, self.states.count(self.states.largest - 1)

        def losses_after(played: Count, size: int) -> Potentials:
            return excess_losses(
                functools.partial(early_losses, problem, played=played), states, size, problem.noise.unit
            )

        losses, neighbours = (
            losses_after(self.rounds, count),
            after_gains(states, count, gains(problem.dimension)[:-1]).T,
        )
        lags = in_blocks(states.entries, count, states.length)

        def step_for(size: int) -> Step:
            def step(later: Potentials, played: Array) -> Potentials:
                if self.prunes:
                    left = (self.rounds - 1 - played).astype(jnp.int32)
                    later = extended(later, losses[:size], within(states, [lag[:size] for lag in lags], left))
                going_on = in_blocks(
                    lambda ranks: best_mean(look_up(later, look_up(neighbours, ranks))), size, self.neighbours
                )
                early = losses[:size] if problem.early_loss is None else losses_after(played, size)
                # A loss that is NaN must reach the value, and would lose any comparison.
                return with_stopping(problem, early, going_on) + 0 * jax.lax.stop_gradient(early)

            return step

        return losses, step_for, jnp.isfinite(losses).all()

    def solved(self, problem: ScoresProblem, potentials: Potentials) -> "ExpertsPotential":
        return ExpertsPotential(problem, self.request, potentials, self)


class ExpertsPotential(SortedPotential):
    plan: ExpertsPlan = eqx.field(static=True)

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
