"""The rounds of a game of many classes. A state is the rivals' votes, and the true class has all the rest."""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdrift._core.problem import ScoresProblem
from jaxdrift._core.rounds_potential import losses_at
from jaxdrift._numerics.arrays import Count, Flag, Point, Scalar, Values, real
from jaxdrift._numerics.failures import non_negative
from jaxdrift._numerics.linear import combine, total
from jaxdrift.solvers._symmetric.rounds import SortedPlan, SortedPotential, Step, WholeScores
from jaxdrift.solvers._symmetric.states import Potentials, Ranks, Votes, in_blocks, look_up


def before_vote(problem: ScoresProblem, own: Values, rises: list[Values], counts: list[int]) -> Values:
    """The round (5). A vote for the true class leads to `own`, and one for `counts[j]` rivals to `rises[j]` more."""
    return _round(problem, own, combine(counts, rises), combine(counts, [rise * rise for rise in rises]))


def _round(problem: ScoresProblem, own: Values, rises: Values, squares: Values) -> Values:
    """From the sums over the rivals of the rises, and of their squares."""
    size = problem.norm.of_sums(-rises, squares, problem.dimension)  # type: ignore[attr-defined]
    return own + rises / problem.dimension - problem.scheduled_delta.peak() * size


@dataclasses.dataclass(frozen=True)
class ClassesPlan(SortedPlan):
    @functools.cached_property
    def states(self) -> Votes:
        """No more rivals than rounds can have a vote."""
        return Votes(min(self.dimension - 1, self.rounds), self.rounds)

    def states_after(self, played: int) -> float:
        return self.states.count(played + 1)

    @property
    def neighbours(self) -> int:
        return self.states.length

    @property
    def work_per_state(self) -> float:
        return self.neighbours

    def scores(self, ranks: Ranks, played: int) -> Int[Array, "states d"]:
        votes = self.states.entries(ranks)
        return jnp.pad(jnp.stack([played - total(votes), *votes], 1), ((0, 0), (0, self.dimension - 1 - len(votes))))

    def prepare(self, problem: ScoresProblem) -> tuple[Potentials, Callable[[int], Step], Flag]:
        def of_states(ranks: Ranks) -> tuple[Potentials, list[Ranks]]:
            scores = self.scores(ranks, self.rounds)
            losses = losses_at(problem, real(scores) * problem.noise.unit)
            return losses, self.states.after_a_vote(list(scores.T[1 : 1 + self.neighbours]))

        losses, neighbours = in_blocks(of_states, int(self.states.count(self.rounds)), self.dimension)
        # The last rival in a list has no vote before the last round, and stands for all that are not listed.
        counts = [1] * (self.neighbours - 1) + [self.dimension - self.neighbours]

        def step_for(size: int) -> Step:
            own = [ranks[:size] for ranks in neighbours]
            return lambda later, _: before_vote(
                problem, later, [look_up(later, ranks) - later for ranks in own], counts
            )

        return losses, step_for, jnp.isfinite(losses).all()

    def solved(self, problem: ScoresProblem, potentials: Potentials) -> "ClassesPotential":
        return ClassesPotential(problem, self.request, potentials, self)


class ClassesPotential(SortedPotential):
    plan: ClassesPlan = eqx.field(static=True)

    def _votes(self, scores: WholeScores, played: Count) -> WholeScores:
        """With the constant that makes them add up to the rounds played."""
        return scores + (played - scores.sum(dtype=jnp.int32)) // len(scores)

    def is_solved(self, scores: WholeScores, played: Count) -> Flag:
        spare = played - scores.sum(dtype=jnp.int32)
        return (spare >= 0) & (spare % len(scores) == 0)

    def sorted_scores(self, played: int) -> Int[Array, "states d"]:
        return self.plan.scores(jnp.arange(int(self.plan.states.count(played)), dtype=jnp.int32), played)

    def following(self, scores: WholeScores, played: Count) -> Float[Array, " classes"]:
        """The potential after a vote for each class."""
        states, rivals = self.plan.states, self._votes(scores, played)[1:]
        entries = list(jnp.sort(rivals, descending=True)[: states.length])
        ranks = jnp.stack(states.after_a_vote(entries))
        ahead = (jnp.stack(entries)[None] > rivals[:, None]).sum(1, dtype=jnp.int32)
        return look_up(self.potentials, self.offset(played) + jnp.append(states.rank(entries), look_up(ranks, ahead)))

    def before_round(self, scores: WholeScores, played: Count) -> Scalar:
        rises = (following := self.following(scores, played))[1:] - following[0]
        return _round(self.problem, following[0], rises.sum(), (rises * rises).sum())

    def weights(self, point: Point, time: Scalar) -> Point:
        rises = (following := self.following(*self.locate(point, time))) - following[0]
        return (rises.mean() - rises) / self.problem.noise.unit

    def probabilities(self, point: Point, time: Scalar) -> Float[Array, " classes"]:
        return chances_against(self.problem, self.weights(point, time))


def chances_against(problem: ScoresProblem, weights: Point) -> Float[Array, " classes"]:
    """The chance of each vote with which the adversary just meets constraint (1)."""
    chances = 1 / problem.dimension + problem.scheduled_delta.peak() * problem.norm.gradient(weights)
    return non_negative(chances)
