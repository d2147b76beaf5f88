"""The error of an extrapolated potential. `GridPotential.error` adds rounding to what these models give."""

import abc

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdrift._core.problem import LimitProblem
from jaxdrift._numerics.arrays import EitherArray, Flag, Scalar, epsilon, float_type
from jaxdrift._numerics.interpolation import ANSWER_LEVELS, second_order_weights
from jaxdrift._numerics.linear import combine, dot
from jaxdrift._numerics.tables import reduce_together

# Where a grid does not resolve the potential, the error is about this many times the gap to a lower order.
_QUERY_FACTOR = 4


Nearby = Float[Array, "levels nearby"]


class ErrorModel(eqx.Module):
    """Two answers can agree by chance at one point, but seldom at its neighbours too. So the levels are compared at
    the point, and `radius` of the finest cells from it.

    Attributes:
        truncation: The most that the boundary can add, which no comparison of levels shows.
        rounding: The relative error that the steps' roundings leave.
        has_raised_level: Whether the first level began from a loss raised by all that its averages may have missed.
            It is otherwise a copy of the level with the same cells.
    """

    radius: Scalar | float
    truncation: Scalar
    rounding: Scalar | float
    levels: tuple[int, ...] = eqx.field(static=True)
    has_raised_level: bool = eqx.field(static=True)

    def of_levels(self, values: Nearby, theta: Scalar) -> Scalar:
        if not self.has_raised_level:
            return self.of_grids(values, theta)
        twin = self.levels.index(self.levels[0], 1)
        return self.of_grids(values[1:], theta) + 3 * abs(values[0] - values[twin]).max()

    @abc.abstractmethod
    def of_grids(self, values: Nearby, theta: Scalar) -> Scalar:
        """The error of the steps in space and time."""

    def of_boundary(self, relative_size: Scalar) -> Scalar:
        return self.truncation

    def rivals(self, answer: tuple[Scalar | float, ...]) -> Float[EitherArray, "rivals grids"]:
        """For a quick estimate at one point. Each row takes the levels that the `answer` weighs to a gap, and the gaps'
        sizes add up to the estimate. The first alone would be an error of first order, but may vanish by chance."""
        lower, finest = (
            jnp.asarray(second_order_weights(ANSWER_LEVELS, count), float_type()) - jnp.array(answer)
            for count in (2, 1)
        )
        return jnp.stack([_QUERY_FACTOR * lower, finest / 10])


class RivalExtrapolations(ErrorModel):
    """Each row of `gaps` takes the levels to a rival's answer less ours, times the factor that makes it an estimate."""

    gaps: Float[Array, "rivals grids"]

    def of_grids(self, values: Nearby, theta: Scalar) -> Scalar:
        # A level that serves only the estimate may overflow where the answer does not.
        return jnp.nan_to_num(abs(dot(self.gaps, values)).max(1).sum(), nan=jnp.inf)

    def rivals(self, answer: tuple[Scalar | float, ...]) -> Float[EitherArray, "rivals grids"]:
        return self.gaps


class MeasuredOrder(ErrorModel):
    """For the ray, and for games with further terms, whose orders are not known. The factors are fitted on the games of
    tests/random_games.py with the seeds below 10.

    Attributes:
        rough_share: The share of the error of second order that does not extrapolate, because of a kink, a jump or the
            edge of a region of stopping.
    """

    answer: tuple[float, ...] = eqx.field(static=True)
    rough_share: float = eqx.field(static=True)

    @classmethod
    def of(
        cls, problem: LimitProblem, truncation: Scalar, rounding: float, levels: tuple[int, ...], has_raised_level: bool
    ) -> "MeasuredOrder":
        has_kinks = any("s" in each.kinks for each in problem.functions.values())
        rough_share = 1 / 100 if problem.adversary_stops or problem.may_break_in_time else has_kinks / 150
        return cls(4.0, truncation, rounding, levels, has_raised_level, answer_weights(problem), rough_share)

    def of_grids(self, values: Nearby, theta: Scalar) -> Scalar:
        levels, answer = self.levels[-len(values) :], combine(self.answer, list(values[-len(self.answer) :]))

        def gap(count: int) -> Scalar:
            """To the extrapolation from this many levels."""
            weights = second_order_weights(levels, count)[-count:].tolist()
            return abs(combine(weights, list(values[-count:])) - answer).max()

        second_order, fourth_order = gap(1), gap(2)
        sixth_order = jnp.fmin(gap(4), fourth_order) if len(levels) > len(ANSWER_LEVELS) else fourth_order / 5
        # Where extrapolation gains little, the true order is low, and the error is several times the gap.
        share = fourth_order / jnp.where(second_order > 0, second_order, 1)
        slowness = jnp.minimum(jnp.maximum(60 * share, 400 * share**2), 15)
        irregular = 8 * fourth_order + self.rough_share * second_order if self.rough_share else fourth_order / 5
        return 8 * sixth_order + slowness * fourth_order + irregular


class KnownOrders(ErrorModel):
    """For centred differences with no further terms. The orders are derived, and the constants are fitted on the games
    of tests/random_games.py with the seeds below 10.

    Attributes:
        spacing: That of the finest grid, and `peclet` is its cell Péclet number.
        unresolved_share: The share of the loss's variation that the finest level sees and the coarsest does not.
        switching: The square root of the number of times that δ changes, times the square of the longest step.
    """

    spacing: Scalar
    peclet: Scalar
    has_extremum: Flag
    unresolved_share: Scalar
    switching: float
    is_staircase: bool = eqx.field(static=True)
    is_flat_far_away: bool = eqx.field(static=True)

    def of_boundary(self, relative_size: Scalar) -> Scalar:
        # The boundary's effect on a small potential is smaller in proportion, as both come from the same rare paths.
        return self.truncation * jnp.minimum(1, 0.01 + relative_size)

    def of_grids(self, values: Nearby, theta: Scalar) -> Scalar:
        levels, size = self.levels[-len(values) :], abs(values[-1]).max()
        has_coarser = len(levels) > len(ANSWER_LEVELS)

        # How far each lower or higher order of extrapolation lies from the answer.
        rivals = np.array([second_order_weights(levels, count) for count in ((1, 2, 4) if has_coarser else (1, 2))])
        weights = (rivals - second_order_weights(levels, 3))[..., None]
        gaps = abs(jnp.where(weights != 0, weights * values[None], 0).sum(1)).max(1)
        second_order, fourth_order = gaps[0], gaps[1]
        spacing, peclet = self.spacing / jnp.sqrt(theta), self.peclet

        # A kink of the norm leaves errors of order h³ that depend on where it falls, and so do not extrapolate.
        from_kinks = 0.06 * peclet**2 * spacing * size
        if not self.is_staircase:
            from_kinks += 0.25 * (spacing + peclet) * second_order
        if has_coarser:
            sixth_order = jnp.fmin(gaps[2], fourth_order)
            regular = 4 * jnp.where(peclet > 0.25, fourth_order, sixth_order) + 0.05 * fourth_order
            from_kinks += regular
        else:
            regular = 2 * fourth_order
        from_jumps = 4e-4 * peclet * spacing * size if self.is_flat_far_away else 0
        # Nothing extrapolates once the coarsest level is past a Péclet number of 1.
        unresolved = jnp.where(peclet > 0.5, 3 * (second_order + fourth_order), 0)
        # Nor does the error of a feature that is only a few cells wide, which is of first order.
        unresolved += 6 * self.unresolved_share * second_order
        # A step in which δ changes is off by the square of its length, in a way that depends on where the change falls.
        unresolved += 0.1 * self.switching * peclet / spacing * size
        return regular + jnp.where(self.has_extremum, from_kinks, 0) + from_jumps + unresolved


def answer_weights(problem: LimitProblem) -> tuple[float, ...]:
    """Those of the `ANSWER_LEVELS`. The edge of a region where the adversary stops leaves an error that does not
    extrapolate, and the two levels that lie furthest apart magnify it least."""
    return (-1 / 3, 0.0, 4 / 3) if problem.adversary_stops else tuple(second_order_weights(ANSWER_LEVELS, 3).tolist())


def variations(
    coarsest: Float[Array, "*grid"], finest: Float[Array, "*grid"], in_use: int
) -> tuple[Scalar, Scalar, Flag]:
    """How far the loss varies on each grid, and whether it may both rise and fall. A grid that is too coarse for a
    narrow feature sees less of it. On a line it is the total variation, and otherwise the range."""
    if finest.ndim > 1:
        low, high, least, most = reduce_together(("min", coarsest), ("max", coarsest), ("min", finest), ("max", finest))
        return high - low, most - least, jnp.ones((), bool)
    rises = jnp.where(abs(np.arange(1, len(finest)) - len(finest) / 2) < in_use, coarsest[1:] - coarsest[:-1], 0)
    noise = 16 * epsilon() * abs(coarsest[1:])
    seen, whole, up, down = reduce_together(
        ("sum", abs(rises)), ("sum", abs(finest[1:] - finest[:-1])), ("max", rises - noise), ("min", rises + noise)
    )
    return seen, whole, (up > 0) & (down < 0)
