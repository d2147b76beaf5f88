"""Games in which the rival classes, or the experts, are all alike."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxdrift._numerics.arrays import Scalar, peek, plain, show
from jaxdrift._numerics.checks import Check, GameError, Status, as_count, as_float, enforce
from jaxdrift._numerics.modules import changed
from jaxdrift.games._coefficients import StoppingLike, as_stopping, chance_in_a_round
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._discrete import within_limit
from jaxdrift.games._noise import Scores
from jaxdrift.losses._base import Loss, LossLike, retimed
from jaxdrift.losses._lowering import checked_loss
from jaxdrift.losses._scores import BestScore, NotLeading, symmetry_checks
from jaxdrift.norms._gauges import PNorm
from jaxdrift.norms._votes import VoteNorm, as_vote_norm

MOST_CLASSES, MOST_EXPERTS = 1000, 14


class SymmetricGame(AbstractGame):
    """Every score begins at 0. `rounds` is None in the limit. A vote or a gain adds `unit` to a score, which is 1
    unless the game was discretized."""

    delta: Scalar
    start: tuple[float, ...] = eqx.field(static=True)  # type: ignore[assignment]
    rounds: int | None = eqx.field(static=True)
    unit: float = eqx.field(static=True)
    # What `symmetry_checks` asks of the loss.
    _symmetry: ClassVar[dict[str, Any]]

    def _set(self, size: int, loss: Loss, rounds: int | None, unit: float) -> None:
        self.start, self.unit, self.loss = (0.0,) * size, unit, loss
        self.running_cost = self.stopping = None
        self.rounds = None if rounds is None else as_count(rounds, "rounds")

    @property
    def dimension(self) -> int:
        """The number of scores."""
        return len(self.start)

    def discretize(self, rounds: int) -> Self:
        """The game of this many rounds that tends to this limit. A vote or a gain is 1/√T, δ is divided by √T, and a
        round ends the game with the chance that the rate `stopping` does in a time of 1/T."""
        if self.rounds is not None:
            raise GameError("this game has rounds already; discretize takes the limit, which is made without them")
        rounds, rate = as_count(rounds, "rounds"), self._rate
        stopping = self.stopping if rate is None else as_float(chance_in_a_round(plain(rate), rounds), "stopping")
        delta = None if self.delta is None else as_float(plain(self.delta) / math.sqrt(rounds), "delta")
        changes = {"delta": delta, "stopping": stopping, "rounds": rounds, "unit": 1 / math.sqrt(rounds)}
        game = changed(self, **changes, loss=retimed(self.loss, 1 / rounds))
        enforce(game._checks())
        return game

    @property
    def steps(self) -> Float[np.ndarray, "k d"]:
        """What a round can add to the scores, in the order of a solution's `probabilities`."""
        return self._noise.steps

    @property
    def _noise(self) -> Scores:
        return Scores(self.dimension, self.unit, are_experts=self.delta is None)

    def _lasting(self, rounds: int, last_round: Scalar | None = None) -> Self:
        if self.rounds is None:
            return self.discretize(rounds)
        return changed(self, rounds=as_count(rounds, "rounds"))

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        # The most that a score can come to; in the limit, that it is likely to.
        reach = 8.0 if self.rounds is None else self.rounds * self.unit
        yield from symmetry_checks(self.loss, self.dimension, **self._symmetry, reach=reach, deadline=self.rounds or 1)


def _as_size(size: int, name: str, most: int) -> int:
    if (size := as_count(size, name, least=2)) > most:
        raise GameError(f"{name} = {size:,} is over the limit of {most:,}", Status.TOO_LARGE)
    return size


class Multiclass(SymmetricGame):
    """What `games.multiclass` returns."""

    norm: VoteNorm
    classes: int = eqx.field(static=True)
    _arguments: ClassVar = ("classes", "delta", "rounds", "loss", "norm", "unit")
    _symmetry: ClassVar = {"fixed": 1, "rise": 0, "alike": "rivals"}

    def __init__(
        self, classes: int, delta: ArrayLike, rounds: int | None, loss: LossLike | None, norm: object, unit: float = 1.0
    ):
        self.classes = _as_size(classes, "classes", MOST_CLASSES)
        if callable(delta) or hasattr(delta, "times"):
            raise GameError("a game of many classes cannot take a delta that varies; give one number")
        self._set(self.classes, checked_loss(NotLeading() if loss is None else loss, self.classes), rounds, unit)
        self.delta, self.norm = as_float(delta, "delta", ndim=(0,)), as_vote_norm(norm)
        enforce(self._checks())

    def _checks(self) -> Iterator[Check]:
        yield from super()._checks()
        if self.rounds is None:
            return
        limit = 1.0 if self.norm.is_edge else 1 / (self.classes - 1)
        yield Check(
            within_limit(peek(self.delta), np.asarray(limit, self.delta.dtype)),
            lambda: (
                f"delta = {show(self.delta)} in a round exceeds δ₀ = {limit:.4g}, the most that votes can drift, so "
                "the game has no value; lower delta"
            ),
            Status.TOO_FEW_ROUNDS,
        )


class Experts(SymmetricGame):
    """What `games.experts` returns."""

    count: int = eqx.field(static=True)
    _arguments: ClassVar = ("count", "rounds", "loss", "stopping", "unit")
    _symmetry: ClassVar = {"fixed": 0, "rise": 1, "alike": "experts"}

    def __init__(
        self,
        count: int,
        rounds: int | None,
        loss: LossLike | None,
        stopping: StoppingLike = None,
        unit: float = 1.0,
    ):
        self.count = _as_size(count, "count", MOST_EXPERTS)
        self._set(self.count, checked_loss(BestScore() if loss is None else loss, self.count), rounds, unit)
        self.stopping = as_stopping(stopping)
        self.delta, self.norm = None, PNorm(1.0)  # type: ignore[assignment]
        enforce(self._checks())


def multiclass(
    classes: int,
    *,
    delta: ArrayLike,
    rounds: int | None = None,
    loss: LossLike | None = None,
    norm: Literal["edge", 2] = "edge",
) -> Multiclass:
    """Boosting with many classes: each round gives one class a vote. The true class has the first score.

    Args:
        classes: How many, up to 1,000.
        delta: The weak learner's edge. With `rounds` it is that of each round.
        rounds: How many; scores are then whole votes. Without, it is the limit, where scores are votes over √T.
        loss: A function of the scores that treats the rivals alike, and ignores a constant added to all. The default
            is 1 unless the true class leads outright.
        norm: "edge", Mukherjee and Schapire's edge over random guessing; or 2, on `steps.regular(classes − 1)`.
    """
    return Multiclass(classes, delta, rounds, loss, norm)


def experts(
    count: int, *, rounds: int | None = None, loss: LossLike | None = None, stopping: StoppingLike = None
) -> Experts:
    """Prediction with expert advice: each round gives each expert a gain of 0 or 1. The value is the minimax regret.

    The weights are −∇φ, as in every game, so they are minus the chances with which to follow the experts.

    Args:
        count: How many experts, up to 14.
        rounds: How many; scores are then whole gains. Without, it is the limit, where scores are gains over √T.
        loss: A function of the scores that treats the experts alike, and rises by c when every score does. The default
            is the best score. It may be a function of `(scores, t)`, where t is when the game ends.
        stopping: The chance that the game ends before each round, or in the limit the rate at which it does. A game
            with rounds also takes "adversary", who may end it at any time.
    """
    return Experts(count, rounds, loss, stopping)
