"""What `solve` asks of a solver: a static plan, which makes a field, which answers queries."""

import abc
import dataclasses
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxdrift._games.common import AbstractGame
from jaxdrift._numerics.arrays import Point, Scalar, gigabytes_of
from jaxdrift._numerics.checks import Check, GameError, Status
from jaxdrift._numerics.printing import Printable

DEFAULT_MEMORY_LIMIT = 4.0


@dataclasses.dataclass(frozen=True)
class Request:
    """What a solution must answer. `times` ascend from 0, and are rounds for a discrete game."""

    times: tuple[float, ...] | Literal["all"] = (0,)
    region: float = 0.0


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

    def probabilities(self, point: Point, time: Scalar) -> Float[Array, " k"]:
        raise ValueError("only a DiscreteGame has step probabilities; use drift(s, t), or game.discretize(rounds)")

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


class Plan(abc.ABC):
    """A solver fitted to a game's structure and to a request. It is hashable, and equal plans share a compilation."""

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

    def survey(self, game: Any) -> Any:
        """What the plan needs to know of the game's values before it runs; never differentiated."""
        return None

    def checks(self, game: Any, survey: Any) -> Iterator[Check]:
        yield from ()

    @abc.abstractmethod
    def run(self, game: Any, survey: Any) -> Field: ...


class Solver(Printable):
    _solves: ClassVar[type[AbstractGame]]

    @abc.abstractmethod
    def _plan(self, game: Any, request: Request) -> Plan: ...


def check_memory(gigabytes: float, limit: float, remedy: str) -> None:
    if gigabytes > limit:
        needed = f"{gigabytes:,.0f}" if gigabytes >= 100 else f"{gigabytes:.3g}"
        raise GameError(
            f"this game needs at least {needed} GB of memory, over the solver's memory_limit of {limit:g} GB; "
            f"{remedy}, or raise memory_limit",
            Status.TOO_LARGE,
        )
