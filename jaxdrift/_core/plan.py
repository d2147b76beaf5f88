"""A plan: a solver fitted to a game's structure and to a request. Running it makes a field."""

import abc
import math
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxdrift._core.potential import Field, Flow
from jaxdrift._native.target import Target
from jaxdrift._numerics.arrays import Scalar, all_known, eagerly, epsilon, gigabytes_of
from jaxdrift._numerics.checks import Check, GameError, Status
from jaxdrift.games._common import AbstractGame

DEFAULT_MEMORY_LIMIT = 4.0
MOST_UPDATES = 1e13
# Steps are counted in 32 bits.
MOST_STEPS = 2e9

GameType = TypeVar("GameType", bound=AbstractGame)
SurveyType = TypeVar("SurveyType")


class Batch(NamedTuple):
    """The games of one structure that a plan must serve.

    Attributes:
        measure: Gives a hashable function's result for each game, or None if their values are traced.
        varies_noise: Whether their steps or diffusion may differ from those that the plan sees, or be differentiated.
    """

    size: int
    measure: Callable[[Callable[..., Scalar]], np.ndarray | None]
    varies_noise: bool

    @classmethod
    def of(cls, game: AbstractGame) -> "Batch":
        def measure(function: Callable[..., Scalar]) -> np.ndarray | None:
            return None if (values := all_known(game)) is None else np.array([eagerly(_measure, function, values)])

        return cls(1, measure, "diffusion" in game._functions or isinstance(game._noise, jax.core.Tracer))


@jax.jit(static_argnums=0)
def _measure(function: Callable[..., Scalar], game: AbstractGame) -> Scalar:
    return function(game)


class Plan(abc.ABC, Generic[GameType, SurveyType]):
    """It is hashable, and equal plans share a compilation."""

    @abc.abstractmethod
    def survey(self, game: GameType) -> SurveyType:
        """What the plan needs to know of the game's values before it runs; never differentiated."""

    def checks(self, game: GameType, survey: SurveyType) -> Iterator[Check]:
        yield from ()

    @abc.abstractmethod
    def run(self, game: GameType, survey: SurveyType) -> Field: ...

    @abc.abstractmethod
    def updates(self, game: GameType) -> float:
        """The work of a solve, in updates of one cell."""

    @property
    def relative_rounding(self) -> float:
        """The error that no refinement removes."""
        return 8 * epsilon()

    @property
    def reverse_mode_refusal(self) -> GameError | None:
        return None


class LoopPlan(Plan[GameType, SurveyType]):
    """A plan that steps an array of cells through time, in the kernels of its `target` if it has one."""

    memory_limit: float
    target: Target | None

    @property
    @abc.abstractmethod
    def cells(self) -> int:
        """The size of the largest array in the time loop."""

    @property
    @abc.abstractmethod
    def time_steps(self) -> int: ...

    @property
    @abc.abstractmethod
    def arrays(self) -> float:
        """How many arrays of that size are held at once."""

    @property
    def arrays_per_step(self) -> float:
        """How many of those arrays reverse mode keeps for a step."""
        return 1

    def updates(self, game: GameType) -> float:
        return self.cells * self.time_steps

    @property
    def gigabytes(self) -> float:
        return gigabytes_of(self.cells * self.arrays)

    @property
    def gradient_gigabytes(self) -> float:
        """Reverse mode keeps a cotangent for each array, about √steps checkpoints, and as many steps between two."""
        return 2 * self.gigabytes + gigabytes_of(self.cells * self.arrays_per_step * 2 * math.sqrt(self.time_steps))

    @property
    def is_reversible(self) -> bool:
        return self.gradient_gigabytes <= self.memory_limit

    @property
    def reverse_mode_refusal(self) -> GameError | None:
        if self.is_reversible:
            return None
        remedy = "use a smaller game, or forward mode"
        return too_large("this game's gradient", self.gradient_gigabytes, self.memory_limit, remedy)

    @property
    def kernels(self) -> Target | None:
        return None if self.target is None else self.target._replace(reversible=self.is_reversible)

    @property
    def relative_rounding(self) -> float:
        """The steps' roundings add up like a random walk."""
        return epsilon() * (4 + math.sqrt(self.time_steps))

    def check_size(self, game: GameType, remedy: str) -> None:
        """Refuse a plan that would not fit in memory, or would run for days."""
        check_memory(self.gigabytes, self.memory_limit, remedy)
        self.check_work(game, remedy)

    def check_work(self, game: GameType, remedy: str) -> None:
        if self.updates(game) > MOST_UPDATES or self.time_steps > MOST_STEPS:
            raise GameError(
                f"this game needs {self.time_steps:.2g} steps on {self.cells:,} cells, over the limit of "
                f"{MOST_STEPS:.0e} steps or {MOST_UPDATES:.0e} cell updates; {remedy}",
                Status.TOO_LARGE,
            )


class DensityPlan(NamedTuple):
    """`flow` takes the plan, the field that it makes, and these times, to the sheep's distribution."""

    plan: Plan
    times: tuple[float, ...]
    flow: Callable[..., Flow]


def too_large(what: str, gigabytes: float, limit: float, remedy: str) -> GameError:
    needed = f"{gigabytes:,.0f}" if 100 <= gigabytes < 1e15 else f"{gigabytes:.3g}"
    return GameError(
        f"{what} needs at least {needed} GB of memory, over the solver's memory_limit of {limit:g} GB; "
        f"{remedy}, or raise memory_limit",
        Status.TOO_LARGE,
    )


def check_memory(gigabytes: float, limit: float, remedy: str) -> None:
    if gigabytes > limit:
        raise too_large("this game", gigabytes, limit, remedy)
