"""The rounds of a symmetric game on its sorted states, from the last to the first."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdrift._core.loop import march
from jaxdrift._core.plan import MOST_UPDATES, Plan, check_memory, too_large
from jaxdrift._core.potential import Field, Request
from jaxdrift._core.reach import finite_loss
from jaxdrift._core.rounding import after_rounds
from jaxdrift._numerics.arrays import Count, Matrix, Point, Scalar, gigabytes_of, known, real, show
from jaxdrift._numerics.checks import Check, GameError, Status
from jaxdrift._numerics.linear import dot
from jaxdrift.games._symmetric import SymmetricGame
from jaxdrift.solvers._symmetric.states import MOST_STATES

GameType = TypeVar("GameType", bound=SymmetricGame)
Potentials = Float[Array, " states"]
Scores = Int[Array, " d"]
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
class SortedPlan(Plan[GameType, None]):
    rounds: int
    dimension: int
    request: Request
    memory_limit: float

    @abc.abstractmethod
    def states_after(self, played: int) -> float:
        """How many states the round after this many reads."""

    @property
    @abc.abstractmethod
    def work_per_state(self) -> float: ...

    @property
    @abc.abstractmethod
    def neighbours(self) -> int:
        """The width of the table of neighbours."""

    @abc.abstractmethod
    def prepare(self, game: GameType) -> tuple[Potentials, Callable[[int], Step], Bool[Array, ""]]:
        """The final potentials; the round for arrays of a given size; and whether the loss is finite."""

    @abc.abstractmethod
    def field(self, game: GameType, potentials: Potentials, is_finite: Bool[Array, ""]) -> "SortedField": ...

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

    @property
    def kept(self) -> tuple[int, ...]:
        return tuple(range(self.rounds + 1) if self.request.times == "all" else map(int, self.request.times))

    def _kept_in(self, run: RoundRange) -> list[int]:
        return [played for played in reversed(self.kept) if run.first <= played <= run.last]

    @functools.cached_property
    def offsets(self) -> tuple[int, ...]:
        """Where the potentials that follow each kept round begin."""
        sizes = [run.states for run in self.runs for _ in self._kept_in(run)]
        return tuple(reversed([0, *itertools.accumulate(sizes)][:-1]))

    def survey(self, game: GameType) -> None:
        return None

    def updates(self, game: GameType) -> float:
        return self._needed.sum() * self.work_per_state

    @property
    def gigabytes(self) -> float:
        kept = _SAME_LOOP * self._needed[[played for played in self.kept if played < self.rounds]].sum()
        return gigabytes_of(3 * self._needed.max() + kept) + 8e-9 * self.neighbours * self._needed.max()

    @property
    def reverse_mode_refusal(self) -> GameError | None:
        """A run keeps about twice the square root of its rounds, and a round the potential at each neighbour."""
        checkpoints = sum(2 * math.sqrt(run.last - run.first + 1) * run.states for run in self.runs)
        needed = self.gigabytes + gigabytes_of(checkpoints + min(self.neighbours, 32) * self._needed.max())
        remedy = "use fewer rounds, or forward mode"
        return (
            None
            if needed <= self.memory_limit
            else too_large("this game's gradient", needed, self.memory_limit, remedy)
        )

    @property
    def relative_rounding(self) -> float:
        return after_rounds(self.rounds)

    def check_size(self, game: GameType) -> None:
        if self.rounds > MOST_ROUNDS:
            raise GameError(
                f"rounds = {self.rounds:,} is over the limit of {MOST_ROUNDS:,} for this game", Status.TOO_LARGE
            )
        states = f"it has {self._needed.max():.3g} states in a round, so use fewer rounds or times"
        check_memory(self.gigabytes, self.memory_limit, states)
        if self.updates(game) > MOST_UPDATES or max(self._needed.max(), *self.offsets) > MOST_STATES:
            raise GameError(
                f"this game is over the limit of {MOST_UPDATES:.0e} updates or 2³¹ states; {states}", Status.TOO_LARGE
            )

    def run(self, game: GameType, survey: None) -> "SortedField":
        potentials, step_for, is_finite = self.prepare(game)
        kept: list[Potentials] = []
        for run in self.runs:
            step, stops = step_for(run.states), [run.last - played for played in self._kept_in(run)]

            def back(potentials: Potentials, done: Array, run: RoundRange = run, step: Step = step) -> Potentials:
                return step(potentials, run.last - done)

            potentials = jnp.pad(potentials[: run.states], (0, max(run.states - len(potentials), 0)))
            if stops:
                snapshots = march(back, potentials, [*stops, run.last - run.first + 1])
                kept, potentials = [*kept, snapshots[:-1].ravel()], snapshots[-1]
            else:
                potentials = march(back, potentials, [run.last - run.first + 1])[0]
        return self.field(game, jnp.concatenate(kept), is_finite)


class SortedField(Field, Generic[GameType]):
    """The `potentials` that follow each kept round. A query plays that round itself, in the user's own order."""

    game: GameType
    potentials: Potentials
    is_finite: Bool[Array, ""]
    plan: SortedPlan = eqx.field(static=True)

    @abc.abstractmethod
    def before_round(self, scores: Scores, played: Count) -> Scalar: ...

    @abc.abstractmethod
    def is_solved(self, scores: Scores, played: Count) -> Bool[Array, ""]: ...

    @abc.abstractmethod
    def sorted_scores(self, played: int) -> Int[Array, "states d"]: ...

    def checks(self) -> Iterator[Check]:
        yield finite_loss(self.is_finite)

    def offset(self, played: Count) -> Int[Array, ""]:
        slot = jnp.minimum((np.array(self.plan.kept, np.int32) < played).sum(), len(self.plan.offsets) - 1)
        return jnp.asarray(self.plan.offsets, jnp.int32)[slot]

    def locate(self, point: Point, time: Scalar) -> tuple[Scores, Int[Array, ""]]:
        """Only the differences of the scores need be whole."""
        return jnp.round((point - point.min()) / self.game.unit).astype(jnp.int32), jnp.round(time).astype(jnp.int32)

    def value(self) -> Scalar:
        return self.before_round(jnp.zeros(self.game.dimension, jnp.int32), jnp.zeros((), jnp.int32))

    def potential(self, point: Point, time: Scalar) -> Scalar:
        scores, played = self.locate(point, time)
        potential = self.before_round(scores, played) + self.rise * point.min()
        return jnp.where(played == self.plan.rounds, self.game._losses_at(point), potential)

    @property
    def rise(self) -> int:
        """How much the potential rises when every score rises by 1."""
        return 0

    def drift(self, point: Point, time: Scalar) -> Point:
        return dot(self.probabilities(point, time), jnp.asarray(self.game.steps))

    def diffusion(self, point: Point, time: Scalar) -> Matrix:
        steps = jnp.asarray(self.game.steps)
        return dot(steps.T * self.probabilities(point, time)[None], steps)

    def stops(self, point: Point, time: Scalar) -> Scalar:
        return jnp.zeros(()) if self.game._rate is None else self.game._rate

    def kept_times(self) -> tuple[int, ...]:
        return self.plan.kept

    def extent(self) -> Float[Array, "2 d"]:
        return jnp.zeros((2, self.game.dimension))

    def nodes(self, time: Scalar) -> Float[Array, "states d"]:
        if (played := known(time)) is None:
            raise ValueError("the number of states depends on t, so on_grid needs a t that is not traced")
        return (
            real(self.sorted_scores(int(np.clip(np.round(np.nan_to_num(played)), 0, self.plan.rounds))))
            * self.game.unit
        )

    def query_checks(self, point: Point, time: Scalar, *, move: bool) -> Iterator[Check]:
        (scores, played), rounds = self.locate(point, time), self.plan.rounds
        yield Check(
            (np.array(self.plan.kept, np.int32) == played).any() & (abs(time - real(played)) < 1e-6),
            lambda: (
                f"t = {show(time)} is not a kept round, which are {show(np.array(self.plan.kept))}; "
                "pass times=[...] or times='all' to solve"
            ),
        )
        if move:
            yield Check(played < rounds, lambda: f"no move follows the last round; t must be below {rounds}")
        yield Check(
            abs((point - point.min()) / self.game.unit - real(scores)).max() <= 1e-4,
            lambda: f"the scores {show(point)} must differ by whole multiples of {self.game.unit:.7g}",
        )
        yield Check(
            self.is_solved(scores, played) | (played == rounds),
            lambda: f"no sheep has the scores {show(point)} after {show(played)} round(s); on_grid(t) lists the states",
        )
