"""A solved game: the interface of a potential, and all that follows from one in the limit."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdrift._numerics.arrays import Matrix, Point, Scalar, epsilon, real, show
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.failures import stop_gradient_unless
from jaxdrift._numerics.linear import mesh
from jaxdrift.games._common import AbstractGame
from jaxdrift.games._continuous import Game
from jaxdrift.games._noise import spreading
from jaxdrift.games._rounds import Round
from jaxdrift.losses._base import StructuredLoss, loss_at

Times = tuple[float, ...] | Literal["all"]


@dataclasses.dataclass(frozen=True)
class Request:
    """What a solution must answer. `times` ascend from 0, and are rounds for a discrete game.

    Without `estimate` nobody will ask for the error, so the grids that serve only that are left out.
    """

    times: Times = (0,)
    region: float = 0.0
    estimate: bool = True

    @property
    def shown_region(self) -> float:
        """What `on_grid` and the plots span."""
        return self.region if self.region < math.inf else 6.0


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


# By dimension, for a field that has no grid of its own.
NODES_PER_AXIS = {1: 601, 2: 121, 3: 41}


class ContinuousField(Field):
    """A potential that is smooth before the deadline, and is the loss itself at it."""

    game: Game
    request: Request = eqx.field(static=True)
    points: int = eqx.field(static=True)

    @abc.abstractmethod
    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        """The potential with θ = 1 − τ > 0 to go."""

    def value(self) -> Scalar:
        return self.before_deadline(self.game._origin, jnp.ones(()))

    def potential(self, point: Point, time: Scalar) -> Scalar:
        if self.request.times != "all" and self.request.times[-1] < 1:
            return self.before_deadline(point, 1 - time)
        over = time >= 1 - 2 * epsilon()
        final = loss_at(*stop_gradient_unless(over, (self.game._loss, point)))
        return jnp.where(over, final, self.before_deadline(point, jnp.where(over, 1, 1 - time)))

    def weights(self, point: Point, time: Scalar) -> Point:
        return -jax.grad(self.potential)(point, time)

    def drift(self, point: Point, time: Scalar) -> Point:
        return self.game._delta_at(point, time) * jnp.stack(self.game._norm._direction(list(self.weights(point, time))))

    def diffusion(self, point: Point, time: Scalar) -> Matrix:
        diffusions = self.game._diffusions_at(point, time)
        if not self.game._picks_variance:
            return diffusions[0]
        constant, point, time = jax.lax.stop_gradient((self, point, time))
        return diffusions[spreading(diffusions, constant.curvature(point, time)).argmax()]

    def stops(self, point: Point, time: Scalar) -> Scalar:
        if not self.game._adversary_stops:
            return jnp.zeros(())
        loss, potential = loss_at(self.game._loss, point), self.potential(point, time)
        return real(potential <= loss + 64 * epsilon() * abs(loss))

    def curvature(self, point: Point, time: Scalar) -> Matrix:
        return jax.hessian(self.potential)(point, time)

    def kept_times(self) -> tuple[float, ...]:
        return (0.0, 1.0) if self.request.times == "all" else self.request.times

    def spread_of_times(self, most: int) -> np.ndarray:
        return np.linspace(0, 1, most) if self.request.times == "all" else super().spread_of_times(most)

    def extent(self) -> Float[Array, "2 d"]:
        return (
            self.game._origin[None] + np.array([[-1.0], [1]]) * self.request.shown_region * self.game._deviations[None]
        )

    def query_checks(self, point: Point, time: Scalar, *, move: bool) -> Iterator[Check]:
        times = self.request.times
        if times == "all":
            yield Check(
                (time >= -epsilon()) & (time <= 1 + epsilon()), lambda: f"t must be in [0, 1], not {show(time)}"
            )
        else:
            yield Check(
                (abs(np.array(times) - time) <= 4 * epsilon()).any(),
                lambda: (
                    f"t = {show(time)} is not among the kept times {list(times)}; pass times=[...] or 'all' to solve"
                ),
            )
        yield self.region_check(point)

    def region_check(self, point: Point) -> Check:
        region = self.request.region
        distance = abs(point - self.game._origin) - 4 * epsilon() * abs(self.game._origin)
        distance = (distance / self.game._deviations).max()
        return Check(
            (distance <= region * (1 + 16 * epsilon() * self.game.dimension)) & (distance < np.inf),
            lambda: (
                f"s = {show(point.squeeze())} is {distance:.4g} standard deviations from the start, outside the "
                f"region of {region:g}; pass a larger region to solve"
            ),
        )

    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]:
        # A solver's own outer nodes feel its boundary, and are skewed by D. These cover just the region.
        return region_nodes(self.game, self.request.shown_region, self.points)


def region_nodes(game: Game, region: float, points: int) -> Float[Array, "*grid d"]:
    line = jnp.linspace(-1, 1, points if region else 1) * region
    return mesh([middle + line * deviation for middle, deviation in zip(game._origin, game._deviations, strict=True)])
