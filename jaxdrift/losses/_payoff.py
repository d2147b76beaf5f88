"""A loss as solvers see it: a `Payoff`, which is a sum of terms that each declare their structure."""

import abc
import functools
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxdrift._numerics.arrays import Count, Matrix, Point, Scalar, epsilon, float_type
from jaxdrift._numerics.functions import Function
from jaxdrift._numerics.gaussian import normal_cdf
from jaxdrift._numerics.linear import combine
from jaxdrift._numerics.modules import changed, unchecked
from jaxdrift._numerics.tables import short_sum, take
from jaxdrift.losses._base import Loss, one_point

Drifts = Float[Array, " 2"] | None


class Facts(NamedTuple):
    """What a loss's type shows about it, whatever its parameters.

    Attributes:
        is_monotone: It never turns back. This and the next two hold in one dimension.
        rises_with_distance: It is even, and rises with |s|.
        is_interval: It is `Interval`. This and the next two come with `parameters`: here the half-width.
        is_exponential: It is exp(rate·s), with that rate.
        is_half_space: It is 1 on a half-space, with its inward normal and its offset.
        is_ramp: It is monotone, linear between knots, and flat below them. Its `parameters` are the knots, its heights
            there, and the size of its slope above them.
        is_default: It is the default loss of a game of many classes or of experts.
        is_staircase: It is constant between its jumps, so that `blurred` serves in one dimension too.
        is_flat_far_away: It is locally constant beyond its `tail_radius`.
        has_straight_tails: It is flat, or on a line straight, beyond its `tail_radius`.
        may_hide_breaks: It may have jumps or kinks that nothing here accounts for.
        may_be_thin: Its blur knows only the nearest edge, and so overstates a part thinner than a cell.
    """

    is_monotone: bool = False
    rises_with_distance: bool = False
    is_interval: bool = False
    is_exponential: bool = False
    is_half_space: bool = False
    is_ramp: bool = False
    is_default: bool = False
    is_staircase: bool = False
    is_flat_far_away: bool = False
    has_straight_tails: bool = False
    may_hide_breaks: bool = False
    may_be_thin: bool = False


class StructuredLoss(Loss):
    """A loss that declares its structure, so that solvers can take shortcuts. Here a point is always a vector.

    `Payoff` describes each of the private methods, under its public name.
    """

    _facts: ClassVar[Facts] = Facts()

    def __call__(self, s: Float[ArrayLike, "*d"]) -> Scalar:
        point = one_point(self, s)
        return _compiled_call(Payoff((self._lowered(len(point)),)), point)

    def breakpoints(self) -> Float[Array, " breaks"]:
        """In d = 1, the positions of the jumps and kinks."""
        return self._lowered(1)._breakpoints()

    @abc.abstractmethod
    def _at(self, point: Point, slack: Scalar | float) -> Scalar: ...

    @property
    def _dimension(self) -> int | None:
        return 1

    def _lowered(self, dimension: int) -> "StructuredLoss":
        """The same loss, with any of the user's code in it traced."""
        return self

    def _breakpoints(self) -> Float[Array, " breaks"]:
        return jnp.zeros(0)

    def _tail_radius(self, dimension: int) -> Scalar:
        return abs(self._breakpoints()).max(initial=0)

    def _rising(self) -> Scalar | float:
        return -1.0

    def _parameters(self) -> tuple[Array, ...]:
        return ()

    def _seen_from(self, origin: Point) -> "StructuredLoss | None":
        return None

    def _along_ray(self) -> "StructuredLoss | None":
        return None

    def _sides(self, point: Point) -> list[Float[Array, " sides"]]:
        return []

    def _blurred_at(self, point: Point, spread: Matrix) -> Scalar:
        """A smooth loss can be its own mean. On a line, quadrature serves all but the staircases."""
        return self._at(point, 0.0)

    def _blurred(self, points: Float[Array, "count d"], spread: Matrix, drifts: Drifts) -> Float[Array, " count"]:
        return jax.vmap(self._blurred_at, (0, None))(points, spread)


STAIRCASE = Facts(is_staircase=True, is_flat_far_away=True, has_straight_tails=True)


class Staircase(eqx.Module):
    """What the losses share that are constant between their breakpoints."""

    @abc.abstractmethod
    def _breakpoints(self) -> Float[Array, " breaks"]: ...

    @abc.abstractmethod
    def _levels(self) -> Float[Array, " levels"]: ...

    def _blurred(self, points: Float[Array, "count 1"], spread: Matrix, drifts: Drifts) -> Float[Array, " count"]:
        # With the points along the last axis, the compiler vectorises the costly tails.
        distances, levels = self._breakpoints()[:, None] - points.T, self._levels()
        jumps, passed = (levels[1:] - levels[:-1])[:, None], distances < 0
        if drifts is not None:
            distances -= jnp.where(jumps < 0, drifts[0], drifts[1])
        # Adding the tails of the jumps to the level underfoot keeps the relative accuracy of small values.
        tails = jnp.where(passed, -1, 1) * normal_cdf(jnp.where(passed, distances, -distances) / abs(spread[0, 0]))
        return take(levels, short_sum(passed.astype(int), 0)) + short_sum(jumps * tails, 0)


class Payoff(eqx.Module):
    """A `constant` plus the `terms` times their `weights`. A loss that is no sum has one term, and no weights."""

    terms: tuple[StructuredLoss, ...]
    weights: Float[Array, " terms"] | None = None
    constant: Scalar | None = None

    @classmethod
    def of(cls, kind: type[StructuredLoss], **fields: PyTree) -> "Payoff":
        """One term that a solver makes, from parts that are checked already."""
        return cls((unchecked(kind, **fields),))

    @property
    def facts(self) -> Facts:
        each = [term._facts for term in self.terms]
        if self.weights is None:
            return each[0]
        # A weight may have either sign, which only these facts survive.
        return Facts(
            is_monotone=len(each) == 1 and each[0].is_monotone,
            is_staircase=all(facts.is_staircase for facts in each),
            is_flat_far_away=all(facts.is_flat_far_away for facts in each),
            has_straight_tails=all(facts.has_straight_tails for facts in each),
            may_hide_breaks=any(facts.may_hide_breaks for facts in each),
            may_be_thin=any(facts.may_be_thin for facts in each),
        )

    def _sum(self, values: list[Array]) -> Array:
        if self.weights is None or self.constant is None:
            return values[0]
        return combine(self.weights, values) + self.constant

    def _with_terms(self, terms: list[StructuredLoss | None]) -> "Payoff | None":
        return None if any(term is None for term in terms) else changed(self, terms=tuple(terms))

    def __call__(self, point: Point) -> Scalar:
        """The loss at a point that is known to rounding."""
        return self.at(point, 2 * epsilon() * jax.lax.stop_gradient(abs(point).max()))

    def at(self, point: Point, slack: Scalar | float = 0.0) -> Scalar:
        """The loss, where a point within `slack` of a jump is on it."""
        return self._sum([term._at(point, slack) for term in self.terms])

    def at_time(self, time: Scalar | Count) -> "Payoff":
        """The loss of a game that ends at this time."""
        terms = [
            term if getattr(term, "time", None) is None else changed(term, time=jnp.asarray(time, float))
            for term in self.terms
        ]
        return changed(self, terms=tuple(terms))

    def sample(self, points: Float[Array, "*batch d"], slack: Float[Array, "*batch"] | float = 0.0) -> Array:
        """The loss at many points."""
        flat = points.reshape(-1, points.shape[-1])
        if isinstance(slack, float):
            return jax.vmap(lambda point: self.at(point, slack))(flat).reshape(points.shape[:-1])
        return jax.vmap(self.at)(flat, jax.lax.stop_gradient(slack).ravel()).reshape(points.shape[:-1])

    def blurred(self, points: Float[Array, "count d"], spread: Matrix, drifts: Drifts = None) -> Float[Array, " count"]:
        """The mean of the loss at each point + spread @ ξ for a standard normal ξ, to second order in `spread`.

        `drifts` are how far a sheep on a line moves meanwhile, to the right and to the left, whichever is downhill.
        A loss that knows its jumps moves them by that. Leaving it out is an error of second order too.
        """
        own = [drifts] * len(self.terms)
        if drifts is not None and self.weights is not None:
            # A negative weight turns the term's downhill round.
            own = [jnp.where(weight < 0, drifts[::-1], drifts) for weight in self.weights]
        return self._sum([term._blurred(points, spread, its) for term, its in zip(self.terms, own, strict=True)])

    def breakpoints(self) -> Float[Array, " breaks"]:
        """On a line, the positions of the jumps and kinks that are known."""
        return jnp.concatenate([term._breakpoints() for term in self.terms])

    def declares_breakpoints(self) -> bool:
        return jax.eval_shape(self.breakpoints).size > 0

    def tail_radius(self, dimension: int) -> Scalar:
        """If it has straight tails, the distance from the origin at which they begin."""
        return functools.reduce(jnp.maximum, [term._tail_radius(dimension) for term in self.terms])

    def rising(self) -> Scalar | float:
        """If it is monotone: positive if it rises with s, and negative if it falls."""
        return self.terms[0]._rising() * (1 if self.weights is None else self.weights[0])

    def parameters(self) -> tuple[Array, ...]:
        """Those that come with its `facts`."""
        return self.terms[0]._parameters()

    def seen_from(self, origin: Point) -> "Payoff | None":
        """The loss as a function of s − origin, if its fields can say that. It has no rounding of the origin's size."""
        return self._with_terms([term._seen_from(origin) for term in self.terms])

    def along_ray(self) -> "Payoff | None":
        """If the loss depends on ‖s‖₂ alone, the same function in one dimension."""
        return self._with_terms([term._along_ray() for term in self.terms])

    def parts(self) -> list["Payoff"]:
        """Losses that add up to this one, and are each averaged in their own way."""
        if self.weights is None:
            return [self]
        return [
            Payoff((term,), self.weights[place : place + 1], self.constant if place == 0 else jnp.zeros(()))
            for place, term in enumerate(self.terms)
        ]

    def sides(self, point: Point) -> list[Float[Array, " sides"]]:
        """For each region that the loss knows of, a level for each side. A point is outside if any is positive."""
        return [sides for term in self.terms for sides in term._sides(point)]

    def traced(self, dimension: int) -> Function:
        """As a function of "s", whose program shows what it may jump in."""
        return Function.of(Payoff.at, self, s=np.ones(dimension, float_type()))


# Its name is in the digest of a user's solver that calls a loss, which stored sweeps hold.
_compiled_call = jax.jit(lambda loss, point: loss(point))


def indicator(condition: Array) -> Array:
    return jnp.asarray(condition, float)
