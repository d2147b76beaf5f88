"""What `solve` asks of a solver: a static plan, which makes a field, which answers queries."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdrift._display.printing import Printable
from jaxdrift._games.common import AbstractGame
from jaxdrift._validation.arrays import Matrix, Point, Scalar, epsilon, gigabytes_of
from jaxdrift._validation.checks import Check
from jaxdrift._validation.status import GameError, Status
from jaxdrift.losses._base import StructuredLoss

DEFAULT_MEMORY_LIMIT = 4.0
MOST_UPDATES = 1e13
# Steps are counted in 32 bits.
MOST_STEPS = 2e9


@dataclasses.dataclass(frozen=True)
class Request:
    """What a solution must answer. `times` ascend from 0, and are rounds for a discrete game.

    Without `estimate` nobody will ask for the error, so the grids that serve only that are left out.
    """

    times: tuple[float, ...] | Literal["all"] = (0,)
    region: float = 0.0
    estimate: bool = True


class RoundBlock(NamedTuple):
    """A round of a discrete game, on a block of cells from `corner`, for sheep to play on.

    `following` is the potential after each step, divided by `scale` and less a constant. `covers(cells)` says whether
    it is exact in all of these.
    """

    corner: Int[Array, " d"]
    following: Sequence[Float[Array, "*block"]]
    scale: Scalar
    covers: Callable[[Int[Array, "sheep d"]], Bool[Array, ""]]


class Field(eqx.Module):
    """A solved game. Queries are for one point and one time, and are only meaningful if their checks pass."""

    game: AbstractGame

    @abc.abstractmethod
    def value(self) -> Scalar: ...

    @abc.abstractmethod
    def potential(self, point: Point, time: Scalar) -> Scalar: ...

    @abc.abstractmethod
    def weights(self, point: Point, time: Scalar) -> Point: ...

    @abc.abstractmethod
    def drift(self, point: Point, time: Scalar) -> Point: ...

    @abc.abstractmethod
    def diffusion(self, point: Point, time: Scalar) -> Matrix: ...

    def probabilities(self, point: Point, time: Scalar) -> Float[Array, " k"]:
        raise ValueError("only a DiscreteGame has step probabilities; use drift(s, t), or game.discretize(rounds)")

    def round_block(self, played: Int[Array, ""]) -> RoundBlock:
        raise ValueError("sheep play a DiscreteGame; call game.discretize(rounds)")

    @abc.abstractmethod
    def query_checks(self, point: Point, time: Scalar, *, move: bool) -> Iterator[Check]:
        """`move` says that the query is about the round to be played, and not about the potential."""

    @abc.abstractmethod
    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]: ...

    @abc.abstractmethod
    def kept_times(self) -> tuple[float, ...]: ...

    @abc.abstractmethod
    def extent(self) -> Float[Array, "2 d"]:
        """The lowest and highest corner of the region."""

    def nearest(self, point: Point, time: Scalar) -> Point:
        """The nearest point at which the potential is defined."""
        return point

    def spread_of_times(self, most: int) -> np.ndarray:
        """At most this many of the times that can be queried, from the first to the last."""
        kept = np.array(self.kept_times())
        return kept[np.unique(np.linspace(0, len(kept) - 1, most).round().astype(int))]

    def error(self, point: Point, time: Scalar) -> Scalar | None:
        """An estimate of the potential's error, if the solver has one."""
        return None

    def checks(self) -> Iterator[Check]:
        """What can only be judged after the time loop."""
        yield from ()

    def differentiable_in_loss(self) -> Bool[Array, ""]:
        return jnp.ones((), bool)


class Flow(eqx.Module):
    """The sheep's mass at each kept time, carried forward by the transpose of the step that takes the potential back.
    A `slot` counts those times from the first."""

    game: AbstractGame

    @abc.abstractmethod
    def expect(self, loss: StructuredLoss, slot: Int[Array, ""]) -> Scalar: ...

    @abc.abstractmethod
    def on_grid(self, slot: int, offset: Scalar) -> tuple[Float[Array, "*grid d"], Float[Array, "*grid"]]:
        """The nodes, and the distribution on them plus an `offset`, which is NaN for a failed game."""

    def checks(self) -> Iterator[Check]:
        yield from ()


class Plan(abc.ABC):
    """A solver fitted to a game's structure and to a request. It is hashable, and equal plans share a compilation."""

    memory_limit: float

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
    def gigabytes(self) -> float:
        return gigabytes_of(self.cells * self.arrays)

    @property
    def arrays_per_step(self) -> float:
        """How many of those arrays reverse mode keeps for a step."""
        return 1

    @property
    def gradient_gigabytes(self) -> float:
        """Reverse mode keeps a cotangent for each array, about √steps checkpoints, and as many steps between two."""
        return 2 * self.gigabytes + gigabytes_of(self.cells * self.arrays_per_step * 2 * math.sqrt(self.time_steps))

    @property
    def relative_rounding(self) -> float:
        """The error that no refinement removes. The steps' roundings add up like a random walk."""
        return epsilon() * (4 + math.sqrt(self.time_steps))

    @property
    def is_native(self) -> bool:
        return False

    def survey(self, game: Any) -> Any:
        """What the plan needs to know of the game's values before it runs; never differentiated."""
        return None

    def checks(self, game: Any, survey: Any) -> Iterator[Check]:
        yield from ()

    @abc.abstractmethod
    def run(self, game: Any, survey: Any) -> Field: ...


class Flock(NamedTuple):
    """Games of one structure. `measure(function)` is the function's result for each; it must be hashable."""

    size: int
    measure: Callable[[Callable[[Any], Scalar]], np.ndarray]


class Solver(Printable):
    """A scheme and its settings.

    Attributes:
        _solves: The kind of game.
        _best_order: The fastest that the error can fall as the resolution grows; None if it is exact but for rounding.
        _remedy: What to try if refining it cannot meet a tolerance.
        _estimates_error: Whether its fields have an `error`.
    """

    _solves: ClassVar[type[AbstractGame]]
    _best_order: ClassVar[float | None] = None
    _remedy: ClassVar[str] = ""
    _estimates_error: ClassVar[bool] = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an earlier release lacks the settings that came later."""
        vars(self).update({field.name: field.default for field in dataclasses.fields(self)} | state)

    @abc.abstractmethod
    def _plan(self, game: Any, request: Request) -> Plan: ...

    def _plan_for_all(self, game: Any, request: Request, games: Flock) -> Plan:
        """One plan for many games with the structure of this one."""
        return self._plan(game, request)

    def _applies(self, game: AbstractGame) -> bool:
        return isinstance(game, self._solves)

    def _for_any_noise(self, game: Any) -> "Solver":
        """The solver for games like this one, whose steps or diffusion are swept or differentiated."""
        return self

    def _shares_rounds(self, game: Any) -> bool:
        """Whether shorter games can use this game's plan at little cost, as `ShortenedGame`s."""
        return False

    def _pinned(self, plan: Any) -> "Solver":
        """The same solver, with the settings that it chose for this plan made explicit."""
        return self

    def _refined(self, plan: Any, factor: float) -> "Solver":
        """The same solver with `factor` times the resolution of its plan, if it has a `_best_order`."""
        return self

    def _judge(self) -> "Solver | None":
        """A solver that measures the error of this one, if that has neither an estimate nor an exact answer."""
        return None

    def _density_plan(self, game: Any, times: Any) -> "DensityPlan":
        raise ValueError(f"the density of a Game needs solvers.HighOrder(), not {self!r}")


class DensityPlan(NamedTuple):
    """`flow` takes the field that the plan makes, and these times, to the sheep's distribution."""

    plan: Plan
    times: tuple[Any, ...]
    flow: Callable[[Any, Any, tuple[Any, ...]], Flow]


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


def check_size(plan: Plan, remedy: str) -> None:
    """Refuse a plan that would not fit in memory, or would run for days."""
    check_memory(plan.gigabytes, plan.memory_limit, remedy)
    if plan.cells * plan.time_steps > MOST_UPDATES or plan.time_steps > MOST_STEPS:
        raise GameError(
            f"this game needs {plan.time_steps:.2g} steps on {plan.cells:,} cells, over the limit of {MOST_STEPS:.0e} "
            f"steps or {MOST_UPDATES:.0e} cell updates; {remedy}",
            Status.TOO_LARGE,
        )
