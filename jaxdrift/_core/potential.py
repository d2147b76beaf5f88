"""A solved game: the interface of a potential, and all that follows from one in the limit."""

import abc
from collections.abc import Callable, Iterator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import Problem, Request
from jaxdrift._numerics.arrays import Flag, Matrix, Point, Scalar, epsilon, real, show
from jaxdrift._numerics.checks import Check
from jaxdrift._numerics.failures import stop_gradient_unless
from jaxdrift._numerics.linear import mesh
from jaxdrift.games._noise import spreading

# A checked number is within this share of the truth, or within this share of the payoffs' range.
RELATIVE_ERROR, SHARE_OF_RANGE = 1e-2, 1e-4
# By dimension, for a potential that has no grid of its own.
NODES_PER_AXIS = {1: 601, 2: 121, 3: 41}


class Potential(eqx.Module):
    """A solved game. Queries are for one point and one time, and are only meaningful if their checks pass.

    The queries are those of `Solution`, which describes them.
    """

    problem: Problem
    request: Request = eqx.field(static=True)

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

    def probabilities(self, point: Point, time: Scalar) -> Float[Array, " k"]:
        raise ValueError("only a DiscreteGame has step probabilities; use drift(s, t), or game.discretize(rounds)")

    def error(self, point: Point, time: Scalar) -> Scalar | None:
        """An estimate of the potential's error, if the solver has one."""
        return None

    def query_errors(self, point: Point, time: Scalar) -> tuple[Scalar, Scalar] | None:
        """Quick estimates of the errors of the potential and of the weights, unless they are exact."""
        return None

    def payoff_range(self) -> Scalar | float:
        """How far the payoffs vary where the sheep go."""
        return 0.0

    def tolerance(self, potential: Scalar) -> Scalar:
        """The most error that a checked potential of this size may have."""
        return jnp.maximum(RELATIVE_ERROR * abs(potential), SHARE_OF_RANGE * self.payoff_range())

    @abc.abstractmethod
    def query_checks(self, point: Point, time: Scalar, *, move: bool) -> Iterator[Check]:
        """`move` says that the query is about the round to be played, and not about the potential."""

    @abc.abstractmethod
    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]: ...

    def at_time(self, time: Scalar) -> "Potential":
        """One that answers for this time alone, with the work done that all its points share."""
        return self

    @property
    def is_elementwise(self) -> bool:
        """Whether a query holds only a few numbers at once, so that any number of them fit in memory."""
        return False

    def spread_of_times(self, most: int) -> np.ndarray:
        """At most this many of the times that can be queried, from the first to the last."""
        if self.problem.kept.is_all and self.problem.rounds is None:
            return self.problem.in_own_time(np.linspace(0, 1, most))
        kept = self.problem.in_own_time(np.array(self.problem.kept.listed(self.problem.rounds)))
        return kept[np.unique(np.linspace(0, len(kept) - 1, most).round().astype(int))]

    def extent(self) -> Float[Array, "2 d"]:
        """The lowest and highest corner of the region."""
        half_widths = self.request.shown_region * self.problem.noise.deviations
        return jnp.stack([self.problem.origin - half_widths, self.problem.origin + half_widths])

    def nearest(self, point: Point, time: Scalar) -> Point:
        """The nearest point at which the potential is defined."""
        return point

    def differentiable_in_loss(self) -> Flag:
        return jnp.ones((), bool)


class LimitPotential(Potential):
    """A potential that is smooth before the deadline, and is the loss itself at it. Both players' moves follow."""

    @abc.abstractmethod
    def before_deadline(self, point: Point, theta: Scalar) -> Scalar:
        """The potential with θ = 1 − τ > 0 to go."""

    def value(self) -> Scalar:
        return self.before_deadline(self.problem.origin, jnp.ones(()))

    def potential(self, point: Point, time: Scalar) -> Scalar:
        if not self.problem.kept.has_deadline:
            return self.before_deadline(point, 1 - time)
        over = time >= 1 - 2 * epsilon()
        loss, end = stop_gradient_unless(over, (self.problem.loss, point))
        return jnp.where(over, loss(end), self.before_deadline(point, jnp.where(over, 1, 1 - time)))

    def weights(self, point: Point, time: Scalar) -> Point:
        return -jax.grad(self.potential)(point, time)

    def drift(self, point: Point, time: Scalar) -> Point:
        return self.problem.delta(point, time) * jnp.stack(self.problem.norm.direction(list(self.weights(point, time))))

    def diffusion(self, point: Point, time: Scalar) -> Matrix:
        matrices = self.problem.noise.at(point, time)
        if not self.problem.noise.picks_variance:
            return matrices[0]
        constant, point, time = jax.lax.stop_gradient((self, point, time))
        return matrices[spreading(matrices, constant.curvature(point, time)).argmax()]

    def stops(self, point: Point, time: Scalar) -> Scalar:
        if not self.problem.adversary_stops:
            return jnp.zeros(())
        loss, potential = self.problem.loss.at_time(time)(point), self.potential(point, time)
        return real(potential <= loss + 64 * epsilon() * abs(loss))

    def curvature(self, point: Point, time: Scalar) -> Matrix:
        return jax.hessian(self.potential)(point, time)

    def query_checks(self, point: Point, time: Scalar, *, move: bool) -> Iterator[Check]:
        def message() -> str:
            asked, kept = (
                show(self.problem.in_own_time(each)) for each in (time, np.array(self.problem.kept.listed(None)))
            )
            if self.problem.kept.is_all:
                return f"t must be in {kept}, not {asked}"
            return f"t = {asked} is not among the kept times {kept}; pass times=[...] or 'all' to solve"

        yield Check(self.problem.kept.holds(time, None), message)
        yield self.region_check(point, time)

    def region_check(self, point: Point, time: Scalar) -> Check:
        region, origin = self.request.region, self.problem.origin
        distance = ((abs(point - origin) - 4 * epsilon() * abs(origin)) / self.problem.noise.deviations).max()
        return Check(
            (distance <= region * (1 + 16 * epsilon() * len(origin))) & (distance < np.inf),
            lambda: (
                f"s = {show(point.squeeze())} is {distance:.4g} standard deviations from the start, outside the "
                f"region of {region:g}; pass a larger region to solve"
            ),
        )

    @property
    def points(self) -> int:
        """How many nodes `on_grid` has along an axis."""
        return NODES_PER_AXIS.get(self.problem.dimension, 3)

    def nodes(self, time: Scalar) -> Float[Array, "*grid d"]:
        # A solver's own outer nodes feel its boundary, and are skewed by D. These cover just the region.
        line = jnp.linspace(-1, 1, self.points if self.request.region else 1) * self.request.shown_region
        axes = zip(self.problem.origin, self.problem.noise.deviations, strict=True)
        return mesh([middle + line * deviation for middle, deviation in axes])


def finite_point(point: Point) -> Check:
    return Check(jnp.isfinite(point).all(), lambda: f"s must be finite, not {show(point.squeeze())}")


def errors_from(gaps: Callable[[Point], Float[Array, " rivals"]], point: Point) -> tuple[Scalar, Scalar]:
    """The `query_errors`, from a function whose results are the gaps to rival answers, scaled to be estimates."""
    return abs(gaps(point)).sum(), abs(jax.jacfwd(gaps)(point)).sum(0).max()
