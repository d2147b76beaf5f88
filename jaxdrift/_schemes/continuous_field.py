"""Queries on a solved continuous game."""

import abc
from collections.abc import Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._calculus.blocks import mesh
from jaxdrift._games.continuous import Game
from jaxdrift._games.noise import spreading
from jaxdrift._schemes.field import Field
from jaxdrift._schemes.plan import Request
from jaxdrift._validation.arrays import Matrix, Point, Scalar, epsilon, real, show
from jaxdrift._validation.checks import Check
from jaxdrift._validation.failures import stop_gradient_unless
from jaxdrift.losses._base import loss_at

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
