"""A solved game, and the sheep's distribution in one."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdrift._games.common import AbstractGame
from jaxdrift._games.rounds import Round
from jaxdrift._validation.arrays import Matrix, Point, Scalar
from jaxdrift._validation.checks import Check
from jaxdrift.losses._base import StructuredLoss


class RoundBlock(NamedTuple):
    """A round of a discrete game, on a block of cells from `corner`, for sheep to play on.

    `following` is the potential after each step, divided by `scale` and less a constant. `stops` is the chance that
    the game ends first. `covers(cells)` says whether it is exact in all of these.
    """

    corner: Int[Array, " d"]
    rule: Round
    following: Sequence[Float[Array, "*block"]]
    scale: Scalar
    stops: Float[Array, "*block"]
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

    @abc.abstractmethod
    def stops(self, point: Point, time: Scalar) -> Scalar: ...

    def at_time(self, time: Scalar) -> "Field":
        """One that answers for this time alone, with the work done that all its points share."""
        return self

    @property
    def is_elementwise(self) -> bool:
        """Whether a query holds only a few numbers at once, so that any number of them fit in memory."""
        return False

    def probabilities(self, point: Point, time: Scalar) -> Float[Array, " k"]:
        raise ValueError("only a DiscreteGame has step probabilities; use drift(s, t), or game.discretize(rounds)")

    def round_block(self, played: Int[Array, ""]) -> RoundBlock:
        raise ValueError("sheep play a DiscreteGame, on the lattice of solvers.Recursion()")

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
        """What can only be checked after the time loop."""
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

    def cost(self, slot: int) -> Scalar:
        """The mean running cost that a sheep has paid."""
        return jnp.zeros(())

    def stopped(self, slot: int) -> Scalar:
        return jnp.zeros(())

    def checks(self) -> Iterator[Check]:
        yield from ()
