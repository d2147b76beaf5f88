"""A game of many classes: its rounds, and its limit.

In the rounds a state is the rivals' votes, and the true class has all the rest. In the limit it is the rivals' lags,
and the true class's lead over the best of them.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.problem import ScoresProblem
from jaxdrift._core.rounds_potential import losses_at
from jaxdrift._numerics.arrays import Count, Flag, Point, Scalar, Values, real
from jaxdrift._numerics.checks import Check, Status
from jaxdrift._numerics.failures import non_negative
from jaxdrift._numerics.linear import combine, total
from jaxdrift.games._hamiltonian import Hamiltonian
from jaxdrift.solvers._symmetric.limit import ANSWERING, LimitPlan, LimitStep, OnGrid, cell_means
from jaxdrift.solvers._symmetric.rounds import SortedPlan, SortedPotential, Step, WholeScores
from jaxdrift.solvers._symmetric.states import Lags, Potentials, Ranks, Votes, in_blocks, look_up, scores_of, within


def _round(problem: ScoresProblem, own: Values, rises: Values, squares: Values) -> Values:
    """The round (5). A vote for the true class leads to the potential `own`, and one for a rival to a rise above that.
    It takes the sum over the rivals of those `rises`, and that of their `squares`."""
    size = problem.norm.of_sums(-rises, squares, problem.dimension)  # type: ignore[attr-defined]
    return own + rises / problem.dimension - problem.scheduled_delta.peak() * size


class ClassesPotential(SortedPotential):
    plan: "ClassesPlan" = eqx.field(static=True)

    def is_solved(self, scores: WholeScores, played: Count) -> Flag:
        spare = played - scores.sum(dtype=jnp.int32)
        return (spare >= 0) & (spare % len(scores) == 0)

    def sorted_scores(self, played: int) -> Int[Array, "states d"]:
        return self.plan.scores(jnp.arange(int(self.plan.states.count(played)), dtype=jnp.int32), played)

    def following(self, scores: WholeScores, played: Count) -> Float[Array, " classes"]:
        """The potential after a vote for each class."""
        # The votes are the scores plus the constant that makes them add up to the rounds played.
        states, rivals = self.plan.states, scores[1:] + (played - scores.sum(dtype=jnp.int32)) // len(scores)
        entries = list(jnp.sort(rivals, descending=True)[: states.length])
        ranks = jnp.stack(states.after_a_vote(entries))
        ahead = (jnp.stack(entries)[None] > rivals[:, None]).sum(1, dtype=jnp.int32)
        return look_up(self.potentials, self.offset(played) + jnp.append(states.rank(entries), look_up(ranks, ahead)))

    def before_round(self, scores: WholeScores, played: Count) -> Scalar:
        following = self.following(scores, played)
        rises = following[1:] - following[0]
        return _round(self.problem, following[0], rises.sum(), (rises * rises).sum())

    def weights(self, point: Point, time: Scalar) -> Point:
        following = self.following(*self.locate(point, time))
        rises = following - following[0]
        return (rises.mean() - rises) / self.problem.noise.unit

    def probabilities(self, point: Point, time: Scalar) -> Float[Array, " classes"]:
        return chances_against(self.problem, self.weights(point, time))


def chances_against(problem: ScoresProblem, weights: Point) -> Float[Array, " classes"]:
    """The chance of each vote with which the adversary just meets constraint (1)."""
    chances = 1 / problem.dimension + problem.scheduled_delta.peak() * problem.norm.gradient(weights)
    return non_negative(chances)


@dataclasses.dataclass(frozen=True)
class ClassesPlan(SortedPlan):
    kind: ClassVar = ClassesPotential

    @functools.cached_property
    def states(self) -> Votes:
        """No more rivals than rounds can have a vote."""
        return Votes(min(self.dimension - 1, self.rounds), self.rounds)

    def states_after(self, played: int) -> float:
        return self.states.count(played + 1)

    @property
    def neighbours(self) -> int:
        return self.states.length

    def scores(self, ranks: Ranks, played: int) -> Int[Array, "states d"]:
        votes = self.states.entries(ranks)
        return jnp.pad(jnp.stack([played - total(votes), *votes], 1), ((0, 0), (0, self.dimension - 1 - len(votes))))

    def prepare(self, problem: ScoresProblem) -> tuple[Potentials, Step]:
        def of_states(ranks: Ranks) -> tuple[Potentials, list[Ranks]]:
            scores = self.scores(ranks, self.rounds)
            losses = losses_at(problem, real(scores) * problem.noise.unit)
            return losses, self.states.after_a_vote(list(scores.T[1 : 1 + self.neighbours]))

        losses, neighbours = in_blocks(of_states, int(self.states.count(self.rounds)), self.dimension)
        # The last rival in a list has no vote before the last round, and stands for all that are not listed.
        counts = [1] * (self.neighbours - 1) + [self.dimension - self.neighbours]

        def step(later: Potentials, played: Array) -> Potentials:
            rises = [look_up(later, ranks[: len(later)]) - later for ranks in neighbours]
            return _round(problem, later, combine(counts, rises), combine(counts, [rise * rise for rise in rises]))

        return losses, step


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

    def prepare(self, problem: ScoresProblem, largest: int, spacing: Scalar | float) -> tuple[OnGrid, LimitStep, Lags]:
        rivals, leads = problem.dimension - 1, np.arange(-largest, largest + 1.0)
        states = Lags(rivals - 1, largest + 1)
        count = states.count(largest)

        def losses_of(ranks: Ranks) -> OnGrid:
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
        diffusivity = jnp.full(1, 1 / (2 * problem.dimension * spacing**2))
        hamiltonian = Hamiltonian(diffusivity, problem.scheduled_delta.peak(), problem.norm)

        def step(values: OnGrid, duration: Scalar) -> OnGrid:
            padded = jnp.pad(values, ((0, 0), (1, 1)), mode="edge")
            copies = jnp.concatenate([padded[:, 2:], values, padded[:, :-2]])
            pairs = [(padded[:, 2:], padded[:, :-2])]
            pairs += [(look_up(copies, rows[j]), look_up(copies, rows[rivals + j])) for j in range(rivals)]
            slopes = [(up - down) / (2 * spacing) for up, down in pairs]
            laplacian = total((up + down) - 2 * values for up, down in pairs)
            return values + duration * hamiltonian(slopes, [laplacian])

        return losses, step, states


def _rivals(states: Lags, ranks: Ranks) -> list[Ranks]:
    return scores_of(states.entries(ranks)) if states.length else [0 * ranks]
