"""The rounds of a symmetric game on its sorted states, from the last to the first."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdrift._core.loop import march
from jaxdrift._core.plan import Cost, Plan
from jaxdrift._core.potential import Potential
from jaxdrift._core.problem import Request, ScoresProblem
from jaxdrift._core.reach import finite_loss
from jaxdrift._core.rounding import after_rounds
from jaxdrift._core.rounds_potential import known_round, losses_at, round_checks
from jaxdrift._numerics.arrays import Count, Flag, Matrix, Point, Scalar, gigabytes_of, real, show
from jaxdrift._numerics.checks import Check, GameError, Status
from jaxdrift._numerics.linear import dot
from jaxdrift.games._noise import second_moment
from jaxdrift.solvers._symmetric.states import MOST_STATES, Potentials

WholeScores = Int[Array, " d"]
Step = Callable[[Potentials, Int[Array, ""]], Potentials]

# Arrays have static sizes, so rounds whose states are within this factor, or are very few, share one compiled loop.
_FEW_STATES, _SAME_LOOP = 2**12, 2.0
MOST_ROUNDS = 10**6


class RoundRange(NamedTuple):
    """Rounds from `last` down to `first`, on arrays of this many `states`."""

    last: int
    first: int
    states: int


@dataclasses.dataclass(frozen=True)
class SortedPlan(Plan):
    """The plan of `Recursion` for `dimension` scores. It keeps the potentials that follow each round in `kept`, in a
    potential of its subclass's `kind`."""

    rounds: int
    dimension: int
    request: Request
    kept: tuple[int, ...]
    memory_limit: float
    kind: ClassVar[type["SortedPotential"]]

    @abc.abstractmethod
    def states_after(self, played: int) -> float:
        """How many states the round after this many reads."""

    @property
    @abc.abstractmethod
    def neighbours(self) -> int:
        """The width of the table of neighbours."""

    @property
    def work_per_state(self) -> float:
        return self.neighbours

    @abc.abstractmethod
    def prepare(self, problem: ScoresProblem) -> tuple[Potentials, Step]:
        """The final potentials, and the round. That takes the potentials of the first so many states, and the number
        of rounds played before it."""

    @functools.cached_property
    def _needed(self) -> np.ndarray:
        return np.array([float(min(self.states_after(played), 1e300)) for played in range(self.rounds)])

    @functools.cached_property
    def runs(self) -> tuple[RoundRange, ...]:
        grades = np.floor(
            np.log(np.maximum(self._needed, _FEW_STATES) / self._needed.max()) / math.log(_SAME_LOOP) - 1e-9
        )
        groups = (list(run) for _, run in itertools.groupby(range(self.rounds - 1, -1, -1), grades.__getitem__))
        return tuple(RoundRange(run[0], run[-1], int(self._needed[run].max())) for run in groups)

    def _kept_in(self, run: RoundRange) -> list[int]:
        return [played for played in reversed(self.kept) if run.first <= played <= run.last]

    @functools.cached_property
    def offsets(self) -> tuple[int, ...]:
        """Where the potentials that follow each kept round begin."""
        sizes = [run.states for run in self.runs for _ in self._kept_in(run)]
        return tuple(reversed([0, *itertools.accumulate(sizes)][:-1]))

    @functools.cached_property
    def cost(self) -> Cost:  # type: ignore[override]
        largest = self._needed.max()
        kept = _SAME_LOOP * self._needed[[played for played in self.kept if played < self.rounds]].sum()
        gigabytes = gigabytes_of(3 * largest + kept) + 8e-9 * self.neighbours * largest
        # Reverse mode keeps about twice the square root of a run's rounds, and the potential at each neighbour.
        checkpoints = sum(2 * math.sqrt(run.last - run.first + 1) * run.states for run in self.runs)
        of_gradient = gigabytes + gigabytes_of(checkpoints + min(self.neighbours, 32) * largest)
        updates = self._needed.sum() * self.work_per_state
        return Cost(updates, after_rounds(self.rounds), gigabytes, of_gradient, self.memory_limit, largest, self.rounds)

    def check_size(self) -> None:
        if self.rounds > MOST_ROUNDS:
            raise GameError(
                f"rounds = {self.rounds:,} is over the limit of {MOST_ROUNDS:,} for this game", Status.TOO_LARGE
            )
        if self.states_after(self.rounds - 1) > MOST_STATES**2:
            raise GameError("this game is far over the limit of 2³¹ states; use fewer rounds", Status.TOO_LARGE)
        remedy = f"it has {self.cost.cells:.3g} states in a round, so use fewer rounds or times"
        self.cost.check(remedy)
        if max(self.cost.cells, *self.offsets) > MOST_STATES:
            raise GameError(f"this game is over the limit of 2³¹ states; {remedy}", Status.TOO_LARGE)

    def run(self, problem: ScoresProblem, measured: None) -> tuple["SortedPotential", Iterable[Check]]:
        losses, step = self.prepare(problem)
        potentials, kept = losses, []
        for run in self.runs:

            def back(potentials: Potentials, done: Array, last: int = run.last) -> Potentials:
                return step(potentials, last - done)

            stops = [run.last - played for played in self._kept_in(run)]
            potentials = jnp.pad(potentials[: run.states], (0, max(run.states - len(potentials), 0)))
            snapshots = march(back, potentials, [*stops, run.last - run.first + 1])
            kept.append(snapshots[:-1].ravel())
            potentials = snapshots[-1]
        return self.kind(problem, self.request, jnp.concatenate(kept), self), [finite_loss(jnp.isfinite(losses).all())]


class SortedPotential(Potential):
    """The `potentials` that follow each kept round. A query plays that round itself, in the user's own order."""

    potentials: Potentials
    plan: SortedPlan = eqx.field(static=True)

    @abc.abstractmethod
    def before_round(self, scores: WholeScores, played: Count) -> Scalar:
        """The potential after this many rounds, from those that follow the next."""

    @abc.abstractmethod
    def is_solved(self, scores: WholeScores, played: Count) -> Flag:
        """Whether the potential of these scores is known."""

    @abc.abstractmethod
    def sorted_scores(self, played: int) -> Int[Array, "states d"]:
        """Every state after this many rounds."""

    def offset(self, played: Count) -> Int[Array, ""]:
        slot = jnp.minimum((np.array(self.plan.kept, np.int32) < played).sum(), len(self.plan.offsets) - 1)
        return jnp.asarray(self.plan.offsets, jnp.int32)[slot]

    def locate(self, point: Point, time: Scalar) -> tuple[WholeScores, Int[Array, ""]]:
        """Only the differences of the scores need be whole."""
        scores = (point - point.min()) / self.problem.noise.unit
        return jnp.round(scores).astype(jnp.int32), jnp.round(time).astype(jnp.int32)

    def value(self) -> Scalar:
        return self.before_round(jnp.zeros(self.problem.dimension, jnp.int32), jnp.zeros((), jnp.int32))

    def potential(self, point: Point, time: Scalar) -> Scalar:
        scores, played = self.locate(point, time)
        # The potential of experts rises with all of their scores.
        potential = self.before_round(scores, played) + (point.min() if self.problem.noise.are_experts else 0)
        return jnp.where(played == self.plan.rounds, losses_at(self.problem, point), potential)

    def drift(self, point: Point, time: Scalar) -> Point:
        return dot(self.probabilities(point, time), jnp.asarray(self.problem.noise.steps))

    def diffusion(self, point: Point, time: Scalar) -> Matrix:
        return second_moment(jnp.asarray(self.problem.noise.steps), self.probabilities(point, time))

    def stops(self, point: Point, time: Scalar) -> Scalar:
        return jnp.zeros(()) if self.problem.rate is None else self.problem.rate

    def nodes(self, time: Scalar) -> Float[Array, "states d"]:
        return real(self.sorted_scores(known_round(self.problem, time))) * self.problem.noise.unit

    def query_checks(self, point: Point, time: Scalar, *, move: bool) -> Iterator[Check]:
        scores, played = self.locate(point, time)
        yield from round_checks(self.problem, time, move=move)
        yield Check(
            abs((point - point.min()) / self.problem.noise.unit - real(scores)).max() <= 1e-4,
            lambda: f"the scores {show(point)} must differ by whole multiples of {self.problem.noise.unit:.7g}",
        )
        yield Check(
            self.is_solved(scores, played) | (played == self.plan.rounds),
            lambda: f"no sheep has the scores {show(point)} after {show(played)} round(s); on_grid(t) lists the states",
        )
